//! Finds chains that loop or nest too deeply, so that replay can recurse.

use super::model::ChainId;
use super::op::Op;
use super::set::Element;
use super::{Family, Table};

/// nftables itself stops at 16, and legacy iptables nowhere.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Visit {
    Open,
    /// With the length of the longest way on from it.
    Done(usize),
}

struct Search<'a> {
    table: &'a Table,
    chains: Vec<Option<Visit>>,
    /// For each verdict map, the longest way on from it.
    maps: Vec<Option<usize>>,
}

impl Table {
    /// The error is a clause. Chains that no hook leads to are never walked, and the kernel lets those loop.
    pub(super) fn check_nesting(&self) -> Result<(), String> {
        let mut search =
            Search { table: self, chains: vec![None; self.chains.len()], maps: vec![None; self.sets.len()] };
        let mut bases = self
            .chains
            .iter()
            .enumerate()
            .filter(|(_, chain)| chain.base.is_some() && self.family != Family::Arp);
        bases.try_for_each(|(id, _)| search.height(ChainId(id), 1).map(drop))
    }
}

impl Search<'_> {
    fn height(&mut self, id: ChainId, depth: usize) -> Result<usize, String> {
        let table = self.table;
        let too_deep = || {
            format!(
                "the chains of table {} nest more than {MAX_DEPTH} deep, the most that podpath follows",
                table.name
            )
        };
        match self.chains[id.0] {
            Some(Visit::Open) => {
                return Err(format!(
                    "chain {} of table {} leads back to itself, and the kernel does not load such a loop",
                    table[id].name, table.name
                ));
            }
            Some(Visit::Done(height)) if depth + height <= MAX_DEPTH => return Ok(height),
            None if depth <= MAX_DEPTH => self.chains[id.0] = Some(Visit::Open),
            _ => return Err(too_deep()),
        }
        let mut height = 0;
        for op in table[id].rules.iter().flat_map(|rule| rule.ops.iter()) {
            height = height.max(match op {
                Op::Verdict(verdict) => self.highest(verdict.target(), depth)?,
                Op::VerdictMap(_, map) => match self.maps[map.0] {
                    Some(known) if depth + known <= MAX_DEPTH => known,
                    Some(_) => return Err(too_deep()),
                    None => {
                        let targets = table[*map]
                            .elements()
                            .iter()
                            .filter_map(Element::mapping)
                            .filter_map(|mapping| mapping.verdict?.target());
                        let highest = self.highest(targets, depth)?;
                        *self.maps[map.0].insert(highest)
                    }
                },
                _ => 0,
            });
        }
        self.chains[id.0] = Some(Visit::Done(height));
        Ok(height)
    }

    fn highest(&mut self, targets: impl IntoIterator<Item = ChainId>, depth: usize) -> Result<usize, String> {
        targets
            .into_iter()
            .try_fold(0, |highest, target| Ok(highest.max(self.height(target, depth + 1)? + 1)))
    }
}
