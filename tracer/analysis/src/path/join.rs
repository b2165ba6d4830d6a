//! Finds the legs that are one connection. Nodes share no clock, so this goes by tuples, and where a tuple was
//! used more than once, by what the packets carry.

use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::tracker::{is_confined, undirected};
use super::{Fingerprint, Leg, NodeId, RecordedNode, seq_after};
use podpath_recording::{Proto, Tuple};

/// How far apart two nodes' views of one connection's sequence numbers can be and still count as one.
const SEQUENCE_SLACK: u32 = 1 << 26;
/// Beyond so many connections on one tuple, those without a handshake are not told apart.
const MAX_RIVALS: usize = 512;
/// Legs that share no packet are one connection only if the nodes' clocks put them this close.
const MAX_APART: Duration = Duration::from_secs(30);

/// Returns groups of indices into `legs`, in the order of their first members.
pub fn join(nodes: &[RecordedNode], legs: &[(NodeId, Leg)]) -> Vec<SmallVec<[usize; 2]>> {
    let mut groups = Groups((0..legs.len()).collect());
    if nodes.len() > 1 {
        let mut sharing: HashMap<Tuple, SmallVec<[usize; 2]>> = HashMap::default();
        for (index, (_, leg)) in legs.iter().enumerate() {
            for alias in leg.aliases.iter().filter(|alias| !is_confined(alias.tuple)) {
                sharing.entry(undirected(alias.tuple).0).or_default().push(index);
            }
        }
        for (tuple, members) in sharing.iter().filter(|(_, members)| members.len() > 1) {
            join_on(*tuple, members, nodes, legs, &mut groups);
        }
    }
    join_across_nat(legs, &mut groups);
    if nodes.len() > 1 && nodes.iter().any(RecordedNode::is_capture) {
        join_captures_across_nat(nodes, legs, &mut groups);
    }
    let mut joined: Vec<SmallVec<[usize; 2]>> = vec![SmallVec::new(); legs.len()];
    for index in 0..legs.len() {
        joined[groups.root(index)].push(index);
    }
    joined.retain(|group| !group.is_empty());
    joined
}

fn join_on(
    tuple: Tuple,
    members: &[usize],
    nodes: &[RecordedNode],
    legs: &[(NodeId, Leg)],
    groups: &mut Groups,
) {
    let mut by_isn: HashMap<u32, usize> = HashMap::default();
    for &member in members {
        if let Some(isn) = legs[member].1.isn {
            groups.unite(*by_isn.entry(isn).or_insert(member), member);
        }
    }
    if members.len() > MAX_RIVALS {
        return;
    }
    // On each other node, a leg pairs with its nearest, if it is also the nearest to that one.
    let nearest = |member: usize, node: NodeId| {
        let rivals = members.iter().filter(|&&rival| legs[rival].0 == node);
        let scored =
            rivals.filter_map(|&rival| Some((distance(tuple, &legs[member], &legs[rival], nodes)?, rival)));
        scored.min().map(|(_, rival)| rival)
    };
    let mut sharers: Vec<NodeId> = members.iter().map(|&member| legs[member].0).collect();
    sharers.dedup();
    for &member in members.iter().filter(|&&member| legs[member].1.isn.is_none()) {
        let own = legs[member].0;
        for &node in sharers.iter().filter(|&&node| node != own) {
            if let Some(partner) =
                nearest(member, node).filter(|&partner| nearest(partner, own) == Some(member))
            {
                groups.unite(member, partner);
            }
        }
    }
}

/// A cloud's NAT or load balancer between two nodes leaves them no tuple in common. A connection that began on one
/// node and reached no other is then the one that came into another from nowhere with the same first packet.
/// A balancer that keeps the source may also send it back to its own node.
fn join_across_nat(legs: &[(NodeId, Leg)], groups: &mut Groups) {
    let mut sizes = vec![0u32; legs.len()];
    (0..legs.len()).for_each(|index| sizes[groups.root(index)] += 1);
    let alone = || {
        let alone = legs.iter().enumerate().filter(|&(index, _)| sizes[index] == 1);
        alone.filter(|(_, (_, leg))| leg.opening.is_distinctive())
    };
    let mut unmet: HashMap<Fingerprint, usize> =
        alone().filter(|(_, (_, leg))| !leg.came_in).map(|(index, (_, leg))| (leg.opening, index)).collect();
    for (index, (node, leg)) in alone().filter(|(_, (_, leg))| leg.came_in) {
        let Some(&origin) = unmet.get(&leg.opening) else { continue };
        let (origin_node, origin_leg) = &legs[origin];
        let Some((sent, got)) = origin_leg.aliases.last().zip(leg.aliases.first()) else { continue };
        let came_back = origin_node == node && sent.tuple.source() == got.tuple.source();
        // Without a SYN's sequence number, the 16 bits of an IP id are too few to go by alone.
        let same = match leg.isn {
            Some(_) => leg.isn == origin_leg.isn,
            None => {
                sent.tuple.proto == got.tuple.proto
                    && (came_back || sent.tuple.destination() == got.tuple.destination())
            }
        };
        if same && (origin_node != node || came_back) {
            groups.unite(origin, index);
            unmet.remove(&leg.opening);
        }
    }
}

/// A capture on one device has a connection either before NAT or after it. Legs that begin with the same SYN are one
/// connection, and so are those that begin with the same datagram from the same socket.
fn join_captures_across_nat(nodes: &[RecordedNode], legs: &[(NodeId, Leg)], groups: &mut Groups) {
    let mut firsts = HashMap::default();
    for (index, (node, leg)) in legs.iter().enumerate().filter(|(_, (_, leg))| leg.opening.is_distinctive()) {
        let Some(tuple) = leg.aliases.first().map(|alias| alias.tuple) else { continue };
        // Without an IP id, a sequence number is too little among many connections.
        let source = (leg.isn.is_none() || tuple.src.is_ipv6()).then(|| tuple.source());
        let first = *firsts.entry((leg.opening, tuple.proto, source)).or_insert(index);
        let other = legs[first].0;
        if other != *node && (nodes[node.0].is_capture() || nodes[other.0].is_capture()) {
            groups.unite(first, index);
        }
    }
}

/// Smaller is likelier; none where the two can't be one connection.
fn distance(
    tuple: Tuple,
    a: &(NodeId, Leg),
    b: &(NodeId, Leg),
    nodes: &[RecordedNode],
) -> Option<(u32, u128)> {
    let apart =
        nodes[a.0.0].wall(a.1.first).duration_since(nodes[b.0.0].wall(b.1.first)).as_nanos().unsigned_abs();
    if !may_coincide(a, b, nodes) {
        return None;
    }
    let (a, b) = (&a.1, &b.1);
    if tuple.proto != Proto::TCP {
        return Some((u32::from(a.opening != b.opening), apart));
    }
    if a.isn.is_some() && b.isn.is_some() {
        return (a.isn == b.isn).then_some((0, apart));
    }
    let sequences =
        |leg: &Leg| leg.sequences[usize::from(leg.aliases.iter().any(|alias| alias.tuple == tuple))];
    let gap = match (sequences(a), sequences(b)) {
        (Some(a), Some(b)) if seq_after(b.0, a.1) => b.0.wrapping_sub(a.1),
        (Some(a), Some(b)) if seq_after(a.0, b.1) => a.0.wrapping_sub(b.1),
        _ => 0,
    };
    // A bulk transfer's numbers wrap within seconds.
    (gap < SEQUENCE_SLACK || a.log.has_gap || b.log.has_gap || is_bulk(a) || is_bulk(b))
        .then_some((gap, apart))
}

/// One tuple on two days is two flows. Clocks can be wrong too, so a packet in common outweighs them.
fn may_coincide((a_id, a): &(NodeId, Leg), (b_id, b): &(NodeId, Leg), nodes: &[RecordedNode]) -> bool {
    let (a_node, b_node) = (&nodes[a_id.0], &nodes[b_id.0]);
    let gap = b_node.wall(b.first).duration_since(a_node.wall(a.last));
    let gap = gap.max(a_node.wall(a.first).duration_since(b_node.wall(b.last)));
    let is_one_node = a_node.name == b_node.name && a_node.main_address() == b_node.main_address();
    if is_one_node {
        return gap.is_negative()
            || gap.is_zero()
            || a_node.apart_from(b_node).is_zero() && a.shares_packet_with(b);
    }
    gap.is_negative() || gap.unsigned_abs() < MAX_APART || a.shares_packet_with(b)
}

fn is_bulk(leg: &Leg) -> bool {
    leg.sequences.iter().flatten().any(|(first, highest)| highest.wrapping_sub(*first) > SEQUENCE_SLACK / 4)
}

/// Disjoint sets, each named by its lowest member.
struct Groups(Vec<usize>);

impl Groups {
    fn root(&mut self, mut member: usize) -> usize {
        while self.0[member] != member {
            self.0[member] = self.0[self.0[member]];
            member = self.0[member];
        }
        member
    }

    fn unite(&mut self, a: usize, b: usize) {
        let (a, b) = (self.root(a), self.root(b));
        self.0[a.max(b)] = a.min(b);
    }
}
