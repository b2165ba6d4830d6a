//! Turns a [`Filter`] into the probes' look-up tables.

use std::net::IpAddr;
use std::ops::Range;

use ipnet::IpNet;
use podpath_common::{Column, Prefilter, Role, Tables};

use podpath_recording::{Filter, Proto, Target};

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
    pub sieve: Box<Prefilter>,
    /// There were too many different selectors for a bit each, so the tables match more than the filter.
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
    Compiled { tables, sieve: sieve(filter), is_widened: lists.iter().any(|list| list.is_widened) }
}

/// It is built from `--to` (or else `--from`) and `--port`.
fn sieve(filter: &Filter) -> Box<Prefilter> {
    let sources = filter.from.iter().map(|&net| Target { net: Some(net), ..Target::default() });
    let mut targets = if filter.to.is_empty() { sources.collect() } else { filter.to.clone() };
    if targets.is_empty() {
        targets.push(Target::default());
    }
    let mut sieve = Box::new(Prefilter::EMPTY);
    for Target { net, port, .. } in targets {
        let (first, last) = match net {
            Some(IpNet::V4(net)) => (net.network().to_bits(), net.broadcast().to_bits()),
            Some(IpNet::V6(_)) => continue,
            None => (0, u32::MAX),
        };
        for (role, values) in [
            (Role::FirstHalf, (first >> 16) as u16..=(last >> 16) as u16),
            (Role::SecondHalf, first as u16..=last as u16),
            (Role::Port, port.unwrap_or(0)..=port.unwrap_or(u16::MAX)),
        ] {
            values.for_each(|value| sieve.allow(role, port.is_some(), value));
        }
    }
    let any_port = (0..=u16::MAX).take_while(|_| filter.ports.is_empty());
    filter.ports.iter().copied().chain(any_port).for_each(|port| sieve.allow_at_either_end(port));
    filter.vxlan_ports.iter().for_each(|&port| sieve.add_vxlan(port));
    sieve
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

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use rand::prelude::*;

    use super::*;
    use podpath_recording::Tuple;

    /// Values are drawn from few, and from both sides of byte boundaries, so that they often match and nearly match.
    struct Draw(StdRng);

    impl Draw {
        fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
            *values.choose(&mut self.0).unwrap()
        }

        fn address(&mut self, is_v4: bool) -> IpAddr {
            let [a, b, c] = [(); 3].map(|()| self.one_of(&[0, 127, 128]));
            match is_v4 {
                true => Ipv4Addr::new(10, a, b, c).into(),
                false => Ipv6Addr::new(0xfd00, 0, a.into(), 0, 0, b.into(), 0, c.into()).into(),
            }
        }

        fn net(&mut self) -> IpNet {
            let is_v4 = self.0.random();
            let prefix = self.one_of(if is_v4 { &[0, 9, 16, 25, 32] } else { &[0, 41, 64, 121, 128] });
            IpNet::new_assert(self.address(is_v4), prefix).trunc()
        }

        fn port(&mut self) -> u16 {
            self.one_of(&[53, 53 << 8, 309, 10250])
        }

        fn proto(&mut self) -> Proto {
            self.one_of(&[Proto::TCP, Proto::UDP, Proto::ICMP])
        }

        fn maybe<T>(&mut self, draw: fn(&mut Self) -> T) -> Option<T> {
            self.0.random::<bool>().then(|| draw(self))
        }

        fn some<T>(&mut self, most: usize, draw: fn(&mut Self) -> T) -> Vec<T> {
            (0..self.0.random_range(0..=most)).map(|_| draw(self)).collect()
        }

        fn filter(&mut self) -> Filter {
            let target = |draw: &mut Self| Target {
                net: draw.maybe(Self::net),
                port: draw.maybe(Self::port),
                proto: draw.maybe(Self::proto),
            };
            Filter {
                to: self.some(4, target),
                from: self.some(2, Self::net),
                ports: self.some(2, Self::port),
                protos: self.some(2, Self::proto),
                vxlan_ports: vec![4789, 8472],
            }
        }

        fn tuple(&mut self) -> Tuple {
            let is_v4 = self.0.random();
            let proto =
                self.one_of(&[Proto::TCP, Proto::UDP, if is_v4 { Proto::ICMP } else { Proto::ICMPV6 }]);
            Tuple {
                proto,
                src: self.address(is_v4),
                sport: self.port(),
                dst: self.address(is_v4),
                dport: self.port(),
            }
        }
    }

    fn probes_match(tables: &Tables, tuple: Tuple) -> bool {
        let words = |address| match address {
            IpAddr::V4(v4) => [v4.to_bits().to_be(), 0, 0, 0],
            IpAddr::V6(v6) => [96, 64, 32, 0].map(|shift| ((v6.to_bits() >> shift) as u32).to_be()),
        };
        let raw = podpath_common::Tuple {
            src: words(tuple.src),
            sport: tuple.sport.to_be(),
            family: if tuple.src.is_ipv4() {
                podpath_common::Tuple::IPV4
            } else {
                podpath_common::Tuple::IPV6
            },
            dst: words(tuple.dst),
            dport: tuple.dport.to_be(),
            proto: tuple.proto.0,
            direction: 0,
        };
        tables.matches(&raw, true)
    }

    /// A report relies on this: it treats a packet's absence as proof where the filter matches the packet.
    #[test]
    fn the_tables_match_what_the_filter_does_and_the_sieve_passes_that() {
        let (mut draw, mut matched, mut sifted) = (Draw(StdRng::seed_from_u64(1)), 0, 0);
        for _ in 0..200 {
            let filter = draw.filter();
            let Compiled { tables, sieve, is_widened } = compile(&filter);
            assert!(!is_widened);
            for tuple in (0..200).map(|_| draw.tuple()) {
                assert_eq!(probes_match(&tables, tuple), filter.matches(tuple), "{tuple:?} by {filter:?}");
                matched += usize::from(filter.matches(tuple));
                if let (IpAddr::V4(src), IpAddr::V4(dst)) = (tuple.src, tuple.dst) {
                    let [src, dst] = [src, dst].map(|address| u32::from_le_bytes(address.octets()));
                    let passes = sieve.passes(src, dst, tuple.sport.to_be(), tuple.dport.to_be());
                    assert!(passes || !filter.matches(tuple), "the sieve holds back {tuple:?} of {filter:?}");
                    let by_ports = sieve.by_ports(tuple.sport.to_be(), tuple.dport.to_be());
                    assert!(by_ports != 0 || !passes, "the ports hold back {tuple:?} of {filter:?}");
                    sifted += usize::from(!passes);
                }
            }
        }
        assert!((4_000..36_000).contains(&matched), "{matched} of 40,000 is no test of both answers");
        assert!(sifted > 4_000, "the sieve holds back only {sifted}");
    }

    #[test]
    fn more_selectors_than_bits_miss_nothing_and_say_so() {
        let tuple = |index: u8| Tuple {
            proto: Proto::TCP,
            src: [172, 16, 0, 1].into(),
            sport: 40_000,
            dst: [10, index, index, 1].into(),
            dport: 80,
        };
        let target = |index| Target { net: Some(tuple(index).dst.into()), ..Target::default() };
        let compiled = compile(&Filter { to: (0..100).map(target).collect(), ..Filter::default() });
        assert!(compiled.is_widened);
        assert!((0..100).all(|index| probes_match(&compiled.tables, tuple(index))));
        assert!(!probes_match(&compiled.tables, tuple(100)));
    }
}
