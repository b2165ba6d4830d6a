//! The verdict where the recordings do not show a packet's end: what is missing, and what to run next.

use std::net::IpAddr;

use super::failed::is_complete;
use super::{destination_node, subject, with_finding};
use crate::diagnose::case::Case;
use crate::diagnose::crossing::Doubt;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate};
use crate::recording::Proto;

const NARROWER: &str = "Trace again with a narrower filter, such as --to ADDRESS:PORT.";

/// The packet left a node, and no recording can say whether it arrived.
pub fn beyond(case: &Case<'_>, doubt: &Doubt, finding: Option<Finding>) -> Verdict {
    let crossing = case.departure();
    let next = crossing.map_or(case.last.outermost().dst, |crossing| crossing.next_address());
    let named = crossing.and_then(|crossing| crossing.far()).map(|far| far.name().to_owned());
    let named = named
        .or_else(|| case.scene.node_name(next, case.moment()))
        .or_else(|| destination_node(case.scene, case.flow, case.trail));
    let far = named.map_or_else(|| next.to_string(), |name| format!("{name} ({next})"));
    let (gap, advice) = match doubt {
        Doubt::NotRecorded => ("which was not recorded".to_owned(), record_next(case, next)),
        Doubt::Filtered => ("whose trace did not watch this packet".to_owned(), record_next(case, next)),
        Doubt::Partial => {
            ("whose recording leaves out what did not fail there".to_owned(), record_next(case, next))
        }
        Doubt::NotThen => ("which was not being traced at that time".to_owned(), record_next(case, next)),
        Doubt::EventsLost(node) => {
            (format!("and {node} lost events that could show what became of it"), NARROWER.to_owned())
        }
        Doubt::Skipped => (
            "whose trace left out part of this busy flow".to_owned(),
            "Trace again while the flow is slower.".to_owned(),
        ),
    };
    let wrapped =
        case.last.packet.tunnel.map_or_else(String::new, |tunnel| format!(" in {}", words::tunnel(&tunnel)));
    let summary =
        format!("{} left {}{wrapped} for {far}, {gap}.", subject(case.flow, case.direction), case.node.name);
    let sent = case.trail.attempts.len();
    let repeated = (sent > 1 && case.flow.tuple().proto == Proto::TCP)
        .then(|| "It was sent more than once, with no answer.".to_owned());
    conclude(case, summary, finding, repeated, advice)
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
            format!("Trace {node} for longer, with --hooks, and run `podpath doctor` there."),
        ),
        false => conclude(
            case,
            summary,
            None,
            Some(format!("{node} lost events at that time.")),
            NARROWER.to_owned(),
        ),
    }
}

/// What a cause found in the nodes' state is worth telling, as a suspicion.
fn conclude(
    case: &Case<'_>,
    summary: String,
    finding: Option<Finding>,
    note: Option<String>,
    advice: String,
) -> Verdict {
    let mut verdict = match finding {
        Some(mut finding) => {
            finding.why.insert(0, format!("A likely cause{}.", finding.clause()));
            finding.evidence = Evidence::Inferred;
            with_finding(Outcome::Unknown, summary, finding)
        }
        None => Verdict::new(Outcome::Unknown, Evidence::Observed, summary),
    };
    verdict.why.extend(note);
    verdict.fix.get_or_insert(advice);
    Verdict { node: Some(case.node.name.clone()), ..verdict }
}

pub fn record_next(case: &Case<'_>, node: IpAddr) -> String {
    let tuple = case.last.packet.tuple;
    let server =
        words::destination(if case.direction == Direction::Request { tuple } else { tuple.reversed() });
    let command = words::command(["podpath", "trace", "--to", &server, "-w", "FILE"]);
    format!("Run `{command}` on {} at the same time, and report on both files.", case.label(node))
}
