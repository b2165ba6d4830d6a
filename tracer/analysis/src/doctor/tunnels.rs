//! The paths to the other nodes, as the tunnels and routes show them, and a tunnel that is down.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{CheckResult, Facts, fault};
use crate::consistency::Cluster;
use crate::diagnose::Cause;
use podpath_recording::{DumpSource, Link, RouteQuery, Section, Snapshot, Tunnel, is_link_local};

/// How this node and another reach each other, outside any tunnel.
#[derive(Clone, Copy)]
pub struct PeerPath<'a> {
    pub local: IpAddr,
    pub peer: IpAddr,
    /// The device that the peer's packets arrive on.
    pub device: &'a Link,
}

impl<'a> PeerPath<'a> {
    /// The peer sends to the tunnel's own address, so its packets arrive on the device that has it, whatever the
    /// return route is.
    pub fn to(node: &'a Snapshot, peer: IpAddr, tunnel: Option<&Tunnel>) -> Option<Self> {
        let local = tunnel.and_then(|tunnel| tunnel.local);
        let bound = tunnel.and_then(|tunnel| node.link(tunnel.underlay?));
        let with_address =
            || node.device_of(local?).filter(|link| !link.loopback && link.kind.as_deref() != Some("dummy"));
        let routed = || {
            let query = RouteQuery { src: local, ..RouteQuery::to(peer) };
            node.link(node.route(&query).next_hops().first()?.device)
        };
        let device = bound.or_else(with_address).or_else(routed)?;
        Some(Self { local: local.or_else(|| address_of(node, device, peer))?, peer, device })
    }
}

/// The device's first address that could talk to `other`.
pub fn address_of(node: &Snapshot, device: &Link, other: IpAddr) -> Option<IpAddr> {
    let own = node.addresses.iter().filter(|own| own.device == device.index).map(|own| own.net.addr());
    own.filter(|&own| !is_link_local(own)).find(|own| own.is_ipv4() == other.is_ipv4())
}

/// The address and device by which a node that knows no other would reach them. Without its FDB it may know some,
/// behind any of its networks.
pub fn likely_uplinks<'a>(node: &'a Snapshot, tunnel: Option<&Tunnel>) -> Vec<(IpNet, &'a Link)> {
    let local = tunnel.and_then(|tunnel| tunnel.local);
    let mut defaults = node.routes.iter().filter(|route| route.destination.prefix_len() == 0);
    let by_default = defaults.find_map(|route| Some(route.next_hops.first()?.device));
    let preferred = tunnel.and_then(|tunnel| tunnel.underlay).or(by_default);
    let own = node
        .addresses
        .iter()
        .filter(|own| !is_link_local(own.net.addr()) && local.is_none_or(|local| local == own.net.addr()));
    let usable = own.filter_map(|own| Some((own.net, node.link(own.device)?)));
    let mut all: Vec<_> =
        usable.filter(|(_, link)| link.up && !link.loopback && link.tunnel.is_none()).collect();
    all.sort_by_key(|(net, link)| {
        (Some(link.index) != preferred, link.leads_to_pods(node), net.addr().is_ipv6())
    });
    let is_network = |(net, link): &(IpNet, &Link)| {
        net.addr().is_ipv4()
            && !link.leads_to_pods(node)
            && link.carrier
            && link.kind.as_deref() != Some("dummy")
            && !node.has(Section::Fdb)
    };
    all.first().copied().into_iter().chain(all.iter().skip(1).copied().filter(is_network)).collect()
}

pub fn working(node: &Snapshot) -> impl Iterator<Item = (&Link, &Tunnel)> {
    node.links.iter().filter(|link| link.up).filter_map(|link| Some((link, link.tunnel.as_ref()?)))
}

/// One for each far end of a tunnel.
pub fn peer_paths<'a>(
    node: &'a Snapshot,
    link: &Link,
    tunnel: &Tunnel,
    cluster: &Cluster<'_>,
) -> Vec<PeerPath<'a>> {
    let mut peers: BTreeSet<IpAddr> = tunnel.remote.into_iter().collect();
    peers.extend(node.fdb.iter().filter(|entry| entry.device == link.index).map(|entry| entry.remote));
    peers.extend(tunnel.peers.iter().filter_map(|peer| Some(peer.endpoint?.ip())));
    let hops = node.routes.iter().flat_map(|route| &route.next_hops);
    let gateways = hops.filter(|hop| hop.device == link.index).filter_map(|hop| hop.gateway);
    if link.kind.as_deref() == Some("ipip") && tunnel.remote.is_none() {
        peers.extend(gateways);
    } else if link.has_vni() && !node.has(Section::Fdb) {
        peers.extend(gateways.filter_map(|gateway| cluster.endpoint_behind(gateway)));
        peers.extend(calico_peers(node, link));
    }
    let peers = peers.into_iter().filter(|&peer| !peer.is_multicast() && !node.is_local(peer));
    peers.filter_map(|peer| PeerPath::to(node, peer, Some(tunnel))).collect()
}

/// The nodes from which Calico takes its tunnel's packets.
fn calico_peers(node: &Snapshot, link: &Link) -> Vec<IpAddr> {
    let start = match link.name.as_str() {
        "vxlan.calico" => "add cali40all-vxlan-net ",
        "vxlan-v6.calico" => "add cali60all-vxlan-net ",
        _ => return Vec::new(),
    };
    let sets = node.firewall.iter().filter_map(|firewall| firewall.text_of(DumpSource::Ipset));
    sets.flat_map(|sets| sets.lines()).filter_map(|line| line.strip_prefix(start)?.parse().ok()).collect()
}

pub fn check(facts: &Facts) -> CheckResult {
    let node = &facts.snapshot;
    let up: Vec<&str> = working(node).map(|(link, _)| link.name.as_str()).collect();
    // The kernel makes an IPIP device of its own when the module loads. One that was set up has an address or a peer.
    let was_used = |link: &&Link| {
        link.tunnel.is_some()
            && (node.addresses.iter().any(|own| own.device == link.index)
                || node.fdb.iter().any(|entry| entry.device == link.index))
    };
    let down = node.links.iter().filter(|link| !link.up).filter(was_used).map(|Link { name, .. }| {
        fault(Cause::NoRoute, format!("the tunnel {name} is down"))
            .because("The kernel removed its routes, so packets for other nodes' pods take the default route, without encapsulation.")
            .fix_advice(format!(
                "Restart this node's network plugin, which brings {name} up with its routes. Make sure that NetworkManager \
                 does not manage that device. If it is left over from another plugin, delete it."
            ))
    });
    match up.is_empty() {
        true => CheckResult::Skipped("The node has no tunnel.".into()),
        false => CheckResult::Passed(format!("Up: {}.", up.join(", "))),
    }
    .found_or(down.collect())
}
