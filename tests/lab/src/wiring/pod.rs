//! A pod's veth: routed as Calico does it, or on flannel's bridge.

use anyhow::Result;
use ipnet::IpNet;
use sha1::{Digest, Sha1};

use super::{Cni, add_address};
use crate::model::nth;
use crate::{Cluster, Family, Netns, Pod};

pub(super) const BRIDGE: &str = "cni0";

/// The name of the node's end of a pod's veth.
pub fn veth_name(cluster: &Cluster, pod: &Pod) -> String {
    let digest = hex::encode(Sha1::digest(format!("{}.{}", pod.namespace, pod.name)));
    match cluster.wiring.cni {
        Cni::Calico | Cni::Canal => format!("cali{digest:.11}"),
        Cni::Flannel => format!("veth{digest:.8}"),
    }
}

/// Does what a CNI plugin does: joins a pod's namespace to its node's.
pub fn attach(cluster: &Cluster, pod: &Pod, netns: &Netns, node: &Netns) -> Result<()> {
    let (veth, mtu) = (veth_name(cluster, pod), cluster.pod_mtu());
    let peer = format!("type veth peer name eth0 mtu {mtu} netns {}", netns.path().display());
    let mut inside = String::from("link set lo up\nlink set eth0 up\n");

    if cluster.wiring.cni == Cni::Flannel {
        node.ip(&format!("link add {veth} mtu {mtu} {peer}\nlink set {veth} master {BRIDGE} up\n"))?;
        for &family in cluster.families() {
            let block = cluster.find_node(&pod.node)?.block[family];
            inside += &add_address(IpNet::new_assert(pod.address[family], block.prefix_len()), "eth0");
            inside += &format!("route add default via {}\n", nth(block, 1));
        }
        return netns.ip(&inside);
    }

    let mut outside =
        format!("link add {veth} address ee:ee:ee:ee:ee:ee mtu {mtu} {peer}\nlink set {veth} up\n");
    for &family in cluster.families() {
        outside += &format!("route add {} dev {veth} scope link\n", pod.address[family]);
        inside += &add_address(pod.address[family], "eth0");
        inside += match family {
            // Nobody has this address: the node's proxy ARP answers for it.
            Family::V4 => {
                "route add 169.254.1.1 dev eth0 scope link\nroute add default via 169.254.1.1 dev eth0\n"
            }
            Family::V6 => "route add default via fe80::ecee:eeff:feee:eeee dev eth0\n",
        };
    }
    node.ip(&outside)?;
    node.sysctl(&[
        (format!("net.ipv4.conf.{veth}.proxy_arp"), "1"),
        (format!("net.ipv4.conf.{veth}.forwarding"), "1"),
        (format!("net.ipv4.conf.{veth}.route_localnet"), "1"),
        (format!("net.ipv4.neigh.{veth}.proxy_delay"), "0"),
    ])?;
    netns.ip(&inside)
}
