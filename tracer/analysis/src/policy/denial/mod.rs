//! Why policy denied a packet. The node's rules say what decided. The objects, where they agree with the node, say
//! why each rule before that missed, and what would allow the flow.

mod advice;
mod agreement;
mod circumstances;
mod misses;
mod walk;

pub use circumstances::CIS_POLICIES;

use podpath_recording::Tuple;

use self::agreement::Agreement;
pub(super) use self::agreement::{checkpoint, host_checkpoint, is_same_decision};
use super::enforcer::{NodeDecision, NodeDenial, NodeEndpoint, NodePolicy, NodeTier};
use super::reach::{Check, Checkpoint, DecidedAction, DecidedBy, Evaluator, Stage};
use super::{Addresses, Side};
use crate::Finding;
use crate::cause::Cause;
use crate::kubernetes::policy::{DEFAULT_TIER, Kind};
use crate::prose::list;

/// How many policies, and how many rules of each, get a sentence.
const MAX_EXPLAINED: usize = 8;
const MAX_IN_SUMMARY: usize = 3;

/// A packet that an enforcer discarded.
#[derive(Clone, Copy)]
pub struct DeniedPacket<'a> {
    pub addresses: Addresses<'a>,
    pub node: Option<&'a str>,
    /// As the policies saw it.
    pub seen: Tuple,
    /// The flow as its client named it, before any NAT.
    pub client: Option<Tuple>,
    /// They saw the tunnel packet, and not the flow inside it.
    pub is_tunnel: bool,
    pub is_reply: bool,
    /// Whether the node's rules, as they were last read, accept it.
    pub is_accepted_later: &'a dyn Fn() -> bool,
}

struct Denial<'e, 'a> {
    packet: &'e DeniedPacket<'a>,
    node: &'e NodeDenial,
    evaluator: &'e Evaluator<'a>,
    /// Absent where the objects lack the endpoint.
    checkpoint: Option<Checkpoint<'a>>,
    agreement: Agreement<'a>,
    is_lifted: bool,
}

pub fn explain(packet: &DeniedPacket<'_>, node: &NodeDenial) -> Finding {
    let evaluator = Evaluator::new(packet.addresses.objects);
    let checkpoint = checkpoint(packet, node);
    let agreement = Agreement::of(&evaluator, packet, node, checkpoint);
    let is_lifted = !matches!(agreement, Agreement::Agrees(_)) && (packet.is_accepted_later)();
    let denial = Denial { packet, node, evaluator: &evaluator, checkpoint, agreement, is_lifted };

    let remedy = denial.remedy();
    let mut finding = Finding::by_rule(Cause::NetworkPolicy, denial.summary())
        .with_policies(denial.deciding().iter().filter_map(NodePolicy::path))
        .noting(denial.reasons())
        .noting(denial.disagreements())
        .noting(denial.circumstances())
        .noting(remedy.why)
        .fix(remedy.fix);
    finding.rules.policy_fix = remedy.policy_fix;
    finding.rules.decided_by = Some(denial.decided_by());
    finding
}

impl<'a> Denial<'_, 'a> {
    fn agreed(&self) -> Option<&Check<'a>> {
        if let Agreement::Agrees(check) = &self.agreement { Some(check) } else { None }
    }

    /// Whether the endpoint whose policies these are is on the flow's target's side, and not its client's.
    fn is_target(&self) -> bool {
        (self.node.side == Side::Ingress) != self.packet.is_reply
    }

    /// The endpoint, as the policies' object in a sentence.
    fn subject(&self) -> &'static str {
        match self.node.endpoint {
            NodeEndpoint::Host { .. } => "the host endpoint",
            NodeEndpoint::Pod(_) if self.is_target() => "the target",
            NodeEndpoint::Pod(_) => "the client",
        }
    }

    fn stage(&self) -> Stage {
        if let NodeEndpoint::Host { stage, .. } = self.node.endpoint { stage } else { Stage::Normal }
    }

    fn node_name(&self) -> &str {
        self.packet.node.unwrap_or("the node")
    }

    /// As in `the pod shop/db-0`, or `the HostEndpoint for eth0`.
    fn endpoint_name(&self) -> String {
        match (self.checkpoint, &self.node.endpoint) {
            (Some(at), _) => format!("the {}", at.subject),
            (None, NodeEndpoint::Pod(Some(name))) => format!("the pod {name}"),
            (None, NodeEndpoint::Pod(None)) => {
                self.packet.addresses.pod_name(self.node.side.own_address(self.packet.seen))
            }
            (None, NodeEndpoint::Host { interface, .. }) => match interface.as_deref() {
                Some("*") => "the HostEndpoint for all interfaces".to_owned(),
                Some(interface) => format!("the HostEndpoint for {interface}"),
                None => "a HostEndpoint".to_owned(),
            },
        }
    }

    /// The node's rules dropped the packet, so their list counts. The objects stand in for what it can't name.
    fn deciding(&self) -> Vec<NodePolicy> {
        let on_node = self.node.deciding();
        let by_objects = self.agreed().filter(|_| on_node.iter().all(|policy| policy.id.is_none()));
        let by_objects =
            by_objects.and_then(|check| NodeDenial::predicted(self.node.enforcer, self.evaluator, check));
        by_objects.as_ref().map_or(on_node, NodeDenial::deciding).to_vec()
    }

    fn decided_by(&self) -> DecidedBy {
        let by_objects = self.agreed().map(Check::decided_by);
        match &self.node.decision {
            NodeDecision::Rule { policy, tier, number } => {
                let on_node =
                    DecidedBy { tier: tier.clone(), rule: *number, ..policy.decided_by(DecidedAction::Deny) };
                let name = on_node.name.clone().or_else(|| by_objects.as_ref()?.name.clone());
                DecidedBy { name, ..by_objects.unwrap_or(on_node) }
            }
            NodeDecision::EndOfTier(NodeTier { name, .. }) => by_objects
                .unwrap_or(DecidedBy { tier: name.clone(), ..DecidedBy::new(DecidedAction::DefaultDeny) }),
            NodeDecision::NoProfile => DecidedBy {
                kind: Some(Kind::Profile.name().to_owned()),
                api_group: Some(Kind::Profile.api_group().to_owned()),
                ..DecidedBy::new(DecidedAction::DefaultDeny)
            },
        }
    }

    /// Whether the denial is Kubernetes' own: NetworkPolicies isolate the pod, and no other kind has a say.
    fn is_plain(&self) -> bool {
        let is_other_kind = |policy: &NodePolicy| policy.id.is_some() && !policy.is_kubernetes();
        matches!(self.node.endpoint, NodeEndpoint::Pod(_))
            && matches!(&self.node.decision, NodeDecision::EndOfTier(tier) if tier.is_default() || tier.name.is_none())
            && !self.deciding().iter().any(is_other_kind)
    }

    fn summary(&self) -> String {
        let (decided, policies) = (self.decided_by(), self.deciding());
        let mut paths: Vec<_> = policies.iter().filter_map(NodePolicy::path).collect();
        if (1..policies.len()).contains(&paths.len()) {
            paths.push(format!("{} more", policies.len() - paths.len()));
        }
        let labels: Vec<_> = policies.iter().map(NodePolicy::label).collect();
        let what = match (&self.node.decision, paths.len()) {
            (NodeDecision::EndOfTier(_), 0) if self.is_plain() => "NetworkPolicy".to_owned(),
            (NodeDecision::EndOfTier(_), 1) if self.is_plain() => {
                format!("the NetworkPolicy {}", list(&paths, 1))
            }
            (NodeDecision::EndOfTier(_), _) if self.is_plain() => {
                format!("the NetworkPolicies {}", list(&paths, MAX_IN_SUMMARY))
            }
            (NodeDecision::EndOfTier(_), _) => {
                let tier =
                    decided.tier.map_or_else(|| "a tier".to_owned(), |tier| format!("the tier {tier}"));
                format!("the default deny of {tier}, which has the {}", list(&labels, MAX_IN_SUMMARY))
            }
            (NodeDecision::Rule { policy, .. }, _) => {
                let rule =
                    decided.rule.map_or_else(|| "a Deny rule".to_owned(), |rule| format!("Deny rule {rule}"));
                let has_tiers =
                    policy.id.as_ref().is_some_and(|id| matches!(id.kind, Kind::Calico | Kind::Global));
                let tier = decided.tier.filter(|tier| has_tiers && tier != DEFAULT_TIER);
                let tier = tier.map(|tier| format!(" in the tier {tier}")).unwrap_or_default();
                format!("{rule} of the {}{tier}", list(&labels, 1))
            }
            (NodeDecision::NoProfile, _) => "Calico's default deny".to_owned(),
        };
        let is_behind = matches!(self.agreement, Agreement::Disagrees(_)) && !self.is_lifted;
        let side = self.node.side;
        let denial = match (&self.node.endpoint, self.stage().field()) {
            (NodeEndpoint::Pod(_), _) => format!("{what}, on {side}"),
            (_, None) => format!("{what}, on {side} of {}", self.endpoint_name()),
            (_, Some(field)) => format!("{what}, on {side} of {} ({field})", self.endpoint_name()),
        };
        match is_behind {
            true => format!(
                "{denial}; the saved objects differ, so {} there may be behind",
                self.node.enforcer.name()
            ),
            false => denial,
        }
    }
}
