//! Which new policies might lift a denial: their kind, tier and order, and whom they select.

use super::opening::{Form, Order, Place, Remote, Traffic};
use crate::kubernetes::calico::KUBE_BASELINE_TIER;
use crate::kubernetes::policy::{CALICO_GROUP, DEFAULT_TIER, Kind, Policy};
use crate::kubernetes::{Objects, Selector};
use crate::policy::reach::{Check, Checkpoint, Decision, Evaluator, Subject};
use crate::policy::{Side, workload};

/// The highest priority that the admin kinds take, and so the last to be tried.
const LAST_PRIORITY: u16 = 1000;
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The least intrusive first, each with whether it passes the flow on or allows it.
pub fn forms<'a>(evaluator: &Evaluator<'a>, check: &Check<'a>, remote: &Remote) -> Vec<(Form, bool)> {
    let (objects, stage) = (evaluator.objects(), check.at.stage);
    let is_kubernetes = Traffic::of(check).suits_kubernetes() && check.at.host_endpoint().is_none();
    // An admin policy's ingress rule can name only pods.
    let is_admin = is_kubernetes && (check.at.side == Side::Egress || matches!(remote, Remote::Pods { .. }));
    let calico =
        |tier: &str, order| Form::Calico { tier: tier.to_owned(), order, stage, is_crd: uses_crds(objects) };

    let mut forms = Vec::from_iter(is_kubernetes.then_some((Form::Kubernetes, false)));
    match check.decision {
        Decision::Rule { policy, .. } => match policy.id.kind {
            // Before the ordinary stages, Allow would also skip those. Pass skips only the Deny.
            Kind::Calico | Kind::Global => {
                forms.push((
                    calico(&policy.tier, Some(order_before(evaluator, check, policy))),
                    stage.is_early(),
                ));
            }
            Kind::Profile => forms.push((calico(DEFAULT_TIER, None), false)),
            _ => forms.extend(admin_before(policy).filter(|_| is_admin).map(|form| (form, false))),
        },
        Decision::EndOfTier(tier) if objects.policy_objects().has_calico_kinds() => {
            forms.extend((tier != DEFAULT_TIER).then(|| (calico(tier, None), true)));
            forms.push((calico(tier, None), false));
        }
        Decision::NoProfile => forms.push((calico(DEFAULT_TIER, None), false)),
        Decision::UntrackedRequest { policy } => {
            forms.push((calico(&policy.tier, policy.order.map(Order::of)), false))
        }
        _ => {}
    }
    forms
}

/// kubectl can apply `projectcalico.org/v3` only where Calico's API server runs. Objects of that group prove it.
fn uses_crds(objects: &Objects) -> bool {
    let mut policies = objects.policy_objects().policies();
    !policies.any(|policy| policy.id.kind.api_group() == CALICO_GROUP && !policy.is_crd)
}

/// Just before the policy, and after all that have a lower order.
fn order_before<'a>(evaluator: &Evaluator<'a>, check: &Check<'a>, policy: &Policy) -> Order {
    let own = policy.order.unwrap_or(f64::INFINITY);
    let in_tier = evaluator.selecting(check.at).into_iter().filter(|other| other.tier == policy.tier);
    let previous = in_tier.filter_map(|other| other.order).filter(|&order| order < own).reduce(f64::max);
    Order::of(match (previous, policy.order) {
        (Some(previous), Some(own)) if own - previous <= 1.0 => previous.midpoint(own),
        (_, Some(own)) => own - 1.0,
        (previous, None) => previous.map_or(f64::from(LAST_PRIORITY), |previous| previous + 1.0),
    })
}

/// A cluster has only one BaselineAdminNetworkPolicy, and no priority comes before 0.
fn admin_before(policy: &Policy) -> Option<Form> {
    let priority = policy.order.and_then(|priority| (priority as u16).checked_sub(1));
    match (&policy.id.kind, priority) {
        (Kind::Admin, Some(priority)) => Some(Form::Admin { priority }),
        (Kind::BaselineAdmin, _) => Some(Form::Admin { priority: LAST_PRIORITY }),
        (Kind::Cluster, Some(priority)) => {
            Some(Form::Cluster { is_baseline: policy.tier == KUBE_BASELINE_TIER, priority })
        }
        (Kind::Cluster, None) if policy.tier == KUBE_BASELINE_TIER => {
            Some(Form::Cluster { is_baseline: false, priority: LAST_PRIORITY })
        }
        _ => None,
    }
}

/// Selectors for the endpoint, the most lasting first.
pub fn selectors(objects: &Objects, at: Checkpoint<'_>) -> Vec<Selector> {
    match at.subject {
        Subject::Pod(pod) => {
            // Within another policy's selector, a new one can isolate no pod that was open, now or later.
            let own = workload::selector(pod, objects);
            let isolating =
                objects.policies_in(&pod.name.namespace).filter(|policy| policy.isolates(pod, at.side));
            let within = isolating.map(|policy| own.and(policy.selector()));
            let narrow = own.and(&Selector::of(workload::lasting_labels(pod)));
            vec![within.min_by_key(|selector| selector.keys().count()).unwrap_or(own), narrow]
        }
        Subject::Host(host) => {
            let named = host.labels.get(HOSTNAME).map(|name| Selector::of_label(HOSTNAME, name));
            named.into_iter().chain([Selector::of(host.labels.clone())]).collect()
        }
    }
}

/// Whether the policy would put an endpoint under a tier's default deny that is not under it today.
pub fn isolates<'a>(evaluator: &Evaluator<'a>, place: &Place, at: Checkpoint<'a>) -> bool {
    let objects = evaluator.objects();
    let tier = match &place.form {
        Form::Kubernetes => DEFAULT_TIER,
        Form::Calico { tier, .. } => tier,
        Form::Admin { .. } | Form::Cluster { .. } => return false,
    };
    if at.stage.is_early() || objects.policy_objects().tier(tier).is_some_and(|tier| tier.passes) {
        return false;
    }
    let is_outside_tier = |subject| {
        let selecting = evaluator.selecting(Checkpoint { subject, side: at.side, stage: at.stage });
        // A host endpoint without a policy or a profile denies everything as it is.
        let is_closed =
            matches!(subject, Subject::Host(host) if host.profiles.is_empty() && selecting.is_empty());
        !(selecting.iter().any(|policy| policy.tier == tier) || is_closed && at.stage.field().is_none())
    };
    match at.subject {
        Subject::Pod(own) => (objects.pods_in(&own.name.namespace))
            .filter(|pod| !pod.host_network && place.selector.matches(&pod.labels))
            .any(|pod| is_outside_tier(Subject::Pod(pod))),
        Subject::Host(_) => (objects.policy_objects().host_endpoints())
            .filter(|host| place.selector.matches(&host.labels))
            .any(|host| is_outside_tier(Subject::Host(host))),
    }
}
