//! Tells the probes which namespaces to record.

use std::collections::{BTreeMap, BTreeSet};

use aya::maps::{Array, HashMap, MapData};
use podpath_common::NetnsBit;
use podpath_recording::NetnsId;

/// The pods' namespaces that the probes record, besides the node's own.
pub struct Scope {
    map: HashMap<MapData, u32, u8>,
    bitmap: Array<MapData, u64>,
    members: BTreeSet<NetnsId>,
}

impl Scope {
    pub(super) fn new(map: HashMap<MapData, u32, u8>, bitmap: Array<MapData, u64>) -> Self {
        Self { map, bitmap, members: BTreeSet::new() }
    }

    pub fn set(&mut self, members: BTreeSet<NetnsId>) {
        let words = changed_words(&self.members, &members).into_iter();
        let mut results: Vec<_> = words.map(|(word, bits)| self.bitmap.set(word, bits, 0)).collect();
        results.extend(members.difference(&self.members).map(|netns| self.map.insert(netns.0, 1, 0)));
        results.extend(self.members.difference(&members).map(|netns| self.map.remove(&netns.0)));
        if let Some(error) = results.into_iter().find_map(Result::err) {
            log::warn!("cannot tell the probes which pods to record: {error}");
        }
        self.members = members;
    }
}

/// The new value of each word of the bitmap in which a namespace came or went.
fn changed_words(old: &BTreeSet<NetnsId>, new: &BTreeSet<NetnsId>) -> BTreeMap<u32, u64> {
    let bit = |netns: &NetnsId| NetnsBit::of(netns.0);
    let mut words: BTreeMap<_, _> = old.symmetric_difference(new).map(|netns| (bit(netns).word, 0)).collect();
    for NetnsBit { word, mask } in new.iter().map(bit) {
        words.entry(word).and_modify(|bits| *bits |= mask);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_that_goes_clears_its_bit_unless_another_shares_it() {
        const FIRST: u32 = 0xf000_0040;
        let set = |offsets: &[u32]| offsets.iter().map(|offset| NetnsId(FIRST + offset)).collect();
        let around = NetnsBit::WORDS * u64::BITS;
        let (old, new) = (set(&[0, 1, 2, around, 64, 128]), set(&[1, around, 128, 195]));
        assert_eq!(changed_words(&old, &new), [(1, 0b11), (2, 0), (4, 0b1000)].into());
    }
}
