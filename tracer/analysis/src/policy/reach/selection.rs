//! Which policies select an endpoint, in the order in which Felix tries them.

use std::cmp::Ordering;
use std::rc::Rc;

use super::endpoint::Labelled;
use super::{Checkpoint, Dialect, Evaluator, Subject, Unknown, cached};
use crate::kubernetes::calico::CalicoVersion;
use crate::kubernetes::policy::{Kind, Policy};

#[derive(Clone, Copy, Debug)]
pub(super) struct Selected<'a> {
    pub policy: &'a Policy,
    /// Why it is not certain that the policy selects the endpoint, or what it does then.
    pub doubt: Option<Unknown<'a>>,
    pub tier_passes: bool,
    tier_order: f64,
}

impl Selected<'_> {
    pub fn applies(&self, at: Checkpoint<'_>) -> bool {
        at.stage.includes(self.policy) && self.policy.rules(at.side).is_some()
    }

    /// What can't be evaluated, and has no known place, comes first. A policy without an order comes last.
    fn cmp(&self, other: &Self, dialect: Dialect, is_guess: bool) -> Ordering {
        let order = |of: &Self| of.policy.order.unwrap_or(f64::INFINITY);
        (self.tier_order.total_cmp(&other.tier_order))
            .then_with(|| self.policy.tier.cmp(&other.policy.tier))
            .then_with(|| order(self).total_cmp(&order(other)))
            .then_with(|| {
                tie_break(self.policy, dialect, is_guess).cmp(tie_break(other.policy, dialect, is_guess))
            })
    }
}

/// The bytes that order policies of equal order: `name/namespace/kind` from Calico 3.32 on, and before it
/// `namespace/tier.name`. A CRD has its stored name, but where the version is only a guess, so is the way it was stored.
fn tie_break(policy: &Policy, dialect: Dialect, is_guess: bool) -> impl Iterator<Item = u8> {
    let (kind, name) = (&policy.id.kind, policy.id.name.as_str());
    let namespace = policy.id.namespace.as_deref().unwrap_or_default();
    let parts = if dialect.is_none_or(|version| version >= CalicoVersion::v3(32)) {
        let origin = if matches!(kind, Kind::Kubernetes | Kind::Cluster) { "Kubernetes" } else { "" };
        [name, "/", namespace, "/", origin, kind.name()]
    } else {
        let slash = if namespace.is_empty() { "" } else { "/" };
        let has_tier = name.strip_prefix(&policy.tier).is_some_and(|rest| rest.starts_with('.'));
        let origin = match kind {
            Kind::Kubernetes => "knp.",
            Kind::Admin => "kanp.",
            Kind::BaselineAdmin => "kbanp.",
            _ => "",
        };
        match origin.is_empty() && ((policy.is_crd && !is_guess) || has_tier) {
            true => [namespace, slash, name, "", "", ""],
            false => [namespace, slash, origin, &policy.tier, ".", name],
        }
    };
    parts.into_iter().flat_map(str::bytes)
}

impl<'a> Evaluator<'a> {
    /// The policies that are enforced there, in order.
    pub fn selecting(&self, at: Checkpoint<'a>) -> Vec<&'a Policy> {
        let selected = self.selected(at.subject, self.dialects[0]);
        let enforced = selected.iter().filter(|it| it.applies(at) && !it.policy.id.kind.is_staged());
        enforced.map(|it| it.policy).collect()
    }

    /// Of all stages and both sides.
    pub(super) fn selected(&self, subject: Subject<'a>, dialect: Dialect) -> Rc<[Selected<'a>]> {
        let place = match subject {
            Subject::Pod(pod) if pod.host_network => return Rc::default(),
            Subject::Pod(pod) => std::ptr::from_ref(pod).addr(),
            Subject::Host(host) => std::ptr::from_ref(host).addr(),
        };
        cached(&self.selected, (place, dialect), || {
            let endpoint = Labelled::new(subject.into(), self.objects);
            let namespace = endpoint.endpoint.namespace();
            let candidates = self.objects.policy_objects().candidates(namespace, endpoint.own_values());
            let mut selected: Vec<_> =
                candidates.into_iter().filter_map(|it| self.select(it, &endpoint)).collect();
            selected.sort_by(|one, other| one.cmp(other, dialect, self.dialects.len() > 1));
            selected
        })
    }

    fn select(&self, policy: &'a Policy, endpoint: &Labelled<'a>) -> Option<Selected<'a>> {
        let mut doubt = match endpoint.matches(&policy.subject) {
            Ok(false) => return None,
            _ if policy.problem.is_some() => Some(Unknown::Policy(policy)),
            matches => matches.err(),
        };
        let policies = self.objects.policy_objects();
        let (tier_order, tier_passes) = match policies.tier(&policy.tier) {
            _ if matches!(policy.id.kind, Kind::Foreign { .. }) => (f64::NEG_INFINITY, true),
            Some(tier) => (tier.order, tier.passes),
            // Felix enforces a policy whose tier does not exist, after all others.
            None if policies.has_all_tiers() => (f64::INFINITY, false),
            None => {
                doubt = doubt.or(Some(Unknown::Tier(policy)));
                (f64::NEG_INFINITY, false)
            }
        };
        Some(Selected { policy, doubt, tier_passes, tier_order })
    }
}
