//! The tiers, policies and rules that the packet met, in order, and what each did with it.

use super::{Denial, MAX_EXPLAINED, MAX_IN_SUMMARY};
use crate::kubernetes::network_policy::describe;
use crate::kubernetes::policy::{Action, Condition, DEFAULT_TIER, Kind, Policy};
use crate::policy::Side;
use crate::policy::enforcer::{NodeDecision, NodeEndpoint, NodePolicy};
use crate::policy::reach::{Check, Decision, PolicyWalk, RuleWalk, TierWalk};
use crate::prose::{counted, list};

impl<'a> Denial<'_, 'a> {
    pub(super) fn reasons(&self) -> Vec<String> {
        let mut why = Vec::new();
        if self.packet.is_reply && !self.packet.is_tunnel && !self.stage().is_early() {
            why.push("Policies allow replies, but conntrack on this node did not see the request, and treated the reply as a new connection.".to_owned());
        }
        match self.agreed() {
            Some(check) => why.extend(self.by_objects_walk(check)),
            None => why.extend(self.by_node_alone()),
        }
        why.extend(self.at_the_end());
        let unreached: Vec<_> = self.node.unreached().into_iter().map(NodePolicy::label).collect();
        why.extend((!unreached.is_empty()).then(|| {
            let verbs = if unreached.len() == 1 { "comes later, and is" } else { "come later, and are" };
            format!("The {} {verbs} never reached.", list(&unreached, MAX_IN_SUMMARY))
        }));
        why
    }

    fn by_node_alone(&self) -> Vec<String> {
        let (side, subject, policies) = (self.node.side, self.subject(), self.node.deciding());
        match &self.node.decision {
            NodeDecision::EndOfTier(_) => {
                let names: Vec<_> = policies.iter().filter_map(NodePolicy::path).collect();
                let who = match (names.len(), policies.len()) {
                    (1, 1) => "That policy selects".to_owned(),
                    (named @ 2..=MAX_IN_SUMMARY, all) if named == all => "Those policies select".to_owned(),
                    (0, 0 | 1) => "A policy selects".to_owned(),
                    (0, count) => format!("{count} policies select"),
                    (named, all) if named < all => {
                        format!("{all} policies, among them {}, select", list(&names, MAX_EXPLAINED))
                    }
                    _ => format!("{} select", list(&names, MAX_EXPLAINED)),
                };
                vec![format!("{who} {subject}, and no {side} rule allows this flow.")]
            }
            NodeDecision::Rule { policy, number, .. } => {
                let is_calicos =
                    policy.id.as_ref().is_some_and(|id| matches!(id.kind, Kind::Calico | Kind::Global));
                let counted = (is_calicos && number.is_some()).then(|| {
                    let other = if self.packet.seen.src.is_ipv6() { 4 } else { 6 };
                    format!(" Its number is from the node's rules, which omit any rule that is only for IPv{other}.")
                });
                vec![format!(
                    "That policy selects {subject}, and its Deny rule is the first that matches.{}",
                    counted.unwrap_or_default()
                )]
            }
            NodeDecision::NoProfile => Vec::new(),
        }
    }

    fn at_the_end(&self) -> Option<String> {
        Some(match (&self.node.decision, &self.node.endpoint) {
            (NodeDecision::EndOfTier(tier), _) if !self.is_plain() => match tier.is_default() {
                true => "The default tier denies what none of its policies allows.".to_owned(),
                false => "That tier denies what none of its policies allows or passes to the next tier.".to_owned(),
            },
            (NodeDecision::NoProfile, NodeEndpoint::Host { .. }) => {
                "A HostEndpoint denies all but Calico's failsafe ports unless a policy or one of its profiles allows the \
                 flow. None does."
                    .to_owned()
            }
            (NodeDecision::NoProfile, NodeEndpoint::Pod(_)) => {
                "No policy decided, and no profile allowed it. A namespace's own profile allows everything, so Felix \
                 probably lacks it."
                    .to_owned()
            }
            _ => return None,
        })
    }

    /// Of a long walk, the policies nearest to the decision.
    fn by_objects_walk(&self, check: &Check<'a>) -> Vec<String> {
        let tiers = self.evaluator.walk(check);
        let count = tiers.iter().map(|tier| tier.policies.len()).sum::<usize>();
        let skipped = count.saturating_sub(MAX_EXPLAINED);
        let mut why = Vec::from_iter((skipped > 0).then(|| {
            format!(
                "{count} policies select {} up to the decision. These are the last {MAX_EXPLAINED}.",
                self.subject()
            )
        }));
        let steps = tiers.iter().flat_map(|tier| tier.policies.iter().map(move |policy| (tier, policy)));
        for (tier, walk) in steps.skip(skipped) {
            why.extend(match walk.policy.id.kind {
                _ if walk.policy.id.kind.is_staged() => {
                    vec![format!("The {} is not enforced.", walk.policy.id)]
                }
                Kind::Kubernetes => self.network_policy(walk),
                _ => self.ordered_policy(walk),
            });
            let is_last = tier.policies.last().is_some_and(|last| last.policy.id == walk.policy.id);
            why.extend(passes_by_default(tier, check).filter(|_| is_last));
        }
        why
    }

    fn network_policy(&self, walk: &PolicyWalk<'_>) -> Vec<String> {
        let (side, subject, id) = (self.node.side, self.subject(), &walk.policy.id);
        let mut in_namespace =
            self.evaluator.objects().policies_in(id.namespace.as_deref().unwrap_or_default());
        let Some(written) = in_namespace.find(|policy| policy.name.name == id.name) else {
            return self.ordered_policy(walk);
        };
        let only = if side == Side::Egress { "only egress to" } else { "only" };
        let each = written.rules(side).iter().zip(&walk.rules);
        let clauses: Vec<_> = each
            .map(|(rule, walk)| format!("allows {only} {}; {}", describe(rule), self.packet.misses(walk)))
            .collect();
        let name = &written.name;
        match clauses.as_slice() {
            [] if !written.rules(side).is_empty() => self.ordered_policy(walk),
            [] => vec![format!("{name} selects {subject} and has no {side} rule, so it allows nothing.")],
            [clause] => vec![format!("{name} selects {subject} and {clause}.")],
            clauses => {
                let count = counted(clauses.len() as u64, &format!("{side} rule"));
                let each = clauses.iter().zip(1..).take(MAX_EXPLAINED);
                let each = each.map(|(clause, number)| format!("Rule {number} of {} {clause}.", name.name));
                [format!("{name} selects {subject}, and none of its {count} matches.")]
                    .into_iter()
                    .chain(each)
                    .collect()
            }
        }
    }

    fn ordered_policy(&self, walk: &PolicyWalk<'_>) -> Vec<String> {
        let (side, policy) = (self.node.side, walk.policy);
        let selects = format!("The {}{} selects {}", policy.id, position(policy), self.subject());
        match (&policy.problem, walk.rules.as_slice()) {
            (Some(problem), _) => vec![format!("The {} {problem}.", policy.id)],
            (None, []) => vec![format!("{selects} and has no {side} rule.")],
            (None, rules) => {
                let shown = rules.iter().skip(rules.len().saturating_sub(MAX_EXPLAINED));
                [format!("{selects}.")].into_iter().chain(shown.map(|rule| self.rule(rule))).collect()
            }
        }
    }

    fn rule(&self, walk: &RuleWalk<'_>) -> String {
        let verb = match walk.rule.action {
            Action::Allow => "allows",
            Action::Deny => "denies",
            Action::Pass => "passes",
            Action::Log => "only logs",
        };
        let outcome = match walk.rule.action {
            _ if !walk.misses.is_empty() => format!("; {}", self.packet.misses(walk)),
            Action::Pass => ", so the packet goes on to the next tier".to_owned(),
            Action::Deny if !walk.rule.conditions.is_empty() => ", and that matches".to_owned(),
            _ => String::new(),
        };
        let names_protocol = |condition: &Condition| {
            matches!(condition, Condition::Protocol { negated: false, .. } | Condition::IpVersion(_))
        };
        let noun = if walk.rule.conditions.first().is_none_or(names_protocol) { "" } else { "traffic " };
        format!("Its rule {} {verb} {noun}{}{outcome}.", walk.number, walk.rule)
    }
}

/// As in ` (tier security, order 10)`.
fn position(policy: &Policy) -> String {
    let is_calicos = matches!(policy.id.kind, Kind::Calico | Kind::Global);
    let has_tier = (is_calicos && policy.tier != DEFAULT_TIER) || policy.id.kind == Kind::Cluster;
    let order = match (policy.order, is_calicos) {
        (Some(order), true) => Some(format!("order {order}")),
        (Some(priority), false) => Some(format!("priority {priority}")),
        (None, true) => Some("no order, so last".to_owned()),
        (None, false) => None,
    };
    let parts: Vec<_> = has_tier.then(|| format!("tier {}", policy.tier)).into_iter().chain(order).collect();
    if parts.is_empty() { String::new() } else { format!(" ({})", parts.join(", ")) }
}

fn passes_by_default(tier: &TierWalk<'_>, check: &Check<'_>) -> Option<String> {
    let has_decided = matches!(check.decision, Decision::EndOfTier(name) if name == tier.tier);
    let mut rules = tier.policies.iter().flat_map(|policy| &policy.rules);
    let has_match = rules.any(|walk| walk.misses.is_empty() && walk.rule.action != Action::Log);
    (!has_decided && !has_match)
        .then(|| format!("The tier {} passes on what none of its rules decides.", tier.tier))
}
