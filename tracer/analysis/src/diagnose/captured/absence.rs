//! When a packet's absence from the next place proves that it never got there.
//!
//! A trace knows its filter and its end. A capture has to show both: it has packets like this one that took the same
//! way, and it has packets from before and after the time.

use std::time::Duration;

use foldhash::HashMap;
use podpath_recording::{Time, Tuple};

use crate::diagnose::context::{Context, Moment};
use crate::diagnose::transit::{FarView, LOSS_MARGIN, admits, gaps};
use crate::path::{Direction, Flow, NodeId, Packet, RecordedNode, Step, TcpFlags, Trail};

/// A packet may take this much longer than usual.
const LATE: Duration = Duration::from_millis(50);

/// A packet at one place, without what differs from one connection to the next: the client's port.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    at: NodeId,
    tuple: Tuple,
    tunnel: Option<Tuple>,
}

impl Kind {
    fn of(step: &Step) -> Self {
        let mut tuple = step.packet.tuple;
        let is_echo = !tuple.proto.has_ports();
        if step.direction == Direction::Request || is_echo {
            tuple.sport = 0;
        }
        if step.direction == Direction::Reply || is_echo {
            tuple.dport = 0;
        }
        Self { at: step.node, tuple, tunnel: step.packet.tunnel.map(|it| Tuple { sport: 0, ..it.outer }) }
    }
}

/// For each kind of packet, the capture that such packets went on to, and one of them as that capture has it.
#[derive(Default)]
pub struct Witnesses(HashMap<Kind, (NodeId, Packet)>);

/// The next place on a packet's way, which does not have the packet.
pub struct Absence<'a> {
    pub place: &'a RecordedNode,
    /// Why the packet may still have got there, as the end of a sentence.
    pub doubt: Option<&'static str>,
}

const FILTER: &str = "it has no other packet like it, so its filter may have left it out";
const NOT_THEN: &str = "nothing in it shows that it was running at that time";
const INCOMPLETE: &str = "it lacks other packets from that time too";

impl Witnesses {
    pub fn learn(&mut self, flow: &Flow<'_>) {
        for direction in [Direction::Request, Direction::Reply] {
            for &[near, far] in flow.legs_toward(direction).array_windows() {
                let Some((sent, seen)) = last_sighting(near, direction).zip(witness(far, direction)) else {
                    continue;
                };
                // A Service's next connection may go to another backend.
                if flow.is_captured(seen) && sent.packet.tuple == seen.packet.tuple {
                    self.0.entry(Kind::of(sent)).or_insert((seen.node, seen.packet));
                }
            }
        }
    }

    /// None if no further place is known to be on the packet's way.
    pub fn absence<'a>(
        &self,
        context: &Context<'a>,
        flow: &Flow<'a>,
        trail: &Trail<'_>,
    ) -> Option<Absence<'a>> {
        let (hop, last) = (trail.last_hop(), trail.last());
        let legs = flow.legs_toward(last.direction);
        let next_leg = legs.into_iter().skip_while(|leg| leg[0].leg != last.leg).nth(1);
        let usual = self.0.get(&Kind::of(last)).copied();
        let owner = || {
            let (at, _) = context.owner(last.outermost().dst, Moment(last.node, last.event.time))?;
            (at.name() != flow.node(last.node).name).then_some(at.id)
        };
        let far = next_leg.map(|leg| leg[0].node).or(usual.map(|(id, _)| id)).or_else(owner)?;
        let place = flow.node(far);
        let times = [hop.since, last.event.time];
        if !place.is_capture() {
            let view = FarView::new(context, flow, last, far, Duration::ZERO);
            let is_shown =
                view.is_ok_and(|view| times.iter().any(|&time| view.would_show(&last.packet, time).is_ok()));
            return Some(Absence {
                place,
                doubt: (!is_shown).then_some("it may not have recorded such a packet then"),
            });
        }
        let own = next_leg.and_then(|leg| witness(leg, last.direction)).map(|step| step.packet);
        let witnesses = own.into_iter().chain(usual.filter(|&(id, _)| id == far).map(|(_, packet)| packet));
        let doubt_at = |time| {
            let transit = context.clocks.transit(last.node, far).map(|(_, typical)| typical);
            let Some(due) = transit.and_then(|nanos| shifted(time, nanos)) else { return Some(NOT_THEN) };
            doubt_during(place, next_leg, due, due.plus(LATE))
        };
        let doubt = match witnesses.into_iter().any(|seen| admits(&seen, &last.packet)) {
            true => doubt_at(times[0]).and(doubt_at(times[1])),
            false => Some(FILTER),
        };
        Some(Absence { place, doubt })
    }
}

/// The place before a reset's first sighting, if a reset from that end would be there.
pub fn before_reset<'a>(context: &Context<'a>, flow: &Flow<'a>, reset: &Step) -> Option<&'a RecordedNode> {
    let legs = flow.legs_toward(reset.direction);
    let before = legs.into_iter().take_while(|leg| leg[0].leg != reset.leg).last()?;
    let place = flow.node(before[0].node);
    // It lets this direction in, and not only handshakes.
    witness(before, reset.direction)?;
    before.iter().find(|step| admits(&step.packet, &reset.packet))?;
    let (least, _) = context.clocks.transit(before[0].node, reset.node)?;
    let passed = shifted(reset.event.time, -least)?;
    doubt_during(place, Some(before), passed, passed).is_none().then_some(place)
}

fn shifted(time: Time, nanos: i128) -> Option<Time> {
    u64::try_from(i128::from(time.0) + nanos).ok().map(Time)
}

/// `leg` is what the capture has of the flow.
fn doubt_during(capture: &RecordedNode, leg: Option<&[Step]>, from: Time, to: Time) -> Option<&'static str> {
    if from < capture.header.ready || capture.until < to {
        return Some(NOT_THEN);
    }
    let spans_it = leg.is_some_and(|leg| leg[0].event.time <= from && to <= leg[leg.len() - 1].event.time);
    let is_incomplete = capture.header.failures_only
        || capture.lost_during(from, to, LOSS_MARGIN)
        || (capture.left_out.flows > 0 && !spans_it)
        || leg.is_some_and(|leg| gaps(leg).any(|(start, end)| start <= to && from <= end));
    is_incomplete.then_some(INCOMPLETE)
}

/// Where a leg's first packet of this direction left it.
fn last_sighting(leg: &[Step], direction: Direction) -> Option<&Step> {
    let mut own = leg.iter().filter(|step| step.direction == direction && step.packet.error().is_none());
    let first = own.clone().next()?;
    own.rfind(|step| step.packet.body == first.packet.body && !step.is_drop() && !step.is_hook())
}

/// The packet of this direction that shows the most about the filter.
fn witness(leg: &[Step], direction: Direction) -> Option<&Step> {
    let own = leg.iter().filter(|step| step.direction == direction && step.packet.error().is_none());
    own.min_by_key(|step| step.packet.flags().has(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST))
}
