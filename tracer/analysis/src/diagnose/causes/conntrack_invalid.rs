//! `conntrack_invalid`: conntrack did not recognise a reply as part of its connection, so it missed reverse NAT. Where
//! a rule drops such packets instead, `rule` finds it.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::{Body, Direction, Fate, TcpFlags};
use crate::{Change, Command, Finding, Fix, Location};
use podpath_recording::Proto;
use podpath_recording::Snapshot;

const LIBERAL: &str = "net.netfilter.nf_conntrack_tcp_be_liberal";
const LOOSE: &str = "net.netfilter.nf_conntrack_tcp_loose";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let (requested, seen) = (case.flow.tuple(), case.last.packet.tuple);
    let at_client = case.trail.fate == Fate::Arrived || case.dropped_for_no_socket().is_some();
    let reset_it = case
        .flow
        .sent(Direction::Request)
        .any(|step| step.packet.is_reset() && step.packet.tuple == seen.reversed());
    let untranslated = case.direction == Direction::Reply
        && seen.source() != requested.destination()
        && case.last.packet.tunnel.is_none();
    if !(untranslated && at_client) || case.is_in_transit() {
        return None;
    }
    if let Some(finding) = bridged_past_nat(case) {
        return Some(finding);
    }
    if requested.proto != Proto::TCP || !reset_it {
        return None;
    }
    let (backend, service) = (seen.source(), requested.destination());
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
            .because(format!("The client never connected to {backend}, so it answered with a reset, and the server closed the real connection."))
            .fix(be_liberal(Location::node(&node.name), node.full_near(node.netns, case.last.event.time).map(AsRef::as_ref), &[(LIBERAL, 1)])),
        false => finding
            .because(format!("{} translated the request, and the reply did not go back through it.", node.name))
            .fix_advice("Masquerade this traffic, so that replies return through the same node."),
    })
}

/// Between two pods on one bridge, a reply passes conntrack only if the bridge hands its packets to netfilter.
fn bridged_past_nat(case: &Case<'_>) -> Option<Finding> {
    let (node, seen) = (case.node, case.last.packet.tuple);
    let bridge_of = |address| {
        let veth = node.at(node.netns_of(address)?, case.last.event.time)?.host_device?;
        node.link(
            node.netns,
            node.link(node.netns, veth, case.last.event.time)?.master?,
            case.last.event.time,
        )
    };
    let bridge =
        bridge_of(seen.src).filter(|&bridge| Some(bridge.index) == bridge_of(seen.dst).map(|it| it.index))?;
    let name = format!("net.bridge.bridge-nf-call-ip{}tables", if seen.dst.is_ipv6() { "6" } else { "" });
    let time = case.trail.last_hop().since;
    let setting = node.full_near(node.netns, time)?.sysctl(&name);
    let (backend, service) = (seen.source(), case.flow.tuple().destination());
    let what = format!(
        "{} forwarded the reply from {backend} without reverse NAT, because netfilter does not see it",
        bridge.name
    );
    let finding = Finding::new(Cause::ConntrackInvalid, Evidence::Inferred, what).dropped().because(format!(
        "The client connected to {service}, and does not accept a reply from another address."
    ));
    let enable = ["sysctl".to_owned(), "-w".to_owned(), format!("{name}=1")];
    match setting {
        Some(0) => Some(
            finding
                .because(format!("{name} is 0."))
                .fix(Fix::on_node(&node.name, enable).making(Change::sysctl(&name, 1))),
        ),
        Some(_) => None,
        None => Some(
            finding.because("The module br_netfilter is not loaded.").fix(
                Fix::command(
                    Location::node(&node.name),
                    Command::new(["modprobe", "br_netfilter"]).and(Command::new(enable)),
                )
                .making(Change::sysctl(&name, 1)),
            ),
        ),
    }
}

/// The model does not follow TCP's window, so no trial can test these settings.
fn be_liberal(location: Location, state: Option<&Snapshot>, settings: &[(&str, i64)]) -> Fix {
    match Fix::sysctls(location, state, settings) {
        Some(fix) => Fix { changes: Vec::new(), ..fix },
        None => Fix::advice(format!(
            "{LIBERAL} is already 1, so the window is not the cause. Look for what clears conntrack entries, or \
             exempts one direction from tracking."
        )),
    }
}

/// The fix where a rule dropped the packet for being invalid.
pub fn fix_for_drop(case: &Case<'_>, finding: Finding) -> Finding {
    let here = |direction: Direction| {
        case.flow
            .sent(direction)
            .any(|step| (step.node, step.event.netns) == (case.last.node, case.last.event.netns))
    };
    if !here(case.direction.opposite()) {
        return finding
            .because(format!("{} recorded no packet of the other direction.", case.node.name))
            .fix_advice("Route both directions through the same node, or exempt this traffic from connection tracking.");
    }
    let strict = case.full_states().any(|state| state.sysctl(LOOSE) == Some(0));
    match case.last.packet.body {
        Body::Tcp { flags, .. } if !flags.has(TcpFlags::SYN) && strict => finding
            .because(format!(
                "{LOOSE} is 0, so conntrack does not resume tracking a connection whose entry is gone."
            ))
            .fix(be_liberal(case.location(), case.full_states().next(), &[(LOOSE, 1), (LIBERAL, 1)])),
        Body::Tcp { flags, .. } if !flags.has(TcpFlags::SYN) => {
            finding.fix(be_liberal(case.location(), case.full_states().next(), &[(LIBERAL, 1)]))
        }
        _ => finding
            .fix_advice("Look for what clears conntrack entries, or exempts one direction from tracking."),
    }
}
