//! Sets and maps, of nftables and of ipset alike: elements of one span a dimension, indexed by the first.

use std::sync::Arc;

use smallvec::SmallVec;

use super::bits::{Key, Span};
use super::op::Verdict;

#[derive(Clone, Debug, Default)]
pub struct Set {
    /// Why its members are not known, as a clause. The elements that it has are then only some of them.
    pub unknown: Option<String>,
    /// By their keys.
    elements: Arc<[Element]>,
    /// For each element, the highest first dimension up to it: a backward search can stop there.
    reach: Arc<[u128]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Element {
    pub key: SmallVec<[Span; 1]>,
    pub data: Data,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    Member,
    /// ipset's `nomatch`: a hole in a wider element.
    Exception,
    Mapped(Box<Mapping>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub verdict: Option<Verdict>,
    pub values: Vec<Span>,
    /// The whole element, as nft prints it.
    pub text: String,
}

impl Element {
    pub fn mapping(&self) -> Option<&Mapping> {
        match &self.data {
            Data::Mapped(mapping) => Some(mapping),
            _ => None,
        }
    }

    fn holds(&self, key: &[Key]) -> Option<bool> {
        if key.len() != self.key.len() {
            return None;
        }
        let mut sure = true;
        for (part, &span) in key.iter().zip(&self.key) {
            match part.is_within(span) {
                Some(false) => return Some(false),
                within => sure &= within.is_some(),
            }
        }
        sure.then_some(true)
    }
}

impl Set {
    pub fn new(mut elements: Vec<Element>, unknown: Option<String>) -> Self {
        elements.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let reach = elements.iter().scan(0, |reach: &mut u128, element| {
            *reach = element.key.first().map_or(u128::MAX, |span| span.high).max(*reach);
            Some(*reach)
        });
        Self { unknown, reach: reach.collect(), elements: elements.into() }
    }

    pub fn missing(name: &str) -> Self {
        Self::new(Vec::new(), Some(format!("the dump lacks the set {name}: run `nft list ruleset`")))
    }

    /// Holds them once, if the other has the same.
    pub fn share_members(&mut self, other: &Self) {
        if !Arc::ptr_eq(&self.elements, &other.elements) && self.elements == other.elements {
            (self.elements, self.reach) = (other.elements.clone(), other.reach.clone());
        }
    }

    pub fn elements(&self) -> &[Element] {
        &self.elements
    }

    /// The elements that the key is or may be in, each with whether that is sure. `work` counts those looked at.
    pub fn hits<'s>(&'s self, key: &[Key], work: &mut u64) -> Vec<(&'s Element, bool)> {
        let first = key.first().map_or(Span::ALL, |part| part.range);
        let end = self
            .elements
            .partition_point(|element| element.key.first().is_none_or(|span| span.low <= first.high));
        let start = self.reach.partition_point(|&reach| reach < first.low);
        let near = self.elements.get(start..end).unwrap_or_default();
        *work += near.len() as u64;
        let hit = |element: &'s Element| match element.holds(key) {
            Some(false) => None,
            holds => Some((element, holds.is_some())),
        };
        near.iter().filter_map(hit).collect()
    }

    /// `None` where it may or may not.
    pub fn contains(&self, key: &[Key], work: &mut u64) -> Option<bool> {
        if self.unknown.is_some() {
            return None;
        }
        let hits = self.hits(key, work);
        let is_exception = |element: &Element| matches!(element.data, Data::Exception);
        if hits.iter().all(|(element, _)| is_exception(element)) {
            return Some(false);
        }
        if hits.iter().any(|(element, _)| is_exception(element)) {
            let widths = |element: &Element| element.key.iter().map(|span| span.width()).collect::<Vec<_>>();
            let (narrowest, _) = hits.iter().min_by_key(|(element, _)| widths(element))?;
            return hits.iter().all(|&(_, sure)| sure).then(|| !is_exception(narrowest));
        }
        (hits.iter().any(|&(_, sure)| sure) || covers_all(&hits, key)).then_some(true)
    }
}

/// Whether the elements leave no value of the key out, as the backends behind a `numgen` don't.
fn covers_all(hits: &[(&Element, bool)], key: &[Key]) -> bool {
    let [key] = key else { return false };
    let mut next = key.range.low;
    for (element, _) in hits {
        match element.key.as_slice() {
            [span] if span.low <= next && span.high >= key.range.high => return true,
            [span] if span.low <= next => next = next.max(span.high + 1),
            _ => return false,
        }
    }
    false
}

/// One of ipset's sets, which iptables rules of both backends refer to by name.
#[derive(Clone, Debug)]
pub struct IpSet {
    /// `None` where it takes both, as a set of ports does.
    pub ipv6: Option<bool>,
    pub dimensions: Vec<Dimension>,
    pub members: Set,
    /// For a `list:set`, the sets that it is the union of.
    pub union: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Address,
    /// The protocol above 16 bits of port, or of ICMP type and code.
    ProtoPort,
    Port,
    Mark,
    Device,
    Mac,
}
