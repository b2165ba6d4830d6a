//! `rp_filter`: the node's way back to the sender is not the way that the packet came.

use std::net::IpAddr;

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, words};
use crate::recording::{Link, RouteKind, RouteQuery, Routed, Snapshot, device_sysctl};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let functions = ["ip_rcv_finish", "ip_rcv", "ip_sublist_rcv", "ip_list_rcv", "br_nf_pre_routing_finish"];
    let evidence = case.dropped_by(&["IP_RPFILTER"], &functions)?;
    let (input, tuple) = (case.input()?, case.last.outermost());
    if tuple.src.is_ipv6() || case.last.event.route_device.is_some() {
        return None;
    }
    let back = RouteQuery { src: Some(tuple.dst), ..RouteQuery::to(tuple.src) };
    let by_input = |routed: Routed<'_>| routed.next_hops().iter().any(|hop| hop.device == input.index);
    let mode = case.full_states().filter_map(|state| mode(state, input)).max();
    let fails = |state: &&Snapshot| match (mode, state.route(&back)) {
        (_, Routed::Unsure) | (None | Some(0), _) => false,
        (Some(1), routed) => !by_input(routed),
        (_, routed) => routed.next_hops().is_empty(),
    };
    let (source, device) = (tuple.src, &input.name);
    let what = format!("the reverse-path filter refuses {source} on {device}");
    let finding = Finding::new(Cause::RpFilter, evidence, what);
    let Some(state) = case.states().find(fails) else {
        let named = case.site?.reason().is_some();
        return named.then(|| {
            finding.advising(format!("See where `ip route get {source}` leads: it must be {device}."))
        });
    };
    let strictness = if mode == Some(1) { "1 (strict)" } else { "2 (loose)" };
    let finding = finding.because(format!(
        "rp_filter is {strictness} on {device}: the higher of {} and net.ipv4.conf.all.rp_filter.",
        device_sysctl(false, device, "rp_filter")
    ));
    let Routed::By(route) = state.route(&back) else {
        return Some(
            finding
                .because(format!("{} has no route back to {source} at all.", case.node.name))
                .advising(format!("Give {} a route to {source} by {device}.", case.node.name)),
        );
    };
    let finding = finding.because(format!(
        "The packet came in by {device}, but the way back to {source} is {}.",
        words::route(state, route)
    ));
    let futile = "Loosening rp_filter would let the packet in, and the reply would still take that route.";
    let is_stray = route.destination.prefix_len() > 0 && by_input(state.without_route(route).route(&back));
    // A pod's address is reached only by its own tunnel or veth, while a second NIC leads back as well as the first.
    let is_nic = |link: &Link| link.tunnel.is_none() && !link.leads_to_pods(state);
    let other_nic = route.kind == RouteKind::Unicast
        && is_nic(input)
        && route.next_hops.iter().all(|hop| state.link(hop.device).is_some_and(is_nic));
    let by_tunnel =
        route.next_hops.iter().filter_map(|hop| state.link(hop.device)).find(|link| link.tunnel.is_some());
    if let Some(tunnel) = by_tunnel.filter(|_| is_nic(input) && !is_on_nic(case, state, source, input)) {
        let sender = case.sender().map_or("The sender's node", |sender| sender.name());
        return Some(finding.because(format!("{sender} sent a pod's packet outside the tunnel.")).advising(format!(
            "Have that node route {} through its tunnel, or masquerade the packet. The route by {} is right.",
            tuple.dst, tunnel.name
        )));
    }
    Some(match () {
        () if is_stray => finding.because(futile).mended_here(case, words::route_deletion(state, route)),
        () if other_nic => finding
            .but(format!(
                "The fix lets the reply leave by that route. If the network there refuses {}'s packets, as clouds \
                 do, route {source} by {device} instead.",
                tuple.dst
            ))
            .mended_here(case, ["sysctl", "-w", &format!("{}=2", device_sysctl(false, device, "rp_filter"))]),
        () => finding.because(futile).advising(format!(
            "Route {source} by {device} on {}, or have the sender use the other path.",
            case.node.name
        )),
    })
}

/// Whether the address is a host's own, and no pod's or tunnel's.
fn is_on_nic(case: &Case<'_>, state: &Snapshot, address: IpAddr, input: &Link) -> bool {
    let holder = case.owner(address).and_then(|(at, _)| at.state()?.device_of(address));
    holder.is_some_and(|link| link.tunnel.is_none())
        || state.addresses.iter().any(|own| own.device == input.index && own.net.contains(&address))
}

/// The setting in force on a device: 0 is off, 1 strict and 2 loose.
pub fn mode(state: &Snapshot, device: &Link) -> Option<i64> {
    ["all", &device.name]
        .into_iter()
        .filter_map(|name| state.sysctl(&device_sysctl(false, name, "rp_filter")))
        .max()
}
