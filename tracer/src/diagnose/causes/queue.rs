//! `firewall`: a rule handed the packet to a program outside the kernel, and none took it.

use super::rule;
use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence};
use crate::netfilter::{Ending, QUEUED};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let site = case.site?;
    let is_named = site.function_in(&["nf_queue", "__nf_queue"]);
    let query = rule::query(case);
    // An unnamed drop is the queue's only if the packet is known to have died in that very hook.
    let hook = query.hook.filter(|_| site.is_unnamed());
    if !is_named && hook.is_none() {
        return None;
    }
    let queues = |ending: &Ending| {
        let in_hook = ending.rule.as_ref().is_some_and(|rule| rule.hook == hook.map(Into::into));
        ending.note_and_conditions().0 == Some(QUEUED) && (is_named || in_hook)
    };
    let (before, after) = case.before_and_after();
    let rules = after.or(before).and_then(|snapshot| case.scene.rulesets.of(snapshot));
    let endings = rules.into_iter().flat_map(|rules| rules.replay(&query).endings);
    let mut endings: Vec<Ending> = endings.filter(queues).collect();
    let (evidence, what) = match (is_named, endings.is_empty()) {
        (true, _) => (Evidence::Observed, "which does not run or is too slow"),
        (false, false) => (Evidence::Inferred, "which does not run, is too slow or refused it"),
        (false, true) => return None,
    };
    let what = format!("by a rule that queues it for a program (NFQUEUE), {what}");
    let doubt =
        "This kernel does not say what dropped it. It died in the hook where replay ends at that rule.";
    let mut finding = Finding::new(Cause::Firewall, evidence, what).noting((!is_named).then(|| doubt.to_owned())).advising(
        "Start that program, or delete its rule. /proc/net/netfilter/nfnetlink_queue lists the queues that have one.",
    );
    match endings.len() {
        1 => finding.rules.culprit = endings.pop(),
        _ => finding.rules.candidates = endings,
    }
    Some(finding)
}
