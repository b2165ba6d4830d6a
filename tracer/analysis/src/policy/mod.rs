//! From a rule to its meaning: NetworkPolicy semantics, what Calico's and kube-proxy's names stand for, and
//! the fix. Start at [`explain_drop`].

mod addresses;
mod calico;
mod context;
mod denial;
pub(crate) mod enforcer;
mod firewall;
mod invalid;
mod kube_proxy;
pub(crate) mod network_policy;
mod policy_fix;
pub mod reach;
pub(crate) mod selector;
mod settle;
#[cfg(test)]
mod tests;
mod workload;

pub use addresses::{Addresses, NodeAddress};
pub use calico::{Role as CalicoChain, chain_hash, chain_ids, interface_name};
pub use context::DropContext;
pub use denial::{CIS_POLICIES, DeniedPacket};
pub use network_policy::Side;
pub use policy_fix::{Manifest, Opening, PolicyFix, Remote, Scope, Trial, fix_for, manifests};
pub use selector::Selector;
pub use workload::changing_label_endings;

pub use firewall::Allowance;
pub(crate) use firewall::bypass;
pub(crate) use settle::{SETTLED, settled};

use crate::Finding;
use enforcer::NodeDenial;
use podpath_netfilter::RuleRef;

/// Says what the rule that discarded a packet stands for, why it did, and what to change. None where the
/// context's ending is no drop or reject by a known rule.
pub fn explain_drop(context: &DropContext<'_>) -> Option<Finding> {
    let rule = context.ending.rule.as_ref().filter(|_| context.ending.result.discards())?;
    let known = invalid::explain(context, rule)
        .or_else(|| Some(denial::explain(&context.denied_packet(), &node_denial(context, rule)?)))
        .map(|finding| calico::untracked::blame(context, rule, finding))
        .or_else(|| calico::safeguard(context, rule))
        .or_else(|| kube_proxy::explain(context, rule));
    Some(known.unwrap_or_else(|| firewall::explain(context, rule)))
}

/// Asks each enforcer that writes netfilter rules whether this is one of its policy drops.
fn node_denial(context: &DropContext<'_>, rule: &RuleRef) -> Option<NodeDenial> {
    calico::endpoint::denial(context, rule).or_else(|| enforcer::kube_router::denial(context, rule))
}
