//! `-o fix`: the NetworkPolicies that admit the failed flows. podpath prints them, and never applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::bail;
use ipnet::IpNet;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{FixScope, clean, warn, words};
use crate::diagnose::FlowReport;
use crate::policy::{Admit, Opening, Remote, SAVE_COMMAND, Selector, Side};
use crate::prose::list;

/// Flows that no policy mends, and that are named on standard error.
const MOST_UNMENDED: usize = 10;

#[derive(Default)]
pub struct Fixes {
    openings: BTreeSet<Opening>,
    /// What the objects lack.
    missing: BTreeSet<String>,
    /// For each other fault, its first flow and what to do about it.
    unmended: BTreeMap<String, String>,
}

impl Fixes {
    /// For one denied packet. `None` where no NetworkPolicy would help.
    pub fn admitting(admit: &Admit) -> Option<Self> {
        let none = Self::default();
        match admit {
            Admit::Openings(openings) => Some(Self { openings: openings.iter().cloned().collect(), ..none }),
            Admit::NeedsObjects(missing) => Some(Self { missing: [missing.clone()].into(), ..none }),
            Admit::Impossible(_) => None,
        }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        let verdict = &flow.verdict;
        match &verdict.admit {
            Some(Admit::Openings(openings)) => self.openings.extend(openings.iter().cloned()),
            Some(Admit::NeedsObjects(missing)) => drop(self.missing.insert(missing.clone())),
            _ if verdict.outcome.is_failure() && self.unmended.len() < MOST_UNMENDED => {
                self.unmended.entry(words::fate(verdict)).or_insert_with(|| {
                    let fix = match (&verdict.fix, &verdict.fix_node) {
                        (Some(command), Some(node)) => {
                            format!("\nOn {}, run: {}", clean(node), clean(command))
                        }
                        (Some(advice), None) => format!("\n{}", clean(advice)),
                        (None, _) => String::new(),
                    };
                    format!("{}, {}{fix}", clean(&words::way(flow)), clean(&words::fate(verdict)))
                });
            }
            _ => {}
        }
    }

    /// The manifests, or nothing where no NetworkPolicy would help.
    pub fn manifests(&self, scope: FixScope) -> io::Result<String> {
        let mut policies: BTreeMap<_, Ports<'_>> = BTreeMap::new();
        for opening in self.openings.iter().filter(|opening| missing_pod(opening, scope).is_none()) {
            let ports = policies.entry((&opening.namespace, &opening.pods, opening.side)).or_default();
            let remotes = ports.entry((opening.protocol.to_string(), opening.port)).or_default();
            remotes.extend((scope == FixScope::Source).then_some(&opening.remote));
        }
        let manifests = policies.iter().map(|(&(namespace, pods, side), ports)| Manifest {
            namespace,
            pods,
            side,
            ports,
        });
        manifests.map(|manifest| manifest.text()).collect()
    }

    /// The manifests, with a warning for each fault that they leave.
    pub fn conclude(mut self, scope: FixScope) -> anyhow::Result<String> {
        let manifests = self.manifests(scope)?;
        self.missing.extend(self.openings.iter().filter_map(|opening| missing_pod(opening, scope)));
        self.unmended.values().for_each(|flow| warn(format_args!("no NetworkPolicy mends {flow}")));
        if !self.missing.is_empty() {
            let missing = list(&Vec::from_iter(&self.missing), 3);
            let remedy =
                format!("Save the cluster's objects, and add `--objects cluster.yaml`:\n{SAVE_COMMAND}");
            if manifests.is_empty() {
                bail!("cannot write a NetworkPolicy without {missing}.\n{remedy}");
            }
            warn(format_args!("some flows are left out of the fix, for want of {missing}.\n{remedy}"));
        } else if manifests.is_empty() && self.unmended.is_empty() {
            warn("no flow failed, so there is nothing to fix");
        }
        Ok(manifests)
    }
}

fn missing_pod(opening: &Opening, scope: FixScope) -> Option<String> {
    match (&opening.remote, scope) {
        (Remote::MissingPod(address), FixScope::Source) => Some(format!("the pod at {address}")),
        _ => None,
    }
}

/// Who is admitted on each protocol and port. Nobody stands for anybody, as in a manifest.
type Ports<'a> = BTreeMap<(String, u16), Vec<&'a Remote>>;

struct Manifest<'a> {
    namespace: &'a str,
    pods: &'a Selector,
    side: Side,
    ports: &'a Ports<'a>,
}

impl Manifest<'_> {
    fn text(&self) -> io::Result<String> {
        let mut text = "---\n".to_owned();
        for remark in self.remarks() {
            let options = textwrap::Options::new(80).initial_indent("# ").subsequent_indent("# ");
            let options = options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
            text += &(textwrap::fill(&clean(&remark), options) + "\n");
        }
        let spec = self.spec();
        let manifest = json!({
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": {
                "name": self.name(&spec),
                "namespace": self.namespace,
                "labels": { "app.kubernetes.io/managed-by": "podpath" },
            },
            "spec": spec,
        });
        // No valid label has a character that needs cleaning.
        let yaml = serde_saphyr::to_string(&manifest).map_err(io::Error::other)?;
        Ok(yaml.lines().fold(text, |text, line| text + &clean(line) + "\n"))
    }

    fn spec(&self) -> Value {
        let rules = self.ports.iter().map(|((protocol, port), remotes)| {
            let mut rule = json!({ "ports": [{ "protocol": protocol, "port": port }] });
            if !remotes.is_empty() {
                rule[self.side.preposition()] = remotes.iter().copied().map(peer).collect();
            }
            rule
        });
        json!({
            "podSelector": self.pods,
            "policyTypes": [if self.side == Side::Ingress { "Ingress" } else { "Egress" }],
            self.side.to_string(): rules.collect::<Value>(),
        })
    }

    /// It ends in a hash of the rules, for `kubectl apply` would replace an earlier fix of the same name.
    fn name(&self, spec: &Value) -> String {
        let app =
            ["app.kubernetes.io/name", "app", "k8s-app", "name"].iter().find_map(|key| self.pods.label(key));
        let app = app.unwrap_or_default().to_ascii_lowercase();
        let words = app.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let app: String = words.flat_map(|word| word.chars().chain(['-'])).take(36).collect();
        let hash: String = hex::encode(Sha256::digest(spec.to_string())).chars().take(8).collect();
        format!("podpath-{app}-{}-{hash}", self.side).replace("--", "-").replace("--", "-")
    }

    fn remarks(&self) -> Vec<String> {
        let pods = format!("{} in {}", pods(self.pods), self.namespace);
        let mut remarks = Vec::new();
        for ((protocol, port), remotes) in self.ports {
            let named: Vec<_> = remotes.iter().copied().map(describe).collect();
            let named = if named.is_empty() { "anywhere".to_owned() } else { list(&named, usize::MAX) };
            remarks.push(match self.side {
                Side::Ingress => format!("Admits {protocol} {port} to {pods}, from {named}."),
                Side::Egress => format!("Admits {protocol} {port} from {pods}, to {named}."),
            });
        }
        remarks.push(format!(
            "Another policy isolates these pods for {} already, so this one only adds.",
            self.side
        ));
        let remotes = || self.ports.values().flatten();
        if remotes().any(|remote| matches!(remote, Remote::Node(..))) {
            let stale =
                "These ipBlocks go stale when a server is replaced; `--fix-scope port` needs no address.";
            remarks.push(stale.into());
            remarks.extend((self.side == Side::Ingress).then(|| {
                "They also admit what those nodes masquerade, such as NodePort traffic. If the pod moves, add \
                 the tunnel address of the node that it left."
                    .into()
            }));
        }
        let is_unlabelled = |remote: &&Remote| matches!(remote, Remote::Pods { pods, .. } if pods.is_empty());
        if self.pods.is_empty() || remotes().any(is_unlabelled) {
            remarks.push(
                "A pod here has no lasting label, so its namespace stands for it. Label it to narrow this."
                    .into(),
            );
        }
        remarks
    }
}

fn peer(remote: &Remote) -> Value {
    match remote {
        Remote::Pods { namespace: None, pods } => json!({ "podSelector": pods }),
        Remote::Pods { namespace: Some(namespace), pods } => {
            json!({ "namespaceSelector": namespace, "podSelector": pods })
        }
        Remote::Node(address, _) | Remote::Outside(address) | Remote::MissingPod(address) => {
            json!({ "ipBlock": { "cidr": IpNet::from(*address) } })
        }
    }
}

fn pods(selector: &Selector) -> String {
    if selector.is_empty() { "all pods".to_owned() } else { format!("the pods with {selector}") }
}

fn describe(remote: &Remote) -> String {
    match remote {
        Remote::Pods { namespace, pods: selector } => {
            let name = namespace.as_ref().and_then(|it| it.label(crate::policy::NAMESPACE_NAME));
            format!("{} in {}", pods(selector), name.unwrap_or("the same namespace"))
        }
        Remote::Node(address, whose) => format!("{address} ({whose})"),
        Remote::Outside(address) | Remote::MissingPod(address) => address.to_string(),
    }
}
