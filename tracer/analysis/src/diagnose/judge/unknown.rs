//! The verdict where the recordings do not show a packet's end: what is missing, and what to run next.

use std::net::IpAddr;

use super::failed::is_complete;
use super::{destination_node, subject, with_finding};
use crate::diagnose::case::Case;
use crate::diagnose::steering::{Edge, next_node};
use crate::diagnose::transit::UnknownReason;
use crate::diagnose::{Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate, Flow};
use crate::{Command, Finding, Fix, Location};
use podpath_recording::Proto;

const NARROWER: &str = "Trace again with a narrower filter, such as --to ADDRESS:PORT.";

/// The packet left a node, and no recording can say whether it arrived.
pub fn beyond(case: &Case<'_>, reason: &UnknownReason, finding: Option<Finding>) -> Verdict {
    if let Some(edge) = Edge::of(case) {
        return outside(case, edge, finding);
    }
    let crossing = case.departure();
    let next = next_node(case).unwrap_or(case.last.outermost().dst);
    let named = crossing.and_then(|crossing| crossing.far()).map(|far| far.name().to_owned());
    let named = named
        .or_else(|| case.context.node_name(next, case.moment()))
        .or_else(|| destination_node(case.context, case.flow, case.trail));
    let far = named.map_or_else(|| next.to_string(), |name| format!("{name} ({next})"));
    let (gap, advice) = match reason {
        UnknownReason::NotRecorded => ("which was not recorded".to_owned(), record_next(case, next)),
        UnknownReason::Filtered => {
            ("whose trace filter did not match this packet".to_owned(), record_next(case, next))
        }
        UnknownReason::Partial => {
            ("whose recording has only the flows that failed there".to_owned(), record_next(case, next))
        }
        UnknownReason::NotThen => {
            ("which was not being traced at that time".to_owned(), record_next(case, next))
        }
        UnknownReason::EventsLost(node) => {
            (format!("and {node} lost events that could show what happened to it"), Fix::next_step(NARROWER))
        }
        UnknownReason::Skipped => (
            "whose trace skipped part of this busy flow".to_owned(),
            Fix::next_step("Trace again while the flow is slower."),
        ),
    };
    let wrapped =
        case.last.packet.tunnel.map_or_else(String::new, |tunnel| format!(" in {}", words::tunnel(&tunnel)));
    let summary =
        format!("{} left {}{wrapped} for {far}, {gap}.", subject(case.flow, case.direction), case.node.name);
    conclude(case, summary, finding, repeated(case), advice)
}

/// The packet left the cluster, where no trace can follow it.
fn outside(case: &Case<'_>, edge: Edge, finding: Option<Finding>) -> Verdict {
    let summary = format!("{} {}.", subject(case.flow, case.direction), edge.departure());
    let mut verdict = conclude(case, summary, finding, Some(edge.facts()), edge.next_step());
    verdict.why.extend(repeated(case));
    Verdict { edge: Some(Box::new(edge)), ..verdict }
}

fn repeated(case: &Case<'_>) -> Option<String> {
    (case.trail.attempts.len() > 1 && case.flow.tuple().proto == Proto::TCP)
        .then(|| "It was sent more than once, with no answer.".to_owned())
}

/// The packet's trail ends on a node, with no drop and no cause.
pub fn within(case: &Case<'_>, finding: Option<Finding>) -> Verdict {
    let (subject, node) = (subject(case.flow, case.direction), &case.node.name);
    let device =
        case.node.device(&case.last.event).map_or_else(String::new, |link| format!(" at {}", link.name));
    let summary = match case.trail.fate {
        Fate::Arrived => {
            format!("{subject} reached {node}, and the recording shows neither an answer nor a drop.")
        }
        _ => format!("{subject} was last seen on {node}{device}, and the kernel reported no drop."),
    };
    match is_complete(case) {
        true => conclude(
            case,
            summary,
            finding,
            None,
            Fix::next_step(format!("Trace {node} for longer, with --hooks, and check the node's settings."))
                .with_node_command(node, ["podpath", "doctor"]),
        ),
        false => conclude(
            case,
            summary,
            None,
            Some(format!("{node} lost events at that time.")),
            Fix::next_step(NARROWER),
        ),
    }
}

/// A packet failed, and the recording ends before it shows whether a retransmission got through.
pub fn still_trying(flow: &Flow<'_>, direction: Direction, failed: Verdict) -> Verdict {
    let summary = format!(
        "{} had not got through when the recording ends, but a retransmission may still have.",
        subject(flow, direction)
    );
    let why = [format!("So far: {}", failed.summary)].into_iter().chain(failed.why).collect();
    let fix = Some(Fix::next_step("Trace for longer, until the client gets its answer or gives up."));
    Verdict {
        outcome: Outcome::Unknown,
        evidence: Evidence::Inferred,
        summary,
        clause: None,
        why,
        fix,
        ..failed
    }
}

/// What a cause found in the nodes' state is worth telling, as a suspicion.
fn conclude(
    case: &Case<'_>,
    summary: String,
    finding: Option<Finding>,
    note: Option<String>,
    advice: Fix,
) -> Verdict {
    let mut verdict = match finding {
        Some(mut finding) => {
            finding.why.insert(0, format!("A likely cause: {}.", finding.what.statement()));
            finding.evidence = Evidence::Inferred;
            with_finding(Outcome::Unknown, summary, finding)
        }
        None => Verdict::new(Outcome::Unknown, Evidence::Observed, summary),
    };
    verdict.why.extend(note);
    verdict.fix.get_or_insert(advice);
    Verdict { node: Some(case.node.name.clone()), ..verdict }
}

pub fn record_next(case: &Case<'_>, node: IpAddr) -> Fix {
    let tuple = case.last.packet.tuple;
    let server =
        words::destination(if case.direction == Direction::Request { tuple } else { tuple.reversed() });
    let command = Command::new(["podpath", "trace", "--to", &server, "-w", "FILE"]);
    let location = Location::Node { node: case.context.node_name(node, case.moment()) };
    Fix::next_step(format!("Trace {} at the same time, and report on both files.", case.label(node)))
        .with_command(location, command)
}
