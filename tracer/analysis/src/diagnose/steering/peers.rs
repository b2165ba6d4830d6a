//! Whether an address is on a node of the cluster, where a trace could run, or beyond the cluster's edge.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::diagnose::case::Case;
use crate::diagnose::context::{Context, Moment};
use podpath_recording::{Route, RouteKind, Snapshot};

/// `RTPROT_BIRD`, and the number that Felix gives its routes.
pub(super) const CALICO_PROTOCOLS: [u8; 2] = [12, 80];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// A node's address, or one of its pods'.
    Node,
    Outside,
    /// Nothing lists the nodes, and it could be one.
    Unsure,
}

/// By the recordings and the Node objects. Without those, by the routes and tunnels of the node at `moment`.
pub fn peer(context: &Context<'_>, address: IpAddr, moment: Moment) -> Peer {
    if context.node_name(address, moment).is_some() {
        return Peer::Node;
    }
    if context.objects.nodes().len() > 0 {
        return Peer::Outside;
    }
    let node = &context.nodes[moment.0.0];
    let state = node.full_near(node.netns, moment.1).map(AsRef::as_ref).or(node.at(node.netns, moment.1));
    let others = state.map(other_nodes).unwrap_or_default();
    match others.iter().any(|net| net.contains(&address)) {
        true => Peer::Node,
        false if others.is_empty() && is_private(address) => Peer::Unsure,
        false => Peer::Outside,
    }
}

/// For a packet that left a node: an address of the node where it should show up next, if it was sent to one.
pub fn next_node(case: &Case<'_>) -> Option<IpAddr> {
    let crossing = case.departure()?;
    let addresses = [crossing.next_address(), crossing.step.packet.own_tuple().dst];
    let on_node =
        addresses.into_iter().find(|&address| peer(&case.context, address, case.moment()) == Peer::Node);
    on_node.or(crossing.far().map(|_| addresses[0]))
}

/// The other nodes' addresses and pod ranges, as the network plugin has told them to this one.
fn other_nodes(state: &Snapshot) -> Vec<IpNet> {
    let pod_routes = || state.routes.iter().filter(|route| leads_to_pods(state, route));
    let gateways = pod_routes().flat_map(|route| &route.next_hops).filter_map(|hop| hop.gateway);
    let wireguard = state.links.iter().flat_map(|link| &link.tunnel).flat_map(|tunnel| &tunnel.peers);
    let wireguard = wireguard.filter(|peer| peer.allowed.iter().any(|&net| is_beside_own_pods(state, net)));
    let addresses = (state.fdb.iter().map(|entry| entry.remote))
        .chain(gateways)
        .chain(wireguard.filter_map(|peer| Some(peer.endpoint?.ip())));
    addresses.map(IpNet::from).chain(pod_routes().map(|route| route.destination)).collect()
}

fn leads_to_pods(state: &Snapshot, route: &Route) -> bool {
    let Some(hop) = route.next_hops.first().filter(|_| route.kind == RouteKind::Unicast) else {
        return false;
    };
    let Some(device) = state.link(hop.device) else { return false };
    let is_overlay = matches!(device.kind.as_deref(), Some("vxlan" | "ipip" | "geneve"));
    let is_remote = hop.gateway.is_some() || device.tunnel.is_some();
    let is_the_plugins =
        CALICO_PROTOCOLS.contains(&route.protocol) || is_beside_own_pods(state, route.destination);
    route.destination.prefix_len() > 0 && is_remote && (is_overlay || is_the_plugins)
}

/// A cluster's pod ranges are cut from one larger range, usually a /16 or a /48.
fn is_beside_own_pods(state: &Snapshot, range: IpNet) -> bool {
    let length = if range.addr().is_ipv4() { 16 } else { 48 };
    let Ok(whole) = IpNet::new(range.addr(), length) else { return false };
    let to_pods = |route: &&Route| {
        route.next_hops.iter().filter_map(|hop| state.link(hop.device)).any(|link| link.leads_to_pods(state))
    };
    let mut near = state.routes.iter().filter(|route| whole.contains(&route.destination));
    range.prefix_len() >= length && near.any(|route| to_pods(&route))
}

pub(super) fn is_private(address: IpAddr) -> bool {
    match address {
        // 100.64.0.0/10 is for carriers' NAT, and clusters use it too.
        IpAddr::V4(address) => address.is_private() || matches!(address.octets(), [100, 64..128, ..]),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}
