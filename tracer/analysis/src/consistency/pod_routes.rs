//! Follows a packet for another node's pod through a node's tables: the route, the neighbour, the FDB entry, and the
//! far end of the tunnel.

use std::net::IpAddr;

use ipnet::IpNet;

use super::overlap::samples;
use super::tunnel_ends::{Encapsulated, replace_fdb_entry};
use super::{Cluster, Conflict, Kind, Member, inferred};
use crate::diagnose::{Cause, words};
use podpath_recording::{Link, Route, RouteKind, Section};

/// The MAC address of an FDB's default entry.
const ANY_MAC: &str = "00:00:00:00:00:00";

impl Cluster<'_> {
    /// The first conflict on the way to each of `to`'s pod ranges.
    pub fn obstacles(&self, from: &Member<'_>, to: &Member<'_>) -> Vec<Conflict> {
        let first = |&range: &IpNet| {
            samples(from, range).into_iter().find_map(|it| self.obstacle(from, Some(to), it))
        };
        to.pod_ranges.iter().filter_map(first).collect()
    }

    /// What keeps `from`'s packets from the pod at `address`. `to` is the pod's node, if that is known.
    pub fn obstacle(&self, from: &Member<'_>, to: Option<&Member<'_>>, address: IpAddr) -> Option<Conflict> {
        if !from.is_read() {
            return None;
        }
        if let Some(conflict) = to.and_then(|to| self.shadowed_pods(from, to, address)) {
            return Some(conflict);
        }
        if to.is_some_and(|to| to.name == from.name) {
            return None;
        }
        let route = from.route_to(address);
        let device = route.filter(|it| it.kind == RouteKind::Unicast).and_then(|it| from.device_of_route(it));
        match route.zip(device) {
            Some((route, device)) if device.tunnel.is_some() && route.destination.prefix_len() > 0 => {
                self.in_tunnel(from, to, device, route.next_hops.first()?.gateway.unwrap_or(address), address)
            }
            _ => {
                let (to, range) = to.zip(to?.pod_range_of(address))?;
                match route.filter(|route| range.contains(&route.destination)) {
                    Some(route) => self.wrong_gateway(from, to, route),
                    None => self.missing_route(from, to, range),
                }
            }
        }
    }

    fn in_tunnel(
        &self,
        from: &Member<'_>,
        to: Option<&Member<'_>>,
        device: &Link,
        next_hop: IpAddr,
        address: IpAddr,
    ) -> Option<Conflict> {
        let tunnel = device.tunnel.as_ref()?;
        let missing = |what: &str| {
            let to = to?;
            let what = format!("{}'s {} has no {what} for {}", from.name, device.name, to.name);
            let finding = inferred(Cause::Tunnel, what).fix(self.restart(self.plugin(), from));
            Some(Conflict::new(Kind::PeerEntry, from, finding))
        };
        let (mut mac, mut port) = (None, tunnel.port);
        let remote = match device.kind.as_deref()? {
            "vxlan" if from.state.has(Section::Neighbours) && from.state.has(Section::Fdb) => {
                let fdb = || from.state.fdb.iter().filter(|entry| entry.device == device.index);
                // Such a device learns its peers.
                if tunnel.remote.is_some() || fdb().any(|entry| entry.mac == ANY_MAC) {
                    return None;
                }
                let mut neighbours = from.state.neighbours.iter();
                let neighbour = neighbours.find(|it| (it.device, it.address) == (device.index, next_hop));
                mac = neighbour.and_then(|it| it.mac.as_deref());
                let Some(mac) = mac else { return missing("neighbour entry") };
                if let Some(conflict) = self.shared_tunnel_mac(mac) {
                    return Some(conflict);
                }
                let Some(entry) = fdb().find(|entry| entry.mac == mac) else { return missing("FDB entry") };
                entry.remote
            }
            // A support bundle has no FDB, so its entry is taken to be right. A light snapshot has no rules either.
            "vxlan"
                if !from.state.has(Section::Fdb)
                    && from.state.has(Section::Firewall)
                    && tunnel.remote.is_none() =>
            {
                let mut neighbours = from.state.neighbours.iter();
                let is_listed = neighbours.any(|it| (it.device, it.address) == (device.index, next_hop));
                if from.state.has(Section::Neighbours) && !is_listed {
                    return missing("neighbour entry");
                }
                to?.sure_endpoint(address.is_ipv6())?
            }
            "wireguard" if from.state.has(Section::WireguardPeers) => {
                let peer = tunnel.peers.iter().find(|it| it.allowed.iter().any(|net| net.contains(&address)));
                let Some(peer) = peer else { return missing("WireGuard peer") };
                port = Some(peer.endpoint?.port());
                peer.endpoint?.ip()
            }
            "ipip" => tunnel.remote.unwrap_or(next_hop),
            _ => return None,
        };
        if let Some(conflict) = self.own_endpoint(from, to, remote).or_else(|| self.shared_address(remote)) {
            return Some(conflict);
        }
        let to = to?;
        let sent = Encapsulated { kind: device.kind.as_deref()?, port, vni: tunnel.vni, to: remote };
        self.wrong_endpoint(from, to, device, mac, remote)
            .or_else(|| self.unmatched_end(from.name, sent, to))
            .or_else(|| self.stale_mac(from, to, device, next_hop, remote))
            .or_else(|| self.unequal_mtu(from, to, device, sent))
    }

    fn own_endpoint(&self, from: &Member<'_>, to: Option<&Member<'_>>, remote: IpAddr) -> Option<Conflict> {
        let device = from.state.device_of(remote)?;
        let far = to.map_or("the other node", |to| to.name);
        if to.is_some_and(|to| to.is_read() && !to.has_address(remote)) {
            return None;
        }
        let what =
            format!("{far}'s tunnel endpoint, {remote}, is {}'s own address on {}", from.name, device.name);
        let finding = inferred(Cause::Tunnel, what)
            .because(format!(
                "So {} sends {far}'s traffic to itself. Virtual machines often have the same address on their NAT adapter, \
                 and a network plugin chooses the device that has the default route.",
                from.name
            ))
            .fix_advice(self.use_own_address(from, remote));
        Some(Conflict::new(Kind::SharedAddress, from, finding))
    }

    /// A cloud's floating address is on no device, so an unknown address is wrong only if the objects say so.
    fn wrong_endpoint(
        &self,
        from: &Member<'_>,
        to: &Member<'_>,
        device: &Link,
        mac: Option<&str>,
        remote: IpAddr,
    ) -> Option<Conflict> {
        if to.has_address(remote) {
            return None;
        }
        let right = to.endpoints().iter().copied().find(|it| it.is_ipv6() == remote.is_ipv6());
        let owner = self.others(to).find(|other| other.has_address(remote));
        let is_published = to.object.is_some_and(|node| !node.published.endpoints.is_empty());
        let whose = match owner {
            Some(owner) => format!("which belongs to {}", owner.name),
            None if is_published && mac.is_some() => format!("which is not an address of {}", to.name),
            None => return None,
        };
        let what = format!("{} sends {}'s traffic to {remote}, {whose}", from.name, to.name);
        let fix = match mac.zip(right.filter(|&right| right != remote)) {
            Some((mac, right)) => {
                replace_fdb_entry(from.name, mac, device, right).with_note(self.entry_note(from))
            }
            None => self.restart(self.plugin(), from),
        };
        Some(Conflict::new(Kind::PeerEntry, from, inferred(Cause::Tunnel, what).fix(fix)))
    }

    fn wrong_gateway(&self, from: &Member<'_>, to: &Member<'_>, route: &Route) -> Option<Conflict> {
        let gateway = route.next_hops.first()?.gateway.filter(|&gateway| !to.has_address(gateway))?;
        let owner = self.others(to).find(|other| other.has_address(gateway) && other.is_node())?;
        let what = format!("{} routes {}'s pods to {}", from.name, to.name, owner.name);
        let finding = inferred(Cause::NoRoute, what)
            .because(format!("The route is {}.", words::route(from.state, route)))
            .fix(self.restart(self.plugin(), from));
        Some(Conflict::new(Kind::PeerEntry, from, finding))
    }

    /// None where the network between the nodes may have the pods' routes.
    fn missing_route(&self, from: &Member<'_>, to: &Member<'_>, range: IpNet) -> Option<Conflict> {
        let lacks = format!("{} has no route for {range}, the pods of {}", from.name, to.name);
        let root = self.different_backends(from, to).or_else(|| self.not_adjacent(from, to, range));
        if let Some(mut conflict) = root.or_else(|| self.missing_tunnel(from)) {
            conflict.finding.why.push(format!("So {lacks}."));
            return Some(conflict);
        }
        let is_routed = |member: &Member<'_>| member.is_read() && member.has_route_within(range);
        let is_expected = from.overlays().next().is_some()
            || to.overlays().next().is_some()
            || from.flannel_backend() == Some("host-gw")
            || (self.others(to).any(is_routed) && to.addresses().iter().any(|&it| from.is_on_link(it)));
        let has_family = from.pod_ranges.is_empty()
            || from.pod_ranges.iter().any(|it| it.addr().is_ipv6() == range.addr().is_ipv6());
        if !is_expected || !has_family || !from.is_node() {
            return None;
        }
        // A node that has not announced itself is missing on all others.
        let is_unannounced =
            to.is_read() && to.overlays().next().is_none() && from.overlays().next().is_some();
        let behind = if is_unannounced { to } else { from };
        let finding = inferred(Cause::NoRoute, lacks).fix(self.restart(self.plugin(), behind));
        Some(Conflict::new(Kind::MissingRoute, behind, finding))
    }
}
