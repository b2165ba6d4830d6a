//! The one rule model that every backend's dump is read into: tables of chains of rules.

use std::fmt;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use serde::Serialize;

use super::identity::Derived;
use super::op::{Op, Verdict};
use super::replay::Shortcuts;
use super::set::{IpSet, Set};
use super::{Decision, Ending, RuleRef};
use podpath_recording::Hook;

/// All the rules of one network namespace.
#[derive(Debug, Default)]
pub struct Ruleset {
    /// An edited copy shares the sets, and the tables that it leaves alone.
    pub(super) tables: Vec<Arc<Table>>,
    pub(super) ipsets: Arc<HashMap<String, IpSet>>,
    pub(super) gaps: Vec<Gap>,
    /// What was assumed in reading it, each as a sentence.
    pub(super) premises: Vec<String>,
    pub(super) derived: Derived,
}

/// Rules that exist, or may, and that replay can't see.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Gap {
    /// The packets that it concerns.
    pub family: Family,
    /// It matters only to a packet that gets to this hook.
    pub hook: Option<HookPoint>,
    /// Only iptables' nat table is missing, and its rules can't drop a packet.
    pub only_translates: bool,
    pub reason: String,
}

impl Gap {
    pub fn new(family: Family, reason: String) -> Self {
        Self { family, hook: None, only_translates: false, reason }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    IptablesLegacy,
    IptablesNft,
    Nftables,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::IptablesLegacy => "iptables-legacy",
            Self::IptablesNft => "iptables-nft",
            Self::Nftables => "nftables",
        })
    }
}

/// A table's family, by nft's names. The tables of iptables are `Ip`, and those of ip6tables `Ip6`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ip,
    Ip6,
    Inet,
    Bridge,
    Netdev,
    Arp,
}

impl Family {
    pub(super) fn of(ipv6: bool) -> Self {
        if ipv6 { Self::Ip6 } else { Self::Ip }
    }

    /// Whether a routed packet of that IP version passes this family's chains.
    pub(super) fn sees(self, ipv6: bool) -> bool {
        matches!(self, Self::Inet | Self::Netdev) || self == Self::of(ipv6)
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
            Self::Inet => "inet",
            Self::Bridge => "bridge",
            Self::Netdev => "netdev",
            Self::Arp => "arp",
        })
    }
}

/// Where a base chain is attached: one of the five IP hooks, or a device's own two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HookPoint {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Egress,
}

impl From<Hook> for HookPoint {
    fn from(hook: Hook) -> Self {
        match hook {
            Hook::Prerouting => Self::Prerouting,
            Hook::Input => Self::Input,
            Hook::Forward => Self::Forward,
            Hook::Output => Self::Output,
            Hook::Postrouting => Self::Postrouting,
        }
    }
}

impl HookPoint {
    const NAMES: [(Self, &str); 7] = [
        (Self::Ingress, "INGRESS"),
        (Self::Prerouting, "PREROUTING"),
        (Self::Input, "INPUT"),
        (Self::Forward, "FORWARD"),
        (Self::Output, "OUTPUT"),
        (Self::Postrouting, "POSTROUTING"),
        (Self::Egress, "EGRESS"),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name)).map(|&(hook, _)| hook)
    }
}

impl fmt::Display for HookPoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES.iter().find(|(hook, _)| hook == self).map_or("", |&(_, name)| name))
    }
}

/// A chain's place in its table. Only that table hands them out, so indexing with one can't fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChainId(pub usize);

/// A set's or a map's place in its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SetId(pub usize);

#[derive(Clone, Debug)]
pub struct Table {
    pub backend: Backend,
    pub family: Family,
    pub name: String,
    /// Only the program that made it can change it.
    pub owned: bool,
    pub(super) dormant: bool,
    /// Shared with the same table of other snapshots, and with edited copies.
    pub(super) chains: Vec<Arc<Chain>>,
    pub(super) sets: Vec<Set>,
    pub(super) chain_ids: Arc<HashMap<Arc<str>, ChainId>>,
    pub(super) set_ids: HashMap<String, SetId>,
    /// How many chains and sets it had when it was last parsed with nothing taken over.
    pub(super) first_numbers: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub name: String,
    pub rules: Vec<Rule>,
    pub(super) base: Option<Box<Base>>,
    /// False where a rule jumps to it and the dump doesn't have it.
    pub(super) declared: bool,
    /// For the block of an nftables `jump { }`: the chain and the index of the rule that it is written in.
    pub(super) within: Option<(ChainId, usize)>,
    /// Parsing one of its rules changes more than the chain: the rule writes to a set, or has such a block.
    pub(super) reaches_outside: bool,
    /// For each rule, once one has been asked for.
    pub(super) identities: OnceLock<Box<[u64]>>,
    pub(super) shortcuts: OnceLock<Box<Shortcuts>>,
}

/// What makes a chain a base chain.
#[derive(Clone, Debug)]
pub(super) struct Base {
    pub hook: HookPoint,
    pub priority: i32,
    pub nat: bool,
    /// For the ingress and egress hooks.
    pub devices: Vec<String>,
    pub drops: bool,
    /// The line that sets the policy.
    pub text: String,
    pub counter: Option<u64>,
    /// The line that it is declared in, which orders an nftables table's chains of the same priority.
    pub line: usize,
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// As its own tool prints it: `-A CHAIN …` without counters, or nft's line.
    pub text: String,
    pub comments: Vec<String>,
    /// The packets that matched all of it, where the dump says.
    pub counter: Option<u64>,
    /// Shared with the copies that fixes are tried on.
    pub(super) ops: Arc<[Op]>,
}

impl Ruleset {
    pub fn table(&self, backend: Backend, family: Family, name: &str) -> Option<&Table> {
        self.tables().find(|table| table.key() == (backend, family, name))
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.iter().map(Arc::as_ref)
    }

    pub fn table_of(&self, rule: &RuleRef) -> Option<&Table> {
        self.table(rule.backend, rule.family, &rule.table)
    }

    /// Whether this ending of a replay through these rules is at a rule that queues the packet for a program.
    pub fn ends_in_queue(&self, ending: &Ending) -> bool {
        let rule = ending.rule.as_ref().and_then(|rule| self.rule(rule));
        let mut ops = rule.iter().flat_map(|rule| rule.ops.iter());
        let first_unknown = ops.find(|op| matches!(op, Op::Queue | Op::Opaque(_)));
        ending.result == Decision::Unknown && matches!(first_unknown, Some(Op::Queue))
    }

    /// Whether they have that very rule at that place.
    pub fn has_rule(&self, rule: &RuleRef) -> bool {
        self.rule(rule).is_some_and(|own| own.text == rule.text)
    }

    /// `None` for a chain's policy.
    pub(super) fn rule(&self, rule: &RuleRef) -> Option<&Rule> {
        self.table_of(rule)?.chain(&rule.chain)?.rules.get(rule.index?.checked_sub(1)?)
    }
}

impl Table {
    pub(super) fn new(backend: Backend, family: Family, name: &str) -> Self {
        Self {
            backend,
            family,
            name: name.to_owned(),
            owned: false,
            dormant: false,
            chains: Vec::new(),
            sets: Vec::new(),
            chain_ids: Arc::default(),
            set_ids: HashMap::default(),
            first_numbers: None,
        }
    }

    pub fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.chains.iter().map(Arc::as_ref).filter(|chain| chain.declared)
    }

    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chain_ids.get(name).map(|&id| &self[id]).filter(|chain| chain.declared)
    }

    /// The chain that one of this table's rules jumps or goes to. A verdict map has no one target.
    pub fn target_of(&self, rule: &Rule) -> Option<&Chain> {
        rule.ops.iter().find_map(|op| match op {
            Op::Verdict(verdict) => verdict.target().map(|id| &self[id]),
            _ => None,
        })
    }

    pub(super) fn key(&self) -> (Backend, Family, &str) {
        (self.backend, self.family, &self.name)
    }

    /// Rules may name a chain before the dump declares it.
    pub(super) fn chain_id(&mut self, name: &str) -> ChainId {
        if let Some(&id) = self.chain_ids.get(name) {
            return id;
        }
        let id = ChainId(self.chains.len());
        self.chains.push(Arc::new(Chain { name: name.to_owned(), ..Chain::default() }));
        Arc::make_mut(&mut self.chain_ids).insert(name.into(), id);
        id
    }

    /// The chains for which `is_wanted` holds, each as this table's own copy.
    pub(super) fn chains_mut(
        &mut self,
        is_wanted: impl Fn(&Chain) -> bool,
    ) -> impl Iterator<Item = &mut Chain> {
        self.chains.iter_mut().filter(move |chain| is_wanted(chain)).map(Arc::make_mut)
    }

    pub(super) fn set_id(&mut self, name: &str) -> SetId {
        if let Some(&id) = self.set_ids.get(name) {
            return id;
        }
        let id = self.add_set(Set::missing(name));
        self.set_ids.insert(name.to_owned(), id);
        id
    }

    pub(super) fn add_set(&mut self, set: Set) -> SetId {
        self.sets.push(set);
        SetId(self.sets.len() - 1)
    }
}

impl std::ops::Index<ChainId> for Table {
    type Output = Chain;

    fn index(&self, id: ChainId) -> &Chain {
        &self.chains[id.0]
    }
}

impl std::ops::IndexMut<ChainId> for Table {
    fn index_mut(&mut self, id: ChainId) -> &mut Chain {
        let chain = Arc::make_mut(&mut self.chains[id.0]);
        chain.identities.take();
        chain.shortcuts.take();
        chain
    }
}

impl std::ops::Index<SetId> for Table {
    type Output = Set;

    fn index(&self, id: SetId) -> &Set {
        &self.sets[id.0]
    }
}

impl std::ops::IndexMut<SetId> for Table {
    fn index_mut(&mut self, id: SetId) -> &mut Set {
        &mut self.sets[id.0]
    }
}

impl Chain {
    /// It is a base chain whose policy is to drop.
    pub fn drops_by_policy(&self) -> bool {
        self.base.as_ref().is_some_and(|base| base.drops)
    }

    /// It has no rule, and no policy that drops.
    pub(super) fn is_idle(&self) -> bool {
        self.rules.is_empty() && self.base.as_ref().is_none_or(|base| !base.drops)
    }
}

impl Rule {
    /// Whether its own verdict is a drop or a reject.
    pub fn discards(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Verdict(Verdict::Drop | Verdict::Reject(_))))
    }
}
