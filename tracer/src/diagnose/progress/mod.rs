//! How far a flow got, going by its protocol alone: which packet, if any, is the one that failed.

mod datagram;
mod tcp;

use std::time::Duration;

use crate::path::{Complaint, Direction, Fate, Flow, Step, Trail};
use crate::recording::Proto;

/// A client that has waited this long for an answer has noticed.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// A reject sends its answer first, and over loopback that has arrived by the time the packet is freed.
const ANSWERED_BEFORE_FREED: Duration = Duration::from_millis(20);

pub enum Progress<'a> {
    Delivered(Delivery<'a>),
    Failed(Failure<'a>),
    /// The request arrived, and the server said nothing.
    Silent {
        trail: Trail<'a>,
        waited: Duration,
        gave_up: bool,
    },
    /// Only the last gasps of a connection, which say nothing about it.
    Remnant,
}

#[derive(Default)]
pub struct Delivery<'a> {
    /// A packet that failed before a later one got through.
    pub setback: Option<Failure<'a>>,
    /// A packet had to be sent again, and where the first one went is not known.
    pub retransmitted: bool,
    /// How long the server, which had spoken before, left the client's last data unanswered until the client closed.
    pub silence: Option<Duration>,
}

pub struct Failure<'a> {
    pub direction: Direction,
    pub trail: Trail<'a>,
    /// The reset or ICMP error that answered it.
    pub refusal: Option<Trail<'a>>,
    /// Of a stream of datagrams: how many failed, of how many that were recorded.
    pub tally: Option<(usize, usize)>,
}

/// Says whether a packet that may or may not have failed has a known cause for failing.
pub type Confirm<'c> = &'c dyn Fn(&Failure<'_>) -> bool;

pub fn assess<'a>(flow: &'a Flow<'a>, confirm: Confirm<'_>) -> Progress<'a> {
    match flow.tuple().proto {
        Proto::TCP => tcp::assess(flow, confirm),
        _ => datagram::assess(flow, confirm),
    }
}

impl<'a> Failure<'a> {
    fn new(flow: &'a Flow<'a>, direction: Direction, trail: Trail<'a>) -> Self {
        let first = trail.first();
        let since = trail.attempts.first().copied().unwrap_or(first.event.time);
        let answers = |step: &&Step| {
            step.direction != direction
                && (step.leg != first.leg || step.event.time.plus(ANSWERED_BEFORE_FREED) >= since)
                && (step.packet.is_reset() || step.packet.error().is_some())
        };
        let kind = |step: &Step| {
            (step.packet.is_reset(), step.packet.error().map(|error| (error.icmp_type, error.code)))
        };
        let refusal = flow
            .steps
            .iter()
            .rfind(answers)
            .and_then(|answer| Trail::of(flow, direction.opposite(), |step| kind(step) == kind(answer)));
        Self { direction, trail, refusal, tally: None }
    }

    /// Whether the refusal got to the client, or as near to it as anything was recorded.
    pub fn client_was_told(&self) -> bool {
        self.direction == Direction::Request
            && self.refusal.as_ref().is_some_and(|refusal| {
                let final_word = refusal.last().packet.error().is_none_or(|error| {
                    // TCP sends a smaller segment by itself, and a datagram's sender gets an error.
                    let absorbed = match error.complaint() {
                        Complaint::TooBig => refusal.last().packet.tuple.proto == Proto::TCP,
                        other => other == Complaint::ReassemblyTimeout,
                    };
                    !error.about_tunnel && !absorbed
                });
                final_word && refusal.fate != Fate::Dropped && refusal.last().leg == self.trail.first().leg
            })
    }
}

fn failed<'a>(flow: &'a Flow<'a>, direction: Direction, trail: Trail<'a>) -> Progress<'a> {
    Progress::Failed(Failure::new(flow, direction, trail))
}
