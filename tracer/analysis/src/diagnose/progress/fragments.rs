//! A datagram is all its fragments. Its first one arriving proves nothing until the others do.

use podpath_recording::EventKind;

use crate::diagnose::transit::FRAGMENT_SPREAD;
use crate::path::{Direction, Fate, Flow, Step, Trail};

pub enum Incomplete<'a> {
    /// The trail of a fragment that is missing, or else that of the first fragment, which waits for it.
    Missing(Trail<'a>),
    /// The recording may have left the missing fragments out.
    Unsure,
}

/// The datagrams of this direction that a node or pod began to reassemble and never finished, the latest first.
pub fn incomplete<'a>(flow: &'a Flow<'a>, direction: Direction) -> impl Iterator<Item = Incomplete<'a>> {
    let firsts = flow.sent(direction).rev().filter(|step| {
        step.packet.fragment.is_some()
            && step.packet.tunnel.is_none()
            && step.event.kind == EventKind::Receive
    });
    firsts.filter_map(move |first| {
        let offset = first_missing_offset(flow, first).filter(|_| !was_passed_on(flow, first))?;
        let (node, time) = (flow.node(first.node), first.event.time);
        if node.until.since(time) < FRAGMENT_SPREAD
            || node.may_skip_fragments(&first.event, &first.packet, FRAGMENT_SPREAD)
            || node.lost_during(time, time, FRAGMENT_SPREAD)
        {
            return Some(Incomplete::Unsure);
        }
        let is_missing = |step: &&Step| {
            same_datagram(step, first) && step.packet.fragment.is_some_and(|it| it.offset == offset)
        };
        let missing = Trail::along(flow, flow.fragments.iter().filter(is_missing).collect());
        let waiting = || Some(Trail { fate: Fate::Vanished, ..Trail::up_to(flow, first)? });
        missing.or_else(waiting).map(Incomplete::Missing)
    })
}

fn same_datagram(a: &Step, b: &Step) -> bool {
    a.direction == b.direction && a.packet.fragment.map(|it| it.id) == b.packet.fragment.map(|it| it.id)
}

/// A namespace passes a first fragment on if it does not reassemble, or once it has.
fn was_passed_on(flow: &Flow<'_>, first: &Step) -> bool {
    flow.on_leg(first.direction, first.leg).any(|step| {
        let is_it =
            same_datagram(step, first) || step.packet.ip_id == first.packet.ip_id && first.packet.ip_id != 0;
        let moves_on = step.event.kind == EventKind::Transmit && step.event.netns == first.event.netns;
        moves_on && step.event.time >= first.event.time && is_it
    })
}

fn first_missing_offset(flow: &Flow<'_>, first: &Step) -> Option<u32> {
    let here = flow.fragments.iter().filter(|step| {
        same_datagram(step, first)
            && (step.leg, step.event.netns, step.event.kind)
                == (first.leg, first.event.netns, EventKind::Receive)
    });
    let mut covered = first.packet.fragment?.bytes;
    loop {
        let mut parts = here.clone().filter_map(|step| step.packet.fragment);
        match parts.find(|part| part.offset <= covered && covered < part.offset + part.bytes) {
            Some(part) if part.is_last => return None,
            Some(part) => covered = part.offset + part.bytes,
            None => return Some(covered),
        }
    }
}
