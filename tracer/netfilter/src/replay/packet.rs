//! The parts of a packet that rules can change, and the pool that keeps their possible values few: equal ones
//! merge, and past a bound the rest merge into one whose differing bits are unknown.

use super::history::{Histories, History};
use crate::bits::{Bits, value_address, value_name};
use crate::identity::Place;
use crate::op::{Side, ct_state};
use crate::{HookPoint, Query, SeenPacket};
use podpath_recording::Mark;

/// How many different packets walk a chain side by side.
const MAX_WALKERS: usize = 32;

pub const PORT: u128 = 0xffff;
pub const WORD: u128 = 0xffff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: Bits,
    pub port: Bits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub mark: Bits,
    pub destination: Endpoint,
    pub source: Endpoint,
    pub ttl: Bits,
    pub tos: Bits,
    pub output: Bits,
    /// One of [`ct_state`]. `None` until connection tracking has run.
    pub ct_state: Option<u32>,
    pub ct_status: Bits,
    pub ct_mark: Bits,
    /// Its destination is the node's own, whichever address that is.
    pub redirected: bool,
    pub acceptor: Option<Acceptor>,
    /// It stands for packets that different rules accepted, of which `acceptor` is the highest.
    pub acceptors_differ: bool,
}

/// A packet that passes is accepted by many chains. The greatest of these is the one to tell the user about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acceptor {
    /// The chain is where a firewall filters, and not one for marks or exemptions.
    pub filters: bool,
    pub by_rule: bool,
    pub hook: HookPoint,
    pub order: i64,
    pub place: Place,
}

impl Packet {
    pub fn entering(query: &Query<'_>) -> Self {
        let tuple = query.tuple;
        let port = |port: u16, known: bool| Bits::or_any(known.then_some(port), PORT);
        Self {
            mark: Bits::or_any(query.mark.map(|mark| mark.0), WORD),
            source: Endpoint { address: tuple.src.into(), port: port(tuple.sport, query.sport_known) },
            destination: Endpoint { address: tuple.dst.into(), port: port(tuple.dport, query.dport_known) },
            ttl: Bits::or_any(query.ttl, 0xff),
            tos: Bits::or_any(query.tos, 0xff),
            output: Bits::ZERO,
            ct_state: None,
            ct_status: Bits::ZERO,
            ct_mark: Bits::ZERO,
            redirected: false,
            acceptor: None,
            acceptors_differ: false,
        }
    }

    pub fn end(&self, side: Side) -> Endpoint {
        if side == Side::Source { self.source } else { self.destination }
    }

    pub fn end_mut(&mut self, side: Side) -> &mut Endpoint {
        if side == Side::Source { &mut self.source } else { &mut self.destination }
    }

    pub fn is_tracked(&self) -> bool {
        matches!(self.ct_state, Some(ct_state::NEW | ct_state::ESTABLISHED | ct_state::RELATED))
    }

    pub fn accept_by(&mut self, acceptor: Acceptor) {
        if (acceptor.filters || acceptor.by_rule) && Some(acceptor) > self.acceptor {
            self.acceptor = Some(acceptor);
            self.acceptors_differ = false;
        }
    }

    /// Makes it stand for `other` too, except for the conntrack state and `redirected`.
    pub fn widen(&mut self, other: &Self) {
        for (own, other) in [
            (&mut self.mark, other.mark),
            (&mut self.source.address, other.source.address),
            (&mut self.source.port, other.source.port),
            (&mut self.destination.address, other.destination.address),
            (&mut self.destination.port, other.destination.port),
            (&mut self.ttl, other.ttl),
            (&mut self.tos, other.tos),
            (&mut self.output, other.output),
            (&mut self.ct_status, other.ct_status),
            (&mut self.ct_mark, other.ct_mark),
        ] {
            *own = own.join(other);
        }
        self.acceptors_differ |= other.acceptors_differ || self.acceptor != other.acceptor;
        self.acceptor = self.acceptor.max(other.acceptor);
    }

    pub fn seen(&self, query: &Query<'_>, input: Bits) -> SeenPacket {
        let mut tuple = query.tuple;
        let ipv6 = tuple.dst.is_ipv6();
        let mut addresses_known = true;
        for (end, address, port) in [
            (self.source, &mut tuple.src, &mut tuple.sport),
            (self.destination, &mut tuple.dst, &mut tuple.dport),
        ] {
            addresses_known &= end.address.exact().is_some();
            *address = end.address.exact().map_or(*address, |value| value_address(value, ipv6));
            *port = end.port.exact().map_or(*port, |value| value as u16);
        }
        SeenPacket {
            tuple,
            addresses_known,
            ports_known: self.source.port.exact().and(self.destination.port.exact()).is_some(),
            mark: self.known_mark(),
            input: input.exact().and_then(value_name),
            output: self.output.exact().and_then(value_name),
        }
    }

    pub fn known_mark(&self) -> Option<Mark> {
        self.mark.exact().map(|mark| Mark(mark as u32))
    }
}

/// A packet on its way through the rules, and how it got here.
#[derive(Clone, Copy, Debug)]
pub struct Walker {
    pub packet: Packet,
    pub history: History,
}

#[derive(Clone, Debug, Default)]
pub struct Pool(pub Vec<Walker>);

impl Pool {
    pub fn of(walker: Walker) -> Self {
        Self(vec![walker])
    }

    pub fn add(&mut self, walker: Walker, histories: &mut Histories<'_>) {
        if let Some(same) = self.0.iter_mut().find(|known| known.packet == walker.packet) {
            same.history = histories.merge(same.history, walker.history);
            return;
        }
        let kind = |packet: &Packet| (packet.ct_state, packet.redirected);
        if self.0.len() >= MAX_WALKERS
            && let Some(last) = self.0.iter_mut().rfind(|known| kind(&known.packet) == kind(&walker.packet))
        {
            last.packet.widen(&walker.packet);
            last.history = histories.merge(last.history, walker.history);
            return;
        }
        self.0.push(walker);
    }

    pub fn absorb(&mut self, other: Self, histories: &mut Histories<'_>) {
        for walker in other.0 {
            self.add(walker, histories);
        }
    }
}
