//! The verdict on an open connection that a reset cut off.

use super::{moment, subject, with_finding};
use crate::diagnose::causes::reset as cause;
use crate::diagnose::context::Context;
use crate::diagnose::progress::{Reset, Resetter, Waiting};
use crate::diagnose::steering::{Peer, peer};
use crate::diagnose::{Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate, Flow};
use crate::{Command, Fix, Location};

pub fn verdict(context: Context<'_>, flow: &Flow<'_>, reset: &Reset<'_>) -> Verdict {
    let (first, request) = (reset.trail.first(), subject(flow, Direction::Request));
    let when = when(reset.waiting);
    let told = match (first.direction, reset.trail.fate) {
        (Direction::Request, _) => format!("The server got a TCP reset {when}."),
        (Direction::Reply, Fate::Arrived) => format!("The client got a TCP reset {when}."),
        (Direction::Reply, _) => {
            format!("A TCP reset was sent {when}. No recording shows that it reached the client.")
        }
    };
    let verdict = match cause::explain(context, flow, reset) {
        Some(mut finding) => {
            let place = finding
                .node
                .as_ref()
                .filter(|_| matches!(reset.by, Resetter::Server | Resetter::OtherHost(_)));
            let place = place.map_or_else(String::new, |node| format!(" on {node}"));
            let summary = format!("{request} was reset{place}{}.", finding.what.suffix());
            finding.why.insert(0, told);
            Verdict { node: finding.node.clone(), ..with_finding(Outcome::Refused, summary, finding) }
        }
        None => {
            let server = first.packet.tuple.src;
            let node = context.node_name(server, moment(first));
            let trace = Command::new([
                "podpath",
                "trace",
                "--to",
                &words::destination(first.packet.tuple.reversed()),
                "-w",
                "FILE",
            ]);
            let advice = match peer(&context, server, moment(first)) {
                Peer::Node => Fix::next_step(
                    "Read the server's log, and trace its node too to learn who sent the reset.",
                )
                .with_command(Location::Node { node: node.clone() }, trace),
                Peer::Outside | Peer::Unsure => Fix::next_step(format!(
                    "Ask the owner of {server} what the server's log says, and whether a load balancer or firewall on the \
                     way resets connections."
                )),
            };
            Verdict {
                why: vec![
                    told,
                    "It came from outside the recordings: from the server, or from something on the way."
                        .to_owned(),
                ],
                fix: Some(advice),
                node,
                ..Verdict::new(
                    Outcome::Refused,
                    Evidence::Observed,
                    format!("{request} was reset from {}.", context.label(server, moment(first))),
                )
            }
        }
    };
    Verdict { direction: Some(Direction::Request), ..verdict }
}

pub fn when(waiting: Waiting) -> &'static str {
    match waiting {
        Waiting::FirstByte => "right after the handshake",
        Waiting::Request => "while the client waited for its answer",
        Waiting::Answer => "while the server was answering",
        Waiting::Nothing => "while no request was waiting",
    }
}
