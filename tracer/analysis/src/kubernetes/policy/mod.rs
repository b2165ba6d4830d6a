//! The one form that every kind of policy is converted to: ordered tiers of ordered policies, whose rules allow,
//! deny, pass or log. It is the form that Calico's Felix enforces.

mod condition;
mod expression;
mod from_admin;
mod from_calico;
mod from_kubernetes;
mod parser;
mod store;

use std::collections::BTreeMap;
use std::fmt;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use condition::{Condition, End, EndpointSelector, Part, Port, PortMatch, Term};
pub use expression::{ACCOUNT_PREFIX, Expression, Label, NAMESPACE_PREFIX, all, any};
pub use parser::MAX_SELECTOR_DEPTH;
pub use store::PolicyObjects;

use super::fields;
use super::network_policy::Side;

pub const CALICO_GROUP: &str = "projectcalico.org";
pub const CALICO_CRD_GROUP: &str = "crd.projectcalico.org";
pub const ADMIN_GROUP: &str = "policy.networking.k8s.io";
pub const DEFAULT_TIER: &str = "default";
/// The order that Calico gives every Kubernetes NetworkPolicy.
pub const KUBERNETES_ORDER: f64 = 1000.0;

/// The labels that Calico adds to a pod, and the one that it adds to a namespace or a service account.
pub const NAMESPACE_LABEL: &str = "projectcalico.org/namespace";
pub const ACCOUNT_LABEL: &str = "projectcalico.org/serviceaccount";
pub const ORCHESTRATOR_LABEL: &str = "projectcalico.org/orchestrator";
pub const NAME_LABEL: &str = "projectcalico.org/name";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Kubernetes,
    Admin,
    BaselineAdmin,
    Cluster,
    /// Calico's own NetworkPolicy.
    Calico,
    Global,
    StagedKubernetes,
    StagedCalico,
    StagedGlobal,
    Profile,
    /// Another network plugin's, which podpath does not evaluate.
    Foreign {
        group: String,
        kind: String,
    },
}

impl Kind {
    fn of(group: &str, kind: &str) -> Option<Self> {
        let is_calico = matches!(group, CALICO_GROUP | CALICO_CRD_GROUP);
        Some(match (group, kind) {
            (ADMIN_GROUP, "AdminNetworkPolicy") => Self::Admin,
            (ADMIN_GROUP, "BaselineAdminNetworkPolicy") => Self::BaselineAdmin,
            (ADMIN_GROUP, "ClusterNetworkPolicy") => Self::Cluster,
            (_, "NetworkPolicy") if is_calico => Self::Calico,
            (_, "GlobalNetworkPolicy") if is_calico => Self::Global,
            (_, "StagedKubernetesNetworkPolicy") if is_calico => Self::StagedKubernetes,
            (_, "StagedNetworkPolicy") if is_calico => Self::StagedCalico,
            (_, "StagedGlobalNetworkPolicy") if is_calico => Self::StagedGlobal,
            (_, "Profile") if is_calico => Self::Profile,
            _ if kind.ends_with("NetworkPolicy") || kind == "EgressFirewall" => {
                Self::Foreign { group: group.to_owned(), kind: kind.to_owned() }
            }
            _ => return None,
        })
    }

    /// As a manifest's `kind` has it.
    pub fn name(&self) -> &str {
        match self {
            Self::Kubernetes | Self::Calico => "NetworkPolicy",
            Self::Admin => "AdminNetworkPolicy",
            Self::BaselineAdmin => "BaselineAdminNetworkPolicy",
            Self::Cluster => "ClusterNetworkPolicy",
            Self::Global => "GlobalNetworkPolicy",
            Self::StagedKubernetes => "StagedKubernetesNetworkPolicy",
            Self::StagedCalico => "StagedNetworkPolicy",
            Self::StagedGlobal => "StagedGlobalNetworkPolicy",
            Self::Profile => "Profile",
            Self::Foreign { kind, .. } => kind,
        }
    }

    /// Calico's kinds have `projectcalico.org`, also where they were read as its CRDs.
    pub fn api_group(&self) -> &str {
        match self {
            Self::Kubernetes => "networking.k8s.io",
            Self::Admin | Self::BaselineAdmin | Self::Cluster => ADMIN_GROUP,
            Self::Foreign { group, .. } => group,
            _ => CALICO_GROUP,
        }
    }

    pub fn is_staged(&self) -> bool {
        matches!(self, Self::StagedKubernetes | Self::StagedCalico | Self::StagedGlobal)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PolicyId {
    pub kind: Kind,
    pub namespace: Option<String>,
    /// As saved. Before Calico 3.32, the name of one of its CRDs begins with the tier.
    pub name: String,
}

impl PolicyId {
    fn read(kind: Kind, metadata: &Value) -> Self {
        let name = fields::name(metadata);
        let is_namespaced = match &kind {
            Kind::Kubernetes | Kind::Calico | Kind::StagedKubernetes | Kind::StagedCalico => true,
            Kind::Foreign { kind, .. } => {
                metadata.get("namespace").is_some() || !(kind.contains("Cluster") || kind.contains("Global"))
            }
            _ => false,
        };
        Self { kind, namespace: is_namespaced.then_some(name.namespace), name: name.name }
    }
}

impl fmt::Display for PolicyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let vendor = if self.kind == Kind::Calico { "Calico " } else { "" };
        write!(f, "{vendor}{} ", self.kind.name())?;
        self.namespace.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
        f.write_str(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub id: PolicyId,
    pub tier: String,
    /// Without one, it comes last in its tier.
    pub order: Option<f64>,
    pub subject: EndpointSelector,
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
    pub apply_on_forward: bool,
    pub pre_dnat: bool,
    pub do_not_track: bool,
    /// It was read as `crd.projectcalico.org`.
    pub is_crd: bool,
    /// A profile's `labelsToApply`.
    pub inherited_labels: super::Labels,
    /// Why it can't be evaluated, as a clause about it: `has the field spec.x, which podpath does not evaluate`.
    pub problem: Option<String>,
}

impl Policy {
    /// None for a kind that is no policy. One that is not valid is kept, with its problem.
    pub(super) fn read(group: &str, kind: &str, manifest: &Value) -> Option<Self> {
        let mut policy = Self::new(PolicyId::read(Kind::of(group, kind)?, &manifest["metadata"]));
        policy.is_crd = group == CALICO_CRD_GROUP;
        let spec = &manifest["spec"];
        let converted = match policy.id.kind {
            Kind::Kubernetes | Kind::StagedKubernetes => from_kubernetes::read(&mut policy, spec),
            Kind::Admin | Kind::BaselineAdmin | Kind::Cluster => from_admin::read(&mut policy, spec),
            Kind::Foreign { .. } => Err("is of a kind that podpath does not evaluate".to_owned()),
            _ => from_calico::read(&mut policy, spec),
        };
        policy.problem = converted.err();
        Some(policy)
    }

    /// Until its spec has been read, it may apply to everything in its namespace, first, and on both sides.
    fn new(id: PolicyId) -> Self {
        Self {
            tier: DEFAULT_TIER.to_owned(),
            order: Some(f64::NEG_INFINITY),
            subject: EndpointSelector {
                terms: id.namespace.iter().map(|name| Term::namespace(name)).collect(),
            },
            ingress: Some(Vec::new()),
            egress: Some(Vec::new()),
            apply_on_forward: false,
            pre_dnat: false,
            do_not_track: false,
            is_crd: false,
            inherited_labels: super::Labels::default(),
            problem: None,
            id,
        }
    }

    /// None where it does not govern that side.
    pub fn rules(&self, side: Side) -> Option<&[Rule]> {
        match side {
            Side::Ingress => self.ingress.as_deref(),
            Side::Egress => self.egress.as_deref(),
        }
    }

    /// Whether, on a host endpoint, it also sees what the node forwards.
    pub fn sees_forwarded_traffic(&self) -> bool {
        self.apply_on_forward || self.pre_dnat || self.do_not_track
    }

    /// The conditions of all rules on that side, with alternatives taken apart.
    pub fn conditions(&self, side: Side) -> Vec<&Condition> {
        let mut leaves = Vec::new();
        let conditions = self.rules(side).into_iter().flatten().flat_map(|rule| &rule.conditions);
        conditions.for_each(|condition| condition.collect_leaves(&mut leaves));
        leaves
    }
}

/// One rule as the user wrote it. It matches a packet that meets all its conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub action: Action,
    pub conditions: Vec<Condition>,
}

impl Rule {
    pub fn has_unevaluated_field(&self) -> bool {
        self.conditions.iter().any(Condition::is_or_has_unevaluated)
    }
}

/// What it matches, as in `TCP to port 80 from pods with app=web`.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.conditions.as_slice() {
            [] => f.write_str("everything"),
            conditions => f.write_str(&condition::joined(conditions, " ")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    #[serde(alias = "Accept")]
    Allow,
    Deny,
    Pass,
    Log,
}

/// The fields of a manifest that no other field of its struct took.
pub(super) type OtherFields = BTreeMap<String, IgnoredAny>;

fn invalid(error: serde_json::Error) -> String {
    format!("is not valid: {error}")
}

fn refuse_other_fields(fields: &OtherFields, harmless: &[&str]) -> Result<(), String> {
    match fields.keys().find(|field| !harmless.contains(&field.as_str())) {
        Some(field) => Err(format!("has the field spec.{field}, which podpath does not evaluate")),
        None => Ok(()),
    }
}

fn unevaluated(fields: &OtherFields) -> impl Iterator<Item = Condition> {
    fields.keys().cloned().map(Condition::Unevaluated)
}

/// Whether an endpoint can have this label only in its own manifest, and not by Calico's doing.
pub fn is_own_label(key: &str) -> bool {
    ![NAMESPACE_PREFIX, ACCOUNT_PREFIX, "projectcalico.org/"].iter().any(|prefix| key.starts_with(prefix))
}
