//! Walks one endpoint's tiers, policies and rules, as Felix's chain for it does.

use podpath_recording::Proto;

use super::matching::Matcher;
use super::selection::Selected;
use super::{
    Check, Checkpoint, Decision, Dialect, Evaluator, Leg, Miss, Packet, Reach, Stage, Subject, Unknown,
};
use crate::kubernetes::calico::HostEndpoint;
use crate::kubernetes::policy::{Action, Policy, Rule};
use crate::policy::Side;

/// Felix's default failsafe ports, beside those of DHCP, SSH and DNS: BGP, etcd, Typha and the API server.
const FAILSAFE_TCP_PORTS: [u16; 7] = [179, 2379, 2380, 5473, 6443, 6666, 6667];

#[derive(Clone, Debug)]
pub struct TierWalk<'a> {
    pub tier: &'a str,
    pub policies: Vec<PolicyWalk<'a>>,
}

#[derive(Clone, Debug)]
pub struct PolicyWalk<'a> {
    pub policy: &'a Policy,
    /// Those that were tried. A staged policy's are not.
    pub rules: Vec<RuleWalk<'a>>,
}

#[derive(Clone, Debug)]
pub struct RuleWalk<'a> {
    /// Counts from 1.
    pub number: usize,
    pub rule: &'a Rule,
    /// Empty where it matched.
    pub misses: Vec<Miss<'a>>,
}

impl<'a> Evaluator<'a> {
    /// What one side of one endpoint does with a packet that reaches it with these addresses.
    pub fn check(&self, at: Checkpoint<'a>, packet: Packet) -> Check<'a> {
        let mut checks = self.dialects.iter().map(|&dialect| Walker::new(self, at, packet, dialect).check());
        let newest = checks.next().expect("there is always a dialect");
        let is_same = |older: Check<'_>| older.result == newest.result && older.accepts() == newest.accepts();
        match newest.result == Reach::Unknown || checks.all(is_same) {
            true => newest,
            false => Check { result: Reach::Unknown, unknown: Some(Unknown::Version), ..newest },
        }
    }

    /// Each tier, policy and rule that the check tried, up to the one that decided.
    pub fn walk(&self, check: &Check<'a>) -> Vec<TierWalk<'a>> {
        let mut walker = Walker::new(self, check.at, check.packet, self.dialects[0]);
        walker.trace = Some(Vec::new());
        walker.check();
        walker.trace.unwrap_or_default()
    }

    fn is_failsafe(&self, host: &HostEndpoint, at: Checkpoint<'_>, packet: Packet) -> bool {
        let remote = if at.side == Side::Ingress { packet.source } else { packet.destination };
        let is_listed = |side: Side, port: u16| {
            let configured = self.objects.policy_objects().felix_setting(&host.node, |felix| match side {
                Side::Ingress => felix.failsafe_inbound_host_ports.as_ref(),
                Side::Egress => felix.failsafe_outbound_host_ports.as_ref(),
            });
            let Some((listed, _)) = configured else { return is_default_failsafe(side, packet.proto, port) };
            listed.iter().any(|it| {
                (it.protocol.map_or(Proto::TCP, |protocol| protocol.0), it.port) == (packet.proto, port)
                    && it.net.is_none_or(|net| net.contains(&remote))
            })
        };
        // Untracked policy also sees replies, so there the other side's ports count as source ports.
        let other_side = if at.side == Side::Ingress { Side::Egress } else { Side::Ingress };
        match at.stage {
            Stage::Forward => false,
            Stage::Untracked if packet.source_port.is_some_and(|port| is_listed(other_side, port)) => true,
            _ => is_listed(at.side, packet.port),
        }
    }
}

fn is_default_failsafe(side: Side, proto: Proto, port: u16) -> bool {
    match (side, proto) {
        (_, Proto::TCP) => FAILSAFE_TCP_PORTS.contains(&port) || (side == Side::Ingress && port == 22),
        (Side::Ingress, Proto::UDP) => port == 68,
        (Side::Egress, Proto::UDP) => matches!(port, 53 | 67),
        _ => false,
    }
}

impl Check<'_> {
    /// Whether a rule of an early stage allowed the packet, which then skips the host endpoint's later stages.
    pub(super) fn accepts(&self) -> bool {
        self.at.stage.is_early() && matches!(self.decision, Decision::Rule { action: Action::Allow, .. })
    }
}

/// Takes a rule that is in doubt not to match, and notes what it would have done.
struct Walker<'e, 'a> {
    evaluator: &'e Evaluator<'a>,
    at: Checkpoint<'a>,
    packet: Packet,
    dialect: Dialect,
    may_allow: Option<Unknown<'a>>,
    may_deny: Option<Unknown<'a>>,
    /// In the current tier.
    may_pass: Option<Unknown<'a>>,
    trace: Option<Vec<TierWalk<'a>>>,
}

enum Step<'a> {
    Decided(Decision<'a>),
    Pass,
}

impl<'e, 'a> Walker<'e, 'a> {
    fn new(evaluator: &'e Evaluator<'a>, at: Checkpoint<'a>, packet: Packet, dialect: Dialect) -> Self {
        Self { evaluator, at, packet, dialect, may_allow: None, may_deny: None, may_pass: None, trace: None }
    }

    fn check(&mut self) -> Check<'a> {
        let (at, packet) = (self.at, self.packet);
        let decision = match at.host_endpoint() {
            Some(host) if self.evaluator.is_failsafe(host, at, packet) => Decision::Failsafe,
            _ => self.tiers(&self.evaluator.selected(at.subject, self.dialect)),
        };
        let mut check =
            Check { at, packet, leg: Leg::Request, result: Reach::Denied, decision, unknown: None };
        check.unknown = match decision.allows() {
            true if at.stage.is_early() && !check.accepts() => self.may_deny.or(self.may_allow),
            true => self.may_deny,
            false => self.may_allow,
        };
        check.result = match check.unknown {
            Some(_) => Reach::Unknown,
            None if decision.allows() => Reach::Allowed,
            None => Reach::Denied,
        };
        check
    }

    fn tiers(&mut self, selected: &[Selected<'a>]) -> Decision<'a> {
        let mut decided = None;
        // Once a tier has decided, the later ones are walked only because a Pass rule in it is in doubt.
        let mut reached_if = None;
        for tier in selected.chunk_by(|one, next| one.policy.tier == next.policy.tier) {
            let step = self.tier(tier, decided.is_none());
            let may_pass = self.may_pass.take();
            let Step::Decided(decision) = step else { continue };
            self.note(decision, reached_if);
            let first = *decided.get_or_insert(decision);
            if may_pass.is_none() {
                return first;
            }
            reached_if = may_pass;
        }
        let last = self.profiles();
        self.note(last, reached_if);
        decided.unwrap_or(last)
    }

    fn note(&mut self, decision: Decision<'a>, doubt: Option<Unknown<'a>>) {
        let possible = if decision.allows() { &mut self.may_allow } else { &mut self.may_deny };
        *possible = possible.or(doubt);
    }

    fn tier(&mut self, selected: &[Selected<'a>], is_traced: bool) -> Step<'a> {
        let at = self.at;
        let applying = || selected.iter().filter(|it| it.applies(at));
        let Some(first) = applying().next() else { return Step::Pass };
        let mut walks = Vec::new();
        let step = applying().find_map(|it| self.policy(it.policy, it.doubt, &mut walks));
        if let Some(trace) = self.trace.as_mut().filter(|_| is_traced) {
            trace.push(TierWalk { tier: &first.policy.tier, policies: walks });
        }
        if let Some(step) = step {
            return step;
        }
        let end = Decision::EndOfTier(&first.policy.tier);
        let isolating = applying().filter(|it| !it.policy.id.kind.is_staged() && !it.tier_passes);
        for selected in isolating.filter(|_| !at.stage.is_early()) {
            match selected.doubt {
                None => return Step::Decided(end),
                doubt => self.note(end, doubt),
            }
        }
        Step::Pass
    }

    fn policy(
        &mut self,
        policy: &'a Policy,
        doubt: Option<Unknown<'a>>,
        walks: &mut Vec<PolicyWalk<'a>>,
    ) -> Option<Step<'a>> {
        if self.trace.is_some() {
            walks.push(PolicyWalk { policy, rules: Vec::new() });
        }
        if policy.id.kind.is_staged() {
            return None;
        }
        if let Some(doubt @ (Unknown::Policy(_) | Unknown::Tier(_))) = doubt {
            self.may_do_anything(doubt);
            return None;
        }
        let matcher =
            Matcher { evaluator: self.evaluator, dialect: self.dialect, policy, packet: self.packet };
        for (rule, number) in policy.rules(self.at.side)?.iter().zip(1..) {
            if let Some(walk) = walks.last_mut() {
                walk.rules.push(RuleWalk { number, rule, misses: matcher.misses(&rule.conditions) });
            }
            let doubt = match matcher.meets_all(&rule.conditions) {
                Ok(false) => continue,
                meets => meets.err().or(doubt),
            };
            let decision = Decision::Rule { policy, number, action: rule.action };
            match (rule.action, doubt) {
                (Action::Log, _) => {}
                (_, Some(doubt)) if rule.has_unevaluated_field() => self.may_do_anything(doubt),
                (Action::Pass, None) => return Some(Step::Pass),
                (Action::Pass, Some(_)) => self.may_pass = self.may_pass.or(doubt),
                (_, None) => return Some(Step::Decided(decision)),
                (_, Some(_)) => self.note(decision, doubt),
            }
        }
        None
    }

    fn may_do_anything(&mut self, doubt: Unknown<'a>) {
        self.may_allow.get_or_insert(doubt);
        self.may_deny.get_or_insert(doubt);
    }

    /// A namespace's profile allows everything, so a pod is open.
    fn profiles(&mut self) -> Decision<'a> {
        let (Subject::Host(host), Stage::Normal) = (self.at.subject, self.at.stage) else {
            return Decision::Open;
        };
        for name in &host.profiles {
            if name == "projectcalico-default-allow" || name.starts_with("kns.") {
                return Decision::Open;
            }
            // Felix makes a profile that does not exist deny everything.
            let Some(profile) = self.evaluator.objects.policy_objects().profile(name) else { break };
            let doubt = profile.problem.as_ref().map(|_| Unknown::Policy(profile));
            if let Some(Step::Decided(decision)) = self.policy(profile, doubt, &mut Vec::new()) {
                return decision;
            }
        }
        Decision::NoProfile
    }
}
