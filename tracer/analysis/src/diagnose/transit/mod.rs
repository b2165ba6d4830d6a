//! A flow's packets between nodes: each one that left a node, paired with its arrival on the next.

mod captured;
mod ip_ids;
mod visibility;

use std::ops::AddAssign;
use std::time::Duration;

use podpath_recording::{Link, Time};

pub use self::captured::{admits, gaps};
use self::visibility::UnknownReason::Skipped;
pub use self::visibility::{FarView, LOSS_MARGIN, UnknownReason};
use super::context::Context;
use super::crossing::Crossing;
use crate::path::{Body, Direction, DropClass, Flow, NodeId, Packet, Step, TcpFlags, leaves};

/// Later fragments of one datagram arrive within this time of its first.
pub const FRAGMENT_SPREAD: Duration = Duration::from_millis(100);

/// How many packets later a burst's lost segment is looked for again.
const MAX_BURST: usize = 128;

/// One packet on the wire. An offloaded packet is several.
#[derive(Clone, Copy)]
pub struct Transit<'a> {
    pub sent: &'a Step,
    /// Its size on the wire.
    pub size: u32,
    pub fate: TransitFate,
    /// The far recording would have shown it. This does not depend on whether it did.
    pub is_counted: bool,
    key: Key,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransitFate {
    /// With the far node's time less the near one's, unless the packet can't be told from another.
    Arrived(Option<i64>),
    Lost,
    /// The budget may have left it out.
    Skipped,
    Unknown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub sent: u64,
    pub arrived: u64,
}

/// One direction of a flow, from one node to the next.
pub struct FlowPath<'a> {
    pub direction: Direction,
    pub from: NodeId,
    pub to: NodeId,
    /// In the order of their sending. Never empty.
    pub packets: Vec<Transit<'a>>,
    /// Of a busy flow: all its packets over a time, also those that the budget left out.
    pub by_ip_ids: Option<Count>,
}

#[derive(Default)]
pub struct Transits<'a>(pub Vec<FlowPath<'a>>);

/// What a packet on the wire keeps through NAT, tunnels, segmentation and merging.
type Key = (u32, u32, u32, u32, u8);

impl Count {
    pub fn lost(self) -> u64 {
        self.sent.saturating_sub(self.arrived)
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        (self.sent, self.arrived) = (self.sent + other.sent, self.arrived + other.arrived);
    }
}

impl Transit<'_> {
    pub fn has_arrived(&self) -> bool {
        matches!(self.fate, TransitFate::Arrived(_))
    }

    pub fn is_lost(&self) -> bool {
        self.fate == TransitFate::Lost
    }

    pub fn nanos(&self) -> Option<i64> {
        if let TransitFate::Arrived(nanos) = self.fate { nanos } else { None }
    }

    /// By the far node's clock.
    fn arrival(&self) -> Option<Time> {
        self.sent.event.time.0.checked_add_signed(self.nanos()?).map(Time)
    }
}

impl<'a> Transits<'a> {
    pub fn of(context: &Context<'a>, flow: &'a Flow<'a>) -> Self {
        let mut all = Self::default();
        if context.nodes.len() < 2 {
            return all;
        }
        for direction in [Direction::Request, Direction::Reply] {
            let own = |step: &&Step| step.direction == direction && step.packet.error().is_none();
            let steps = || flow.steps.iter().chain(&flow.fragments).filter(own);
            let mut exits = on_the_wire(flow, steps().filter(|step| leaves(flow, step)));
            exits.sort_by_key(|step| (step.leg, step.event.time));
            let entries = on_the_wire(flow, steps().filter(|step| flow.enters(step)));
            let legs = exits.chunk_by(|a, b| a.leg == b.leg);
            all.0.extend(legs.filter_map(|exits| FlowPath::pair_up(context, flow, exits, &entries)));
        }
        all
    }

    pub fn toward(&self, direction: Direction) -> impl Iterator<Item = &FlowPath<'a>> + Clone {
        self.0.iter().filter(move |link| link.direction == direction)
    }

    pub fn lost(&self, direction: Direction) -> impl Iterator<Item = &Transit<'a>> + Clone {
        self.toward(direction).flat_map(|link| &link.packets).filter(|packet| packet.is_lost())
    }
}

impl<'a> FlowPath<'a> {
    fn pair_up(
        context: &Context<'a>,
        flow: &'a Flow<'a>,
        exits: &[&'a Step],
        entries: &[&'a Step],
    ) -> Option<Self> {
        let first = *exits.iter().max_by_key(|step| !step.packet.is_reset())?;
        let arrivals = next_node_arrivals(first, entries);
        let to = match arrivals.first() {
            Some(arrival) => arrival.node,
            None => Crossing::of(context, flow, first).far()?.id,
        };
        let dropped = drops_after_sending(flow, first);
        let sent = exits.iter().filter(|sent| !dropped.iter().any(|drop| is_drop_of(drop, sent)));
        let mut packets: Vec<Transit<'a>> = sent.flat_map(|&sent| wire_packets(sent)).collect();
        packets.first()?;

        let mut found = arrival_keys(&arrivals);
        let has_duplicates = match_unique(&mut packets, &mut found);
        let is_orderly = !has_duplicates && packets.iter().filter_map(Transit::arrival).is_sorted();
        let view = FarView::new(context, flow, first, to, 2 * delay_spread(&packets)).ok();
        if let Some(view) = &view {
            mark_losses(flow, view, &mut packets, &arrivals, is_orderly);
        }
        match_alike(&mut packets, &found, view.as_ref());
        let is_busy = arrivals.iter().any(|step| step.event.skipped > 0);
        let by_ip_ids =
            (is_busy && dropped.is_empty()).then(|| ip_ids::count(flow, exits, &arrivals)).flatten();
        Some(Self { direction: first.direction, from: first.node, to, packets, by_ip_ids })
    }

    /// Only of packets that the far recording would have shown.
    pub fn count(&self) -> Count {
        self.by_ip_ids.unwrap_or_else(|| {
            let counted = self.packets.iter().filter(|packet| packet.is_counted);
            let arrived = counted.clone().filter(|packet| packet.has_arrived());
            Count { sent: counted.count() as u64, arrived: arrived.count() as u64 }
        })
    }

    /// The packets since the last one that arrived.
    pub fn since_last_arrival(&self) -> &[Transit<'a>] {
        &self.packets[self.packets.iter().rposition(Transit::has_arrived).map_or(0, |last| last + 1)..]
    }

    /// How much longer the slowest packet took than the fastest.
    pub fn queueing(&self) -> Duration {
        delay_spread(&self.packets)
    }
}

/// Decides which packets count, and which of those that did not arrive are lost. The path `is_orderly` if it
/// delivered none of the packets twice or out of order.
fn mark_losses(
    flow: &Flow<'_>,
    view: &FarView<'_>,
    packets: &mut [Transit<'_>],
    arrivals: &[&Step],
    is_orderly: bool,
) {
    for index in 0..packets.len() {
        let (packet, later) = (packets[index], &packets[index + 1..]);
        let (sent, time) = (packet.sent, packet.sent.event.time);
        let shown = match view.would_show(&sent.packet, time) {
            _ if sent.packet.is_later_fragment() && may_skip_fragment(flow, sent, arrivals) => Err(Skipped),
            Err(Skipped) if is_orderly => due_by_order(&packet, later)
                .map_or(Err(Skipped), |due| view.would_show_by(&sent.packet, time, due)),
            shown => shown,
        };
        let packet = &mut packets[index];
        packet.is_counted = shown.is_ok() && !flow.node(sent.node).lost_during(time, time, LOSS_MARGIN);
        if !packet.has_arrived() && packet.is_counted {
            packet.fate = TransitFate::Lost;
        } else if !packet.has_arrived() && shown == Err(Skipped) {
            packet.fate = TransitFate::Skipped;
        }
    }
}

/// In a burst, the budget runs out too soon for the clock to tell which packets it had room for. So this goes by TCP's
/// own rule: a segment was due when three later ones had arrived. A missing one must also have been sent again.
fn due_by_order(packet: &Transit<'_>, later: &[Transit<'_>]) -> Option<Time> {
    let is_copy = |it: &Transit<'_>| it.key.0 == packet.key.0 && it.sent.packet.payload > 0;
    let is_segment = packet.sent.packet.content().is_some() && packet.sent.packet.payload > 0;
    let near = later.iter().take(MAX_BURST);
    if !is_segment || !(packet.has_arrived() || near.clone().any(is_copy)) {
        return None;
    }
    near.filter_map(Transit::arrival).nth(2)
}

/// A packet is seen on a bond, VLAN or bridge as well as on the NIC under it. Keeps one of the two.
fn on_the_wire<'a>(flow: &Flow<'_>, steps: impl Iterator<Item = &'a Step>) -> Vec<&'a Step> {
    let is_upper =
        |link: &Link| matches!(link.kind.as_deref(), Some("bond" | "team" | "vlan" | "bridge" | "macvlan"));
    let (upper, lower): (Vec<&Step>, Vec<&Step>) =
        steps.partition(|step| flow.node(step.node).device(&step.event).is_some_and(is_upper));
    let only_upper = upper.into_iter().filter(|step| !lower.iter().any(|other| other.leg == step.leg));
    only_upper.collect::<Vec<_>>().into_iter().chain(lower).collect()
}

/// Of the nodes that the packets came into, the next one has them with the highest TTL.
fn next_node_arrivals<'a>(sent: &Step, entries: &[&'a Step]) -> Vec<&'a Step> {
    let follows = |step: &&&Step| {
        step.node != sent.node
            && step.packet.tunnel.is_some() == sent.packet.tunnel.is_some()
            && (step.packet.ttl <= sent.packet.ttl || step.packet.is_reset())
    };
    let nearest =
        entries.iter().filter(follows).max_by_key(|step| (!step.packet.is_reset(), step.packet.ttl));
    let is_near =
        |step: &&&Step| nearest.is_some_and(|it| it.node == step.node || it.packet.ttl == step.packet.ttl);
    let mut arrivals: Vec<&Step> = entries.iter().filter(follows).filter(is_near).copied().collect();
    arrivals.sort_by_key(|step| (step.leg, step.event.time));
    arrivals
}

/// The probe sees a packet before the device's queue, which may still drop it.
fn drops_after_sending<'a>(flow: &'a Flow<'a>, sent: &Step) -> Vec<&'a Step> {
    let by_the_wire = |step: &Step| {
        let site = flow.node(step.node).site(&step.event);
        site.is_some_and(|site| site.function_in(crate::path::WIRE_FUNCTIONS) || site.is_unnamed())
    };
    let dropped = flow.sent(sent.direction).filter(|step| step.drop_class == DropClass::Discarded);
    dropped
        .filter(|step| (step.leg, step.event.device) == (sent.leg, sent.event.device) && !by_the_wire(step))
        .collect()
}

fn is_drop_of(drop: &Step, sent: &Step) -> bool {
    let dropped = key(&drop.packet);
    sent.packet.segments(sent.event.gso_size).any(|packet| key(&packet) == dropped)
        || key(&sent.packet) == dropped
}

fn key(packet: &Packet) -> Key {
    match (packet.body, packet.fragment) {
        (Body::Tcp { seq, ack, flags }, _) => {
            let kind = flags.0 & (TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST);
            // Copies of a packet without data differ only by their IP ids. Merging may change those of data.
            let id = if packet.payload == 0 { u32::from(packet.ip_id) } else { u32::MAX };
            // A firewall may strip the handshake's options.
            let timestamp = if flags.has(TcpFlags::SYN) { 0 } else { packet.timestamp };
            (seq, ack, timestamp, id, kind)
        }
        (Body::Echo { seq, .. }, _) => (seq.into(), 0, 0, packet.ip_id.into(), 0),
        (_, Some(fragment)) if fragment.offset > 0 => (0, fragment.offset, 0, fragment.id, 0),
        _ => (packet.payload, 0, 0, packet.ip_id.into(), 0),
    }
}

fn wire_packets(sent: &Step) -> impl Iterator<Item = Transit<'_>> {
    sent.packet.segments(sent.event.gso_size).map(move |packet| Transit {
        sent,
        size: packet.wire_size(0),
        fate: TransitFate::Unknown,
        is_counted: false,
        key: key(&packet),
    })
}

/// Sorted by key.
fn arrival_keys(arrivals: &[&Step]) -> Vec<(Key, Time)> {
    let segments = |step: &Step| {
        let time = step.event.time;
        step.packet.segments(step.event.gso_size).map(move |packet| (key(&packet), time))
    };
    let mut keys: Vec<_> = arrivals.iter().flat_map(|step| segments(step)).collect();
    keys.sort_unstable();
    keys
}

/// Pairs each packet that was sent only once with its first arrival, and leaves the other packets' arrivals in `found`.
/// Returns whether one of them arrived twice.
fn match_unique(packets: &mut [Transit<'_>], found: &mut Vec<(Key, Time)>) -> bool {
    let mut sent: Vec<Key> = packets.iter().map(|packet| packet.key).collect();
    sent.sort_unstable();
    let times_sent = |key: Key| sent.partition_point(|it| *it <= key) - sent.partition_point(|it| *it < key);
    for packet in packets.iter_mut().filter(|packet| times_sent(packet.key) == 1) {
        let first = found.get(found.partition_point(|(key, _)| *key < packet.key));
        if let Some((_, time)) = first.filter(|(key, _)| *key == packet.key) {
            packet.fate =
                TransitFate::Arrived(Some((time.0 as i64).wrapping_sub(packet.sent.event.time.0 as i64)));
        }
    }
    let has_duplicates = found.windows(2).any(|pair| pair[0].0 == pair[1].0 && times_sent(pair[0].0) == 1);
    found.retain(|&(key, _)| times_sent(key) > 1);
    has_duplicates
}

/// Packets that look alike are only counted. The arrivals go first to those that would otherwise be lost, and of
/// those to the latest that was sent in time, because a sender repeats a packet until one copy arrives.
fn match_alike(packets: &mut [Transit<'_>], found: &[(Key, Time)], view: Option<&FarView<'_>>) {
    for alike in found.chunk_by(|a, b| a.0 == b.0) {
        let mut arrivals: Vec<Time> = alike.iter().map(|&(_, time)| time).collect();
        // The clocks may be out, so what is left over still counts.
        for (is_counted, view) in [(true, view), (false, view), (true, None), (false, None)] {
            let is_waiting = |it: &&mut Transit<'_>| {
                it.key == alike[0].0 && it.is_counted == is_counted && !it.has_arrived()
            };
            for packet in packets.iter_mut().rev().filter(is_waiting) {
                let is_in_time = |arrival: &mut Time| {
                    view.is_none_or(|view| view.can_arrive(packet.sent.event.time, *arrival))
                };
                if arrivals.pop_if(is_in_time).is_some() {
                    packet.fate = TransitFate::Arrived(None);
                }
            }
        }
    }
}

fn delay_spread(packets: &[Transit<'_>]) -> Duration {
    let delays = packets.iter().filter_map(Transit::nanos);
    let spread = delays.clone().max().zip(delays.min()).map(|(most, least)| most.abs_diff(least));
    Duration::from_nanos(spread.unwrap_or(0))
}

/// Without its first fragment, a later one belongs to no flow on the far node, and so can't be found there.
fn may_skip_fragment(flow: &Flow<'_>, sent: &Step, arrivals: &[&Step]) -> bool {
    let id = |step: &Step| step.packet.fragment.map(|fragment| fragment.id);
    let first = arrivals.iter().find(|step| id(step) == id(sent) && !step.packet.is_later_fragment());
    first.is_none_or(|first| {
        flow.node(first.node).may_skip_fragments(&first.event, &first.packet, FRAGMENT_SPREAD)
    })
}
