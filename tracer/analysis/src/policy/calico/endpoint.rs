//! Reads an endpoint's chain: whose it is, its tiers and policies in order, and which of them dropped the packet.

use std::ops::Range;

use podpath_netfilter::{Chain, HookPoint, Rule, RuleRef, RuleStep, Table};

use super::names::{self, Role};
use super::rule_number;
use crate::kubernetes::Objects;
use crate::kubernetes::calico::KUBE_ADMIN_TIER;
use crate::kubernetes::policy::{DEFAULT_TIER, Kind};
use crate::policy::context::has_comment;
use crate::policy::enforcer::{Enforcer, NodeDecision, NodeDenial, NodeEndpoint, NodePolicy, NodeTier};
use crate::policy::reach::Stage;
use crate::policy::{DropContext, Side};

/// None for a rule that is no policy's, tier's or profile's.
pub fn denial(context: &DropContext<'_>, rule: &RuleRef) -> Option<NodeDenial> {
    let role = Role::of(&rule.chain)?;
    let table = context.ruleset.table_of(rule)?;
    let entry = context.stack().find_map(|step| Some((step, endpoint_of(&step.rule)?)));
    let tiers = entry.as_ref().and_then(|(step, _)| table.chain(&step.rule.chain));
    let tiers = tiers.map(|chain| read_tiers(chain, table, context.objects)).unwrap_or_default();
    let reached = entry.as_ref().and_then(|(step, _)| tier_at(&tiers, step));

    let (decision, side) = match role {
        Role::Policy(side, _) | Role::Profile(side, _) => {
            let policy = names::policy_of(table.chain(&rule.chain)?, context.objects)?;
            let tier = reached.and_then(|tier| tier.name.clone()).or_else(|| tier_in_name(&policy));
            let number = rule_number::of(context.ruleset, rule, &policy);
            (NodeDecision::Rule { policy, tier, number }, side)
        }
        Role::Workload(side, _) | Role::HostEndpoint { side, .. } => (at_end(rule, reached)?, side),
        Role::Group | Role::Other => return None,
    };
    Some(NodeDenial {
        enforcer: Enforcer::felix(context.ruleset, context.host),
        chain: entry.as_ref().map(|(step, _)| step.rule.chain.clone()),
        endpoint: entry.map_or(NodeEndpoint::Pod(None), |(_, (endpoint, _))| endpoint),
        side,
        decision,
        tiers: tiers.into_iter().map(|(_, tier)| tier).collect(),
    })
}

/// Felix puts doNotTrack policies in the raw table, and preDNAT policies in mangle's PREROUTING.
pub fn endpoint_of(rule: &RuleRef) -> Option<(NodeEndpoint, Side)> {
    let (side, interface, is_forward) = match Role::of(&rule.chain)? {
        Role::Workload(side, _) => return Some((NodeEndpoint::Pod(None), side)),
        Role::HostEndpoint { side, interface, is_forward } => (side, interface, is_forward),
        _ => return None,
    };
    let stage = match rule.hook {
        _ if is_forward => Stage::Forward,
        _ if rule.table == "raw" || rule.chain.starts_with("raw-") => Stage::Untracked,
        Some(HookPoint::Prerouting) => Stage::PreDnat,
        _ => Stage::Normal,
    };
    Some((NodeEndpoint::Host { interface: names::interface_name(interface), stage }, side))
}

/// One of the drops in the endpoint's own chain. In a dump without comments, a tier's end tests the pass mark.
fn at_end(rule: &RuleRef, reached: Option<&NodeTier>) -> Option<NodeDecision> {
    if has_comment(rule, "no profiles matched") {
        return Some(NodeDecision::NoProfile);
    }
    let is_uncommented_end = rule.comments.is_empty() && rule.text.contains("mark") && reached.is_some();
    (has_comment(rule, "no policies passed") || is_uncommented_end).then(|| {
        let unread = || NodeTier { name: named_in(&rule.comments, END), policies: Vec::new() };
        NodeDecision::EndOfTier(reached.cloned().unwrap_or_else(unread))
    })
}

const START: &str = "Start of tier ";
const END: &str = "End of tier ";

/// Each tier, with the places of its rules in the endpoint's chain.
pub type Tiers = Vec<(Range<usize>, NodeTier)>;

pub fn tier_at<'a>(tiers: &'a Tiers, step: &RuleStep) -> Option<&'a NodeTier> {
    let place = step.rule.index?.checked_sub(1)?;
    tiers.iter().find(|(places, _)| places.contains(&place)).map(|(_, tier)| tier)
}

pub fn read_tiers(chain: &Chain, table: &Table, objects: &Objects) -> Tiers {
    let says = |rule: &Rule, words: &str| rule.comments.iter().any(|comment| comment.contains(words));
    let enters_profile = |rule: &Rule| {
        table.target_of(rule).is_some_and(|to| matches!(Role::of(&to.name), Some(Role::Profile(..))))
    };
    let is_boundary = |rule: &Rule, next: &Rule| {
        rule.discards()
            || says(next, "Start of ")
            || says(next, "no profiles matched")
            || enters_profile(next)
    };
    let (mut tiers, mut start) = (Tiers::new(), 0);
    for rules in chain.rules.chunk_by(|rule, next| !is_boundary(rule, next)) {
        let places = start..start + rules.len();
        start = places.end;
        let policies = policies_entered(rules, table, objects);
        if !policies.is_empty() {
            let name = tier_name(rules, chain.rules.get(places.end..).unwrap_or_default(), &policies);
            tiers.push((places, NodeTier { name, policies }));
        }
    }
    tiers
}

fn policies_entered(rules: &[Rule], table: &Table, objects: &Objects) -> Vec<NodePolicy> {
    let targets = rules.iter().filter_map(|rule| table.target_of(rule));
    let chains = targets.flat_map(|target| match Role::of(&target.name) {
        Some(Role::Group) => target.rules.iter().filter_map(|rule| table.target_of(rule)).collect(),
        Some(Role::Policy(..)) => vec![target],
        _ => Vec::new(),
    });
    chains.filter_map(|chain| names::policy_of(chain, objects)).collect()
}

/// In nftables mode, Felix does not rewrite a rule whose comment alone has changed. So when a tier is added in front
/// of another, its start may keep the name of the other. That comment is therefore the last resort.
fn tier_name(rules: &[Rule], later: &[Rule], policies: &[NodePolicy]) -> Option<String> {
    let named = |rules: &[Rule], words| rules.iter().find_map(|rule| named_in(&rule.comments, words));
    let is_reused =
        |name: &String| later.iter().any(|rule| named_in(&rule.comments, START).as_ref() == Some(name));
    let is_cluster = policies.iter().flat_map(|policy| &policy.id).any(|id| id.kind == Kind::Cluster);
    let is_possible = |name: &String| !(is_cluster && name == DEFAULT_TIER || is_reused(name));
    let sure = named(rules, END).or_else(|| policies.iter().find_map(tier_in_name));
    sure.or_else(|| match named(rules, START) {
        // Of a ClusterNetworkPolicy's two tiers, only one comes before the default tier.
        Some(name) if is_cluster && name == DEFAULT_TIER && is_reused(&name) => {
            Some(KUBE_ADMIN_TIER.to_owned())
        }
        Some(name) => Some(name).filter(is_possible),
        // Before 3.29 there is one tier, and no comment names it.
        None => rules.iter().any(|rule| !rule.comments.is_empty()).then(|| DEFAULT_TIER.to_owned()),
    })
}

fn named_in(comments: &[String], words: &str) -> Option<String> {
    let rest = comments.iter().find_map(|comment| comment.split_once(words))?.1;
    Some(rest.split(' ').next()?.trim_end_matches('.').to_owned())
}

/// The tier that a policy's kind or stored name implies.
fn tier_in_name(policy: &NodePolicy) -> Option<String> {
    let id = policy.id.as_ref()?;
    let tier = match id.kind {
        Kind::Kubernetes => DEFAULT_TIER,
        Kind::Admin => "adminnetworkpolicy",
        Kind::BaselineAdmin => "baselineadminnetworkpolicy",
        _ => id.name.split_once('.').filter(|_| policy.has_tier_prefix)?.0,
    };
    Some(tier.to_owned())
}
