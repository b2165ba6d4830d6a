//! Which of a policy's rules a netfilter rule belongs to. Felix writes several netfilter rules for one.

use podpath_netfilter::{Chain, Family, Rule, RuleRef, Ruleset};

use crate::kubernetes::policy::Kind;
use crate::policy::context::unquoted_words;
use crate::policy::enforcer::NodePolicy;

/// From 1, within that side's list. None where the chain does not show it.
pub fn of(ruleset: &Ruleset, rule: &RuleRef, policy: &NodePolicy) -> Option<usize> {
    let chain = ruleset.table_of(rule)?.chain(&rule.chain)?;
    let (own, before) = chain.rules.get(..rule.index?)?.split_last()?;
    let earlier: Vec<&Rule> = before.iter().filter(|rule| ends_a_rule(rule)).collect();
    match policy.id.as_ref().map(|id| &id.kind) {
        Some(Kind::Admin | Kind::BaselineAdmin | Kind::Cluster) => by_rule_names(&earlier, own),
        _ => before
            .last()
            .and_then(in_flow_log)
            .or_else(|| (!differs_between_families(ruleset, rule, chain)).then_some(earlier.len() + 1)),
    }
}

/// Each of the user's rules ends in exactly one return, drop or log. A flow log's rule has a group, and is extra.
fn ends_a_rule(rule: &Rule) -> bool {
    let has = |wanted: &str| unquoted_words(&rule.text).any(|word| word == wanted);
    rule.discards() || has("RETURN") || has("return") || has("LOG") || (has("log") && !has("group"))
}

/// With flow logs, a Deny is logged with a prefix such as `DPI1|…`, which counts from 0.
fn in_flow_log(rule: &Rule) -> Option<usize> {
    let prefix = rule.text.split_once("prefix ")?.1.trim_start_matches('"').split_once('|')?.0;
    prefix.strip_prefix('D')?.get(2..)?.parse::<usize>().ok()?.checked_add(1)
}

/// Calico turns one rule of an admin policy into one for each peer and protocol. Only their names group them again.
fn by_rule_names(earlier: &[&Rule], own: &Rule) -> Option<usize> {
    fn name(rule: &Rule) -> Option<&str> {
        let (_, name) = rule.comments.iter().find_map(|comment| comment.split_once("name="))?;
        Some(name).filter(|name| !name.is_empty())
    }
    if earlier.is_empty() {
        return Some(1);
    }
    let mut names = earlier.iter().copied().chain([own]).map(name).collect::<Option<Vec<_>>>()?;
    names.dedup();
    Some(names.len())
}

/// A rule for one IP version is missing from the other version's chain, and so from the count.
fn differs_between_families(ruleset: &Ruleset, rule: &RuleRef, chain: &Chain) -> bool {
    // A chain's last return is left out.
    let count = |chain: &Chain| chain.rules.iter().filter(|rule| ends_a_rule(rule)).count();
    let other = if rule.family == Family::Ip { Family::Ip6 } else { Family::Ip };
    let twin = ruleset.table(rule.backend, other, &rule.table).and_then(|table| table.chain(&rule.chain));
    twin.is_some_and(|twin| count(twin) > count(chain))
}
