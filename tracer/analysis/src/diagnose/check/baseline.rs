//! What changed since a saved run. Pods are compared as their workloads, because an upgrade renames them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Check, Expect, Grade, Trial, passive};
use crate::diagnose::{Report, words};
use crate::doctor::Facts;
use crate::kubernetes::{Name, Objects, Workload};

/// A time counts as changed if it grew or fell by this factor, and by this much.
const TIME_FACTOR: f64 = 2.0;
const TIME_MS: f64 = 10.0;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Baseline {
    /// The folder, as the user named it.
    pub source: String,
    /// The worst first.
    pub changes: Vec<Difference>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub now: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    Broke,
    Slower,
    Changed,
    Fixed,
    Faster,
    /// Of a node or a policy.
    Setting,
    Added,
    Removed,
}

/// All that is compared of one run.
pub struct RunSummary {
    paths: BTreeMap<String, PathState>,
    faults: BTreeSet<String>,
    /// By node. Only the nodes and the namespaces that both runs have are compared.
    settings: BTreeMap<String, BTreeMap<String, String>>,
    /// By namespace. `check -w` keeps all policies of a namespace or none.
    policies: BTreeMap<String, BTreeMap<String, String>>,
}

struct PathState {
    grade: Grade,
    /// The grade, with the cause or the HTTP status.
    words: String,
    ms: Option<f64>,
}

impl RunSummary {
    /// Without a check, each client and target of the report's flows counts.
    pub fn new(check: Option<&Check>, report: &Report, objects: &Objects, nodes: &[Facts]) -> Self {
        let trials =
            check.map_or_else(|| passive::trials(&report.flows, 0, Expect::Allowed), |it| it.trials.clone());
        let mut paths: BTreeMap<String, PathState> = BTreeMap::new();
        for trial in &trials {
            let (key, state) = (path_name(trial, objects), PathState::of(trial));
            if paths.get(&key).is_none_or(|known| (state.grade, known.ms) < (known.grade, state.ms)) {
                paths.insert(key, state);
            }
        }
        let defects = check.into_iter().flat_map(|it| &it.defects).map(|defect| defect.why.clone());
        let findings = check.into_iter().flat_map(|it| &it.findings);
        let findings = findings
            .map(|it| format!("{}: {}", it.finding.node.as_deref().unwrap_or_default(), it.summary()));
        let settings =
            nodes.iter().map(|facts| (facts.node.clone(), node_settings(facts, objects))).collect();
        let policies = if objects.nodes().next().is_some() { policies(objects) } else { BTreeMap::new() };
        Self { paths, faults: defects.chain(findings).collect(), settings, policies }
    }

    pub fn since(&self, before: &Self, source: String) -> Baseline {
        let mut changes = Vec::new();
        for (subject, old, new) in paired(&before.paths, &self.paths) {
            changes.extend(path_difference(subject, old, new));
        }
        let fault =
            |kind, subject: &String| Difference { kind, subject: subject.clone(), before: None, now: None };
        changes.extend(self.faults.difference(&before.faults).map(|it| fault(DifferenceKind::Broke, it)));
        changes.extend(before.faults.difference(&self.faults).map(|it| fault(DifferenceKind::Fixed, it)));
        let settings =
            paired(&before.settings, &self.settings).map(|(node, old, new)| (node.as_str(), old, new));
        let policies = paired(&before.policies, &self.policies).map(|(_, old, new)| ("", old, new));
        for (owner, old, new) in settings.chain(policies) {
            let differing =
                old.zip(new).into_iter().flat_map(|(old, new)| paired(old, new)).filter(|it| it.1 != it.2);
            changes.extend(differing.map(|(name, before, now)| Difference {
                kind: DifferenceKind::Setting,
                subject: format!("{owner} {name}").trim_start().to_owned(),
                before: before.cloned(),
                now: now.cloned(),
            }));
        }
        changes.sort();
        Baseline { source, changes }
    }
}

fn paired<'a, T>(
    before: &'a BTreeMap<String, T>,
    now: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, Option<&'a T>, Option<&'a T>)> {
    let keys: BTreeSet<&String> = before.keys().chain(now.keys()).collect();
    keys.into_iter().map(|key| (key, before.get(key), now.get(key)))
}

impl PathState {
    fn of(trial: &Trial) -> Self {
        let cause = trial.cause.and_then(|cause| serde_json::json!(cause).as_str().map(str::to_owned));
        let detail = trial.status.map(|status| format!("HTTP {status}")).or(cause);
        let words =
            format!("{}{}", trial.result.name(), detail.map(|it| format!(" ({it})")).unwrap_or_default());
        Self { grade: trial.result, words, ms: trial.ms }
    }
}

fn path_difference(subject: &str, old: Option<&PathState>, new: Option<&PathState>) -> Option<Difference> {
    let (mut before, mut now) = (old.map(|it| it.words.clone()), new.map(|it| it.words.clone()));
    let kind = match (old, new) {
        (None, _) => DifferenceKind::Added,
        (_, None) => DifferenceKind::Removed,
        (Some(old), Some(new)) if new.grade != old.grade && new.grade == Grade::Failed => {
            DifferenceKind::Broke
        }
        (Some(old), Some(new)) if old.grade == Grade::Failed && new.grade == Grade::Passed => {
            DifferenceKind::Fixed
        }
        _ if before != now => DifferenceKind::Changed,
        (Some(old), Some(new)) => {
            let (old, new) = (old.ms?, new.ms?);
            let (short, long) = (old.min(new), old.max(new));
            (long > short * TIME_FACTOR && long > short + TIME_MS).then_some(())?;
            (before, now) = (Some(words::duration_ms(old)), Some(words::duration_ms(new)));
            if new > old { DifferenceKind::Slower } else { DifferenceKind::Faster }
        }
    };
    Some(Difference { kind, subject: subject.to_owned(), before, now })
}

fn path_name(trial: &Trial, objects: &Objects) -> String {
    let workload = |pod: &str| {
        let (namespace, name) = pod.split_once('/')?;
        Some(Workload::of(objects.pod(&Name::new(namespace, name))?).to_string())
    };
    let client = workload(&trial.client).unwrap_or_else(|| trial.client.clone());
    let on_node = trial.on_node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    // Which pods stood for two nodes may differ from run to run.
    if let (Some(from), false) = (&trial.from_node, on_node.is_empty()) {
        return format!("pods on {from} → pods{on_node}");
    }
    let client = trial.from_node.as_ref().map_or(client, |node| format!("pods on {node}"));
    match trial.target.split(' ').next().filter(|name| !name.is_empty()) {
        None => format!("{client} → {}", trial.address),
        Some(name) => {
            let target = name.strip_prefix("pod/").and_then(workload).unwrap_or_else(|| name.to_owned());
            format!("{client} → {target}{on_node} {}", trial.port.trim_start_matches("0/"))
        }
    }
}

/// The pods' own devices come and go, and some sysctls are counters.
fn node_settings(facts: &Facts, objects: &Objects) -> BTreeMap<String, String> {
    let links = facts.snapshot.links.iter().filter(|link| !link.to_pod && !link.loopback);
    let is_setting = |name: &str| {
        let device = name
            .split_once(".conf.")
            .or(name.split_once(".neigh."))
            .and_then(|(_, rest)| rest.split('.').next());
        let is_own =
            |device: &str| device == "all" || links.clone().any(|link| link.name.replace('.', "/") == device);
        !name.ends_with("_count") && device.is_none_or(is_own)
    };
    let sysctls = facts.snapshot.sysctls.iter().filter(|(name, _)| is_setting(name));
    let mut settings: BTreeMap<_, _> =
        sysctls.map(|(name, value)| (name.clone(), value.trim().to_owned())).collect();
    settings.extend(links.clone().map(|link| (format!("MTU of {}", link.name), link.mtu.to_string())));
    settings.insert("kernel".to_owned(), facts.kernel.clone());
    settings
        .extend(objects.node(&facts.node).map(|node| ("kubelet".to_owned(), node.kubelet_version.clone())));
    settings
}

/// Each with a digest of its rules, by namespace. Those of the whole cluster have an empty one.
fn policies(objects: &Objects) -> BTreeMap<String, BTreeMap<String, String>> {
    use sha2::{Digest, Sha256};
    let digest = |text: String| {
        Sha256::digest(text).iter().take(4).map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    let of_pods = objects.pods().map(|pod| pod.name.namespace.as_str());
    let of_services = objects.services().map(|service| service.name.namespace.as_str());
    let mut namespaces: BTreeMap<String, BTreeMap<String, String>> =
        of_pods.chain(of_services).chain([""]).map(|name| (name.to_owned(), BTreeMap::new())).collect();
    for policy in objects.policy_objects().policies() {
        let own = namespaces.entry(policy.id.namespace.clone().unwrap_or_default()).or_default();
        own.insert(policy.id.to_string(), format!("version {}", digest(format!("{policy:?}"))));
    }
    namespaces
}
