//! How far a flow got, going by its protocol alone: which packet, if any, is the one that failed.

mod datagram;
mod fragments;
mod tcp;

use std::time::Duration;

use podpath_recording::Proto;

pub use self::tcp::{Reset, Resetter, Waiting};
use super::context::Context;
use super::paths::LossRun;
use super::transit::Transits;
use super::{Cause, Remark};
use crate::path::{Direction, Fate, Flow, IcmpErrorKind, Step, Trail};

/// A client that has waited this long for an answer has noticed.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A reject sends its answer first, and over loopback that has arrived by the time the packet is dropped.
const ANSWERED_BEFORE_DROPPED: Duration = Duration::from_millis(20);

/// A flow with all that its progress is judged by.
#[derive(Clone, Copy)]
pub struct Observed<'a, 'c> {
    pub context: Context<'a>,
    pub flow: &'a Flow<'a>,
    pub transits: &'a Transits<'a>,
    /// For a packet that may or may not have failed: the cause, if it is known to have failed.
    pub confirm: &'c dyn Fn(&Failure<'_>) -> Option<Cause>,
}

pub enum Progress<'a> {
    Delivered(Delivery<'a>),
    Failed(Failure<'a>),
    /// A reset that the client did not send cut off an open connection.
    Reset(Reset<'a>),
    /// The request arrived, and the server said nothing.
    Silent {
        trail: Trail<'a>,
        waited: Duration,
        silence: Silence,
    },
    /// A healthy flow and a failed one could both look like this.
    Unclear(Doubt),
    /// Only the last packets of a connection, which say nothing about it.
    Remnant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silence {
    /// The client closed the connection, or sent a datagram that must be answered at once.
    GaveUp {
        answered_before: bool,
    },
    NoDatagram,
    /// The answer to a DNS query came when the client had closed its socket.
    LateDatagram,
    /// The client aborted an upload that the server had stopped reading.
    NotReading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// The client still waited when the recording ended, after this long.
    StillWaiting(Duration),
    /// The client sent data several times and closed, and the server neither answered nor closed.
    OneWayNotClosed,
    /// The client closed after this long with data missing, and retransmissions had taken that long.
    SlowThenClosed(Duration),
    /// All data arrived, and this direction's FIN did not.
    CloseNotSeen(Direction),
    /// The server reset the connection right behind a short answer.
    ResetAfterAnswer,
    /// The budget left out datagrams or fragments of this direction, and some may be lost.
    Skipped(Direction),
}

#[derive(Default)]
pub struct Delivery<'a> {
    /// A packet that failed before a later one got through.
    pub setback: Option<Failure<'a>>,
    pub remark: Option<Remark>,
}

pub struct Failure<'a> {
    pub direction: Direction,
    pub trail: Trail<'a>,
    /// The reset or ICMP error that answered it.
    pub refusal: Option<Trail<'a>>,
    /// Of a stream of datagrams: how many failed, of how many that were recorded.
    pub tally: Option<(u64, u64)>,
    /// The tally is by count, and the trail is only one packet that may be among the lost.
    pub is_by_count: bool,
    pub persistence: Persistence,
    /// What the flow lost in a row between the nodes, where the trail ends.
    pub run: LossRun,
}

/// How much of a failure's story is in the recordings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Persistence {
    /// The sender would still try again, and has hardly begun to.
    Brief,
    /// It has tried in vain for a second or more, and still tries.
    Repeated,
    /// It gave up, or never tries again.
    Final,
}

pub fn assess<'a>(observed: Observed<'a, '_>) -> Progress<'a> {
    match observed.flow.tuple().proto {
        Proto::TCP => tcp::assess(observed),
        _ => datagram::assess(observed),
    }
}

impl<'a> Observed<'a, '_> {
    /// A final one, unless the caller knows better.
    fn failure(&self, direction: Direction, trail: Trail<'a>) -> Failure<'a> {
        let flow = self.flow;
        let path = self.transits.toward(direction).find(|path| path.from == trail.last().node);
        let run = path.map(|path| LossRun::of(flow, path)).unwrap_or_default();
        let refusal = refusal(flow, direction, &trail);
        Failure { refusal, run, ..Failure::of_trail(direction, trail) }
    }

    fn failed(&self, direction: Direction, trail: Trail<'a>) -> Progress<'a> {
        Progress::Failed(self.failure(direction, trail))
    }

    fn confirms(&self, failure: &Failure<'_>) -> bool {
        (self.confirm)(failure).is_some()
    }
}

/// The last reset or ICMP error that may answer the trail's packet.
fn refusal<'a>(flow: &'a Flow<'a>, direction: Direction, trail: &Trail<'a>) -> Option<Trail<'a>> {
    let first = trail.first();
    let since = trail.attempts.first().copied().unwrap_or(first.event.time);
    let answers = |step: &&Step| {
        step.direction != direction
            && (step.leg != first.leg || step.event.time.plus(ANSWERED_BEFORE_DROPPED) >= since)
            && (step.packet.is_reset() || step.packet.error().is_some())
    };
    let kind = |step: &Step| {
        (step.packet.is_reset(), step.packet.error().map(|error| (error.icmp_type, error.code)))
    };
    let answer = flow.steps.iter().rfind(answers)?;
    let is_alike = |step: &Step| kind(step) == kind(answer);
    let reaches_sender = |refusal: &Trail<'_>| refusal.last().leg == first.leg;
    let last = Trail::of(flow, direction.opposite(), is_alike)?;
    if reaches_sender(&last) {
        return Some(last);
    }
    // Packets that waited for a neighbour are all answered at once, and those answers can't be told apart on their way.
    Trail::earliest(flow, direction.opposite(), is_alike).filter(reaches_sender).or(Some(last))
}

impl<'a> Failure<'a> {
    pub fn of_trail(direction: Direction, trail: Trail<'a>) -> Self {
        let (persistence, run) = (Persistence::Final, LossRun::default());
        Self { direction, trail, refusal: None, tally: None, is_by_count: false, persistence, run }
    }

    /// Whether the refusal got to the client, or as near to it as anything was recorded.
    pub fn client_was_told(&self) -> bool {
        self.direction == Direction::Request
            && self.refusal.as_ref().is_some_and(|refusal| {
                let is_final = refusal.last().packet.error().is_none_or(|error| {
                    // TCP sends a smaller segment by itself, and a datagram's sender gets an error.
                    let absorbed = match error.kind() {
                        IcmpErrorKind::TooBig => refusal.last().packet.tuple.proto == Proto::TCP,
                        other => other == IcmpErrorKind::ReassemblyTimeout,
                    };
                    !error.about_tunnel && !absorbed
                });
                is_final && refusal.fate != Fate::Dropped && refusal.last().leg == self.trail.first().leg
            })
    }
}
