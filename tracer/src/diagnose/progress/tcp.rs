//! A TCP connection is judged by what was acknowledged. That holds however many of its packets the budget left
//! out, and makes nothing of the packets that healthy connections lose.

use std::time::Duration;

use foldhash::HashSet;

use super::{Confirm, Delivery, Failure, PATIENCE, Progress, failed};
use crate::path::Direction::{Reply, Request};
use crate::path::{Body, Direction, Fate, Fingerprint, Flow, Harm, Step, TcpFlags, Trail, seq_after};
use crate::recording::Time;

/// Two sightings of a segment this far apart are a retransmission by timer, which waits 200 ms at least.
const TIMEOUT: Duration = Duration::from_millis(150);
/// Steps whose sequence numbers are further than this from the last one's are long settled, and may have wrapped.
const RECENT_BYTES: u32 = 1 << 27;

pub fn assess<'a>(flow: &'a Flow<'a>, confirm: Confirm<'_>) -> Progress<'a> {
    if let Some(trail) = untranslated_reply(flow) {
        return failed(flow, Reply, trail);
    }
    let opened = flow.sent(Request).any(|step| acknowledges(step).is_some());
    if !opened && let Some(syn) = Trail::of(flow, Request, |step| step.packet.is_syn()) {
        return handshake(flow, syn);
    }
    let stalls = [Request, Reply].map(|direction| stall(flow, direction, confirm));
    // When nothing passes either way, a drop says more than a silence.
    let stall = stalls.into_iter().flatten().min_by_key(|failure| failure.trail.fate != Fate::Dropped);
    match stall {
        Some(failure) => Progress::Failed(failure),
        None => one_sided(flow, confirm).or_else(|| silence(flow)).unwrap_or_else(|| {
            Progress::Delivered(Delivery { silence: late_silence(flow), ..setback(flow) })
        }),
    }
}

fn handshake<'a>(flow: &'a Flow<'a>, syn: Trail<'a>) -> Progress<'a> {
    let Some(answer) = Trail::of(flow, Reply, |step| step.packet.flags().has(TcpFlags::SYN)) else {
        return failed(flow, Request, syn);
    };
    let end = answer.last();
    let asked_again =
        end.leg == syn.first().leg && syn.attempts.iter().any(|&time| time > answer.last_hop().since);
    let withdrew = flow.sent(Request).any(|step| step.packet.is_reset());
    if withdrew || (answer.fate == Fate::Arrived && !asked_again && !end.is_drop()) {
        return Progress::Delivered(Delivery::default());
    }
    failed(flow, Reply, answer)
}

/// The sequence numbers that a segment's SYN or data take.
fn content(step: &Step) -> Option<(u32, u32)> {
    let Body::Tcp { seq, flags, .. } = step.packet.body else { return None };
    let length = step.packet.payload.saturating_add(flags.has(TcpFlags::SYN).into());
    (length > 0 && !flags.has(TcpFlags::RST)).then_some((seq, length))
}

fn carries(step: &Step, wanted: u32) -> bool {
    content(step).is_some_and(|(seq, length)| wanted.wrapping_sub(seq) < length)
}

fn acknowledges(step: &Step) -> Option<u32> {
    let Body::Tcp { ack, flags, .. } = step.packet.body else { return None };
    (flags.has(TcpFlags::ACK) && !flags.has(TcpFlags::RST)).then_some(ack)
}

fn on_leg<'a>(
    flow: &'a Flow<'a>,
    direction: Direction,
    leg: usize,
) -> impl DoubleEndedIterator<Item = &'a Step> + Clone {
    flow.sent(direction).filter(move |step| step.leg == leg && !step.is_hook())
}

/// The latest acknowledgement of this direction's data that was not dropped on this leg.
fn acknowledged(flow: &Flow<'_>, direction: Direction, leg: usize) -> Option<u32> {
    let mut dropped = HashSet::default();
    on_leg(flow, direction.opposite(), leg).rev().find_map(|step| {
        let ack = acknowledges(step)?;
        if step.harm != Harm::None {
            dropped.insert(ack);
        }
        (!dropped.contains(&ack)).then_some(ack)
    })
}

/// Data that one side kept sending, and that was never acknowledged to it.
fn stall<'a>(flow: &'a Flow<'a>, direction: Direction, confirm: Confirm<'_>) -> Option<Failure<'a>> {
    let leg = flow.first_leg(direction)?;
    let segments = on_leg(flow, direction, leg).rev().filter_map(|step| Some((content(step)?, step)));
    let ((latest, _), latest_step) = segments.clone().next()?;
    let acked = acknowledged(flow, direction, leg);
    let recent: Vec<_> = segments
        .take_while(|((seq, _), _)| (seq.wrapping_sub(latest) as i32).unsigned_abs() < RECENT_BYTES)
        .filter(|((seq, length), _)| acked.is_none_or(|acked| seq_after(seq.wrapping_add(*length), acked)))
        .collect();
    let mut unacknowledged: Vec<u32> = recent
        .iter()
        .map(|&((seq, _), _)| acked.filter(|&acked| seq_after(acked, seq)).unwrap_or(seq))
        .collect();
    unacknowledged.sort_unstable_by_key(|seq| seq.wrapping_sub(latest) as i32);
    unacknowledged.dedup();
    let sightings = |seq: u32| recent.iter().map(|&(_, step)| step).filter(move |step| carries(step, seq));
    // On a starved node one transmission can take as long from point to point, so only one point counts.
    let was_resent = |seq: u32| {
        let point = |step: &Step| (step.event.kind, step.event.netns, step.event.device);
        sightings(seq).next_back().is_some_and(|first| {
            let again = sightings(seq).find(|step| point(step) == point(first));
            again.is_some_and(|again| again.event.time.since(first.event.time) > TIMEOUT)
        })
    };
    let retransmitted = unacknowledged.iter().find(|&&seq| was_resent(seq));
    let seq = *retransmitted.or(unacknowledged.first())?;
    let since = sightings(seq).next_back()?.event.time;
    if closed_past(flow, direction, seq) {
        return None;
    }
    // What is sent after the other side has reset the connection is nobody's loss.
    if on_leg(flow, direction.opposite(), leg).any(|step| step.packet.is_reset() && step.event.time < since) {
        return None;
    }
    let trail = Trail::of(flow, direction, |step| {
        carries(step, seq) && (step.leg != leg || step.event.time >= since)
    })?;
    if retransmitted.is_none() {
        let failure = Failure::new(flow, direction, trail);
        return (is_rejected(&failure) && confirm(&failure)).then_some(failure);
    }
    if trail.fate != Fate::Arrived {
        return Some(Failure::new(flow, direction, trail));
    }
    // The data gets there, so it is the acknowledgement that fails, if there is one.
    let back = direction.opposite();
    let receiver = trail.last().leg;
    let answer =
        on_leg(flow, back, receiver).rfind(|step| acknowledges(step).is_some_and(|ack| seq_after(ack, seq)));
    let same = |a: &Step, b: &Step| acknowledges(a) == acknowledges(b) && content(a) == content(b);
    let failure = match answer.and_then(|answer| Trail::of(flow, back, |step| same(step, answer))) {
        Some(answer) if answer.fate != Fate::Arrived => return Some(Failure::new(flow, back, answer)),
        Some(answer) => Failure::new(flow, back, answer),
        None => Failure::new(flow, direction, trail),
    };
    let responsive = on_leg(flow, back, leg).any(|step| step.event.time > latest_step.event.time);
    (!responsive || confirm(&failure)).then_some(failure)
}

/// Whether the sender took a FIN that acknowledges this byte. Its own node's recording may have ended before that.
fn closed_past(flow: &Flow<'_>, direction: Direction, seq: u32) -> bool {
    flow.sent(direction.opposite()).any(|step| match step.packet.body {
        Body::Tcp { seq: own, ack, flags, .. } if flags.has(TcpFlags::FIN) && seq_after(ack, seq) => {
            let end = own.wrapping_add(step.packet.payload).wrapping_add(1);
            flow.sent(direction).any(|step| acknowledges(step) == Some(end))
        }
        _ => false,
    })
}

/// A reject answers from the very place of the drop.
fn is_rejected(failure: &Failure<'_>) -> bool {
    let drop = failure.trail.last();
    let place = |step: &Step| (step.node, step.event.netns);
    drop.is_drop() && failure.refusal.as_ref().is_some_and(|refusal| place(refusal.first()) == place(drop))
}

/// A connection older than the trace whose packets all go one way, or an idle one whose keep-alives are dropped.
fn one_sided<'a>(flow: &'a Flow<'a>, confirm: Confirm<'_>) -> Option<Progress<'a>> {
    let closing = |step: &Step| step.packet.flags().has(TcpFlags::FIN | TcpFlags::RST);
    let two_sided = flow.sent(Request).next().is_some() && flow.sent(Reply).next().is_some();
    if two_sided && flow.steps.iter().any(closing) {
        return None;
    }
    for direction in [Request, Reply] {
        let Some(leg) = flow.first_leg(direction) else { continue };
        let Some(last) = on_leg(flow, direction, leg).rfind(|step| !closing(step)) else { continue };
        let same =
            |step: &Step| step.packet.body == last.packet.body && step.packet.payload == last.packet.payload;
        let trail = Trail::of(flow, direction, same)?;
        let answered = on_leg(flow, direction.opposite(), leg).next_back().map(|step| step.event.time);
        let mut unanswered = trail.attempts.iter().filter(|&&time| Some(time) > answered);
        let persistent =
            unanswered.next().zip(unanswered.next_back()).is_some_and(|(a, b)| b.since(*a) > TIMEOUT);
        let (arrived, has_data) = (trail.fate == Fate::Arrived, last.packet.payload > 0);
        let failure = Failure::new(flow, direction, trail);
        if (persistent || !two_sided) && (confirm(&failure) || (!arrived && (has_data || persistent))) {
            return Some(Progress::Failed(failure));
        }
        if !two_sided && arrived {
            return None;
        }
    }
    (!two_sided).then_some(Progress::Remnant)
}

/// The client's last data, when it stopped waiting, and whether it did so by closing.
fn wait<'a>(flow: &'a Flow<'a>) -> Option<(&'a Step, Time, bool)> {
    let leg = flow.first_leg(Request)?;
    let data = on_leg(flow, Request, leg).rfind(|step| step.packet.payload > 0)?;
    let (seq, length) = content(data)?;
    let ends = |step: &&Step| step.packet.flags().has(TcpFlags::FIN | TcpFlags::RST);
    let closed = on_leg(flow, Request, leg).find(ends).map(|step| step.event.time);
    let until = closed.unwrap_or(flow.node(data.node).until);
    let meanwhile = || on_leg(flow, Reply, leg).filter(|step| step.event.time <= until);
    let taken = meanwhile().filter_map(acknowledges).any(|ack| ack == seq.wrapping_add(length));
    let spoke =
        meanwhile().any(|step| ends(&step) || (step.packet.payload > 0 && step.event.time > data.event.time));
    // An answer that the client took after a half-close was waited for.
    let answer = on_leg(flow, Reply, leg)
        .find(|step| step.packet.payload > 0 && step.event.time > until)
        .and_then(content);
    let took_late = answer
        .is_some_and(|(seq, _)| flow.sent(Request).filter_map(acknowledges).any(|ack| seq_after(ack, seq)));
    let complete =
        flow.nodes().iter().all(|&node| !flow.node(node).lost_during(data.event.time, until, PATIENCE));
    (taken && !spoke && !took_late && complete && until.since(data.event.time) >= PATIENCE).then_some((
        data,
        until,
        closed.is_some(),
    ))
}

fn silence<'a>(flow: &'a Flow<'a>) -> Option<Progress<'a>> {
    let (data, until, gave_up) = wait(flow)?;
    let greeting = flow.sent(Reply).find(|step| step.packet.flags().has(TcpFlags::SYN))?;
    let first_byte = content(greeting)?.0.wrapping_add(1);
    // The server's data may have been left out by the budget, but the client's acknowledgement would show it.
    let mut acks =
        on_leg(flow, Request, data.leg).filter(|step| step.event.time <= until).filter_map(acknowledges);
    let earlier = |step: &Step| step.packet.payload > 0 && step.event.time <= until;
    if acks.any(|ack| ack != first_byte) || on_leg(flow, Reply, data.leg).any(earlier) {
        return None;
    }
    if !gave_up && flow.is_thinned(data.node, Reply) {
        return None;
    }
    let (seq, _) = content(data)?;
    let trail = Trail::of(flow, Request, |step| carries(step, seq))?;
    Some(Progress::Silent { trail, waited: until.since(data.event.time), gave_up })
}

fn late_silence(flow: &Flow<'_>) -> Option<Duration> {
    let (data, until, _) =
        wait(flow).filter(|&(data, _, gave_up)| gave_up && !flow.is_thinned(data.node, Reply))?;
    Some(until.since(data.event.time))
}

/// What went wrong on the way in a connection that got through.
fn setback<'a>(flow: &'a Flow<'a>) -> Delivery<'a> {
    let resent = |first: &Step| {
        let seq = content(first).map(|(seq, _)| seq);
        on_leg(flow, first.direction, first.leg).any(|again| {
            again.event.time > first.event.time
                && !again.is_drop()
                && seq.is_some_and(|seq| carries(again, seq))
        })
    };
    let dropped = flow.steps.iter().find(|step| step.harm == Harm::Discarded && resent(step));
    let setback = dropped.and_then(|drop| {
        let early = |step: &Step| step.leg != drop.leg || step.event.time <= drop.event.time;
        let same = |step: &Step| Fingerprint::of(&step.packet) == Fingerprint::of(&drop.packet);
        let trail = Trail::of(flow, drop.direction, |step| same(step) && early(step))?;
        (trail.fate == Fate::Dropped).then_some(Failure {
            direction: drop.direction,
            trail,
            refusal: None,
            tally: None,
        })
    });
    let timed_out = |direction: Direction| {
        let Some(leg) = flow.first_leg(direction) else { return false };
        let mut sent: Vec<(u32, Time)> = on_leg(flow, direction, leg)
            .filter_map(|step| Some((content(step)?.0, step.event.time)))
            .collect();
        sent.sort_unstable();
        sent.windows(2).any(|pair| pair[0].0 == pair[1].0 && pair[1].1.since(pair[0].1) > TIMEOUT)
    };
    Delivery { setback, retransmitted: timed_out(Request) || timed_out(Reply), silence: None }
}

/// A reply that missed reverse NAT reaches the client from an address that it never dialled. The client's stack
/// answers that address with a reset, which the real server takes for the connection's.
fn untranslated_reply<'a>(flow: &'a Flow<'a>) -> Option<Trail<'a>> {
    let leg = flow.first_leg(Request)?;
    let reset = on_leg(flow, Request, leg).find(|step| step.packet.is_reset())?;
    let translated = reset.entry().is_some_and(|entry| entry.translates());
    let closed = on_leg(flow, Request, leg)
        .any(|step| step.packet.flags().has(TcpFlags::FIN) && step.event.time < reset.event.time);
    if reset.packet.tuple.destination() == flow.tuple().destination()
        || translated
        || closed
        || flow.enters(reset)
    {
        return None;
    }
    let stray = on_leg(flow, Reply, leg).rfind(|step| {
        step.event.time <= reset.event.time && step.packet.tuple == reset.packet.tuple.reversed()
    })?;
    Trail::of(flow, Reply, |step| Fingerprint::of(&step.packet) == Fingerprint::of(&stray.packet))
}
