//! What must not overlap: a node's own routes, and the networks of the nodes, the pods and the Services.

use std::net::IpAddr;

use ipnet::IpNet;

use super::profile::{addresses_on, calico_pools, is_single, overlap};
use super::{Cluster, Conflict, Kind, Member, inferred};
use crate::diagnose::{Cause, words};
use crate::{Change, Fix};
use podpath_recording::{Address, Link, RTPROT_KERNEL, Route, RouteKind, RouteQuery, Routed};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// No traffic can pass this way.
    Certain,
    /// The route may be meant. Only a packet that was lost on it shows otherwise.
    IfLost,
}

impl<'a> Member<'a> {
    /// A bridge that has only containers behind it, or nothing.
    pub fn is_local_only(&self, link: &Link) -> bool {
        let mut ports = self.state.links.iter().filter(|port| port.master == Some(link.index));
        link.kind.as_deref() == Some("bridge") && ports.all(|port| port.to_pod)
    }

    /// Its subnet is none of the node's pod ranges.
    pub fn is_foreign_bridge(&self, link: &Link) -> bool {
        let mut own = addresses_on(self.state, |other| other.index == link.index);
        !self.is_pod_bridge(link) && own.all(|own| !self.belongs_to_plugin(link, own))
    }

    fn is_pod_bridge(&self, link: &Link) -> bool {
        self.profile.bridge.iter().any(|own| own.device == link.index)
    }

    /// The route that takes packets for the address, unless that is the default route, and its device.
    pub fn specific_route(&self, address: IpAddr) -> Option<(&'a Route, &'a Link)> {
        let route = self
            .route_to(address)
            .filter(|it| it.kind == RouteKind::Unicast && it.destination.prefix_len() > 0)?;
        Some((route, self.device_of_route(route)?))
    }

    /// The route that would take them without `route`.
    fn hidden_route(&self, route: &Route, address: IpAddr) -> Option<Route> {
        match self.state.without_route(route).route(&RouteQuery::to(address)) {
            Routed::By(hidden) if hidden.kind == RouteKind::Unicast => Some(hidden.clone()),
            _ => None,
        }
    }
}

impl Cluster<'_> {
    /// A route of `from` that takes packets for one of `to`'s own addresses away from the nodes' network.
    pub fn shadowed_node(
        &self,
        from: &Member<'_>,
        to: &Member<'_>,
        address: IpAddr,
    ) -> Option<(Conflict, Certainty)> {
        let (route, device) = from.specific_route(address).filter(|(_, device)| !from.is_uplink(device))?;
        let peers = device.tunnel.iter().flat_map(|tunnel| &tunnel.peers);
        if peers.filter_map(|peer| peer.endpoint).any(|endpoint| to.has_address(endpoint.ip())) {
            return None;
        }
        let is_pod_network = from.overlays().any(|(link, _)| link.index == device.index);
        let certainty = match from.is_local_only(device) || is_pod_network {
            true => Certainty::Certain,
            false => {
                let hidden = from.hidden_route(route, address)?;
                from.device_of_route(&hidden).filter(|link| from.is_uplink(link))?;
                let theirs = to.state.addresses.iter().find(|own| own.net.addr() == address);
                let is_other_subnet = theirs.map(|own| own.net.trunc() != route.destination);
                match (route.protocol == RTPROT_KERNEL, is_other_subnet) {
                    (true, Some(false)) if hidden.protocol != RTPROT_KERNEL => return None,
                    (true, Some(true)) => Certainty::Certain,
                    (false, _) if hidden.protocol == RTPROT_KERNEL => Certainty::Certain,
                    _ => Certainty::IfLost,
                }
            }
        };
        let target = format!("{}'s address {address}", to.name);
        Some((self.shadowing(from, route, device, &target), certainty))
    }

    pub fn shadowed_ranges(&self, from: &Member<'_>, to: &Member<'_>) -> Vec<Conflict> {
        let addresses = to.pod_ranges.iter().flat_map(|&range| samples(from, range));
        addresses.filter_map(|address| self.shadowed_pods(from, to, address)).collect()
    }

    /// A route of `from` that hides the network plugin's own route to a pod of `to`.
    pub fn shadowed_pods(&self, from: &Member<'_>, to: &Member<'_>, address: IpAddr) -> Option<Conflict> {
        let is_plugins = |route: &Route| {
            let Some(device) = from.device_of_route(route) else { return false };
            let mut gateways = route.next_hops.iter().filter_map(|hop| hop.gateway);
            route.destination.prefix_len() > 0
                && (device.to_pod
                    || from.is_pod_bridge(device)
                    || device.name.contains(".cali")
                    || from.overlays().any(|(link, _)| link.index == device.index)
                    || gateways.any(|gateway| to.has_address(gateway)))
        };
        let (route, device) = from.specific_route(address).filter(|(route, _)| !is_plugins(route))?;
        let range = to.pod_range_of(address)?;
        let hidden = from.hidden_route(route, address).filter(is_plugins);
        let is_foreign_subnet =
            route.protocol == RTPROT_KERNEL && from.is_local_only(device) && from.name != to.name;
        if !is_foreign_subnet
            && hidden.as_ref().is_none_or(|hidden| from.device_of_route(hidden) == Some(device))
        {
            return None;
        }
        let mut conflict = self.shadowing(from, route, device, &format!("{}'s pod range {range}", to.name));
        conflict
            .finding
            .why
            .extend(hidden.map(|it| format!("It overrides the route {}.", words::route(from.state, &it))));
        Some(conflict)
    }

    /// An address that is known to be outside the node, and that a bridge of its own takes for a local one.
    pub fn shadowed_host(&self, from: &Member<'_>, address: IpAddr) -> Option<Conflict> {
        let (route, device) =
            from.specific_route(address).filter(|(_, device)| from.is_local_only(device))?;
        Some(self.shadowing(from, route, device, &format!("the network of {address}")))
    }

    fn shadowing(&self, from: &Member<'_>, route: &Route, device: &Link, target: &str) -> Conflict {
        let (name, net, words) = (from.name, route.destination, words::route(from.state, route));
        let is_subnet = route.protocol == RTPROT_KERNEL;
        let what = match is_subnet {
            true => format!("the subnet {net} of {name}'s {} overlaps {target}", device.name),
            false => format!("{name}'s route {words} overlaps {target}"),
        };
        let is_pods =
            from.is_pod_bridge(device) || from.overlays().any(|(link, _)| link.index == device.index);
        let delete = words::route_deletion(from.state, route);
        let fix = match (is_pods, is_subnet) {
            (true, _) => Fix::advice(format!("Move the pods to a network that does not overlap {target}.")),
            (false, true) if from.is_uplink(device) => Fix::advice(MOVE_PODS),
            (false, true) => Fix::advice(format!(
                "{} Until then, this command removes its route, which cuts off what is behind {}.",
                move_subnet(device),
                device.name
            ))
            .with_node_command(name, delete).making(Change::DeleteRoute(route.clone())),
            (false, false) => Fix::advice(format!(
                "Exclude the cluster's networks from what adds that route, such as a VPN client. Until then, this command \
                 removes it, also for the rest of {net}."
            ))
            .with_node_command(name, delete).making(Change::DeleteRoute(route.clone())),
        };
        let finding = inferred(Cause::Overlap, what)
            .because(format!("So {name} sends those packets to {}, by the route {words}.", device.name))
            .fix(fix);
        Conflict::new(Kind::Overlap, from, finding)
    }

    /// The node's subnets that overlap the pod network or hold a Service's address, whichever route wins today.
    pub fn overlapping_subnets(&self, member: &Member<'_>, services: &[IpAddr]) -> Vec<Conflict> {
        let pools = calico_pools(member.state);
        let is_foreign =
            |link: &Link| link.up && !link.loopback && !link.to_pod && !member.is_pod_bridge(link);
        let subnets = addresses_on(member.state, is_foreign).filter(|own| !is_single(own.net));
        let conflict = |own: &Address| {
            let device = member.state.link(own.device).filter(|it| !member.belongs_to_plugin(it, own))?;
            let range = |other: &Member<'_>| {
                Some(format!("{}'s pod range {}", other.name, other.overlaps_pod_range(own.net)?))
            };
            let pool = || {
                pools.iter().find(|&&pool| overlap(pool, own.net)).map(|pool| format!("the pod pool {pool}"))
            };
            let service = || services.iter().find(|it| own.net.contains(*it));
            let (target, advice) = match self.members.iter().find_map(range).or_else(pool) {
                Some(target) => (target, MOVE_PODS),
                None => (format!("the Service network, at {}", service()?), MOVE_SERVICES),
            };
            let what = format!(
                "the subnet {} of {}'s {} overlaps {target}",
                own.net.trunc(),
                member.name,
                device.name
            );
            let finding = inferred(Cause::Overlap, what)
                .because("An address in both can reach only one of its two owners, and pods' packets to it are not masqueraded.")
                .fix_advice(if member.is_uplink(device) { advice.to_owned() } else { move_subnet(device) });
            Some(Conflict::new(Kind::Overlap, member, finding))
        };
        subnets.filter_map(conflict).collect()
    }
}

impl Member<'_> {
    /// Other network plugins give a device of their own an address from the node's pod range.
    fn belongs_to_plugin(&self, device: &Link, own: &Address) -> bool {
        self.pod_range_of(own.net.addr()).is_some()
            && !self.is_uplink(device)
            && (device.tunnel.is_some() || (self.profile.bridge.is_empty() && self.profile.blocks.is_empty()))
    }
}

const MOVE_PODS: &str = "Move the pods to a network that does not overlap the nodes' own.";
const MOVE_SERVICES: &str = "Move the Services to a network that does not overlap the nodes' own.";

pub fn move_subnet(device: &Link) -> String {
    let setting = match device.name.as_str() {
        "docker0" => " (\"bip\" in /etc/docker/daemon.json)",
        name if name.starts_with("br-") => {
            " (for a Docker network, \"default-address-pools\" in /etc/docker/daemon.json)"
        }
        _ => "",
    };
    format!(
        "Give {} a subnet that is not used elsewhere{setting}, or delete it if nothing needs it.",
        device.name
    )
}

/// One address for each way that `from` may route the range: its first, and the first of each narrower route in it.
pub(super) fn samples(from: &Member<'_>, range: IpNet) -> Vec<IpAddr> {
    let inner = from.state.routes.iter().map(|route| route.destination);
    let parts = inner.filter(|&net| net != range && !is_single(net) && range.contains(&net));
    [range]
        .into_iter()
        .chain(parts)
        .filter_map(|part| part.hosts().take(8).find(|&host| !from.lends(host)))
        .collect()
}
