//! How packets travel between nodes, as far as the objects say: where an address is, which tunnel leads there,
//! and what is masqueraded.

use std::net::IpAddr;

use podpath_recording::Proto;

use super::{Evaluator, Packet, Unknown};
use crate::kubernetes::calico::{HostEndpoint, IpPool};
use crate::kubernetes::{Node, Pod, Tunnel};

#[derive(Clone, Copy, Debug)]
pub(super) enum Place<'a> {
    Pod(&'a Pod),
    Node(&'a str),
    Outside,
}

impl<'a> Place<'a> {
    pub fn node(self) -> Option<&'a str> {
        match self {
            Self::Pod(pod) => Some(pod.node.as_deref().unwrap_or_default()),
            Self::Node(node) => Some(node),
            Self::Outside => None,
        }
    }
}

/// The interface by which a packet enters or leaves a node.
#[derive(Clone, Copy, Debug)]
pub(super) enum Link<'a> {
    Pod(&'a Pod),
    Loopback,
    /// The NIC, by the node's address on it.
    Uplink(Option<IpAddr>),
    Tunnel(Tunnel),
}

impl Tunnel {
    fn devices(self) -> &'static [&'static str] {
        match self {
            Self::Vxlan => &["vxlan.calico", "vxlan-v6.calico"],
            Self::Ipip => &["tunl0"],
            Self::WireGuard => &["wireguard.cali", "wg-v6.cali"],
            Self::FlannelVxlan => &["flannel.1", "flannel-v6.1"],
            Self::FlannelWireGuard => &["flannel-wg", "flannel-wg-v6"],
        }
    }

    /// Felix accepts its own tunnels before a host endpoint's normal policy.
    pub(super) fn is_calicos(self) -> bool {
        !matches!(self, Self::FlannelVxlan | Self::FlannelWireGuard)
    }
}

const TUNNELS: [Tunnel; 5] =
    [Tunnel::Vxlan, Tunnel::Ipip, Tunnel::WireGuard, Tunnel::FlannelVxlan, Tunnel::FlannelWireGuard];

fn of_version(like: IpAddr) -> impl Fn(&IpAddr) -> bool {
    move |address| address.is_ipv6() == like.is_ipv6()
}

fn tunnel_address(node: &Node, tunnel: Tunnel, like: IpAddr) -> Option<IpAddr> {
    node.tunnels
        .iter()
        .filter(|(kind, _)| *kind == tunnel)
        .map(|&(_, address)| address)
        .find(of_version(like))
}

impl<'a> Evaluator<'a> {
    pub(super) fn place(&self, address: IpAddr) -> Result<Place<'a>, Unknown<'a>> {
        let objects = self.objects;
        let host = || {
            let hosts = self.endpoints_at(address);
            hosts
                .iter()
                .find_map(|it| if let super::Endpoint::Host(host) = it.endpoint { Some(host) } else { None })
        };
        if let Some(pod) = objects.pod_at(address) {
            Ok(Place::Pod(pod))
        } else if let Some(node) = objects.node_at(address).or_else(|| host().map(|host| host.node.as_str()))
        {
            Ok(Place::Node(node))
        } else if objects.pods().next().is_none() {
            Err(Unknown::NoPods)
        } else if self.pool_of(address).is_some_and(|pool| pool.assigns)
            || objects.node_of_pod_address(address).is_some()
        {
            Err(Unknown::Address(address))
        } else {
            Ok(Place::Outside)
        }
    }

    fn pool_of(&self, address: IpAddr) -> Option<&'a IpPool> {
        self.objects.policy_objects().pools().find(|pool| pool.range.contains(&address))
    }

    /// The address that the node sends from, of the same IP version as `like`.
    pub(super) fn node_address(&self, node: &str, like: IpAddr) -> Option<IpAddr> {
        let node = self.objects.node(node)?;
        let of_calico = node.calico_addresses.iter().map(ipnet::IpNet::addr);
        of_calico.chain(node.addresses.iter().copied()).find(of_version(like))
    }

    /// The node's address on that link.
    pub(super) fn address_on(&self, node: &str, link: Link<'_>, like: IpAddr) -> Option<IpAddr> {
        match link {
            Link::Tunnel(tunnel) => tunnel_address(self.objects.node(node)?, tunnel, like),
            _ => self.node_address(node, like),
        }
    }

    /// The tunnel from one node to an address on another. Without Calico's IPPools, a node that has a tunnel is
    /// taken to use it.
    pub(super) fn tunnel(&self, from: &str, to: &str, address: IpAddr) -> Option<Tunnel> {
        let objects = self.objects;
        if objects.pod_at(address).is_none() && objects.tunnel_owner(address).is_none() {
            return None;
        }
        let (from, to) = (objects.node(from)?, objects.node(to));
        let has = |node: &Node, tunnel| tunnel_address(node, tunnel, address).is_some();
        if has(from, Tunnel::WireGuard) && to.is_none_or(|to| has(to, Tunnel::WireGuard)) {
            return Some(Tunnel::WireGuard);
        }
        let Some(pool) = self.pool_of(address).filter(|_| !from.has_flannel) else {
            return TUNNELS.into_iter().find(|&tunnel| tunnel != Tunnel::WireGuard && has(from, tunnel));
        };
        let peer = to.and_then(|to| self.node_address(&to.name, address));
        let is_near = peer.is_some_and(|peer| from.calico_addresses.iter().any(|own| own.contains(&peer)));
        pool.tunnel.filter(|_| !(pool.cross_subnet && is_near))
    }

    /// The packet that carries another through the tunnel.
    pub(super) fn outer_packet(&self, tunnel: Tunnel, from: &str, to: &str, inner: IpAddr) -> Option<Packet> {
        let configured = || self.objects.policy_objects().felix_setting(from, |felix| felix.vxlan_port);
        let (proto, port) = match tunnel {
            Tunnel::Vxlan => (Proto::UDP, configured().map_or(4789, |(port, _)| port)),
            Tunnel::Ipip => (Proto::IPIP, 0),
            Tunnel::FlannelVxlan => (Proto::UDP, 8472),
            Tunnel::WireGuard | Tunnel::FlannelWireGuard => (Proto::UDP, 51820 + u16::from(inner.is_ipv6())),
        };
        let source_port = matches!(tunnel, Tunnel::WireGuard | Tunnel::FlannelWireGuard).then_some(port);
        let (source, destination) = (self.node_address(from, inner)?, self.node_address(to, inner)?);
        Some(Packet { proto, source, source_port, destination, port })
    }

    /// Whether a pod's packet takes its node's address when it leaves the node.
    pub(super) fn masquerades(&self, node: &str, packet: Packet) -> bool {
        let (objects, to) = (self.objects, packet.destination);
        if objects.pod_at(to).is_some() || objects.tunnel_owner(to).is_some() || self.pool_of(to).is_some() {
            return false;
        }
        if objects.node(node).is_some_and(|node| node.has_flannel) {
            return true;
        }
        let exclusions =
            objects.policy_objects().felix_setting(node, |it| it.nat_outgoing_exclusions.as_deref());
        let spares_nodes = exclusions.is_some_and(|(exclusions, _)| exclusions == "IPPoolsAndHostIPs");
        self.pool_of(packet.source).is_none_or(|pool| pool.nat_outgoing)
            && !(spares_nodes && objects.node_at(to).is_some())
    }

    /// The host endpoint that names this interface. The objects don't say which NIC has which address, so a NIC's
    /// endpoint is taken to be the one that expects the address, or none.
    pub(super) fn named_host_endpoint(&self, node: &str, link: Link<'_>) -> Option<&'a HostEndpoint> {
        let is_tunnels = |host: &HostEndpoint, tunnel: Tunnel| {
            let own = self.objects.node(node).into_iter().flat_map(|node| &node.tunnels);
            let mut own = own.filter(|(kind, _)| *kind == tunnel);
            tunnel.devices().contains(&host.interface.as_str())
                || (host.interface.is_empty() && own.any(|(_, address)| host.addresses.contains(address)))
        };
        let mut named =
            self.objects.policy_objects().host_endpoints_on(node).filter(|host| !host.is_wildcard());
        named.find(|host| match link {
            Link::Pod(_) => false,
            Link::Loopback => host.interface == "lo",
            Link::Tunnel(tunnel) => is_tunnels(host, tunnel),
            Link::Uplink(_) if host.interface == "lo" => false,
            Link::Uplink(_) if TUNNELS.iter().any(|it| it.devices().contains(&host.interface.as_str())) => {
                false
            }
            Link::Uplink(address) => {
                let expected: Vec<_> = address.map_or_else(Vec::new, |own| {
                    host.addresses.iter().copied().filter(of_version(own)).collect()
                });
                expected.is_empty() || address.is_some_and(|own| expected.contains(&own))
            }
        })
    }
}
