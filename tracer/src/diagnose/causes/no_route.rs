//! `no_route`: no route, a route that discards, or a pod's address sent bare to a network that does not know it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::rp_filter::without;
use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::scene::Located;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Complaint, Fate, Place};
use crate::recording::{DumpSource, Route, RouteKind, RouteQuery, Routed, Snapshot, TABLE_MAIN};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let finding = discarded(case)
        .or_else(|| sent_bare(case))
        .or_else(|| no_way_back(case))
        .or_else(|| on_the_way(case))?;
    Some(match pool_overlap(case) {
        Some((sentence, advice)) => finding.because(sentence).advising(advice),
        None => finding,
    })
}

fn discarded(case: &Case<'_>) -> Option<Finding> {
    let reasons = ["IP_INNOROUTES", "IP_OUTNOROUTES", "IP_INADDRERRORS", "IP_INVALID_DEST"];
    let functions =
        ["ip_error", "ip6_pkt_", "dst_discard", "ip_rcv_finish", "ip_rt_bug", "vxlan_xmit", "ip_tunnel_xmit"];
    let evidence = case.dropped_by(&reasons, &functions)?;
    let mut query = case.route_query();
    // A tunnel drops the inner packet when it has no route to its peer.
    if case.entered().is_none()
        && let Some(state) = case.states().next()
        && let Some(hop) = state.route(&query).next_hops().first()
    {
        let peer =
            super::tunnel::peer_by(state, case.full_states(), hop.device, hop.gateway.unwrap_or(query.dst))?;
        query = RouteQuery::to(peer);
    }
    let dst = query.dst;
    let (state, routed) =
        case.states().map(|state| (state, state.route(&query))).find(|(state, routed)| {
            *routed != Routed::Unsure && routed.next_hops().is_empty() && !state.is_local(dst)
        })?;
    let finding = |what: String| Finding::new(Cause::NoRoute, evidence, what);
    let here = Located { id: case.last.node, node: case.node, time: case.last.event.time };
    Some(match routed {
        Routed::By(route) => {
            let discards = words::route(state, route);
            let otherwise = without(state, route);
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
                Some(veth) if own_block && veth.up => {
                    finding(format!("the pod at {dst} has no route, so {discards} takes its traffic"))
                        .mended_here(
                            case,
                            ["ip", "route", "replace", &IpNet::from(dst).to_string(), "dev", &veth.name],
                        )
                }
                _ if own_block && case.node.place(dst, here.time) != Some(Place::Pod)
                    || own_block && !usable =>
                {
                    finding(format!("no pod there has a route for {dst}, so {discards} takes its traffic"))
                        .because(format!(
                            "{} is this node's pod range. The pod is gone, or its device is down.",
                            route.destination
                        ))
                        .advising(format!(
                            "Find who still uses {dst}: a stale endpoint, DNS cache or configuration."
                        ))
                }
                _ if usable => finding(format!("the route {discards} discards it"))
                    .mended_here(case, words::route_deletion(state, route)),
                _ => finding(format!("the route {discards} discards it"))
                    .advising(format!("Replace it with a route to {}.", case.label(dst))),
            }
        }
        Routed::Denied(rule) => finding(format!("routing rule {} discards it", rule.priority))
            .advising(format!("See `ip rule list pref {}`, and who added that rule.", rule.priority)),
        _ => missing_route(case, finding(format!("there is no route to {dst}")), &here, state, dst),
    })
}

/// Says why a node lacks the route to another's pods, and what restores it.
fn missing_route(
    case: &Case<'_>,
    finding: Finding,
    here: &Located<'_>,
    state: &Snapshot,
    dst: IpAddr,
) -> Finding {
    let name = here.name();
    let Some((far, _)) = case.owner(dst).filter(|(far, place)| is_pod_address(far, *place, dst)) else {
        return finding.advising(format!("Give {name} a route to {dst}."));
    };
    let tunnels = |state: &Snapshot| {
        state.links.iter().filter(|link| link.tunnel.is_some()).cloned().collect::<Vec<_>>()
    };
    let (ours, theirs) = (tunnels(state), far.state().map_or_else(Vec::new, tunnels));
    let in_use =
        |link: &&crate::recording::Link| theirs.iter().any(|other| other.name == link.name && other.up);
    let range = pod_range(&far, dst).map_or_else(|| dst.to_string(), |range| range.to_string());
    let restart = format!("Restart the network plugin's pod on {name}, so that it writes its routes again.");
    let finding = finding.because(format!("{name} has no route for {range}, the pods of {}.", far.name()));
    let unknown_node = "Calico sets a node up only if the name that it is given matches the Node object: `podpath doctor` there compares the names.";
    if let Some(down) = ours.iter().filter(in_use).find(|link| !link.up) {
        return finding
            .because(format!("Its tunnel device {} is down, and the routes went with it.", down.name))
            .advising(format!(
                "Keep NetworkManager away from {} (unmanaged-devices in its configuration). {restart}",
                down.name
            ));
    }
    let has_tunnel = |links: &[crate::recording::Link]| links.iter().any(|link| link.up);
    match (has_tunnel(&ours), has_tunnel(&theirs)) {
        (false, true) => finding
            .because(format!("{name} has no tunnel device, and {} has one: the network plugin has not set {name} up.", far.name()))
            .advising(format!("Read the network plugin's log on {name}. {unknown_node}")),
        (true, false) => finding
            .because(format!("{} has no tunnel device: the network plugin has not set it up, so no node learned of its pods.", far.name()))
            .advising(format!("Read the network plugin's log on {}. {unknown_node}", far.name())),
        _ => finding.advising(restart),
    }
}

/// A pod's address, or a tunnel device's, which comes from the same range.
fn is_pod_address(at: &Located<'_>, place: Place, address: IpAddr) -> bool {
    place != Place::Host
        || at.state().and_then(|state| state.device_of(address)).is_some_and(|link| link.tunnel.is_some())
}

/// The range that a node keeps for its pods, by its own blackhole or bridge route.
fn pod_range(at: &Located<'_>, address: IpAddr) -> Option<IpNet> {
    let routes = at
        .state()?
        .routes
        .iter()
        .filter(|route| route.table == TABLE_MAIN && route.destination.contains(&address));
    let ranges = routes
        .filter(|route| route.next_hops.iter().all(|hop| hop.gateway.is_none()))
        .map(|route| route.destination);
    ranges.filter(|range| range.prefix_len() < range.max_prefix_len()).max_by_key(IpNet::prefix_len)
}

fn sent_bare(case: &Case<'_>) -> Option<Finding> {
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
    let what = format!(
        "{} sent a packet for pod address {dst} bare out of {device}, by {}",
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

/// The kernel makes no reply that it can't route, and raises no event either.
fn no_way_back(case: &Case<'_>) -> Option<Finding> {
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
    let here = Located { id: case.last.node, node: case.node, time: case.last.event.time };
    let finding = |what: String| Finding {
        direction: Some(case.direction.opposite()),
        ..Finding::new(Cause::NoRoute, Evidence::Inferred, what).dropped()
    };
    Some(match state.route(&back) {
        Routed::By(route) => {
            let finding = finding(format!(
                "the route {} discards what is sent to {}",
                words::route(state, route),
                tuple.src
            ));
            match without(state, route).route(&back).next_hops().is_empty() {
                true => finding.advising(format!("Replace it with a route to {}.", tuple.src)),
                false => finding.mended_here(case, words::route_deletion(state, route)),
            }
        }
        _ => missing_route(
            case,
            finding(format!("there is no route back to {}", tuple.src)),
            &here,
            state,
            tuple.src,
        ),
    })
}

/// A router that is not recorded says that it has no route.
fn on_the_way(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure()?;
    let error = case.complaint().filter(|error| error.complaint() == Complaint::NoRoute)?;
    let dst = crossing.step.outermost().dst;
    Some(
        Finding::new(
            Cause::NoRoute,
            Evidence::Observed,
            format!("{} answers that it has no route to {dst}", case.label(error.from)),
        )
        .advising(format!("Give that router a route to {dst}, or correct the address.")),
    )
}

/// Calico masquerades only what leaves its pools. A pool that contains the nodes' network exempts every host on it.
fn pool_overlap(case: &Case<'_>) -> Option<(String, String)> {
    let tuple = *case.flow.tuples.last()?;
    let (client, _) = case
        .owner(case.flow.tuple().src)
        .filter(|(_, place)| *place == Place::Pod && tuple.src == case.flow.tuple().src)?;
    let state = client.node.full_before(client.node.netns, client.node.until)?;
    let sets = state
        .firewall
        .iter()
        .flat_map(|firewall| &firewall.dumps)
        .filter(|dump| dump.source == DumpSource::Ipset);
    let pool = sets.flat_map(|dump| dump.text.lines()).find_map(|line| {
        let mut words = line.strip_prefix("add cali")?.split(' ');
        words.next().filter(|set| set.ends_with("-pools"))?;
        words.next()?.parse::<IpNet>().ok().filter(|pool| pool.contains(&tuple.dst))
    })?;
    let network = state.addresses.iter().find(|own| {
        pool.contains(&own.net.addr())
            && state.link(own.device).is_some_and(|link| link.tunnel.is_none() && !link.loopback)
            && own.net.prefix_len() < own.net.max_prefix_len()
    })?;
    case.owner(tuple.dst).is_none_or(|(at, place)| !is_pod_address(&at, place, tuple.dst)).then(|| {
        (
            format!(
                "The pod pool {pool} overlaps the node network {}, so {} did not masquerade the request, and {} saw the pod's own address.",
                network.net.trunc(), client.name(), tuple.dst
            ),
            format!("Move the pods to a pool that does not contain {}.", network.net.trunc()),
        )
    })
}
