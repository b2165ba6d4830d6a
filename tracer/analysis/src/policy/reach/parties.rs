//! The pods, nodes and addresses that a name stands for.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::kubernetes::{Node, Objects, Pod};

/// One place that sends or receives.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member<'a> {
    pub address: IpAddr,
    pub node: Option<&'a str>,
    /// Also one on the host network.
    pub pod: Option<&'a Pod>,
}

impl<'a> Member<'a> {
    /// One for each address.
    pub fn of_pod(pod: &'a Pod) -> impl Iterator<Item = Self> {
        let is_borrowed = pod.host_network && pod.addresses.is_empty();
        let addresses = if is_borrowed { &pod.host_addresses } else { &pod.addresses };
        addresses.iter().map(|&address| Self { address, node: pod.node.as_deref(), pod: Some(pod) })
    }

    /// One for each IP version.
    pub fn of_node(node: &'a Node) -> impl Iterator<Item = Self> {
        let first = node.addresses.first();
        let other = node.addresses.iter().find(|it| Some(it.is_ipv6()) != first.map(IpAddr::is_ipv6));
        first.into_iter().chain(other).map(|&address| Self { address, node: Some(&node.name), pod: None })
    }

    pub fn at(address: IpAddr, objects: &'a Objects) -> Self {
        let pod = objects.pod_at(address);
        Self {
            address,
            node: pod.and_then(|pod| pod.node.as_deref()).or_else(|| objects.node_at(address)),
            pod,
        }
    }

    /// The pod whose policies apply to it.
    pub fn isolated_pod(&self) -> Option<&'a Pod> {
        self.pod.filter(|pod| !pod.host_network)
    }
}

/// The nodes that run one. Where none does, as in a managed cluster, the addresses that they publish.
pub(super) fn api_servers(objects: &Objects) -> Vec<Member<'_>> {
    let published = || objects.api_server_endpoints().map(|endpoint| Member::at(endpoint.address, objects));
    let serving: BTreeSet<_> = published().filter_map(|member| member.node).collect();
    let is_server = |node: &&Node| match serving.is_empty() {
        true => node.control_plane,
        false => serving.contains(node.name.as_str()),
    };
    let on_nodes: Vec<_> = objects.nodes().filter(is_server).flat_map(Member::of_node).collect();
    if on_nodes.is_empty() { published().collect() } else { on_nodes }
}

/// In these modes of RKE2 and k3s, the API server's calls to a pod come from the pod's own node.
pub(super) fn api_server_is_tunnelled(objects: &Objects) -> bool {
    let mode = objects.nodes().find_map(|node| node.args.as_ref()?.egress_selector_mode.as_deref());
    matches!(mode, Some("pod" | "cluster"))
}

/// Where the API server's call to that server then begins.
pub(super) fn tunnel_end<'a>(server: &Member<'a>, objects: &'a Objects) -> Option<Member<'a>> {
    let mut addresses = Member::of_node(objects.node(server.pod?.node.as_deref()?)?);
    addresses.find(|own| own.address.is_ipv6() == server.address.is_ipv6())
}
