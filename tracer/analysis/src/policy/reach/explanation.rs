//! A check's walk in words.

use podpath_recording::Tuple;

use super::{Check, Decision, Evaluator, Leg, Packet, PolicyWalk, Reach, RuleWalk};
use crate::kubernetes::policy::{Action, Condition};
use crate::policy::{Addresses, DeniedPacket};
use crate::prose::{counted, sentence};

/// How many policies, and rules of each, a short explanation names: those nearest to the decision.
const MAX_NAMED: usize = 5;

/// One sentence for each policy and rule that was tried, and one for what decided where no rule did.
pub fn explain<'a>(evaluator: &Evaluator<'a>, check: &Check<'a>, in_full: bool) -> Vec<String> {
    let limit = if in_full { usize::MAX } else { MAX_NAMED };
    let is_by_setting =
        matches!(check.decision, Decision::EndpointToHost(_) | Decision::UntrackedRequest { .. });
    let tiers = if is_by_setting { Vec::new() } else { evaluator.walk(check) };
    let policies: Vec<_> = tiers.iter().flat_map(|tier| &tier.policies).collect();
    let (earlier, nearest) = policies.split_at(policies.len().saturating_sub(limit));
    let mut sentences = Vec::new();
    if !earlier.is_empty() {
        sentences
            .push(format!("{} earlier policies select it and don't decide; -v shows them.", earlier.len()));
    }
    sentences.extend(nearest.iter().flat_map(|walk| policy(walk, evaluator, check, limit)));
    sentences.extend(ending(check, policies.is_empty()));
    sentences
}

fn policy(walk: &PolicyWalk<'_>, evaluator: &Evaluator<'_>, check: &Check<'_>, limit: usize) -> Vec<String> {
    let (id, side) = (&walk.policy.id, check.at.side);
    let (earlier, nearest) = walk.rules.split_at(walk.rules.len().saturating_sub(limit));
    match (&walk.policy.problem, nearest) {
        _ if id.kind.is_staged() => vec![format!("{id} is not enforced.")],
        (Some(problem), _) => vec![format!("{id} {problem}.")],
        (None, []) if walk.policy.rules(side).is_some_and(<[_]>::is_empty) => {
            vec![format!("{id} selects it, and has no {side} rule.")]
        }
        (None, _) => {
            let skipped = counted(earlier.len() as u64, "rule");
            let skipped = (!earlier.is_empty()).then(|| format!("{id} has {skipped} before these."));
            let rules = nearest
                .iter()
                .map(|it| format!("Rule {} of {id} {}.", it.number, rule(it, evaluator, check)));
            skipped.into_iter().chain(rules).collect()
        }
    }
}

fn rule(walk: &RuleWalk<'_>, evaluator: &Evaluator<'_>, check: &Check<'_>) -> String {
    let verb = match walk.rule.action {
        Action::Allow => "allows",
        Action::Deny => "denies",
        Action::Pass => "passes on",
        Action::Log => "logs",
    };
    let Packet { proto, source, source_port, destination, port } = check.packet;
    let packet = DeniedPacket {
        addresses: Addresses::of(evaluator.objects),
        node: None,
        seen: Tuple { proto, src: source, sport: source_port.unwrap_or(0), dst: destination, dport: port },
        client: None,
        is_tunnel: check.leg == Leg::Tunnel,
        is_reply: check.leg == Leg::Reply,
        is_accepted_later: &|| false,
    };
    let outcome = if walk.misses.is_empty() {
        ", and it matches".to_owned()
    } else {
        format!("; {}", packet.misses(walk))
    };
    let has_protocol =
        matches!(walk.rule.conditions.first(), None | Some(Condition::Protocol { negated: false, .. }));
    format!("{verb} {}{}{outcome}", if has_protocol { "" } else { "traffic " }, walk.rule)
}

fn ending(check: &Check<'_>, is_unselected: bool) -> Option<String> {
    if let (Reach::Unknown, Some(unknown)) = (check.result, check.unknown) {
        return Some(sentence(&format!("the result is unknown, because {unknown}")));
    }
    Some(match check.decision {
        Decision::Rule { .. } => return None,
        Decision::EndOfTier(tier) => {
            format!("The tier {tier} denies what none of its policies allows or passes.")
        }
        Decision::NoProfile => {
            "A HostEndpoint denies all but the failsafe ports, unless a policy or a profile allows it."
                .to_owned()
        }
        Decision::Open if is_unselected => "No policy selects it there.".to_owned(),
        Decision::Open => "No policy decides, so it is allowed.".to_owned(),
        Decision::Failsafe => "It is one of Calico's failsafe ports, which no policy can close.".to_owned(),
        Decision::EndpointToHost(name) => format!(
            "The FelixConfiguration {name} has defaultEndpointToHostAction: Drop, so a pod can't reach its own node. \
             If calico-node has FELIX_DEFAULTENDPOINTTOHOSTACTION in its environment, that wins."
        ),
        Decision::UntrackedRequest { policy } => format!(
            "{} has doNotTrack and allows the request, but not its reply. Conntrack finds the reply invalid.",
            policy.id
        ),
    })
}
