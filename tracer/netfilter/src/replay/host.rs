//! What rules ask about the node: whose address this is, and where it is routed. A snapshot answers exactly.
//! Without one, the hooks that the packet passes still say much: what comes to INPUT was for a local address.

use std::net::{IpAddr, Ipv4Addr};

use super::Walk;
use super::packet::Packet;
use crate::bits::{Bits, name_value, value_address, value_name};
use crate::op::{Device, Side, address_type, packet_type};
use crate::{HookPoint, Way};
use podpath_recording::{Mark, RouteKind, RouteQuery, Routed, Section, Snapshot, TABLE_LOCAL};

pub const LOOPBACK: &str = "lo";

impl<'r> Walk<'r> {
    pub(super) fn address_mask(&self) -> u128 {
        if self.ipv6 { u128::MAX } else { u32::MAX.into() }
    }

    pub(super) fn address(&self, packet: &Packet, side: Side) -> Option<IpAddr> {
        packet.end(side).address.exact().map(|value| value_address(value, self.ipv6))
    }

    /// The snapshot, if it has routes for this IP version.
    fn routes(&self) -> Option<&'r Snapshot> {
        self.query
            .host
            .filter(|host| host.routes.iter().any(|route| route.destination.addr().is_ipv6() == self.ipv6))
    }

    /// `None` where the routes can't tell.
    pub(super) fn route(&self, packet: &Packet, side: Side, mark: Bits, input: Bits) -> Option<Routed<'r>> {
        let host = self.routes()?;
        let marks_matter = host.routes_by_mark();
        let other = if side == Side::Source { Side::Destination } else { Side::Source };
        let input = input.exact().and_then(value_name);
        let routed = host.route(&RouteQuery {
            dst: self.address(packet, side)?,
            src: self.address(packet, other),
            input: input.as_deref(),
            mark: Mark(mark.exact().or((!marks_matter).then_some(0))? as u32),
        });
        (routed != Routed::Unsure).then_some(routed)
    }

    /// The names of a route's devices; unknown for one that the snapshot lacks.
    pub(super) fn devices(&self, routed: Routed<'r>) -> impl Iterator<Item = Bits> + use<'r> {
        let host = self.query.host;
        routed.next_hops().iter().map(move |hop| {
            let link = host.and_then(|host| host.link(hop.device));
            link.map_or(Bits::ANY, |link| Bits::known(name_value(&link.name)))
        })
    }

    pub(super) fn route_device(
        &self,
        packet: &Packet,
        side: Side,
        only: Option<Device>,
        by_mark: bool,
    ) -> Bits {
        let is_loopback = self.input.exact() == Some(name_value(LOOPBACK));
        let link_local = matches!(self.address(packet, side), Some(IpAddr::V6(address)) if address.is_unicast_link_local());
        // A DHCP client has no address yet.
        let unspecified = self.address(packet, Side::Source).is_some_and(|source| source.is_unspecified());
        if (is_loopback && self.hook == HookPoint::Prerouting)
            || ((link_local || unspecified) && side == Side::Source)
        {
            return self.input;
        }
        let Some(routed) =
            self.route(packet, side, if by_mark { packet.mark } else { Bits::ZERO }, Bits::ZERO)
        else {
            let taken = self.query.symmetric
                && side == Side::Source
                && self.routes().is_none()
                && self.input != Bits::ZERO;
            self.assumed_symmetry.set(self.assumed_symmetry.get() || taken);
            return if taken { self.input } else { Bits::ANY };
        };
        let mut devices = self.devices(routed);
        match only.map(|device| self.device(device, packet)).filter(|&device| device != Bits::ZERO) {
            None => devices.reduce(Bits::join).unwrap_or(Bits::ZERO),
            Some(wanted) if wanted.exact().is_none() => Bits::ANY,
            Some(wanted) => {
                devices.find(|&device| device == wanted || device == Bits::ANY).unwrap_or(Bits::ZERO)
            }
        }
    }

    pub(super) fn address_type(&self, packet: &Packet, side: Side, device: Option<Device>) -> Bits {
        let kind = self.type_anywhere(packet, side);
        let device = device.map(|device| self.device(device, packet)).filter(|&device| device != Bits::ZERO);
        let (Some(address_type::LOCAL), Some(device)) = (kind, device) else {
            return Bits::or_any(kind, 0xf);
        };
        let on_device = || {
            let (address, name) = (self.address(packet, side)?, value_name(device.exact()?)?);
            if address.is_loopback() {
                return Some(name == LOOPBACK);
            }
            let host = self.query.host?;
            let mut owners = host.addresses.iter().filter(|own| own.net.addr() == address).peekable();
            owners.peek()?;
            Some(owners.any(|own| host.link(own.device).is_some_and(|link| link.name == name)))
        };
        match on_device() {
            Some(true) => Bits::known(address_type::LOCAL.into()),
            // IPv6 looks the address up among that device's routes, which may have none for it.
            Some(false) if !self.ipv6 => Bits::known(address_type::UNICAST.into()),
            _ => Bits::any(0xf),
        }
    }

    pub(super) fn type_anywhere(&self, packet: &Packet, side: Side) -> Option<u32> {
        if side == Side::Destination && packet.redirected {
            return Some(address_type::LOCAL);
        }
        let address = self.address(packet, side)?;
        if address.is_multicast() {
            return Some(address_type::MULTICAST);
        }
        if address == Ipv4Addr::BROADCAST || address == Ipv4Addr::UNSPECIFIED {
            return Some(address_type::BROADCAST);
        }
        if address.is_loopback() || self.query.host.is_some_and(|host| host.is_local(address)) {
            return Some(address_type::LOCAL);
        }
        let routes = self.routes();
        // `ip route` alone shows the main table, and so not every local address.
        if let Some(host) = routes.filter(|host| host.routes.iter().any(|route| route.table == TABLE_LOCAL)) {
            return Some(match host.best_route(TABLE_LOCAL, address).map(|route| route.kind) {
                Some(RouteKind::Broadcast) => address_type::BROADCAST,
                Some(RouteKind::Anycast) => address_type::ANYCAST,
                _ if !self.ipv6 => address_type::UNICAST,
                _ => match self.route(packet, side, Bits::ZERO, Bits::ZERO)? {
                    Routed::By(route) if route.kind == RouteKind::Unicast => address_type::UNICAST,
                    Routed::By(route) if route.kind == RouteKind::Blackhole => address_type::BLACKHOLE,
                    Routed::By(route) if route.kind == RouteKind::Prohibit => address_type::PROHIBIT,
                    _ => address_type::UNREACHABLE,
                },
            });
        }
        let local = self.local_by_way(address, side).or(routes.map(|_| false))?;
        Some(if local { address_type::LOCAL } else { address_type::UNICAST })
    }

    fn local_by_way(&self, address: IpAddr, side: Side) -> Option<bool> {
        let query = &self.query;
        let sent = matches!(query.way, Way::FromNode | Way::Loopback);
        if address == query.tuple.src {
            return Some(sent);
        }
        let unchanged = address == query.tuple.dst;
        match (side, self.hook, query.way) {
            (Side::Source, ..) => None,
            (_, HookPoint::Input, _) | (_, _, Way::Loopback) => Some(true),
            (_, HookPoint::Forward | HookPoint::Postrouting, _) if !sent => Some(false),
            (_, _, Way::FromNode) => query.output.map(|output| output == LOOPBACK),
            (_, _, Way::ToNode) => unchanged.then_some(true),
            // A packet for a node port is for a local address, and is forwarded all the same.
            (_, _, Way::Forwarded) => (!unchanged || !self.may_dnat).then_some(false),
            (_, _, Way::Received) => None,
        }
    }

    /// By the address that the frame was sent to, which NAT doesn't change.
    pub(super) fn packet_type(&self) -> Bits {
        let kind = self.type_anywhere(&Packet::entering(&self.query), Side::Destination);
        Bits::known(u128::from(match kind {
            _ if self.input == Bits::ZERO => packet_type::HOST,
            Some(address_type::BROADCAST) => packet_type::BROADCAST,
            Some(address_type::MULTICAST) => packet_type::MULTICAST,
            _ => packet_type::HOST,
        }))
    }

    pub(super) fn bridged(&self) -> Bits {
        Bits::any(self.may_be_bridge(self.input).into())
    }

    pub(super) fn may_be_bridge(&self, device: Bits) -> bool {
        let Some(name) = device.exact().map(value_name) else { return true };
        name.filter(|name| name != LOOPBACK).is_some_and(|name| {
            let host = self.query.host.filter(|host| host.has(Section::LinkDetails));
            let link = host.and_then(|host| host.link_named(&name));
            link.is_none_or(|link| link.kind.as_deref() == Some("bridge") || link.master.is_some())
        })
    }

    /// The address that masquerading or a redirect picks on a device, where it has only one.
    pub(super) fn own_address(&self, device: Bits) -> Bits {
        let only = || {
            let host = self.query.host?;
            let link = host.link_named(&value_name(device.exact()?)?)?;
            let mut addresses = host
                .addresses
                .iter()
                .filter(|own| own.device == link.index)
                .map(|own| own.net.addr())
                .filter(|address| match address {
                    IpAddr::V4(_) => !self.ipv6,
                    IpAddr::V6(address) => self.ipv6 && !address.is_unicast_link_local(),
                });
            // On `lo`, the kernel skips the device's own address and takes another's.
            addresses.next().filter(|only| !only.is_loopback() && addresses.next().is_none())
        };
        only().map_or(Bits::any(self.address_mask()), Bits::from)
    }
}
