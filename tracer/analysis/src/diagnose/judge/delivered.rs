//! The verdict on a flow that got through, with whatever was odd on the way.

use super::{destination_node, moment, subject};
use crate::diagnose::case::Case;
use crate::diagnose::context::Context;
use crate::diagnose::progress::{Delivery, Failure};
use crate::diagnose::{Evidence, Outcome, Remark, Verdict, causes};
use crate::path::{Direction, Fate, Flow, Trail};

pub fn verdict(
    context: Context<'_>,
    flow: &Flow<'_>,
    delivery: &Delivery<'_>,
    [request, reply]: &[Option<Trail<'_>>; 2],
) -> Verdict {
    let origin = |trail: &Trail<'_>| {
        let first = trail.first();
        match flow.enters(first) {
            true => context.node_name(first.packet.tuple.src, moment(first)),
            false => Some(flow.node(first.node).name.clone()),
        }
    };
    let server = request
        .as_ref()
        .and_then(|trail| destination_node(context, flow, trail))
        .or_else(|| origin(reply.as_ref()?));
    let client = request.as_ref().and_then(origin);
    // Between pods another node is the rule. A node that means to probe itself needs to be told.
    let between_hosts = request.as_ref().is_some_and(|trail| {
        [trail.first(), trail.last()]
            .iter()
            .all(|step| step.event.netns == flow.node(step.node).netns && !flow.is_captured(step))
    });
    let remote =
        client.as_ref().zip(server.as_ref()).filter(|(client, server)| between_hosts && client != server);
    let end = match (&server, remote, reply) {
        (_, Some((client, server)), Some(_)) => {
            format!(" from {client}, and answered by another node, {server}")
        }
        (Some(server), _, Some(_)) => format!(" and answered on {server}"),
        (Some(server), _, None) => format!(" on {server}"),
        (None, _, Some(_)) => " and answered".to_owned(),
        (None, _, None) => String::new(),
    };
    let setback =
        delivery.setback.as_ref().map(|failure| (Remark::RecoveredLoss, setback(context, flow, failure)));
    let ending = delivery.remark.and_then(|remark| Some((remark, how_it_ended(remark)?.to_owned())));
    let mut remarks: Vec<(Remark, String)> = setback.into_iter().chain(ending).collect();
    let mut summary = format!("{} was delivered{end}.", subject(flow, Direction::Request));
    for (_, text) in &remarks {
        summary += &format!(" {text}");
    }
    let other_node = request.as_ref().and_then(|request| other_node_answered(flow, request));
    remarks.extend(other_node.map(|text| (Remark::OtherNodeAnswered, text)));
    let (remarks, why) = remarks.into_iter().unzip();
    Verdict { node: server, why, remarks, ..Verdict::new(Outcome::Delivered, Evidence::Observed, summary) }
}

fn how_it_ended(remark: Remark) -> Option<&'static str> {
    Some(match remark {
        Remark::ServerSilent => {
            "The server was silent after the client's last few bytes, and the client closed a second or more later. \
             The network is not at fault."
        }
        Remark::ResetWhileIdle => "The server later reset the idle connection, with no request waiting.",
        Remark::ClosedWithoutAnswer => {
            "The server took the client's data, and closed the connection without an answer."
        }
        Remark::ClosedInTlsHandshake => {
            "The client closed right after the server's first answer, as it does when TLS fails: check the dates, names \
             and CA of the server's certificate."
        }
        Remark::RecoveredLoss | Remark::OtherNodeAnswered => return None,
    })
}

fn setback(context: Context<'_>, flow: &Flow<'_>, failure: &Failure<'_>) -> String {
    let case = Case::new(context, flow, failure);
    let cause = causes::find(&case).unwrap_or_else(|| causes::other::explain(&case));
    let what = if failure.trail.fate == Fate::Left { "was lost after" } else { "was dropped on" };
    let side = if failure.direction == Direction::Request { "request" } else { "reply" };
    format!(
        "A {side} packet {what} {}{}. A retransmission then got through.",
        case.node.name,
        cause.what.suffix()
    )
}

/// A node's probe of its own server passes just as well when it was given another node's address.
fn other_node_answered(flow: &Flow<'_>, request: &Trail<'_>) -> Option<String> {
    let (first, last, tuple) = (request.first(), request.last(), flow.tuple());
    let (client, server) = (flow.node(first.node), flow.node(last.node));
    let between_hosts =
        first.event.netns == client.netns && last.event.netns == server.netns && !flow.enters(first);
    if !between_hosts || client.name == server.name || request.fate != Fate::Arrived {
        return None;
    }
    let state = client.full_before(client.netns, first.event.time)?;
    let has_port =
        state.listeners.iter().any(|listener| (listener.proto, listener.port) == (tuple.proto, tuple.dport));
    has_port.then(|| {
        format!(
            "Another node answered: {} is {}'s address. {}'s own server on port {} was not asked.",
            tuple.dst, server.name, client.name, tuple.dport
        )
    })
}
