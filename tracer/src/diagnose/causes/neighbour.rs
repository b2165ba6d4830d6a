//! `neighbour`: the next hop's MAC address could not be learned, is out of date, or there was no room to keep it.

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Complaint, Fate};
use crate::recording::{EventKind, RouteQuery, Snapshot};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    unresolved(case).or_else(|| stale(case))
}

/// The sender has a MAC address for the next hop, but not the one that it has now.
fn stale(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["OTHERHOST"], &["ip_rcv", "ip6_rcv", "ipv6_rcv"])?;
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
    let mend = ["ip", "neighbour", "del", &address, "dev", &state.link(entry.device)?.name];
    Some(match netns == sender.netns {
        true => finding.mended_by(&sender.name, mend),
        false => {
            finding.advising(format!("In the sending pod's network namespace, run: {}", words::command(mend)))
        }
    })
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
    let told = case.complaint().is_some_and(|error| error.complaint() == Complaint::HostUnreachable);
    if !named && !told && !case.full_states().any(|state| entry(state) == Some(true)) {
        return None;
    }
    let question = if address.is_ipv6() { "neighbour solicitations" } else { "ARP" };
    let what = format!("{} does not answer {question} on {}", case.label(address), device.name);
    let finding = Finding::new(Cause::Neighbour, evidence, what).dropped().noting(
        hop.gateway
            .map(|gateway| format!("{gateway} is the next hop to {}.", query.dst))
            .filter(|_| address != query.dst),
    );
    Some(match () {
        () if device.tunnel.is_some() => finding
            .because("A tunnel's neighbours are not learned: the network plugin writes a permanent entry for each node, and this one is missing.")
            .advising(format!("Restart the network plugin's pod on {}, so that it writes the entry again.", case.node.name)),
        () if device.to_pod || state.links.iter().any(|port| port.to_pod && port.master == Some(device.index)) => {
            finding.advising(format!("See whether a running pod still has {address}, and whether its device is up."))
        }
        () => finding.advising(format!("See whether {address} is up, and on the same link or VLAN as {}.", device.name)),
    })
}

fn table_full(case: &Case<'_>, evidence: Evidence, ipv6: bool) -> Finding {
    let name = format!("net.{}.neigh.default.gc_thresh3", if ipv6 { "ipv6" } else { "ipv4" });
    let full = case.node.full_before(case.node.netns, case.node.until);
    let finding = Finding::new(Cause::Neighbour, evidence, "the neighbour table is full");
    match full.and_then(|state| state.sysctl(&name)) {
        Some(limit) => {
            finding.because(format!("{name} is {limit}, for the node and all its pods together.")).mended_by(
                &case.node.name,
                ["sysctl", "-w", &format!("{name}={}", limit.saturating_mul(4).max(8192))],
            )
        }
        None => finding.advising(format!("Raise {name}, which limits the node and all its pods together.")),
    }
}
