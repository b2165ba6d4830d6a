//! `neighbour`: the next hop's MAC address could not be learned, is out of date, or there was no room to keep it.

use super::cluster;
use crate::consistency::move_subnet;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Fate, IcmpErrorKind};
use crate::{Command, Finding, Fix, Location};
use podpath_recording::{EventKind, RouteQuery, Snapshot};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    unresolved(case).or_else(|| stale(case))
}

/// The sender has a MAC address for the next hop, but not the one that it has now.
fn stale(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_for_wrong_mac()?;
    let (input, here) = (case.input()?, case.states().next()?);
    let sent = case.trail.steps().rfind(|step| step.event.kind == EventKind::Transmit)?;
    let (sender, netns, time) = (case.flow.node(sent.node), sent.event.netns, sent.event.time);
    let state = sender.full_near(netns, time)?;
    let entry = state.neighbours.iter().find(|entry| {
        here.device_of(entry.address).is_some_and(|link| link.index == input.index)
            && entry.address.is_ipv6() == case.last.outermost().dst.is_ipv6()
            && entry.mac.is_some()
            && entry.mac != input.mac
    })?;
    let (address, wrong, right) = (entry.address.to_string(), entry.mac.as_ref()?, input.mac.as_ref()?);
    let what = format!("{} sent it to {wrong}, but {address} has the MAC address {right}", sender.name);
    let finding = Finding::new(Cause::Neighbour, evidence, what)
        .because(format!("Its neighbour entry for {address} is {}.", entry.state));
    let delete = Command::new(["ip", "neighbour", "del", &address, "dev", &state.link(entry.device)?.name]);
    let location = match netns == sender.netns {
        true => Location::node(&sender.name),
        false => Location::Pod { node: Some(sender.name.clone()), address: sent.packet.tuple.src },
    };
    Some(finding.fix(Fix::command(location, delete)))
}

fn unresolved(case: &Case<'_>) -> Option<Finding> {
    let reasons = ["NEIGH_FAILED", "NEIGH_QUEUEFULL", "NEIGH_DEAD", "NEIGH_CREATEFAIL"];
    let functions = [
        "arp_error_report",
        "ndisc_error_report",
        "neigh_",
        "__neigh_",
        "ip_finish_output",
        "ip6_finish_output",
    ];
    // A packet waits three seconds for its neighbour, and the trace may end before it is dropped.
    let waiting = (case.trail.fate == Fate::Vanished).then_some(Evidence::Inferred);
    let evidence = case.dropped_by(&reasons, &functions).or(waiting)?;
    let named = case.site.is_some_and(|site| !site.is_unnamed());
    let state = case.states().next()?;
    let query = case.route_query();
    let mut hop = *state.route(&query).next_hops().first()?;
    let mut address = hop.gateway.unwrap_or(query.dst);
    // Handed to a tunnel, it waits for the underlay's next hop.
    if case.last.event.kind == EventKind::Transmit {
        let peer = super::tunnel::peer_by(state, case.full_states(), hop.device, address)?;
        hop = *state.route(&RouteQuery::to(peer)).next_hops().first()?;
        address = hop.gateway.unwrap_or(peer);
    }
    let device = state.link(hop.device)?;
    let cache = if address.is_ipv6() { "ndisc_cache.table_fulls" } else { "arp_cache.table_fulls" };
    let entry = |state: &'_ Snapshot| {
        let entry =
            state.neighbours.iter().find(|entry| (entry.device, entry.address) == (hop.device, address));
        entry.map(|entry| matches!(entry.state.as_str(), "failed" | "incomplete"))
    };
    let no_room = case.site.is_some_and(|site| site.reason() == Some("NEIGH_CREATEFAIL"));
    if no_room
        || (case.site.is_some()
            && case.rise(&[cache]) > 0
            && case.full_states().next().and_then(entry).is_none())
    {
        return Some(table_full(case, evidence, address.is_ipv6()));
    }
    let told = case.icmp_error().is_some_and(|error| error.kind() == IcmpErrorKind::HostUnreachable);
    if !named && !told && !case.full_states().any(|state| entry(state) == Some(true)) {
        return None;
    }
    let question = if address.is_ipv6() { "neighbour solicitations" } else { "ARP" };
    let is_local_bridge = device.kind.as_deref() == Some("bridge")
        && state.links.iter().all(|it| it.master != Some(device.index) || it.to_pod);
    // An address behind the node's own bridge or veth is not the node's.
    let who = match case.context.objects.pod_at(address) {
        Some(pod) => format!("the pod {} ({address})", pod.name),
        None if is_local_bridge || device.to_pod => address.to_string(),
        None => case.label(address),
    };
    let what = format!("{who} does not answer {question} on {}", device.name);
    let finding = Finding::new(Cause::Neighbour, evidence, what).dropped().noting(
        hop.gateway
            .map(|gateway| format!("{gateway} is the next hop to {}.", query.dst))
            .filter(|_| address != query.dst),
    );
    Some(match () {
        () if device.tunnel.is_some() => finding
            .because("A tunnel does not learn its neighbours. The network plugin writes a permanent entry for each node, and this one is missing.")
            .fix_advice(format!("Restart the network plugin's pod on {}, so that it writes the entry again.", case.node.name)),
        () if is_local_bridge && cluster::members(case).member(&case.node.name).is_some_and(|it| !case.in_pod() && it.is_foreign_bridge(device)) => finding
            .because(format!("{} is a bridge inside {}, and its subnet contains that address.", device.name, case.node.name))
            .fix_advice(format!("If {address} is outside the node, the networks overlap. {}", move_subnet(device))),
        () if device.to_pod || state.links.iter().any(|port| port.to_pod && port.master == Some(device.index)) => {
            finding.fix_advice(format!("Check whether a running pod still has {address}, and whether its device is up."))
        }
        () => finding.fix_advice(format!("Check whether {address} is up, and on the same link or VLAN as {}.", device.name)),
    })
}

fn table_full(case: &Case<'_>, evidence: Evidence, ipv6: bool) -> Finding {
    let name = format!("net.{}.neigh.default.gc_thresh3", if ipv6 { "ipv6" } else { "ipv4" });
    let full = case.node.full_before(case.node.netns, case.node.until);
    let finding = Finding::new(Cause::Neighbour, evidence, "the neighbour table is full");
    match full.and_then(|state| state.sysctl(&name)) {
        Some(limit) => finding
            .because(format!("{name} is {limit}, for the node and all its pods together."))
            .fix_command(
                &case.node.name,
                ["sysctl", "-w", &format!("{name}={}", limit.saturating_mul(4).max(8192))],
            ),
        None => finding.fix_advice(format!("Raise {name}, which limits the node and all its pods together.")),
    }
}
