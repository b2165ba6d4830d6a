//! The way that one packet took over all nodes, in order of cause, and how that way ended.

use std::cmp::Reverse;

use super::{Direction, DropClass, Fingerprint, Flow, Step, TcpFlags};
use podpath_recording::{DropSite, EventKind, HookVerdict, IfIndex, NetnsId, Time};

/// A veth drops in these what a wire would lose: a frame that the far end can't take.
pub const WIRE_FUNCTIONS: &[&str] = &["veth_", "__dev_forward_skb", "dev_forward_skb"];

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
    /// The last hop is where it left a node or passed a capture, and no other node has it.
    Left,
    /// It neither left the node nor arrived, and the kernel reported no drop.
    Vanished,
}

/// A place that one transmission passes only once.
type Point = (EventKind, NetnsId, Option<IfIndex>, bool, (u8, Option<u8>));

fn point(step: &Step) -> Point {
    // A mirror port may show a tunnel's packet before and after a router.
    let ttls = if step.event.lacks_direction() { step.packet.ttls() } else { (step.packet.ttl, None) };
    (step.event.kind, step.event.netns, step.event.device, step.packet.tunnel.is_some(), ttls)
}

impl<'a> Trail<'a> {
    /// Follows the packet that `is_it` picks. Of several transmissions, the last is followed.
    pub fn of(flow: &'a Flow<'a>, direction: Direction, is_it: impl Fn(&Step) -> bool) -> Option<Self> {
        Self::along(
            flow,
            flow.steps.iter().filter(|step| step.direction == direction && is_it(step)).collect(),
        )
    }

    /// Follows the first transmission, which is ahead of the others at every point.
    pub fn earliest(flow: &'a Flow<'a>, direction: Direction, is_it: impl Fn(&Step) -> bool) -> Option<Self> {
        let mut passed = Vec::new();
        let mut steps: Vec<&Step> =
            flow.steps.iter().filter(|step| step.direction == direction && is_it(step)).collect();
        steps.retain(|step| {
            let place = (step.leg, point(step));
            let is_new = !passed.contains(&place);
            passed.extend(is_new.then_some(place));
            is_new
        });
        Self::along(flow, steps)
    }

    /// Follows one transmission only, from its sender up to this step.
    pub fn up_to(flow: &'a Flow<'a>, last: &Step) -> Option<Self> {
        let all = if last.packet.is_later_fragment() { &flow.fragments } else { &flow.steps };
        let is_it = |step: &Step| match last.packet.content() {
            Some((seq, _)) => step.packet.carries(seq),
            None => {
                step.packet.error().is_none()
                    && Fingerprint::of(&step.packet) == Fingerprint::of(&last.packet)
            }
        };
        let is_before = |step: &Step| match step.leg == last.leg {
            true => step.event.time <= last.event.time,
            false => step.packet.ttl > last.packet.ttl,
        };
        Self::along(
            flow,
            all.iter()
                .filter(|step| step.direction == last.direction && is_it(step) && is_before(step))
                .collect(),
        )
    }

    /// `steps` are the sightings of one packet, leg after leg.
    pub fn along(flow: &'a Flow<'a>, steps: Vec<&'a Step>) -> Option<Self> {
        // A visit is what one transmission does on a node between coming in and leaving.
        let mut visits: Vec<(Vec<Hop<'a>>, Vec<Time>)> = Vec::new();
        for leg in steps.chunk_by(|a, b| a.leg == b.leg) {
            let (hops, attempts) = last_attempt(leg);
            let returns = |a: &Hop<'_>, b: &Hop<'_>| leaves(flow, a.step) && flow.enters(b.step);
            visits
                .extend(hops.chunk_by(|a, b| !returns(a, b)).map(|visit| (visit.to_vec(), attempts.clone())));
        }
        visits.sort_by_key(|(hops, _)| {
            let first = hops.first().map(|hop| hop.step);
            first.map(|step| {
                (flow.rank(step.leg, step.direction), Reverse(step.packet.ttl), flow.enters(step))
            })
        });
        let mut visits = visits.into_iter();
        let (mut hops, attempts) = visits.next()?;
        let mut fate = settle(flow, &mut hops)?;
        for (mut next, _) in visits {
            let (last, first) = (hops.last()?.step, next.first()?.step);
            // What follows a drop is an earlier transmission's, and what went to another backend too.
            // A load balancer may send it back to its own node under another address.
            let came_back = fate == Fate::Left && last.node == first.node;
            let same = last.packet.tuple == first.packet.tuple
                || flow.translated_outside
                || came_back
                || flow.has_capture();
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
            let freed = trail.hops.pop_if(|hop| hop.step.is_drop());
            // After a ring overflow, that drop may be all that the far node has of it.
            if freed.is_some_and(|hop| hop.step.node != trail.last().node) {
                trail.fate = if leaves(flow, trail.last()) { Fate::Left } else { Fate::Vanished };
            }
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
pub fn leaves(flow: &Flow<'_>, step: &Step) -> bool {
    let node = flow.node(step.node);
    step.event.kind == EventKind::Transmit
        && !node.is_capture()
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

    if node.is_capture() {
        return Some(Fate::Left);
    }
    let on_the_wire = moved_last.is_some_and(|index| leaves(flow, hops[index].step));
    let by_the_wire = |step: &Step| {
        // A tunnel's device has no far end to blame.
        let is_tunnel = || node.device(&step.event).is_some_and(|link| link.tunnel.is_some());
        let by_a_veth =
            |site: &DropSite| site.function_in(WIRE_FUNCTIONS) || site.is_unnamed() && !is_tunnel();
        on_the_wire && node.site(&step.event).is_some_and(by_a_veth)
    };
    let only_drops = hops.iter().all(|hop| hop.step.is_drop());
    let mut index = 0..;
    hops.retain(|hop| {
        let was_a_copy = index.next() < moved_last;
        only_drops
            || !hop.step.is_drop()
            || !(was_a_copy || hop.step.drop_class == DropClass::Harmless || by_the_wire(hop.step))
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
    Some(match (last.drop_class, moved) {
        _ if hook_dropped => Fate::Dropped,
        (DropClass::Discarded, _) => Fate::Dropped,
        _ if at_home => Fate::Arrived,
        (DropClass::Unsure, _) => Fate::Dropped,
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
