//! kube-router, which k3s embeds. Each pod has one chain for both sides. Chains are named by hashes, and the
//! comments name the pod and its policies.

use podpath_netfilter::{Rule, RuleRef};

use super::{Enforcer, NodeDecision, NodeDenial, NodeEndpoint, NodePolicy, NodeTier};
use crate::kubernetes::Name;
use crate::kubernetes::policy::{DEFAULT_TIER, Kind, PolicyId};
use crate::policy::context::{has_comment, unquoted_words};
use crate::policy::{DropContext, Side};

const POD_CHAIN: &str = "KUBE-POD-FW-";

pub fn is_own_chain(chain: &str) -> bool {
    chain.starts_with(POD_CHAIN) || chain == "KUBE-NWPLCY-DEFAULT"
}

pub fn denial(context: &DropContext<'_>, rule: &RuleRef) -> Option<NodeDenial> {
    let is_final_reject = rule.comments.is_empty() || has_comment(rule, "rule to REJECT");
    if !rule.chain.starts_with(POD_CHAIN) || !is_final_reject {
        return None;
    }
    let table = context.ruleset.table_of(rule)?;
    // The rule that rejects says "destined for" on both sides. The rule that led to its chain tells them apart.
    let leaves = context.stack().any(|step| has_comment(&step.rule, "traffic from POD"));
    let side = if leaves { Side::Egress } else { Side::Ingress };
    let pod = context.stack().flat_map(|step| &step.rule.comments).find_map(|comment| pod_in(comment));

    let jumps = table.chain(&rule.chain)?.rules.iter().filter(|rule| applies_to(rule, side));
    let policies = jumps.filter_map(|rule| {
        let name = rule.comments.iter().find_map(|comment| word_after(comment, "through nw policy "))?;
        let namespace = Some(pod.as_ref()?.namespace.clone());
        Some(NodePolicy {
            id: Some(PolicyId { kind: Kind::Kubernetes, namespace, name: name.to_owned() }),
            chain: table.target_of(rule)?.name.clone(),
            has_tier_prefix: false,
        })
    });
    let mut policies: Vec<_> = policies.collect();
    // kube-router writes them in no fixed order, and the order has no meaning.
    policies.sort_by_key(NodePolicy::label);
    policies.dedup();
    let tier = NodeTier { name: Some(DEFAULT_TIER.to_owned()), policies };
    Some(NodeDenial {
        enforcer: Enforcer::KubeRouter,
        endpoint: NodeEndpoint::Pod(pod),
        side,
        decision: NodeDecision::EndOfTier(tier.clone()),
        tiers: vec![tier],
        chain: Some(rule.chain.clone()),
    })
}

/// The jump to a policy of one side matches the pod's address. That to a policy of both sides matches nothing.
fn applies_to(jump: &Rule, side: Side) -> bool {
    let other_side = if side == Side::Ingress { "-s" } else { "-d" };
    !unquoted_words(&jump.text).any(|word| word == other_side)
}

/// From `… POD name:db-0 namespace: shop`.
fn pod_in(comment: &str) -> Option<Name> {
    Some(Name::new(word_after(comment, "namespace:")?, word_after(comment, "POD name:")?))
}

/// Some releases put a second pair of quotes around a comment.
fn word_after<'a>(comment: &'a str, words: &str) -> Option<&'a str> {
    Some(comment.split_once(words)?.1.split_whitespace().next()?.trim_end_matches(['"', '\\']))
}
