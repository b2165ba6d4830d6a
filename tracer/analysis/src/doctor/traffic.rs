//! The packets that every cluster needs this node's firewall to allow, derived from the node's devices and routes.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::Facts;
use super::tunnels::{self, PeerPath, address_of};
use crate::consistency::Cluster;
use podpath_netfilter::{Query, Way};
use podpath_recording::{
    Link, Proto, Route, RouteKind, RouteQuery, Section, Snapshot, Tunnel, Tuple, is_link_local,
};

pub const KUBELET_PORT: u16 = 10250;
const CLIENT_PORT: u16 = 49152;

const SYN: u8 = 2;
/// Of the packets that stand in for a subnet or the pods. Every known node gets its own.
const MAX_PACKETS: usize = 256;

const ETCD_PEER_PORT: u16 = 2380;
const ONLY_SERVERS: &str =
    "The other servers reach etcd on these ports. A cluster with one server does not need them.";
/// A server's ports: each with its listener, its purpose, and whether only other servers need it.
const SERVER_PORTS: [(u16, &str, &str, bool); 4] = [
    (
        6443,
        "the API server",
        "Every kubelet, and every pod that uses Kubernetes, connects to the API server.",
        false,
    ),
    (
        9345,
        "RKE2's supervisor",
        "RKE2's nodes join through the supervisor, and keep their tunnel to it.",
        false,
    ),
    (2379, "etcd", ONLY_SERVERS, true),
    (ETCD_PEER_PORT, "etcd's peer port", ONLY_SERVERS, true),
];

/// Similar packets from, or to, several peers.
pub struct Traffic<'a> {
    /// As in `vxlan.calico's packets (UDP 4789)`.
    pub what: String,
    /// What it is needed for, as a sentence.
    pub purpose: &'static str,
    pub peers: Peers,
    pub is_tunnel: bool,
    pub packets: Vec<Query<'a>>,
}

/// Who is at the other end, which decides how many of the packets must pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peers {
    /// Nodes that this one knows. All must pass.
    Nodes,
    /// The node knows no other yet, so the hosts of its subnet stand in. One that passes may be the real one.
    Subnet(IpNet),
    /// NetworkPolicies may deny any pod, so only another rule that stops them all is a fault.
    Pods,
    /// Only the servers among the other nodes need to pass, and we don't know which they are.
    SomeNode,
}

pub fn required_traffic<'a>(facts: &'a Facts, cluster: &Cluster<'_>) -> Vec<Traffic<'a>> {
    let node = &facts.snapshot;
    let (mut required, mut nodes) = (Vec::new(), direct_paths(facts));
    for (link, tunnel) in tunnels::working(node) {
        let paths = tunnels::peer_paths(node, link, tunnel, cluster);
        nodes.extend(&paths);
        required.extend(tunnel_traffic(node, cluster, link, tunnel, paths));
    }
    nodes.sort_by_key(|path| path.peer);
    nodes.dedup_by_key(|path| path.peer);
    let (peers, paths) = known_or_subnet(node, nodes, None);
    let purpose = "The API server and metrics-server reach the kubelets on this port: for logs, exec and resource metrics.";
    let kubelet = |what: &str, peers, packets| Traffic {
        what: format!("TCP {KUBELET_PORT} {what}"),
        purpose,
        peers,
        is_tunnel: false,
        packets,
    };
    required.push(kubelet(
        "to the kubelet",
        peers,
        each(&paths, |path| inward(node, path, Proto::TCP, KUBELET_PORT)),
    ));
    required.extend(server_traffic(node, cluster, peers, &paths));
    if peers == Peers::Nodes {
        required.push(kubelet(
            "to other kubelets",
            peers,
            each(&paths, |path| outward(node, path, Proto::TCP, KUBELET_PORT)),
        ));
    }

    let (pods, blocks) = (local_pods(facts, cluster), remote_blocks(facts));
    let to_kubelet = pods.iter().filter_map(|&(pod, device)| {
        let own = paths.iter().find(|path| path.local.is_ipv4() == pod.is_ipv4())?.local;
        Some(Query {
            input: Some(&device.name),
            ..packet(node, Proto::TCP, pod, (own, KUBELET_PORT), Way::ToNode)
        })
    });
    required.push(kubelet("to the kubelet", Peers::Pods, to_kubelet.take(MAX_PACKETS).collect()));
    required.extend(pod_traffic(facts, cluster, &pods, &blocks));
    required.retain(|traffic| !traffic.packets.is_empty());
    required
}

/// To those of a server's ports on which this node listens.
fn server_traffic<'a>(
    node: &'a Snapshot,
    cluster: &Cluster<'_>,
    peers: Peers,
    paths: &[PeerPath<'a>],
) -> Vec<Traffic<'a>> {
    let traffic = |(port, listener, purpose, only_servers): (u16, &str, &'static str, bool)| {
        let mut paths: Vec<PeerPath<'a>> = paths
            .iter()
            .filter_map(|path| Some(PeerPath { local: listening_address(node, port, path.local)?, ..*path }))
            .collect();
        let mut peers = peers;
        if only_servers && peers == Peers::Nodes {
            paths.retain(|path| is_server(cluster, path.peer) != Some(false));
            match paths.iter().any(|path| is_server(cluster, path.peer).is_some()) {
                true => paths.retain(|path| is_server(cluster, path.peer).is_some()),
                false => peers = Peers::SomeNode,
            }
        }
        let packets = each(&paths, |path| inward(node, path, Proto::TCP, port));
        Traffic { what: format!("TCP {port} to {listener}"), purpose, peers, is_tunnel: false, packets }
    };
    SERVER_PORTS.map(traffic).into()
}

/// The address at which other nodes reach the port: `usual`, or else the one that it is bound to.
fn listening_address(node: &Snapshot, port: u16, usual: IpAddr) -> Option<IpAddr> {
    let on_port = node.listeners.iter().filter(|it| (it.proto, it.port) == (Proto::TCP, port));
    let reached_at = on_port.filter_map(|listener| match listener.address.to_canonical() {
        IpAddr::V6(any) if any.is_unspecified() && !listener.ipv6_only => Some(usual),
        bound if bound.is_ipv6() != usual.is_ipv6() || bound.is_loopback() => None,
        bound => Some(if bound.is_unspecified() { usual } else { bound }),
    });
    reached_at.min_by_key(|&address| address != usual)
}

fn is_server(cluster: &Cluster<'_>, peer: IpAddr) -> Option<bool> {
    let member = cluster.members.iter().find(|member| member.has_address(peer))?;
    match member.state.has(Section::Listeners) {
        true => {
            Some(member.state.listeners.iter().any(|it| (it.proto, it.port) == (Proto::TCP, ETCD_PEER_PORT)))
        }
        false => member.object.map(|node| node.control_plane),
    }
}

fn tunnel_traffic<'a>(
    node: &'a Snapshot,
    cluster: &Cluster<'_>,
    link: &Link,
    tunnel: &Tunnel,
    paths: Vec<PeerPath<'a>>,
) -> Vec<Traffic<'a>> {
    let (proto, port, carrier) = match (link.kind.as_deref(), tunnel.port) {
        (_, Some(port @ 1..)) => (Proto::UDP, port, format!("UDP {port}")),
        (Some("ipip"), _) => (Proto::IPIP, 0, format!("IP protocol {}", Proto::IPIP.0)),
        _ => return Vec::new(),
    };
    let (peers, paths) = known_or_subnet(node, paths, Some(tunnel));
    let traffic = |packets| Traffic {
        what: format!("the packets of the tunnel {} ({carrier})", link.name),
        purpose: "All pod traffic between the nodes goes through this tunnel.",
        peers,
        is_tunnel: true,
        packets,
    };
    // A node may be reached at one of its addresses, and send from another.
    let sender = |peer: IpAddr| {
        let far = cluster.members.iter().find(|member| member.is_read() && member.has_address(peer))?;
        far.overlays().filter_map(|(_, tunnel)| tunnel.local).find(|local| local.is_ipv6() == peer.is_ipv6())
    };
    let from_sender =
        |path: &PeerPath<'a>| PeerPath { peer: sender(path.peer).unwrap_or(path.peer), ..*path };
    vec![
        traffic(each(&paths, |path| inward(node, &from_sender(path), proto, port))),
        traffic(each(&paths, |path| outward(node, path, proto, port))),
    ]
}

fn pod_traffic<'a>(
    facts: &'a Facts,
    cluster: &Cluster<'_>,
    pods: &[(IpAddr, &'a Link)],
    blocks: &[Block<'a>],
) -> Vec<Traffic<'a>> {
    let forwarded = |(from, input): (IpAddr, &'a Link), (to, output): (IpAddr, &'a Link)| Query {
        input: Some(&input.name),
        output: Some(&output.name),
        ..packet(&facts.snapshot, Proto::TCP, from, (to, KUBELET_PORT), Way::Forwarded)
    };
    let remote = |pod: IpAddr| blocks.iter().filter(move |block| block.pod.is_ipv4() == pod.is_ipv4());
    let pairs = || {
        pods.iter()
            .filter_map(|&pod| remote(pod.0).next().map(|block| (pod, (block.pod, block.device))))
            .take(MAX_PACKETS)
    };
    let between_pods = |what: &str, packets| Traffic {
        what: what.to_owned(),
        purpose: "Pods on different nodes must reach each other, unless a NetworkPolicy denies it.",
        peers: Peers::Pods,
        is_tunnel: false,
        packets,
    };
    let mut required = vec![
        between_pods(
            "packets that the node forwards from other nodes",
            pairs().map(|(own, far)| forwarded(far, own)).collect(),
        ),
        between_pods(
            "packets that the node forwards to other nodes",
            pairs().map(|(own, far)| forwarded(own, far)).collect(),
        ),
    ];
    for &pod in pods.iter().filter(|(pod, _)| listens_on_kubelet_port(facts, cluster, *pod)) {
        let from_host = |block: &Block<'a>| forwarded((block.host, block.device), pod);
        required.push(Traffic {
            what: match cluster.objects.describe(pod.0) {
                Some(name) => format!("TCP {KUBELET_PORT} to the {name} at {}", pod.0),
                None => format!("TCP {KUBELET_PORT} to the pod at {}", pod.0),
            },
            purpose: "The pod serves that port. An API server on another node calls metrics-server and webhooks this \
                      way, unless a konnectivity tunnel carries its calls.",
            peers: Peers::SomeNode,
            is_tunnel: false,
            packets: remote(pod.0).map(from_host).collect(),
        });
    }
    required
}

fn packet(node: &Snapshot, proto: Proto, src: IpAddr, (dst, dport): (IpAddr, u16), way: Way) -> Query<'_> {
    let sport = if proto.has_ports() { CLIENT_PORT } else { 0 };
    Query {
        tcp_flags: (proto == Proto::TCP).then_some(SYN),
        length: Some(if proto == Proto::TCP { 60 } else { 110 }),
        ttl: Some(64),
        tos: Some(0),
        host: Some(node),
        ..Query::new(Tuple { proto, src, sport, dst, dport }, way)
    }
}

fn inward<'a>(node: &'a Snapshot, path: &PeerPath<'a>, proto: Proto, port: u16) -> Query<'a> {
    Query {
        input: Some(&path.device.name),
        ..packet(node, proto, path.peer, (path.local, port), Way::ToNode)
    }
}

fn outward<'a>(node: &'a Snapshot, path: &PeerPath<'a>, proto: Proto, port: u16) -> Query<'a> {
    packet(node, proto, path.local, (path.peer, port), Way::FromNode)
}

fn each<'a>(paths: &[PeerPath<'a>], packet: impl Fn(&PeerPath<'a>) -> Query<'a>) -> Vec<Query<'a>> {
    paths.iter().map(packet).collect()
}

fn known_or_subnet<'a>(
    node: &'a Snapshot,
    known: Vec<PeerPath<'a>>,
    tunnel: Option<&Tunnel>,
) -> (Peers, Vec<PeerPath<'a>>) {
    if !known.is_empty() {
        return (Peers::Nodes, known);
    }
    let uplinks = tunnels::likely_uplinks(node, tunnel);
    let paths = |&(subnet, device): &(IpNet, &'a Link)| {
        let hosts = subnet.hosts().filter(|&host| !node.is_local(host)).take(MAX_PACKETS);
        hosts.map(move |peer| PeerPath { local: subnet.addr(), peer, device })
    };
    let subnet = uplinks.first().map(|(subnet, _)| subnet.trunc()).unwrap_or_default();
    (Peers::Subnet(subnet), uplinks.iter().flat_map(paths).collect())
}

/// Another node's pods, and the device that they are behind.
struct Block<'a> {
    /// Some pod there.
    pod: IpAddr,
    /// The source of what that node's own processes send to our pods.
    host: IpAddr,
    device: &'a Link,
}

fn remote_blocks(facts: &Facts) -> Vec<Block<'_>> {
    let node = &facts.snapshot;
    let routes = node.routes.iter().filter(|route| route.kind == RouteKind::Unicast);
    let pod_network = facts.pod_network();
    let of_pods = routes.filter(|route| pod_network.iter().any(|range| range.contains(&route.destination)));
    let block = |route: &Route| {
        let hop = route.next_hops.first()?;
        let device = node.link(hop.device).filter(|link| !link.leads_to_pods(node))?;
        Some(Block { pod: route.destination.hosts().take(3).last()?, host: hop.gateway?, device })
    };
    of_pods.filter_map(block).collect()
}

/// The nodes whose pods are reached with no tunnel.
fn direct_paths(facts: &Facts) -> Vec<PeerPath<'_>> {
    let direct = remote_blocks(facts).into_iter().filter(|block| block.device.tunnel.is_none());
    let path = |Block { host, device, .. }| {
        Some(PeerPath { local: address_of(&facts.snapshot, device, host)?, peer: host, device })
    };
    direct.filter(|block| !is_link_local(block.host)).filter_map(path).collect()
}

/// Each with the device that the node routes it by: its veth, or the pods' bridge.
fn local_pods<'a>(facts: &'a Facts, cluster: &Cluster<'_>) -> Vec<(IpAddr, &'a Link)> {
    let node = &facts.snapshot;
    let inside = facts.pods.iter().flat_map(|pod| &pod.addresses).map(|own| own.net.addr());
    // Where the pods can't be entered, Calico's routes still name them.
    let routed =
        node.routes.iter().map(|route| route.destination).filter(|to| to.prefix_len() == to.max_prefix_len());
    // Behind a bridge, only the objects do.
    let own = cluster.member(&facts.node).and_then(|member| member.object).filter(|_| facts.pods.is_empty());
    let listed =
        cluster.objects.pods().filter(|pod| own.is_some_and(|own| pod.node.as_ref() == Some(&own.name)));
    let all =
        inside.chain(routed.map(|to| to.addr())).chain(listed.flat_map(|pod| pod.addresses.iter().copied()));
    let addresses: BTreeSet<IpAddr> = all.filter(|&pod| !is_link_local(pod) && !node.is_local(pod)).collect();
    let device = |pod| node.link(node.route(&RouteQuery::to(pod)).next_hops().first()?.device);
    addresses
        .into_iter()
        .filter_map(|pod| Some((pod, device(pod).filter(|link| link.leads_to_pods(node))?)))
        .collect()
}

/// Where the pod's sockets were not read, the objects or kube-proxy's rules say so.
fn listens_on_kubelet_port(facts: &Facts, cluster: &Cluster<'_>, address: IpAddr) -> bool {
    if let Some(pod) = facts.pods.iter().find(|pod| pod.device_of(address).is_some()) {
        let mut on_port = pod.listeners.iter().filter(|it| (it.proto, it.port) == (Proto::TCP, KUBELET_PORT));
        return on_port.any(|listener| listener.address.is_unspecified() || listener.address == address);
    }
    let is_it = |proto: Proto, port: u16| (proto, port) == (Proto::TCP, KUBELET_PORT);
    let mut declared = cluster.objects.pod_at(address).into_iter().flat_map(|pod| &pod.ports);
    let slices =
        cluster.objects.slices().filter(|slice| slice.backends.iter().any(|it| it.address == address));
    let mut proxied = cluster.member(&facts.node).into_iter().flat_map(|it| it.service_rules().ports());
    declared.any(|port| is_it(port.protocol.0, port.container_port))
        || slices.flat_map(|slice| &slice.ports).any(|port| is_it(port.protocol.0, port.port))
        || proxied
            .any(|(it, port)| port.backends.iter().any(|to| to.ip() == address && is_it(it.proto, to.port())))
}
