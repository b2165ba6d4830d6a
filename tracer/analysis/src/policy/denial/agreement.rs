//! Whether the objects account for what the node did, and what it means if they don't.

use super::{Denial, DeniedPacket, MAX_IN_SUMMARY};
use crate::kubernetes::policy::Kind;
use crate::policy::Side;
use crate::policy::enforcer::{NodeDecision, NodeDenial, NodeEndpoint, NodePolicy};
use crate::policy::reach::{Check, Checkpoint, Decision, Evaluator, Leg, Reach, Stage, Subject};
use crate::prose::list;

pub enum Agreement<'a> {
    /// They deny the packet at the same place.
    Agrees(Check<'a>),
    /// What they lack, as in `Calico's own policies`.
    Incomplete(&'static str),
    /// They hold something that podpath can't evaluate.
    Unsure(Check<'a>),
    Disagrees(Check<'a>),
}

impl<'a> Agreement<'a> {
    pub fn of(
        evaluator: &Evaluator<'a>,
        packet: &DeniedPacket<'a>,
        node: &NodeDenial,
        checkpoint: Option<Checkpoint<'a>>,
    ) -> Self {
        let Some(checkpoint) = checkpoint else {
            return Self::Incomplete(match node.endpoint {
                NodeEndpoint::Pod(_) => "the cluster's pods and policies",
                NodeEndpoint::Host { .. } => "Calico's host endpoints and policies",
            });
        };
        let leg = if packet.is_tunnel { Leg::Tunnel } else { Leg::Request };
        let check = Check { leg, ..evaluator.check(checkpoint, packet.seen.into()) };
        let objects = evaluator.objects();
        let is_unsaved = |policy: &NodePolicy| is_other_kind(policy) && policy.find(objects).is_none();
        if is_same_decision(node, &check, evaluator) {
            Self::Agrees(check)
        } else if !objects.policy_objects().has_calico_kinds()
            && node.policies().chain(node.deciding()).any(is_unsaved)
        {
            Self::Incomplete("Calico's own policies and the admin policies")
        } else if check.result == Reach::Unknown {
            Self::Unsure(check)
        } else {
            Self::Disagrees(check)
        }
    }
}

fn is_other_kind(policy: &NodePolicy) -> bool {
    policy.id.as_ref().is_some_and(|id| id.kind != Kind::Kubernetes)
}

pub fn is_same_decision(node: &NodeDenial, check: &Check<'_>, evaluator: &Evaluator<'_>) -> bool {
    match (&node.decision, check.decision) {
        (NodeDecision::Rule { policy: own, .. }, decision @ Decision::Rule { policy, .. }) => {
            !decision.allows() && own.find(evaluator.objects()).is_some_and(|found| found.id == policy.id)
        }
        (NodeDecision::EndOfTier(own), Decision::EndOfTier(tier)) => {
            own.name.as_ref().is_none_or(|name| name == tier)
        }
        (NodeDecision::NoProfile, Decision::NoProfile) => true,
        _ => false,
    }
}

/// The endpoint among the objects.
pub fn checkpoint<'a>(packet: &DeniedPacket<'a>, node: &NodeDenial) -> Option<Checkpoint<'a>> {
    let (objects, side) = (packet.addresses.objects, node.side);
    match &node.endpoint {
        NodeEndpoint::Pod(Some(name)) => Some(Checkpoint::pod(objects.pod(name)?, side)),
        NodeEndpoint::Pod(None) => {
            Some(Checkpoint::pod(objects.pod_at(side.own_address(packet.seen))?, side))
        }
        NodeEndpoint::Host { interface, stage } => {
            host_checkpoint(packet, interface.as_deref(), side, *stage)
        }
    }
}

/// Saved rules don't name their node, but the packet's address on its side may.
pub fn host_checkpoint<'a>(
    packet: &DeniedPacket<'a>,
    interface: Option<&str>,
    side: Side,
    stage: Stage,
) -> Option<Checkpoint<'a>> {
    let (objects, own) = (packet.addresses.objects, side.own_address(packet.seen));
    let recorded =
        packet.node.filter(|name| objects.policy_objects().host_endpoints_on(name).next().is_some());
    let node = recorded.or_else(|| objects.node_at(own)).or_else(|| objects.node_of_pod_address(own))?;
    let hosts = || objects.policy_objects().host_endpoints_on(node);
    // One without an interface's name applies to the interface that has its addresses.
    let by_address = || hosts().find(|host| interface != Some("*") && host.interface.is_empty());
    let unnamed = || hosts().find(|host| interface.is_none() && !host.is_wildcard());
    let host = hosts()
        .find(|host| Some(host.interface.as_str()) == interface)
        .or_else(by_address)
        .or_else(unnamed)?;
    Some(Checkpoint { subject: Subject::Host(host), side, stage })
}

impl<'a> Denial<'_, 'a> {
    pub(super) fn disagreements(&self) -> Vec<String> {
        let mut why = Vec::new();
        match &self.agreement {
            Agreement::Agrees(_) => why.extend(self.only_on_the_node()),
            Agreement::Incomplete(lacking) if self.checkpoint.is_some() => {
                why.push(format!("The saved Kubernetes objects lack {lacking}."));
            }
            Agreement::Incomplete(_) => {}
            Agreement::Unsure(check) => {
                why.extend(
                    check.unknown.map(|unknown| format!("The saved objects can't confirm this: {unknown}.")),
                );
            }
            Agreement::Disagrees(check) => {
                why.push(format!("According to the saved Kubernetes objects, {}.", self.by_objects(check)));
                why.extend(self.only_on_the_node().into_iter().chain(self.not_learnt(check)));
                why.extend((!self.is_lifted).then(|| self.suspicion()));
            }
        }
        let lifted =
            "The node's rules changed after the drop, and at the end of the recording they allow this flow.";
        why.extend(self.is_lifted.then(|| lifted.to_owned()));
        why
    }

    fn by_objects(&self, check: &Check<'a>) -> String {
        let (side, subject) = (self.node.side, self.subject());
        match check.decision {
            Decision::Rule { policy, number, .. } if check.decision.allows() => {
                format!("{side} rule {number} of the {} allows this flow", policy.id)
            }
            _ if !check.decision.allows() => format!("it is {} that denies this flow", check.decided_by()),
            _ if self.evaluator.selecting(check.at).is_empty() => {
                format!("no policy selects {subject} for {side}")
            }
            _ => format!("no policy denies this flow on {side}"),
        }
    }

    fn suspicion(&self) -> String {
        let (enforcer, node) = (self.node.enforcer.name(), self.node_name());
        let other = match self.evaluator.objects().policy_objects().policies().next() {
            Some(_) => "the objects were saved at another time",
            None => "the policies were not saved: the objects have none at all",
        };
        format!("So {enforcer} on {node} is behind and its rules are stale, or {other}.")
    }

    /// The policies that the node applies to the endpoint, and the objects don't.
    pub(super) fn extra_on_the_node(&self) -> Vec<&NodePolicy> {
        let Some(at) = self.checkpoint else { return Vec::new() };
        let selecting = self.evaluator.selecting(at);
        let is_selecting = |policy: &NodePolicy| {
            policy
                .find(self.evaluator.objects())
                .is_some_and(|found| selecting.iter().any(|it| it.id == found.id))
        };
        self.node.policies().filter(|policy| policy.id.is_some() && !is_selecting(policy)).collect()
    }

    fn only_on_the_node(&self) -> Option<String> {
        let names: Vec<_> = self.extra_on_the_node().into_iter().map(NodePolicy::label).collect();
        let names = (!names.is_empty()).then(|| list(&names, MAX_IN_SUMMARY))?;
        let is_absent = |policy: &NodePolicy| policy.find(self.evaluator.objects()).is_none();
        let since =
            match (self.extra_on_the_node().into_iter().all(is_absent), self.extra_on_the_node().len()) {
                (true, 1) => ": it was deleted, or not saved",
                (true, _) => ": they were deleted, or not saved",
                (false, _) => "",
            };
        Some(format!(
            "The node's rules apply the {names} to {}, but the saved objects do not{since}.",
            self.subject()
        ))
    }

    /// What the node lacks of the policy that should have allowed the flow.
    fn not_learnt(&self, check: &Check<'_>) -> Option<String> {
        let Decision::Rule { policy, .. } = check.decision else { return None };
        if !check.decision.allows()
            || self.node.policies().any(|it| it.id.is_none())
            || self.node.tiers.is_empty()
        {
            return None;
        }
        let is_it =
            |own: &NodePolicy| own.find(self.evaluator.objects()).is_some_and(|found| found.id == policy.id);
        if !self.node.policies().any(is_it) {
            return Some(format!("The node's rules do not apply that policy to {}.", self.subject()));
        }
        let remote = self.node.side.remote_address(self.packet.seen);
        (!self.node.unreached().into_iter().any(is_it)).then(|| {
            format!("The node has that policy, but its address set there lacks {remote}, or its rules are an older version.")
        })
    }
}
