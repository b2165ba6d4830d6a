//! The part that the chains of pods and of host endpoints share: tiers of policies, and then profiles.

use super::rule::Action::{self, Drop, NoTrack, Return};
use super::rule::Match::{self, MarkClear, MarkSet};
use super::rule::Rule;
use super::{ACCEPT, Felix, PASS, short_hash};
use crate::Calico;
use crate::model::Labels;
use crate::rules::policy::{Direction, Policy, Stage, Tier};

/// Which policies a chain jumps to.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub table: &'static str,
    pub labels: &'a Labels,
    pub direction: Direction,
    pub stage: Stage,
    /// It is a host endpoint's chain for traffic that the node forwards.
    pub is_forward: bool,
}

impl Scope<'_> {
    /// The policy is on this endpoint at this stage, in either direction.
    pub fn has(&self, policy: &Policy) -> bool {
        policy.stage == self.stage
            && (policy.applies_on_forward || !self.is_forward)
            && policy.selector.matches(self.labels)
    }
}

impl Felix<'_> {
    pub(super) fn clear_verdict(&self) -> Rule {
        Action::clear(if self.since(Calico::V3_28) { ACCEPT | PASS } else { ACCEPT }).always()
    }

    pub(super) fn tier_rules(&mut self, scope: Scope) -> Vec<Rule> {
        self.tiers.iter().flat_map(|tier| self.tier(tier, scope)).collect()
    }

    /// The jumps to a tier's policies, and the drop for what none of them decides.
    fn tier(&mut self, tier: &Tier, scope: Scope) -> Vec<Rule> {
        let governing = |policy: &&Policy| scope.has(policy) && policy.rules(scope.direction).is_some();
        let policies: Vec<_> = tier.policies.iter().filter(governing).collect();
        if policies.is_empty() {
            return Vec::new();
        }
        let mut rules = match self.cluster.calico {
            Calico::V3_27 => vec![Action::clear(PASS).always().note("Start of policies")],
            Calico::V3_28 => Vec::new(),
            _ => vec![Action::clear(PASS).always().note(&format!("Start of tier {}", tier.name))],
        };
        let grouping = self.since(Calico::V3_28);
        for group in policies.chunk_by(|a, b| grouping && a.selector == b.selector) {
            let Some(target) = self.group(scope, group) else { continue };
            rules.push(Action::Jump(target).when([MarkClear(PASS)]));
            rules.extend((scope.stage == Stage::Untracked).then(|| NoTrack.when([MarkSet(ACCEPT)])));
            rules.push(Return.when([MarkSet(ACCEPT)]).note("Return if policy accepted"));
        }
        if scope.stage == Stage::Normal && !tier.passes && policies.iter().any(|policy| !policy.is_staged) {
            let end = if self.since(Calico::V3_30) {
                format!("End of tier {}. ", tier.name)
            } else {
                String::new()
            };
            rules.push(Drop.when([MarkClear(PASS)]).note(&format!("{end}Drop if no policies passed packet")));
        }
        rules
    }

    /// The chain for policies that share a selector. Its name is opaque, so any hash serves.
    fn group(&mut self, scope: Scope, policies: &[&Policy]) -> Option<String> {
        let enforced = policies.iter().filter(|policy| !policy.is_staged);
        let mut chains: Vec<_> =
            enforced.map(|it| self.policy_chain(scope.table, it, scope.direction)).collect();
        if chains.len() < 2 {
            return chains.pop();
        }
        let name =
            format!("cali-{}-{:.20}", scope.direction.pick("gi", "go"), short_hash(&chains.join("\n")));
        let mut rules = Vec::new();
        for (index, chain) in chains.into_iter().enumerate() {
            if index > 0 && index % 5 == 0 {
                rules.push(Return.when([Match::MarkAny(ACCEPT | PASS)]).note("Return on verdict"));
            }
            rules.push(Action::Jump(chain).when((index % 5 != 0).then_some(MarkClear(ACCEPT | PASS))));
        }
        self.chain(scope.table, &name, rules);
        Some(name)
    }

    /// A service account's profile has no rules, and the others allow everything.
    pub(super) fn profile_rules(&mut self, scope: Scope, profiles: &[String]) -> Vec<Rule> {
        let mut rules = Vec::new();
        for profile in profiles {
            let chain = self.chain_name(scope.direction.pick("cali-pri-", "cali-pro-"), profile);
            let allow = [Action::set(ACCEPT).always(), Return.when([MarkSet(ACCEPT)])];
            let body = if profile.starts_with("ksa.") { Vec::new() } else { allow.into() };
            self.named_chain(
                scope.table,
                &chain,
                &format!("Profile {profile} {}", scope.direction.name()),
                body,
            );
            rules.push(Action::Jump(chain).always());
            rules.push(Return.when([MarkSet(ACCEPT)]).note("Return if profile accepted"));
        }
        rules.push(Drop.always().note("Drop if no profiles matched"));
        rules
    }
}
