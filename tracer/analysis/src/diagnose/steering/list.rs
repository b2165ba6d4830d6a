//! A verdict's list of what steered its packets, in the order in which it happened.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use foldhash::HashMap;

use super::owner::{self, RuleOwner};
use super::passage::Passage;
use super::routing::{RouteChoice, has_policy_routing, rule_text, tests_marks};
use super::{Steering, SteeringKind};
use crate::diagnose::context::Context;
use crate::diagnose::{Cause, Outcome, Verdict, words};
use crate::path::{Direction, Flow, NodeId, Trail};
use crate::prose;
use podpath_netfilter::{HookPoint, MarkWrite, RuleRef, RuleStep, SteeringRule, SteeringRules};
use podpath_recording::{Firewall, IfIndex, Mark, NetnsId, Snapshot, Time, Tuple};

const MAX_CACHED: usize = 4096;
/// Healthy traffic must stay cheap. So many different paths of delivered flows have their rules named, and only in
/// dumps up to this size.
const MAX_ROUTINE_REPLAYS: usize = 256;
const MAX_ROUTINE_DUMP_BYTES: usize = 1 << 20;

type ListKey = (Vec<PassageKey>, Scope);

/// Flows that differ only in the client's port were steered alike, and share one list.
#[derive(Default)]
pub struct SteeringCache {
    lists: RefCell<HashMap<ListKey, Arc<[Steering]>>>,
    routine_replays: Cell<usize>,
}

#[derive(PartialEq, Eq, Hash)]
struct PassageKey {
    place: (NodeId, NetnsId),
    tuples: [Tuple; 2],
    devices: [Option<IfIndex>; 2],
    marks: (Mark, Option<Mark>),
    is_untracked: bool,
    snapshots: [Option<Time>; 2],
}

/// What the list must explain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Scope {
    outcome: Outcome,
    cause: Option<Cause>,
}

pub fn annotate<'a>(
    context: Context<'a>,
    flow: &Flow<'a>,
    trails: [&Option<Trail<'a>>; 2],
    verdict: &mut Verdict,
) {
    // A refusal is no packet of the server's, and says nothing of how the request was steered.
    let shown = if verdict.direction == Some(Direction::Request) { 1 } else { 2 };
    let trails = trails.into_iter().take(shown).flatten();
    let passages: Vec<_> = trails.flat_map(|trail| Passage::all(context, flow, trail)).collect();
    let scope = Scope { outcome: verdict.outcome, cause: verdict.cause };
    if scope.outcome == Outcome::Delivered {
        if !passages.iter().any(|it| is_changed(it) || has_policy_routing(it)) {
            return;
        }
        verdict.why.extend(passages.first().and_then(answered_by_sidecar));
    }
    verdict.steering = context.rulesets.steering.list(&passages, scope, &verdict.steps);
}

fn is_changed(passage: &Passage<'_>) -> bool {
    passage.is_dnat() || passage.is_snat() || passage.is_seen_untracked()
}

fn answered_by_sidecar(first: &Passage<'_>) -> Option<String> {
    (first.in_pod() && first.is_dnat() && first.output()?.loopback).then(|| {
        format!(
            "The client's own pod redirected it to {}, so a proxy in that pod answered. What the proxy sent on is \
             another flow.",
            first.after.destination()
        )
    })
}

impl SteeringCache {
    fn list(&self, passages: &[Passage<'_>], scope: Scope, to_drop: &[RuleStep]) -> Arc<[Steering]> {
        let mut lists = self.lists.borrow_mut();
        if lists.len() >= MAX_CACHED {
            lists.clear();
        }
        let key = (passages.iter().map(PassageKey::of).collect(), scope);
        let list = || {
            let is_routine = scope.outcome == Outcome::Delivered;
            let has_budget = self.routine_replays.get() < MAX_ROUTINE_REPLAYS;
            self.routine_replays.set(self.routine_replays.get() + usize::from(is_routine));
            let may_replay = |passage: &Passage<'_>| !is_routine || (has_budget && has_small_rules(passage));
            let lister =
                |passage| Lister { passage, all: passages, scope, to_drop, may_replay: may_replay(passage) };
            passages.iter().flat_map(|passage| lister(passage).entries()).collect()
        };
        lists.entry(key).or_insert_with(list).clone()
    }
}

fn has_small_rules(passage: &Passage<'_>) -> bool {
    let firewall = passage.full_state().and_then(|state| state.firewall.as_ref());
    firewall.map_or(0, Firewall::bytes) <= MAX_ROUTINE_DUMP_BYTES
}

impl PassageKey {
    fn of(passage: &Passage<'_>) -> Self {
        let without_client_port = |tuple: Tuple| match passage.is_original() {
            _ if !tuple.proto.has_ports() => Tuple { sport: 0, dport: 0, ..tuple },
            true => Tuple { sport: 0, ..tuple },
            false => Tuple { dport: 0, ..tuple },
        };
        let states = [passage.state(), passage.full_state().map(Arc::as_ref)];
        Self {
            place: (passage.first.node, passage.netns()),
            tuples: [passage.before, passage.after].map(without_client_port),
            devices: [passage.received, passage.sent].map(|step| step?.event.device),
            marks: (passage.first_mark, passage.last_mark()),
            is_untracked: passage.is_seen_untracked(),
            snapshots: states.map(|state: Option<&Snapshot>| Some(state?.time)),
        }
    }
}

/// Lists one passage.
struct Lister<'p, 'a> {
    passage: &'p Passage<'a>,
    all: &'p [Passage<'a>],
    scope: Scope,
    /// The walk to the rule that dropped the packet, if one did.
    to_drop: &'p [RuleStep],
    may_replay: bool,
}

impl<'p, 'a> Lister<'p, 'a> {
    fn entries(&self) -> Vec<Steering> {
        let rules = self.rules();
        let marks = rules.iter().flat_map(|rules| &rules.marks).filter(|write| self.is_worth_listing(write));
        let (early, late): (Vec<_>, Vec<_>) = marks.partition(|write| is_before_routing(&write.by.rule));
        let mut entries = Vec::from_iter(self.notrack(rules.and_then(|rules| rules.notrack.as_ref())));
        entries.extend(early.into_iter().filter_map(|write| self.mark(write)));
        entries.extend(self.dnat(rules.and_then(|rules| rules.dnat.as_ref())));
        entries.extend(self.route());
        entries.extend(late.into_iter().filter_map(|write| self.mark(write)));
        entries.extend(self.snat(rules.and_then(|rules| rules.snat.as_ref())));
        entries
    }

    /// The passages through the same namespace, this one included.
    fn neighbours(&self) -> impl Iterator<Item = &'p Passage<'a>> {
        self.all.iter().filter(|other| other.is_beside(self.passage.first))
    }

    /// Replayed only where something shows that the rules may have steered.
    fn rules(&self) -> Option<&'p SteeringRules> {
        let drops_by_rule = matches!(self.scope.cause, Some(Cause::Firewall | Cause::NoEndpoints))
            && self.neighbours().any(|it| it.dropped.is_some_and(|step| step.event.mark != Mark(0)));
        let is_wanted = self.neighbours().any(is_changed) || tests_marks(self.passage) || drops_by_rule;
        (self.may_replay && is_wanted).then(|| self.passage.rules())?
    }

    fn is_worth_listing(&self, write: &MarkWrite) -> bool {
        let is_bookkeeping = RuleOwner::of(&write.by.rule).is_some_and(RuleOwner::keeps_state_in_marks);
        let is_saved = write.on_connection && write.is_copy;
        !is_saved && (!is_bookkeeping || self.is_read_by_another(write))
    }

    /// Whether it is the last to set a bit that routing, or another program's NAT or filter, then went by.
    fn is_read_by_another(&self, write: &MarkWrite) -> bool {
        let by_routing = self.neighbours().filter(|it| tests_marks(it)).filter_map(RouteChoice::of);
        let by_routing = by_routing.filter_map(|choice| choice.selecting_mark());
        let Some(rules) = self.passage.rules() else { return false };
        let is_foreign = |it: &&SteeringRule| RuleOwner::of(&it.rule) != RuleOwner::of(&write.by.rule);
        let is_last_namespace = self.all.last().is_some_and(|last| last.is_beside(self.passage.first));
        let dropper = self
            .passage
            .ruleset()
            .filter(|_| is_last_namespace)
            .and_then(|it| it.steering_rule(self.to_drop));
        let readers = [&rules.dnat, &rules.snat, &dropper].into_iter().flatten();
        let by_rules = readers.filter(is_foreign).map(|reader| reader.tested_mark);
        let is_its = |read: Mark| rules.marks.iter().rfind(|other| other.bits.0 & read.0 != 0) == Some(write);
        by_routing.chain(by_rules).any(is_its)
    }

    fn entry(&self, what: SteeringKind, rule: Option<&RuleRef>, clause: &str) -> Steering {
        let passage = self.passage;
        Steering {
            what,
            node: passage.node.name.clone(),
            pod: passage.pod(),
            direction: passage.first.direction,
            summary: prose::sentence(&format!("{}, {clause}", passage.in_or_on())),
            rule: rule.cloned(),
            owner: rule.and_then(RuleOwner::of),
            to: None,
            mark: None,
            routing_rule: None,
            route: None,
            device: None,
        }
    }

    fn packet(&self) -> &'static str {
        match (self.passage.first.packet.tunnel, self.passage.first.direction) {
            (Some(_), _) => "the tunnel packet",
            (None, Direction::Request) => "the request",
            (None, Direction::Reply) => "the reply",
        }
    }

    fn notrack(&self, found: Option<&SteeringRule>) -> Option<Steering> {
        let went_to_socket = self.passage.exit().is_none() && self.passage.first.packet.tunnel.is_none();
        let is_untracked = self.passage.is_seen_untracked() || (went_to_socket && found.is_some());
        let rule = found.map(|found| &found.rule);
        let by = rule.map_or_else(|| "a rule".to_owned(), owner::name);
        let clause = format!("{by} exempted {} from connection tracking", self.packet());
        is_untracked.then(|| self.entry(SteeringKind::Notrack, rule, &clause))
    }

    fn mark(&self, write: &MarkWrite) -> Option<Steering> {
        // Of the bits that a rule may have set, the probes saw which it did.
        let mask = if write.is_exact { u32::MAX } else { self.passage.last_mark()?.0 };
        let bits = Some(Mark(write.bits.0 & mask)).filter(|bits| bits.0 != 0)?;
        let (by, packet) = (owner::name(owner::deciding(&write.by)), self.packet());
        let clause = match (write.on_connection, write.is_copy) {
            (true, _) => format!("{by} set the mark {bits} on the connection"),
            (false, true) => format!("{by} gave {packet} its connection's mark, {bits}"),
            (false, false) => format!("{by} set the mark {bits} on {packet}"),
        };
        Some(Steering { mark: Some(bits), ..self.entry(SteeringKind::Mark, Some(&write.by.rule), &clause) })
    }

    fn dnat(&self, found: Option<&SteeringRule>) -> Option<Steering> {
        let passage = Some(self.passage).filter(|it| it.is_dnat())?;
        let (from, to) = (words::destination(passage.before), words::destination(passage.after));
        let is_ipvs =
            passage.full_state().is_some_and(|state| state.virtual_server(passage.before).is_some());
        let rule = found.map(|found| &found.rule);
        let by = rule.map_or_else(|| if is_ipvs { "IPVS" } else { "NAT" }.to_owned(), owner::name);
        let entry =
            self.entry(SteeringKind::Dnat, rule, &format!("{by} translated the destination {from} to {to}"));
        Some(Steering { to: Some(to), ..entry })
    }

    fn snat(&self, found: Option<&SteeringRule>) -> Option<Steering> {
        let passage = Some(self.passage).filter(|it| it.is_snat())?;
        let (from, to, rule) = (passage.before.src, passage.after.src, found.map(|found| &found.rule));
        let by = rule.map_or_else(|| "NAT".to_owned(), owner::name);
        let clause = format!("{by} translated {}'s source {from} to {to}", self.packet());
        Some(Steering { to: Some(to.to_string()), ..self.entry(SteeringKind::Snat, rule, &clause) })
    }

    /// A route is listed where a routing rule chose it, or where it was a failed packet's last.
    fn route(&self) -> Option<Steering> {
        let passage = self.passage;
        let is_last = self.scope.outcome != Outcome::Delivered
            && self.all.last().is_some_and(|last| std::ptr::eq(last, passage));
        let is_known = self.may_replay || !tests_marks(passage);
        let choice =
            (is_known && (is_last || has_policy_routing(passage))).then(|| RouteChoice::of(passage))??;
        let is_sent_on = choice.device().is_some() && passage.exit().is_some();
        if choice.rule.is_none() && !(is_last && is_sent_on) {
            return None;
        }
        let clause = format!("{}, for {}", choice.in_words(), self.packet());
        Some(Steering {
            mark: choice.selecting_mark(),
            routing_rule: choice.rule.map(rule_text),
            route: choice.route().map(|route| words::route_words(choice.state, route).join(" ")),
            device: choice.device().map(|link| link.name.clone()),
            ..self.entry(SteeringKind::Route, None, &clause)
        })
    }
}

pub(super) fn is_before_routing(rule: &RuleRef) -> bool {
    matches!(rule.hook, Some(HookPoint::Ingress | HookPoint::Prerouting | HookPoint::Output))
}
