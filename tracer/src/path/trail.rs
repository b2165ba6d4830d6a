//! The way that one packet took over all nodes, in order of cause, and how that way ended.

use std::cmp::Reverse;

use super::{Direction, Fingerprint, Flow, Harm, Step, TcpFlags};
use crate::recording::{DropSite, EventKind, HookVerdict, IfIndex, NetnsId, Time};

pub struct Trail<'a> {
    /// Never empty.
    pub hops: Vec<Hop<'a>>,
    /// When the packet was sent, retransmissions included, by the first node's clock.
    pub attempts: Vec<Time>,
    pub fate: Fate,
}

#[derive(Clone, Copy)]
pub struct Hop<'a> {
    pub step: &'a Step,
    /// How many of the packet's transmissions passed here.
    pub count: u32,
    /// When the first of them did.
    pub since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It reached the namespace that has its address. The last hop may still be a drop of unknown meaning.
    Arrived,
    /// The last hop is where the kernel discarded it.
    Dropped,
    /// The last hop is where it left a node, and no other node has it.
    Left,
    /// It neither left the node nor arrived, and the kernel reported no drop.
    Vanished,
}

/// A place that one transmission passes only once.
type Point = (EventKind, NetnsId, Option<IfIndex>, bool, u8);

fn point(step: &Step) -> Point {
    (step.event.kind, step.event.netns, step.event.device, step.packet.tunnel.is_some(), step.packet.ttl)
}

impl<'a> Trail<'a> {
    /// Follows the packet that `is_it` picks. Of several transmissions, the last is followed.
    pub fn of(flow: &'a Flow<'a>, direction: Direction, is_it: impl Fn(&Step) -> bool) -> Option<Self> {
        let steps: Vec<&Step> =
            flow.steps.iter().filter(|step| step.direction == direction && is_it(step)).collect();
        // A visit is what one transmission does on a node between coming in and leaving.
        let mut visits: Vec<(Vec<Hop<'a>>, Vec<Time>)> = Vec::new();
        for leg in steps.chunk_by(|a, b| a.leg == b.leg) {
            let (hops, attempts) = last_attempt(leg);
            let returns = |a: &Hop<'_>, b: &Hop<'_>| leaves(flow, a.step) && flow.enters(b.step);
            visits
                .extend(hops.chunk_by(|a, b| !returns(a, b)).map(|visit| (visit.to_vec(), attempts.clone())));
        }
        visits.sort_by_key(|(hops, _)| {
            hops.first().map(|hop| (Reverse(hop.step.packet.ttl), flow.enters(hop.step)))
        });
        let mut visits = visits.into_iter();
        let (mut hops, attempts) = visits.next()?;
        let mut fate = settle(flow, &mut hops)?;
        for (mut next, _) in visits {
            let (last, first) = (hops.last()?.step, next.first()?.step);
            // What follows a drop is an earlier transmission's, and what went to another backend too.
            let same = last.packet.tuple == first.packet.tuple || flow.translated_outside;
            if matches!(fate, Fate::Left | Fate::Vanished) && same {
                fate = settle(flow, &mut next)?;
                hops.append(&mut next);
            }
        }
        Some(Self { hops, attempts, fate })
    }

    /// A packet that shows this direction's way: the handshake's, or else one that was followed to its end.
    pub fn typical(flow: &'a Flow<'a>, direction: Direction) -> Option<Self> {
        let mut trail = Self::sample(flow, direction)?;
        // A socket frees a packet that it has had before, and that would read as a second fault.
        if trail.fate == Fate::Arrived && trail.hops.len() > 1 {
            trail.hops.pop_if(|hop| hop.step.is_drop());
        }
        Some(trail)
    }

    fn sample(flow: &'a Flow<'a>, direction: Direction) -> Option<Self> {
        let opens = |step: &Step| step.packet.flags().has(TcpFlags::SYN);
        if flow.sent(direction).any(opens) {
            return Self::of(flow, direction, opens);
        }
        let leg = flow.first_leg(direction)?;
        let own = flow.sent(direction).filter(|step| step.leg == leg);
        // Two recordings may overlap only in part.
        let samples = [own.clone().next(), own.clone().nth(own.clone().count() / 2), own.clone().next_back()];
        let mut longest: Option<Self> = None;
        for sample in samples.into_iter().flatten().map(|step| Fingerprint::of(&step.packet)) {
            let trail = Self::of(flow, direction, |step| {
                step.packet.error().is_none() && Fingerprint::of(&step.packet) == sample
            })?;
            if trail.fate == Fate::Arrived && !flow.enters(trail.first()) {
                return Some(trail);
            }
            if longest.as_ref().is_none_or(|known| known.hops.len() < trail.hops.len()) {
                longest = Some(trail);
            }
        }
        longest
    }

    pub fn first(&self) -> &'a Step {
        self.hops[0].step
    }

    pub fn last_hop(&self) -> Hop<'a> {
        self.hops[self.hops.len() - 1]
    }

    pub fn last(&self) -> &'a Step {
        self.last_hop().step
    }

    pub fn steps(&self) -> impl DoubleEndedIterator<Item = &'a Step> + Clone {
        self.hops.iter().map(|hop| hop.step)
    }
}

/// Splits one leg's sightings of a packet into transmissions. Returns the last one, or the one before it if the
/// last is only a part of that, as when the trace's end cuts it; and when each began.
fn last_attempt<'a>(steps: &[&'a Step]) -> (Vec<Hop<'a>>, Vec<Time>) {
    let mut attempts: Vec<Vec<&Step>> = Vec::new();
    for &step in steps {
        let repeats = |attempt: &[&Step]| attempt.iter().any(|known| point(known) == point(step));
        match attempts.last_mut() {
            // Transmissions that waited for a neighbour are dropped together, later.
            Some(attempt) if step.is_drop() && repeats(attempt) && !attempt[0].is_drop() => {}
            // A hook can be entered twice, for a bridge and for a route.
            Some(attempt) if !repeats(attempt) || (step.is_hook() && point(attempt[0]) != point(step)) => {
                attempt.push(step)
            }
            _ => attempts.push(vec![step]),
        }
    }
    let begun = attempts.iter().map(|attempt| attempt[0].event.time).collect();
    let mut chosen = attempts.pop().unwrap_or_default();
    for earlier in attempts.into_iter().rev() {
        let mut points = earlier.iter().map(|step| point(step));
        let is_part = chosen.iter().all(|step| points.any(|passed| passed == point(step)));
        if is_part && earlier.len() > chosen.len() {
            chosen = earlier;
        }
    }
    let hop = |step: &'a Step| {
        let twins = steps.iter().filter(|other| point(other) == point(step));
        let since = twins.clone().next().map_or(step.event.time, |first| first.event.time);
        Hop { step, count: twins.count() as u32, since }
    };
    (chosen.into_iter().map(hop).collect(), begun)
}

/// Whether this is a transmission out of the node, as far as can be seen.
fn leaves(flow: &Flow<'_>, step: &Step) -> bool {
    let node = flow.node(step.node);
    step.event.kind == EventKind::Transmit
        && step.event.netns == node.netns
        && node.device(&step.event).is_none_or(|link| {
            // The probes see VXLAN and IPIP again on the underlay, and don't see into any other tunnel.
            let unwrapped_later = matches!(link.kind.as_deref(), Some("vxlan" | "ipip" | "bridge"));
            !link.to_pod && !link.loopback && !unwrapped_later
        })
}

/// Takes out of a visit the drops that ended nothing, and says how it ended.
fn settle(flow: &Flow<'_>, hops: &mut Vec<Hop<'_>>) -> Option<Fate> {
    let moved_last =
        hops.iter().rposition(|hop| matches!(hop.step.event.kind, EventKind::Receive | EventKind::Transmit));
    let node = flow.node(hops.first()?.step.node);
    // A veth frees a frame that the far end can't take, where a wire would lose it.
    let on_the_wire = moved_last.is_some_and(|index| leaves(flow, hops[index].step));
    let by_the_wire = |step: &Step| {
        let functions = ["veth_", "__dev_forward_skb", "dev_forward_skb"];
        // A tunnel's device has no far end to blame.
        let is_tunnel = || node.device(&step.event).is_some_and(|link| link.tunnel.is_some());
        let by_a_veth = |site: &DropSite| site.function_in(&functions) || site.is_unnamed() && !is_tunnel();
        on_the_wire && node.site(&step.event).is_some_and(by_a_veth)
    };
    let only_drops = hops.iter().all(|hop| hop.step.is_drop());
    let mut index = 0..;
    hops.retain(|hop| {
        let was_a_copy = index.next() < moved_last;
        only_drops
            || !hop.step.is_drop()
            || !(was_a_copy || hop.step.harm == Harm::None || by_the_wire(hop.step))
    });
    // The hook's verdict comes after the drop that it caused, and the drop says more.
    if let Some(drop) = hops.iter().position(|hop| hop.step.is_drop()) {
        let drop = hops.remove(drop);
        hops.retain(|hop| !hop.step.is_drop());
        hops.push(drop);
    }
    let last = hops.last()?.step;
    let hook_dropped =
        hops.iter().any(|hop| matches!(hop.step.event.kind, EventKind::HookVerdict(_, HookVerdict::Drop)));
    let moved = hops.iter().rev().map(|hop| hop.step).find(|step| !step.is_drop() && !step.is_hook());
    let at_home = last.packet.tunnel.is_none()
        && moved.is_none_or(|step| step.event.kind == EventKind::Receive)
        && node
            .around(last.event.netns, last.event.time)
            .map(|ns| ns.is_local(last.outermost().dst))
            .max()
            .unwrap_or(true);
    Some(match (last.harm, moved) {
        _ if hook_dropped => Fate::Dropped,
        (Harm::Discarded, _) => Fate::Dropped,
        _ if at_home => Fate::Arrived,
        (Harm::Unsure, _) => Fate::Dropped,
        (_, Some(step)) if leaves(flow, step) => Fate::Left,
        (_, Some(step)) if enters_unrecorded_pod(flow, step) => Fate::Arrived,
        _ => Fate::Vanished,
    })
}

/// A pod whose namespace could not be found, or not yet, shows nothing past its veth.
fn enters_unrecorded_pod(flow: &Flow<'_>, step: &Step) -> bool {
    let node = flow.node(step.node);
    step.event.kind == EventKind::Transmit
        && node.device(&step.event).is_some_and(|link| link.to_pod)
        && !flow.steps.iter().any(|other| other.node == step.node && other.event.netns != node.netns)
}
