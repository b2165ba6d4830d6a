//! From a rule to its meaning: NetworkPolicy semantics, what Calico's and kube-proxy's names stand for, and
//! the fix. [`account`] is the way in.

mod admission;
mod admit;
mod calico;
mod denial;
mod firewall;
mod invalid;
mod kube_proxy;
mod network_policy;
mod objects;
mod scene;
mod selector;
#[cfg(test)]
mod tests;
mod workload;

pub use admit::{Admit, Opening, Remote};
pub use network_policy::Side;
pub use objects::{NAMESPACE_NAME, Objects, SAVE_COMMAND};
pub use scene::{Account, Fix, Owner, Scene};
pub use selector::Selector;

/// Says what the rule that discarded a packet stands for, why it did, and what to change. None where the
/// scene's ending is no drop or reject by a known rule.
pub fn account(scene: &Scene<'_>) -> Option<Account> {
    let rule = scene.ending.rule.as_ref().filter(|_| scene.ending.result.discards())?;
    let known = invalid::account(scene, rule)
        .or_else(|| calico::account(scene, rule))
        .or_else(|| denial::by_kube_router(scene, rule))
        .or_else(|| kube_proxy::account(scene, rule));
    Some(known.unwrap_or_else(|| firewall::account(scene, rule)))
}
