//! The fabric between the nodes, and each node's link to it. The fabric leads nowhere else.

use anyhow::Result;
use ipnet::IpNet;

use super::{Underlay, add_address};
use crate::{Cluster, Netns, Node};

pub(crate) const SWITCH: &str = "switch";

/// Sets the sysctls that a new namespace would otherwise take from the machine. Call it before adding links.
pub fn prepare(cluster: &Cluster, netns: &Netns, forwards: bool) -> Result<()> {
    let forwarding = if forwards { "1" } else { "0" };
    netns.sysctl(&[
        ("net.ipv4.ip_forward", forwarding),
        ("net.ipv4.conf.default.forwarding", forwarding),
        ("net.ipv4.conf.all.rp_filter", "0"),
        ("net.ipv4.conf.default.rp_filter", "0"),
        ("net.ipv4.conf.all.arp_ignore", "0"),
        ("net.ipv4.conf.default.arp_ignore", "0"),
        ("net.ipv4.icmp_ratemask", "0"),
    ])?;
    if !cluster.dual_stack {
        // A kernel without IPv6 has no such setting, and is as quiet as this asks for.
        netns.sysctl(&[("net.ipv6.conf.default.disable_ipv6", "1")]).ok();
        return Ok(());
    }
    netns.sysctl(&[
        ("net.ipv6.conf.all.disable_ipv6", "0"),
        ("net.ipv6.conf.all.forwarding", forwarding),
        ("net.ipv6.conf.all.accept_dad", "0"),
        ("net.ipv6.conf.default.accept_dad", "0"),
        ("net.ipv6.conf.default.router_solicitations", "0"),
        ("net.ipv6.icmp.ratelimit", "0"),
    ])
}

/// Makes a namespace the fabric. Like a cloud's network, it silently drops what it has no route for.
pub fn fabric(cluster: &Cluster, fabric: &Netns) -> Result<()> {
    prepare(cluster, fabric, true)?;
    let mut batch = String::from("link set lo up\n");
    for &family in cluster.families() {
        batch += &format!("route add blackhole {}/0\n", family.unspecified());
    }
    if let (Underlay::Switched, Some(node)) = (cluster.wiring.underlay, cluster.nodes.first()) {
        batch += &format!("link add {SWITCH} address 02:00:00:00:00:01 up type bridge mcast_snooping 0\n");
        batch += &gateway_addresses(cluster, node, SWITCH);
    }
    fabric.ip(&batch)
}

/// The fabric's end of a node's link: `port1` for the first node.
pub fn fabric_port(cluster: &Cluster, node: &Node) -> String {
    format!("port{}", number(cluster, node))
}

/// Joins a node to the fabric with a veth pair.
pub fn uplink(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> Result<()> {
    let (port, nic, far) = (fabric_port(cluster, node), &node.nic, netns.path());
    // Where both ends have the same index, the kernel takes up to a second to notice the carrier.
    let index = 1000 * number(cluster, node);
    let pair = format!("link add {port} index {index} type veth peer name {nic} netns {}\n", far.display());
    fabric.ip(&(pair + &port_setup(cluster, node)))?;
    netns.ip(&nic_setup(cluster, node))
}

/// Gives addresses and routes to an uplink whose two devices, the node's NIC and the fabric's port, exist.
pub fn address_uplink(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> Result<()> {
    fabric.ip(&port_setup(cluster, node))?;
    netns.ip(&nic_setup(cluster, node))
}

fn number(cluster: &Cluster, node: &Node) -> usize {
    1 + cluster.nodes.iter().take_while(|other| other.name != node.name).count()
}

fn port_setup(cluster: &Cluster, node: &Node) -> String {
    let port = fabric_port(cluster, node);
    match cluster.wiring.underlay {
        Underlay::Routed => format!("link set {port} up\n{}", gateway_addresses(cluster, node, &port)),
        Underlay::Switched => format!("link set {port} master {SWITCH} up\n"),
    }
}

fn gateway_addresses(cluster: &Cluster, node: &Node, device: &str) -> String {
    let address = |&family| IpNet::new_assert(node.gateway(family), node.address[family].prefix_len());
    cluster.families().iter().map(|family| add_address(address(family), device)).collect()
}

fn nic_setup(cluster: &Cluster, node: &Node) -> String {
    let mut batch = format!("link set lo up\nlink set {} up\n", node.nic);
    for &family in cluster.families() {
        batch += &add_address(node.address[family], &node.nic);
        batch += &format!("route add default via {} dev {}\n", node.gateway(family), node.nic);
    }
    batch
}
