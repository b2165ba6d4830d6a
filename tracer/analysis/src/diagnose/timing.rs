//! Where a flow's time went. Two nodes' clocks differ, but a request and its reply cancel the offset, and every
//! other time here is taken on one node.

use std::time::Duration;

use foldhash::HashMap;
use podpath_recording::{EventKind, Proto, Time};
use serde::Serialize;

use super::transit::{Transit, Transits};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fingerprint, Flow, Step, TcpFlags};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Timing {
    /// Between the nodes, or else from the one recorded node to the other end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_ms: Option<f64>,
    /// The longest that the server took from the end of a request to the start of its answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server_ms: Option<f64>,
    /// TCP segments that were sent again. Of a busy flow, the budget may hide some.
    pub retransmissions: u64,
    /// All TCP segments that were sent, without bare acknowledgements unless the budget hid them.
    #[serde(skip)]
    pub segments: u64,
    /// How long the two ends waited for their retransmission timers.
    #[serde(skip_serializing_if = "is_zero")]
    pub retransmission_ms: f64,
    /// How long a receiver had no room for more data.
    #[serde(skip_serializing_if = "is_zero")]
    pub window_full_ms: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeTime>,
}

/// How long the flow's packets took from their first sighting on a node to their last.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct NodeTime {
    pub node: String,
    pub median_ms: f64,
    pub longest_ms: f64,
    /// That of the packet that took the longest.
    #[serde(skip)]
    pub direction: Direction,
}

fn is_zero(number: &f64) -> bool {
    *number == 0.0
}

/// To the microsecond.
pub fn milliseconds(span: Duration) -> f64 {
    span.as_micros() as f64 / 1000.0
}

pub fn median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: smallvec::SmallVec<[T; 16]> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

/// Each is a receiver's time less a sender's.
pub fn round_trip_ms(there: Option<i64>, back: Option<i64>) -> Option<f64> {
    Some(milliseconds(Duration::from_nanos(u64::try_from(there?.checked_add(back?)?).ok()?)))
}

impl Timing {
    pub fn of(flow: &Flow<'_>, transits: &Transits<'_>) -> Self {
        let round_trip_ms = match flow.has_capture() {
            true => past_a_capture(flow).map(milliseconds).or_else(|| between_nodes(transits)),
            false => between_nodes(transits).or_else(|| handshake(flow).map(milliseconds)),
        };
        let counters = [Request, Reply].map(|direction| flow.counters(direction));
        let resent = |direction: Direction| {
            let lost = transits.toward(direction).filter_map(|path| path.by_ip_ids).map(|count| count.lost());
            let recorded = u64::from(flow.counters(direction).retransmissions);
            if recorded == 0 { 0 } else { lost.fold(recorded, u64::max) }
        };
        Self {
            round_trip_ms,
            server_ms: server_delay(flow, round_trip_ms),
            retransmissions: resent(Request) + resent(Reply),
            segments: counters.iter().map(|sender| u64::from(sender.segments)).sum(),
            retransmission_ms: milliseconds(timer_wait(flow)),
            window_full_ms: milliseconds(counters[0].window_closed().max(counters[1].window_closed())),
            nodes: flow
                .steps
                .chunk_by(|a, b| a.leg == b.leg)
                .filter_map(|leg| inside_node(flow, leg))
                .collect(),
        }
    }
}

/// Both ends may wait at once, so the longer wait counts.
pub fn timer_wait(flow: &Flow<'_>) -> Duration {
    flow.counters(Request).timer_wait().max(flow.counters(Reply).timer_wait())
}

/// The offsets cancel only if the replies pass the same nodes as the requests.
fn between_nodes(transits: &Transits<'_>) -> Option<f64> {
    let mut total = None;
    for there in transits.toward(Request) {
        let back = transits.toward(Reply).find(|back| (back.from, back.to) == (there.to, there.from))?;
        let [there, back] = [there, back].map(|path| median(path.packets.iter().filter_map(Transit::nanos)));
        total = Some(total.unwrap_or(0.0) + round_trip_ms(there, back)?);
    }
    total
}

/// A kernel answers a SYN, a SYN-ACK and an echo request at once. A packet that was sent twice gives no time.
fn handshake(flow: &Flow<'_>) -> Option<Duration> {
    let (direction, leg) = [Request, Reply].into_iter().find_map(|it| Some((it, flow.home_leg(it)?)))?;
    answer_time(flow, direction, leg)
}

/// A capture may be anywhere between the ends, so the round trip is the way to the server and back plus that to the
/// client and back. For an echo, only the first is known.
fn past_a_capture(flow: &Flow<'_>) -> Option<Duration> {
    let leg = flow.first_leg(Request)?;
    let to_client = answer_time(flow, Reply, leg).or(flow.tuple().proto.is_icmp().then_some(Duration::ZERO));
    Some(answer_time(flow, Request, leg)? + to_client?)
}

/// From this direction's SYN or echo request to its answer, on one leg.
fn answer_time(flow: &Flow<'_>, direction: Direction, leg: usize) -> Option<Duration> {
    let opens = |step: &&Step| step.packet.flags().has(TcpFlags::SYN) || step.packet.tuple.proto.is_icmp();
    let asked = flow.on_leg(direction, leg).find(opens)?;
    let answer = flow
        .on_leg(direction.opposite(), leg)
        .find(|step| step.event.time > asked.event.time && !step.packet.is_syn())?;
    let is_copy = |step: &Step| {
        (step.event.kind, step.event.netns, step.event.device)
            == (asked.event.kind, asked.event.netns, asked.event.device)
            && (!step.event.lacks_direction() || step.packet.ttls() == asked.packet.ttls())
            && (asked.event.time < step.event.time && step.event.time < answer.event.time)
    };
    let is_answer = direction == Request || asked.packet.tuple.proto == Proto::TCP;
    (is_answer && !flow.on_leg(direction, leg).any(is_copy))
        .then(|| answer.event.time.since(asked.event.time))
}

fn server_delay(flow: &Flow<'_>, round_trip_ms: Option<f64>) -> Option<f64> {
    let leg = flow.first_leg(Reply)?;
    let on_the_way = match flow.home_leg(Reply) {
        Some(_) => 0.0,
        // How far it is from a capture to a DNS server is not known, so that counts as the server's time.
        None if flow.has_capture() && flow.is_dns() => 0.0,
        None if flow.has_capture() => milliseconds(answer_time(flow, Request, leg)?),
        None => round_trip_ms?,
    };
    let (mut request, mut longest): (Option<&Step>, Option<Duration>) = (None, None);
    let has_data = |step: &&Step| step.leg == leg && step.packet.payload > 0 && step.packet.error().is_none();
    for step in flow.steps.iter().filter(has_data) {
        if step.direction == Request {
            request = Some(step);
        } else if let Some(request) = request.take().filter(|request| is_answer(request, step)) {
            longest = longest.max(Some(step.event.time.since(request.event.time)));
        }
    }
    longest.map(|longest| ((milliseconds(longest) - on_the_way).max(0.0) * 1000.0).round() / 1000.0)
}

/// Whether nothing came between the two that the budget left out.
fn is_answer(request: &Step, reply: &Step) -> bool {
    match request.packet.content().zip(reply.packet.content()) {
        Some(((_, end), (start, _))) => {
            reply.packet.ack() == Some(end) && request.packet.ack() == Some(start)
        }
        None => reply.event.skipped == 0 && request.run == reply.run,
    }
}

fn inside_node(flow: &Flow<'_>, leg: &[Step]) -> Option<NodeTime> {
    let mut first_seen: HashMap<(Direction, Fingerprint, u32), (&Step, Time)> = HashMap::default();
    let moves = |step: &&Step| matches!(step.event.kind, EventKind::Receive | EventKind::Transmit);
    for step in leg.iter().filter(moves).filter(|step| step.packet.error().is_none()) {
        let fingerprint = Fingerprint::of(&step.packet);
        // Copies of a packet with neither an IP id nor a timestamp look the same.
        if step.packet.ip_id == 0 && step.packet.timestamp == 0 {
            continue;
        }
        let key = (step.direction, fingerprint, step.packet.timestamp ^ step.packet.ack().unwrap_or(0));
        let (first, last) = first_seen.entry(key).or_insert((step, step.event.time));
        let point = |step: &Step| (step.event.kind, step.event.netns, step.event.device);
        if point(first) == point(step) || step.event.skipped > 0 {
            *first = step;
        }
        *last = step.event.time;
    }
    let spans = || first_seen.values().map(|(first, last)| (last.since(first.event.time), first.direction));
    let (longest, direction) = spans().max().filter(|(longest, _)| !longest.is_zero())?;
    Some(NodeTime {
        node: flow.node(leg[0].node).name.clone(),
        median_ms: milliseconds(median(spans().map(|(span, _)| span).filter(|span| !span.is_zero()))?),
        longest_ms: milliseconds(longest),
        direction,
    })
}
