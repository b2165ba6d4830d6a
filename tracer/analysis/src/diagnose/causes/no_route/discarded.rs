//! A route that discards the packet, or none at all, in the namespace where its trail ends.

use ipnet::IpNet;

use super::missing::{missing_route, who_still_uses};
use crate::diagnose::case::Case;
use crate::diagnose::causes::tunnel::peer_by;
use crate::diagnose::context::NodeAt;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Fate, Place};
use crate::{Change, Command, Finding, Fix};
use podpath_recording::{RouteKind, RouteQuery, Routed, Snapshot};

pub fn discarded(case: &Case<'_>) -> Option<Finding> {
    let reasons = ["IP_INNOROUTES", "IP_OUTNOROUTES", "IP_INADDRERRORS", "IP_INVALID_DEST"];
    let functions =
        ["ip_error", "ip6_pkt_", "dst_discard", "ip_rcv_finish", "ip_rt_bug", "vxlan_xmit", "ip_tunnel_xmit"];
    let rerouted = rerouted(case);
    let evidence = rerouted.or_else(|| case.dropped_by(&reasons, &functions))?;
    let mut query = case.route_query();
    // A tunnel drops the inner packet when it has no route to its peer.
    if case.entered().is_none()
        && rerouted.is_none()
        && let Some(state) = case.states().next()
        && let Some(hop) = state.route(&query).next_hops().first()
    {
        let peer = peer_by(state, case.full_states(), hop.device, hop.gateway.unwrap_or(query.dst))?;
        query = RouteQuery::to(peer);
    }
    let dst = query.dst;
    let (state, routed) =
        case.states().map(|state| (state, state.route(&query))).find(|(state, routed)| {
            *routed != Routed::Unsure && routed.next_hops().is_empty() && !state.is_local(dst)
        })?;
    let finding = |what: String| Finding::new(Cause::NoRoute, evidence, what);
    let here = NodeAt { id: case.last.node, node: case.node, time: case.last.event.time };
    Some(match routed {
        Routed::By(route) => {
            let discards = words::route(state, route);
            let otherwise = state.without_route(route);
            let usable = match otherwise.route(&query) {
                Routed::By(next) if next.kind == RouteKind::Unicast => {
                    next.destination.prefix_len() > 0
                        || case.owner(dst).is_none_or(|(_, place)| place == Place::Host)
                }
                _ => false,
            };
            let veth = case
                .node
                .netns_of(dst)
                .and_then(|netns| case.node.at(netns, here.time)?.host_device)
                .and_then(|veth| state.link(veth));
            let own_block = route.destination.prefix_len() < route.destination.max_prefix_len()
                && case.node.place(dst, here.time).is_some();
            match veth {
                Some(veth) if own_block && veth.up => finding(format!(
                    "the pod at {dst} has no route, so the route {discards} drops its traffic"
                ))
                .fix(
                    case.fix_here([
                        "ip",
                        "route",
                        "replace",
                        &IpNet::from(dst).to_string(),
                        "dev",
                        &veth.name,
                    ])
                    .making(Change::replace_route(dst.into(), veth.index, None)),
                ),
                _ if own_block && (!usable || case.node.place(dst, here.time) != Some(Place::Pod)) => {
                    finding(format!(
                        "no pod there has a route for {dst}, so the route {discards} drops its traffic"
                    ))
                    .because(format!(
                        "{} is this node's pod range. The pod is gone, or its device is down.",
                        route.destination
                    ))
                    .fix_advice(who_still_uses(dst))
                }
                _ if usable => {
                    finding(format!("the route {discards} drops it")).fix(case.fix_by_deleting(state, route))
                }
                _ => finding(format!("the route {discards} drops it"))
                    .fix_advice(format!("Replace it with a route to {}.", case.label(dst))),
            }
        }
        Routed::Denied(rule) => finding(format!("routing rule {} drops it", rule.priority)).fix(
            Fix::advice("Find out what added that rule, and whether it is still needed.").with_command(
                case.location(),
                Command::new(["ip", "rule", "list", "pref", &rule.priority.to_string()]),
            ),
        ),
        _ => missing_route(case, finding(format!("there is no route to {dst}")), &here, state, dst),
    })
}

/// After DNAT or a new mark, a local packet is routed again inside the hook. If that fails, it is netfilter that drops it.
fn rerouted(case: &Case<'_>) -> Option<Evidence> {
    let event = &case.last.event;
    let is_translated = event
        .conntrack
        .is_some_and(|entry| entry.original.dst != case.last.outermost().dst && !entry.is_reply);
    let is_routed_by_mark = event.mark.0 != 0 && case.states().any(Snapshot::routes_by_mark);
    let is_local = case.states().any(|state| state.is_local(case.last.outermost().src));
    (case.entered().is_none() && (is_translated || (is_routed_by_mark && is_local)))
        .then_some(case.dropped_by_netfilter()?)
}

/// The kernel makes no reply that it can't route, and raises no event either.
pub fn no_return_route(case: &Case<'_>) -> Option<Finding> {
    let tuple = case.last.packet.tuple;
    let back = RouteQuery { src: Some(tuple.dst), ..RouteQuery::to(tuple.src) };
    let unroutable = |state: &&Snapshot| {
        let routed = state.route(&back);
        routed != Routed::Unsure
            && routed.next_hops().is_empty()
            && !state.is_local(tuple.src)
            && !state.routes.is_empty()
    };
    let state = case
        .states()
        .find(unroutable)
        .filter(|_| case.trail.fate == Fate::Arrived && case.entered().is_some())?;
    let here = NodeAt { id: case.last.node, node: case.node, time: case.last.event.time };
    let finding = |what: String| Finding {
        direction: Some(case.direction.opposite()),
        ..Finding::new(Cause::NoRoute, Evidence::Inferred, what).dropped()
    };
    Some(match state.route(&back) {
        Routed::By(route) => {
            let finding =
                finding(format!("the route {} drops packets to {}", words::route(state, route), tuple.src));
            match state.without_route(route).route(&back).next_hops().is_empty() {
                true => finding.fix_advice(format!("Replace it with a route to {}.", tuple.src)),
                false => finding.fix(case.fix_by_deleting(state, route)),
            }
        }
        _ => missing_route(
            case,
            finding(format!("there is no return route to {}", tuple.src)),
            &here,
            state,
            tuple.src,
        ),
    })
}
