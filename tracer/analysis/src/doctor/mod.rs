//! Flags known misconfigurations with no traffic and no BPF, and says what a trace could see on a node.
//! Each check of one node is one file, and a pure function of its [`Facts`]. Those in `cluster` compare the nodes.

mod certificates;
mod cluster;
mod conntrack;
mod facts;
mod firewall;
mod firewall_fix;
mod forwarding;
mod missing;
mod names;
mod reverse_path;
mod traffic;
mod tunnel_mtu;
mod tunnels;
mod visibility;

use std::collections::BTreeSet;

use serde::{Serialize, Serializer};

pub use self::facts::{Bundled, Facts, Probes};
use self::missing::Lack;
pub use self::missing::Missing;
pub use self::visibility::Visibility;
use crate::consistency::{Cluster, Profiles};
use crate::diagnose::{Cause, Evidence};
use crate::kubernetes::Objects;
use crate::prose;
use crate::{Finding, Fix};
use podpath_netfilter::RuleRef;
use podpath_recording::Section::{self, Addresses, LinkDetails, Links, Routes, Sysctls};

type CheckFn = fn(&Facts, &Cluster<'_>) -> CheckResult;

/// Each with the sections of the snapshot that it needs.
const CHECKS: [(&str, &[Section], CheckFn); 8] = [
    ("forwarding", &[Links, Routes], |facts, _| forwarding::check(facts)),
    ("reverse_path", &[Links, Addresses, Routes, Sysctls], reverse_path::check),
    ("tunnel_up", &[LinkDetails, Addresses], |facts, _| tunnels::check(facts)),
    ("tunnel_mtu", &[LinkDetails, Routes], tunnel_mtu::check),
    ("firewall", &[Links, Addresses, Routes], firewall::check),
    ("conntrack", &[Sysctls], |facts, _| conntrack::check(facts)),
    ("names", &[], |facts, _| names::check(facts)),
    ("certificates", &[], certificates::check),
];

const SENTENCE_STARTS: [&str; 3] = ["the", "a", "strict"];

/// Serialises as the JSON that scripts read.
#[derive(Debug, Serialize)]
pub struct Checkup {
    schema: u32,
    /// Where there is only one node.
    #[serde(flatten)]
    pub only: Option<NodeSummary>,
    pub findings: Vec<CheckFinding>,
    /// Each with its worst status on any node.
    pub checks: Vec<Check>,
    /// Where there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeSummary>,
    /// What the support bundles lack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing: Vec<Missing>,
    /// What was assumed in reading them, each as a sentence.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub premises: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct NodeSummary {
    pub node: String,
    pub kernel: String,
    pub tracing: Visibility,
    /// Then nothing is known about tracing.
    #[serde(skip)]
    pub is_from_bundle: bool,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    /// What was looked at, or why it could not be. A check that failed has findings instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Failed,
    Unknown,
    Passed,
    /// The node has nothing that the check applies to.
    Skipped,
}

/// A finding, and the check that made it. Its cause is the one that a trace would give a flow that it breaks.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckFinding {
    pub check: &'static str,
    pub finding: Finding,
}

impl CheckFinding {
    pub fn summary(&self) -> String {
        let statement = self.finding.what.statement();
        // A name keeps its case.
        match statement.split(' ').next().is_some_and(|word| SENTENCE_STARTS.contains(&word)) {
            true => prose::sentence(&statement),
            false => format!("{statement}."),
        }
    }

    pub fn rule(&self) -> Option<&RuleRef> {
        self.finding.rules.culprit.as_ref()?.rule.as_ref()
    }
}

#[derive(Serialize)]
struct FindingJson<'a> {
    check: &'a str,
    node: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<Cause>,
    summary: String,
    why: &'a [String],
    #[serde(flatten)]
    fix: Option<&'a Fix>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'a RuleRef>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    policies: &'a [String],
}

impl Serialize for CheckFinding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Finding { cause, why, fix, mtu, node, .. } = &self.finding;
        let cause = Some(*cause).filter(|&cause| cause != Cause::Other);
        let (summary, rule) = (self.summary(), self.rule());
        FindingJson {
            check: self.check,
            node: node.as_deref(),
            cause,
            summary,
            why,
            fix: fix.as_ref(),
            mtu: *mtu,
            rule,
            policies: &self.finding.rules.policies,
        }
        .serialize(serializer)
    }
}

/// No packet was seen, so whatever the settings show is inferred.
fn fault(cause: Cause, what: String) -> Finding {
    Finding::new(cause, Evidence::Inferred, what)
}

enum CheckResult {
    Found(Vec<Finding>),
    Unknown(String),
    Passed(String),
    Skipped(String),
}

impl CheckResult {
    fn unread(section: Section) -> Self {
        Self::Unknown(format!("The node's {} were not read.", section_name(section)))
    }

    fn found_or(self, findings: Vec<Finding>) -> Self {
        if findings.is_empty() { self } else { Self::Found(findings) }
    }

    /// A check that found nothing has not passed if the bundles lack something that it looks at.
    fn despite<'l>(self, check: &str, lacks: impl IntoIterator<Item = &'l Lack>) -> Self {
        let open = lacks.into_iter().filter(|lack| lack.keeps_open(check));
        let open = Vec::from_iter(open.map(|lack| lack.what.as_str()).collect::<BTreeSet<_>>());
        match self {
            Self::Passed(_) if !open.is_empty() => Self::Unknown(format!(
                "No fault shows, but the bundle lacks {}.",
                prose::list(&open, usize::MAX)
            )),
            other => other,
        }
    }
}

/// `unreached` has the nodes that could not be read, each with the reason.
pub fn examine(all: &[Facts], objects: &Objects, unreached: &[(String, String)]) -> Checkup {
    let states = all.iter().map(|facts| (facts.node.as_str(), &facts.snapshot));
    let cluster = Cluster::new(states, objects, &Profiles::default(), |node| !node.windows);
    let summary = |facts: &Facts| NodeSummary {
        node: facts.node.clone(),
        kernel: facts.kernel.clone(),
        tracing: Visibility::of(facts),
        is_from_bundle: facts.bundle.is_some(),
    };
    let mut nodes: Vec<NodeSummary> = all.iter().map(summary).collect();
    let only = if nodes.len() == 1 { nodes.pop() } else { None };
    let premises: BTreeSet<&String> =
        all.iter().flat_map(|it| &it.bundle).flat_map(|it| &it.premises).collect();
    let mut checkup = Checkup {
        schema: 1,
        only,
        findings: Vec::new(),
        checks: Vec::new(),
        nodes,
        missing: Vec::new(),
        premises: premises.into_iter().cloned().collect(),
    };
    let lacks: Vec<(&Facts, Vec<Lack>)> =
        all.iter().map(|facts| (facts, Lack::of(facts, &cluster))).collect();
    for (name, sections, check) in CHECKS {
        let on_node = |facts: &Facts| match sections.iter().find(|&&section| !facts.snapshot.has(section)) {
            Some(&section) => CheckResult::unread(section),
            None => check(facts, &cluster),
        };
        let results =
            lacks.iter().map(|(facts, lacks)| (facts.node.as_str(), on_node(facts).despite(name, lacks)));
        checkup.add(name, merge(results.collect()));
    }
    for (name, check) in cluster::CHECKS {
        checkup.add(name, check(&cluster, all).despite(name, lacks.iter().flat_map(|(_, lacks)| lacks)));
    }
    checkup.missing = missing::list(&lacks, &checkup.checks, &cluster);
    if let Some((_, why)) = unreached.first() {
        let names: Vec<&str> = unreached.iter().map(|(node, _)| node.as_str()).collect();
        checkup.add(
            "nodes",
            CheckResult::Unknown(format!("podpath could not read {}: {why}.", prose::list(&names, 3))),
        );
    }
    checkup
}

fn section_name(section: Section) -> &'static str {
    match section {
        Links | LinkDetails => "devices",
        Addresses => "addresses",
        Routes => "routes",
        Sysctls => "sysctls",
        Section::Fdb => "FDB entries",
        Section::Listeners => "listening sockets",
        _ => "settings",
    }
}

/// One check's results on all nodes, as one. The worst decides.
fn merge(results: Vec<(&str, CheckResult)>) -> CheckResult {
    let is_alone = results.len() == 1;
    let (mut findings, mut others) = (Vec::new(), Vec::new());
    for (node, result) in results {
        match result {
            CheckResult::Found(found) => findings
                .extend(found.into_iter().map(|finding| Finding { node: Some(node.to_owned()), ..finding })),
            CheckResult::Unknown(text) => others.push((Status::Unknown, node, text)),
            CheckResult::Passed(text) => others.push((Status::Passed, node, text)),
            CheckResult::Skipped(text) => others.push((Status::Skipped, node, text)),
        }
    }
    let Some((status, node, text)) = others.iter().min() else { return CheckResult::Found(findings) };
    let alike: Vec<&str> =
        others.iter().filter(|it| (&it.0, &it.2) == (status, text)).map(|it| it.1).collect();
    let text = match status {
        _ if is_alone || alike.len() == others.len() => text.clone(),
        Status::Passed => format!("No node has a fault. On {node}: {text}"),
        _ => format!("On {}: {text}", prose::list(&alike, 3)),
    };
    match status {
        Status::Unknown => CheckResult::Unknown(text),
        Status::Skipped => CheckResult::Skipped(text),
        Status::Passed | Status::Failed => CheckResult::Passed(text),
    }
    .found_or(findings)
}

impl Checkup {
    fn add(&mut self, name: &'static str, result: CheckResult) {
        let (status, summary) = match result {
            CheckResult::Found(found) => {
                self.findings.extend(found.into_iter().map(|finding| CheckFinding { check: name, finding }));
                (Status::Failed, None)
            }
            CheckResult::Unknown(why) => (Status::Unknown, Some(why)),
            CheckResult::Passed(what) => (Status::Passed, Some(what)),
            CheckResult::Skipped(why) => (Status::Skipped, Some(why)),
        };
        self.checks.push(Check { name, status, summary });
    }
}
