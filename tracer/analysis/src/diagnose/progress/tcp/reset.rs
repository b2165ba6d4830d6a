//! A reset on an open connection: who sent it, and what was waiting. The client's own is its own business.

use std::time::Duration;

use super::connection::{AT_ONCE, Connection, GIVE_UP, IGNORED, MAX_GOODBYE};
use crate::diagnose::Remark;
use crate::diagnose::progress::{Delivery, Doubt, Progress};
use crate::diagnose::transit::LOSS_MARGIN;
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fingerprint, Flow, Step, TcpFlags, Trail, seq_after};
use podpath_recording::{EventKind, Time};

/// Delays that differ by direction put the offset between two clocks out by up to this.
const CLOCK_DOUBT: Duration = Duration::from_millis(400);
/// An answer that fits one segment of any path was written at once, so it may well be whole.
const SHORT_ANSWER: u32 = 1200;

pub struct Reset<'a> {
    pub trail: Trail<'a>,
    /// The client's last data, if it sent any.
    pub request: Option<Trail<'a>>,
    pub by: Resetter<'a>,
    pub waiting: Waiting,
    /// How long the connection was quiet before the reset, or before the packet that drew it.
    pub idle: Duration,
}

#[derive(Clone, Copy)]
pub enum Resetter<'a> {
    Server,
    /// A recorded node or pod that is not the one that had the connection. With a packet of the one that had it.
    OtherHost(&'a Step),
    /// It came from outside, and the end that it claims to be from sent none. With a packet of that end.
    Middlebox(&'a Step),
    /// It came from outside with another TTL than the server's packets, and the server was not recorded.
    OtherDistance,
    /// It came from outside, where the server is.
    Unrecorded,
}

/// What the reset cut off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// No data had been sent either way.
    FirstByte,
    Request,
    /// The server was sending.
    Answer,
    Nothing,
}

/// Also gives `Delivered` for a reset that is worth a remark.
pub fn find<'a>(connection: &Connection<'a, '_>) -> Option<Progress<'a>> {
    let flow = connection.flow;
    if !flow.steps.iter().any(|step| step.packet.is_reset()) {
        return None;
    }
    let forged = || {
        effective(connection, Request)
            .filter(|reset| matches!(sender(connection, reset), Resetter::Middlebox(_)))
    };
    let (reset, by) = match (effective(connection, Reply), forged()) {
        (Some(reset), _) if matches!(sender(connection, reset), Resetter::Middlebox(_)) => {
            (reset, sender(connection, reset))
        }
        // A server whose connection a middlebox has reset answers what still comes with a reset of its own.
        (_, Some(reset)) | (Some(reset), None) => (reset, sender(connection, reset)),
        (None, None) => return None,
    };
    let is_servers = matches!(by, Resetter::Server | Resetter::Unrecorded);
    let waiting = waiting(connection, reset, is_servers)?;
    if is_servers && waiting == Waiting::Nothing {
        return Some(Progress::Delivered(Delivery { setback: None, remark: Some(Remark::ResetWhileIdle) }));
    }
    if is_servers && waiting == Waiting::Answer && follows_short_answer(connection, reset) {
        return Some(Progress::Unclear(Doubt::ResetAfterAnswer));
    }
    let request = connection.last_request().and_then(|step| step.packet.content());
    Some(Progress::Reset(Reset {
        trail: Trail::of(flow, reset.direction, |step| step.packet.is_reset() && seq(step) == seq(reset))?,
        request: request.and_then(|(seq, _)| Trail::of(flow, Request, |step| step.packet.carries(seq))),
        by,
        waiting,
        idle: idle(connection, reset),
    }))
}

fn seq(step: &Step) -> u32 {
    step.packet.seq().unwrap_or_default()
}

/// The first reset of this direction that ended the connection: where it set out if that was recorded, or else
/// nearest to its receiver.
fn effective<'a>(connection: &Connection<'a, '_>, direction: Direction) -> Option<&'a Step> {
    let flow = connection.flow;
    let resets = || flow.sent(direction).filter(|step| step.packet.is_reset());
    let goes_on = |side: Direction, reset: &Step| {
        let mut later =
            flow.on_leg(side, reset.leg).filter(|step| step.event.time.since(reset.event.time) > IGNORED);
        later.any(|step| !step.packet.is_reset())
    };
    let is_first_on_leg = |reset: &&Step| {
        resets()
            .find(|step| step.leg == reset.leg && seq(step) == seq(reset))
            .is_some_and(|first| std::ptr::eq(first, *reset))
    };
    let set_out =
        resets().filter(is_first_on_leg).find(|reset| !flow.enters(reset) && !goes_on(direction, reset));
    let receiver = flow.first_leg(direction.opposite());
    let arrived = resets().find(|reset| Some(reset.leg) == receiver && !goes_on(direction.opposite(), reset));
    // One that arrived with another number than the one that set out is another's, and came first.
    let is_other = |arrived: &&Step| {
        flow.enters(arrived) && set_out.is_none_or(|own| is_before(connection, arrived, own))
    };
    arrived.filter(is_other).or(set_out).or(arrived)
}

fn is_before(connection: &Connection<'_, '_>, a: &Step, b: &Step) -> bool {
    let margin = if a.packet.body == b.packet.body { CLOCK_DOUBT } else { Duration::ZERO };
    !is_copy(a, b) && connection.between(a, b) > margin
}

/// A reset from an open socket has an IP id that no other has.
fn is_copy(a: &Step, b: &Step) -> bool {
    a.packet.body == b.packet.body && a.packet.ip_id == b.packet.ip_id && a.packet.flags().has(TcpFlags::ACK)
}

fn sender<'a>(connection: &Connection<'a, '_>, reset: &'a Step) -> Resetter<'a> {
    let (flow, direction) = (connection.flow, reset.direction);
    let own = |leg: usize| flow.on_leg(direction, leg).find(|step| !step.packet.is_reset());
    let home = flow.home_leg(direction).and_then(own);
    if !flow.enters(reset) {
        return home
            .filter(|home| !has_same_sender(flow, home, reset))
            .map_or(Resetter::Server, Resetter::OtherHost);
    }
    match home {
        Some(home) if would_show_sending(connection, home, reset) => Resetter::Middlebox(home),
        _ if own(reset.leg).is_some_and(|usual| usual.packet.ttl.abs_diff(reset.packet.ttl) > 2) => {
            Resetter::OtherDistance
        }
        _ => Resetter::Unrecorded,
    }
}

/// Each step is its packet's first sighting. A pod that was not recorded inside shows first on its veth.
fn has_same_sender(flow: &Flow<'_>, a: &Step, b: &Step) -> bool {
    let is_from_pod = |step: &Step| {
        let node = flow.node(step.node);
        let on_veth =
            step.event.kind == EventKind::Receive && node.device(&step.event).is_some_and(|link| link.to_pod);
        on_veth
            || step.event.netns != node.netns
            || node.netns_of(step.packet.tuple.src).is_some_and(|it| it != node.netns)
    };
    a.node == b.node && is_from_pod(a) == is_from_pod(b)
}

/// Whether the recording of `home`'s node would have this reset, had that end sent it.
fn would_show_sending(connection: &Connection<'_, '_>, home: &Step, reset: &Step) -> bool {
    let (flow, direction) = (connection.flow, reset.direction);
    let node = flow.node(home.node);
    let Some((least_transit, _)) = connection.observed.context.clocks.transit(home.node, reset.node) else {
        return false;
    };
    let sent = Time(u64::try_from(i128::from(reset.event.time.0) - least_transit).unwrap_or(0));
    let is_it = |step: &Step| {
        is_copy(step, reset)
            || (step.packet.body == reset.packet.body && step.event.time <= sent.plus(CLOCK_DOUBT))
    };
    // A packet of that end's that came first shows that its node was recording by then.
    let came_first = |own: &Step| {
        let mut earlier = flow.on_leg(direction, reset.leg).filter(|step| step.event.time < reset.event.time);
        !own.packet.is_reset()
            && earlier.any(|step| Fingerprint::of(&step.packet) == Fingerprint::of(&own.packet))
    };
    !flow.on_leg(direction, home.leg).any(is_it)
        && (flow.on_leg(direction, home.leg).any(came_first) || node.header.ready.plus(GIVE_UP * 2) < sent)
        && sent <= node.until
        && !node.header.failures_only
        && !node.lost_during(sent, sent, LOSS_MARGIN)
}

/// None where the reset cut nothing off, because the connection was over.
fn waiting(connection: &Connection<'_, '_>, reset: &Step, is_servers: bool) -> Option<Waiting> {
    let flow = connection.flow;
    // What the client did before the reset reached it, it did by itself.
    let arrival =
        connection.client_leg.and_then(|leg| flow.on_leg(Reply, leg).find(|step| step.packet.is_reset()));
    let closed = connection.closed.filter(|closed| match arrival.filter(|_| reset.direction == Reply) {
        Some(arrival) if connection.between(reset, arrival) < GIVE_UP => {
            connection.between(arrival, closed).is_zero()
        }
        _ => connection.between(reset, closed) < AT_ONCE,
    });
    if closed.is_some_and(|closed| closed.packet.is_reset() && !std::ptr::eq(closed, reset)) {
        return None;
    }
    let request = connection.last_request();
    let unread = |request: &Step| {
        let end = request.packet.content().map_or(0, |(_, end)| end);
        connection
            .received(Request)
            .map_or(request.packet.payload, |got| if seq_after(end, got) { end.wrapping_sub(got) } else { 0 })
    };
    // Another's reset can take the place of the server's answer and its FIN, which then count for nothing.
    let is_intercepted = !is_servers
        && request.is_some_and(|request| !connection.took_answer_to(request))
        && connection.client_leg.is_some_and(|leg| !flow.on_leg(Reply, leg).any(|step| step.packet.is_fin()));
    let had_closed = |step: &Step| step.packet.is_fin() && connection.between(reset, step) < GIVE_UP;
    if !is_intercepted && flow.sent(Reply).any(had_closed) {
        // The server had closed, so only data that it did not take was cut off.
        let is_refused = |request: &&Step| {
            unread(request)
                > if connection.server_spoke_before(request) && closed.is_some() { MAX_GOODBYE } else { 0 }
        };
        let is_goodbye = |request: &&Step| {
            request.packet.payload <= MAX_GOODBYE
                && connection.server_spoke_before(request)
                && idle(connection, reset) < GIVE_UP
        };
        return request.filter(is_refused).filter(|it| !is_goodbye(it)).map(|_| Waiting::Request);
    }
    let answer = connection.last_data(Reply);
    let is_answered = !is_intercepted
        && request.is_none_or(|request| {
            connection.answer_to(request).is_some() || connection.took_answer_to(request)
        });
    if let Some(closed) = closed {
        let still_reads = connection
            .received(Reply)
            .zip(closed.packet.ack())
            .is_some_and(|(got, then)| seq_after(got, then));
        let is_half_close = request.is_some_and(|request| request.packet.ack() == closed.packet.ack());
        return match request {
            Some(request) if !is_answered => (connection.between(request, closed) < GIVE_UP
                && !took_all(connection, closed))
            .then_some(Waiting::Request),
            _ => (is_half_close && still_reads).then_some(Waiting::Answer),
        };
    }
    match (request, answer) {
        (Some(_), _) if !is_answered => Some(Waiting::Request),
        (_, Some(answer)) => {
            let is_whole =
                answer.packet.content().is_some_and(|(_, end)| connection.has_received(Reply, end));
            // Without the handshake, this may be a late copy of old data, or a socket that ended in peace before the trace.
            let acks = || flow.sent(Request).filter_map(|step| step.packet.ack());
            let was_flowing = reset.packet.flags().has(TcpFlags::ACK) && acks().min() != acks().max();
            let saw_the_end = was_flowing || connection.first_byte(Reply).is_some();
            match connection.between(answer, reset) >= GIVE_UP {
                // An answer that did not arrive in that time is a stall.
                true => is_whole.then_some(Waiting::Nothing),
                false => saw_the_end.then_some(Waiting::Answer),
            }
        }
        _ if connection.first_byte(Request).is_some() => Some(Waiting::FirstByte),
        _ => flow.sent(reset.direction.opposite()).next().map(|_| Waiting::Nothing),
    }
}

/// A server that acknowledged a one-way sender's data and FIN, and reset only later, had read them.
fn took_all(connection: &Connection<'_, '_>, closed: &Step) -> bool {
    let end = seq(closed).wrapping_add(closed.packet.payload).wrapping_add(1);
    connection.last_request().is_some_and(|request| connection.server_spoke_before(request))
        && connection.has_received(Request, end)
}

fn follows_short_answer(connection: &Connection<'_, '_>, reset: &Step) -> bool {
    let (Some(request), Some(answer)) = (connection.last_request(), connection.last_data(Reply)) else {
        return false;
    };
    answer
        .packet
        .content()
        .is_some_and(|(start, end)| Some(start) == request.packet.ack() && end == seq(reset))
        && answer.packet.payload <= SHORT_ANSWER
        && answer.packet.flags().has(TcpFlags::PSH)
        && connection.between(answer, reset) < AT_ONCE / 10
}

/// The longest pause in the last moments before the reset.
fn idle(connection: &Connection<'_, '_>, reset: &Step) -> Duration {
    let flow = connection.flow;
    let on_clients_leg =
        connection.client_leg.and_then(|leg| flow.on_leg(Reply, leg).find(|step| step.packet.is_reset()));
    let reset = on_clients_leg.unwrap_or(reset);
    let heard = flow
        .on_leg(reset.direction, reset.leg)
        .rfind(|step| step.event.time < reset.event.time && !step.packet.is_reset());
    let Some(heard) = heard else { return Duration::ZERO };
    let since = |step: &&Step| {
        step.leg == reset.leg && (heard.event.time..=reset.event.time).contains(&step.event.time)
    };
    let times: Vec<_> = flow.steps.iter().filter(since).map(|step| step.event.time).collect();
    times.windows(2).map(|pair| pair[1].since(pair[0])).max().unwrap_or_default()
}
