//! Turns a [`Filter`] into the probes' look-up tables.

use std::net::IpAddr;
use std::ops::Range;

use ipnet::IpNet;
use podpath_common::{Column, Tables};

use crate::recording::{Filter, Proto, Target};

/// Where each part of a packet lies among a selector's bytes. `columns` lists the tables in the same order.
const PROTO: usize = 0;
const PORT: Range<usize> = 1..3;
const V4: Range<usize> = 3..7;
const V6: Range<usize> = 7..23;

fn columns(tables: &mut Tables) -> impl Iterator<Item = &mut Column> {
    [&mut tables.proto].into_iter().chain(&mut tables.port).chain(&mut tables.v4).chain(&mut tables.v6)
}

pub struct Compiled {
    pub tables: Box<Tables>,
    /// There were too many unlike selectors for a bit each, so the tables match more than the filter.
    pub is_widened: bool,
}

pub fn compile(filter: &Filter) -> Compiled {
    let port = |&port: &u16| Selector::of(Target { port: Some(port), ..Target::default() });
    let net = |&net: &IpNet| Selector::of(Target { net: Some(net), ..Target::default() });
    let mut lists = [
        List::of(filter.to.iter().copied().map(Selector::of)),
        List::of(filter.from.iter().map(net)),
        List::of(filter.ports.iter().map(port)),
        List::of(filter.vxlan_ports.iter().map(port)),
    ];
    for list in lists.iter_mut().take(3).filter(|list| list.selectors.is_empty()) {
        list.selectors.push(Selector::of(Target::default()));
    }
    while lists.iter().map(|list| list.selectors.len()).sum::<usize>() > List::LIMIT {
        lists.iter_mut().max_by_key(|list| list.selectors.len()).into_iter().for_each(List::shrink);
    }

    let mut tables = Box::new(Tables::EMPTY);
    let mut bits = (0..u64::BITS).map(|index| 1 << index);
    [tables.to, tables.from, tables.ports, tables.vxlan] = lists.each_ref().map(|list| {
        list.selectors.iter().zip(&mut bits).map(|(selector, bit)| selector.enter(&mut tables, bit)).sum()
    });
    for (number, selectors) in (0..=u8::MAX).zip(&mut tables.proto) {
        if !filter.protos.is_empty() && !filter.protos.contains(&as_filtered(number)) {
            *selectors = 0;
        }
    }
    Compiled { tables, is_widened: lists.iter().any(|list| list.is_widened) }
}

fn as_filtered(number: u8) -> Proto {
    if Proto(number).is_icmp() { Proto::ICMP } else { Proto(number) }
}

/// Alternatives.
#[derive(Default)]
struct List {
    selectors: Vec<Selector>,
    is_widened: bool,
}

impl List {
    const LIMIT: usize = u64::BITS as usize;

    fn of(selectors: impl Iterator<Item = Selector>) -> Self {
        let mut list = Self::default();
        selectors.for_each(|selector| list.add(selector, Self::LIMIT));
        list
    }

    /// Two selectors that differ in one byte share a bit and lose nothing. Others do so only for lack of room.
    fn add(&mut self, new: Selector, room: usize) {
        let is_full = self.selectors.len() >= room;
        let nearest =
            self.selectors.iter_mut().map(|old| (old.distance(&new), old)).min_by_key(|pair| pair.0);
        match nearest {
            Some((distance, old)) if distance <= 1 || is_full => {
                old.absorb(&new);
                self.is_widened |= distance > 1;
            }
            _ => self.selectors.push(new),
        }
    }

    fn shrink(&mut self) {
        if let Some(last) = self.selectors.pop() {
            self.add(last, 0);
        }
    }
}

/// The values that each byte of a packet may have.
struct Selector([[bool; 256]; V6.end]);

impl Selector {
    fn of(target: Target) -> Self {
        let mut selector = Self([[true; 256]; V6.end]);
        for (number, allowed) in (0..=u8::MAX).zip(&mut selector.0[PROTO]) {
            *allowed = target.proto.is_none_or(|proto| proto == as_filtered(number))
                && (target.port.is_none() || Proto(number).has_ports());
        }
        if let Some(port) = target.port {
            selector.restrict(PORT, &port.to_be_bytes(), &port.to_be_bytes());
        }
        match target.net.map(|net| (net.network(), net.broadcast())) {
            Some((IpAddr::V4(first), IpAddr::V4(last))) => {
                selector.restrict(V4, &first.octets(), &last.octets());
                selector.0[V6].fill([false; 256]);
            }
            Some((IpAddr::V6(first), IpAddr::V6(last))) => {
                selector.restrict(V6, &first.octets(), &last.octets());
                selector.0[V4].fill([false; 256]);
            }
            _ => {}
        }
        selector
    }

    fn restrict(&mut self, part: Range<usize>, first: &[u8], last: &[u8]) {
        for (values, (first, last)) in self.0[part].iter_mut().zip(first.iter().zip(last)) {
            (0..=u8::MAX)
                .zip(values)
                .for_each(|(value, allowed)| *allowed = (first..=last).contains(&&value));
        }
    }

    fn distance(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).filter(|(own, other)| own != other).count()
    }

    fn absorb(&mut self, other: &Self) {
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
            .for_each(|(own, other)| *own |= other);
    }

    fn enter(&self, tables: &mut Tables, bit: u64) -> u64 {
        for (column, values) in columns(tables).zip(&self.0) {
            column.iter_mut().zip(values).filter(|(_, allowed)| **allowed).for_each(|(cell, _)| *cell |= bit);
        }
        bit
    }
}
