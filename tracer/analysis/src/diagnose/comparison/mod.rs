//! Where only some flows fail: what sets them apart from the delivered ones.
//!
//! The flows of one fault are compared with the delivered flows that are most like them, and then with wider
//! and wider scopes, until a difference shows that is no coincidence. Memory is bounded: past a limit, a
//! random sample of the flows is compared.

mod attributes;
mod differences;
mod summary;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;
use std::net::IpAddr;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use serde::Serialize;

use self::attributes::Attributes;
use self::attributes::Field;
pub use self::attributes::HeaderFields;
use self::differences::Samples;
use self::differences::{Condition, Difference};
use super::{Cause, FlowReport, Outcome, Verdict};
use crate::path::Direction;

/// Later faults get no comparison.
const MAX_FAULTS: usize = 32;
const MAX_FAILED_FLOWS: usize = 256;

/// What happened to a flow, whoever its client and its server were.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct VerdictKey {
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
    /// The firewall's rule, or else the policies: Calico's own drop is another rule for each pod.
    #[serde(skip)]
    blocked_by: Vec<String>,
}

impl VerdictKey {
    pub fn of(verdict: &Verdict) -> Self {
        let blocked_by = match verdict.cause {
            Some(Cause::Firewall) => verdict.rule.iter().map(ToString::to_string).collect(),
            _ => verdict.policies.clone(),
        };
        let Verdict { outcome, cause, direction, .. } = *verdict;
        Self { outcome, cause, node: verdict.node.clone(), direction, blocked_by }
    }
}

/// What the delivered flows of a comparison share with a failed one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    ClientAndTarget,
    Target,
    Nodes,
    All,
}

/// How the flows of one fault differ from the delivered flows.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub verdict: VerdictKey,
    pub scope: Scope,
    /// How many flows were compared.
    pub failed: usize,
    pub delivered: usize,
    /// There were more flows, and these are a random sample.
    pub sampled: bool,
    /// The best explanation first. Empty where there were enough flows, and no field separates them.
    pub differences: Vec<Difference>,
    pub summary: String,
}

/// Takes flows one at a time, so that a live trace can use it.
pub struct FlowComparer {
    failed: HashMap<VerdictKey, Reservoir>,
    delivered: Reservoir,
}

impl FlowComparer {
    pub fn new(max_delivered_flows: usize) -> Self {
        Self { failed: HashMap::default(), delivered: Reservoir::new(max_delivered_flows) }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        if flow.verdict.outcome == Outcome::Delivered {
            self.delivered.add(flow);
        } else if flow.verdict.outcome.is_failure() {
            let key = VerdictKey::of(&flow.verdict);
            if self.failed.len() < MAX_FAULTS || self.failed.contains_key(&key) {
                self.failed.entry(key).or_insert_with(|| Reservoir::new(MAX_FAILED_FLOWS)).add(flow);
            }
        }
    }

    pub fn comparisons(&self) -> Vec<Comparison> {
        let mut comparisons: Vec<_> =
            self.failed.iter().filter_map(|(key, failed)| self.comparison(key, failed)).collect();
        comparisons.sort_by(|a, b| a.verdict.cmp(&b.verdict));
        comparisons
    }

    fn comparison(&self, key: &VerdictKey, failed: &Reservoir) -> Option<Comparison> {
        // A rule says itself what it matches, so flows to other targets would add nothing.
        let scopes: &[Scope] = match key.blocked_by.is_empty() {
            true => &[Scope::ClientAndTarget, Scope::Target, Scope::Nodes, Scope::All],
            false => &[Scope::ClientAndTarget, Scope::Target],
        };
        for &scope in scopes {
            let samples = self.samples(failed, scope);
            let differences = samples.differences();
            // With enough flows here, what a wider scope finds would not explain why these others got through.
            if !differences.is_empty() || samples.has_enough_flows() {
                let mut comparison = Comparison {
                    verdict: key.clone(),
                    scope,
                    failed: samples.failed.len(),
                    delivered: samples.delivered.len(),
                    sampled: failed.is_partial() || self.delivered.is_partial(),
                    differences,
                    summary: String::new(),
                };
                comparison.summary = summary::of(&comparison);
                return Some(comparison);
            }
        }
        None
    }

    fn samples<'a>(&'a self, failed: &'a Reservoir, scope: Scope) -> Samples<'a> {
        let groups: HashSet<_> = failed.flows.iter().map(|flow| flow.group(scope)).collect();
        let delivered = self.delivered.flows.iter().filter(|flow| groups.contains(&flow.group(scope)));
        Samples {
            failed: failed.flows.iter().map(|flow| &flow.attributes).collect(),
            delivered: delivered.map(|flow| &flow.attributes).collect(),
        }
    }
}

struct SampledFlow {
    client: IpAddr,
    target: (String, IpAddr, Option<u16>),
    nodes: [Option<String>; 2],
    attributes: Attributes,
}

#[derive(PartialEq, Eq, Hash)]
struct Group<'a> {
    client: Option<IpAddr>,
    target: Option<&'a (String, IpAddr, Option<u16>)>,
    nodes: Option<&'a [Option<String>; 2]>,
}

impl SampledFlow {
    fn of(flow: &FlowReport) -> Self {
        Self {
            client: flow.src,
            target: (flow.proto.clone(), flow.dst, flow.dport),
            nodes: [flow.client.node.clone(), flow.server.node.clone()],
            attributes: Attributes::of(flow),
        }
    }

    fn group(&self, scope: Scope) -> Group<'_> {
        Group {
            client: (scope == Scope::ClientAndTarget).then_some(self.client),
            target: matches!(scope, Scope::ClientAndTarget | Scope::Target).then_some(&self.target),
            nodes: (scope == Scope::Nodes).then_some(&self.nodes),
        }
    }
}

/// A reservoir sample. It draws by a fixed hash, so that the same flows give the same report.
struct Reservoir {
    flows: Vec<SampledFlow>,
    capacity: usize,
    offered: u64,
}

impl Reservoir {
    fn new(capacity: usize) -> Self {
        Self { flows: Vec::new(), capacity, offered: 0 }
    }

    fn add(&mut self, flow: &FlowReport) {
        self.offered += 1;
        if self.flows.len() < self.capacity {
            return self.flows.push(SampledFlow::of(flow));
        }
        let drawn = FixedState::default().hash_one(self.offered) % self.offered;
        if let Some(replaced) = usize::try_from(drawn).ok().and_then(|index| self.flows.get_mut(index)) {
            *replaced = SampledFlow::of(flow);
        }
    }

    fn is_partial(&self) -> bool {
        self.offered > self.flows.len() as u64
    }
}
