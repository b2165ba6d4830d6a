//! Connection tracking and NAT. Only a connection's first packet walks the nat chains; all later ones are
//! translated by its entry. A recorded entry also says what the chains chose for the first.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::Walk;
use super::chain::{At, Passed};
use super::history::Assumption;
use super::hooks::Stage;
use super::host::LOOPBACK;
use super::packet::{Endpoint, Packet, Pool, WORD, Walker};
use crate::bits::{Bits, Span, value_address};
use crate::op::{NatTo, Side, ct_state, ct_status};
use crate::{Action, HookPoint, Query, Tracking, Way};
use podpath_recording::{CtState, Tuple};

/// An entry is confirmed when its first packet has passed all hooks, or over `lo` half of them.
pub fn was_confirmed_earlier(query: &Query<'_>) -> bool {
    let loops = query.way == Way::Loopback || (query.way == Way::FromNode && query.output == Some(LOOPBACK));
    matches!(query.tracking, Tracking::Entry(entry) if entry.status & ct_status::CONFIRMED != 0 && !loops)
}

pub fn endpoint(tuple: Tuple, side: Side) -> Endpoint {
    let end = if side == Side::Source { tuple.source() } else { tuple.destination() };
    Endpoint { address: end.ip().into(), port: Bits::known(end.port().into()) }
}

fn state_bit(state: CtState) -> u32 {
    match state {
        CtState::New => ct_state::NEW,
        CtState::Established => ct_state::ESTABLISHED,
        CtState::Related => ct_state::RELATED,
    }
}

impl<'r> Walk<'r> {
    pub(super) fn track(&mut self, walkers: Pool) -> Pool {
        let states = match self.query.tracking {
            Tracking::Entry(entry) => vec![(state_bit(entry.state), "")],
            Tracking::State(state) => vec![(state_bit(state), "")],
            Tracking::Invalid => vec![(ct_state::INVALID, "")],
            Tracking::Untracked => vec![(ct_state::UNTRACKED, "")],
            Tracking::Unknown => vec![
                (ct_state::NEW, "its conntrack state is new"),
                (ct_state::ESTABLISHED, "its conntrack state is established"),
                (ct_state::RELATED, "its conntrack state is related"),
                (ct_state::INVALID, "its conntrack state is invalid"),
            ],
        };
        let mut tracked = Pool::default();
        for walker in walkers.0 {
            if walker.packet.ct_state.is_some() {
                tracked.add(walker, &mut self.histories);
                continue;
            }
            let fork = self.histories.fork(states.len());
            for &(state, clause) in &states {
                let history = self.histories.assume(walker.history, fork, Assumption::Other(clause.into()));
                tracked.add(
                    Walker { packet: self.in_state(walker.packet, state), history },
                    &mut self.histories,
                );
            }
        }
        tracked
    }

    fn in_state(&self, packet: Packet, state: u32) -> Packet {
        let packet = Packet { ct_state: Some(state), ..packet };
        if !packet.is_tracked() || (state == ct_state::NEW && !self.entry_is_older) {
            return packet;
        }
        let open =
            Bits::any((ct_status::EXPECTED | ct_status::ASSURED | ct_status::SNAT | ct_status::DNAT).into());
        let ct_status = match self.query.tracking {
            Tracking::Entry(entry) => Bits::known(entry.status.into()),
            _ if state == ct_state::RELATED => Bits::any(WORD),
            _ => open.or(Bits::known((ct_status::SEEN_REPLY | ct_status::CONFIRMED).into())),
        };
        Packet { ct_status, ct_mark: Bits::any(WORD), ..packet }
    }

    /// What the recorded entry makes of this side. `None` without one, or where NAT had not yet run.
    pub(super) fn recorded_nat(&self, side: Side) -> Option<Endpoint> {
        let Tracking::Entry(entry) = self.query.tracking else { return None };
        let (came, goes) =
            if entry.is_reply { (entry.reply, entry.original) } else { (entry.original, entry.reply) };
        let (before, after) = (endpoint(came, side), endpoint(goes.reversed(), side));
        let done = if side == Side::Source { ct_status::SNAT_DONE } else { ct_status::DNAT_DONE };
        let own = Packet::entering(&self.query).end(side);
        if before != after {
            // An ICMP error has the entry of the packet that it quotes, and no ports of its own.
            return Some(if self.query.tuple.proto.has_ports() {
                after
            } else {
                Endpoint { port: own.port, ..after }
            });
        }
        (entry.status & done != 0 || entry.state != CtState::New || self.entry_is_older).then_some(own)
    }

    pub(super) fn nat(&mut self, side: Side, walkers: Pool) -> Pool {
        let recorded = self.recorded_nat(side);
        let mut after = Pool::default();
        for walker in walkers.0 {
            let is_first = walker.packet.ct_state == Some(ct_state::NEW) && !self.entry_is_older;
            let translated = match (walker.packet.ct_state, recorded) {
                _ if !walker.packet.is_tracked() => {
                    self.destinations.push(walker.packet.destination);
                    Pool::of(walker)
                }
                (_, None) if is_first => self.nat_chains(Pool::of(walker)),
                (_, Some(to)) if is_first => self.first_as_recorded(side, to, walker),
                (_, Some(to)) => Pool::of(moved(walker, side, to)),
                (Some(ct_state::ESTABLISHED), None) => self.as_first_packet_was(side, walker),
                (_, None) => Pool::of(walker),
            };
            for mut each in translated.0 {
                if is_first || (recorded.is_none() && walker.packet.ct_state == Some(ct_state::ESTABLISHED)) {
                    note_translation(&mut each.packet, side, walker.packet.end(side));
                }
                after.add(each, &mut self.histories);
            }
        }
        after
    }

    fn nat_side(&self) -> Side {
        match self.hook {
            HookPoint::Prerouting | HookPoint::Output => Side::Destination,
            _ => Side::Source,
        }
    }

    fn nat_chains(&mut self, mut walkers: Pool) -> Pool {
        let mut translated = Pool::default();
        for group in self.chains_on(self.hook, true).chunk_by(|a, b| a.0 == b.0) {
            walkers = self.in_any_order(group, walkers, |walk, stage, walkers| {
                let Stage::Chain(place) = stage else { return walkers };
                let passed = walk.base_chain(place, walkers);
                translated.absorb(passed.translated, &mut walk.histories);
                passed.accepted
            });
        }
        if self.nat_side() == Side::Destination {
            self.destinations.extend(walkers.0.iter().map(|walker| walker.packet.destination));
        }
        // Over `lo` a packet meets each kind twice, and only the first time counts.
        if !walkers.0.is_empty() && !self.looped {
            self.nat_log.note(self.nat_side(), None, None);
        }
        walkers.absorb(translated, &mut self.histories);
        walkers
    }

    /// The nat chains, for a packet that is known to have got through them.
    fn surviving_nat_chains(&mut self, walker: Walker) -> Pool {
        let survives = std::mem::replace(&mut self.survives, true);
        let walkers = self.nat_chains(Pool::of(walker));
        self.survives = survives;
        walkers
    }

    fn first_as_recorded(&mut self, side: Side, to: Endpoint, walker: Walker) -> Pool {
        let mut walkers = self.surviving_nat_chains(walker);
        if walkers.0.iter().any(|walker| walker.packet.end(side) == to) {
            walkers.0.retain(|walker| walker.packet.end(side) == to);
            return walkers;
        }
        // No rule explains it: the rules have changed since, or the kernel moved a port that clashed.
        Pool::of(moved(walkers.0.first().copied().unwrap_or(walker), side, to))
    }

    /// A later packet gets the first one's addresses, but not its marks.
    fn as_first_packet_was(&mut self, side: Side, walker: Walker) -> Pool {
        let first = Packet { ct_state: Some(ct_state::NEW), ..walker.packet };
        let mut walkers = self.surviving_nat_chains(Walker { packet: first, ..walker });
        for each in &mut walkers.0 {
            let later = moved(walker, side, each.packet.end(side));
            each.packet = Packet { redirected: each.packet.redirected, ..later.packet };
        }
        if walkers.0.is_empty() { Pool::of(walker) } else { walkers }
    }

    pub(super) fn translate(&mut self, at: At<'r>, to: &'r NatTo, mut walker: Walker, passed: &mut Passed) {
        let side = self.nat_side();
        let now = walker.packet.end(side).address;
        let (address, port) = match to {
            NatTo::Fixed { address, port } => (address.map_or(now, Span::bits), *port),
            NatTo::Prefix(net) => (now.and(Bits::known(net.width())).or(Bits::known(net.low)), None),
            NatTo::Own { port } if side == Side::Source => (self.own_address(walker.packet.output), *port),
            NatTo::Own { port } => {
                walker.packet.redirected = true;
                let localhost =
                    if self.ipv6 { IpAddr::from(Ipv6Addr::LOCALHOST) } else { Ipv4Addr::LOCALHOST.into() };
                (
                    if self.hook == HookPoint::Output {
                        localhost.into()
                    } else {
                        self.own_address(self.input)
                    },
                    *port,
                )
            }
            NatTo::Mapped { key, map, port } => {
                for (at, walker, mapping) in self.choices(at, key, *map, walker) {
                    let address = mapping.values.first().map_or(now, |span| span.bits());
                    self.rewrite(
                        at,
                        side,
                        (address, mapping.values.get(1).copied().or(*port)),
                        walker,
                        passed,
                    );
                }
                return;
            }
        };
        self.rewrite(at, side, (address, port), walker, passed);
    }

    fn rewrite(
        &mut self,
        at: At<'r>,
        side: Side,
        (address, port): (Bits, Option<Span>),
        walker: Walker,
        passed: &mut Passed,
    ) {
        let has_ports = self.query.tuple.proto.has_ports();
        let port = port.filter(|_| has_ports).map_or(walker.packet.end(side).port, Span::bits);
        let mut to = Endpoint { address: address.and(Bits::known(self.address_mask())), port };
        if let Some(recorded) = self.recorded_nat(side) {
            let admits = |ours: Bits, recorded: Bits| ours.join(recorded) == ours;
            // A Service's other backends end here. Source NAT is free to pick another port.
            if side == Side::Destination
                && !(admits(to.address, recorded.address) && admits(to.port, recorded.port))
            {
                return;
            }
            to = recorded;
        }
        self.destinations.extend((side == Side::Destination).then_some(to));
        let text = to.address.exact().map(|value| {
            let address = value_address(value, self.ipv6);
            let port = to.port.exact().filter(|_| has_ports);
            port.map_or_else(|| address.to_string(), |port| SocketAddr::new(address, port as u16).to_string())
        });
        self.nat_log.note(side, text.clone(), Some((at.place, self.hook)));
        let mut walker = moved(walker, side, to);
        self.step(
            &mut walker,
            at,
            if side == Side::Source { Action::Snat(text) } else { Action::Dnat(text) },
        );
        passed.translated.add(walker, &mut self.histories);
    }
}

fn moved(mut walker: Walker, side: Side, to: Endpoint) -> Walker {
    *walker.packet.end_mut(side) = to;
    walker
}

/// The kernel sets the status bit only where the tuple really changed.
fn note_translation(packet: &mut Packet, side: Side, before: Endpoint) {
    let bit = u128::from(if side == Side::Source { ct_status::SNAT } else { ct_status::DNAT });
    let after = packet.end(side);
    let may_be_same = |a: Bits, b: Bits| a.xor(b).admits(0);
    let changed = match after == before {
        true => Bits::ZERO,
        false if may_be_same(after.address, before.address) && may_be_same(after.port, before.port) => {
            Bits::any(bit)
        }
        false => Bits::known(bit),
    };
    packet.ct_status = packet.ct_status.and(Bits::known(!bit)).or(changed);
}
