//! Walks one pod's tiers for all its peers at once. Each condition is evaluated once for each peer, and from there
//! on the walk is arithmetic on sets. It must agree with `tiers`, which walks for one peer.

use std::cell::RefCell;
use std::rc::Rc;

use foldhash::HashMap;

use super::bits::Bits;
use crate::kubernetes::Pod;
use crate::kubernetes::policy::{Action, Condition, End, NAMESPACE_LABEL, Policy, Port, is_own_label};
use crate::policy::Side;
use crate::policy::reach::matching::Matcher;
use crate::policy::reach::selection::Selected;
use crate::policy::reach::{Checkpoint, Dialect, Evaluator, Packet, Reach, Unknown};

/// The peers that a pod's policies may allow, and those that they may deny.
pub struct Outcomes {
    allowed: Bits,
    denied: Bits,
}

impl Outcomes {
    pub fn of(&self, peer: usize) -> Reach {
        match (self.allowed.contains(peer), self.denied.contains(peer)) {
            (true, true) => Reach::Unknown,
            (true, false) => Reach::Allowed,
            (false, _) => Reach::Denied,
        }
    }
}

/// The peers that certainly meet a condition, and those that may.
#[derive(Clone)]
struct Meeting {
    certain: Bits,
    possible: Bits,
}

impl Meeting {
    fn all(peers: usize, meets: Result<bool, Unknown<'_>>) -> Self {
        Self {
            certain: Bits::new(peers, meets.unwrap_or(false)),
            possible: Bits::new(peers, meets.unwrap_or(true)),
        }
    }
}

/// One side's peers, each as a packet of which only its own end counts: for egress, all but the source.
pub struct Sweep<'e, 'a> {
    evaluator: &'e Evaluator<'a>,
    side: Side,
    peers: &'e [Packet],
    /// The peers by the value of each of their labels, and by their namespace.
    by_value: HashMap<&'a str, Vec<usize>>,
    known: RefCell<HashMap<(&'a Condition, Dialect), Rc<Meeting>>>,
}

/// One pod, as the packet of which the other end is a peer's.
#[derive(Clone, Copy)]
struct Own<'a> {
    packet: Packet,
    policy: &'a Policy,
    dialect: Dialect,
}

impl<'e, 'a> Sweep<'e, 'a> {
    /// `evaluator` says what the peers are.
    pub fn new(evaluator: &'e Evaluator<'a>, side: Side, peers: &'e [Packet]) -> Self {
        let mut by_value: HashMap<_, Vec<_>> = HashMap::default();
        for (peer, packet) in peers.iter().enumerate() {
            let address = if side == Side::Ingress { packet.source } else { packet.destination };
            for endpoint in evaluator.endpoints_at(address).iter() {
                for value in endpoint.own_values().chain(endpoint.endpoint.namespace()) {
                    by_value.entry(value).or_default().push(peer);
                }
            }
        }
        Self { evaluator, side, peers, by_value, known: RefCell::default() }
    }

    /// `policies` says which policies select the pod.
    pub fn outcomes(&self, policies: &Evaluator<'a>, pod: &'a Pod, packet: Packet) -> Outcomes {
        let none = || Bits::new(self.peers.len(), false);
        let mut outcomes = Outcomes { allowed: none(), denied: none() };
        let at = Checkpoint::pod(pod, self.side);
        for &dialect in &policies.dialects {
            let selected = policies.selected(at.subject, dialect);
            let enforced: Vec<_> =
                selected.iter().filter(|it| it.applies(at) && !it.policy.id.kind.is_staged()).collect();
            let mut walking = Bits::new(self.peers.len(), true);
            for tier in enforced.chunk_by(|one, next| one.policy.tier == next.policy.tier) {
                walking = self.tier(tier, walking, (packet, dialect), &mut outcomes);
            }
            outcomes.allowed |= &walking;
        }
        outcomes
    }

    /// Returns the peers that may go on to the next tier.
    fn tier(
        &self,
        tier: &[&Selected<'a>],
        mut walking: Bits,
        (packet, dialect): (Packet, Dialect),
        outcomes: &mut Outcomes,
    ) -> Bits {
        let mut passed = Bits::new(self.peers.len(), false);
        for &&Selected { policy, doubt, .. } in tier {
            if let Some(Unknown::Policy(_) | Unknown::Tier(_)) = doubt {
                outcomes.allowed |= &walking;
                outcomes.denied |= &walking;
                continue;
            }
            for rule in
                policy.rules(self.side).into_iter().flatten().filter(|rule| rule.action != Action::Log)
            {
                let Some(mut meeting) = self.meeting_all(&rule.conditions, Own { packet, policy, dialect })
                else {
                    continue;
                };
                meeting.possible &= &walking;
                *match rule.action {
                    Action::Allow => &mut outcomes.allowed,
                    Action::Deny => &mut outcomes.denied,
                    _ => &mut passed,
                } |= &meeting.possible;
                if rule.has_unevaluated_field() {
                    if doubt.is_none() {
                        meeting.possible -= &meeting.certain;
                    }
                    outcomes.allowed |= &meeting.possible;
                    outcomes.denied |= &meeting.possible;
                }
                if doubt.is_none() {
                    walking -= &meeting.certain;
                }
            }
        }
        let mut isolating = tier.iter().filter(|it| !it.tier_passes).peekable();
        if isolating.peek().is_some() {
            outcomes.denied |= &walking;
        }
        if isolating.all(|it| it.doubt.is_some()) {
            passed |= &walking;
        }
        passed
    }

    /// None where no peer can meet them.
    fn meeting_all(&self, conditions: &'a [Condition], own: Own<'a>) -> Option<Meeting> {
        let mut all = Meeting::all(self.peers.len(), Ok(true));
        for condition in conditions {
            let meeting = self.meeting(condition, own);
            all.certain &= &meeting.certain;
            all.possible &= &meeting.possible;
            if all.possible.is_empty() {
                return None;
            }
        }
        Some(all)
    }

    fn meeting(&self, condition: &'a Condition, own: Own<'a>) -> Rc<Meeting> {
        let peers_end = End::of_peers(self.side);
        let (of_peer, of_own) = match condition {
            Condition::AnyOf(alternatives) => {
                let mut any = Meeting::all(self.peers.len(), Ok(false));
                for meeting in alternatives.iter().filter_map(|conditions| self.meeting_all(conditions, own))
                {
                    any.certain |= &meeting.certain;
                    any.possible |= &meeting.possible;
                }
                return any.into();
            }
            Condition::Ports { end: End::Source, ports, .. }
                if ports.iter().any(|it| matches!(it.port, Port::Name(_))) =>
            {
                (true, true)
            }
            Condition::Nets { end, .. }
            | Condition::Selector { end, .. }
            | Condition::Service { end, .. } => (*end == peers_end, *end != peers_end),
            // The protocol and the port belong to the destination.
            _ => (self.side == Side::Egress, self.side == Side::Ingress),
        };
        match (of_peer, of_own) {
            (false, _) => Meeting::all(self.peers.len(), self.meets(condition, own, own.packet)).into(),
            (true, true) => self.evaluate(condition, own).into(),
            (true, false) => {
                let dialect = own.dialect.filter(|_| matches!(condition, Condition::Ports { .. }));
                let mut known = self.known.borrow_mut();
                known
                    .entry((condition, dialect))
                    .or_insert_with(|| self.evaluate(condition, own).into())
                    .clone()
            }
        }
    }

    fn meets(&self, condition: &'a Condition, own: Own<'a>, packet: Packet) -> Result<bool, Unknown<'a>> {
        Matcher { evaluator: self.evaluator, dialect: own.dialect, policy: own.policy, packet }
            .meets(condition)
    }

    fn evaluate(&self, condition: &'a Condition, own: Own<'a>) -> Meeting {
        let mut meeting = Meeting::all(self.peers.len(), Ok(false));
        let mut test = |peer: usize| {
            let packet = match self.side {
                Side::Ingress => Packet { source: self.peers[peer].source, ..own.packet },
                Side::Egress => Packet { source: own.packet.source, ..self.peers[peer] },
            };
            let meets = self.meets(condition, own, packet);
            meeting.certain.set(peer, meets.unwrap_or(false));
            meeting.possible.set(peer, meets.unwrap_or(true));
        };
        match self.candidates(condition) {
            Some(peers) => peers.iter().copied().for_each(test),
            None => (0..self.peers.len()).for_each(&mut test),
        }
        meeting
    }

    /// The peers that have the rarest of the labels that a selector requires.
    fn candidates(&self, condition: &Condition) -> Option<&[usize]> {
        let Condition::Selector { end, negated: false, selector } = condition else { return None };
        let required = selector.required().filter(|(key, _)| is_own_label(key) || *key == NAMESPACE_LABEL);
        let lists = required.map(|(_, value)| self.by_value.get(value).map_or(&[][..], Vec::as_slice));
        lists.min_by_key(|peers| peers.len()).filter(|_| *end == End::of_peers(self.side))
    }
}
