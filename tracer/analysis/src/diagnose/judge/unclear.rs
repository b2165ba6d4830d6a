//! The verdict on a flow whose packets fit a healthy conversation as well as a failed one.

use super::{destination_node, subject};
use crate::Fix;
use crate::diagnose::context::Context;
use crate::diagnose::progress::Doubt;
use crate::diagnose::{Cause, Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Flow, Trail};

const ASK_THE_CLIENT: &str = "Read the client's log to learn whether it got what it wanted.";

pub fn verdict(context: Context<'_>, flow: &Flow<'_>, doubt: Doubt, request: Option<&Trail<'_>>) -> Verdict {
    let direction = match doubt {
        Doubt::CloseNotSeen(direction) | Doubt::Skipped(direction) => direction,
        _ => Direction::Request,
    };
    let (what, why, cause, advice) = match doubt {
        Doubt::StillWaiting(waited) => (
            format!(
                "was still waiting for the server after {}, when the recording ends",
                words::seconds(waited)
            ),
            "A long poll looks like this, and so does a server that is slow or stuck.",
            Some(Cause::Application),
            "Trace for longer, until the client gets its answer or gives up.",
        ),
        Doubt::OneWayNotClosed => (
            "arrived, and the server neither answered nor closed the connection after the client did"
                .to_owned(),
            "The client sent several messages without waiting, so it may want no answer. The server may also be stuck.",
            Some(Cause::Application),
            "Check that the server reads what it is sent.",
        ),
        Doubt::SlowThenClosed(waited) => (
            format!(
                "was delayed by {}, and the client closed before all data had arrived",
                words::seconds(waited)
            ),
            "The client may have given up, or may no longer have wanted the rest.",
            None,
            ASK_THE_CLIENT,
        ),
        Doubt::CloseNotSeen(_) => (
            "arrived, but the FIN that ends it was sent several times and never acknowledged".to_owned(),
            "That is a failure only if the other end waits for the end of the stream.",
            None,
            ASK_THE_CLIENT,
        ),
        Doubt::ResetAfterAnswer => (
            "got a short answer, and then a reset from the server".to_owned(),
            "Some servers close this way after a whole answer. A client that reads on gets ECONNRESET.",
            Some(Cause::Application),
            ASK_THE_CLIENT,
        ),
        Doubt::Skipped(_) => (
            "may have lost datagrams: the path loses packets, and the trace skipped part of this busy flow"
                .to_owned(),
            "The report's table of paths gives the loss between these nodes.",
            Some(Cause::PacketLoss),
            "Trace again while the flow is slower.",
        ),
    };
    Verdict {
        cause,
        node: request.and_then(|trail| destination_node(context, flow, trail)),
        direction: Some(direction),
        why: vec![why.to_owned()],
        fix: Some(Fix::next_step(advice)),
        ..Verdict::new(Outcome::Unknown, Evidence::Inferred, format!("{} {what}.", subject(flow, direction)))
    }
}
