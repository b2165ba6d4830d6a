//! What a TCP connection's packets say about its two sockets: what each sent, what each got, and when the client left.

use std::time::Duration;

use podpath_recording::Time;

use super::{Observed, tls};
use crate::diagnose::context::Moment;
use crate::path::Direction::{Reply, Request};
use crate::path::{Body, Direction, Flow, NodeId, Step, TcpFlags, seq_after};

/// Sequence numbers further than this from the latest are long settled, and may have wrapped.
const RECENT_BYTES: u32 = 1 << 27;
/// A client that closes after waiting this long gave up. One that closes sooner changed its mind. It is a little
/// less than the shortest common timeout, one second.
pub const GIVE_UP: Duration = Duration::from_millis(800);
/// What a client says last and wants no answer to is no longer than this: a TLS close_notify, an HTTP/2 GOAWAY.
pub const MAX_GOODBYE: u32 = 64;
/// Packets this close together are one action of a socket.
pub const AT_ONCE: Duration = Duration::from_millis(20);
/// A socket that still sends this long after a reset did not take it.
pub const IGNORED: Duration = Duration::from_millis(100);

pub struct Connection<'a, 'c> {
    pub observed: Observed<'a, 'c>,
    pub flow: &'a Flow<'a>,
    /// The leg nearest to the client.
    pub client_leg: Option<usize>,
    /// The client's first FIN or reset.
    pub closed: Option<&'a Step>,
}

pub fn is_recent(seq: u32, latest: u32) -> bool {
    (seq.wrapping_sub(latest) as i32).unsigned_abs() < RECENT_BYTES
}

/// Whether this packet of the client's side ends the connection.
pub fn closes(flow: &Flow<'_>, step: &Step) -> bool {
    step.packet.is_fin() || (step.packet.is_reset() && !is_outlived(flow, step))
}

/// The client's host resets a reply that missed reverse NAT, while the client's socket goes on. If the server then
/// acknowledges what that socket sent later, it did not take the reset.
fn is_outlived(flow: &Flow<'_>, reset: &Step) -> bool {
    let later =
        |direction| flow.on_leg(direction, reset.leg).filter(|step| step.event.time > reset.event.time);
    let Some(next) = later(Request).find(|step| !step.packet.is_reset()).and_then(|step| step.packet.seq())
    else {
        return false;
    };
    let mut answers = later(Reply).filter(|step| step.event.time.since(reset.event.time) > IGNORED);
    answers.any(|step| step.packet.ack().is_some_and(|ack| seq_after(ack, next)))
        && !later(Reply).any(|step| step.packet.is_reset())
}

impl<'a, 'c> Connection<'a, 'c> {
    pub fn new(observed: Observed<'a, 'c>) -> Self {
        let flow = observed.flow;
        let client_leg = flow.first_leg(Request);
        // A reset that only the far node has may be another's, but a FIN is the client's own.
        let closed = (client_leg.and_then(|leg| flow.on_leg(Request, leg).find(|step| closes(flow, step))))
            .or_else(|| flow.sent(Request).find(|step| step.packet.is_fin()));
        Self { observed, flow, client_leg, closed }
    }

    /// A step's time by another node's clock.
    pub fn time_on(&self, node: NodeId, step: &Step) -> Time {
        self.observed.context.at(node, Moment(step.node, step.event.time)).time
    }

    /// From one step to another, on any nodes.
    pub fn between(&self, earlier: &Step, later: &Step) -> Duration {
        self.time_on(earlier.node, later).since(earlier.event.time)
    }

    /// The first sighting of the segment with this direction's last data.
    pub fn last_data(&self, direction: Direction) -> Option<&'a Step> {
        self.last_data_where(direction, |_| true)
    }

    pub fn last_data_where(&self, direction: Direction, wanted: impl Fn(&Step) -> bool) -> Option<&'a Step> {
        let data = self.flow.sent(direction).filter(|step| step.packet.payload > 0 && wanted(step));
        let ends = data.filter_map(|step| Some((step.packet.content()?.1, step)));
        let (latest, _) = ends.clone().next_back()?;
        let home = self.flow.first_leg(direction);
        let recent = ends.filter(|&(end, _)| is_recent(end, latest));
        let rank = |&(end, step): &(u32, &Step)| (-(end.wrapping_sub(latest) as i32), Some(step.leg) != home);
        recent.min_by_key(rank).map(|(_, step)| step)
    }

    /// The sequence number after the last byte of this direction that its receiver is known to have.
    pub fn received(&self, direction: Direction) -> Option<u32> {
        // A client that aborts says in its reset what it has got, and may have sent no ACK for that yet.
        let aborted =
            self.closed.filter(|_| direction == Reply).and_then(|closed| match closed.packet.body {
                Body::Tcp { ack, flags, .. } if flags.has(TcpFlags::ACK) => Some(ack),
                _ => None,
            });
        let acks = aborted
            .into_iter()
            .chain(self.flow.sent(direction.opposite()).filter_map(|step| step.packet.ack()));
        let latest = acks.clone().next_back()?;
        acks.filter(|&ack| is_recent(ack, latest)).max_by_key(|ack| ack.wrapping_sub(latest) as i32)
    }

    /// Whether the receiver acknowledged all bytes before `end`, even if that never reached the sender.
    pub fn has_received(&self, direction: Direction, end: u32) -> bool {
        self.received(direction).is_some_and(|received| !seq_after(end, received))
    }

    pub fn first_byte(&self, direction: Direction) -> Option<u32> {
        let syn = self.flow.sent(direction).find(|step| step.packet.flags().has(TcpFlags::SYN))?;
        Some(syn.packet.content()?.0.wrapping_add(1))
    }

    /// Known only where the handshake was recorded.
    pub fn bytes_sent(&self, direction: Direction) -> Option<u32> {
        let first = self.first_byte(direction)?;
        let end = self.last_data(direction).and_then(|step| step.packet.content());
        Some(end.map_or(0, |(_, end)| end.wrapping_sub(first)))
    }

    /// Whether the server sent any data before the client sent this segment.
    pub fn server_spoke_before(&self, request: &Step) -> bool {
        match self.first_byte(Reply) {
            Some(first) => request.packet.ack() != Some(first),
            None => self.flow.sent(Reply).any(|step| step.packet.payload > 0),
        }
    }

    /// The client's last data that may want an answer. A few bytes together with its close want none.
    pub fn last_request(&self) -> Option<&'a Step> {
        let last = self.last_data(Request)?;
        let is_goodbye = |step: &Step| {
            step.packet.payload <= MAX_GOODBYE
                && self.closed.is_some_and(|closed| self.between(step, closed) < AT_ONCE)
                && self.server_spoke_before(step)
        };
        if is_goodbye(last) { self.last_data_where(Request, |step| !is_goodbye(step)) } else { Some(last) }
    }

    /// The server's sequence number at which an answer to this request begins.
    fn start_of_answer(&self, request: &Step) -> Option<u32> {
        tls::end_of_tickets(self, request).or(request.packet.ack())
    }

    /// The server's first data after this request.
    pub fn answer_to(&self, request: &Step) -> Option<&'a Step> {
        let known = self.start_of_answer(request)?;
        let is_new = |end: u32| seq_after(end, known) && is_recent(end, known);
        let answers = self.flow.sent(Reply).filter(|step| step.packet.payload > 0);
        let answers = answers.filter(|step| step.packet.content().is_some_and(|(_, end)| is_new(end)));
        answers.min_by_key(|step| Some(step.leg) != self.flow.first_leg(Reply))
    }

    /// Whether the client got any data after it sent this request.
    pub fn took_answer_to(&self, request: &Step) -> bool {
        let Some((known, received)) = self.start_of_answer(request).zip(self.received(Reply)) else {
            return false;
        };
        let only_fin = received == known.wrapping_add(1) && self.answer_to(request).is_none();
        seq_after(received, known) && !only_fin
    }

    /// When the client left, if this is known. A FIN that follows the server's ACK may have waited for it a long time.
    pub fn left(&self) -> Option<&'a Step> {
        self.closed.filter(|closed| {
            let just_before = |step: &Step| {
                step.event.time <= closed.event.time && closed.event.time.since(step.event.time) < AT_ONCE
            };
            let is_queued = || {
                self.flow.counters(Request).retransmissions > 0
                    && self
                        .flow
                        .on_leg(Reply, closed.leg)
                        .any(|step| just_before(step) && step.packet.payload == 0)
            };
            closed.packet.is_reset() || !is_queued()
        })
    }
}
