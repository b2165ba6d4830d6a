//! `conntrack_invalid`: conntrack did not take a reply for part of its connection, so it missed reverse NAT. Where
//! a rule drops such packets instead, `rule` finds it.

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::{Body, Direction, Fate, TcpFlags};
use crate::recording::Proto;

const LIBERAL: &str = "net.netfilter.nf_conntrack_tcp_be_liberal";
const LOOSE: &str = "net.netfilter.nf_conntrack_tcp_loose";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let (dialled, seen) = (case.flow.tuple(), case.last.packet.tuple);
    let at_client = case.trail.fate == Fate::Arrived || case.dropped_by(&["NO_SOCKET"], &["tcp_v"]).is_some();
    let reset_it = case
        .flow
        .sent(Direction::Request)
        .any(|step| step.packet.is_reset() && step.packet.tuple == seen.reversed());
    let untranslated = case.direction == Direction::Reply
        && seen.source() != dialled.destination()
        && case.last.packet.tunnel.is_none();
    if dialled.proto != Proto::TCP || !(untranslated && at_client && reset_it) || case.is_in_transit() {
        return None;
    }
    let (backend, service) = (seen.source(), dialled.destination());
    let translator = case.flow.steps.iter().find(|step| {
        step.entry().is_some_and(|entry| entry.original.destination() == service && entry.translates())
    });
    let node = translator.map_or(case.node, |step| case.flow.node(step.node));
    let passed = case.trail.steps().any(|step| case.flow.node(step.node).name == node.name);
    let told = case.flow.sent(Direction::Reply).any(|step| step.packet.is_reset());
    let what = format!(
        "a reply from {backend} was not translated back to {service}, and the client's stack reset the connection"
    );
    let finding = Finding {
        node: Some(node.name.clone()),
        outcome: Some(if told { Outcome::Refused } else { Outcome::Dropped }),
        ..Finding::new(Cause::ConntrackInvalid, Evidence::Inferred, what)
    };
    Some(match passed {
        true => finding
            .because("Conntrack marks a packet INVALID when it is outside the TCP window that it has tracked, and NAT skips such packets.")
            .because(format!("The client never dialled {backend}, so it answered with a reset, which the server took for the connection's own."))
            .mended_by(&node.name, ["sysctl", "-w", &format!("{LIBERAL}=1")]),
        false => finding
            .because(format!("{} translated the request, and the reply did not go back through it.", node.name))
            .advising("Masquerade this traffic, so that replies take the same way back."),
    })
}

/// The fix where a rule dropped the packet for being invalid.
pub fn mend_drop(case: &Case<'_>, finding: Finding) -> Finding {
    let here = |direction: Direction| {
        case.flow
            .sent(direction)
            .any(|step| (step.node, step.event.netns) == (case.last.node, case.last.event.netns))
    };
    if !here(case.direction.opposite()) {
        return finding
            .because(format!("{} recorded no packet of the other direction.", case.node.name))
            .advising("Route both directions through the same node, or exempt this traffic from connection tracking.");
    }
    let strict = case.full_states().any(|state| state.sysctl(LOOSE) == Some(0));
    match case.last.packet.body {
        Body::Tcp { flags, .. } if !flags.has(TcpFlags::SYN) && strict => finding
            .because(format!(
                "{LOOSE} is 0, so conntrack does not pick up a connection that it has forgotten."
            ))
            .mended_here(case, ["sysctl", "-w", &format!("{LOOSE}=1"), &format!("{LIBERAL}=1")]),
        Body::Tcp { flags, .. } if !flags.has(TcpFlags::SYN) => {
            finding.mended_here(case, ["sysctl", "-w", &format!("{LIBERAL}=1")])
        }
        _ => finding
            .advising("Look for what clears conntrack entries, or exempts one direction from tracking."),
    }
}
