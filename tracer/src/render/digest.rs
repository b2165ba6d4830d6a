//! Flows folded into kinds, so that a thousand like flows are shown once. Its memory is bounded.

use std::collections::BTreeMap;
use std::net::IpAddr;

use foldhash::HashMap;
use jiff::Timestamp;

use super::common_ground::{Seen, Shared};
use crate::diagnose::{Cause, FlowReport, Outcome, Party};
use crate::path::Direction;

/// A client, and the target as the client named it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PairKey {
    proto: String,
    client: Party,
    dst: IpAddr,
    dport: Option<u16>,
}

/// What happened to a flow, whoever its ends were.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct FateKey {
    outcome: Outcome,
    cause: Option<Cause>,
    node: Option<String>,
    direction: Option<Direction>,
    /// The policies, or else the firewall's rule. Calico's own drop is another rule for each pod.
    culprits: Vec<String>,
    /// A delivered flow with something to say is shown apart from the plain ones.
    remarked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KindKey {
    pair: PairKey,
    backend: IpAddr,
    fate: FateKey,
}

impl KindKey {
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
            fate: FateKey {
                outcome: verdict.outcome,
                cause: verdict.cause,
                node: verdict.node.clone(),
                direction: verdict.direction,
                culprits: match verdict.cause {
                    Some(Cause::Firewall) => verdict.rule.iter().map(ToString::to_string).collect(),
                    _ => verdict.policies.clone(),
                },
                remarked: verdict.outcome == Outcome::Delivered && !verdict.why.is_empty(),
            },
        }
    }
}

/// Flows of one client to one target and backend that met the same fate.
pub struct Kind {
    /// The one that stands for all: the first whose evidence is the strongest.
    pub flow: FlowReport,
    pub count: u64,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    shared: Shared,
    pair: PairKey,
}

/// The kinds that met one fate: to the reader, one fault.
#[derive(Default)]
pub struct Fate {
    pub kinds: Vec<Kind>,
    /// Flows of further kinds, for which there was no room.
    pub unlisted: u64,
}

#[derive(Default)]
struct Pair {
    count: u64,
    delivered: Seen,
}

pub struct Digest {
    room: usize,
    fates: HashMap<FateKey, Fate>,
    /// Each kind's place among its fate's kinds.
    places: HashMap<KindKey, usize>,
    pairs: HashMap<PairKey, Pair>,
    pub outcomes: BTreeMap<Outcome, u64>,
}

impl Digest {
    /// Each fate lists up to `room` kinds, so that a flood of one fate hides no other. Once there are four
    /// times as many in all, a new fate lists only its first.
    pub fn new(room: usize) -> Self {
        Self {
            room,
            fates: HashMap::default(),
            places: HashMap::default(),
            pairs: HashMap::default(),
            outcomes: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        *self.outcomes.entry(flow.verdict.outcome).or_default() += 1;
        let key = KindKey::of(flow);
        let fate = self.fates.entry(key.fate.clone()).or_default();
        let has_room = fate.kinds.len() < self.room && self.places.len() < 4 * self.room;
        if let Some(kind) = self.places.get(&key).and_then(|&place| fate.kinds.get_mut(place)) {
            kind.add(flow);
        } else if has_room || fate.kinds.is_empty() {
            self.pairs.entry(key.pair.clone()).or_default();
            self.places.insert(key.clone(), fate.kinds.len());
            fate.kinds.push(Kind::new(flow, key.pair.clone()));
        } else {
            fate.unlisted += 1;
        }
        if let Some(pair) = self.pairs.get_mut(&key.pair) {
            pair.count += 1;
            if flow.verdict.outcome == Outcome::Delivered {
                pair.delivered.add(flow);
            }
        }
    }

    pub fn total(&self) -> u64 {
        self.outcomes.values().sum()
    }

    /// Failures first, the commonest of them leading. Each fate's kinds are in order of target and client.
    pub fn fates(&self) -> Vec<(&Fate, Vec<&Kind>)> {
        let mut fates: Vec<_> = self.fates.iter().collect();
        fates.sort_by_cached_key(|(key, fate)| {
            let count = fate.kinds.iter().map(|kind| kind.count).sum::<u64>() + fate.unlisted;
            let rank = (!key.outcome.is_failure()).then_some(key.outcome);
            let first = fate.kinds.first().map(|kind| (kind.first_seen, kind.flow.src, kind.flow.sport));
            (rank, !key.remarked, std::cmp::Reverse(count), key.outcome, &key.node, first)
        });
        fates.into_iter().map(|(_, fate)| (fate, fate.in_order())).collect()
    }

    /// How many flows of any fate the kind's client had to its target.
    pub fn count_of_pair(&self, kind: &Kind) -> u64 {
        self.pairs.get(&kind.pair).map_or(kind.count, |pair| pair.count)
    }

    /// Where only some of a pair's flows failed: what sets those apart from the delivered ones.
    pub fn common_ground(&self, kind: &Kind) -> Option<String> {
        let pair = self.pairs.get(&kind.pair).filter(|_| kind.flow.verdict.outcome.is_failure())?;
        kind.shared.against(&pair.delivered)
    }
}

impl Fate {
    fn in_order(&self) -> Vec<&Kind> {
        let mut kinds: Vec<_> = self.kinds.iter().collect();
        kinds.sort_by_key(|kind| {
            let flow = &kind.flow;
            (flow.dst, flow.dport, &flow.proto, &flow.client.node, flow.src, flow.server.address)
        });
        kinds
    }
}

impl Kind {
    fn new(flow: &FlowReport, pair: PairKey) -> Self {
        Self {
            flow: flow.clone(),
            count: 1,
            first_seen: flow.first_seen,
            last_seen: flow.last_seen,
            shared: Shared::of(flow),
            pair,
        }
    }

    fn add(&mut self, flow: &FlowReport) {
        self.count += 1;
        self.first_seen = self.first_seen.min(flow.first_seen);
        self.last_seen = self.last_seen.max(flow.last_seen);
        if flow.verdict.outcome.is_failure() {
            self.shared.add(flow);
        }
        if flow.verdict.evidence < self.flow.verdict.evidence {
            self.flow = flow.clone();
        }
    }
}
