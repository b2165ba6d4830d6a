//! The released items of `podpath::netfilter`.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::net::SocketAddr;
use std::path::Path;

use podpath::netfilter::{
    Action, Backend, Basis, Blame, Chain, Decision, Ending, Family, HookPoint, ObservedDrop, Query,
    RejectWith, Replay, Rule, RuleRef, Ruleset, SavedFile, SeenPacket, Step, Table, Tracking, Way, blame,
    decode, parse_routes, read_saved,
};
use podpath::recording::{Conntrack, CtState, Event, Firewall, Hook, Mark, Snapshot, Tuple};
use serde::Serialize;

structs! {
    Blame {
        culprit: Option<(Ending, Basis)>, candidates: Vec<Ending>, moved: Vec<RuleRef>, changed: bool,
        notes: Vec<String>,
    }
    Ending {
        result: Decision, reject_with: Option<RejectWith>, rule: Option<RuleRef>, path: Vec<String>,
        reasons: Vec<String>, packet: SeenPacket, steps: Vec<Step>,
    }
    ObservedDrop { tuple: Option<Tuple>, mark: Option<Mark>, by_nf_tables: bool, answered: bool }
    Query {
        tuple: Tuple, sport_known: bool, dport_known: bool, tcp_flags: Option<u8>, icmp: Option<(u8, u8)>,
        length: Option<u32>, ttl: Option<u8>, tos: Option<u8>, ordinary: bool, mark: Option<Mark>,
        way: Way, input: Option<&'static str>, output: Option<&'static str>, tracking: Tracking,
        host: Option<&'static Snapshot>, symmetric: bool, hook: Option<Hook>,
    }
    Replay {
        result: Decision, endings: Vec<Ending>, omitted: usize, premises: Vec<String>,
        doubts: Vec<String>,
    }
    RuleRef {
        backend: Backend, family: Family, table: String, chain: String, index: Option<usize>,
        text: String, counter_delta: Option<u64>, hook: Option<HookPoint>, comments: Vec<String>,
    }
    SavedFile { name: String, text: String }
    SeenPacket {
        tuple: Tuple, addresses_known: bool, ports_known: bool, mark: Option<Mark>, input: Option<String>,
        output: Option<String>,
    }
    Step { rule: RuleRef, depth: usize, action: Action, element: Option<String>, assumed: bool }
}

fields! {
    Chain { name: String, rules: Vec<Rule> }
    Rule { text: String, comments: Vec<String>, counter: Option<u64> }
    Table { backend: Backend, family: Family, name: String }
}

enums! {
    Action {
        Accept, Drop, Reject, Jump(String), Goto(String), Return, Mark(Option<Mark>),
        Dnat(Option<String>), Snat(Option<String>), Notrack, Continue, Unknown,
    }
    Backend { IptablesLegacy, IptablesNft, Nftables }
    Basis { Replay, EndState, Counters }
    Decision { Drop, Reject, Accept, Unknown }
    Family { Ip, Ip6, Inet, Bridge, Netdev, Arp }
    HookPoint { Ingress, Prerouting, Input, Forward, Output, Postrouting, Egress }
    RejectWith {
        TcpReset, PortUnreachable, HostUnreachable, NetUnreachable, Prohibited, OtherIcmp,
    }
    Tracking { Entry(Conntrack), State(CtState), Invalid, Untracked, Unknown }
    Way { ToNode, Forwarded, Received, FromNode, Loopback }
}

traits! {
    Action: Clone, Debug, Eq, Send, Sync, Serialize;
    Backend: Copy, Debug, Ord, Hash, Send, Sync, Serialize, Display;
    Basis: Copy, Debug, Eq, Send, Sync;
    Blame: Clone, Debug, PartialEq, Send, Sync;
    Chain: Debug, Default, Send, Sync;
    Decision: Copy, Debug, Ord, Hash, Send, Sync, Serialize;
    Ending: Clone, Debug, PartialEq, Send, Sync, Serialize;
    Family: Copy, Debug, Ord, Hash, Send, Sync, Serialize, Display;
    HookPoint: Copy, Debug, Ord, Hash, Send, Sync, Serialize, From<Hook>, Display;
    ObservedDrop: Copy, Debug, Default, Send, Sync;
    Query<'static>: Copy, Debug, Send, Sync;
    RejectWith: Copy, Debug, Ord, Hash, Send, Sync, Serialize, Display;
    Replay: Clone, Debug, PartialEq, Send, Sync;
    Rule: Debug, Send, Sync;
    RuleRef: Clone, Debug, Eq, Hash, Send, Sync, Serialize, Display;
    Ruleset: Debug, Default, Send, Sync;
    SavedFile: Send, Sync;
    SeenPacket: Clone, Debug, Eq, Send, Sync;
    Step: Clone, Debug, PartialEq, Send, Sync, Serialize;
    Table: Debug, Send, Sync;
    Tracking: Copy, Debug, Eq, Send, Sync;
    Way: Copy, Debug, Eq, Hash, Send, Sync;
}

functions! {
    fn blame(before: Option<&Ruleset>, after: &Ruleset, query: &Query<'_>, seen: &ObservedDrop)
        -> Blame;
    fn decode(bytes: &[u8]) -> String;
    fn parse_routes(text: &str) -> anyhow::Result<Snapshot>;
    fn read_saved(path: &Path) -> anyhow::Result<String>;
}

methods! {
    Decision { fn discards(this: Decision) -> bool; }
    Ending { fn note_and_conditions(this: &Ending) -> (Option<&str>, &[String]); }
    Query { fn new(tuple: Tuple, way: Way) -> Query<'static>; }
    Replay { fn certain(this: &Replay) -> Option<&Ending>; }
    Rule { fn discards(this: &Rule) -> bool; }
    Ruleset {
        fn from_saved(files: &[SavedFile], ipv6: bool) -> anyhow::Result<Ruleset>;
        fn from_firewall(firewall: &Firewall) -> Ruleset;
        fn table['s](this: &'s Ruleset, backend: Backend, family: Family, name: &str) -> Option<&'s Table>;
        fn table_of['s](this: &'s Ruleset, rule: &RuleRef) -> Option<&'s Table>;
        fn replay(this: &Ruleset, query: &Query<'_>) -> Replay;
        fn destinations(this: &Ruleset, query: &Query<'_>) -> Option<Vec<SocketAddr>>;
    }
    SavedFile { fn read(path: &Path) -> anyhow::Result<SavedFile>; }
    Step { fn enclosing(steps: &[Step]) -> impl Iterator<Item = &Step>; }
    Table {
        fn chains(this: &Table) -> impl Iterator<Item = &Chain>;
        fn chain['s](this: &'s Table, name: &str) -> Option<&'s Chain>;
        fn target_of['s](this: &'s Table, rule: &Rule) -> Option<&'s Chain>;
    }
    Tracking { fn of(event: &Event) -> Tracking; }
}
