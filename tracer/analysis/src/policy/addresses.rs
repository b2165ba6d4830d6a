//! Whose an address is, by the objects and by what the recordings show.

use std::net::IpAddr;

use podpath_recording::{RouteQuery, Snapshot};

use crate::kubernetes::Objects;

#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    pub objects: &'a Objects,
    /// The namespace where the packet was dropped.
    pub host: Option<&'a Snapshot>,
    /// Whose address this is, by the nodes' snapshots.
    pub owner: &'a dyn Fn(IpAddr) -> Option<NodeAddress>,
}

/// The node that has an address on one of its own devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeAddress {
    pub node: String,
    /// That device is a tunnel.
    pub tunnel: bool,
}

/// What an address is, where it is not a known pod's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum AddressKind {
    /// Without a name where only this node's routes say so.
    Tunnel(Option<String>),
    Node(String),
    /// An address of the pod network.
    SomePod,
    Unknown,
}

impl<'a> Addresses<'a> {
    pub fn of(objects: &'a Objects) -> Self {
        Self { objects, host: None, owner: &|_| None }
    }

    pub(super) fn kind(&self, address: IpAddr) -> AddressKind {
        if let Some(NodeAddress { node, tunnel }) = (self.owner)(address) {
            return if tunnel { AddressKind::Tunnel(Some(node)) } else { AddressKind::Node(node) };
        }
        if let Some(node) = self.objects.tunnel_owner(address) {
            return AddressKind::Tunnel(Some(node.to_owned()));
        }
        if let Some(node) = self.objects.node_at(address) {
            return AddressKind::Node(node.to_owned());
        }
        match self.kind_by_routes(address) {
            AddressKind::Unknown if self.objects.node_of_pod_address(address).is_some() => {
                AddressKind::SomePod
            }
            kind => kind,
        }
    }

    pub(super) fn is_node(&self, address: IpAddr) -> bool {
        matches!(self.kind(address), AddressKind::Tunnel(_) | AddressKind::Node(_))
    }

    /// Calico and flannel route each node's pods by way of that node's tunnel address.
    fn kind_by_routes(&self, address: IpAddr) -> AddressKind {
        let Some(host) = self.host else { return AddressKind::Unknown };
        let Some(hop) = host.route(&RouteQuery::to(address)).next_hops().first() else {
            return AddressKind::Unknown;
        };
        match host.link(hop.device) {
            Some(link) if link.tunnel.is_some() && hop.gateway == Some(address) => AddressKind::Tunnel(None),
            Some(link) if link.to_pod || link.has_vni() => AddressKind::SomePod,
            _ => AddressKind::Unknown,
        }
    }

    /// As in `the pod kube-system/coredns-x2x`, or `the pod at 10.42.0.7`.
    pub(super) fn pod_name(&self, address: IpAddr) -> String {
        match self.objects.pod_at(address) {
            Some(pod) => format!("the pod {}", pod.name),
            None => match self.objects.listed_name(address) {
                Some(name) => format!("the {name}"),
                None => format!("the pod at {address}"),
            },
        }
    }
}
