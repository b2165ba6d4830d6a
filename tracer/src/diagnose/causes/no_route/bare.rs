//! A packet for a pod that left its node with no tunnel around it, by a route that does not lead to the pod's node.

use super::missing::{is_pod_address, missing_route};
use crate::diagnose::case::Case;
use crate::diagnose::causes::rp_filter::without;
use crate::diagnose::finding::Finding;
use crate::diagnose::scene::Located;
use crate::diagnose::{Cause, Evidence, words};
use crate::recording::{Route, RouteKind, RouteQuery, Routed};

pub fn sent_bare(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.crossing.as_ref().filter(|crossing| crossing.peer.is_none())?;
    let (here, route, dst) = (case.sender()?, crossing.route?, crossing.step.packet.own_tuple().dst);
    let state = here.node.around(here.node.netns, here.time).find(|state| state.routes.contains(route))?;
    let far = crossing.intended;
    let reached = far.is_some_and(|(far, _)| case.trail.steps().any(|step| step.node == far.id));
    let is_pods = far.map_or(case.scene.objects.node_of_pod_address(dst).is_some(), |(far, place)| {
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
        "{} sent a packet for pod address {dst} bare out of {device}, by its {which} {}",
        here.name(),
        words::route(state, route)
    );
    let finding = Finding {
        node: Some(here.name().to_owned()),
        ..Finding::new(Cause::NoRoute, Evidence::Observed, what)
    };
    if route.destination.prefix_len() > 0 {
        let otherwise = without(state, route);
        let Routed::By(proper) = otherwise.route(&RouteQuery::to(dst)) else { return None };
        return (proper.kind == RouteKind::Unicast && proper.destination.prefix_len() > 0).then(|| {
            finding
                .because(format!("That route overrides {}.", words::route(state, proper)))
                .mended_by(here.name(), words::route_deletion(state, route))
        });
    }
    // Where the underlay routes pod addresses itself, the default route is the right one.
    let has_pod_routes = |at: &Located<'_>| {
        at.state().is_some_and(|state| {
            let to_node = |route: &Route| {
                route
                    .next_hops
                    .iter()
                    .filter_map(|hop| hop.gateway)
                    .any(|gateway| case.owner(gateway).is_some())
            };
            state
                .links
                .iter()
                .any(|link| link.tunnel.is_some() && (link.up || link.kind.as_deref() == Some("vxlan")))
                || state.routes.iter().any(|route| route.destination.prefix_len() > 0 && to_node(route))
        })
    };
    let mut finding = missing_route(case, finding, &here, state, dst);
    if !has_pod_routes(&here) && !far.is_some_and(|(far, _)| has_pod_routes(&far)) {
        finding.evidence = Evidence::Inferred;
        finding = finding.because("No node here has a tunnel or pod routes. If the network between them is meant to route pod addresses, it is that which fails.");
    }
    Some(finding)
}
