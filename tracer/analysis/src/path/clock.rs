//! How the nodes' clocks stand to each other, learned from packets that two of them saw.

use std::collections::BTreeMap;

use foldhash::HashMap;
use podpath_recording::Time;

use super::leg::Fingerprint;
use super::{Body, Direction, Flow, Leg, NodeId, Packet, RecordedNode};

/// Flows that are looked at for each pair of nodes.
const MAX_FLOWS: u32 = 24;
/// A packet that is seen again after this long was sent again, and either copy may be the one that arrived.
const COPY_NANOS: u64 = 100_000_000;
const MAX_DELAY_NANOS: i128 = 1_000_000_000;

#[derive(Default)]
pub struct Clocks {
    /// For a sender and a receiver: the receiver's time less the sender's, sorted. That is the offset plus the delay.
    transits: BTreeMap<(NodeId, NodeId), Vec<i128>>,
    /// For each pair, the lower id first.
    flows_seen: HashMap<(NodeId, NodeId), u32>,
    /// For each node: its wall clock at the start of its recording.
    started: Vec<i128>,
    /// For a linked node: the lowest node that it is linked with, and how far its clock is ahead of that one's.
    offsets: HashMap<NodeId, (NodeId, i128)>,
}

/// When a node first saw a packet.
#[derive(Clone, Copy)]
struct FirstSeen {
    node: NodeId,
    time: Time,
    /// The sender has the lowest.
    rank: usize,
    has_copy: bool,
}

/// Two IPv6 datagrams of one size look the same, and so do two keep-alives. Each node may have seen another of them.
fn is_unique(packet: &Packet) -> bool {
    let is_numbered = packet.ip_id != 0 || packet.timestamp != 0 || matches!(packet.body, Body::Echo { .. });
    packet.error().is_none() && (is_numbered || packet.content().is_some())
}

impl Clocks {
    /// Whether these legs could teach anything.
    pub fn wants(&self, legs: &[(NodeId, &Leg)]) -> bool {
        let wanted =
            |a: NodeId, b: NodeId| a < b && self.flows_seen.get(&(a, b)).is_none_or(|&n| n < MAX_FLOWS);
        legs.iter().any(|a| legs.iter().any(|b| wanted(a.0, b.0)))
    }

    pub fn learn(&mut self, flow: &Flow<'_>) {
        let mut packets: HashMap<(Direction, Fingerprint, u32), Vec<FirstSeen>> = HashMap::default();
        for step in flow.steps.iter().filter(|step| is_unique(&step.packet)) {
            let key = (step.direction, Fingerprint::of(&step.packet), step.packet.timestamp);
            let seen = packets.entry(key).or_default();
            let time = step.event.time;
            match seen.iter_mut().find(|first| first.node == step.node) {
                Some(first) => first.has_copy |= time.0.saturating_sub(first.time.0) > COPY_NANOS,
                None => seen.push(FirstSeen {
                    node: step.node,
                    time,
                    rank: flow.rank(step.leg, step.direction).unwrap_or_else(|| flow.enters(step).into()),
                    has_copy: false,
                }),
            }
        }
        let mut samples: Vec<((NodeId, NodeId), bool, i128)> = Vec::new();
        for seen in packets.values_mut() {
            seen.sort_by_key(|first| first.rank);
            let Some((sender, receivers)) = seen.split_first() else { continue };
            samples.extend(receivers.iter().map(|receiver| {
                let transit = i128::from(receiver.time.0) - i128::from(sender.time.0);
                ((sender.node, receiver.node), sender.has_copy || receiver.has_copy, transit)
            }));
        }
        samples.sort_unstable();
        for of_pair in samples.chunk_by(|a, b| a.0 == b.0) {
            // The far node may have seen only a packet's last copy, and the near one only its first.
            let surest = of_pair.chunk_by(|a, b| a.1 == b.1).next().unwrap_or(of_pair);
            let ((from, to), _, median) = surest[surest.len() / 2];
            let known = self.transits.entry((from, to)).or_default();
            known.insert(known.partition_point(|&transit| transit < median), median);
            *self.flows_seen.entry((from.min(to), from.max(to))).or_default() += 1;
        }
    }

    /// Links two nodes that share no packet by way of those that share one with each. Call it after the last flow.
    pub fn settle(&mut self, nodes: &[RecordedNode]) {
        self.started = nodes.iter().map(|node| node.header.started.as_nanosecond()).collect();
        let mut neighbours: BTreeMap<NodeId, Vec<NodeId>> = BTreeMap::new();
        for &(from, to) in self.transits.keys() {
            neighbours.entry(from).or_default().push(to);
            neighbours.entry(to).or_default().push(from);
        }
        for &root in neighbours.keys() {
            let mut queue = std::collections::VecDeque::from([(root, 0)]);
            while let Some((node, offset)) = queue.pop_front() {
                if self.offsets.contains_key(&node) {
                    continue;
                }
                self.offsets.insert(node, (root, offset));
                let next = neighbours[&node].iter().filter(|next| !self.offsets.contains_key(next));
                queue.extend(next.filter_map(|&next| Some((next, offset + self.direct_offset(node, next)?))));
            }
        }
    }

    /// No packet arrives before it is sent, so the fastest packets of the two directions bound the offset. Within those
    /// bounds the wall clocks know best, because a queue may delay one direction only.
    fn direct_offset(&self, from: NodeId, to: NodeId) -> Option<i128> {
        let fastest = |from, to| self.transits.get(&(from, to)).map(|samples| samples[0]);
        let (bounds, by_packets) = match (fastest(from, to), fastest(to, from).map(|back| -back)) {
            (Some(most), Some(least)) => (least..=most, i128::midpoint(least, most)),
            (Some(most), None) => (most - MAX_DELAY_NANOS..=most, most),
            (None, least) => (least?..=least? + MAX_DELAY_NANOS, least?),
        };
        let by_wall = self.started.get(from.0).zip(self.started.get(to.0)).map(|(from, to)| from - to);
        Some(by_wall.filter(|offset| bounds.contains(offset)).unwrap_or(by_packets))
    }

    fn offset(&self, from: NodeId, to: NodeId) -> Option<i128> {
        if from == to {
            return Some(0);
        }
        self.direct_offset(from, to).or_else(|| {
            let (from, to) = (self.offsets.get(&from)?, self.offsets.get(&to)?);
            (from.0 == to.0).then_some(to.1 - from.1)
        })
    }

    /// Whether packets show how the two recordings' times relate.
    pub fn are_linked(&self, a: NodeId, b: NodeId) -> bool {
        self.offset(a, b).is_some()
    }

    /// What `to`'s clock read at this time of `from`'s. It is negative where `to` had not begun.
    pub fn translate(&self, time: Time, from: NodeId, to: NodeId) -> Option<i128> {
        Some(i128::from(time.0) + self.offset(from, to)?)
    }

    /// What to add to a packet's time on `from` for its time on `to`: the least, and the typical.
    pub fn transit(&self, from: NodeId, to: NodeId) -> Option<(i128, i128)> {
        match self.transits.get(&(from, to)) {
            Some(samples) => Some((samples[0], samples[samples.len() / 2])),
            None => self.offset(from, to).map(|offset| (offset, offset)),
        }
    }
}
