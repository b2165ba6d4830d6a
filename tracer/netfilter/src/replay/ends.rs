//! Where walkers ended, and how that is reported: one [`Ending`] for each deciding rule.

use foldhash::HashMap;

use super::Walk;
use super::history::{Assumption, Histories, TakenRule, Why};
use super::packet::Walker;
use crate::bits::{Bits, address_value};
use crate::identity::Place;
use crate::{Decision, Ending, HookPoint, Query, RejectWith, Replay, RuleStep, Ruleset};
use podpath_recording::{Mark, Tuple};

/// How many different packets are kept for one rule; the rest merge into the last.
const MAX_PACKETS: usize = 4;
const MAX_ENDINGS: usize = 32;
const MAX_REASONS: usize = 4;
/// Of a longer walk, the two ends are listed.
const MAX_STEPS_LISTED: usize = 4096;

#[derive(Debug)]
pub struct WalkEnd<'r> {
    pub result: Decision,
    pub place: Option<Place>,
    reject_with: Option<RejectWith>,
    hook: HookPoint,
    input: Bits,
    walker: Walker,
    /// Why it ends here, where no rule's verdict says so.
    note: Option<Why<'r>>,
}

impl WalkEnd<'_> {
    pub fn may_be_marked(&self, mark: Mark) -> bool {
        self.walker.packet.mark.admits(mark.0.into())
    }

    pub fn may_have(&self, tuple: Tuple) -> bool {
        let packet = &self.walker.packet;
        [(packet.source, tuple.source()), (packet.destination, tuple.destination())].iter().all(
            |(end, seen)| {
                end.address.admits(address_value(seen.ip()))
                    && (!tuple.proto.has_ports() || end.port.admits(seen.port().into()))
            },
        )
    }
}

type EndKey<'r> = (Decision, Option<Place>, Option<Why<'r>>);

#[derive(Default)]
pub(super) struct WalkEnds<'r> {
    all: Vec<WalkEnd<'r>>,
    by_cause: HashMap<EndKey<'r>, Vec<usize>>,
}

impl<'r> WalkEnds<'r> {
    pub fn all(&self) -> &[WalkEnd<'r>] {
        &self.all
    }

    fn add(&mut self, end: WalkEnd<'r>, histories: &mut Histories<'r>) {
        let alike = self.by_cause.entry((end.result, end.place, end.note.clone())).or_default();
        let same = alike.iter().find(|&&index| self.all[index].walker.packet == end.walker.packet);
        match same.or(alike.last().filter(|_| alike.len() >= MAX_PACKETS)) {
            Some(&index) => {
                let known = &mut self.all[index].walker;
                known.packet.widen(&end.walker.packet);
                known.history = histories.merge(known.history, end.walker.history);
            }
            None => {
                alike.push(self.all.len());
                self.all.push(end);
            }
        }
    }
}

impl<'r> Walk<'r> {
    fn end_here(&self, walker: Walker, result: Decision, place: Option<Place>) -> WalkEnd<'r> {
        WalkEnd { result, place, reject_with: None, hook: self.hook, input: self.input, walker, note: None }
    }

    fn record(&mut self, end: WalkEnd<'r>) {
        if !self.survives || end.result == Decision::Accept {
            self.ends.add(end, &mut self.histories);
        }
    }

    pub(super) fn end_accepted(&mut self, walker: Walker) {
        let acceptor = walker.packet.acceptor.filter(|_| !walker.packet.acceptors_differ);
        let end = self.end_here(walker, Decision::Accept, acceptor.map(|acceptor| acceptor.place));
        self.record(WalkEnd { hook: acceptor.map_or(end.hook, |acceptor| acceptor.hook), ..end });
    }

    pub(super) fn end_discarded(&mut self, walker: Walker, place: Place, reject_with: Option<RejectWith>) {
        let result = if reject_with.is_some() { Decision::Reject } else { Decision::Drop };
        self.record(WalkEnd { reject_with, ..self.end_here(walker, result, Some(place)) });
    }

    pub(super) fn end_unknown(&mut self, walker: Walker, place: Option<Place>, why: Why<'r>) {
        self.record(WalkEnd { note: Some(why), ..self.end_here(walker, Decision::Unknown, place) });
    }

    /// The kernel discards it between two hooks.
    pub(super) fn end_in_routing(&mut self, walker: Walker, result: Decision, why: Why<'r>) {
        self.record(WalkEnd { note: Some(why), ..self.end_here(walker, result, None) });
    }
}

/// A finished walk.
pub struct FinishedWalk<'r> {
    pub ruleset: &'r Ruleset,
    pub ends: Vec<WalkEnd<'r>>,
    query: Query<'r>,
    histories: Histories<'r>,
    assumed_symmetry: bool,
}

impl<'r> FinishedWalk<'r> {
    pub(super) fn new(walk: Walk<'r>) -> Self {
        Self {
            ruleset: walk.ruleset,
            ends: walk.ends.all,
            query: walk.query,
            histories: walk.histories,
            assumed_symmetry: walk.assumed_symmetry.get(),
        }
    }

    pub fn summary(mut self) -> Replay {
        let mut firsts: HashMap<EndKey<'r>, usize> = HashMap::default();
        let mut distinct: Vec<WalkEnd<'r>> = Vec::new();
        for end in std::mem::take(&mut self.ends) {
            let index = *firsts.entry((end.result, end.place, end.note.clone())).or_insert(distinct.len());
            match distinct.get_mut(index) {
                Some(first) => first.walker.packet.widen(&end.walker.packet),
                None => distinct.push(end),
            }
        }
        let mut by_result: Vec<&WalkEnd<'r>> = distinct.iter().collect();
        by_result.sort_by_key(|end| end.result);
        let kinds: Vec<_> = by_result.chunk_by(|a, b| a.result == b.result).collect();
        let listed = kinds.iter().flat_map(|kind| kind.iter().take(MAX_ENDINGS));
        let mut endings: Vec<Ending> = listed.map(|end| self.ending(end)).collect();
        if let ([ending], [end]) = (endings.as_mut_slice(), distinct.as_slice()) {
            ending.reasons = end.note.iter().map(Why::to_string).collect();
        }

        let mut premises = self.ruleset.premises.clone();
        if self.assumed_symmetry {
            premises.push("The reverse-path check is assumed to pass, because no routes were given.".into());
        }
        if endings.iter().any(|ending| ending.steps.len() >= MAX_STEPS_LISTED) {
            premises.push(format!("Only the first and last {} steps are listed.", MAX_STEPS_LISTED / 2));
        }
        let mut doubts: Vec<String> = Vec::new();
        let ways = kinds.iter().flat_map(|kind| kind.iter().take(MAX_ENDINGS)).filter(|_| distinct.len() > 1);
        for assumption in
            ways.flat_map(|end| self.histories.assumptions(end.walker.history).take(MAX_REASONS))
        {
            if let Assumption::Rule { why, .. } | Assumption::Element { why, .. } = assumption
                && !doubts.iter().any(|known| known == why)
            {
                doubts.push(why.to_string());
            }
        }
        let result = match kinds.as_slice() {
            [[first, ..]] => first.result,
            _ => Decision::Unknown,
        };
        Replay { result, omitted: distinct.len() - endings.len(), endings, premises, doubts }
    }

    pub fn ending(&self, end: &WalkEnd<'_>) -> Ending {
        let mut taken: Vec<&TakenRule<'_>> = self.histories.steps(end.walker.history).collect();
        let path = end.place.map_or_else(Vec::new, |place| self.path(&taken, place));
        if taken.len() > MAX_STEPS_LISTED {
            taken.drain(MAX_STEPS_LISTED / 2..taken.len() - MAX_STEPS_LISTED / 2);
        }
        let assumed = self.histories.assumptions(end.walker.history).take(MAX_REASONS);
        Ending {
            result: end.result,
            reject_with: end.reject_with,
            rule: end.place.map(|place| self.ruleset.rule_ref(place, Some(end.hook))),
            path,
            reasons: end
                .note
                .iter()
                .map(Why::to_string)
                .chain(assumed.map(|each| self.clause(each)))
                .collect(),
            packet: end.walker.packet.seen(&self.query, end.input),
            steps: taken.into_iter().rev().map(|taken| self.step(taken)).collect(),
        }
    }

    pub fn why_unknown(&self, end: &WalkEnd<'_>) -> String {
        let why = end.note.as_deref().unwrap_or_default();
        match end.place {
            Some(place) => format!("at {}, {why}", self.ruleset.rule_ref(place, None)),
            None => why.to_owned(),
        }
    }

    /// Going back from the rule, each step that is shallower than all after it is the jump that led there.
    fn path(&self, last_first: &[&TakenRule<'_>], place: Place) -> Vec<String> {
        let mut depth = usize::MAX;
        let mut path = Vec::new();
        for taken in last_first.iter().skip_while(|taken| taken.place != place) {
            if taken.depth < depth {
                depth = taken.depth;
                path.push(self.ruleset.chain_at(self.ruleset.outermost(taken.place)).name.clone());
            }
        }
        path.reverse();
        path
    }

    fn step(&self, taken: &TakenRule<'_>) -> RuleStep {
        RuleStep {
            rule: self.ruleset.rule_ref(taken.place, Some(taken.hook)),
            depth: taken.depth,
            action: taken.action.clone(),
            element: taken.element.map(str::to_owned),
            assumed: taken.assumed,
        }
    }

    fn clause(&self, assumption: &Assumption<'_>) -> String {
        let rule = |place: &Place| {
            format!(
                "rule {} of {}",
                place.rule.map_or(0, |index| index + 1),
                self.ruleset.chain_at(*place).name
            )
        };
        match assumption {
            Assumption::Rule { place, matches: true, why } => format!("{} matches ({why})", rule(place)),
            Assumption::Rule { place, why, .. } => format!("{} does not match ({why})", rule(place)),
            Assumption::Element { place, text, why } => format!("{} picks `{text}` ({why})", rule(place)),
            Assumption::Other(clause) => clause.to_string(),
        }
    }
}
