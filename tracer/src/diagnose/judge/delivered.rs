//! The verdict on a flow that got through, with whatever was odd on the way.

use super::{destination_node, moment, subject};
use crate::diagnose::case::Case;
use crate::diagnose::progress::{Delivery, Failure};
use crate::diagnose::scene::Scene;
use crate::diagnose::{Evidence, Outcome, Verdict, causes, words};
use crate::path::{Direction, Fate, Flow, Trail};

pub fn verdict(
    scene: Scene<'_>,
    flow: &Flow<'_>,
    delivery: &Delivery<'_>,
    [request, reply]: &[Option<Trail<'_>>; 2],
) -> Verdict {
    let origin = |trail: &Trail<'_>| {
        let first = trail.first();
        match flow.enters(first) {
            true => scene.node_name(first.packet.tuple.src, moment(first)),
            false => Some(flow.node(first.node).name.clone()),
        }
    };
    let server = request
        .as_ref()
        .and_then(|trail| destination_node(scene, flow, trail))
        .or_else(|| origin(reply.as_ref()?));
    let client = request.as_ref().and_then(origin);
    // Between pods another node is the rule. A node that means to probe itself needs to be told.
    let between_hosts = request.as_ref().is_some_and(|trail| {
        [trail.first(), trail.last()].iter().all(|step| step.event.netns == flow.node(step.node).netns)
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
    let setback = delivery.setback.as_ref().map(|failure| setback(scene, flow, failure));
    let resent = || {
        delivery
            .retransmitted
            .then(|| "A packet had to be sent again, and the retransmission got through.".to_owned())
    };
    let silence = delivery.silence.map(|span| {
        format!(
            "The server was then silent for {}, until the client gave up. The network is not at fault.",
            words::seconds(span)
        )
    });
    let mut why: Vec<String> = setback.or_else(resent).into_iter().chain(silence).collect();
    let summary =
        [format!("{} was delivered{end}.", subject(flow, Direction::Request))].into_iter().chain(why.clone());
    let summary = summary.collect::<Vec<_>>().join(" ");
    why.extend(request.as_ref().and_then(|request| not_its_own(flow, request)));
    Verdict { node: server, why, ..Verdict::new(Outcome::Delivered, Evidence::Observed, summary) }
}

fn setback(scene: Scene<'_>, flow: &Flow<'_>, failure: &Failure<'_>) -> String {
    let case = Case::new(scene, flow, failure);
    let cause = causes::find(&case).unwrap_or_else(|| causes::other::explain(&case));
    let what = if failure.trail.fate == Fate::Left { "was lost after" } else { "was dropped on" };
    let side = if failure.direction == Direction::Request { "request" } else { "reply" };
    format!("A {side} packet {what} {}{}. A retransmission then got through.", case.node.name, cause.clause())
}

/// A node's probe of its own server passes just as well when it was given another node's address.
fn not_its_own(flow: &Flow<'_>, request: &Trail<'_>) -> Option<String> {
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
