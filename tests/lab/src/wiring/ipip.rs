//! Calico's IP-in-IP mode: one tunnel device with no fixed peer, and routes whose gateway is the far node.

use anyhow::Result;

use super::overlay::own_block;
use super::{Encapsulation, Wiring, add_address};
use crate::{Cluster, Dual, Family, Netns, Node};

impl Wiring {
    /// IPv4 only. Loading the module gives every namespace of the machine a `tunl0`, pods too.
    pub const IPIP: Self = Self {
        encapsulation: Encapsulation::Ipip,
        tunnel: Dual { v4: "tunl0", v6: "" },
        mtu: 1480,
        links: &["veth", "ipip"],
        overlay,
        ..Self::CALICO
    };
}

fn overlay(cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
    let Wiring { tunnel: Dual { v4: device, .. }, mtu, .. } = cluster.wiring;
    let mut batch = own_block(cluster, node) + &format!("link set {device} mtu {mtu} up\n");
    batch += &add_address(node.tunnel_ip(Family::V4), device);
    for peer in cluster.peers(node) {
        let via = peer.ip(Family::V4);
        batch += &format!("route add {} via {via} dev {device} proto 12 onlink\n", peer.block.v4);
    }
    netns.ip(&batch)
}
