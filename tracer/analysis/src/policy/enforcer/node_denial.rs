//! A denial as the node's own rules tell it, in the same terms for every enforcer.

use super::Enforcer;
use crate::kubernetes::calico::CalicoVersion;
use crate::kubernetes::policy::{DEFAULT_TIER, Kind, Policy, PolicyId};
use crate::kubernetes::{Name, Objects};
use crate::policy::Side;
use crate::policy::reach::{Check, DecidedAction, DecidedBy, Decision, Evaluator, Stage, Subject};

#[derive(Clone, Debug)]
pub struct NodeDenial {
    pub enforcer: Enforcer,
    pub endpoint: NodeEndpoint,
    pub side: Side,
    pub decision: NodeDecision,
    /// All that the node applies to this side of the endpoint, in order. Empty where the rules don't show it.
    pub tiers: Vec<NodeTier>,
    /// The endpoint's own chain.
    pub chain: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeEndpoint {
    /// With its name, where the rules have it.
    Pod(Option<Name>),
    /// A Calico HostEndpoint. `*` stands for all of the node's interfaces.
    Host { interface: Option<String>, stage: Stage },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeDecision {
    /// `number` counts from 1 within that side's rules.
    Rule {
        policy: NodePolicy,
        tier: Option<String>,
        number: Option<usize>,
    },
    EndOfTier(NodeTier),
    /// No policy decided, and no profile allowed it.
    NoProfile,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeTier {
    pub name: Option<String>,
    pub policies: Vec<NodePolicy>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodePolicy {
    /// None where the chain's name is a hash and its comment is cut short.
    pub id: Option<PolicyId>,
    pub chain: String,
    /// Calico before 3.32 stores a policy's name with its tier in front, even if the user wrote none.
    pub has_tier_prefix: bool,
}

impl NodeDenial {
    /// What a node that is up to date with the objects does. None unless a policy or a profile denies the packet.
    pub fn predicted<'a>(enforcer: Enforcer, evaluator: &Evaluator<'a>, check: &Check<'a>) -> Option<Self> {
        let (at, objects) = (check.at, evaluator.objects());
        let selecting = evaluator.selecting(at);
        let tiers = selecting.chunk_by(|one, next| one.tier == next.tier).map(|policies| NodeTier {
            name: policies.first().map(|policy| policy.tier.clone()),
            policies: policies.iter().map(|policy| NodePolicy::of(policy, objects)).collect(),
        });
        let tiers: Vec<_> = tiers.collect();
        let decision = match check.decision {
            Decision::Rule { policy, number, .. } if !check.decision.allows() => NodeDecision::Rule {
                policy: NodePolicy::of(policy, objects),
                tier: check.decided_by().tier,
                number: Some(number),
            },
            Decision::EndOfTier(name) => {
                NodeDecision::EndOfTier(tiers.iter().find(|tier| tier.name.as_deref() == Some(name))?.clone())
            }
            Decision::NoProfile => NodeDecision::NoProfile,
            _ => return None,
        };
        let endpoint = match at.subject {
            Subject::Pod(pod) => NodeEndpoint::Pod(Some(pod.name.clone())),
            Subject::Host(host) => {
                NodeEndpoint::Host { interface: Some(host.interface.clone()), stage: at.stage }
            }
        };
        Some(Self { enforcer, endpoint, side: at.side, decision, tiers, chain: None })
    }

    /// The policies that made the decision: the one with the Deny rule, or all of the tier.
    pub fn deciding(&self) -> &[NodePolicy] {
        match &self.decision {
            NodeDecision::Rule { policy, .. } => std::slice::from_ref(policy),
            NodeDecision::EndOfTier(tier) => &tier.policies,
            NodeDecision::NoProfile => &[],
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &NodePolicy> {
        self.tiers.iter().flat_map(|tier| &tier.policies)
    }

    /// The policies that would have had their turn after the decision.
    pub fn unreached(&self) -> Vec<&NodePolicy> {
        let Some(last) = self.deciding().last() else { return Vec::new() };
        self.policies().skip_while(|&policy| policy != last).skip(1).collect()
    }
}

impl NodeTier {
    pub fn is_default(&self) -> bool {
        self.name.as_deref() == Some(DEFAULT_TIER)
    }
}

impl NodePolicy {
    pub fn is_kubernetes(&self) -> bool {
        self.id.as_ref().is_some_and(|id| id.kind == Kind::Kubernetes)
    }

    fn of(policy: &Policy, objects: &Objects) -> Self {
        let is_old =
            objects.policy_objects().version().is_some_and(|version| version < CalicoVersion::v3(32));
        let has_tier_prefix = is_old && matches!(policy.id.kind, Kind::Calico | Kind::Global);
        Self { id: Some(policy.id.clone()), chain: String::new(), has_tier_prefix }
    }

    /// The Calico API shows a policy with or without the prefix that it is stored with.
    pub fn find<'a>(&self, objects: &'a Objects) -> Option<&'a Policy> {
        let (id, policies) = (self.id.as_ref()?, objects.policy_objects());
        policies.policy(id).or_else(|| {
            let (tier, name) = id.name.split_once('.').filter(|_| self.has_tier_prefix)?;
            policies
                .policy(&PolicyId { name: name.to_owned(), ..id.clone() })
                .filter(|policy| policy.tier == tier)
        })
    }

    /// As it is stored: `NAME` or `NAMESPACE/NAME`.
    pub fn path(&self) -> Option<String> {
        let PolicyId { namespace, name, .. } = self.id.as_ref()?;
        Some(namespace.as_ref().map_or_else(|| name.clone(), |namespace| format!("{namespace}/{name}")))
    }

    pub fn decided_by(&self, action: DecidedAction) -> DecidedBy {
        let Some(PolicyId { kind, namespace, name }) = self.written() else { return DecidedBy::new(action) };
        let (kind, api_group) = (Some(kind.name().to_owned()), Some(kind.api_group().to_owned()));
        DecidedBy { kind, api_group, namespace, name: Some(name), ..DecidedBy::new(action) }
    }

    /// As the user wrote it.
    pub fn written(&self) -> Option<PolicyId> {
        let id = self.id.as_ref()?;
        let bare = id.name.strip_prefix("default.").filter(|_| self.has_tier_prefix);
        Some(PolicyId { name: bare.unwrap_or(&id.name).to_owned(), ..id.clone() })
    }

    /// As in `GlobalNetworkPolicy block-db`.
    pub fn label(&self) -> String {
        self.written().map_or_else(|| format!("policy of the chain {}", self.chain), |id| id.to_string())
    }
}
