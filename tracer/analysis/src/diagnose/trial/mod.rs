//! Tries a fix before it is printed. The failed packet is sent through a model twice: without the fix, where it must
//! fail as it really did, and with it. Whatever stops it then is a further obstacle, whose own fix is tried in turn.

mod link;
mod namespace;
mod one_node;
mod recorded;
#[cfg(test)]
mod tests;
mod walk;

pub use self::one_node::OneNode;
pub use self::recorded::{Trials, try_on_recordings};
use super::Cause;
use crate::path::Direction;
use crate::{Change, Finding, Fix, FixTest, Location, Obstacle, policy};
use podpath_netfilter::{EditAction, RuleRef};
use podpath_recording::Tuple;

const MAX_OBSTACLES: usize = 6;

type Changes = [(Location, Change)];

trait Model {
    /// Sends the flow's request, and then its reply.
    fn send(&self, changes: &Changes) -> Run;

    /// Whether a run without changes that ends so shows the fault that was found.
    fn shows_fault(&self, end: &End) -> bool;
}

struct Run {
    end: Result<(), End>,
    /// A packet that the rules discard without the changes passes with them.
    admits_stranger: bool,
}

/// Why a packet got no further.
enum End {
    Blocked(Box<Stop>),
    /// It went on to where the model knows nothing: an outside host, or a node that was not recorded.
    Left,
    /// A pod's packet was handed to a network that is not known to route it.
    Astray,
    /// The model can't tell. These rules may discard it.
    Unsure(Vec<RuleRef>),
}

struct Stop {
    location: Location,
    direction: Direction,
    tuple: Tuple,
    finding: Finding,
}

impl Stop {
    fn rule(&self) -> Option<&RuleRef> {
        self.finding.rules.culprit.as_ref()?.rule.as_ref()
    }

    fn is_same(&self, other: &Self) -> bool {
        let place = |stop: &Self| (stop.location.clone(), stop.direction, stop.tuple, stop.finding.cause);
        let rule =
            |stop: &Self| stop.rule().map(|rule| (rule.table.clone(), rule.chain.clone(), rule.text.clone()));
        place(self) == place(other) && rule(self) == rule(other)
    }

    /// The changes that get the packet past it. A policy has its own evaluator, so here it is only stepped over.
    fn passage(&self) -> Vec<(Location, Change)> {
        match (&self.finding.rules.culprit, &self.finding.fix) {
            (Some(ending), _) if self.finding.cause == Cause::NetworkPolicy => {
                Vec::from_iter(policy::bypass(ending).map(|change| (self.location.clone(), change)))
            }
            (_, fix) => fix.as_ref().map(|fix| fix.changes.clone()).unwrap_or_default(),
        }
    }
}

/// Sets the fix's `test`, and adds the obstacles behind the first.
fn try_fix(model: &impl Model, finding: &mut Finding) {
    let is_policy = finding.cause == Cause::NetworkPolicy;
    let Some(fix) = finding.fix.as_mut().filter(|fix| is_policy || !fix.changes.is_empty()) else { return };
    let Some(fault) = model.send(&[]).end.err().filter(|end| model.shows_fault(end)) else { return };
    let mut stops = Vec::from_iter(if let End::Blocked(stop) = fault { Some(*stop) } else { None });
    let known = stops.len();
    let only_looks_behind = fix.changes.is_empty();
    let mut changes = match only_looks_behind {
        true => stops.iter().flat_map(Stop::passage).collect(),
        false => fix.changes.clone(),
    };
    // Behind a policy, the packet passes only if that policy's fix has passed its own test.
    let mut is_past_untested_policy = only_looks_behind && fix.test != FixTest::Passed;
    let passes = loop {
        let run = model.send(&changes);
        if run.admits_stranger {
            if stops.len() == known && !only_looks_behind {
                return withdraw(fix, "would also let other senders through");
            }
            break false;
        }
        let stop = match run.end {
            Ok(()) | Err(End::Left) => break true,
            Err(End::Astray | End::Unsure(_)) => break false,
            Err(End::Blocked(stop)) => *stop,
        };
        if stops.iter().any(|earlier| earlier.is_same(&stop)) {
            // The model knows all that a rule does, but not every effect of a sysctl.
            let is_sure = changes.iter().all(|(_, change)| matches!(change, Change::Rule(_)));
            if is_sure && stops.len() == known && !only_looks_behind {
                return withdraw(fix, "does not let the packet through");
            }
            break false;
        }
        let passage = stop.passage();
        is_past_untested_policy |= !is_policy && stop.finding.cause == Cause::NetworkPolicy;
        stops.push(stop);
        if passage.is_empty() || stops.len() > MAX_OBSTACLES {
            break false;
        }
        changes.extend(passage);
    };
    // The policies' evaluator has seen all policies on the way, and a policy's fix covers them.
    let behind =
        stops.drain(known..).filter(|stop| !(is_policy && stop.finding.cause == Cause::NetworkPolicy));
    behind.for_each(|stop| add_obstacle(fix, &mut finding.why, stop));
    grade(fix, passes && !is_past_untested_policy, only_looks_behind);
}

/// A fix that failed its trial is not printed.
fn withdraw(fix: &mut Fix, flaw: &str) {
    *fix = Fix::advice(format!(
        "Change the rule by hand. podpath has no command for it, because the change that it tried {flaw}."
    ));
}

/// A fix passes if nothing is left to do after it.
fn grade(fix: &mut Fix, passes: bool, was_tested_elsewhere: bool) {
    let last = if passes { FixTest::Passed } else { FixTest::Untested };
    let mut later = fix.obstacles.iter_mut().filter_map(|obstacle| obstacle.fix.as_mut()).rev();
    let Some(final_fix) = later.next() else {
        if !was_tested_elsewhere {
            fix.test = last;
        }
        return;
    };
    if !final_fix.changes.is_empty() {
        final_fix.test = last;
    }
    later.filter(|fix| !fix.changes.is_empty()).for_each(|fix| fix.test = FixTest::NotEnough);
    if !was_tested_elsewhere || fix.test == FixTest::Passed {
        fix.test = FixTest::NotEnough;
    }
}

/// Its command joins an earlier one that runs in the same place, if there is one.
fn add_obstacle(fix: &mut Fix, why: &mut Vec<String>, stop: Stop) {
    let rule = stop.rule().cloned();
    let Stop { location, direction, finding, .. } = stop;
    let node = location.node_name().map(str::to_owned);
    let packet = if direction == Direction::Reply { "reply" } else { "request" };
    let place = node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let summary = format!("The {packet} would then be dropped{place}{}.", finding.what.suffix());
    let own = match finding.fix.filter(|_| finding.cause != Cause::NetworkPolicy) {
        Some(own) => own,
        None => Fix::next_step("Trace again after the change above, to get the fix for this."),
    };
    let is_joined = fix.join(&own);
    let mut earlier = fix.obstacles.iter_mut().filter_map(|obstacle| obstacle.fix.as_mut());
    let is_joined_later = !is_joined && earlier.any(|earlier| earlier.join(&own));
    why.push(match (is_joined, direction, &rule) {
        (true, Direction::Reply, Some(rule)) => {
            format!("The return path is blocked too ({rule}), so the fix allows both directions.")
        }
        (true, ..) => format!("{summary} The fix covers that too."),
        (false, ..) => format!("There is a further obstacle. {summary}"),
    });
    let (cause, policies) = (finding.cause, finding.rules.policies);
    let own = (!is_joined && !is_joined_later).then_some(own);
    fix.obstacles.push(Obstacle { cause, node, direction, summary, rule, policies, fix: own });
}

/// Whether the change could open a firewall, as opposed to repairing what was broken for everyone.
fn may_open(change: &Change) -> bool {
    matches!(change, Change::Rule(edit) if edit.action != EditAction::Delete { position: None })
}

/// Snapshots differ in their counters and in where a rule stands.
fn is_same_rule(a: &RuleRef, b: &RuleRef) -> bool {
    (a.backend, &a.table, &a.chain) == (b.backend, &b.table, &b.chain)
}
