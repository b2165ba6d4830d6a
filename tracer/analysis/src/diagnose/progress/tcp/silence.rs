//! The client spoke last, and got no answer. It may have given up on the server, may still wait, or may want none.

use std::time::Duration;

use super::connection::{Connection, GIVE_UP, MAX_GOODBYE};
use super::handshake::too_late;
use crate::diagnose::Remark;
use crate::diagnose::progress::{ANSWER_TIMEOUT, Delivery, Doubt, Progress, Silence};
use crate::path::Direction::{Reply, Request};
use crate::path::{Step, Trail, seq_after};

/// Data after such a pause is a message of its own, and not the rest of the one before.
const PAUSE: Duration = Duration::from_millis(100);

pub fn find<'a>(connection: &Connection<'a, '_>) -> Option<Progress<'a>> {
    let flow = connection.flow;
    let request = connection.last_request().filter(|request| !connection.took_answer_to(request))?;
    let (seq, end) = request.packet.content()?;
    let leg = request.leg;
    if let Some(progress) = not_reading(connection, request) {
        return Some(progress);
    }
    let node = flow.node(request.node);
    let until = connection.closed.map_or(node.until, |closed| connection.time_on(request.node, closed));
    let waited = until.since(request.event.time);
    let server_left =
        |step: &Step| step.event.time <= until && (step.packet.is_fin() || step.packet.is_reset());
    if waited < GIVE_UP || flow.on_leg(Reply, leg).any(server_left) {
        return None;
    }
    let answer = connection.answer_to(request);
    let answered_before = connection.server_spoke_before(request);
    let messages = unanswered_messages(connection, request);
    let Some(left) = connection.left() else {
        let is_first_request =
            connection.closed.is_none() && answer.is_none() && !answered_before && messages == 1;
        let is_whole = connection.first_byte(Reply).is_some() && waited >= ANSWER_TIMEOUT;
        return (is_first_request && is_whole).then_some(Progress::Unclear(Doubt::StillWaiting(waited)));
    };
    let is_complete = flow.nodes().iter().all(|&id| {
        let [from, to] = [request, left].map(|step| connection.time_on(id, step));
        !flow.node(id).lost_during(from, to, ANSWER_TIMEOUT)
    });
    if !is_complete {
        return Some(Progress::Unclear(Doubt::StillWaiting(waited)));
    }
    let mut taken = flow.sent(Reply).filter(|step| step.packet.ack().is_some_and(|ack| !seq_after(end, ack)));
    let was_taken = taken.clone().next().is_some();
    let server_had_time = taken.any(|taken| connection.between(taken, left) >= waited / 2)
        && answer.is_none_or(|answer| connection.between(request, answer) >= waited / 2);
    if !server_had_time {
        return (answer.is_some() || (was_taken && messages == 1))
            .then(|| too_late(connection.observed, waited));
    }
    if answer.is_none() && messages > 1 {
        let closed_too = left.packet.is_fin() && flow.sent(Reply).any(|step| step.packet.is_fin());
        return (!closed_too).then_some(Progress::Unclear(Doubt::OneWayNotClosed));
    }
    if answer.is_none() && answered_before && is_acknowledgement(connection, request) {
        return Some(Progress::Delivered(Delivery { setback: None, remark: Some(Remark::ServerSilent) }));
    }
    let trail = Trail::of(flow, Request, |step| step.packet.carries(seq))?;
    Some(Progress::Silent { trail, waited, silence: Silence::GaveUp { answered_before } })
}

/// A client that sends message after message with no answer between them, as a log shipper does, expects none.
fn unanswered_messages(connection: &Connection<'_, '_>, last: &Step) -> usize {
    let (mut messages, mut highest, mut previous) = (0, None::<u32>, None::<&Step>);
    for step in
        connection.flow.steps.iter().filter(|step| step.leg == last.leg && step.event.time <= last.event.time)
    {
        let end = step.packet.content().map(|(_, end)| end).filter(|_| step.direction == Request);
        if let Some(end) =
            end.filter(|&end| step.packet.payload > 0 && highest.is_none_or(|it| seq_after(end, it)))
        {
            let after_pause = previous.is_some_and(|it| step.event.time.since(it.event.time) >= PAUSE)
                && step.event.skipped == 0;
            messages += usize::from(step.packet.ack() == last.packet.ack() && (messages == 0 || after_pause));
            highest = Some(end);
        }
        previous = Some(step);
    }
    messages.max(1)
}

/// HTTP/2 and others confirm the server's data at once with a few bytes, and then may be idle.
fn is_acknowledgement(connection: &Connection<'_, '_>, request: &Step) -> bool {
    let is_earlier_data = |step: &&Step| step.packet.payload > 0 && step.event.time <= request.event.time;
    let heard = connection.flow.on_leg(Reply, request.leg).rfind(is_earlier_data);
    let size = |heard: &Step| Some(request.packet.content()?.1.wrapping_sub(heard.packet.ack()?));
    heard.is_some_and(|heard| {
        size(heard).is_some_and(|size| size <= MAX_GOODBYE)
            && request.event.time.since(heard.event.time) < PAUSE
    })
}

/// The server's receive window was closed when the client aborted, or when the recording ended.
fn not_reading<'a>(connection: &Connection<'a, '_>, request: &'a Step) -> Option<Progress<'a>> {
    let flow = connection.flow;
    let windows = flow.on_leg(Reply, request.leg).filter(|step| step.packet.ack().is_some());
    let closed_since = windows.rev().take_while(|step| step.packet.window == 0).last()?;
    let aborted = connection.closed.filter(|closed| closed.packet.is_reset());
    let until =
        aborted.map_or(flow.node(request.node).until, |reset| connection.time_on(request.node, reset));
    let waited = Some(until.since(closed_since.event.time)).filter(|&waited| waited >= GIVE_UP)?;
    if aborted.is_none() {
        return connection.closed.is_none().then_some(Progress::Unclear(Doubt::StillWaiting(waited)));
    }
    let (seq, _) = request.packet.content()?;
    let trail = Trail::of(flow, Request, |step| step.packet.carries(seq))?;
    Some(Progress::Silent { trail, waited, silence: Silence::NotReading })
}
