//! A packet for a pod that left its node without encapsulation, by a route that does not lead to the pod's node.

use ipnet::IpNet;

use super::missing::{is_pod_address, missing_route, who_still_uses};
use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Direction, Place};
use crate::{Change, Finding, Fix};
use podpath_recording::{Route, RouteKind, RouteQuery, Routed, Snapshot, TABLE_MAIN, is_link_local};

pub fn sent_unencapsulated(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.crossing.as_ref().filter(|crossing| crossing.peer.is_none())?;
    let (here, route, dst) = (case.sender()?, crossing.route?, crossing.step.packet.own_tuple().dst);
    let state = here.node.around(here.node.netns, here.time).find(|state| state.routes.contains(route))?;
    let far = crossing.intended;
    let reached = far.is_some_and(|(far, _)| case.trail.steps().any(|step| step.node == far.id));
    let is_pods = far.map_or(case.context.objects.node_of_pod_address(dst).is_some(), |(far, place)| {
        is_pod_address(&far, place, dst)
    });
    let gateway = route.next_hops.first().and_then(|hop| hop.gateway);
    let leads_there = far
        .zip(gateway)
        .is_some_and(|((far, _), gateway)| far.state().is_some_and(|state| state.is_local(gateway)));
    if !is_pods || reached || leads_there || case.departure().is_none() {
        return None;
    }
    let device = crossing.device.map_or("its uplink", |link| &link.name);
    let which = if route.destination.prefix_len() == 0 { "default route" } else { "route" };
    let what = format!(
        "{} sent a packet for pod address {dst} out of {device} without encapsulation, using its {which} {}",
        here.name(),
        words::route(state, route)
    );
    let finding = Finding {
        node: Some(here.name().to_owned()),
        ..Finding::new(Cause::NoRoute, Evidence::Observed, what)
    };
    if route.destination.prefix_len() > 0 {
        let otherwise = state.without_route(route);
        return match otherwise.route(&RouteQuery::to(dst)) {
            Routed::By(proper)
                if proper.kind == RouteKind::Unicast && proper.destination.prefix_len() > 0 =>
            {
                Some(
                    finding.because(format!("That route overrides {}.", words::route(state, proper))).fix(
                        Fix::on_node(here.name(), words::route_deletion(state, route))
                            .making(Change::DeleteRoute(route.clone())),
                    ),
                )
            }
            _ => wrong_gateway(finding, &here, state, route, &far?.0),
        };
    }
    let ends = [Some(here), far.map(|(far, _)| far)];
    if ends.iter().flatten().any(|at| has_pod_routes(case, at)) {
        return Some(missing_route(case, finding, &here, state, dst));
    }
    if far.is_some_and(|(far, _)| is_left_to_the_network(case, &here, &far)) {
        return None;
    }
    Some(Finding { evidence: Evidence::Inferred, ..missing_route(case, finding, &here, state, dst) }.because(
        "No node here has a tunnel or pod routes. If the network between the nodes should route pod addresses, the fault is in that network.",
    ))
}

/// A packet for the node's own pods, which the node has no route to.
pub fn sent_away(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure().filter(|crossing| crossing.is_sent_away(case.flow, case.trail))?;
    let (here, dst) = (case.sender()?, crossing.step.packet.own_tuple().dst);
    let state = here.state()?;
    let route = words::route(state, crossing.route?);
    let what = format!("{} has no route to {dst} among its pods, so it used the route {route}", here.name());
    let finding = Finding::new(Cause::NoRoute, Evidence::Observed, what);
    let pod = here.node.netns_of(dst).and_then(|netns| here.node.at(netns, here.time));
    let Some(veth) = pod.and_then(|pod| state.link(pod.host_device?)).filter(|veth| veth.up) else {
        return Some(
            finding.because("The pod is gone, or its device is down.").fix_advice(who_still_uses(dst)),
        );
    };
    let device = veth.master.and_then(|bridge| state.link(bridge)).unwrap_or(veth);
    Some(
        finding.fix(
            Fix::on_node(
                here.name(),
                ["ip", "route", "replace", &IpNet::from(dst).to_string(), "dev", &device.name],
            )
            .making(Change::replace_route(dst.into(), device.index, None)),
        ),
    )
}

/// The pod's node is on the gateway's own link, and the gateway is not the router that leads everywhere.
fn wrong_gateway(
    finding: Finding,
    here: &NodeAt<'_>,
    state: &Snapshot,
    route: &Route,
    far: &NodeAt<'_>,
) -> Option<Finding> {
    let hop = route.next_hops.first()?;
    let gateway = hop.gateway?;
    let defaults = state.routes.iter().filter(|route| route.destination.prefix_len() == 0);
    if defaults.flat_map(|route| &route.next_hops).any(|hop| hop.gateway == Some(gateway)) {
        return None;
    }
    let proper = far.state()?.addresses.iter().find(|own| own.net.contains(&gateway))?.net.addr();
    let replace = ["ip", "route", "replace", &route.destination.to_string(), "via", &proper.to_string()];
    (route.table == TABLE_MAIN && !is_link_local(gateway)).then(|| {
        Finding { evidence: Evidence::Inferred, ..finding }
            .because(format!("The pod is on {}, which has {proper} on that link, not {gateway}.", far.name()))
            .fix(Fix::on_node(here.name(), replace).making(Change::replace_route(
                route.destination,
                hop.device,
                Some(proper),
            )))
    })
}

fn has_pod_routes(case: &Case<'_>, at: &NodeAt<'_>) -> bool {
    let Some(state) = at.state() else { return false };
    let specific = state.routes.iter().filter(|route| route.destination.prefix_len() > 0);
    let mut gateways = specific.flat_map(|route| &route.next_hops).filter_map(|hop| hop.gateway);
    state.links.iter().any(|link| link.tunnel.is_some() && (link.up || link.kind.as_deref() == Some("vxlan")))
        || gateways.any(|gateway| case.owner(gateway).is_some())
}

/// Whether the default route is the right one, as where a cloud's routers know the pods' ranges. A request that
/// reached a pod that way proves it. Calico's blackhole for a node's block says otherwise, and so do nodes on one
/// link, which need no router.
fn is_left_to_the_network(case: &Case<'_>, here: &NodeAt<'_>, far: &NodeAt<'_>) -> bool {
    if case.direction == Direction::Reply {
        let server = case.last.packet.own_tuple().src;
        return case.owner(server).is_some_and(|(_, place)| place == Place::Pod);
    }
    let Some((ours, theirs)) = here.state().zip(far.state()) else { return false };
    let has_block =
        [ours, theirs].iter().flat_map(|state| &state.routes).any(|route| route.kind == RouteKind::Blackhole);
    let share_link =
        far.node.main_address().is_some_and(|far| ours.addresses.iter().any(|own| own.net.contains(&far)));
    !has_block && !share_link
}
