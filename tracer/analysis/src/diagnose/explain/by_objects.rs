//! What the saved objects add where the rules alone don't give the answer.

use podpath_netfilter::{Decision, Ruleset, Tracking};
use podpath_recording::CtState;

use super::{Explanation, Question};
use crate::Fix;
use crate::diagnose::{Cause, Evidence};
use crate::kubernetes::Objects;
use crate::policy::enforcer::program::{self, Prediction};
use crate::policy::enforcer::{Dataplane, Enforcer};
use crate::policy::{Addresses, DeniedPacket};

/// The rules may accept a packet that policy denies: in BPF, on another node, or in rules that were not saved.
pub fn add_denial(
    explanation: &mut Explanation,
    ruleset: &Ruleset,
    question: &Question<'_>,
    objects: &Objects,
) {
    if explanation.result.discards()
        || question.tracking != Tracking::State(CtState::New)
        || objects.pods().next().is_none()
    {
        return;
    }
    let enforcer = question.enforcer(ruleset);
    if explanation.result == Decision::Unknown && !matches!(enforcer, Some(Enforcer::Program(_))) {
        return;
    }
    let packet = DeniedPacket {
        addresses: Addresses { host: question.routes, ..Addresses::of(objects) },
        node: None,
        seen: question.tuple(),
        client: Some(question.tuple()),
        is_tunnel: false,
        is_reply: false,
        is_accepted_later: &|| false,
    };
    let assumed = enforcer.unwrap_or(Enforcer::Program(Dataplane::Unknown));
    let finding = match program::predict(&packet, assumed, |_, _| true) {
        Prediction::Denied(finding) => *finding,
        Prediction::Unknown(reason) if matches!(enforcer, Some(Enforcer::Program(_))) => {
            return explanation.give_up(&format!("{} enforces policy in BPF, and {reason}", assumed.name()));
        }
        Prediction::Unknown(_) | Prediction::NotDenied => return,
    };
    let by = finding.what.suffix();
    explanation.adopt(finding);
    match enforcer {
        Some(Enforcer::Program(dataplane)) => {
            explanation.summary = format!("According to the saved objects, the packet is dropped{by}.");
            explanation.why.insert(
                0,
                format!("{} enforces policy in BPF, so the netfilter rules do not show it.", assumed.name()),
            );
            explanation.why.push(dataplane.limit());
            (explanation.result, explanation.rule) = (Decision::Drop, None);
            (explanation.cause, explanation.evidence) =
                (Some(Cause::NetworkPolicy), Some(Evidence::Inferred));
            explanation.candidates.clear();
        }
        Some(enforcer) => {
            let ask = "Ask podpath can-reach about this flow, or trace it, to get the policy that allows it.";
            (explanation.fix, explanation.policy_fix) = (Some(Fix::next_step(ask)), None);
            explanation.summary += &format!(" But according to the saved objects, the flow is denied{by}.");
            explanation.why.insert(
                0,
                format!("Either another node enforces that, or {}'s rules here are stale.", enforcer.name()),
            );
        }
        None => {
            explanation.give_up(&format!(
                "these rules accept the packet, but according to the saved objects it is denied{by}"
            ));
            let gap = "The dumps have no rules that enforce policy. Either some were not saved, or a BPF program \
                       enforces it, or nothing does.";
            explanation.why.insert(0, gap.to_owned());
        }
    }
}

impl Explanation {
    pub(super) fn give_up(&mut self, reason: &str) {
        (self.result, self.rule) = (Decision::Unknown, None);
        self.summary = format!("There is no sure answer: {reason}.");
    }
}
