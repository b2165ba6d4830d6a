//! Each kind of policy in the one form that Felix works from. It shares no code with podpath's evaluator.

mod calico;
mod endpoints;
mod kubernetes;
mod selector;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::Value;

pub(super) use self::endpoints::{Endpoint, labels_of};
pub(super) use self::kubernetes::{governs, peer_selector, port_of};
pub(super) use self::selector::Selector;
use crate::{Calico, Cluster, Protocol};

pub(super) const DEFAULT_TIER: &str = "default";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn pick<T>(self, ingress: T, egress: T) -> T {
        if self == Self::Ingress { ingress } else { egress }
    }

    pub fn name(self) -> &'static str {
        self.pick("ingress", "egress")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Kubernetes,
    Admin,
    Baseline,
    Cluster,
    Namespaced,
    Global,
}

/// Where in the kernel a host's policy is enforced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Untracked,
    PreDnat,
    Normal,
}

pub(super) struct Policy {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
    pub tier: String,
    /// Infinite where it has none.
    pub order: f64,
    pub selector: Selector,
    pub is_staged: bool,
    pub stage: Stage,
    pub applies_on_forward: bool,
    /// `None` for a direction that it does not govern.
    ingress: Option<Vec<PolicyRule>>,
    egress: Option<Vec<PolicyRule>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Verdict {
    #[default]
    Allow,
    Deny,
    Pass,
    Log,
}

#[derive(Clone, Default)]
pub(super) struct PolicyRule {
    pub verdict: Verdict,
    /// The admin kinds name their rules.
    pub name: Option<String>,
    pub protocol: Option<Protocol>,
    pub source: Peer,
    pub destination: Peer,
}

#[derive(Clone, Default)]
pub(super) struct Peer {
    pub selector: Option<Selector>,
    pub nets: Vec<IpNet>,
    pub not_nets: Vec<IpNet>,
    pub ports: Vec<Port>,
}

#[derive(Clone)]
pub(super) enum Port {
    Range(u16, u16),
    Named(String),
}

pub(super) struct Tier {
    pub name: String,
    order: f64,
    pub passes: bool,
    /// In the order in which they are tried.
    pub policies: Vec<Policy>,
}

impl Policy {
    pub fn rules(&self, direction: Direction) -> Option<&[PolicyRule]> {
        direction.pick(&self.ingress, &self.egress).as_deref()
    }

    /// What a release calls it in comments, and the id from which it names its chains.
    pub fn names(&self, release: Calico) -> (String, String) {
        let (kind, short, old_prefix) = match self.kind {
            Kind::Kubernetes => ("KubernetesNetworkPolicy", "knp", "knp.default."),
            Kind::Admin => ("AdminNetworkPolicy", "kanp", "kanp.adminnetworkpolicy."),
            Kind::Baseline => ("BaselineAdminNetworkPolicy", "kbanp", "kbanp.baselineadminnetworkpolicy."),
            Kind::Cluster => ("KubernetesClusterNetworkPolicy", "kcnp", ""),
            Kind::Namespaced => ("NetworkPolicy", "np", ""),
            Kind::Global => ("GlobalNetworkPolicy", "gnp", ""),
        };
        let scope = self.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
        let (name, old_name) = (format!("{scope}{}", self.name), format!("{scope}{old_prefix}{}", self.name));
        match release {
            Calico::V3_27 | Calico::V3_28 => (format!("Policy {old_name}"), old_name),
            Calico::V3_29 | Calico::V3_30 => {
                (format!("Policy {old_name}"), format!("{}/{old_name}", self.tier))
            }
            Calico::V3_32 => (format!("{kind} {name}"), format!("{short}/{name}")),
        }
    }

    /// What sorts policies of one order.
    fn tie_break(&self, release: Calico) -> String {
        match release {
            Calico::V3_32 => format!("{}/{}", self.name, self.namespace.as_deref().unwrap_or_default()),
            _ => self.names(release).1,
        }
    }
}

/// The tiers that have policies, in order.
pub(super) fn tiers(cluster: &Cluster) -> Result<Vec<Tier>> {
    let mut tiers: Vec<Tier> = Vec::new();
    for object in &cluster.policies {
        let read = read_policy(object, cluster.calico);
        let Some(policy) = read.with_context(|| format!("in the policy {}", object["metadata"]["name"]))?
        else {
            continue;
        };
        match tiers.iter_mut().find(|tier| tier.name == policy.tier) {
            Some(tier) => tier.policies.push(policy),
            None => tiers.push(tier_of(cluster, policy)),
        }
    }
    tiers.sort_by(|a, b| a.order.total_cmp(&b.order).then_with(|| a.name.cmp(&b.name)));
    let tie_break = |policy: &Policy| policy.tie_break(cluster.calico);
    for tier in &mut tiers {
        tier.policies
            .sort_by(|a, b| a.order.total_cmp(&b.order).then_with(|| tie_break(a).cmp(&tie_break(b))));
    }
    Ok(tiers)
}

fn read_policy(object: &Value, release: Calico) -> Result<Option<Policy>> {
    let is_calicos = text(&object["apiVersion"]).contains("projectcalico.org");
    Ok(match text(&object["kind"]).trim_start_matches("Staged") {
        "NetworkPolicy" if is_calicos => Some(calico::policy(object, Kind::Namespaced, release)?),
        "GlobalNetworkPolicy" => Some(calico::policy(object, Kind::Global, release)?),
        "NetworkPolicy" => Some(kubernetes::network_policy(object)?),
        "AdminNetworkPolicy" => Some(kubernetes::admin_policy(object, Kind::Admin)?),
        "BaselineAdminNetworkPolicy" => Some(kubernetes::admin_policy(object, Kind::Baseline)?),
        "ClusterNetworkPolicy" => Some(kubernetes::admin_policy(object, Kind::Cluster)?),
        _ => None,
    })
}

fn tier_of(cluster: &Cluster, policy: Policy) -> Tier {
    let name = policy.tier.clone();
    let object = cluster.objects_of("Tier").find(|tier| tier["metadata"]["name"] == name);
    let (order, passes) = match (object, name.as_str()) {
        (Some(tier), _) => (tier["spec"]["order"].as_f64(), tier["spec"]["defaultAction"] == "Pass"),
        (None, "adminnetworkpolicy" | "kube-admin") => (Some(1e3), true),
        (None, "baselineadminnetworkpolicy" | "kube-baseline") => (Some(1e7), true),
        (None, _) => (None, false),
    };
    Tier { name, order: order.unwrap_or(1e6), passes, policies: vec![policy] }
}

/// The elements of an array. An absent field has none.
pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn networks(values: &[Value]) -> Result<Vec<IpNet>> {
    let read = |value: &Value| text(value).parse::<IpNet>().with_context(|| format!("{value} is no network"));
    values.iter().map(|value| Ok(read(value)?.trunc())).collect()
}

fn verdict(action: &Value) -> Result<Verdict> {
    match text(action) {
        "Allow" | "Accept" => Ok(Verdict::Allow),
        "Deny" => Ok(Verdict::Deny),
        "Pass" => Ok(Verdict::Pass),
        "Log" => Ok(Verdict::Log),
        _ => anyhow::bail!("{action} is no action"),
    }
}

fn port_number(value: &Value) -> Option<u16> {
    value.as_u64().and_then(|port| u16::try_from(port).ok())
}
