//! Whether a node's recording would have shown a packet that was sent to it. Only then does its absence mean anything.

use std::time::Duration;

use podpath_recording::Time;

use crate::diagnose::Evidence;
use crate::diagnose::context::{Context, Moment};
use crate::path::{BlindSpans, Flow, NodeId, Packet, RecordedNode, Step, TcpFlags};

/// Events that were lost this close to a packet's time may have been the packet's.
pub const LOSS_MARGIN: Duration = Duration::from_secs(1);
/// Where two recordings share no packet, the wall clocks decide: the far one must have begun before the packet was
/// sent, and must go on for this much longer than the packet can have taken.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
/// A packet may take this much longer than usual on any network.
const LATE: Duration = Duration::from_millis(50);
const EARLY: Duration = Duration::from_millis(5);

/// Why a packet that no other recording has may still have arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnknownReason {
    NotRecorded,
    Filtered,
    /// The far recording leaves out whole flows or kinds of event.
    Partial,
    NotThen,
    /// On this node.
    EventsLost(String),
    Skipped,
}

/// The far node's view of one direction of a flow.
pub struct FarView<'a> {
    far: &'a RecordedNode,
    blind: BlindSpans,
    /// What to add to a packet's time of sending for the earliest and the latest time of its arrival.
    earliest: i128,
    latest: i128,
    evidence: Evidence,
}

impl<'a> FarView<'a> {
    /// `sent` is any transmission toward `far`. Queues on the way delay a packet by up to `queueing` more than usual.
    pub fn new(
        context: &Context<'a>,
        flow: &Flow<'a>,
        sent: &Step,
        far: NodeId,
        queueing: Duration,
    ) -> Result<Self, UnknownReason> {
        let node = flow.node(far);
        let filter = &node.header.filter;
        let looks_inside = (sent.packet.tunnel)
            .is_none_or(|tunnel| tunnel.vni.is_none() || filter.vxlan_ports.contains(&tunnel.outer.dport));
        let was_seen = || flow.sent(sent.direction).any(|step| step.node == far && flow.enters(step));
        if !((looks_inside && filter.matches(sent.packet.tuple))
            || filter.matches(sent.outermost())
            || was_seen())
        {
            return Err(UnknownReason::Filtered);
        }
        if node.header.failures_only || !node.header.features.receives {
            return Err(UnknownReason::Partial);
        }
        let nanos = |span: Duration| span.as_nanos() as i128;
        let (earliest, typical, evidence) = match context.clocks.transit(sent.node, far) {
            Some((least, typical)) => (least - nanos(EARLY), typical, Evidence::Observed),
            None => {
                let offset = context.wall_offset(Moment(sent.node, Time(0)), far);
                (offset, offset + nanos(CLOCK_TOLERANCE), Evidence::Inferred)
            }
        };
        let latest = typical + nanos(LATE + queueing);
        Ok(Self { far: node, blind: flow.blind_spans(far, sent.direction), earliest, latest, evidence })
    }

    /// Whether a packet that was sent at this time can be there by that time of the far node's. The packets that
    /// the clocks go by may all have been late.
    pub fn can_arrive(&self, sent: Time, by: Time) -> bool {
        i128::from(sent.0) + self.earliest <= i128::from(by.plus(LATE).0)
    }

    /// How sure it is that the packet, sent at this time, would be in the recording if it had arrived.
    pub fn would_show(&self, packet: &Packet, sent: Time) -> Result<Evidence, UnknownReason> {
        self.would_show_by(packet, sent, Time(u64::MAX))
    }

    /// The same for a packet that would have arrived by this time of the far node's.
    pub fn would_show_by(&self, packet: &Packet, sent: Time, by: Time) -> Result<Evidence, UnknownReason> {
        let there = |shift: i128| u64::try_from(i128::from(sent.0) + shift).ok().map(Time);
        let (from, to) = (there(self.earliest).zip(there(self.latest)))
            .filter(|&(from, to)| self.far.header.ready <= from && to <= self.far.until)
            .ok_or(UnknownReason::NotThen)?;
        if self.far.lost_during(from, to, LOSS_MARGIN) {
            return Err(UnknownReason::EventsLost(self.far.name.clone()));
        }
        let has_own_budget = packet.flags().has(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST);
        if !has_own_budget && self.blind.touch(from, to.min(by)) {
            return Err(UnknownReason::Skipped);
        }
        Ok(self.evidence)
    }
}
