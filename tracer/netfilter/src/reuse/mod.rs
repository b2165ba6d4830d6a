//! Takes over from an earlier snapshot's ruleset all that has not changed, so that a node's rules are parsed and held
//! once. Rules refer to chains and sets by number, so a later table starts with the earlier one's numbers.

use std::sync::Arc;

use super::model::ChainId;
use super::set::Set;
use super::{Backend, Chain, Family, Rule, Ruleset, Table};

/// Numbers that have fallen out of use are not freed. A table is parsed anew once they may be half of all.
const SPARE_NUMBERS: usize = 1024;

/// An earlier snapshot's rules, for the parser of one backend's dump.
#[derive(Clone, Copy)]
pub struct Earlier<'a> {
    pub ruleset: &'a Ruleset,
    pub backend: Backend,
    pub family: Family,
}

impl<'a> Earlier<'a> {
    /// In nftables, each table has a family of its own.
    pub fn table(self, family: Option<Family>, name: &str) -> Option<&'a Table> {
        let table = self.ruleset.table(self.backend, family.unwrap_or(self.family), name)?;
        (table.numbers() <= 2 * table.first_numbers? + SPARE_NUMBERS).then_some(table)
    }
}

impl Table {
    fn numbers(&self) -> usize {
        self.chains.len() + self.sets.len()
    }

    /// With no rules, and no members but those of the sets that are written within a rule.
    pub(super) fn numbered_as(earlier: &Self) -> Self {
        let undeclared =
            |chain: &Arc<Chain>| Arc::new(Chain { name: chain.name.clone(), ..Chain::default() });
        let mut table = Self {
            chains: earlier.chains.iter().map(undeclared).collect(),
            sets: earlier.sets.clone(),
            chain_ids: earlier.chain_ids.clone(),
            set_ids: earlier.set_ids.clone(),
            first_numbers: earlier.first_numbers,
            ..Self::new(earlier.backend, earlier.family, &earlier.name)
        };
        earlier.set_ids.iter().for_each(|(name, &id)| table[id] = Set::missing(name));
        table
    }

    /// Gives a chain that has no rules yet those that it had, if `comes_next` holds for each in turn.
    pub(super) fn reuse_rules(
        &mut self,
        id: ChainId,
        earlier: &Self,
        comes_next: impl FnMut(&Rule) -> bool,
    ) -> bool {
        let Some(known) = earlier.chains.get(id.0).filter(|it| !it.rules.is_empty() && !it.reaches_outside)
        else {
            return false;
        };
        if !self[id].rules.is_empty() || !known.rules.iter().all(comes_next) {
            return false;
        }
        if self[id].base.is_none() && known.base.is_none() {
            self.chains[id.0] = known.clone();
        } else {
            (self[id].rules, self[id].declared) = (known.rules.clone(), true);
        }
        true
    }

    /// Called when all of it has been read.
    pub(super) fn settle(&mut self, earlier: Option<&Self>) {
        self.first_numbers = self.first_numbers.or(Some(self.numbers()));
        for chain in self.chains.iter_mut().filter_map(Arc::get_mut) {
            chain.rules.shrink_to_fit();
        }
        for (set, known) in self.sets.iter_mut().zip(earlier.into_iter().flat_map(|table| &table.sets)) {
            set.share_members(known);
        }
    }
}

impl Ruleset {
    /// How many rules, chains and members it holds that `other` does not hold too.
    pub fn size_beside(&self, other: Option<&Self>) -> usize {
        let own_members = |set: &Set, known: Option<&Set>| match known {
            Some(known) if std::ptr::eq(set.elements(), known.elements()) => 0,
            // A member takes an eighth of what a rule does.
            _ => set.elements().len() / 8,
        };
        let of_table = |table: &Table| {
            let known = other.and_then(|other| other.table(table.backend, table.family, &table.name));
            let chains = table.chains.iter().enumerate().filter(|&(id, chain)| {
                known.and_then(|known| known.chains.get(id)).is_none_or(|it| !Arc::ptr_eq(it, chain))
            });
            let sets = table.sets.iter().enumerate();
            chains.map(|(_, chain)| 1 + chain.rules.len()).sum::<usize>()
                + sets.map(|(id, set)| own_members(set, known.and_then(|it| it.sets.get(id)))).sum::<usize>()
                + table.numbers() / 16
        };
        let ipsets = self.ipsets.iter().map(|(name, set)| {
            1 + own_members(&set.members, other.and_then(|other| Some(&other.ipsets.get(name)?.members)))
        });
        self.tables().map(of_table).chain(ipsets).sum()
    }
}

#[cfg(test)]
mod tests;
