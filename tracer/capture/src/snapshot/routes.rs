//! Where the namespace sends packets: routes, routing rules, neighbours and the tunnels' forwarding entries.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::Parseable;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHopFlags, RouteType,
    RouteVia,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage};

use super::netlink::{self, Netlink};
use podpath_recording::{
    FdbEntry, IfIndex, Mark, Neighbour, NextHop, Route, RouteKind, RoutingAction, RoutingRule, Vni,
};

fn dump_ip<M: Parseable<[u8]>>(netlink: &mut Netlink, kind: u16, request: &[u8]) -> io::Result<Vec<M>> {
    let bodies = netlink.dump(kind, request)?.into_iter().filter(|body| netlink::is_ip(body));
    bodies.map(|body| M::parse(&body).map_err(io::Error::other)).collect()
}

pub fn routes(netlink: &mut Netlink) -> io::Result<Vec<Route>> {
    let messages = dump_ip(netlink, libc::RTM_GETROUTE, &netlink::encode(&RouteMessage::default()))?;
    Ok(messages.iter().filter_map(route).collect())
}

fn route(message: &RouteMessage) -> Option<Route> {
    let header = &message.header;
    // A clone is what the kernel has learned about one destination, and is not part of the table.
    if header.flags.contains(RouteFlags::Cloned) {
        return None;
    }
    let mut destination = match header.address_family {
        AddressFamily::Inet6 => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        _ => IpAddr::from(Ipv4Addr::UNSPECIFIED),
    };
    let mut route = Route {
        table: header.table.into(),
        kind: route_kind(header.kind),
        protocol: header.protocol.into(),
        ..Route::default()
    };
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(address) => destination = route_address(address)?,
            RouteAttribute::PrefSource(address) => route.source = route_address(address),
            RouteAttribute::Table(table) => route.table = *table,
            RouteAttribute::Priority(metric) => route.metric = *metric,
            RouteAttribute::Oif(device) => route.next_hops.push(next_hop(*device, &message.attributes)),
            RouteAttribute::MultiPath(hops) => {
                let alive = hops.iter().filter(|hop| !hop.flags.contains(RouteNextHopFlags::Dead));
                route.next_hops.extend(alive.map(|hop| next_hop(hop.interface_index, &hop.attributes)));
            }
            RouteAttribute::Metrics(metrics) => {
                route.mtu = metrics.iter().find_map(|metric| match metric {
                    RouteMetric::Mtu(mtu) => Some(*mtu),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    // IPv6 attaches these to the loopback device, though nothing is sent there.
    if matches!(
        route.kind,
        RouteKind::Blackhole | RouteKind::Unreachable | RouteKind::Prohibit | RouteKind::Throw
    ) {
        route.next_hops.clear();
    }
    route.destination = IpNet::new(destination, header.destination_prefix_length).ok()?;
    Some(route)
}

fn route_kind(kind: RouteType) -> RouteKind {
    match kind {
        RouteType::Unicast => RouteKind::Unicast,
        RouteType::Local => RouteKind::Local,
        RouteType::Broadcast => RouteKind::Broadcast,
        RouteType::Anycast => RouteKind::Anycast,
        RouteType::Multicast => RouteKind::Multicast,
        RouteType::BlackHole => RouteKind::Blackhole,
        RouteType::Unreachable => RouteKind::Unreachable,
        RouteType::Prohibit => RouteKind::Prohibit,
        RouteType::Throw => RouteKind::Throw,
        _ => RouteKind::Other,
    }
}

fn next_hop(device: u32, attributes: &[RouteAttribute]) -> NextHop {
    let gateway = attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => route_address(address),
        RouteAttribute::Via(RouteVia::Inet(address)) => Some((*address).into()),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    });
    NextHop { device: IfIndex(device), gateway }
}

fn route_address(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

pub fn rules(netlink: &mut Netlink) -> io::Result<Vec<RoutingRule>> {
    match dump_ip(netlink, libc::RTM_GETRULE, &netlink::encode(&RuleMessage::default())) {
        // A kernel without policy routing.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Vec::new()),
        messages => Ok(messages?.into_iter().map(rule).collect()),
    }
}

fn rule(message: RuleMessage) -> RoutingRule {
    let header = message.header;
    let mut rule = RoutingRule {
        ipv6: header.family == AddressFamily::Inet6,
        invert: header.flags.contains(RuleFlags::Invert),
        partial: header.tos != 0,
        ..RoutingRule::default()
    };
    let (mut table, mut goto, mut mark, mut mask) = (u32::from(header.table), 0, None, None);
    for attribute in message.attributes {
        match attribute {
            RuleAttribute::Priority(priority) => rule.priority = priority,
            RuleAttribute::Source(address) => rule.from = IpNet::new(address, header.src_len).ok(),
            RuleAttribute::Destination(address) => rule.to = IpNet::new(address, header.dst_len).ok(),
            RuleAttribute::Iifname(name) => rule.input = Some(name),
            RuleAttribute::Oifname(name) => rule.output = Some(name),
            RuleAttribute::FwMark(value) => mark = Some(value),
            RuleAttribute::FwMask(value) => mask = Some(value),
            RuleAttribute::Table(number) => table = number,
            RuleAttribute::Goto(priority) => goto = priority,
            RuleAttribute::SuppressPrefixLen(length) => rule.suppress_prefix_length = length.try_into().ok(),
            RuleAttribute::Protocol(_) | RuleAttribute::Realm(_) => {}
            _ => rule.partial = true,
        }
    }
    if mark.is_some() || mask.is_some() {
        rule.mark = Some((Mark(mark.unwrap_or(0)), Mark(mask.unwrap_or(u32::MAX))));
    }
    rule.action = match header.action {
        RuleAction::ToTable => RoutingAction::Table(table),
        RuleAction::Goto => RoutingAction::Goto(goto),
        RuleAction::Blackhole => RoutingAction::Blackhole,
        RuleAction::Unreachable => RoutingAction::Unreachable,
        RuleAction::Prohibit => RoutingAction::Prohibit,
        _ => RoutingAction::Other,
    };
    rule
}

pub fn neighbours(netlink: &mut Netlink) -> io::Result<Vec<Neighbour>> {
    let messages = dump_ip(netlink, libc::RTM_GETNEIGH, &netlink::encode(&NeighbourMessage::default()))?;
    let neighbour = |message: &NeighbourMessage| {
        let state = match message.header.state {
            NeighbourState::Incomplete => "incomplete",
            NeighbourState::Reachable => "reachable",
            NeighbourState::Stale => "stale",
            NeighbourState::Delay => "delay",
            NeighbourState::Probe => "probe",
            NeighbourState::Failed => "failed",
            NeighbourState::Noarp => "noarp",
            NeighbourState::Permanent => "permanent",
            _ => "none",
        };
        Some(Neighbour {
            device: IfIndex(message.header.ifindex),
            address: destination(message).filter(|address| !address.is_multicast())?,
            mac: mac(message),
            state: state.to_owned(),
        })
    };
    Ok(messages.iter().filter_map(neighbour).collect())
}

/// Only a tunnel's entries have a remote address; a bridge's are left out.
pub fn fdb(netlink: &mut Netlink) -> io::Result<Vec<FdbEntry>> {
    let mut request = NeighbourMessage::default();
    request.header.family = AddressFamily::Bridge;
    let mut entries = Vec::new();
    for body in netlink.dump(libc::RTM_GETNEIGH, &netlink::encode(&request))? {
        let message = NeighbourMessage::parse(&body).map_err(io::Error::other)?;
        let (Some(mac), Some(remote)) = (mac(&message), destination(&message)) else { continue };
        let mut entry =
            FdbEntry { device: IfIndex(message.header.ifindex), mac, remote, port: None, vni: None };
        for attribute in message.attributes {
            match attribute {
                NeighbourAttribute::Port(port) => entry.port = Some(port),
                NeighbourAttribute::Vni(vni) => entry.vni = Some(Vni(vni)),
                _ => {}
            }
        }
        entries.push(entry);
    }
    Ok(entries)
}

fn destination(message: &NeighbourMessage) -> Option<IpAddr> {
    message.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some((*address).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(address)) => Some((*address).into()),
        NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => netlink::address(bytes),
        _ => None,
    })
}

fn mac(message: &NeighbourMessage) -> Option<String> {
    message.attributes.iter().find_map(|attribute| match attribute {
        NeighbourAttribute::LinkLayerAddress(bytes) => netlink::mac(bytes),
        _ => None,
    })
}
