//! A trail cut into passages: what one namespace's IP stack did with the packet, or with the tunnel packet around it.

use std::cell::OnceCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use crate::Location;
use crate::diagnose::context::Context;
use crate::path::{Body, Direction, Flow, RecordedNode, Step, TcpFlags, Trail};
use podpath_netfilter::{ObservedPass, Query, Ruleset, SteeringRules, Tracking, Way};
use podpath_recording::{
    Conntrack, CtState, EventKind, Link, Mark, NetnsId, Proto, Snapshot, Tuple, is_link_local,
};

pub struct Passage<'a> {
    context: Context<'a>,
    pub node: &'a RecordedNode,
    pub first: &'a Step,
    /// Absent for a packet that was made here.
    pub received: Option<&'a Step>,
    /// On the device that routing chose.
    pub sent: Option<&'a Step>,
    pub dropped: Option<&'a Step>,
    /// The packet's addresses before this namespace's NAT, and after it.
    pub before: Tuple,
    pub after: Tuple,
    /// The mark that it came with. A tunnel packet starts with the mark of the packet inside it.
    pub first_mark: Mark,
    replayed: OnceCell<Option<Replayed>>,
}

struct Replayed {
    ruleset: Rc<Ruleset>,
    rules: SteeringRules,
}

impl<'a> Passage<'a> {
    pub fn all(context: Context<'a>, flow: &Flow<'a>, trail: &Trail<'a>) -> Vec<Self> {
        let steps: Vec<&Step> = trail.steps().filter(|step| !step.is_hook()).collect();
        let place = |step: &Step| (step.node, step.event.netns, step.packet.tunnel.is_some());
        let together = |a: &&Step, b: &&Step| {
            let comes_back = (a.event.kind, b.event.kind) == (EventKind::Transmit, EventKind::Receive)
                && !flow.node(b.node).device(&b.event).is_some_and(|link| link.loopback);
            place(a) == place(b) && !comes_back
        };
        let mut passages: Vec<Self> = Vec::new();
        for run in steps.chunk_by(together) {
            let inner = passages.last().filter(|last| last.is_beside(run[0]));
            // Unwrapped and dropped at once, it has not passed the rules again.
            if inner.is_some_and(|inner| inner.sent.is_none()) && run[0].is_drop() {
                continue;
            }
            let inherited = inner.and_then(Self::last_mark).unwrap_or_default();
            passages.push(Self::new(context, flow, run, inherited));
        }
        passages
    }

    fn new(context: Context<'a>, flow: &Flow<'a>, run: &[&'a Step], inherited: Mark) -> Self {
        let first = run[0];
        let of_kind = |kind: EventKind| move |step: &&&Step| step.event.kind == kind;
        let received = run.iter().take_while(of_kind(EventKind::Receive)).last().copied();
        let sent = run.iter().find(of_kind(EventKind::Transmit)).copied();
        let dropped = run.iter().find(|step| step.is_drop()).copied();
        let ends = |step: &Step| translation(step.event.conntrack?, first.outermost());
        let (before, after) = match (received, sent.or(dropped)) {
            (Some(received), Some(exit)) => (received.outermost(), exit.outermost()),
            (None, Some(exit)) => (ends(exit).map_or(exit.outermost(), |ends| ends.0), exit.outermost()),
            // No probe sees it between NAT and its socket, but the answer has the same entry.
            (_, None) => {
                let mut here = flow.steps.iter().filter(|step| is_beside(first, step));
                (first.outermost(), here.find_map(ends).map_or(first.outermost(), |ends| ends.1))
            }
        };
        let first_mark = received.map_or(inherited, |step| step.event.mark);
        let (node, replayed) = (flow.node(first.node), OnceCell::new());
        Self { context, node, first, received, sent, dropped, before, after, first_mark, replayed }
    }

    pub fn netns(&self) -> NetnsId {
        self.first.event.netns
    }

    /// Whether the step is in the same namespace.
    pub fn is_beside(&self, step: &Step) -> bool {
        is_beside(self.first, step)
    }

    pub fn in_pod(&self) -> bool {
        self.netns() != self.node.netns
    }

    /// The address of the pod that this is in.
    pub fn pod(&self) -> Option<IpAddr> {
        let state = self.state().filter(|_| self.in_pod())?;
        let is_its = |address: &IpAddr| {
            !address.is_loopback()
                && !is_link_local(*address)
                && address.is_ipv4() == self.before.dst.is_ipv4()
        };
        state.addresses.iter().map(|own| own.net.addr()).find(is_its)
    }

    pub fn location(&self) -> Location {
        let node = Some(self.node.name.clone());
        match self.pod() {
            Some(address) => Location::Pod { node, address },
            None => Location::Node { node },
        }
    }

    /// As in `node-a` or `the pod shop/web`.
    pub fn place(&self) -> String {
        let Some(address) = self.pod() else { return self.node.name.clone() };
        match self.context.objects.pod_at(address) {
            Some(pod) => format!("the pod {}", pod.name),
            None => format!("the pod at {address}"),
        }
    }

    /// As in `on node-a` or `in the pod shop/web`.
    pub fn in_or_on(&self) -> String {
        format!("{} {}", if self.in_pod() { "in" } else { "on" }, self.place())
    }

    pub fn exit(&self) -> Option<&'a Step> {
        self.sent.or(self.dropped)
    }

    pub fn last_mark(&self) -> Option<Mark> {
        self.exit().map(|step| step.event.mark)
    }

    /// It is a packet of the client's, or a tunnel's: NAT rules decide its addresses, and not a connection's earlier packet.
    pub fn is_original(&self) -> bool {
        self.first.direction == Direction::Request || self.first.packet.tunnel.is_some()
    }

    pub fn is_dnat(&self) -> bool {
        self.is_original() && self.before.destination() != self.after.destination()
    }

    pub fn is_snat(&self) -> bool {
        self.is_original() && self.before.src != self.after.src
    }

    /// Calico exempts every tunnel packet, which matters only where one is dropped.
    pub fn is_seen_untracked(&self) -> bool {
        self.exit()
            .is_some_and(|step| step.event.untracked && (step.packet.tunnel.is_none() || step.is_drop()))
    }

    /// As routing and rules see it: the bond, VLAN or bridge, not its port.
    pub fn input(&self) -> Option<&'a Link> {
        self.upper(self.node.device(&self.received?.event)?)
    }

    pub fn output(&self) -> Option<&'a Link> {
        self.upper(self.node.device(&self.sent?.event)?)
    }

    fn upper(&self, link: &'a Link) -> Option<&'a Link> {
        let master =
            link.master.and_then(|master| self.node.link(self.netns(), master, self.first.event.time));
        master.or(Some(link))
    }

    /// The namespace's links and routes before and after. What held at the time is in one of them.
    pub fn states(&self) -> impl Iterator<Item = &'a Snapshot> + Clone + use<'a> {
        self.node.around(self.netns(), self.first.event.time)
    }

    pub fn state(&self) -> Option<&'a Snapshot> {
        self.states().next()
    }

    /// The snapshot whose rules are replayed first.
    pub fn full_state(&self) -> Option<&'a Arc<Snapshot>> {
        self.node.full_near(self.netns(), self.first.event.time)
    }

    pub fn rules(&self) -> Option<&SteeringRules> {
        self.replayed().map(|replayed| &replayed.rules)
    }

    /// The ruleset that [`Self::rules`] are from.
    pub fn ruleset(&self) -> Option<&Ruleset> {
        self.replayed().map(|replayed| replayed.ruleset.as_ref())
    }

    /// By the rules as they were read after the packet, or before it if only those explain its addresses.
    fn replayed(&self) -> Option<&Replayed> {
        let explains = |Replayed { rules, .. }: &Replayed| {
            (rules.dnat.is_some() || !self.is_dnat()) && (rules.snat.is_some() || !self.is_snat())
        };
        let replay = || {
            let later = self.replay(self.full_state()?)?;
            let earlier = || self.replay(self.node.full_before(self.netns(), self.first.event.time)?);
            Some(if explains(&later) { later } else { earlier().filter(explains).unwrap_or(later) })
        };
        self.replayed.get_or_init(replay).as_ref()
    }

    fn replay(&self, snapshot: &Arc<Snapshot>) -> Option<Replayed> {
        let ruleset = self.context.rulesets.of(snapshot)?;
        let is_dropped = self.sent.is_none() && self.dropped.is_some();
        let seen = ObservedPass { tuple: self.after, mark: self.last_mark(), is_dropped };
        Some(Replayed { rules: ruleset.steering(&self.query(), &seen), ruleset })
    }

    /// The packet as it entered the rules. A request is asked about as its connection's first, which NAT rules saw.
    pub fn query(&self) -> Query<'a> {
        let packet = &self.first.packet;
        let flags = match packet.body {
            _ if self.before.proto != Proto::TCP => None,
            Body::Tcp { flags, .. } if !self.is_original() => Some(flags.0),
            _ => Some(TcpFlags::SYN),
        };
        let (original, reply) = match self.is_original() {
            true => (self.before, self.after.reversed()),
            false => (self.after.reversed(), self.before),
        };
        let state = if self.is_original() { CtState::New } else { CtState::Established };
        let entry = Conntrack { state, is_reply: !self.is_original(), status: 0, original, reply };
        let way = match (self.received, self.sent) {
            (None, _) => Way::FromNode,
            (Some(_), Some(_)) => Way::Forwarded,
            (Some(_), None) => Way::Received,
        };
        Query {
            tcp_flags: flags,
            ttl: Some(packet.tunnel.map_or(packet.ttl, |tunnel| tunnel.ttl)),
            mark: Some(self.first_mark),
            input: self.input().map(|link| link.name.as_str()),
            output: self.output().map(|link| link.name.as_str()),
            tracking: if entry.translates() { Tracking::Entry(entry) } else { Tracking::State(state) },
            host: self.state(),
            ..Query::new(self.before, way)
        }
    }

    /// The same packet, with the rules and routes left to decide where it goes.
    pub fn open_query(&self) -> Query<'a> {
        let way = if self.received.is_some() { Way::Received } else { Way::FromNode };
        Query { way, output: None, tracking: Tracking::State(CtState::New), ..self.query() }
    }
}

fn is_beside(a: &Step, b: &Step) -> bool {
    (a.node, a.event.netns) == (b.node, b.event.netns)
}

/// What this entry makes of a packet with this tuple: its addresses before NAT, and after.
fn translation(entry: Conntrack, tuple: Tuple) -> Option<(Tuple, Tuple)> {
    Some(match entry.direction_of(tuple)? {
        true => (entry.original, entry.reply.reversed()),
        false => (entry.reply, entry.original.reversed()),
    })
}
