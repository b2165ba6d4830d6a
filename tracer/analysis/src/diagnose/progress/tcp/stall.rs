//! Data that one end kept sending, and that was never acknowledged to it.

use foldhash::HashSet;
use podpath_recording::Time;

use super::connection::{Connection, GIVE_UP, is_recent};
use crate::diagnose::Cause;
use crate::diagnose::progress::{ANSWER_TIMEOUT, Doubt, Failure, Persistence, Progress};
use crate::diagnose::timing::timer_wait;
use crate::path::Direction::{Reply, Request};
use crate::path::{
    Body, Direction, DropClass, Fate, Flow, NodeId, Step, TIMER_PAUSE, TcpFlags, Trail, seq_after,
};

/// A sender with less than this unacknowledged was not held back by its window, so it had no more to send.
const SMALLEST_WINDOW: u32 = 4096;

pub struct Stall<'a> {
    pub failure: Failure<'a>,
    /// The receiver has the data, and it is the acknowledgement that fails.
    pub data_arrived: bool,
    /// It lasted long enough for a later reset to be its result, or a rule sent that reset.
    pub explains_reset: bool,
}

/// The oldest byte that was sent and not acknowledged, as its sender knows it.
struct Outstanding {
    seq: u32,
    /// The end of all that was sent.
    end: u32,
    first_sent: Time,
    /// When a timer first sent it again, and when last.
    resent: Option<(Time, Time)>,
}

pub fn find<'a>(connection: &Connection<'a, '_>, direction: Direction) -> Option<Stall<'a>> {
    let (observed, flow) = (connection.observed, connection.flow);
    let leg = flow.first_leg(direction)?;
    let data = outstanding(flow, direction, leg)?;
    let sender = flow.on_leg(direction, leg).next()?.node;
    // What is sent after the other end has reset the connection is nobody's loss.
    if flow
        .on_leg(direction.opposite(), leg)
        .any(|step| step.packet.is_reset() && step.event.time < data.first_sent)
    {
        return None;
    }
    let carries = |step: &Step| {
        step.packet.carries(data.seq) && (step.leg != leg || step.event.time >= data.first_sent)
    };
    if data.resent.is_none() && flow.sent(direction).any(|step| step.is_drop() && carries(step)) {
        let failure = observed.failure(direction, Trail::of(flow, direction, carries)?);
        if is_rejected(connection, &failure) {
            return Some(Stall { failure, data_arrived: false, explains_reset: true });
        }
    }
    let last_resent = data.resent.map_or(data.first_sent, |(_, last)| last);
    if flow.blind_spans(sender, direction.opposite()).touch(last_resent, last_resent.plus(ANSWER_TIMEOUT)) {
        return None;
    }
    let persistence = persistence(connection, direction, &data, sender)?;
    let trail = Trail::of(flow, direction, carries)?;
    let is_long = last_resent.since(data.first_sent) >= GIVE_UP;
    if !connection.has_received(direction, data.seq.wrapping_add(1)) && trail.fate != Fate::Arrived {
        let mut failure = Failure { persistence, ..observed.failure(direction, trail) };
        let rejected = is_rejected(connection, &failure);
        failure.refusal.take_if(|refusal| refusal.first().packet.is_reset() && !rejected);
        return Some(Stall { failure, data_arrived: false, explains_reset: is_long || rejected });
    }
    let mut failure = unacknowledged(connection, direction, &data, trail)?;
    let has_all = connection.has_received(direction, data.end);
    let is_held_back = data.end.wrapping_sub(data.seq) >= SMALLEST_WINDOW;
    if has_all && flow.sent(direction).any(|step| step.packet.is_fin()) {
        return None;
    }
    failure.persistence = if has_all && !is_held_back { Persistence::Brief } else { persistence };
    failure.refusal.take_if(|refusal| refusal.first().packet.is_reset());
    let is_responsive = flow.on_leg(direction.opposite(), leg).any(|step| step.event.time > last_resent);
    let is_known = observed.confirms(&failure);
    (is_known || (is_long && !is_responsive)).then_some(Stall {
        failure,
        data_arrived: true,
        explains_reset: is_known && is_long,
    })
}

fn outstanding(flow: &Flow<'_>, direction: Direction, leg: usize) -> Option<Outstanding> {
    let segments = flow.on_leg(direction, leg).rev().filter_map(|step| Some((step.packet.content()?, step)));
    let ((latest, _), _) = segments.clone().next()?;
    let acked = acknowledged(flow, direction, leg);
    let recent: Vec<_> = (segments.take_while(|((seq, _), _)| is_recent(*seq, latest)))
        .filter(|((_, end), _)| acked.is_none_or(|acked| seq_after(*end, acked)))
        .collect();
    let position = |seq: &u32| seq.wrapping_sub(latest) as i32;
    let end = recent.iter().map(|&((_, end), _)| end).max_by_key(position)?;
    let mut starts: Vec<u32> = recent
        .iter()
        .map(|&((seq, _), _)| acked.filter(|&acked| seq_after(acked, seq)).unwrap_or(seq))
        .collect();
    starts.sort_unstable_by_key(position);
    starts.dedup();
    let history = |seq: u32| {
        let sightings =
            || recent.iter().rev().map(|&(_, step)| step).filter(move |step| step.packet.carries(seq));
        let first = sightings().next()?;
        // On a starved node one transmission can take as long from point to point, so only one point counts.
        let point = |step: &Step| (step.event.kind, step.event.netns, step.event.device);
        let times = sightings().filter(|step| point(step) == point(first)).map(|step| step.event.time);
        let again = times.filter(|time| time.since(first.event.time) > TIMER_PAUSE);
        let resent = again.clone().next().zip(again.last());
        Some(Outstanding { seq, end, first_sent: first.event.time, resent })
    };
    let mut histories = starts.into_iter().filter_map(history);
    histories.clone().find(|data| data.resent.is_some()).or_else(|| histories.next())
}

/// The highest acknowledgement of this direction's data that was not dropped on this leg.
fn acknowledged(flow: &Flow<'_>, direction: Direction, leg: usize) -> Option<u32> {
    let mut dropped = HashSet::default();
    let mut acks = flow.on_leg(direction.opposite(), leg).rev().filter_map(|step| {
        let ack = step.packet.ack()?;
        if step.drop_class == DropClass::Discarded
            || (step.drop_class == DropClass::Unsure && is_on_the_way(flow, step))
        {
            dropped.insert(ack);
        }
        (!dropped.contains(&ack)).then_some(ack)
    });
    let latest = acks.next()?;
    Some(
        acks.take_while(|&ack| is_recent(ack, latest))
            .fold(latest, |a, b| if seq_after(b, a) { b } else { a }),
    )
}

/// Where the kernel does not name a drop, one in the socket's own namespace may be the socket's work.
fn is_on_the_way(flow: &Flow<'_>, drop: &Step) -> bool {
    flow.node(drop.node).site(&drop.event).is_none_or(|site| site.reason().is_none())
}

/// None where the client had left before the data was missed.
fn persistence(
    connection: &Connection<'_, '_>,
    direction: Direction,
    data: &Outstanding,
    sender: NodeId,
) -> Option<Persistence> {
    let flow = connection.flow;
    let lasted = flow.node(sender).until.since(data.first_sent) >= ANSWER_TIMEOUT;
    let ongoing = if lasted { Persistence::Repeated } else { Persistence::Brief };
    let gave_up = |step: &Step| connection.time_on(sender, step).since(data.first_sent) >= GIVE_UP;
    let server_gave_up = direction == Reply
        && data.resent.is_some()
        && connection.closed.is_none()
        && flow.sent(Reply).any(|step| step.packet.is_reset() && gave_up(step));
    let left = connection.left();
    let is_abort = |step: &Step| step.packet.is_reset() && step.packet.flags().has(TcpFlags::ACK);
    let aborted = direction == Request && flow.sent(Request).find(|step| is_abort(step)).is_some_and(gave_up);
    if server_gave_up || aborted || left.is_some_and(gave_up) {
        return Some(Persistence::Final);
    }
    // On a slow path the timer may not have run out yet, and then nothing was missed.
    let (first_resent, _) = data.resent?;
    let Some(left) = left else { return Some(ongoing) };
    // After a FIN, the client's own data is still sent, and after one right behind its request it may still read.
    let is_half_close = left.packet.is_fin()
        && (direction == Request
            || connection.last_request().is_some_and(|it| it.packet.ack() == left.packet.ack()));
    let reset = flow.on_leg(Request, left.leg).find(|step| step.packet.is_reset());
    match if is_half_close { reset } else { Some(left) } {
        None => Some(ongoing),
        Some(gone) if connection.time_on(sender, gone) < first_resent => None,

        Some(_) => Some(Persistence::Brief),
    }
}

/// The data gets there, so it is the acknowledgement that fails, if there is one.
fn unacknowledged<'a>(
    connection: &Connection<'a, '_>,
    direction: Direction,
    data: &Outstanding,
    trail: Trail<'a>,
) -> Option<Failure<'a>> {
    let (flow, back) = (connection.flow, direction.opposite());
    let acknowledges = |step: &&Step| step.packet.ack().is_some_and(|ack| seq_after(ack, data.seq));
    let Some(answer) =
        flow.on_leg(back, flow.first_leg(back).unwrap_or(trail.last().leg)).rfind(acknowledges)
    else {
        return Some(connection.observed.failure(direction, trail));
    };
    let same = |step: &Step| {
        step.packet.ack() == answer.packet.ack() && step.packet.content() == answer.packet.content()
    };
    Some(connection.observed.failure(back, Trail::of(flow, back, same)?))
}

/// A rule's reject answers from the very place of the drop. So does a closed socket, which is a reset's business.
fn is_rejected(connection: &Connection<'_, '_>, failure: &Failure<'_>) -> bool {
    let drop = failure.trail.last();
    let place = |step: &Step| (step.node, step.event.netns);
    drop.is_drop()
        && failure.refusal.as_ref().is_some_and(|refusal| place(refusal.first()) == place(drop))
        && (connection.observed.confirm)(failure).is_some_and(|cause| cause != Cause::Other)
}

/// No data is outstanding, and still the connection did not end as a healthy one does.
pub fn unclear_end<'a>(connection: &Connection<'a, '_>) -> Option<Progress<'a>> {
    let aborted = || {
        let waited = timer_wait(connection.flow);
        let reset =
            connection.flow.on_leg(Request, connection.client_leg?).any(|step| step.packet.is_reset());
        let is_missing = |direction| {
            let end = connection.last_data(direction).and_then(|step| step.packet.content());
            end.is_some_and(|(_, end)| !connection.has_received(direction, end))
        };
        let closed = connection.closed?;
        let mut lost = [Request, Reply].into_iter().flat_map(|it| connection.observed.transits.lost(it));
        let suffered =
            lost.any(|it| it.sent.packet.payload > 0 && connection.between(it.sent, closed) >= GIVE_UP);
        (waited >= GIVE_UP && suffered && reset && (is_missing(Reply) || is_missing(Request)))
            .then_some(Doubt::SlowThenClosed(waited))
    };
    let lost_close =
        || [Reply, Request].into_iter().find(|&it| is_close_missed(connection, it)).map(Doubt::CloseNotSeen);
    aborted().or_else(lost_close).map(Progress::Unclear)
}

/// An end may wait for the other's FIN, as for the end of an answer or of an upload. Whether it does can't be seen.
fn is_close_missed(connection: &Connection<'_, '_>, direction: Direction) -> bool {
    let flow = connection.flow;
    let Some(leg) = flow.first_leg(direction) else { return false };
    let fins = || flow.on_leg(direction, leg).filter(|step| step.packet.is_fin());
    let Some((first, last)) = fins().next().zip(fins().next_back()) else { return false };
    let Body::Tcp { seq, .. } = first.packet.body else { return false };
    let end = seq.wrapping_add(first.packet.payload).wrapping_add(1);
    if last.event.time.since(first.event.time) < GIVE_UP / 2 || connection.has_received(direction, end) {
        return false;
    }
    let is_soon = |earlier: &Step, later: &Step| connection.between(earlier, later) < GIVE_UP;
    match direction {
        Reply => connection.closed.is_none_or(|closed| !is_soon(first, closed)),
        Request => {
            let is_answered =
                connection.last_request().is_none_or(|request| connection.took_answer_to(request));
            let server_closed = flow.sent(Reply).any(|step| step.packet.is_fin() || step.packet.is_reset());
            // Without the server's side, an answer that stopped half way looks like one that was whole.
            let server_is_seen = flow.home_leg(Reply).is_some_and(|leg| {
                flow.on_leg(Reply, leg)
                    .next()
                    .is_some_and(|step| connection.time_on(step.node, first) < flow.node(step.node).until)
            });
            let was_prompt = flow.idle_before(leg, first.event.time).is_none_or(|idle| idle < GIVE_UP);
            !server_closed && !(is_answered && (server_is_seen || was_prompt))
        }
    }
}
