//! `conntrack_stale`: an old conntrack entry still steers a UDP flow where the rules no longer would. The packet
//! then fails for another reason, on this node or another, but the entry is what to fix.

use std::sync::Arc;

use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::Direction;
use podpath_netfilter::{Query, Way};
use podpath_recording::{EventKind, Proto, Snapshot};

/// `IPS_CONFIRMED`: the entry made it into the table.
const CONFIRMED: u32 = 1 << 3;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    if case.direction != Direction::Request || case.flow.tuple().proto == Proto::TCP {
        return None;
    }
    let requested = case.flow.tuple().destination();
    let (step, entry) = case.trail.steps().find_map(|step| {
        let on_node = step.event.netns == case.flow.node(step.node).netns && step.packet.tunnel.is_none();
        let entry = step
            .entry()
            .filter(|entry| entry.status & CONFIRMED != 0 && entry.original.destination() == requested);
        Some((step, entry.filter(|_| on_node)?))
    })?;
    let node = case.flow.node(step.node);
    let time = step.event.time;
    let snapshot = node.full_near(node.netns, time)?;
    // IPVS picks the backend by a table of its own, and no rule leads there.
    if snapshot.virtual_server(entry.original).is_some() {
        return None;
    }
    let entered = case.trail.steps().filter(|other| {
        (other.node, other.event.netns, other.event.kind) == (step.node, node.netns, EventKind::Receive)
            && other.event.time <= time
    });
    let input = entered.last().and_then(|other| node.device(&other.event)).map(|link| link.name.as_str());
    let way = if input.is_some() { Way::Received } else { Way::FromNode };
    let destinations = |snapshot: &Arc<Snapshot>| {
        let query = Query { input, host: Some(snapshot), ..Query::new(entry.original, way) };
        case.context.rulesets.of(snapshot)?.destinations(&query)
    };
    let (today, pinned) = (destinations(snapshot)?, entry.reply.source());
    if today.contains(&pinned) {
        return None;
    }
    // Rules that were read only after the packet may have changed since it was sent.
    let earlier = node.full_before(node.netns, time).and_then(destinations);
    let evidence = if earlier.is_some_and(|then| !then.contains(&pinned)) {
        Evidence::Replayed
    } else {
        Evidence::Inferred
    };
    let what = match pinned == requested {
        true => format!("an old conntrack entry prevents the translation of {requested} to a backend"),
        false => format!(
            "an old conntrack entry still sends {requested} to {pinned}, which is no longer its backend"
        ),
    };
    let backends: Vec<String> =
        today.iter().filter(|&&backend| backend != requested).map(ToString::to_string).collect();
    let rules = match backends.is_empty() {
        true => "The rules now have no backend for it.".to_owned(),
        false => format!("The rules now send new flows to {}.", backends.join(" or ")),
    };
    let family = if requested.is_ipv6() { "ipv6" } else { "ipv4" };
    let (proto, service, backend) =
        (entry.original.proto.to_string(), requested.ip().to_string(), pinned.ip().to_string());
    let finding = Finding::new(Cause::ConntrackStale, evidence, what)
        .because(rules)
        .noting((case.node.name != node.name).then(|| format!("The packet was last seen on {}, but the entry is on {}.", case.node.name, node.name)))
        .because("NAT is decided once for a flow, and a client that keeps sending from one port keeps the entry alive.")
        .fix_command(&node.name, ["conntrack", "-D", "-f", family, "-p", &proto, "--orig-dst", &service, "--reply-src", &backend]);
    Some(Finding { node: Some(node.name.clone()), ..finding.dropped() })
}
