//! The policy evaluator: what policies do with a packet, from the objects alone. [`Evaluator::check`] asks one
//! side of one endpoint, and [`Evaluator::answer`] the whole path. [`ask`] takes names, and [`impact`] compares a
//! whole cluster before and after a change.

mod ask;
mod decision;
mod endpoint;
mod explanation;
mod groups;
mod impact;
mod matching;
mod notes;
mod parties;
mod path;
mod recorded;
mod reply;
mod routes;
mod selection;
mod servers;
mod tiers;
mod unknown;

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use foldhash::HashMap;
use podpath_recording::{Proto, Tuple};
use serde::Serialize;

pub use ask::{Client, Target, ask};
pub use decision::{Check, Checkpoint, DecidedAction, DecidedBy, Decision, Leg, Stage, Subject};
pub use endpoint::Endpoint;
pub use explanation::explain;
pub use impact::{Impact, Summary, impact};
pub use matching::{Miss, Why};
pub use notes::{policy_notes, saving_notes};
pub use recorded::replay_flows;
pub use reply::{Basis, Reply, denied_questions};
pub use tiers::{PolicyWalk, RuleWalk, TierWalk};
pub use unknown::Unknown;

use crate::kubernetes::Objects;
use crate::kubernetes::calico::CalicoVersion;
use endpoint::Labelled;
use selection::Selected;

/// In the order in which they outweigh each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    Denied,
    Unknown,
    Allowed,
}

impl Reach {
    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Unknown => "unknown",
            Self::Allowed => "allowed",
        }
    }
}

/// The first packet of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Packet {
    pub proto: Proto,
    pub source: IpAddr,
    /// None for any ephemeral port.
    pub source_port: Option<u16>,
    pub destination: IpAddr,
    pub port: u16,
}

impl From<Tuple> for Packet {
    fn from(tuple: Tuple) -> Self {
        let Tuple { proto, src, sport, dst, dport } = tuple;
        Self { proto, source: src, source_port: Some(sport), destination: dst, port: dport }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Question {
    /// From the client's own address, to the server's.
    pub packet: Packet,
    /// What the client calls, where kube-proxy translates that to the server's address.
    pub service: Option<SocketAddr>,
}

impl From<Packet> for Question {
    fn from(packet: Packet) -> Self {
        Self { packet, service: None }
    }
}

#[derive(Clone, Debug)]
pub struct Answer<'a> {
    pub result: Reach,
    /// In the order of the path, also those after a denial.
    pub checks: Vec<Check<'a>>,
    pub unknown: Option<Unknown<'a>>,
}

impl<'a> Answer<'a> {
    pub fn unknown(reason: Unknown<'a>) -> Self {
        Self { result: Reach::Unknown, checks: Vec::new(), unknown: Some(reason) }
    }

    fn of(checks: Vec<Check<'a>>) -> Self {
        let worst = checks.iter().min_by_key(|check| check.result);
        let (result, unknown) = worst.map_or((Reach::Allowed, None), |check| (check.result, check.unknown));
        Self { result, checks, unknown }
    }

    /// The first check that denies it or is in doubt. For an allowed packet, the last one in which a rule matched.
    pub fn deciding(&self) -> Option<&Check<'a>> {
        if self.result != Reach::Allowed {
            return self.checks.iter().find(|check| check.result == self.result);
        }
        let of_request = || self.checks.iter().rev().filter(|check| check.leg == Leg::Request);
        of_request().find(|check| !matches!(check.decision, Decision::Open)).or_else(|| of_request().next())
    }

    pub fn denials(&self) -> impl Iterator<Item = &Check<'a>> {
        self.checks.iter().filter(|check| check.result == Reach::Denied)
    }
}

/// Whose reading of the policies counts. None is the Kubernetes specification's.
type Dialect = Option<CalicoVersion>;

pub struct Evaluator<'a> {
    objects: &'a Objects,
    /// Two where Calico's version is not known: the newest, and one with all the older behaviour.
    dialects: Vec<Dialect>,
    at_address: Cache<IpAddr, Labelled<'a>>,
    /// By the subject's place in memory.
    selected: Cache<(usize, Dialect), Selected<'a>>,
}

type Cache<K, T> = RefCell<HashMap<K, Rc<[T]>>>;

fn cached<K: std::hash::Hash + Eq, T>(cache: &Cache<K, T>, key: K, make: impl FnOnce() -> Vec<T>) -> Rc<[T]> {
    if let Some(found) = cache.borrow().get(&key) {
        return found.clone();
    }
    let made: Rc<[T]> = make().into();
    cache.borrow_mut().insert(key, made.clone());
    made
}

impl<'a> Evaluator<'a> {
    pub fn new(objects: &'a Objects) -> Self {
        let policies = objects.policy_objects();
        let dialects = match policies.version() {
            Some(version) => vec![Some(version)],
            None if policies.has_calico_kinds() || objects.nodes().any(|node| node.has_calico) => {
                vec![Some(CalicoVersion::v3(32)), Some(CalicoVersion::v3(29))]
            }
            None => vec![None],
        };
        Self { objects, dialects, at_address: Cache::default(), selected: Cache::default() }
    }

    pub fn objects(&self) -> &'a Objects {
        self.objects
    }
}
