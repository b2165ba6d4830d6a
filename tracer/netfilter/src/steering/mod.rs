//! The rules that steered a packet which was seen to pass: those that translated, marked or untracked it. What the
//! probes saw chooses among replay's endings, and a rule is named only if all that remain agree on it.

mod marks;
#[cfg(test)]
mod tests;

pub use marks::MarkWrite;

use crate::op::Op;
use crate::replay::{WalkEnd, walk};
use crate::{Action, Chain, Decision, HookPoint, Query, RuleRef, RuleStep, Ruleset};
use podpath_recording::{Mark, Tuple};

/// How many of the endings that fit are compared.
const MAX_COMPARED: usize = 8;

/// The packet as it was last seen in the namespace.
#[derive(Clone, Copy, Debug)]
pub struct ObservedPass {
    pub tuple: Tuple,
    /// Absent for a packet that went to a socket.
    pub mark: Option<Mark>,
    pub is_dropped: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SteeringRule {
    pub rule: RuleRef,
    /// The jumps that led to its chain, the innermost first.
    pub callers: Vec<RuleRef>,
    /// The bits of the packet's mark that it or one of those jumps looks at.
    pub tested_mark: Mark,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SteeringRules {
    pub dnat: Option<SteeringRule>,
    pub snat: Option<SteeringRule>,
    pub notrack: Option<SteeringRule>,
    /// In the order in which they ran.
    pub marks: Vec<MarkWrite>,
    /// The mark that routing saw, if all of it is known.
    pub routing_mark: Option<Mark>,
    /// The rules that took the packet out of a chain, ahead of a rule there that translates sources.
    pub snat_exemptions: Vec<SteeringRule>,
}

impl Ruleset {
    pub fn steering(&self, query: &Query<'_>, seen: &ObservedPass) -> SteeringRules {
        let walked = walk(self, query, false);
        let mut ends: Vec<&WalkEnd<'_>> = walked.ends.iter().collect();
        prefer(&mut ends, |end| end.may_have(seen.tuple));
        prefer(&mut ends, |end| seen.mark.is_none_or(|mark| end.may_be_marked(mark)));
        prefer(&mut ends, |end| end.result.discards() == seen.is_dropped);
        prefer(&mut ends, |end| end.result != Decision::Unknown);
        let along = |end: &&WalkEnd<'_>| self.steering_along(query, &walked.ending(end).steps);
        ends.iter().take(MAX_COMPARED).map(along).reduce(SteeringRules::shared_with).unwrap_or_default()
    }

    /// The last of these steps, with the jumps that led to it.
    pub fn steering_rule(&self, steps: &[RuleStep]) -> Option<SteeringRule> {
        let mut rules = RuleStep::enclosing(steps).map(|step| step.rule.clone());
        let (rule, callers) = (rules.next()?, rules.collect::<Vec<_>>());
        let tested = callers.iter().chain([&rule]).fold(0, |bits, rule| bits | marks::tested(self.ops(rule)));
        Some(SteeringRule { rule, callers, tested_mark: Mark(tested) })
    }

    fn steering_along(&self, query: &Query<'_>, steps: &[RuleStep]) -> SteeringRules {
        let all = |wanted: &dyn Fn(&RuleStep) -> bool| -> Vec<SteeringRule> {
            let found = steps.iter().enumerate().filter(|(_, step)| wanted(step));
            found.filter_map(|(index, _)| self.steering_rule(&steps[..=index])).collect()
        };
        let first = |wanted: &dyn Fn(&RuleStep) -> bool| all(wanted).into_iter().next();
        let (marks, routing_mark) = marks::follow(self, query, steps);
        SteeringRules {
            dnat: first(&|step| matches!(step.action, Action::Dnat(_))),
            snat: first(&|step| matches!(step.action, Action::Snat(_))),
            notrack: first(&|step| self.ops(&step.rule).iter().any(|op| matches!(op, Op::Notrack))),
            marks,
            routing_mark,
            snat_exemptions: all(&|step| self.skips_snat(step)),
        }
    }

    fn skips_snat(&self, step: &RuleStep) -> bool {
        let rule = &step.rule;
        let leaves = matches!(step.action, Action::Return | Action::Accept);
        let (Some(table), Some(index)) = (self.table_of(rule), rule.index) else { return false };
        let translates = |rule: &crate::Rule| rule.ops.iter().any(|op| matches!(op, Op::Nat(_)));
        let calls = |chain: &Chain| chain.rules.iter().any(translates);
        let mut later = table.chain(&rule.chain).into_iter().flat_map(|chain| chain.rules.iter().skip(index));
        leaves
            && rule.hook == Some(HookPoint::Postrouting)
            && later.any(|rule| translates(rule) || table.target_of(rule).is_some_and(calls))
    }

    fn ops(&self, rule: &RuleRef) -> &[Op] {
        self.rule(rule).map_or(&[], |rule| &rule.ops)
    }
}

impl SteeringRules {
    fn shared_with(mut self, other: Self) -> Self {
        fn same(ours: Option<SteeringRule>, theirs: Option<SteeringRule>) -> Option<SteeringRule> {
            ours.filter(|ours| theirs.is_some_and(|theirs| theirs.rule == ours.rule))
        }
        self.marks.retain(|ours| other.marks.iter().any(|theirs| theirs.by.rule == ours.by.rule));
        self.snat_exemptions.retain(|ours| other.snat_exemptions.contains(ours));
        Self {
            dnat: same(self.dnat, other.dnat),
            snat: same(self.snat, other.snat),
            notrack: same(self.notrack, other.notrack),
            routing_mark: self.routing_mark.filter(|&mark| Some(mark) == other.routing_mark),
            ..self
        }
    }
}

/// Keeps those that fit, unless none does.
fn prefer<T>(items: &mut Vec<T>, fits: impl Fn(&T) -> bool) {
    if items.iter().any(&fits) {
        items.retain(fits);
    }
}
