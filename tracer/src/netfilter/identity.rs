//! Where a rule is in one ruleset, and which rule it is in another. Felix and kube-proxy rewrite chains all
//! the time, so across snapshots a rule is known by its chain and text, never by its position.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::model::{Base, ChainId};
use super::set::{IpSet, Set};
use super::{Chain, HookPoint, Rule, RuleRef, Ruleset, Table};

/// A rule of one ruleset, or without `rule` a chain's policy. Only that ruleset may be asked about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub table: usize,
    pub chain: ChainId,
    pub rule: Option<usize>,
}

impl Ruleset {
    pub(super) fn table_at(&self, place: Place) -> &Table {
        &self.tables[place.table]
    }

    pub(super) fn chain_at(&self, place: Place) -> &Chain {
        &self.table_at(place)[place.chain]
    }

    fn rule_at(&self, place: Place) -> Option<&Rule> {
        self.chain_at(place).rules.get(place.rule?)
    }

    fn chains(&self) -> impl Iterator<Item = (Place, &Table, &Chain)> {
        self.tables.iter().enumerate().flat_map(|(index, table)| {
            let place = move |chain| Place { table: index, chain: ChainId(chain), rule: None };
            table.chains.iter().enumerate().map(move |(id, chain)| (place(id), table, chain))
        })
    }

    pub(super) fn base_chains(&self) -> impl Iterator<Item = (Place, &Table, &Base)> {
        self.chains().filter_map(|(place, table, chain)| Some((place, table, chain.base.as_ref()?)))
    }

    pub(super) fn rule_ref(&self, place: Place, hook: Option<HookPoint>) -> RuleRef {
        let (table, chain, rule) = (self.table_at(place), self.chain_at(place), self.rule_at(place));
        let policy = || chain.base.as_ref().map(|base| base.text.clone()).unwrap_or_default();
        RuleRef {
            backend: table.backend,
            family: table.family,
            table: table.name.clone(),
            chain: chain.name.clone(),
            index: place.rule.map(|index| index + 1),
            text: rule.map_or_else(policy, |rule| rule.text.clone()),
            counter_delta: None,
            hook,
            comments: rule.map(|rule| rule.comments.clone()).unwrap_or_default(),
        }
    }

    fn counter_at(&self, place: Place) -> Option<u64> {
        match self.rule_at(place) {
            Some(rule) => rule.counter,
            None => self.chain_at(place).base.as_ref()?.counter,
        }
    }

    /// Whether any rule, policy or set member differs. Counters don't count, nor does the order of the chains.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.fingerprint() != other.fingerprint()
    }

    fn fingerprint(&self) -> u64 {
        let tables = self.tables.iter().filter_map(|table| Some(hash((table.key(), table.fingerprint()?))));
        let ipsets = self.ipsets.iter().map(|(name, set)| hash((name, set.fingerprint())));
        tables.chain(ipsets).fold(0, u64::wrapping_add)
    }
}

impl Table {
    pub(super) fn has_rules_of(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }

    /// `None` for a table that does nothing, which is as good as none.
    fn fingerprint(&self) -> Option<u64> {
        let chains = self.chains.iter().filter(|chain| !chain.is_idle()).map(|chain| {
            let base = chain.base.as_ref().map(|base| (base.hook, base.drops));
            let rules: Vec<u64> = chain.rules.iter().map(text_hash).collect();
            hash((self.dormant, &chain.name, base, rules))
        });
        chains.chain(self.sets.iter().map(members_hash)).reduce(u64::wrapping_add)
    }
}

impl IpSet {
    pub(super) fn has_members_of(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }

    fn fingerprint(&self) -> u64 {
        hash((members_hash(&self.members), &self.union))
    }
}

fn hash(value: impl std::hash::Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// nft prints a rule's counters and used quota within its text.
fn text_hash(rule: &Rule) -> u64 {
    let mut previous = "";
    let words = rule.text.split_ascii_whitespace();
    let kept =
        words.filter(|word| !matches!(std::mem::replace(&mut previous, word), "packets" | "bytes" | "used"));
    kept.fold(0, |so_far, word| hash((so_far, word)))
}

/// A set that rules fill changes with the traffic, and is no change of the rules.
fn members_hash(set: &Set) -> u64 {
    let elements = set.elements().iter().filter(|_| set.unknown.is_none());
    elements.fold(0, |so_far, element| {
        let data = element.mapping().map(|mapping| mapping.text.rsplit(" : ").next());
        hash((so_far, element.key.as_slice(), data))
    })
}

/// Gives each rule a number that is the same in every snapshot.
pub struct Identities<'a> {
    ruleset: &'a Ruleset,
    chains: HashMap<Place, Vec<u64>>,
}

impl<'a> Identities<'a> {
    pub fn new(ruleset: &'a Ruleset) -> Self {
        Self { ruleset, chains: HashMap::default() }
    }

    pub fn of(&mut self, place: Place) -> u64 {
        let (table, chain) = (self.ruleset.table_at(place), self.ruleset.chain_at(place));
        let of_chain = hash((table.key(), &chain.name));
        let Some(index) = place.rule else { return of_chain };
        let rules = self.chains.entry(Place { rule: None, ..place }).or_insert_with(|| {
            // Rules of the same text are told apart by their order.
            let mut repeats: HashMap<u64, usize> = HashMap::default();
            let identity = |text| {
                hash((of_chain, text, *repeats.entry(text).and_modify(|count| *count += 1).or_default()))
            };
            chain.rules.iter().map(text_hash).map(identity).collect()
        });
        rules.get(index).copied().unwrap_or(of_chain)
    }
}

/// How far the counters of dropping rules and policies rose between two snapshots.
pub struct Counters<'a> {
    after: &'a Ruleset,
    risen: HashMap<u64, (Place, u64)>,
}

impl<'a> Counters<'a> {
    pub fn new(before: &Ruleset, after: &'a Ruleset) -> Self {
        let earlier: HashMap<u64, u64> =
            dropping(before).map(|(identity, _, count)| (identity, count)).collect();
        let risen = dropping(after).filter_map(|(identity, place, count)| {
            let table = after.table_at(place);
            // A table that was unread before may have counted for days.
            let is_new =
                before.gaps.is_empty() || before.table(table.backend, table.family, &table.name).is_some();
            let start = earlier.get(&identity).copied().or(is_new.then_some(0))?;
            Some((identity, (place, count.checked_sub(start)?)))
        });
        Self { after, risen: risen.collect() }
    }

    /// `None` where the rule has no counter, is gone, or its counter was reset.
    pub fn delta(&self, identity: u64) -> Option<u64> {
        self.risen.get(&identity).map(|&(_, delta)| delta)
    }

    /// The busiest first.
    pub fn moved(&self, ipv6: bool) -> impl Iterator<Item = RuleRef> {
        let mut moved: Vec<(Place, u64)> = self
            .risen
            .values()
            .copied()
            .filter(|&(place, delta)| delta > 0 && self.after.table_at(place).family.sees(ipv6))
            .collect();
        moved.sort_by_key(|&(place, delta)| (std::cmp::Reverse(delta), place));
        moved
            .into_iter()
            .map(|(place, delta)| RuleRef { counter_delta: Some(delta), ..self.after.rule_ref(place, None) })
    }
}

/// The identity, place and count of each rule and policy that drops and has a counter.
fn dropping(ruleset: &Ruleset) -> impl Iterator<Item = (u64, Place, u64)> {
    let places = ruleset.chains().flat_map(|(place, _, chain)| {
        let rules = chain.rules.iter().enumerate().filter(|(_, rule)| rule.discards());
        let policy = chain.base.as_ref().filter(|base| base.drops).map(|_| place);
        rules.map(move |(index, _)| Place { rule: Some(index), ..place }).chain(policy)
    });
    let mut identities = Identities::new(ruleset);
    places
        .filter_map(move |place| ruleset.counter_at(place).map(|count| (identities.of(place), place, count)))
}
