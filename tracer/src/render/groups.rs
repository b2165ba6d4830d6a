//! Groups similar flows, so that a thousand of them are shown once. Memory is bounded.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;
use jiff::Timestamp;

use super::status::Status;
use super::times::Times;
use podpath_analysis::diagnose::{Cause, FlowReport, Outcome, Party, VerdictKey};

/// A client, and the target as the client named it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PairKey {
    proto: String,
    client: Party,
    dst: IpAddr,
    dport: Option<u16>,
}

/// Flows with one such key are shown together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct SectionKey {
    status: Status,
    verdict: VerdictKey,
    degraded: Option<(Cause, Option<String>)>,
    /// A delivered flow with a remark is shown separately.
    has_remarks: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupKey {
    pair: PairKey,
    backend: IpAddr,
    section: SectionKey,
}

impl GroupKey {
    pub fn of(flow: &FlowReport) -> Self {
        let verdict = &flow.verdict;
        Self {
            pair: PairKey {
                proto: flow.proto.clone(),
                client: Party { port: None, ..flow.client.clone() },
                dst: flow.dst,
                dport: flow.dport,
            },
            backend: flow.server.address,
            section: SectionKey {
                status: Status::of(verdict),
                verdict: VerdictKey::of(verdict),
                degraded: verdict.degraded.as_ref().map(|degraded| (degraded.cause, degraded.node.clone())),
                has_remarks: !verdict.remarks.is_empty(),
            },
        }
    }
}

/// Flows of one client to one target and backend with the same verdict.
pub struct FlowGroup {
    /// Represents the group: the first flow with the strongest evidence, or the slowest degraded one.
    pub flow: FlowReport,
    pub count: u64,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    pub times: Times,
    pair: PairKey,
}

/// The groups that share a verdict: to the reader, one fault.
#[derive(Default)]
pub struct VerdictGroup {
    pub members: Vec<FlowGroup>,
    /// Flows of further groups, which did not fit.
    pub unlisted: u64,
}

pub struct FlowGroups {
    capacity: usize,
    by_verdict: HashMap<SectionKey, VerdictGroup>,
    /// Each group's index in the `members` of its verdict.
    indexes: HashMap<GroupKey, usize>,
    /// How many flows each pair had.
    pairs: HashMap<PairKey, u64>,
    pub outcomes: BTreeMap<Outcome, u64>,
    pub statuses: BTreeMap<Status, u64>,
}

impl FlowGroups {
    /// Each verdict lists up to `capacity` groups, so that a flood of one verdict hides no other. Once there
    /// are four times as many in all, a new verdict lists only its first.
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            by_verdict: HashMap::default(),
            indexes: HashMap::default(),
            pairs: HashMap::default(),
            outcomes: BTreeMap::new(),
            statuses: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        *self.outcomes.entry(flow.verdict.outcome).or_default() += 1;
        let key = GroupKey::of(flow);
        *self.statuses.entry(key.section.status).or_default() += 1;
        let same_verdict = self.by_verdict.entry(key.section.clone()).or_default();
        let has_capacity =
            same_verdict.members.len() < self.capacity && self.indexes.len() < 4 * self.capacity;
        if let Some(group) = self.indexes.get(&key).and_then(|&index| same_verdict.members.get_mut(index)) {
            group.add(flow);
        } else if has_capacity || same_verdict.members.is_empty() {
            self.pairs.entry(key.pair.clone()).or_default();
            self.indexes.insert(key.clone(), same_verdict.members.len());
            same_verdict.members.push(FlowGroup::new(flow, key.pair.clone()));
        } else {
            same_verdict.unlisted += 1;
        }
        if let Some(count) = self.pairs.get_mut(&key.pair) {
            *count += 1;
        }
    }

    pub fn total(&self) -> u64 {
        self.outcomes.values().sum()
    }

    /// The worst first, the most frequent leading. Each verdict's groups are sorted by target and client.
    pub fn by_verdict(&self) -> Vec<(&VerdictGroup, Vec<&FlowGroup>)> {
        let mut by_verdict: Vec<_> = self.by_verdict.iter().collect();
        by_verdict.sort_by_cached_key(|(key, same_verdict)| {
            let count =
                same_verdict.members.iter().map(|group| group.count).sum::<u64>() + same_verdict.unlisted;

            let first = same_verdict
                .members
                .first()
                .map(|group| (group.first_seen, group.flow.src, group.flow.sport));
            (
                key.status,
                !key.has_remarks,
                std::cmp::Reverse(count),
                key.verdict.outcome,
                &key.verdict.node,
                first,
            )
        });
        by_verdict.into_iter().map(|(_, same_verdict)| (same_verdict, same_verdict.in_order())).collect()
    }

    /// How many flows with any verdict the group's client had to its target.
    pub fn count_of_pair(&self, group: &FlowGroup) -> u64 {
        self.pairs.get(&group.pair).copied().unwrap_or(group.count)
    }
}

impl VerdictGroup {
    fn in_order(&self) -> Vec<&FlowGroup> {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|group| {
            let flow = &group.flow;
            (flow.dst, flow.dport, &flow.proto, &flow.client.node, flow.src, flow.server.address)
        });
        members
    }
}

impl FlowGroup {
    fn new(flow: &FlowReport, pair: PairKey) -> Self {
        let mut times = Times::default();
        times.add(&flow.timing);
        let (first_seen, last_seen) = (flow.first_seen, flow.last_seen);
        Self { flow: flow.clone(), count: 1, first_seen, last_seen, times, pair }
    }

    fn add(&mut self, flow: &FlowReport) {
        self.count += 1;
        self.first_seen = self.first_seen.min(flow.first_seen);
        self.last_seen = self.last_seen.max(flow.last_seen);
        self.times.add(&flow.timing);
        let is_slower = self.status() == Status::Degraded && delay_ms(flow) > delay_ms(&self.flow);
        if is_slower || flow.verdict.evidence < self.flow.verdict.evidence {
            self.flow = flow.clone();
        }
    }

    pub fn status(&self) -> Status {
        Status::of(&self.flow.verdict)
    }
}

fn delay_ms(FlowReport { timing, .. }: &FlowReport) -> f64 {
    let waits =
        [timing.round_trip_ms, timing.server_ms, Some(timing.retransmission_ms), Some(timing.window_full_ms)];
    waits.into_iter().flatten().sum()
}
