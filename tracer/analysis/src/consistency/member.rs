//! One node, as its snapshot and its Node object describe it. Either may be missing.

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::LazyLock;

use ipnet::IpNet;

use super::profile::{Profile, addresses_on, is_single, overlap};
use super::service_rules::ServiceRules;
use crate::kubernetes::{Node, Objects};
use podpath_recording::{IfIndex, Link, Route, RouteQuery, Routed, Section, Snapshot, TABLE_MAIN, Tunnel};

/// It has no section, so nothing is concluded from it.
static UNREAD: LazyLock<Snapshot> = LazyLock::new(Snapshot::default);

pub struct Member<'a> {
    pub name: &'a str,
    pub state: &'a Snapshot,
    pub object: Option<&'a Node>,
    /// The pod ranges that the cluster gave it. Its bridge may have another.
    pub pod_ranges: Vec<IpNet>,
    pub(super) profile: Rc<Profile>,
    identity: Identity<'a>,
}

/// What every other node is compared with, so it is worked out once.
#[derive(Default)]
struct Identity<'a> {
    overlays: Vec<(&'a Link, &'a Tunnel)>,
    endpoints: Vec<IpAddr>,
    declared: Vec<IpAddr>,
    tunnel_macs: Vec<&'a str>,
}

impl<'a> Member<'a> {
    pub(super) fn read(
        name: &'a str,
        state: &'a Snapshot,
        profile: Rc<Profile>,
        objects: &'a Objects,
    ) -> Self {
        let has_address = |node: &&Node| node.addresses.first().is_some_and(|&own| state.is_local(own));
        let by_address = || {
            let mut nodes = objects.nodes().filter(has_address);
            nodes.next().filter(|_| nodes.next().is_none())
        };
        Self {
            name,
            state,
            object: objects.node(name).or_else(by_address),
            pod_ranges: Vec::new(),
            profile,
            identity: Identity::default(),
        }
    }

    pub(super) fn listed(node: &'a Node) -> Self {
        Self {
            name: &node.name,
            state: &UNREAD,
            object: Some(node),
            pod_ranges: Vec::new(),
            profile: Rc::default(),
            identity: Identity::default(),
        }
    }

    /// A Node has podCIDRs also where the network plugin ignores them and has its own address management.
    pub(super) fn assign_ranges(&mut self, objects: &Objects, has_own_ipam: bool) {
        let Profile { bridge, blocks, tunnel_ranges, .. } = &*self.profile;
        let is_used = |range: &IpNet| match self.flannel_backend() {
            Some(_) => true,
            None => !has_own_ipam && objects.node_of_pod_address(range.network()).is_some(),
        };
        let listed = self.object.iter().flat_map(|node| &node.pod_ranges).copied().filter(is_used).collect();
        let bridged = bridge.iter().map(|own| own.net.trunc()).collect();
        let mut sources = [blocks.clone(), listed, tunnel_ranges.clone(), bridged].into_iter();
        self.pod_ranges = sources.find(|ranges| !ranges.is_empty()).unwrap_or_default();
        self.identity = self.identify();
    }

    pub fn is_read(&self) -> bool {
        [Section::LinkDetails, Section::Addresses, Section::Routes].iter().all(|&it| self.state.has(it))
    }

    /// A recording may also be of a machine beside the cluster.
    pub fn is_node(&self) -> bool {
        self.object.is_some() || !self.pod_ranges.is_empty()
    }

    pub fn pod_range_of(&self, address: IpAddr) -> Option<IpNet> {
        self.pod_ranges.iter().copied().find(|range| range.contains(&address))
    }

    pub(super) fn overlaps_pod_range(&self, net: IpNet) -> Option<IpNet> {
        self.pod_ranges.iter().copied().find(|&range| overlap(range, net))
    }

    pub(super) fn flannel_backend(&self) -> Option<&'a str> {
        self.object?.published.flannel_backend.as_deref()
    }

    pub fn service_rules(&self) -> &ServiceRules {
        self.profile.service_rules.get_or_init(|| ServiceRules::read(self.state))
    }

    pub(super) fn route_to(&self, address: IpAddr) -> Option<&'a Route> {
        match self.state.route(&RouteQuery::to(address)) {
            Routed::By(route) => Some(route),
            _ => None,
        }
    }

    pub(super) fn device_of_route(&self, route: &Route) -> Option<&'a Link> {
        self.state.link(route.next_hops.first()?.device)
    }

    pub(super) fn tunnels(&self) -> impl Iterator<Item = (&'a Link, &'a Tunnel)> + Clone + use<'a> {
        self.state.links.iter().filter_map(|link| Some((link, link.tunnel.as_ref()?)))
    }

    fn identify(&self) -> Identity<'a> {
        let has_pod_address = |link: &Link| {
            let mut own = self.state.addresses.iter().filter(|own| own.device == link.index);
            own.any(|own| self.pod_range_of(own.net.addr()).is_some())
        };
        let overlays: Vec<_> = self
            .tunnels()
            .filter(|(link, _)| link.name.starts_with("flannel") || has_pod_address(link))
            .collect();
        let published = self.object.map(|node| &node.published);
        let locals = overlays.iter().filter_map(|(_, tunnel)| tunnel.local);
        let endpoints = distinct(locals.chain(published.iter().flat_map(|it| &it.endpoints).copied()));
        let internal = self.object.and_then(|node| node.addresses.first());
        let vxlans = overlays.iter().filter(|(link, _)| link.has_vni());
        let tunnel_macs = match published.filter(|_| !self.is_read()) {
            Some(published) => published.tunnel_macs.iter().map(String::as_str).collect(),
            None => vxlans.filter_map(|(link, _)| link.mac.as_deref()).collect(),
        };
        let declared = distinct(internal.into_iter().chain(&endpoints).copied());
        Identity { overlays, endpoints, declared, tunnel_macs }
    }

    /// The tunnels of the pod network, and not a VPN's.
    pub fn overlays(&self) -> impl Iterator<Item = (&'a Link, &'a Tunnel)> {
        self.identity.overlays.iter().copied()
    }

    /// Where the other nodes send its pods' traffic.
    pub fn endpoints(&self) -> &[IpAddr] {
        &self.identity.endpoints
    }

    /// The addresses that the cluster knows it by.
    pub(super) fn declared_addresses(&self) -> &[IpAddr] {
        &self.identity.declared
    }

    /// Those of its VXLAN devices, or where it was not read, those that it published.
    pub(super) fn tunnel_macs(&self) -> &[&'a str] {
        &self.identity.tunnel_macs
    }

    /// The declared addresses, or else those of the device that has the default route.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let declared = self.declared_addresses();
        if !declared.is_empty() {
            return declared.to_vec();
        }
        let defaults =
            self.state.routes.iter().filter(|it| it.table == TABLE_MAIN && it.destination.prefix_len() == 0);
        let devices: Vec<IfIndex> =
            defaults.flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
        addresses_on(self.state, |link| devices.contains(&link.index)).map(|own| own.net.addr()).collect()
    }

    /// Its tunnel's endpoint, or else the only address that could be one.
    pub(super) fn sure_endpoint(&self, ipv6: bool) -> Option<IpAddr> {
        let is_of_family = |address: &IpAddr| address.is_ipv6() == ipv6;
        self.endpoints().iter().copied().find(is_of_family).or_else(|| {
            let is_nic = |link: &Link| {
                link.tunnel.is_none() && link.kind.as_deref() != Some("dummy") && !self.is_local_only(link)
            };
            let own = Vec::from_iter(self.state.addresses_on(is_nic).into_iter().filter(is_of_family));
            own.first().copied().filter(|_| own.len() == 1)
        })
    }

    /// The devices that have those addresses.
    pub(super) fn uplinks(&self) -> Vec<&'a Link> {
        self.addresses().into_iter().filter_map(|address| self.state.device_of(address)).collect()
    }

    pub(super) fn is_uplink(&self, link: &Link) -> bool {
        self.uplinks().iter().any(|uplink| uplink.index == link.index)
    }

    /// On a device, or according to its Node object.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.state.is_local(address) || self.object.is_some_and(|node| node.addresses.contains(&address))
    }

    /// Calico may give an address of this node's block to a pod on another node.
    pub fn lends(&self, address: IpAddr) -> bool {
        self.route_to(address).is_some_and(|route| is_single(route.destination))
    }

    /// Whether no router lies between this node and the address.
    pub(super) fn is_on_link(&self, address: IpAddr) -> bool {
        self.route_to(address).is_some_and(|route| route.next_hops.iter().any(|hop| hop.gateway.is_none()))
    }
}

fn distinct(addresses: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
    addresses.fold(Vec::new(), |mut all, address| {
        if !all.contains(&address) {
            all.push(address);
        }
        all
    })
}
