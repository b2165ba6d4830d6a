//! The cluster's pod addresses, as far as one node shows them.

use std::collections::BTreeSet;

use ipnet::IpNet;

use crate::{IfIndex, Route, RouteKind, Snapshot, is_link_local};

/// `RTPROT_BIRD`, and the number that Felix gives its routes.
const CALICO_PROTOCOLS: [u8; 2] = [12, 80];
/// Anything wider acts as a default route, such as a VPN's.
const SHORTEST_PREFIX: u8 = 8;

/// Whether Calico keeps its address pools in a set of this name.
pub fn is_pool_set(name: &str) -> bool {
    let id = name.strip_prefix("cali40").or_else(|| name.strip_prefix("cali60"));
    matches!(id, Some("all-ipam-pools" | "network-ip-pools"))
}

impl Snapshot {
    /// `pools` are Calico's. Adjacent ranges are merged.
    pub fn pod_network(&self, pools: Vec<IpNet>) -> Vec<IpNet> {
        pod_network(self, pools)
    }
}

fn pod_network(node: &Snapshot, pools: Vec<IpNet>) -> Vec<IpNet> {
    let routes: Vec<&Route> = node.routes.iter().filter(|route| is_plausible(route.destination)).collect();
    let through = |devices: &BTreeSet<IfIndex>| -> Vec<IpNet> {
        let unicast = routes.iter().filter(|route| route.kind == RouteKind::Unicast);
        let through = unicast.filter(|route| route.next_hops.iter().any(|hop| devices.contains(&hop.device)));
        through.map(|route| route.destination).collect()
    };

    let mut local = through(&pod_devices(node));
    let is_block = |route: &&&Route| {
        route.kind == RouteKind::Blackhole
            && (CALICO_PROTOCOLS.contains(&route.protocol)
                || local.iter().any(|pod| route.destination.contains(pod)))
    };
    let blocks: Vec<IpNet> = routes.iter().filter(is_block).map(|route| route.destination).collect();
    local.extend(blocks);

    // Without a tunnel, the other nodes' pods are behind plain routes: Calico's own, or ones like this node's range.
    let bare = routes.iter().filter(|route| {
        route.next_hops.iter().any(|hop| hop.gateway.is_some())
            && (CALICO_PROTOCOLS.contains(&route.protocol)
                || local.iter().any(|&own| is_sibling(own, route.destination)))
    });

    let tunnels: BTreeSet<IfIndex> =
        node.links.iter().filter(|link| link.tunnel.is_some()).map(|link| link.index).collect();
    let tunnel_addresses = node.addresses.iter().filter(|address| tunnels.contains(&address.device));

    let mut ranges = pools;
    ranges.extend(bare.map(|route| route.destination));
    ranges.extend(tunnel_addresses.map(|address| IpNet::from(address.net.addr())));
    ranges.extend(through(&tunnels));
    ranges.extend(local);
    ranges.retain(|&range| is_plausible(range));
    IpNet::aggregate(&ranges)
}

/// The pods' veths, and their bridges.
fn pod_devices(node: &Snapshot) -> BTreeSet<IfIndex> {
    let veths = node.links.iter().filter(|link| link.to_pod);
    veths.flat_map(|link| [Some(link.index), link.master]).flatten().collect()
}

fn is_plausible(range: IpNet) -> bool {
    range.prefix_len() >= SHORTEST_PREFIX && !is_link_local(range.addr()) && !range.addr().is_multicast()
}

/// Whether both could have been cut from one cluster range: they are close, or of one size and not far apart.
fn is_sibling(own: IpNet, other: IpNet) -> bool {
    let (close, far) = if own.addr().is_ipv4() { (16, 10) } else { (48, 32) };
    let same_size = own.prefix_len() == other.prefix_len() && own.prefix_len() < own.max_prefix_len();
    IpNet::new(own.addr(), if same_size { far } else { close }).is_ok_and(|cluster| cluster.contains(&other))
}
