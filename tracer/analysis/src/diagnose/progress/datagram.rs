//! UDP and ICMP have no acknowledgements, so each datagram is judged by its own trail.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::fragments::{self, Incomplete};
use super::{ANSWER_TIMEOUT, Delivery, Doubt, Failure, Observed, Progress, Silence};
use crate::diagnose::transit::{Transit, TransitFate};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, DropClass, Fate, Fingerprint, Flow, Step, Trail};

/// How many of a stream's doubtful datagrams are looked into.
const MAX_SUSPECTS: usize = 8;
/// A client that asks again and is answered has recovered. With this many failures it has had an outage.
const OUTAGE: u64 = 3;
/// An answer that comes sooner after a failed datagram is another datagram's.
const RETRY: Duration = Duration::from_millis(50);

/// Packets that overtake each other can put a count by IP ids out by this many.
const COUNT_SLACK: u64 = 2;

pub fn assess<'a>(observed: Observed<'a, '_>) -> Progress<'a> {
    let flow = observed.flow;
    let mut setback = None;
    for direction in [Request, Reply] {
        let failure = (missing_fragment(observed, direction)
            .or_else(|| lost_between_nodes(observed, direction)))
        .or_else(|| confirmed_failure(observed, direction));
        if let Some(failure) = failure {
            if !was_retried(flow, &failure) {
                return Progress::Failed(failure);
            }
            setback = Some(failure);
        }
    }
    let delivered = |setback| match [Request, Reply].into_iter().find(|&it| may_hide_loss(observed, it)) {
        Some(direction) => Progress::Unclear(Doubt::Skipped(direction)),
        None => Progress::Delivered(Delivery { setback, remark: None }),
    };
    let Some(leg) = flow.first_leg(Request) else {
        return match last_trail(flow, Reply) {
            Some(trail) if trail.fate == Fate::Arrived => delivered(setback),
            Some(trail) => observed.failed(Reply, trail),
            None => Progress::Remnant,
        };
    };
    if let Some(progress) = answered_too_late(flow, leg) {
        return progress;
    }
    let last_reply = flow.sent(Reply).rfind(|step| step.leg == leg).map(|step| step.event.time);
    // Of the requests since the last answer, the latest that had time to get one.
    let is_due = |step: &&Step| {
        let (time, until) = (step.event.time, flow.node(step.node).until);
        step.leg == leg && Some(time) > last_reply && until.since(time) >= ANSWER_TIMEOUT
    };
    let due = flow.sent(Request).rfind(is_due).map(|step| (Fingerprint::of(&step.packet), step.event.time));
    let request = due.map_or_else(|| last_trail(flow, Request), |(packet, _)| trail(flow, Request, packet));
    let Some(request) = request else { return Progress::Remnant };
    let sent = due.map(|(_, time)| time).or(request.attempts.last().copied()).unwrap_or_default();
    let waited = flow.node(request.first().node).until.since(sent);
    let wants_answer = flow.tuple().proto.is_icmp() || flow.is_dns();
    // The last of many questions may have been cut off by the trace's end, or its answer by the budget.
    let excused =
        last_reply.is_some() && (waited < ANSWER_TIMEOUT || flow.is_thinned(request.first().node, Reply));
    let overdue = wants_answer && last_reply.is_none_or(|time| time < sent) && !excused;
    match last_trail(flow, Reply) {
        // A client that keeps asking after an answer left for it is no proof that the answer got there.
        Some(reply) if !any_arrived(flow, Reply) => observed.failed(Reply, reply),
        _ if overdue && request.fate == Fate::Arrived && was_answered(flow, &request) => {
            last_sent_reply(observed)
        }
        _ if overdue && request.fate == Fate::Arrived => {
            let failure = observed.failure(Request, request);
            match observed.confirms(&failure) {
                true => Progress::Failed(failure),
                false => Progress::Silent { trail: failure.trail, waited, silence: Silence::NoDatagram },
            }
        }
        _ if !overdue && (last_reply.is_some() || any_arrived(flow, Request)) => delivered(setback),
        _ => observed.failed(Request, request),
    }
}

/// A DNS server took a second or more for its first answer, and by then the client had closed its socket.
fn answered_too_late<'a>(flow: &'a Flow<'a>, client_leg: usize) -> Option<Progress<'a>> {
    let server_leg = flow.home_leg(Reply).filter(|_| flow.is_dns())?;
    let (query, answer) = (flow.on_leg(Request, server_leg).next()?, flow.on_leg(Reply, server_leg).next()?);
    let waited =
        Some(answer.event.time.since(query.event.time)).filter(|&waited| waited >= ANSWER_TIMEOUT)?;
    let answer = trail(flow, Reply, Fingerprint::of(&answer.packet))?;
    let trail = trail(flow, Request, Fingerprint::of(&query.packet))?;
    (answer.last().leg == client_leg && is_late_answer(flow, &answer)).then_some(Progress::Silent {
        trail,
        waited,
        silence: Silence::LateDatagram,
    })
}

/// Whether the server sent anything after the request reached it.
fn was_answered(flow: &Flow<'_>, request: &Trail<'_>) -> bool {
    let arrival = request.last();
    flow.on_leg(Reply, arrival.leg).any(|step| step.event.time > arrival.event.time)
}

/// Replies that look alike would read as one that arrived, so this follows only the last transmission.
fn last_sent_reply<'a>(observed: Observed<'a, '_>) -> Progress<'a> {
    let flow = observed.flow;
    let last = flow.first_leg(Reply).and_then(|leg| flow.on_leg(Reply, leg).next_back());
    last.and_then(|last| Trail::up_to(flow, last))
        .map_or(Progress::Remnant, |trail| observed.failed(Reply, trail))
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

fn missing_fragment<'a>(observed: Observed<'a, '_>, direction: Direction) -> Option<Failure<'a>> {
    fragments::incomplete(observed.flow, direction).take(MAX_SUSPECTS).find_map(|incomplete| match incomplete
    {
        Incomplete::Missing(trail) => Some(observed.failure(direction, trail)),
        Incomplete::Unsure => None,
    })
}

/// The latest datagram that left one node and did not reach the next. A drop on a node says more, and comes first.
fn lost_between_nodes<'a>(observed: Observed<'a, '_>, direction: Direction) -> Option<Failure<'a>> {
    if observed.flow.sent(direction).any(|step| step.drop_class == DropClass::Discarded) {
        return None;
    }
    observed.transits.toward(direction).find_map(|path| {
        let count = path.count();
        let last = |fate: TransitFate| {
            path.packets.iter().rfind(|it| it.fate == fate && !it.sent.packet.is_later_fragment())
        };
        let by_count = path.by_ip_ids.is_some_and(|count| count.lost() > COUNT_SLACK);
        let example = last(TransitFate::Lost).or(last(TransitFate::Skipped).filter(|_| by_count))?;
        let failure = Failure {
            tally: Some((count.lost().max(1), count.sent)),
            is_by_count: !example.is_lost(),
            ..observed.failure(direction, Trail::up_to(observed.flow, example.sent)?)
        };
        observed.confirms(&failure).then_some(failure)
    })
}

/// Whether the budget left out datagrams or fragments on a path that is known to lose some.
fn may_hide_loss(observed: Observed<'_, '_>, direction: Direction) -> bool {
    observed.transits.toward(direction).any(|path| {
        let is_hidden = |packet: &Transit<'_>| packet.fate == TransitFate::Skipped;
        path.packets.iter().any(is_hidden) && observed.context.paths().total(path.from, path.to).lost() > 0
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
fn confirmed_failure<'a>(observed: Observed<'a, '_>, direction: Direction) -> Option<Failure<'a>> {
    let flow = observed.flow;
    let mut datagrams: HashMap<Fingerprint, Sightings> = HashMap::default();
    for (order, step) in flow.sent(direction).enumerate() {
        let seen = datagrams.entry(Fingerprint::of(&step.packet)).or_default();
        if seen.legs.iter().all(|&leg| leg == step.leg) {
            seen.order = order;
        }
        seen.legs.insert(step.leg);
        seen.drops += usize::from(step.drop_class != DropClass::Harmless);
    }
    let total = datagrams.values().map(|seen| seen.drops.max(1)).sum();
    // One that passed through a second node may still have gone astray from there.
    let latest = datagrams.values().map(|seen| seen.order).max();
    let doubtful = |seen: &Sightings| seen.drops > 0 || seen.legs.len() == 1 || Some(seen.order) == latest;
    let mut suspects: Vec<_> = datagrams.iter().filter(|(_, seen)| doubtful(seen)).collect();
    suspects.sort_unstable_by_key(|(_, seen)| std::cmp::Reverse((seen.drops > 0, seen.order)));
    // The last ones may have been sent when the far node had stopped recording, so the sample is spread out.
    let stride = suspects.len().div_ceil(MAX_SUSPECTS).max(1);
    let sample = suspects.iter().take(1).chain(suspects.iter().skip(1).step_by(stride));
    let mut failure =
        sample.filter_map(|&(&packet, _)| worst_trail(flow, direction, packet)).find_map(|trail| {
            let healthy =
                (trail.fate == Fate::Arrived && !trail.last().is_drop()) || is_late_answer(flow, &trail);
            let certain = trail.fate == Fate::Dropped;
            let failure = observed.failure(direction, trail);
            (!healthy && (certain || observed.confirms(&failure))).then_some(failure)
        })?;
    let alike: usize = match failure.trail.last().is_drop() {
        true => datagrams.values().map(|seen| seen.drops).sum(),
        false => suspects.len().max(failure.trail.attempts.len()),
    };
    failure.tally = Some((alike as u64, alike.max(total) as u64));
    Some(failure)
}

/// Without an IP id, datagrams of one size look alike, and one that arrived would hide one that was dropped.
fn worst_trail<'a>(flow: &'a Flow<'a>, direction: Direction, packet: Fingerprint) -> Option<Trail<'a>> {
    let all = trail(flow, direction, packet)?;
    let is_on_the_way = |drop: &&Step| {
        drop.drop_class == DropClass::Discarded
            && drop.packet.ip_id == 0
            && Fingerprint::of(&drop.packet) == packet
            && all.steps().any(|step| step.leg == drop.leg)
    };
    let drop = flow.sent(direction).rfind(is_on_the_way).filter(|_| all.attempts.len() > 1);
    drop.and_then(|drop| Trail::up_to(flow, drop)).filter(|trail| trail.fate == Fate::Dropped).or(Some(all))
}

/// Whether the client asked the same again, and then had its answer.
fn was_retried(flow: &Flow<'_>, failure: &Failure<'_>) -> bool {
    let Some(reply) =
        last_trail(flow, Reply).filter(|reply| reply.fate == Fate::Arrived && !reply.last().is_drop())
    else {
        return false;
    };
    // Without IP ids, the trail may begin with earlier datagrams of the same size.
    let first = failure.trail.first();
    let lost = failure.trail.steps().filter(|step| step.leg == first.leg).last().unwrap_or(first);
    let later = |step: &Step| step.leg == lost.leg && step.event.time.since(lost.event.time) > RETRY;
    failure.tally.is_none_or(|(failed, _)| failed < OUTAGE)
        && flow.sent(failure.direction).any(|step| later(step) && step.packet.payload >= lost.packet.payload)
        && reply.steps().any(later)
}
