//! Links, addresses and routes: nodes to the fabric, nodes to each other, and pods to their node.
//! Each function works on the namespaces that it is given, so a real cluster's nodes can be wired too.

mod ipip;
mod overlay;
mod pod;
mod underlay;
pub(crate) mod wireguard;

use anyhow::Result;

pub(crate) use overlay::own_block;
pub use overlay::{tunnel_mac, vxlan, vxlan_tunnel};
pub use pod::{attach, veth_name};
pub(crate) use underlay::SWITCH;
pub use underlay::{address_uplink, fabric, fabric_port, prepare, uplink};

use crate::{Cluster, Dual, Netns, Node};

/// Who wires the pods and writes the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cni {
    Calico,
    /// Calico's veths and policy, with flannel's tunnel.
    Canal,
    /// A bridge, and no policy.
    Flannel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encapsulation {
    Vxlan { port: u16, vni: u32 },
    Ipip,
    WireGuard,
    None,
}

/// The network between the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Underlay {
    /// Each node has a subnet of its own, and the fabric routes.
    Routed,
    /// The nodes share a subnet, and the fabric is a bridge.
    Switched,
}

/// A kind of cluster network. A new one is a constant like those below, with functions of its own.
#[derive(Clone, Copy)]
pub struct Wiring {
    pub cni: Cni,
    pub encapsulation: Encapsulation,
    pub underlay: Underlay,
    /// The tunnel's device, for each family.
    pub tunnel: Dual<&'static str>,
    /// Of the tunnel and the pods, in IPv4. The underlay's is 1500.
    pub mtu: u32,
    /// The kinds of link, as `ip link add` names them, that the kernel must have.
    pub links: &'static [&'static str],
    /// Joins a node (the first namespace) to the fabric (the second).
    pub uplink: fn(&Cluster, &Node, &Netns, &Netns) -> Result<()>,
    /// Gives a node its routes to the other nodes' pods.
    pub overlay: fn(&Cluster, &Node, &Netns) -> Result<()>,
}

impl Wiring {
    /// RKE2's `cni: calico`.
    pub const CALICO: Self = Self {
        cni: Cni::Calico,
        encapsulation: Encapsulation::Vxlan { port: 4789, vni: 4096 },
        underlay: Underlay::Routed,
        tunnel: Dual { v4: "vxlan.calico", v6: "vxlan-v6.calico" },
        mtu: 1450,
        links: &["veth", "vxlan"],
        uplink,
        overlay: vxlan,
    };

    /// RKE2's default.
    pub const CANAL: Self = Self {
        cni: Cni::Canal,
        encapsulation: Encapsulation::Vxlan { port: 8472, vni: 1 },
        tunnel: Dual { v4: "flannel.1", v6: "flannel-v6.1" },
        ..Self::CALICO
    };

    pub const FLANNEL: Self = Self { cni: Cni::Flannel, links: &["veth", "vxlan", "bridge"], ..Self::CANAL };

    /// Calico with BGP and no encapsulation.
    pub const DIRECT: Self = Self {
        encapsulation: Encapsulation::None,
        underlay: Underlay::Switched,
        tunnel: Dual { v4: "", v6: "" },
        mtu: 1500,
        links: &["veth", "bridge"],
        overlay: overlay::direct,
        ..Self::CALICO
    };
}

impl Cluster {
    /// An IPv6 outer header is 20 bytes longer, and pods have one MTU for both families.
    pub fn pod_mtu(&self) -> u32 {
        let tunnelled = self.wiring.encapsulation != Encapsulation::None;
        self.wiring.mtu - if self.dual_stack && tunnelled { 20 } else { 0 }
    }
}

/// An `ip -batch` line that gives a device an address, usable at once.
fn add_address(address: impl Into<ipnet::IpNet>, device: &str) -> String {
    let address = address.into();
    let flags = if address.addr().is_ipv6() { " nodad" } else { "" };
    format!("address add {address} dev {device}{flags}\n")
}
