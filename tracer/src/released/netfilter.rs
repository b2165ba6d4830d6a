//! Replay, with the frozen snapshot and event of [`super::recording`] as its inputs.

use std::net::SocketAddr;

use podpath_netfilter as current;
pub use podpath_netfilter::{
    Action, Backend, Basis, Blame, Chain, Decision, Ending, Family, HookPoint, ObservedDrop, RejectWith,
    Replay, Rule, RuleRef, RuleStep as Step, SavedFile, SeenPacket, Table, Way, decode, read_saved,
};

use super::recording::{Conntrack, CtState, Event, Firewall, Hook, Mark, Snapshot, Tuple};

pub fn parse_routes(text: &str) -> anyhow::Result<Snapshot> {
    current::parse_routes(text).map(Into::into)
}

pub fn blame(before: Option<&Ruleset>, after: &Ruleset, query: &Query<'_>, seen: &ObservedDrop) -> Blame {
    query.as_current(|query| current::blame(before.map(|before| &before.0), &after.0, query, seen))
}

#[derive(Debug, Default)]
pub struct Ruleset(current::Ruleset);

impl Ruleset {
    pub fn from_saved(files: &[SavedFile], ipv6: bool) -> anyhow::Result<Self> {
        current::Ruleset::from_saved(files, ipv6).map(Self)
    }

    pub fn from_firewall(firewall: &Firewall) -> Self {
        Self(current::Ruleset::from_firewall(&firewall.clone().into()))
    }

    pub fn table(&self, backend: Backend, family: Family, name: &str) -> Option<&Table> {
        self.0.table(backend, family, name)
    }

    pub fn table_of(&self, rule: &RuleRef) -> Option<&Table> {
        self.0.table_of(rule)
    }

    pub fn replay(&self, query: &Query<'_>) -> Replay {
        query.as_current(|query| self.0.replay(query))
    }

    pub fn destinations(&self, query: &Query<'_>) -> Option<Vec<SocketAddr>> {
        query.as_current(|query| self.0.destinations(query))
    }
}

/// See [`podpath_netfilter::Query`].
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub tuple: Tuple,
    pub sport_known: bool,
    pub dport_known: bool,
    pub tcp_flags: Option<u8>,
    pub icmp: Option<(u8, u8)>,
    pub length: Option<u32>,
    pub ttl: Option<u8>,
    pub tos: Option<u8>,
    pub ordinary: bool,
    pub mark: Option<Mark>,
    pub way: Way,
    pub input: Option<&'a str>,
    pub output: Option<&'a str>,
    pub tracking: Tracking,
    pub host: Option<&'a Snapshot>,
    pub symmetric: bool,
    pub hook: Option<Hook>,
}

impl Query<'_> {
    pub fn new(tuple: Tuple, way: Way) -> Self {
        Self {
            tuple,
            sport_known: true,
            dport_known: true,
            tcp_flags: None,
            icmp: None,
            length: None,
            ttl: None,
            tos: None,
            ordinary: true,
            mark: Some(Mark(0)),
            way,
            input: None,
            output: None,
            tracking: Tracking::State(CtState::New),
            host: None,
            symmetric: false,
            hook: None,
        }
    }

    fn as_current<T>(&self, ask: impl FnOnce(&current::Query<'_>) -> T) -> T {
        let host = self.host.map(host_for_replay);
        ask(&current::Query {
            tuple: self.tuple,
            sport_known: self.sport_known,
            dport_known: self.dport_known,
            tcp_flags: self.tcp_flags,
            icmp: self.icmp,
            length: self.length,
            ttl: self.ttl,
            tos: self.tos,
            ordinary: self.ordinary,
            mark: self.mark,
            way: self.way,
            input: self.input,
            output: self.output,
            tracking: self.tracking.to_current(),
            host: host.as_ref(),
            symmetric: self.symmetric,
            hook: self.hook,
            without: &[],
        })
    }
}

/// Copies only what replay reads. In this interface, a host without routing rules has the kernel's default ones.
fn host_for_replay(host: &Snapshot) -> podpath_recording::Snapshot {
    let mut host = podpath_recording::Snapshot::from(Snapshot {
        links: host.links.clone(),
        addresses: host.addresses.clone(),
        routes: host.routes.clone(),
        routing_rules: host.routing_rules.clone(),
        ..Snapshot::default()
    });
    host.sections.insert(podpath_recording::Section::RoutingRules);
    host
}

/// See [`podpath_netfilter::Tracking`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    Entry(Conntrack),
    State(CtState),
    Invalid,
    Untracked,
    Unknown,
}

impl Tracking {
    pub fn of(event: &Event) -> Self {
        match event.conntrack {
            Some(entry) => Self::Entry(entry),
            None if event.untracked => Self::Untracked,
            None => Self::Invalid,
        }
    }

    fn to_current(self) -> current::Tracking {
        match self {
            Self::Entry(entry) => current::Tracking::Entry(entry),
            Self::State(state) => current::Tracking::State(state),
            Self::Invalid => current::Tracking::Invalid,
            Self::Untracked => current::Tracking::Untracked,
            Self::Unknown => current::Tracking::Unknown,
        }
    }
}
