//! A doNotTrack policy that allows a request and not its reply. Conntrack sees only the reply, and so the host
//! endpoint drops that as invalid, or as a new connection.

use podpath_netfilter::{Action, Query, RuleRef, RuleStep, Way};

use super::endpoint;
use super::names::{self, Role};
use crate::kubernetes::policy::Policy;
use crate::policy::context::proto_and_port;
use crate::policy::denial::host_checkpoint;
use crate::policy::enforcer::{NodeEndpoint, NodePolicy};
use crate::policy::policy_fix::Planner;
use crate::policy::reach::{Check, DecidedAction, DecidedBy, Decision, Evaluator, Leg, Stage};
use crate::policy::{DropContext, PolicyFix, Side};
use crate::{Finding, Fix};

/// Adds the policy and its fix to the finding for the rule that dropped the reply.
pub fn blame(context: &DropContext<'_>, rule: &RuleRef, mut finding: Finding) -> Finding {
    let Some((NodeEndpoint::Host { interface, stage: Stage::Normal }, side)) = endpoint::endpoint_of(rule)
    else {
        return finding;
    };
    let Some((policy, tier)) = context.is_reply.then(|| untracking_policy(context, side)).flatten() else {
        return finding;
    };
    let (label, service) = (policy.label(), proto_and_port(context.seen().reversed()));
    let saved = policy.find(context.objects);
    finding.why = vec![format!(
        "The {label} has doNotTrack and allows the request, so conntrack never saw that. No doNotTrack policy allows \
         the reply on {side}, so conntrack saw a reply without a request."
    )];
    finding.rules.policies = Vec::from_iter(policy.path());
    finding.rules.decided_by = Some(DecidedBy {
        tier: saved.map(|saved| saved.tier.clone()).or(tier),
        setting: Some("doNotTrack".to_owned()),
        ..policy.decided_by(DecidedAction::Deny)
    });
    let advice = format!(
        "Remove doNotTrack from the {label}, or give it an {side} rule that allows the source port {service}."
    );
    let planned = saved.and_then(|saved| plan(context, saved, interface.as_deref(), side));
    let fix = match &planned {
        Some((PolicyFix::Openings(_), is_tested)) => {
            Fix::advice(format!("{advice} The option -o fix prints a policy with that rule."))
                .tested(*is_tested)
        }
        _ => Fix::advice(advice),
    };
    finding.rules.policy_fix = planned.map(|(policy_fix, _)| policy_fix);
    finding.fix(fix)
}

/// Replays the request, and finds the policy that allowed it in the raw table, with its tier.
fn untracking_policy(context: &DropContext<'_>, reply_side: Side) -> Option<(NodePolicy, Option<String>)> {
    let reply = &context.ending.packet;
    let way = if reply_side == Side::Egress { Way::ToNode } else { Way::FromNode };
    let (input, output) = (reply.output.as_deref(), reply.input.as_deref());
    let request = Query { input, output, host: context.host, ..Query::new(reply.tuple.reversed(), way) };
    context.ruleset.replay(&request).endings.iter().find_map(|ending| {
        let is_notrack =
            |step: &RuleStep| step.action == Action::Notrack && endpoint::endpoint_of(&step.rule).is_some();
        let before = ending.steps.get(..ending.steps.iter().position(is_notrack)?)?;
        let allowed =
            before.iter().rposition(|step| matches!(Role::of(&step.rule.chain), Some(Role::Policy(..))))?;
        let steps = before.get(..=allowed).filter(|steps| !steps.iter().any(|step| step.assumed))?;
        let (rule, entry) = (
            &steps.last()?.rule,
            RuleStep::enclosing(steps).find(|it| endpoint::endpoint_of(&it.rule).is_some())?,
        );
        let table = context.ruleset.table_of(rule)?;
        let tiers = endpoint::read_tiers(table.chain(&entry.rule.chain)?, table, context.objects);
        let tier = endpoint::tier_at(&tiers, entry).and_then(|tier| tier.name.clone());
        Some((names::policy_of(table.chain(&rule.chain)?, context.objects)?, tier))
    })
}

fn plan<'a>(
    context: &DropContext<'a>,
    policy: &'a Policy,
    interface: Option<&str>,
    side: Side,
) -> Option<(PolicyFix, bool)> {
    let evaluator = Evaluator::new(context.objects);
    let at = host_checkpoint(&context.denied_packet(), interface, side, Stage::Untracked)?;
    let reply = evaluator.check(at, context.seen().into());
    let mut planner = Planner::new(&evaluator, context.addresses());
    planner.lift(&Check { leg: Leg::Reply, decision: Decision::UntrackedRequest { policy }, ..reply });
    Some(planner.finish())
}
