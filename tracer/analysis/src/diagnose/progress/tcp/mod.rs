//! A TCP connection is judged as its two sockets lived it: by what each end got of what the other sent, and by how
//! it ended. That holds however many packets the budget left out, and makes nothing of those that TCP makes up for.

mod connection;
mod handshake;
mod reset;
mod silence;
mod stall;
mod tls;
mod window;

use self::connection::{Connection, closes};
pub use self::reset::{Reset, Resetter, Waiting};
use super::{Delivery, Failure, Observed, Persistence, Progress};
use crate::diagnose::Remark;
use crate::path::Direction::{Reply, Request};
use crate::path::{DropClass, Fate, Fingerprint, Flow, Step, TIMER_PAUSE, TcpFlags, Trail};

pub fn assess<'a>(observed: Observed<'a, '_>) -> Progress<'a> {
    let flow = observed.flow;
    if let Some(trail) = untranslated_reply(flow) {
        return observed.failed(Reply, trail);
    }
    if let Some(progress) = handshake::unfinished(observed) {
        return progress;
    }
    let connection = Connection::new(observed);
    let stalls = [Request, Reply].map(|direction| stall::find(&connection, direction));
    // When nothing passes either way, a drop says more than a loss, and missing data more than a missing ACK.
    let rank = |stall: &stall::Stall<'_>| {
        (
            stall.failure.trail.fate != Fate::Dropped,
            stall.data_arrived,
            std::cmp::Reverse(stall.failure.persistence),
        )
    };
    let stall = stalls.into_iter().flatten().min_by_key(rank);
    let reset = reset::find(&connection);
    match (stall, reset) {
        (Some(stall), Some(_)) if stall.explains_reset => Progress::Failed(stall.failure),
        (_, Some(cut @ (Progress::Reset(_) | Progress::Unclear(_)))) => cut,
        (Some(stall), None) if !stall.data_arrived || observed.confirms(&stall.failure) => {
            Progress::Failed(stall.failure)
        }
        (stall, reset) => (one_sided(observed).or_else(|| silence::find(&connection)))
            .or(reset)
            .or_else(|| [Reply, Request].into_iter().find_map(|it| window::lost_update(&connection, it)))
            .or_else(|| stall.map(|stall| Progress::Failed(stall.failure)))
            .or_else(|| stall::unclear_end(&connection))
            .unwrap_or_else(|| {
                Progress::Delivered(Delivery { setback: setback(observed), remark: remark(&connection) })
            }),
    }
}

/// A connection older than the trace whose packets all go one way, or an idle one whose keep-alives are dropped.
fn one_sided<'a>(observed: Observed<'a, '_>) -> Option<Progress<'a>> {
    let flow = observed.flow;
    let closing = |step: &Step| step.packet.flags().has(TcpFlags::FIN | TcpFlags::RST);
    let two_sided = flow.first_leg(Request).is_some() && flow.first_leg(Reply).is_some();
    if two_sided && flow.steps.iter().any(closing) {
        return None;
    }
    for direction in [Request, Reply] {
        let Some(leg) = flow.first_leg(direction) else { continue };
        let Some(last) = flow.on_leg(direction, leg).rfind(|step| !closing(step)) else { continue };
        let answered = flow.on_leg(direction.opposite(), leg).next_back().map(|step| step.event.time);
        // Data that is sent again is a stall's business.
        if two_sided && (Some(last.event.time) < answered || last.packet.content().is_some()) {
            continue;
        }
        let same =
            |step: &Step| step.packet.body == last.packet.body && step.packet.payload == last.packet.payload;
        let trail = Trail::of(flow, direction, same)?;
        let mut unanswered = trail.attempts.iter().filter(|&&time| Some(time) > answered);
        let persistent =
            unanswered.next().zip(unanswered.next_back()).is_some_and(|(a, b)| b.since(*a) > TIMER_PAUSE);
        let (arrived, has_data) = (trail.fate == Fate::Arrived, last.packet.payload > 0);
        let persistence = if persistent { Persistence::Repeated } else { Persistence::Brief };
        let failure = Failure { persistence, ..observed.failure(direction, trail) };
        if (persistent || !two_sided)
            && (observed.confirms(&failure) || (!arrived && (has_data || persistent)))
        {
            return Some(Progress::Failed(failure));
        }
        if !two_sided && arrived && flow.sent(direction).any(|step| step.packet.payload > 0) {
            return None;
        }
    }
    (!two_sided).then_some(Progress::Remnant)
}

/// A packet that a node dropped, and that was then sent again.
fn setback<'a>(observed: Observed<'a, '_>) -> Option<Failure<'a>> {
    let flow = observed.flow;
    let was_resent = |drop: &Step| {
        drop.packet.content().is_some_and(|(seq, _)| {
            let mut later =
                flow.on_leg(drop.direction, drop.leg).filter(|step| step.event.time > drop.event.time);
            later.any(|again| !again.is_drop() && again.packet.carries(seq))
        })
    };
    let drop = flow.steps.iter().find(|step| step.drop_class == DropClass::Discarded && was_resent(step))?;
    let trail = Trail::up_to(flow, drop).filter(|trail| trail.fate == Fate::Dropped)?;
    Some(Failure { refusal: None, ..observed.failure(drop.direction, trail) })
}

fn remark(connection: &Connection<'_, '_>) -> Option<Remark> {
    let flow = connection.flow;
    let (request, answer) = (connection.bytes_sent(Request)?, connection.bytes_sent(Reply)?);
    let server_closed = flow.on_leg(Reply, connection.client_leg?).find(|step| step.packet.is_fin());
    let server_closed_first =
        server_closed.is_some_and(|fin| connection.closed.is_none_or(|own| fin.event.time < own.event.time));
    if answer == 0 {
        return (request > 0 && server_closed_first).then_some(Remark::ClosedWithoutAnswer);
    }
    tls::client_hung_up(connection, server_closed_first)?.then_some(Remark::ClosedInTlsHandshake)
}

/// A reply that missed reverse NAT reaches the client from an address that it never connected to. The client's stack
/// answers that address with a reset, which the real server takes for the connection's, if it gets it.
fn untranslated_reply<'a>(flow: &'a Flow<'a>) -> Option<Trail<'a>> {
    let leg = flow.first_leg(Request)?;
    let reset =
        flow.on_leg(Request, leg).find(|step| closes(flow, step)).filter(|step| step.packet.is_reset())?;
    let translated = reset.entry().is_some_and(|entry| entry.translates());
    if reset.packet.tuple.destination() == flow.tuple().destination() || translated || flow.enters(reset) {
        return None;
    }
    let is_stray = |step: &&Step| {
        step.event.time <= reset.event.time && step.packet.tuple == reset.packet.tuple.reversed()
    };
    let stray = flow.on_leg(Reply, leg).rfind(is_stray)?;
    Trail::of(flow, Reply, |step| Fingerprint::of(&step.packet) == Fingerprint::of(&stray.packet))
}
