//! Which devices lead out of the node: those that it has a gateway on or runs a tunnel over, and those under them.
//! Names decide nothing.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::links::Peers;
use podpath_recording::{IfIndex, Link, NextHop, RouteKind, Snapshot};

pub struct Uplinks {
    /// A bridge's ports are not among these, for pods may share the bridge with the way out.
    devices: BTreeSet<IfIndex>,
    /// The gateways, and the far ends of the tunnels.
    outside: BTreeSet<IpAddr>,
}

impl Uplinks {
    pub fn of(node: &Snapshot, peers: &Peers) -> Self {
        let link = |index| node.links.iter().find(|link| link.index == index);
        let mut devices = BTreeSet::new();
        let mut gateways = BTreeSet::new();
        let mut far_ends: BTreeSet<IpAddr> = node.fdb.iter().map(|entry| entry.remote).collect();
        for hop in node.routes.iter().flat_map(|route| &route.next_hops) {
            let Some(gateway) = hop.gateway else { continue };
            devices.insert(hop.device);
            // IPIP sends its outer packet to the route's gateway.
            match link(hop.device).and_then(|link| link.kind.as_deref()) {
                Some("ipip" | "ip6tnl") => far_ends.insert(gateway),
                _ => gateways.insert(gateway),
            };
        }
        for link in &node.links {
            let Some(tunnel) = &link.tunnel else { continue };
            // A tunnel that was moved here still runs over a device of the namespace that it came from.
            if peers.contains_key(&link.index) {
                continue;
            }
            devices.extend(tunnel.underlay);
            let local = node.addresses.iter().filter(|address| Some(address.net.addr()) == tunnel.local);
            devices.extend(local.map(|address| address.device));
            far_ends.extend(tunnel.remote);
            far_ends.extend(tunnel.peers.iter().filter_map(|peer| Some(peer.endpoint?.ip())));
        }
        devices.extend(far_ends.iter().flat_map(|&far_end| hops_to(node, far_end)).map(|hop| hop.device));

        let mut uplinks = Self { devices, outside: &gateways | &far_ends };
        uplinks.add_lower_devices(node, peers);
        uplinks
    }

    /// The lower device of a VLAN or macvlan and the members of a bond lead wherever the upper device does.
    fn add_lower_devices(&mut self, node: &Snapshot, peers: &Peers) {
        let mut pending: Vec<IfIndex> = self.devices.iter().copied().collect();
        while let Some(index) = pending.pop() {
            let Some(upper) = node.links.iter().find(|link| link.index == index) else { continue };
            let lower = upper.lower.filter(|_| !peers.contains_key(&index));
            let bundles = matches!(upper.kind.as_deref(), Some("bond" | "team"));
            let members = node.links.iter().filter(|link| link.master == Some(index));
            // On a bridge, only a port that can't be a pod's is sure to lead out.
            let members = members.filter(|link| bundles || !peers.contains_key(&link.index));
            let below = lower.into_iter().chain(members.map(|link| link.index));
            pending.extend(below.filter(|&device| self.devices.insert(device)));
        }
    }

    pub fn contains(&self, link: &Link) -> bool {
        self.devices.contains(&link.index)
    }

    /// Whether this is a port of a bridge that leads out. Only its far side can tell what it is.
    pub fn shares_bridge(&self, link: &Link) -> bool {
        link.master.is_some_and(|master| self.devices.contains(&master))
    }

    /// Whether the far side of such a port is a pod: a leaf that sends everything back through this veth, and is
    /// neither a gateway of the node nor another node.
    pub fn is_leaf(&self, port: &Link, far_side: &Snapshot) -> bool {
        let defaults = far_side.routes.iter().filter(|route| route.destination.prefix_len() == 0);
        defaults.flat_map(|route| &route.next_hops).any(|hop| Some(hop.device) == port.lower)
            && !far_side.addresses.iter().any(|address| self.outside.contains(&address.net.addr()))
    }
}

/// By the most specific route of any table: a tunnel's packets may carry a mark that picks one.
fn hops_to(node: &Snapshot, address: IpAddr) -> &[NextHop] {
    let routes = node.routes.iter().filter(|route| route.kind == RouteKind::Unicast);
    let best = routes
        .filter(|route| route.destination.contains(&address))
        .max_by_key(|route| route.destination.prefix_len());
    best.map_or(&[], |route| &route.next_hops)
}
