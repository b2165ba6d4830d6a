//! One connection over all nodes: its steps, and which end is the client.

use std::cmp::Reverse;
use std::net::IpAddr;

use smallvec::SmallVec;

use super::{Body, Direction, Harm, Leg, Node, NodeId, Packet, TcpFlags};
use crate::recording::{Conntrack, CtState, Event, EventKind, Proto, Tuple};

/// One event of a flow.
#[derive(Clone, Debug)]
pub struct Step {
    pub node: NodeId,
    /// Which of the flow's legs. A connection that leaves a node and comes back translated has two there.
    pub leg: usize,
    pub direction: Direction,
    pub harm: Harm,
    pub event: Event,
    pub packet: Packet,
}

impl Step {
    pub fn is_drop(&self) -> bool {
        matches!(self.event.kind, EventKind::Drop(_))
    }

    pub fn is_hook(&self) -> bool {
        matches!(self.event.kind, EventKind::HookEntry(_) | EventKind::HookVerdict(..))
    }

    /// The flow's conntrack entry, as opposed to its tunnel's.
    pub fn entry(&self) -> Option<Conntrack> {
        self.event.conntrack.filter(|entry| entry.direction_of(self.packet.tuple).is_some())
    }

    /// The packet's addresses as the node's stack sees them here: the tunnel's, if it is in one.
    pub fn outermost(&self) -> Tuple {
        self.packet.tunnel.map_or(self.packet.own_tuple(), |tunnel| tunnel.outer)
    }

    /// The size of the largest packet that this one is on the wire, tunnel included.
    pub fn wire_size(&self) -> u32 {
        self.packet.wire_size(self.event.gso_size)
    }
}

pub struct Flow<'a> {
    pub recorded: &'a [Node],
    /// Leg after leg, each in the order of its events.
    pub steps: Vec<Step>,
    /// The tuples that requests had: the client's own first, and the last translation last.
    pub tuples: Vec<Tuple>,
    /// Some of a long connection's events were not kept.
    pub has_gap: bool,
    /// Something that is not recorded translated it, so that one leg has no tuple of another's.
    pub translated_outside: bool,
}

impl<'a> Flow<'a> {
    pub fn new(recorded: &'a [Node], legs: &[(NodeId, &Leg)]) -> Option<Self> {
        let mut steps: Vec<Step> = Vec::new();
        let mut aliases: Vec<(Tuple, bool)> = Vec::new();
        let mut waiting: Vec<_> = legs.iter().enumerate().collect();
        waiting.sort_by_key(|(_, (_, leg))| leg.came_in);
        let mut translated_outside = false;
        // Each leg takes its orientation from a tuple that it shares with one before it.
        while !waiting.is_empty() {
            let shares = |leg: &Leg, turn: fn(Tuple) -> Tuple| {
                leg.aliases.iter().any(|alias| aliases.iter().any(|(known, _)| *known == turn(alias.tuple)))
            };
            let next =
                waiting.iter().position(|(_, (_, leg))| shares(leg, |t| t) || shares(leg, Tuple::reversed));
            translated_outside |= next.is_none() && !aliases.is_empty();
            let (index, &(node, leg)) = waiting.remove(next.unwrap_or(0));
            let turned = !shares(leg, |t| t) && shares(leg, Tuple::reversed);
            for alias in &leg.aliases {
                let tuple = if turned { alias.tuple.reversed() } else { alias.tuple };
                match aliases.iter_mut().find(|(known, _)| *known == tuple) {
                    Some((_, translated)) => *translated |= alias.translated,
                    None => aliases.push((tuple, alias.translated)),
                }
            }
            let state = recorded.get(node.0)?;
            steps.extend(leg.log.events().filter_map(|(forward, event)| {
                let packet = Packet::parse(&event)?;
                let direction = if forward != turned { Direction::Request } else { Direction::Reply };
                let step = Step { node, leg: index, direction, harm: state.harm(&event), event, packet };
                (!is_flooded_copy(state, &step)).then_some(step)
            }));
        }
        aliases.sort_by_key(|&(_, translated)| translated);
        let tuples = aliases.into_iter().map(|(tuple, _)| tuple).collect();
        let has_gap = legs.iter().any(|(_, leg)| leg.log.has_gap);
        let mut flow = Self { recorded, steps, tuples, has_gap, translated_outside };
        if flow.opening_direction()? == Direction::Reply {
            flow.tuples.iter_mut().for_each(|tuple| *tuple = tuple.reversed());
            flow.steps.iter_mut().for_each(|step| step.direction = step.direction.opposite());
        }
        // A ping to one's own address has the same tuple both ways.
        for step in &mut flow.steps {
            if let Body::Echo { reply, .. } = step.packet.body {
                step.direction = if reply { Direction::Reply } else { Direction::Request };
            }
        }
        Some(flow)
    }

    /// The direction that the client's packets have, by the best sign that there is.
    fn opening_direction(&self) -> Option<Direction> {
        let toward = |step: &Step, from_client: bool| {
            if from_client { step.direction } else { step.direction.opposite() }
        };
        let own = || self.steps.iter().filter(|step| step.packet.error().is_none());
        let by_header = own().find_map(|step| match step.packet.body {
            Body::Tcp { flags, .. } if flags.has(TcpFlags::SYN) => Some(toward(step, step.packet.is_syn())),
            Body::Echo { reply, .. } => Some(toward(step, !reply)),
            _ => None,
        });
        // Conntrack takes whichever packet it sees first for the client's, even from the middle of a connection,
        // but it translates only what really began so.
        let by_entry = |trusted: fn(&Conntrack) -> bool| {
            own().find_map(|step| {
                let entry = step.entry().filter(trusted)?;
                Some(toward(step, entry.direction_of(step.packet.tuple)?))
            })
        };
        let first = own().next()?;
        let tuple = first.packet.tuple;
        let by_ports = || {
            let tcp_or_service = tuple.proto == Proto::TCP || tuple.sport < 1024;
            let ephemeral = |port: u16| port >= 32768;
            let differ = tcp_or_service && ephemeral(tuple.sport) != ephemeral(tuple.dport);
            differ.then(|| toward(first, ephemeral(tuple.sport)))
        };
        // Nodes that began to record in the middle may disagree on what came first.
        let by_order = || {
            let legs = self.steps.chunk_by(|a, b| a.leg == b.leg);
            let openers = legs.filter_map(|leg| leg.iter().find(|step| step.packet.error().is_none()));
            openers.min_by_key(|step| step.packet.tuple.dport).map(|step| step.direction)
        };
        by_header
            .or_else(|| by_entry(Conntrack::translates))
            .or_else(|| self.by_listener(first))
            .or_else(|| by_entry(|entry| entry.state == CtState::Established))
            .or_else(by_ports)
            .or_else(|| by_entry(|_| true))
            .or_else(by_order)
    }

    fn by_listener(&self, step: &Step) -> Option<Direction> {
        let tuple = step.packet.tuple;
        let listens = |address: IpAddr, port: u16| {
            self.nodes().iter().map(|&id| self.node(id)).any(|node| {
                let snapshot = node.netns_of(address).and_then(|netns| node.full_before(netns, node.until));
                snapshot.is_some_and(|all| {
                    all.listeners.iter().any(|one| one.proto == Proto::TCP && one.port == port)
                })
            })
        };
        if tuple.proto != Proto::TCP {
            return None;
        }
        match (listens(tuple.dst, tuple.dport), listens(tuple.src, tuple.sport)) {
            (true, false) => Some(step.direction),
            (false, true) => Some(step.direction.opposite()),
            _ => None,
        }
    }

    /// The addresses that the client used.
    pub fn tuple(&self) -> Tuple {
        self.tuples[0]
    }

    pub fn node(&self, id: NodeId) -> &'a Node {
        &self.recorded[id.0]
    }

    pub fn nodes(&self) -> SmallVec<[NodeId; 4]> {
        let mut nodes: SmallVec<_> = self.steps.iter().map(|step| step.node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// The ends' own packets in one direction, without ICMP errors.
    pub fn sent(&self, direction: Direction) -> impl DoubleEndedIterator<Item = &Step> + Clone {
        self.steps.iter().filter(move |step| step.direction == direction && step.packet.error().is_none())
    }

    /// The leg nearest to the sender of this direction's packets: it saw them with the highest TTL, or it did not
    /// get them from another node.
    pub fn first_leg(&self, direction: Direction) -> Option<usize> {
        let nearness = |step: &&Step| (step.packet.ttl, !self.enters(step), Reverse(step.leg));
        let mut openers = self
            .sent(direction)
            .scan(None, |leg, step| Some((leg.replace(step.leg) != Some(step.leg), step)));
        let first = openers.next()?.1;
        let others = openers.filter(|(opens, _)| *opens).map(|(_, step)| step);
        std::iter::once(first).chain(others).max_by_key(nearness).map(|step| step.leg)
    }

    /// Whether the packet comes into the node from outside here.
    pub fn enters(&self, step: &Step) -> bool {
        self.node(step.node).is_entry(&step.event)
    }

    /// Whether the budget may have left out packets of this direction on this node.
    pub fn is_thinned(&self, node: NodeId, direction: Direction) -> bool {
        let here = || self.sent(direction).filter(|step| step.node == node);
        let Some(first) = here().next() else { return false };
        let at_first_point = here()
            .filter(|step| (step.event.kind, step.event.device) == (first.event.kind, first.event.device));
        self.has_gap
            || here().any(|step| step.event.skipped > 0)
            || at_first_point.count() >= self.node(node).header.budget.burst as usize
    }
}

/// A bridge that has not learned a MAC yet sends the frame to all its pods.
fn is_flooded_copy(node: &Node, step: &Step) -> bool {
    let event = &step.event;
    if event.netns == node.netns {
        return false;
    }
    let tuple = step.outermost();
    node.at(event.netns, event.time).is_some_and(|pod| {
        let bridged = || node.link(node.netns, pod.host_device?, event.time)?.master;
        !pod.is_local(tuple.src) && !pod.is_local(tuple.dst) && bridged().is_some()
    })
}
