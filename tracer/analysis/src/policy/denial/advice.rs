//! What to do about a denial.

use super::Denial;
use super::agreement::Agreement;
use crate::Fix;
use crate::kubernetes::calico::{ADMIN_TIER, BASELINE_ADMIN_TIER, KUBE_ADMIN_TIER, KUBE_BASELINE_TIER};
use crate::kubernetes::policy::{DEFAULT_TIER, KUBERNETES_ORDER};
use crate::policy::context::{destination_of, proto_and_port};
use crate::policy::enforcer::{NodeDecision, NodeEndpoint, NodePolicy};
use crate::policy::policy_fix::{Form, Opening, Planner, Purpose};
use crate::policy::reach::{Check, Stage};
use crate::policy::{PolicyFix, Side};
use crate::prose::sentence;

/// How many further denials get a sentence.
const MAX_FURTHER: usize = 3;

pub struct Remedy {
    pub fix: Fix,
    pub policy_fix: Option<PolicyFix>,
    /// What else denies the flow.
    pub why: Vec<String>,
}

impl Remedy {
    fn without_policy(fix: Fix) -> Self {
        Self { policy_fix: Some(PolicyFix::Impossible(fix.to_string())), fix, why: Vec::new() }
    }
}

impl<'a> Denial<'_, 'a> {
    pub(super) fn remedy(&self) -> Remedy {
        let resync = || self.node.enforcer.resync_advice(self.node_name());
        let is_pods_profile = self.node.decision == NodeDecision::NoProfile
            && matches!(self.node.endpoint, NodeEndpoint::Pod(_));
        let has_no_port = self.packet.seen.proto.has_ports() && self.packet.seen.dport == 0;
        match &self.agreement {
            _ if self.is_lifted => Remedy::without_policy(Fix::next_step(
                "Try again: the node no longer denies this flow. Find out who changed its policies at that time.",
            )),
            _ if is_pods_profile => Remedy::without_policy(Fix::advice(sentence(&resync()))),
            _ if self.packet.is_reply && !self.packet.is_tunnel => {
                Remedy::without_policy(Fix::advice(self.for_reply()))
            }
            Agreement::Disagrees(_) => Remedy::without_policy(Fix::advice(format!(
                "Save the objects again, with all kinds of policy. If they still differ from the node, {}.",
                resync()
            ))),
            Agreement::Agrees(check) if !has_no_port => self.planned(check),
            Agreement::Incomplete(lacking) => Remedy {
                fix: Fix::advice(format!(
                    "{} The option -o fix prints the {} if --objects has {lacking}.",
                    self.by_node_advice(),
                    if self.is_plain() { "NetworkPolicy" } else { "policy" }
                )),
                policy_fix: Some(PolicyFix::NeedsObjects((*lacking).to_owned())),
                why: Vec::new(),
            },
            Agreement::Agrees(_) | Agreement::Unsure(_) => {
                Remedy::without_policy(Fix::advice(self.by_node_advice()))
            }
        }
    }

    /// A reply goes to the client's ephemeral port, which no rule should open.
    fn for_reply(&self) -> String {
        match self.stage() {
            Stage::Untracked => format!(
                "Before that Deny, add an {} rule that passes the source port {}.",
                self.node.side,
                proto_and_port(self.packet.seen.reversed())
            ),
            _ => "Make the request and the reply pass through the same node, and do not exempt either from conntrack.".to_owned(),
        }
    }

    /// As in `ingress from the client to TCP 80 of the pod shop/web`.
    fn flow(&self) -> String {
        let (seen, endpoint) = (self.packet.seen, self.endpoint_name());
        let service = proto_and_port(seen);
        match (&self.node.endpoint, self.node.side) {
            (NodeEndpoint::Pod(_), Side::Ingress) => {
                format!("ingress from the client to {service} of {endpoint}")
            }
            (NodeEndpoint::Pod(_), Side::Egress) => {
                format!("egress from {endpoint} to {service} of the target")
            }
            (NodeEndpoint::Host { .. }, side) => {
                let proto = seen.proto.to_string().to_uppercase();
                format!("{proto} from {} to {} on {side} of {endpoint}", seen.src, destination_of(seen))
            }
        }
    }

    /// All that the node's chains tell about the kind of policy that works.
    fn by_node_advice(&self) -> String {
        let flow = self.flow();
        let with = self.stage().field().map(|field| format!(" with {field}: true")).unwrap_or_default();
        let is_host = matches!(self.node.endpoint, NodeEndpoint::Host { .. });
        match &self.node.decision {
            NodeDecision::Rule { policy, tier, .. } => format!(
                "If the flow should pass, allow {flow} in a rule before that Deny, or in an earlier policy{with}.{}",
                if is_host { String::new() } else { self.network_policy_against(policy, tier.as_deref()) }
            ),
            NodeDecision::EndOfTier(tier)
                if !tier.is_default()
                    && let Some(name) = &tier.name =>
            {
                let kind = if is_host { "GlobalNetworkPolicy" } else { "Calico policy" };
                format!("Allow or pass {flow}, in a {kind}{with} in the tier {name}.")
            }
            _ if is_host => format!("Allow {flow}, in a GlobalNetworkPolicy{with} that selects it."),
            _ if self.is_plain() => format!("Allow {flow}."),
            _ => format!("Allow {flow}. A Kubernetes NetworkPolicy can do that."),
        }
    }

    /// Whether a Kubernetes NetworkPolicy gets its turn before this Deny.
    fn network_policy_against(&self, policy: &NodePolicy, tier: Option<&str>) -> String {
        let comes_later = self.node.unreached().into_iter().any(NodePolicy::is_kubernetes);
        let comes_first = self.node.policies().take_while(|&it| it != policy).any(NodePolicy::is_kubernetes);
        match tier {
            _ if comes_later => " A Kubernetes NetworkPolicy comes too late.".to_owned(),
            Some(ADMIN_TIER | KUBE_ADMIN_TIER) => " A Kubernetes NetworkPolicy comes too late.".to_owned(),
            Some(BASELINE_ADMIN_TIER | KUBE_BASELINE_TIER) => {
                " A Kubernetes NetworkPolicy comes before the baseline, and also isolates the pod.".to_owned()
            }
            Some(DEFAULT_TIER) if comes_first => {
                " A Kubernetes NetworkPolicy comes before it, and is enough.".to_owned()
            }
            Some(DEFAULT_TIER) => {
                format!(
                    " A Kubernetes NetworkPolicy is enough if that policy's order is above {KUBERNETES_ORDER}, or is not set."
                )
            }
            _ => String::new(),
        }
    }

    fn planned(&self, check: &Check<'a>) -> Remedy {
        let mut planner = Planner::new(self.evaluator, self.packet.addresses);
        planner.lift(check);
        planner.pass_the_rest(check, self.packet.client.unwrap_or(self.packet.seen));
        let (mut policy_fix, is_tested) = planner.finish();
        let (fix, why) = match &mut policy_fix {
            PolicyFix::Openings(openings) => {
                openings.iter_mut().for_each(|opening| opening.enforcer = Some(self.node.enforcer));
                let caveat = openings.iter().find_map(Opening::caveat).map(str::to_owned);
                let is_tested = is_tested && caveat.is_none() && self.extra_on_the_node().is_empty();
                let fix = Fix { note: caveat, ..Fix::advice(self.planned_advice(openings)) };
                (fix.tested(is_tested), self.further_denials(check, openings))
            }
            PolicyFix::Impossible(advice) | PolicyFix::NeedsObjects(advice) => {
                (Fix::advice(advice.clone()), Vec::new())
            }
        };
        Remedy { fix, policy_fix: Some(policy_fix), why }
    }

    fn planned_advice(&self, openings: &[Opening]) -> String {
        let (flow, mut parts) = (self.flow(), Vec::new());
        if openings.iter().any(|opening| !opening.overrides.is_empty()) {
            parts.push("This fix overrides an explicit Deny, so ask that policy's owner first.".to_owned());
        }
        let Some(first) = openings.first() else { return format!("Allow {flow}.") };
        let verb = if first.place.passes { "Pass" } else { "Allow" };
        parts.push(match first.place.form {
            Form::Kubernetes if self.is_plain() => format!("Allow {flow}."),
            Form::Kubernetes => format!("Allow {flow}. A Kubernetes NetworkPolicy is enough."),
            _ => format!("{verb} {flow}, in a new {}.", first.place.describe()),
        });
        if first.avoids_isolation {
            parts
                .push("A Kubernetes NetworkPolicy would allow it too, but would isolate the pod.".to_owned());
        }
        let is_one = openings.iter().all(|opening| opening.place == first.place);
        let printed = match first.place.form {
            _ if !is_one => "all the policies that the flow needs",
            Form::Kubernetes => "the NetworkPolicy",
            _ => "that policy",
        };
        parts.push(format!("The option -o fix prints {printed}."));
        parts.join(" ")
    }

    fn further_denials(&self, check: &Check<'_>, openings: &[Opening]) -> Vec<String> {
        let elsewhere =
            openings.iter().filter(|opening| opening.purpose != Purpose::Dns && !opening.probe.is_at(check));
        let sentences = elsewhere.filter_map(|opening| {
            let at = opening.probe.checkpoint(self.evaluator.objects())?;
            Some(format!("According to the saved objects, {} would deny it too, on {at}.", opening.denied_by))
        });
        let mut why: Vec<_> = sentences.collect();
        why.dedup();
        why.truncate(MAX_FURTHER);
        if openings.iter().any(|opening| opening.purpose == Purpose::Dns) {
            why.push(
                "The client's egress policies also deny its DNS, so the fix allows that too.".to_owned(),
            );
        }
        why
    }
}
