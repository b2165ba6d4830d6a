//! A node's routes to the pods of other nodes.

use anyhow::{Result, bail};
use ipnet::IpNet;
use sha1::{Digest, Sha1};

use super::pod::BRIDGE;
use super::{Cni, Encapsulation, add_address};
use crate::model::nth;
use crate::{Cluster, Family, Netns, Node};

/// The MAC of a node's VXLAN device, as Calico derives it.
pub fn tunnel_mac(node: &Node, family: Family) -> String {
    let digest = Sha1::digest(format!("{}{}", node.name, family.pick("", "-v6")));
    digest.iter().take(5).fold("66".into(), |mac, byte| format!("{mac}:{byte:02x}"))
}

/// VXLAN as Calico and flannel set it up: no learning, and a route, a neighbour and an FDB entry for each peer.
pub fn vxlan(cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
    netns.ip(&own_block(cluster, node))?;
    vxlan_tunnel(cluster, node, netns)
}

/// The devices, and all that goes when they are deleted.
pub fn vxlan_tunnel(cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
    let Encapsulation::Vxlan { port, vni } = cluster.wiring.encapsulation else {
        bail!("the wiring has no VXLAN port and VNI");
    };
    let (mut batch, mut fdb) = (String::new(), String::new());
    for &family in cluster.families() {
        let (device, mac) = (cluster.wiring.tunnel[family], tunnel_mac(node, family));
        let mtu = cluster.wiring.mtu - family.pick(0, 20);
        batch += &format!(
            "link add {device} address {mac} mtu {mtu} up type vxlan id {vni} dstport {port} local {} dev {} nolearning\n",
            node.ip(family),
            node.nic
        );
        batch += &add_address(node.tunnel_ip(family), device);
        for peer in cluster.peers(node) {
            let (via, mac) = (peer.tunnel_ip(family), tunnel_mac(peer, family));
            batch += &format!("neighbour add {via} lladdr {mac} dev {device} nud permanent\n");
            batch += &format!("route add {} via {via} dev {device} onlink\n", peer.block[family]);
            fdb += &format!("fdb add {mac} dev {device} dst {} self permanent\n", peer.ip(family));
        }
    }
    netns.ip(&batch)?;
    netns.feed("bridge", &["-batch", "-"], &fdb).map(drop)
}

/// The routes that BIRD writes where the nodes share a subnet.
pub(super) fn direct(cluster: &Cluster, node: &Node, netns: &Netns) -> Result<()> {
    let mut batch = own_block(cluster, node);
    for &family in cluster.families() {
        for peer in cluster.peers(node) {
            batch += &format!(
                "route add {} via {} dev {} proto 12\n",
                peer.block[family],
                peer.ip(family),
                node.nic
            );
        }
    }
    netns.ip(&batch)
}

/// Where a packet goes that is for the node's own block: Calico's blackhole, or flannel's bridge.
pub(crate) fn own_block(cluster: &Cluster, node: &Node) -> String {
    let blocks = cluster.families().iter().map(|&family| node.block[family]);
    match cluster.wiring.cni {
        Cni::Calico => blocks.map(|block| format!("route add blackhole {block} proto 80\n")).collect(),
        Cni::Canal => String::new(),
        Cni::Flannel => {
            let mtu = cluster.pod_mtu();
            let bridge = format!("link add {BRIDGE} address 02:00:00:00:00:02 mtu {mtu} up type bridge\n");
            let gateways = blocks.map(|block| IpNet::new_assert(nth(block, 1), block.prefix_len()));
            gateways.fold(bridge, |batch, gateway| batch + &add_address(gateway, BRIDGE))
        }
    }
}
