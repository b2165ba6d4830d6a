//! The packet's path from hook to hook, with the routing between them.

use super::Walk;
use super::history::Assumption;
use super::host::LOOPBACK;
use super::packet::{Packet, Pool, Walker};
use crate::bits::{Bits, name_value};
use crate::op::{Side, address_type, ct_status};
use crate::{Decision, HookPoint, Tracking, Way};
use podpath_recording::{Hook, RouteKind, Routed};

impl<'r> Walk<'r> {
    pub(super) fn traverse(&mut self, start: Walker) {
        self.may_dnat = self.has_nat_rules(HookPoint::Prerouting);
        match self.query.way {
            Way::FromNode | Way::Loopback => self.send(start),
            Way::ToNode | Way::Forwarded | Way::Received => {
                self.input = self.query.input.map_or(Bits::ANY, |name| Bits::known(name_value(name)));
                self.receive(Pool::of(start));
            }
        }
    }

    fn receive(&mut self, walkers: Pool) {
        let walkers = self.pass(HookPoint::Ingress, walkers);
        let (mut local, mut forwarded) = (Pool::default(), Pool::default());
        for walker in self.pass(HookPoint::Prerouting, walkers).0 {
            let is_local = self.stays(&walker.packet);
            let fork = self.histories.fork(if is_local.is_some() { 1 } else { 2 });
            for (stays, clause) in [
                (true, "its destination is a local address"),
                (false, "its destination is not a local address"),
            ] {
                if is_local.is_none_or(|is_local| is_local == stays) {
                    let history =
                        self.histories.assume(walker.history, fork, Assumption::Other(clause.into()));
                    let walker = Walker { history, ..walker };
                    if stays { local.0.push(walker) } else { forwarded.0.extend(self.forward(walker)) }
                }
            }
        }
        let delivered = self.pass(HookPoint::Input, local);
        self.finish(delivered);
        let forwarded = self.pass(HookPoint::Forward, forwarded);
        let leaving = self.leave(forwarded);
        self.finish(leaving);
    }

    /// Whether routing delivers it here.
    fn stays(&self, packet: &Packet) -> Option<bool> {
        let unchanged = !packet.redirected && packet.destination.address == self.query.tuple.dst.into();
        match (self.query.hook, self.query.way) {
            _ if self.looped => Some(true),
            (Some(Hook::Input), _) => Some(true),
            (Some(Hook::Forward | Hook::Postrouting), _) => Some(false),
            (_, Way::ToNode) if unchanged || matches!(self.query.tracking, Tracking::Entry(_)) => Some(true),
            (_, Way::Forwarded) if unchanged => Some(false),
            (_, way) => match self.type_anywhere(packet, Side::Destination) {
                Some(kind) => Some((address_type::LOCAL..=address_type::MULTICAST).contains(&kind)),
                None => (way == Way::Forwarded).then_some(false),
            },
        }
    }

    fn forward(&mut self, mut walker: Walker) -> Option<Walker> {
        walker.packet.output = match self.query.output {
            Some(name) => Bits::known(name_value(name)),
            None => self.route_out(walker)?,
        };
        walker.packet.ttl = match walker.packet.ttl.exact() {
            Some(ttl @ 2..) => Bits::known(ttl - 1),
            Some(_) => {
                self.end_in_routing(walker, Decision::Reject, "its TTL runs out before FORWARD".into());
                return None;
            }
            None => Bits::any(0xff),
        };
        Some(walker)
    }

    fn send(&mut self, mut walker: Walker) {
        let lo = Bits::known(name_value(LOOPBACK));
        let given = match self.query.way {
            Way::Loopback => Some(lo),
            _ => self.query.output.map(|name| Bits::known(name_value(name))),
        };
        // The whole of OUTPUT sees the device of the first route, even after DNAT has led to another.
        let rerouted = self
            .recorded_nat(Side::Destination)
            .is_some_and(|to| to.address != walker.packet.destination.address);
        self.hook = HookPoint::Output;
        let Some(first) = given.filter(|_| !rerouted).or_else(|| self.route_out(walker)) else { return };
        walker.packet.output = first;

        let mut routed = Pool::default();
        for mut walker in self.pass(HookPoint::Output, Pool::of(walker)).0 {
            let changed = walker.packet.destination.address != self.query.tuple.dst.into();
            let turned_home =
                changed && self.type_anywhere(&walker.packet, Side::Destination) == Some(address_type::LOCAL);
            let Some(output) = turned_home.then_some(lo).or(given).or_else(|| self.route_out(walker)) else {
                continue;
            };
            walker.packet.output = output;
            routed.add(walker, &mut self.histories);
        }
        let (mut looping, leaving): (Vec<_>, Vec<_>) =
            self.leave(routed).0.into_iter().partition(|walker| walker.packet.output == lo);
        self.finish(Pool(leaving));
        for Walker { packet, .. } in &mut looping {
            packet.output = Bits::ZERO;
            if packet.is_tracked() {
                packet.ct_status = packet.ct_status.or(Bits::known(ct_status::CONFIRMED.into()));
            }
        }
        (self.looped, self.input) = (true, lo);
        self.receive(Pool(looping));
    }

    /// The output device by the routes. Where they discard the packet, the walker ends here.
    fn route_out(&mut self, walker: Walker) -> Option<Bits> {
        let packet = &walker.packet;
        if self.input == Bits::ZERO
            && self.type_anywhere(packet, Side::Destination) == Some(address_type::LOCAL)
        {
            return Some(Bits::known(name_value(LOOPBACK)));
        }
        let Some(routed) = self.route(packet, Side::Destination, packet.mark, self.input) else {
            return Some(Bits::ANY);
        };
        let (result, what) = match routed {
            Routed::By(route) => match route.kind {
                RouteKind::Blackhole => (Decision::Drop, "a blackhole route discards"),
                RouteKind::Unreachable | RouteKind::Prohibit => (Decision::Reject, "a route refuses"),
                _ => return Some(self.devices(routed).reduce(Bits::join).unwrap_or(Bits::ANY)),
            },
            Routed::Denied(_) => (Decision::Drop, "a routing rule discards"),
            Routed::NoRoute | Routed::Unsure => (Decision::Unknown, "there is no route for"),
        };
        let destination = self.address(packet, Side::Destination)?;
        self.end_in_routing(walker, result, format!("{what} packets to {destination}").into());
        None
    }

    fn leave(&mut self, walkers: Pool) -> Pool {
        let walkers = self.pass(HookPoint::Postrouting, walkers);
        self.pass(HookPoint::Egress, walkers)
    }

    pub(super) fn finish(&mut self, walkers: Pool) {
        walkers.0.into_iter().for_each(|walker| self.end_accepted(walker));
    }
}
