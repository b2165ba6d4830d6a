//! Where a rule is in one ruleset, and which rule it is in another. Felix and kube-proxy rewrite chains all
//! the time, so across snapshots a rule is known by its chain and text, never by its position.

use std::hash::BuildHasher;
use std::sync::OnceLock;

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

/// What takes a pass over a whole ruleset. A report asks once for each dropped flow, so each is kept.
#[derive(Debug, Default)]
pub struct Derived {
    base_chains: OnceLock<Vec<Place>>,
    fingerprint: OnceLock<u64>,
    /// By identity, the place and the count of each rule and policy that drops and has a counter.
    drop_counts: OnceLock<HashMap<u64, (Place, u64)>>,
}

impl Derived {
    /// No edit adds a base chain, or takes one away.
    pub fn for_edited_copy(&self) -> Self {
        Self { base_chains: self.base_chains.clone(), ..Self::default() }
    }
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

    /// `None` for a rule that is not at that position in this ruleset.
    pub(super) fn place_of(&self, rule: &RuleRef) -> Option<Place> {
        let key = (rule.backend, rule.family, rule.table.as_str());
        let table = self.tables.iter().position(|table| table.key() == key)?;
        let chain = *self.tables[table].chain_ids.get(rule.chain.as_str())?;
        let place = Place { table, chain, rule: Some(rule.index?.checked_sub(1)?) };
        self.rule_at(place).map(|_| place)
    }

    fn chains(&self) -> impl Iterator<Item = (Place, &Chain)> {
        self.tables.iter().enumerate().flat_map(|(index, table)| {
            let place = move |chain| Place { table: index, chain: ChainId(chain), rule: None };
            table.chains.iter().enumerate().map(move |(id, chain)| (place(id), &**chain))
        })
    }

    pub(super) fn base_chains(&self) -> impl Iterator<Item = (Place, &Table, &Base)> {
        let find = || {
            let mut bases: Vec<_> =
                self.chains().filter_map(|(place, chain)| Some((place, chain.base.as_ref()?.line))).collect();
            bases.sort_by_key(|&(place, line)| (place.table, line));
            bases.into_iter().map(|(place, _)| place).collect()
        };
        let places = self.derived.base_chains.get_or_init(find).iter();
        places.filter_map(|&place| Some((place, self.table_at(place), self.chain_at(place).base.as_deref()?)))
    }

    /// A rule within a `jump { }` has no place that nft could be told, so the rule around it is named.
    pub(super) fn outermost(&self, mut place: Place) -> Place {
        while let Some((chain, index)) = self.chain_at(place).within {
            place = Place { chain, rule: Some(index), ..place };
        }
        place
    }

    pub(super) fn rule_ref(&self, place: Place, hook: Option<HookPoint>) -> RuleRef {
        let place = self.outermost(place);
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
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        self.fingerprint() != other.fingerprint()
    }

    fn fingerprint(&self) -> u64 {
        let tables = self.tables.iter().filter_map(|table| Some(hash((table.key(), table.fingerprint()?))));
        let ipsets = self.ipsets.iter().map(|(name, set)| hash((name, set.fingerprint())));
        *self.derived.fingerprint.get_or_init(|| tables.chain(ipsets).fold(0, u64::wrapping_add))
    }

    /// A number for the rule that is the same in every snapshot.
    pub(super) fn identity(&self, place: Place) -> u64 {
        let (table, chain) = (self.table_at(place), self.chain_at(place));
        let own = place.rule.and_then(|index| chain.identities().get(index));
        hash((table.key(), &chain.name, own))
    }

    fn drop_counts(&self) -> &HashMap<u64, (Place, u64)> {
        self.derived.drop_counts.get_or_init(|| {
            let places = self.chains().flat_map(|(place, chain)| {
                let rules = chain.rules.iter().enumerate().filter(|(_, rule)| rule.discards());
                let policy = chain.base.as_ref().filter(|base| base.drops).map(|_| place);
                rules.map(move |(index, _)| Place { rule: Some(index), ..place }).chain(policy)
            });
            let counted = places.filter_map(|place| Some((place, self.counter_at(place)?)));
            counted.map(|(place, count)| (self.identity(place), (place, count))).collect()
        })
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
            hash((self.dormant, &chain.name, base, chain.identities()))
        });
        // The other sets are in their rules' text.
        let named = self.set_ids.values().map(|&id| members_hash(&self[id])).filter(|&members| members != 0);
        chains.chain(named).reduce(u64::wrapping_add)
    }
}

impl Chain {
    /// Rules of the same text are told apart by their order.
    fn identities(&self) -> &[u64] {
        self.identities.get_or_init(|| {
            let mut repeats: HashMap<u64, usize> = HashMap::default();
            let identity =
                |text| hash((text, *repeats.entry(text).and_modify(|count| *count += 1).or_default()));
            self.rules.iter().map(text_hash).map(identity).collect()
        })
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

fn text_hash(rule: &Rule) -> u64 {
    words_hash(&rule.text)
}

/// nft prints a rule's counters and used quota within its text.
pub(super) fn words_hash(text: &str) -> u64 {
    let mut previous = ["", ""];
    let kept = text.split_ascii_whitespace().filter(|&word| {
        let before = previous;
        previous = [before[1], word];
        match (before, word) {
            // As in `used 40 kbytes`, which is absent while nothing is used.
            (_, "used") | (["used", _] | [_, "used"], _) => false,
            ([_, "packets" | "bytes"], _) => !word.starts_with(|c: char| c.is_ascii_digit()),
            _ => true,
        }
    });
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

/// How far the counters of dropping rules and policies rose between two snapshots.
#[derive(Clone, Copy)]
pub struct Counters<'a> {
    pub before: &'a Ruleset,
    pub after: &'a Ruleset,
}

impl Counters<'_> {
    /// `None` where the rule has no counter, is gone, or its counter was or may have been reset.
    pub fn delta(&self, identity: u64) -> Option<u64> {
        let &(place, count) = self.after.drop_counts().get(&identity)?;
        let (table, chain) = (self.after.table_at(place), self.after.chain_at(place));
        let earlier_table = self.before.table(table.backend, table.family, &table.name);
        let start = match self.before.drop_counts().get(&identity) {
            Some(&(_, start)) => start,
            // A table that was unread before may have counted for days.
            None if earlier_table.is_none() && !self.before.gaps.is_empty() => return None,
            None => 0,
        };
        // Writing a chain again zeroes its counters, and kube-proxy writes its own at every sync, changed or not.
        let may_be_reset = || {
            let earlier = earlier_table.and_then(|table| table.chain(&chain.name));
            chain.name.starts_with("KUBE-")
                || earlier.is_none_or(|earlier| earlier.identities() != chain.identities())
        };
        count.checked_sub(start).filter(|_| count > 0 || !may_be_reset())
    }

    /// The busiest first.
    pub fn moved(&self, ipv6: bool) -> impl Iterator<Item = RuleRef> {
        let after = self.after;
        let counted = after
            .drop_counts()
            .iter()
            .filter(|(_, (place, count))| *count > 0 && after.table_at(*place).family.sees(ipv6));
        let risen = counted.filter_map(|(&identity, &(place, _))| {
            Some((place, self.delta(identity).filter(|&delta| delta > 0)?))
        });
        let mut moved: Vec<(Place, u64)> = risen.collect();
        // A chain's number depends on which snapshots were parsed before.
        moved.sort_by_key(|&(place, delta)| {
            (std::cmp::Reverse(delta), place.table, &after.chain_at(place).name, place.rule)
        });
        moved
            .into_iter()
            .map(move |(place, delta)| RuleRef { counter_delta: Some(delta), ..after.rule_ref(place, None) })
    }
}
