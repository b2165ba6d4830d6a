//! Rules that discard what connection tracking finds invalid. Such a rule is not the fault, and no fix opens it.

use super::DropContext;
use crate::Finding;
use crate::cause::Cause;
use podpath_netfilter::{RuleRef, RuleStep, Tracking};

pub fn explain(context: &DropContext<'_>, rule: &RuleRef) -> Option<Finding> {
    let was_invalid = context.tracking == Tracking::Invalid;
    let needs_invalid = |states: Vec<&str>| {
        let is_invalid = |state: &&str| state.eq_ignore_ascii_case("invalid");
        states.iter().any(is_invalid) && (was_invalid || states.iter().all(is_invalid))
    };
    context.stack().map(states).any(needs_invalid).then(|| {
        Finding::by_rule(Cause::ConntrackInvalid, format!("{rule}, because conntrack found it invalid")).because(
            "The packet matched no connection that conntrack knows: it was outside the TCP window, its entry had \
             expired, or the other direction does not pass this node.",
        )
    })
}

/// The connection states that a step matched on. None where the match is negated.
fn states(step: &RuleStep) -> Vec<&str> {
    // A comment may say anything.
    let unquoted = step.rule.text.split('"').step_by(2);
    let words: Vec<&str> =
        unquoted.flat_map(|part| part.split([' ', ','])).filter(|word| !word.is_empty()).collect();
    let listed = words.windows(2).position(|pair| match pair {
        ["!", _] => false,
        [_, "--ctstate" | "--state"] | ["ct", "state"] => true,
        _ => false,
    });
    let list = listed.and_then(|at| words.get(at + 2..)).unwrap_or_default();
    if list.first() == Some(&"vmap") {
        return step.element.iter().filter_map(|element| element.split([' ', ':']).next()).collect();
    }
    let known = ["invalid", "new", "established", "related", "untracked", "snat", "dnat"];
    let list = list.iter().copied().filter(|&word| word != "{");
    list.take_while(|word| known.iter().any(|state| word.eq_ignore_ascii_case(state))).collect()
}
