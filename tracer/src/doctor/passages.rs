//! The packets that every cluster needs this node's firewall to let by, as the node's own wiring shows them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::Facts;
use super::tunnels::{self, Leg, address_of};
use crate::netfilter::{Query, Way};
use crate::recording::{Link, Proto, Route, RouteKind, RouteQuery, Snapshot, Tunnel, Tuple, is_link_local};

pub const KUBELET_PORT: u16 = 10250;
const CLIENT_PORT: u16 = 49152;

const SYN: u8 = 2;
/// Keeps the check quick on a node with thousands of peers, or a very wide subnet.
const MOST_PACKETS: usize = 256;

/// Like packets from, or to, several others.
pub struct Passage<'a> {
    /// As in `vxlan.calico's packets (UDP 4789)`.
    pub what: String,
    /// What it is needed for, as a sentence.
    pub purpose: &'static str,
    pub others: Others,
    pub is_tunnel: bool,
    pub packets: Vec<Query<'a>>,
}

/// Who is at the other end, which decides how many of the packets must pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Others {
    /// Nodes that this one knows. All must pass.
    Nodes,
    /// The node knows no other yet, so the hosts of its subnet stand in. One that passes may be the real one.
    Neighbours,
    /// NetworkPolicies may shut any pod out, so only another rule that stops them all is a fault.
    Pods,
    /// The other nodes' tunnel addresses. Only the API server's nodes need to pass, and we don't know which they are.
    SomeNode,
}

pub fn passages(facts: &Facts) -> Vec<Passage<'_>> {
    let node = &facts.snapshot;
    let (mut passages, mut nodes) = (Vec::new(), bare_legs(facts));
    for (link, tunnel) in tunnels::working(node) {
        let legs = tunnels::legs(node, link, tunnel);
        nodes.extend(&legs);
        passages.extend(tunnel_passages(node, link, tunnel, legs));
    }
    nodes.sort_by_key(|leg| leg.peer);
    nodes.dedup_by_key(|leg| leg.peer);
    let (others, legs) = known_or_neighbours(node, nodes, None);
    let purpose = "The API server and metrics-server reach the kubelets on this port: for logs, exec and `kubectl top`.";
    let kubelet = |what: &str, others, packets| Passage {
        what: format!("TCP {KUBELET_PORT} {what}"),
        purpose,
        others,
        is_tunnel: false,
        packets,
    };
    passages.push(kubelet(
        "to the kubelet",
        others,
        each(&legs, |leg| inward(node, leg, Proto::TCP, KUBELET_PORT)),
    ));
    if others == Others::Nodes {
        passages.push(kubelet(
            "to other kubelets",
            others,
            each(&legs, |leg| outward(node, leg, Proto::TCP, KUBELET_PORT)),
        ));
    }

    let (pods, blocks) = (local_pods(facts), remote_blocks(facts));
    let to_kubelet = pods.iter().filter_map(|&(pod, device)| {
        let own = legs.iter().find(|leg| leg.local.is_ipv4() == pod.is_ipv4())?.local;
        Some(Query {
            input: Some(&device.name),
            ..packet(node, Proto::TCP, pod, (own, KUBELET_PORT), Way::ToNode)
        })
    });
    passages.push(kubelet("to the kubelet", Others::Pods, to_kubelet.take(MOST_PACKETS).collect()));
    passages.extend(pod_passages(facts, &pods, &blocks));
    passages.retain(|passage| !passage.packets.is_empty());
    passages
}

fn tunnel_passages<'a>(
    node: &'a Snapshot,
    link: &Link,
    tunnel: &Tunnel,
    legs: Vec<Leg<'a>>,
) -> Vec<Passage<'a>> {
    let (proto, port, carrier) = match (link.kind.as_deref(), tunnel.port) {
        (_, Some(port @ 1..)) => (Proto::UDP, port, format!("UDP {port}")),
        (Some("ipip"), _) => (Proto::IPIP, 0, format!("IP protocol {}", Proto::IPIP.0)),
        _ => return Vec::new(),
    };
    let (others, legs) = known_or_neighbours(node, legs, Some(tunnel));
    let passage = |packets| Passage {
        what: format!("the packets of the tunnel {} ({carrier})", link.name),
        purpose: "All pod traffic between the nodes goes through this tunnel.",
        others,
        is_tunnel: true,
        packets,
    };
    vec![
        passage(each(&legs, |leg| inward(node, leg, proto, port))),
        passage(each(&legs, |leg| outward(node, leg, proto, port))),
    ]
}

fn pod_passages<'a>(facts: &'a Facts, pods: &[(IpAddr, &'a Link)], blocks: &[Block<'a>]) -> Vec<Passage<'a>> {
    let forwarded = |(from, input): (IpAddr, &'a Link), (to, output): (IpAddr, &'a Link)| Query {
        input: Some(&input.name),
        output: Some(&output.name),
        ..packet(&facts.snapshot, Proto::TCP, from, (to, KUBELET_PORT), Way::Forwarded)
    };
    let remote = |pod: IpAddr| blocks.iter().filter(move |block| block.pod.is_ipv4() == pod.is_ipv4());
    let pairs = || {
        pods.iter()
            .filter_map(|&pod| remote(pod.0).next().map(|block| (pod, (block.pod, block.device))))
            .take(MOST_PACKETS)
    };
    let between_pods = |what: &str, packets| Passage {
        what: what.to_owned(),
        purpose: "Pods on different nodes must reach each other, and it is for NetworkPolicies to say otherwise.",
        others: Others::Pods,
        is_tunnel: false,
        packets,
    };
    let mut passages = vec![
        between_pods(
            "what it forwards from other nodes",
            pairs().map(|(own, far)| forwarded(far, own)).collect(),
        ),
        between_pods(
            "what it forwards to other nodes",
            pairs().map(|(own, far)| forwarded(own, far)).collect(),
        ),
    ];
    for &pod in pods.iter().filter(|(pod, _)| listens_on_kubelet_port(facts, *pod)) {
        let from_host = |block: &Block<'a>| forwarded((block.host, block.device), pod);
        passages.push(Passage {
            what: format!("TCP {KUBELET_PORT} to the pod at {}, which listens there,", pod.0),
            purpose: "An API server on another node calls metrics-server and webhooks this way, unless a konnectivity \
                      tunnel carries its calls.",
            others: Others::SomeNode,
            is_tunnel: false,
            packets: remote(pod.0).take(MOST_PACKETS).map(from_host).collect(),
        });
    }
    passages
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

fn inward<'a>(node: &'a Snapshot, leg: &Leg<'a>, proto: Proto, port: u16) -> Query<'a> {
    Query { input: Some(&leg.device.name), ..packet(node, proto, leg.peer, (leg.local, port), Way::ToNode) }
}

fn outward<'a>(node: &'a Snapshot, leg: &Leg<'a>, proto: Proto, port: u16) -> Query<'a> {
    packet(node, proto, leg.local, (leg.peer, port), Way::FromNode)
}

fn each<'a>(legs: &[Leg<'a>], packet: impl Fn(&Leg<'a>) -> Query<'a>) -> Vec<Query<'a>> {
    legs.iter().step_by(legs.len().div_ceil(MOST_PACKETS).max(1)).map(packet).collect()
}

fn known_or_neighbours<'a>(
    node: &'a Snapshot,
    known: Vec<Leg<'a>>,
    tunnel: Option<&Tunnel>,
) -> (Others, Vec<Leg<'a>>) {
    if !known.is_empty() {
        return (Others::Nodes, known);
    }
    let Some((subnet, device)) = tunnels::likely_uplink(node, tunnel) else {
        return (Others::Neighbours, Vec::new());
    };
    let hosts = subnet.hosts().filter(|&host| !node.is_local(host)).take(MOST_PACKETS);
    (Others::Neighbours, hosts.map(|peer| Leg { local: subnet.addr(), peer, device }).collect())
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
    let of_pods =
        routes.filter(|route| facts.pod_ranges.iter().any(|range| range.contains(&route.destination)));
    let block = |route: &Route| {
        let hop = route.next_hops.first()?;
        let device = node.link(hop.device).filter(|link| !link.leads_to_pods(node))?;
        Some(Block { pod: route.destination.hosts().take(3).last()?, host: hop.gateway?, device })
    };
    of_pods.filter_map(block).collect()
}

/// The nodes whose pods are reached with no tunnel.
fn bare_legs(facts: &Facts) -> Vec<Leg<'_>> {
    let bare = remote_blocks(facts).into_iter().filter(|block| block.device.tunnel.is_none());
    let leg = |Block { host, device, .. }| {
        Some(Leg { local: address_of(&facts.snapshot, device, host)?, peer: host, device })
    };
    bare.filter(|block| !is_link_local(block.host)).filter_map(leg).collect()
}

/// Each with the device that the node routes it by: its veth, or the pods' bridge.
fn local_pods(facts: &Facts) -> Vec<(IpAddr, &Link)> {
    let node = &facts.snapshot;
    let inside = facts.pods.iter().flat_map(|pod| &pod.addresses).map(|own| own.net.addr());
    // Where the pods can't be entered, Calico's routes still name them.
    let routed =
        node.routes.iter().map(|route| route.destination).filter(|to| to.prefix_len() == to.max_prefix_len());
    let addresses: BTreeSet<IpAddr> =
        inside.chain(routed.map(|to| to.addr())).filter(|&pod| !is_link_local(pod)).collect();
    let device = |pod| node.link(node.route(&RouteQuery::to(pod)).next_hops().first()?.device);
    addresses
        .into_iter()
        .filter_map(|pod| Some((pod, device(pod).filter(|link| link.leads_to_pods(node))?)))
        .collect()
}

fn listens_on_kubelet_port(facts: &Facts, address: IpAddr) -> bool {
    let listeners =
        facts.pods.iter().filter(|pod| pod.device_of(address).is_some()).flat_map(|pod| &pod.listeners);
    let mut on_port =
        listeners.filter(|listener| (listener.proto, listener.port) == (Proto::TCP, KUBELET_PORT));
    on_port.any(|listener| listener.address.is_unspecified() || listener.address == address)
}
