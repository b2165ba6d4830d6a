//! UDP and ICMP have no acknowledgements, so each datagram is judged by its own trail.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::{Confirm, Delivery, Failure, PATIENCE, Progress, failed};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fate, Fingerprint, Flow, Harm, Step, Trail};

const DNS_PORT: u16 = 53;
/// How many of a stream's doubtful datagrams are looked into.
const MOST_SUSPECTS: usize = 8;
/// A client that asks again and is answered has had a hiccup; with this many failures it has had an outage.
const OUTAGE: usize = 3;
/// An answer that comes sooner after a failed datagram is another datagram's.
const RETRY: Duration = Duration::from_millis(50);

pub fn assess<'a>(flow: &'a Flow<'a>, confirm: Confirm<'_>) -> Progress<'a> {
    let mut setback = None;
    for direction in [Request, Reply] {
        if let Some(failure) = confirmed_failure(flow, direction, confirm) {
            if !was_retried(flow, &failure) {
                return Progress::Failed(failure);
            }
            setback = Some(failure);
        }
    }
    let delivered = |setback| Progress::Delivered(Delivery { setback, ..Delivery::default() });
    let Some(leg) = flow.first_leg(Request) else {
        return match last_trail(flow, Reply) {
            Some(trail) if trail.fate == Fate::Arrived => delivered(setback),
            Some(trail) => failed(flow, Reply, trail),
            None => Progress::Remnant,
        };
    };
    let last_reply = flow.sent(Reply).rfind(|step| step.leg == leg).map(|step| step.event.time);
    // Of the requests since the last answer, the latest that had time to get one.
    let is_due = |step: &&Step| {
        let (time, until) = (step.event.time, flow.node(step.node).until);
        step.leg == leg && Some(time) > last_reply && until.since(time) >= PATIENCE
    };
    let due = flow.sent(Request).rfind(is_due).map(|step| (Fingerprint::of(&step.packet), step.event.time));
    let request = due.map_or_else(|| last_trail(flow, Request), |(packet, _)| trail(flow, Request, packet));
    let Some(request) = request else { return Progress::Remnant };
    let sent = due.map(|(_, time)| time).or(request.attempts.last().copied()).unwrap_or_default();
    let waited = flow.node(request.first().node).until.since(sent);
    let wants_answer =
        flow.tuple().proto.is_icmp() || flow.tuples.iter().any(|tuple| tuple.dport == DNS_PORT);
    // The last of many questions may have been cut off by the trace's end, or its answer by the budget.
    let excused = last_reply.is_some() && (waited < PATIENCE || flow.is_thinned(request.first().node, Reply));
    let overdue = wants_answer && last_reply.is_none_or(|time| time < sent) && !excused;
    match last_trail(flow, Reply) {
        // A client that keeps asking after an answer left for it is no proof that the answer got there.
        Some(reply) if !any_arrived(flow, Reply) => failed(flow, Reply, reply),
        _ if overdue && request.fate == Fate::Arrived => {
            let failure = Failure::new(flow, Request, request);
            match confirm(&failure) {
                true => Progress::Failed(failure),
                false => Progress::Silent { trail: failure.trail, waited, gave_up: false },
            }
        }
        _ if !overdue && (last_reply.is_some() || any_arrived(flow, Request)) => delivered(setback),
        _ => failed(flow, Request, request),
    }
}

fn trail<'a>(flow: &'a Flow<'a>, direction: Direction, packet: Fingerprint) -> Option<Trail<'a>> {
    Trail::of(flow, direction, |step| {
        step.packet.error().is_none() && Fingerprint::of(&step.packet) == packet
    })
}

fn last_trail<'a>(flow: &'a Flow<'a>, direction: Direction) -> Option<Trail<'a>> {
    let leg = flow.first_leg(direction)?;
    trail(flow, direction, Fingerprint::of(&flow.sent(direction).rfind(|step| step.leg == leg)?.packet))
}

/// Tries each leg's first and last datagrams: the recordings may overlap only in part.
fn any_arrived(flow: &Flow<'_>, direction: Direction) -> bool {
    let steps: Vec<&Step> = flow.sent(direction).collect();
    let ends = steps
        .chunk_by(|a, b| a.leg == b.leg)
        .flat_map(|leg| leg.iter().take(1).chain(leg.iter().rev().take(16)));
    let mut tried = HashSet::default();
    ends.map(|step| Fingerprint::of(&step.packet)).filter(|&packet| tried.insert(packet)).any(|packet| {
        trail(flow, direction, packet)
            .is_some_and(|trail| trail.fate == Fate::Arrived || is_late_answer(flow, &trail))
    })
}

/// An answer that finds the client's socket closed did get back.
fn is_late_answer(flow: &Flow<'_>, trail: &Trail<'_>) -> bool {
    let last = trail.last();
    let site = flow.node(last.node).site(&last.event);
    last.direction == Reply
        && last.packet.tunnel.is_none()
        && last.packet.tuple == flow.tuple().reversed()
        && site.is_some_and(|site| match site.reason() {
            Some(reason) => reason == "NO_SOCKET",
            None => site.function_in(&["__udp4_lib_rcv", "__udp6_lib_rcv", "udp_rcv", "udpv6_rcv"]),
        })
}

#[derive(Default)]
struct Sightings {
    /// Its position among the datagrams, by when it was last seen.
    order: usize,
    legs: HashSet<usize>,
    drops: usize,
}

/// The latest datagram that is known to have failed.
fn confirmed_failure<'a>(
    flow: &'a Flow<'a>,
    direction: Direction,
    confirm: Confirm<'_>,
) -> Option<Failure<'a>> {
    let mut datagrams: HashMap<Fingerprint, Sightings> = HashMap::default();
    for (order, step) in flow.sent(direction).enumerate() {
        let seen = datagrams.entry(Fingerprint::of(&step.packet)).or_default();
        if seen.legs.iter().all(|&leg| leg == step.leg) {
            seen.order = order;
        }
        seen.legs.insert(step.leg);
        seen.drops += usize::from(step.harm != Harm::None);
    }
    let total = datagrams.values().map(|seen| seen.drops.max(1)).sum();
    // One that passed through a second node may still have gone astray from there.
    let latest = datagrams.values().map(|seen| seen.order).max();
    let doubtful = |seen: &Sightings| seen.drops > 0 || seen.legs.len() == 1 || Some(seen.order) == latest;
    let mut suspects: Vec<_> = datagrams.iter().filter(|(_, seen)| doubtful(seen)).collect();
    suspects.sort_unstable_by_key(|(_, seen)| std::cmp::Reverse((seen.drops > 0, seen.order)));
    // The last ones may have been sent when the far node had stopped recording, so the sample is spread out.
    let stride = suspects.len().div_ceil(MOST_SUSPECTS).max(1);
    let sample = suspects.iter().take(1).chain(suspects.iter().skip(1).step_by(stride));
    let mut failure =
        sample.filter_map(|&(&packet, _)| trail(flow, direction, packet)).find_map(|trail| {
            let sound =
                (trail.fate == Fate::Arrived && !trail.last().is_drop()) || is_late_answer(flow, &trail);
            let certain = trail.fate == Fate::Dropped;
            let failure = Failure::new(flow, direction, trail);
            (!sound && (certain || confirm(&failure))).then_some(failure)
        })?;
    let alike: usize = match failure.trail.last().is_drop() {
        true => datagrams.values().map(|seen| seen.drops).sum(),
        false => suspects.len().max(failure.trail.attempts.len()),
    };
    failure.tally = Some((alike, alike.max(total)));
    Some(failure)
}

/// Whether the client asked the same again, and then had its answer.
fn was_retried(flow: &Flow<'_>, failure: &Failure<'_>) -> bool {
    let Some(reply) =
        last_trail(flow, Reply).filter(|reply| reply.fate == Fate::Arrived && !reply.last().is_drop())
    else {
        return false;
    };
    let lost = failure.trail.first();
    let later = |step: &Step| step.leg == lost.leg && step.event.time.since(lost.event.time) > RETRY;
    failure.tally.is_none_or(|(failed, _)| failed < OUTAGE)
        && flow.sent(failure.direction).any(|step| later(step) && step.packet.payload >= lost.packet.payload)
        && reply.steps().any(later)
}
