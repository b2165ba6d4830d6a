//! `rp_filter`: the return route to the sender does not use the device that the packet arrived on.

use std::net::IpAddr;

use crate::diagnose::case::Case;
use crate::diagnose::steering::routing_rule_text;
use crate::diagnose::{Cause, words};
use crate::{Change, Command, Finding, Fix};
use podpath_recording::{Link, Mark, RouteKind, RouteQuery, Routed, Snapshot, device_sysctl};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["IP_RPFILTER"], super::martian::ROUTING)?;
    let (input, tuple) = (case.input()?, case.last.outermost());
    if tuple.src.is_ipv6() || case.last.event.route_device.is_some() {
        return None;
    }
    let uses_mark = case.full_states().any(|state| setting(state, input, "src_valid_mark") == Some(1));
    let mark = if uses_mark { case.last.event.mark } else { Mark(0) };
    let back = RouteQuery { src: Some(tuple.dst), mark, ..RouteQuery::to(tuple.src) };
    let by_input = |routed: Routed<'_>| routed.next_hops().iter().any(|hop| hop.device == input.index);
    let mode = case.full_states().filter_map(|state| mode(state, input)).max();
    let fails = |state: &&Snapshot| match (mode, state.route(&back)) {
        (_, Routed::Unsure) | (None | Some(0), _) => false,
        (Some(1), routed) => !by_input(routed),
        (_, routed) => routed.next_hops().is_empty(),
    };
    let (source, device) = (tuple.src, &input.name);
    let what = format!("the reverse-path filter drops packets from {source} on {device}");
    let finding = Finding::new(Cause::RpFilter, evidence, what);
    let Some(state) = case.states().find(fails) else {
        let named = case.site?.reason().is_some();
        return named.then(|| {
            finding.fix(
                Fix::advice(format!("Check the return route to {source}: it must use {device}."))
                    .with_command(case.location(), Command::new(["ip", "route", "get", &source.to_string()])),
            )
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
                .because(format!("{} has no return route to {source}.", case.node.name))
                .fix_advice(format!("Give {} a route to {source} through {device}.", case.node.name)),
        );
    };
    let finding = finding.because(format!(
        "The packet arrived on {device}, but the return route to {source} is {}.",
        words::route(state, route)
    ));
    let finding = finding.noting(state.deciding_rule(&back).map(|rule| {
        let by_mark = if rule.mark.is_some() && uses_mark { ", because src_valid_mark is 1" } else { "" };
        format!("The routing rule \"{}\" chose that route{by_mark}.", routing_rule_text(rule))
    }));
    let loosening_fails =
        "Loosening rp_filter would let the packet in, but the reply would still use that route.";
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
        return Some(finding.because(format!("{sender} sent a pod's packet outside the tunnel.")).fix_advice(format!(
            "Make that node route {} through its tunnel, or masquerade the packet. The route through {} is correct.",
            tuple.dst, tunnel.name
        )));
    }
    Some(match () {
        () if is_stray => finding.because(loosening_fails).fix(case.fix_by_deleting(state, route)),
        () if other_nic => {
            let name = device_sysctl(false, device, "rp_filter");
            let loosen =
                case.fix_here(["sysctl", "-w", &format!("{name}=2")]).making(Change::sysctl(name, 2));
            finding.fix(loosen.with_note(format!(
                "After this fix, the reply still uses that route. If that network drops packets from {}, as clouds \
                 do, route {source} through {device} instead.",
                tuple.dst
            )))
        }
        () => finding.because(loosening_fails).fix_advice(format!(
            "Route {source} through {device} on {}, or make the sender use the other path.",
            case.node.name
        )),
    })
}

/// Whether the address is a host's own, and no pod's or tunnel's.
fn is_on_nic(case: &Case<'_>, state: &Snapshot, address: IpAddr, input: &Link) -> bool {
    let device = case.owner(address).and_then(|(at, _)| at.state()?.device_of(address));
    device.is_some_and(|link| link.tunnel.is_none())
        || state.addresses.iter().any(|own| own.device == input.index && own.net.contains(&address))
}

/// The setting in force on a device: 0 is off, 1 strict and 2 loose.
pub fn mode(state: &Snapshot, device: &Link) -> Option<i64> {
    setting(state, device, "rp_filter")
}

/// The higher of the device's own value and that for all devices.
fn setting(state: &Snapshot, device: &Link, name: &str) -> Option<i64> {
    ["all", &device.name].into_iter().filter_map(|of| state.sysctl(&device_sysctl(false, of, name))).max()
}
