//! One connection over all nodes: its steps, and which end is the client.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::fragments::DatagramId;
use super::log::Entry;
use super::{BlindSpans, SenderCounters};
use super::{Body, DNS_PORT, Direction, DropClass, Leg, NodeId, Packet, RecordedNode, TcpFlags};
use podpath_recording::{Conntrack, CtState, DropSite, Event, EventKind, Proto, Snapshot, Time, Tuple};

/// One packet's steps on a node lie within this time, and so do the packets of one burst.
const ONE_PACKET: Duration = Duration::from_millis(20);

/// One event of a flow.
#[derive(Clone, Debug)]
pub struct Step {
    pub node: NodeId,
    /// Which of the flow's legs. A connection that leaves a node and comes back translated has two there.
    pub leg: usize,
    pub direction: Direction,
    pub drop_class: DropClass,
    pub event: Event,
    pub packet: Packet,
    /// A leg's steps of one run have none between them that was given up.
    pub run: u8,
    /// It is a further datagram of the offloaded packet that the step before it began.
    pub is_continuation: bool,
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
    pub recorded: &'a [RecordedNode],
    /// Leg after leg, each in the order of its events.
    pub steps: Vec<Step>,
    /// Later fragments, each with the ports of its datagram.
    pub fragments: Vec<Step>,
    /// For each leg and direction.
    counters: SmallVec<[[SenderCounters; 2]; 2]>,
    /// For each direction: see [`Self::first_leg`].
    pub(super) first_legs: [Option<usize>; 2],
    /// The tuples that requests had: the client's own first, and the last translation last.
    pub tuples: Vec<Tuple>,
    /// Some of a long connection's events were not kept.
    pub has_gap: bool,
    /// Something that is not recorded translated it, so that one leg has no tuple of another's.
    pub translated_outside: bool,
    /// Where a capture is among the legs: all legs, from the client's side to the server's. See [`Self::arrange`].
    pub(super) order: SmallVec<[u16; 4]>,
}

impl<'a> Flow<'a> {
    pub fn new(recorded: &'a [RecordedNode], legs: &[(NodeId, &Leg)]) -> Option<Self> {
        let mut steps: Vec<Step> = Vec::new();
        let mut aliases: Vec<(Tuple, bool)> = Vec::new();
        let mut waiting: Vec<_> = legs.iter().enumerate().collect();
        waiting.sort_by_key(|(_, (_, leg))| leg.came_in);
        let mut translated_outside = false;
        let mut counters = SmallVec::from_elem(<[SenderCounters; 2]>::default(), legs.len());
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
            let [backward, forward] = leg.counters;
            counters[index] = if turned { [backward, forward] } else { [forward, backward] };
            let start = steps.len();
            for Entry { forward, run, event } in leg.log.entries() {
                let Some(packet) = Packet::parse(&event) else { continue };
                let direction = if forward != turned { Direction::Request } else { Direction::Reply };
                let drop_class = drop_class(state, &event, &packet);
                let step = Step {
                    node,
                    leg: index,
                    direction,
                    drop_class,
                    event,
                    packet,
                    run,
                    is_continuation: false,
                };
                if !is_flooded_copy(state, &step) {
                    push_datagrams(&mut steps, step);
                }
            }
            // A capture on several interfaces is written in batches.
            if state.is_capture() {
                steps[start..].sort_by_key(|step| step.event.time);
            }
        }
        aliases.sort_by_key(|&(_, translated)| translated);
        let tuples = aliases.into_iter().map(|(tuple, _)| tuple).collect();
        let has_gap = legs.iter().any(|(_, leg)| leg.log.has_gap);
        let fragments = take_later_fragments(&mut steps);
        let mut flow = Self {
            recorded,
            steps,
            fragments,
            counters,
            first_legs: [None; 2],
            tuples,
            has_gap,
            translated_outside,
            order: SmallVec::new(),
        };
        if flow.opening_direction()? == Direction::Reply {
            flow.tuples.iter_mut().for_each(|tuple| *tuple = tuple.reversed());
            let all = flow.steps.iter_mut().chain(&mut flow.fragments);
            all.for_each(|step| step.direction = step.direction.opposite());
            flow.counters.iter_mut().for_each(|both| both.reverse());
        }
        // A ping to one's own address has the same tuple both ways.
        for step in &mut flow.steps {
            if let Body::Echo { reply, .. } = step.packet.body {
                step.direction = if reply { Direction::Reply } else { Direction::Request };
            }
        }
        flow.first_legs = [Direction::Request, Direction::Reply].map(|direction| flow.nearest_leg(direction));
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
        // Nodes that began to record in the middle may disagree on what came first, and in TCP that says nothing.
        let by_order = || {
            if tuple.proto == Proto::TCP {
                return Some(toward(first, tuple.sport > tuple.dport));
            }
            let legs = self.legs();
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

    pub fn is_dns(&self) -> bool {
        self.tuples.iter().any(|tuple| tuple.proto != Proto::TCP && tuple.dport == DNS_PORT)
    }

    pub fn node(&self, id: NodeId) -> &'a RecordedNode {
        &self.recorded[id.0]
    }

    /// Each leg's steps. None is empty.
    pub fn legs(&self) -> impl Iterator<Item = &[Step]> + Clone {
        self.steps.chunk_by(|a, b| a.leg == b.leg)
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
        self.first_legs[direction as usize]
    }

    /// Anyone on the way can send a reset, so a leg that has other packets is the nearer one.
    fn nearest_leg(&self, direction: Direction) -> Option<usize> {
        let openers = self.legs().filter_map(|leg| {
            let mut own =
                leg.iter().filter(|step| step.direction == direction && step.packet.error().is_none());
            own.clone().find(|step| !step.packet.is_reset()).or(own.next())
        });
        let nearness =
            |step: &&Step| (!step.packet.is_reset(), step.packet.ttl, !self.enters(step), Reverse(step.leg));
        openers.max_by_key(nearness).map(|step| step.leg)
    }

    /// One direction's packets on one leg, without the hooks' events.
    pub fn on_leg(&self, direction: Direction, leg: usize) -> impl DoubleEndedIterator<Item = &Step> + Clone {
        self.sent(direction).filter(move |step| step.leg == leg && !step.is_hook())
    }

    /// The leg of the node that this direction's sender is on, if that node was recorded.
    pub fn home_leg(&self, direction: Direction) -> Option<usize> {
        let leg = self.first_leg(direction)?;
        self.on_leg(direction, leg).next().filter(|step| self.originates(step)).map(|_| leg)
    }

    /// What this direction's sender went through, as seen nearest to it.
    pub fn counters(&self, direction: Direction) -> SenderCounters {
        self.first_leg(direction).map_or_else(Default::default, |leg| self.counters[leg][direction as usize])
    }

    /// How long the connection had been quiet on a step's leg before this time, if it had had any packet.
    pub fn idle_before(&self, leg: usize, time: Time) -> Option<Duration> {
        let earlier =
            self.steps.iter().filter(|step| step.leg == leg && step.event.time.plus(ONE_PACKET) < time);
        earlier.map(|step| time.since(step.event.time)).min()
    }

    /// When the budget may have left out this direction's ordinary packets as they came into a node.
    pub fn blind_spans(&self, node: NodeId, direction: Direction) -> BlindSpans {
        let closing = TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST;
        let counted = |step: &&Step| {
            step.node == node
                && !step.is_continuation
                && !step.packet.flags().has(closing)
                && self.enters(step)
        };
        let mut entries = self.sent(direction).filter(counted).peekable();
        let device = entries.peek().map(|step| step.event.device);
        let (mut spans, mut run) = (BlindSpans::default(), 0);
        for step in entries.filter(|step| Some(step.event.device) == device) {
            let after_gap = std::mem::replace(&mut run, step.run) != step.run || step.event.skipped > 0;
            spans.add(self.node(node).header.budget, step.event.time, after_gap);
        }
        spans
    }

    /// Whether the packet's sender is on this step's node. A trail that lost its first events begins anywhere, so the
    /// first step's not coming from outside is no proof.
    pub fn originates(&self, step: &Step) -> bool {
        let (node, event, source) = (self.node(step.node), &step.event, step.outermost().src);
        let from_pod =
            || event.kind == EventKind::Receive && node.device(event).is_some_and(|link| link.to_pod);
        let in_pod = || event.netns != node.netns && event.kind == EventKind::Transmit;
        let is_own = || {
            node.netns_of(source).is_some()
                || node.at(event.netns, event.time).is_some_and(|it| it.is_local(source))
        };
        !self.enters(step) && (in_pod() || from_pod() || is_own())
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

/// A segment that finds its socket closed did arrive. The reset that answers it tells the rest.
fn drop_class(node: &RecordedNode, event: &Event, packet: &Packet) -> DropClass {
    let is_late = packet.tuple.proto == Proto::TCP && packet.tunnel.is_none() && !packet.is_syn();
    match node.site(event) {
        Some(site) if is_late && site.reason() == Some("NO_SOCKET") => DropClass::Unsure,
        Some(site) if is_qdisc_drop(node, event, site) => DropClass::Discarded,
        _ => node.drop_class(event),
    }
}

/// A kernel without reasons frees a qdisc's drops as a list, as it does much that is harmless.
fn is_qdisc_drop(node: &RecordedNode, event: &Event, site: &DropSite) -> bool {
    let has_dropped = |state: &Arc<Snapshot>| {
        state.queues.iter().any(|queue| Some(queue.device) == event.device && queue.drops > 0)
    };
    site.reason().is_none()
        && site.function_in(&["kfree_skb_list"])
        && node.full_after(event.netns, event.time).is_some_and(has_dropped)
}

/// An offloaded UDP packet is several datagrams, and each has its own fate.
fn push_datagrams(steps: &mut Vec<Step>, step: Step) {
    if step.packet.body != Body::Datagram || step.event.gso_size == 0 {
        return steps.push(step);
    }
    steps.extend(step.packet.segments(step.event.gso_size).enumerate().map(|(index, packet)| {
        let skipped = if index == 0 { step.event.skipped } else { 0 };
        let event = Event { gso_size: 0, skipped, ..step.event.clone() };
        Step { event, packet, is_continuation: index > 0, ..step }
    }));
}

fn take_later_fragments(steps: &mut Vec<Step>) -> Vec<Step> {
    let mut later: Vec<Step> = steps.extract_if(.., |step| step.packet.is_later_fragment()).collect();
    for step in &mut later {
        let id = DatagramId::of(&step.packet);
        if let Some(first) =
            steps.iter().find(|first| first.leg == step.leg && DatagramId::of(&first.packet) == id)
        {
            step.packet.tuple = first.packet.tuple;
        }
    }
    later
}

/// A bridge that has not learned a MAC yet sends the frame to all its pods.
fn is_flooded_copy(node: &RecordedNode, step: &Step) -> bool {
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
