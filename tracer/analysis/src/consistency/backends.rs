//! Why a node has no route to another's pods at all: the network plugin does not run, or its backend differs between
//! the nodes or does not suit their network.

use ipnet::IpNet;

use super::{Cluster, Conflict, Controller, Kind, Member, inferred};
use crate::Fix;
use crate::diagnose::Cause;
use podpath_recording::RouteKind;

/// The flannel backends that have a device on each node.
const TUNNEL_BACKENDS: [&str; 3] = ["vxlan", "wireguard", "ipip"];
const VXLAN_OVERHEAD: u32 = 50;

impl Cluster<'_> {
    pub(super) fn different_backends(&self, from: &Member<'_>, to: &Member<'_>) -> Option<Conflict> {
        let published = from.flannel_backend().zip(to.flannel_backend());
        let backend = |member: &Member<'_>| match published {
            Some(_) => member.flannel_backend().map(str::to_owned),
            None => member.overlays().find(|(link, _)| link.up)?.0.kind.clone(),
        };
        let (ours, theirs) = backend(from).zip(backend(to)).filter(|(ours, theirs)| ours != theirs)?;
        let count =
            |value: &String| self.members.iter().filter(|it| backend(it).as_ref() == Some(value)).count();
        let (odd, usual) =
            if (count(&ours), to.name) < (count(&theirs), from.name) { (from, &theirs) } else { (to, &ours) };
        let plugin = self.plugin();
        let restart = self.restart_clause(plugin, "that node");
        let advice = match count(&ours) == count(&theirs) {
            true => format!(
                "Give both nodes the same backend. Delete the tunnel device of the one that you change, and {restart}."
            ),
            false => format!(
                "Give {} the backend of the other nodes, {usual}. Delete its tunnel device, and {restart}.",
                odd.name
            ),
        };
        let finding = inferred(
            Cause::Tunnel,
            format!("{} uses the backend {ours}, and {} uses {theirs}", from.name, to.name),
        )
        .because(format!("Nodes with different backends get no routes to each other from {plugin}."))
        .fix_advice(advice);
        Some(Conflict::new(Kind::Backend, odd, finding))
    }

    /// Without a tunnel, the other node is the route's gateway, so it must be on the same link.
    pub(super) fn not_adjacent(&self, from: &Member<'_>, to: &Member<'_>, range: IpNet) -> Option<Conflict> {
        let routes_directly = |member: &Member<'_>| {
            let has_route =
                |other: &Member<'_>| other.pod_ranges.iter().any(|&it| member.has_route_within(it));
            member.tunnels().all(|(link, _)| !link.up) && self.others(member).any(has_route)
        };
        let is_direct = match from.flannel_backend() {
            Some(backend) => backend == "host-gw",
            None => from.has_flannel_rules() && self.members.iter().any(routes_directly),
        };
        let gateway = to.addresses().into_iter().find(|it| it.is_ipv6() == range.addr().is_ipv6())?;
        if !is_direct || from.is_on_link(gateway) {
            return None;
        }
        let what = format!(
            "flannel's host-gw backend needs all nodes on one subnet, and a router lies between {} and {} ({gateway})",
            from.name, to.name
        );
        let finding = inferred(Cause::NoRoute, what)
            .because("The kernel accepts no route whose gateway is on another subnet, however often flannel tries.")
            .fix_advice("Change flannel's backend to vxlan on all nodes, or move the nodes to one subnet.");
        let neighbours = |member: &Member<'_>| {
            let is_near = |other: &&Member<'_>| other.addresses().iter().any(|&it| member.is_on_link(it));
            self.others(member).filter(is_near).count()
        };
        let is_to_apart = to.is_read() && (neighbours(to), from.name) < (neighbours(from), to.name);
        Some(Conflict::new(Kind::Backend, if is_to_apart { to } else { from }, finding))
    }

    /// flannel should have a tunnel device on this node, and has none.
    pub fn missing_tunnel(&self, member: &Member<'_>) -> Option<Conflict> {
        let has_tunnel =
            |it: &Member<'_>| it.overlays().next().is_some() || it.tunnels().any(|(link, _)| link.has_vni());
        if !member.is_read() || !member.is_node() && !member.has_flannel_rules() || has_tunnel(member) {
            return None;
        }
        let peer = self
            .others(member)
            .find_map(|it| Some((it, it.overlays().find(|it| it.0.name.starts_with("flannel"))?.0)));
        let reason = match (member.flannel_backend(), peer) {
            (Some(backend), _) if !TUNNEL_BACKENDS.contains(&backend) => return None,
            (_, Some((peer, device))) => format!("{} has {}.", peer.name, device.name),
            // The annotation stays when a cluster moves to another plugin.
            (Some(_), None) if member.has_pod_routes() => return None,
            (Some(backend), None) => {
                format!("According to its Node object, flannel uses the {backend} backend.")
            }
            (None, None)
                if member.has_flannel_rules()
                    && member.leaves_room_for_vxlan()
                    && !self.members.iter().any(Member::has_pod_routes) =>
            {
                "It has flannel's rules, and its pods' MTU leaves room for a VXLAN header.".to_owned()
            }
            (None, None) => return None,
        };
        let read: Vec<_> = self.members.iter().filter(|it| it.is_read()).collect();
        let (node, what, fix) = match read.len() > 1 && !read.iter().any(|it| has_tunnel(it)) {
            true => (
                read[0],
                format!("flannel has no tunnel device on any of these {} nodes", read.len()),
                Fix::advice(format!(
                    "Find out why flannel does not run: read its log, and check that it can reach the API server. Then {}.", self.restart_clause(Controller::Flannel, "every node") )).with_note("If the network between the nodes should route the pods' addresses itself, the fault is in that network."),
            ),
            false => (
                member,
                format!("flannel has no tunnel device on {}", member.name),
                self.restart(Controller::Flannel, member),
            ),
        };
        Some(Conflict::new(
            Kind::PluginNotRunning,
            node,
            inferred(Cause::NoRoute, what).because(reason).fix(fix),
        ))
    }
}

impl Member<'_> {
    pub(super) fn has_route_within(&self, range: IpNet) -> bool {
        self.state
            .routes
            .iter()
            .any(|route| route.kind == RouteKind::Unicast && range.contains(&route.destination))
    }

    /// Whether it routes any of the pod network by a gateway.
    fn has_pod_routes(&self) -> bool {
        let network = self.state.pod_network(Vec::new());
        let mut routed =
            self.state.routes.iter().filter(|it| it.next_hops.iter().any(|hop| hop.gateway.is_some()));
        routed.any(|route| network.iter().any(|range| range.contains(&route.destination)))
    }

    fn leaves_room_for_vxlan(&self) -> bool {
        let uplinks = self.uplinks();
        let mut veths = self.state.links.iter().filter(|link| link.to_pod);
        veths.any(|veth| uplinks.iter().any(|uplink| veth.mtu.saturating_add(VXLAN_OVERHEAD) == uplink.mtu))
    }
}
