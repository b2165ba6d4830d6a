//! `firewall`: a rule handed the packet to a program outside the kernel, and none took it.

use super::rule;
use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use podpath_netfilter::Ending;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let site = case.site?;
    let is_named = site.function_in(&["nf_queue", "__nf_queue"]);
    if !is_named && !site.is_unnamed() {
        return None;
    }
    let query = rule::query(case);
    // An unnamed drop is the queue's only if the packet is known to have been dropped in that very hook.
    let hook = query.hook.filter(|_| site.is_unnamed());
    if !is_named && hook.is_none() {
        return None;
    }
    let (before, after) = case.before_and_after();
    let rules = after.or(before).and_then(|snapshot| case.context.rulesets.of(snapshot));
    let mut endings: Vec<Ending> = Vec::new();
    if let Some(rules) = rules {
        let in_hook =
            |ending: &Ending| ending.rule.as_ref().is_some_and(|rule| rule.hook == hook.map(Into::into));
        endings = rules.replay(&query).endings;
        endings.retain(|ending| rules.ends_in_queue(ending) && (is_named || in_hook(ending)));
    }
    let (evidence, what) = match (is_named, endings.is_empty()) {
        (true, _) => (Evidence::Observed, "and the program is not running or is too slow"),
        (false, false) => (Evidence::Inferred, "and the program is not running, is too slow or rejected it"),
        (false, true) => return None,
    };
    let what = format!("a rule that queues it for a program (NFQUEUE), {what}");
    let caveat =
        "This kernel does not say what dropped it. The drop was in the same netfilter hook as that rule.";
    let mut finding = Finding::by(Cause::Firewall, evidence, what).noting((!is_named).then(|| caveat.to_owned())).fix_advice(
        "Start that program, or delete its rule. /proc/net/netfilter/nfnetlink_queue lists the queues that have a program.",
    );
    match endings.len() {
        1 => finding.rules.culprit = endings.pop(),
        _ => finding.rules.candidates = endings,
    }
    Some(finding)
}
