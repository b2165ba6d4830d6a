//! A flow's packets between two places of which at least one is a capture.
//!
//! A capture's filter and its end are not known, and it may have missed packets without saying so. So a packet counts
//! only between two that arrived, and is lost only if nothing shows that it got through.

use podpath_recording::{EventKind, Time};

use super::{
    FlowPath, LOSS_MARGIN, Transit, TransitFate, Transits, arrival_keys, match_alike, match_unique,
    wire_packets,
};
use crate::path::{Direction, Flow, Packet, Step, TcpFlags, seq_after};

const CONTROL: u8 = TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST;

/// Whether a filter that let `seen` in would let in `packet` too, where both have the same addresses and ports. Filters
/// for only SYNs, FINs or resets are common, and none leaves those out.
pub fn admits(seen: &Packet, packet: &Packet) -> bool {
    let kind = |packet: &Packet| packet.flags().0 & CONTROL;
    seen.error().is_none() && (kind(seen) == 0 || kind(seen) == kind(packet))
}

/// The times of a long connection whose events were not kept on this leg.
pub fn gaps(leg: &[Step]) -> impl Iterator<Item = (Time, Time)> {
    leg.array_windows().filter(|[a, b]| a.run != b.run).map(|[a, b]| (a.event.time, b.event.time))
}

impl<'a> Transits<'a> {
    /// From each leg to the next, but for those between two traces.
    pub fn with_captures(flow: &'a Flow<'a>) -> Self {
        let mut all = Self::default();
        for direction in [Direction::Request, Direction::Reply] {
            let legs = flow.legs_toward(direction);
            let pairs = legs.array_windows().filter(|pair| pair.iter().any(|leg| flow.is_captured(&leg[0])));
            all.0.extend(pairs.filter_map(|&[near, far]| pair_up(flow, direction, near, far)));
        }
        all
    }
}

/// One direction's packets where they first passed a leg, or where they last did.
fn at_edge(leg: &[Step], direction: Direction, is_exit: bool) -> Vec<&Step> {
    let moves = |step: &&Step| matches!(step.event.kind, EventKind::Receive | EventKind::Transmit);
    let own =
        leg.iter().filter(moves).filter(|step| step.direction == direction && step.packet.error().is_none());
    let point =
        |step: &Step| (step.event.kind, step.event.netns, step.event.device, step.packet.tunnel.is_some());
    let outwardness = |step: &&Step| {
        let (ttl, outer_ttl) = step.packet.ttls();
        let (ttl, outer_ttl) = if is_exit { (!ttl, outer_ttl.map(|it| !it)) } else { (ttl, outer_ttl) };
        (!step.packet.is_reset(), ttl, (step.event.kind == EventKind::Transmit) == is_exit, outer_ttl)
    };
    let Some(edge) = own.clone().max_by_key(outwardness) else { return Vec::new() };
    // A mirror port may have each packet twice, with two TTLs.
    let is_twin = |step: &Step| step.packet.ttls() != edge.packet.ttls() && step.event.lacks_direction();
    let is_mirrored = own.clone().any(|step| is_twin(step) && step.packet.body == edge.packet.body);
    own.filter(|step| point(step) == point(edge) && !(is_mirrored && is_twin(step))).collect()
}

fn pair_up<'a>(
    flow: &Flow<'_>,
    direction: Direction,
    near: &'a [Step],
    far: &'a [Step],
) -> Option<FlowPath<'a>> {
    let (exits, arrivals) = (at_edge(near, direction, true), at_edge(far, direction, false));
    let mut packets: Vec<Transit<'a>> = exits.into_iter().flat_map(wire_packets).collect();
    let mut found = arrival_keys(&arrivals);
    match_unique(&mut packets, &mut found);
    match_alike(&mut packets, &found, None);
    packets.iter().find(|packet| packet.has_arrived())?;

    let node = flow.node(far[0].node);
    let is_whole = !node.header.failures_only
        && (node.is_capture() || !flow.is_thinned(far[0].node, direction))
        && !node.lost_during(far[0].event.time, far[far.len() - 1].event.time, LOSS_MARGIN);
    if is_whole {
        count_between_arrivals(&mut packets, &arrivals, far);
        excuse_acknowledged(flow, &mut packets, near);
    }
    Some(FlowPath { direction, from: near[0].node, to: far[0].node, packets, by_ip_ids: None })
}

fn count_between_arrivals(packets: &mut [Transit<'_>], arrivals: &[&Step], far: &[Step]) {
    let gaps: Vec<_> = gaps(far).collect();
    let timed = packets.iter().enumerate().filter_map(|(index, packet)| Some((index, packet.arrival()?)));
    for &[(first, from), (last, to)] in timed.collect::<Vec<_>>().array_windows() {
        let is_blind = gaps.iter().any(|&(start, end)| start < to && from < end);
        for packet in &mut packets[first..=last] {
            let is_missing =
                || !is_blind && arrivals.iter().any(|seen| admits(&seen.packet, &packet.sent.packet));
            if !packet.has_arrived() && is_missing() {
                packet.fate = TransitFate::Lost;
            }
        }
    }
    packets.iter_mut().for_each(|packet| packet.is_counted = packet.has_arrived() || packet.is_lost());
}

/// Data that was acknowledged and never sent again did arrive. The far capture missed it, or has it in other segments,
/// and then its lack of a packet without data proves nothing either.
fn excuse_acknowledged(flow: &Flow<'_>, packets: &mut [Transit<'_>], near: &[Step]) {
    let mut has_missed = false;
    for packet in
        packets.iter_mut().filter(|packet| packet.is_lost() && packet.sent.packet.content().is_some())
    {
        let (sent, seq) = (packet.sent, packet.key.0);
        let is_copy = |step: &Step| {
            (step.direction, step.event.kind, step.event.device, step.packet.ttls())
                == (sent.direction, sent.event.kind, sent.event.device, sent.packet.ttls())
                && step.event.time > sent.event.time
                && step.packet.carries(seq)
        };
        let mut acks = flow.sent(sent.direction.opposite()).filter_map(|step| step.packet.ack());
        if !near.iter().any(is_copy) && acks.any(|ack| seq_after(ack, seq)) {
            (packet.fate, packet.is_counted, has_missed) = (TransitFate::Unknown, false, true);
        }
    }
    let is_bare = |it: &&mut Transit<'_>| it.is_lost() && it.sent.packet.content().is_none();
    for packet in packets.iter_mut().filter(is_bare).filter(|_| has_missed) {
        (packet.fate, packet.is_counted) = (TransitFate::Unknown, false);
    }
}
