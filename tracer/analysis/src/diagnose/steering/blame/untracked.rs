//! A rule exempted the flow from connection tracking with NOTRACK. NAT then skips it, and its reply belongs to no connection.

use super::{Suspects, edits};
use crate::diagnose::steering::owner::{self, RuleOwner};
use crate::diagnose::steering::passage::Passage;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Direction, Fate};
use crate::{Clause, Finding, Fix, prose};
use podpath_netfilter::{Action, Query, RuleRef};

/// The NOTRACK rules that a flow met in one namespace, the request's first.
struct Exemptions<'c, 'a>(Vec<(&'c Passage<'a>, &'c RuleRef)>);

/// `untracked`: the packet kept an address that NAT would have changed.
pub fn missed_nat(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    // A filter's drop would stand with NAT too.
    if suspects.symptom.is_some_and(|it| it.cause == Cause::NetworkPolicy) {
        return None;
    }
    let mut untracked =
        suspects.passages.iter().filter(|it| it.is_seen_untracked() && it.first.packet.tunnel.is_none());
    untracked.find_map(|passage| {
        let exemptions = Exemptions::of(suspects, passage)?;
        let missed = match suspects.case.direction {
            Direction::Request => missed_by_request(passage, exemptions.0.first()?.1)?,
            Direction::Reply => {
                let request = suspects.request_beside(passage).filter(|it| it.is_dnat() || it.is_snat())?;
                format!("did not translate it back for the client of {}", words::destination(request.before))
            }
        };
        let what = format!(
            "{} exempted it from connection tracking with NOTRACK, so {} {missed}",
            exemptions.names(),
            passage.place()
        );
        let finding = Finding::new(Cause::Untracked, Evidence::Replayed, what)
            .because("NAT works only on packets that conntrack tracks.")
            .noting(
                suspects
                    .symptom
                    .filter(|_| suspects.case.trail.fate == Fate::Dropped)
                    .map(|symptom| format!("After that, {}.", symptom.what.statement())),
            )
            .fix(exemptions.fix());
        Some(if suspects.case.trail.fate == Fate::Arrived { finding.dropped() } else { finding })
    })
}

fn missed_by_request(passage: &Passage<'_>, notrack: &RuleRef) -> Option<String> {
    let replay =
        passage.ruleset()?.replay(&Query { without: std::slice::from_ref(notrack), ..passage.open_query() });
    let all_have = |wanted: fn(&Action) -> bool| {
        let mut passed = replay.endings.iter().filter(|ending| !ending.result.discards()).peekable();
        passed.peek().is_some() && passed.all(|ending| ending.steps.iter().any(|step| wanted(&step.action)))
    };
    if all_have(|action| matches!(action, Action::Dnat(_))) {
        return Some(format!("did not translate {} to a backend", words::destination(passage.before)));
    }
    all_have(|action| matches!(action, Action::Snat(_))).then(|| "did not masquerade it".to_owned())
}

/// A rule that lets replies through by their state did not know this one.
pub fn dropped_as_new(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let causes = [Cause::NetworkPolicy, Cause::Firewall, Cause::ConntrackInvalid];
    let symptom = suspects
        .symptom
        .filter(|it| causes.contains(&it.cause) && suspects.case.direction == Direction::Reply)?;
    let passage = suspects.passages.last().filter(|it| it.first.packet.tunnel.is_none())?;
    // A reply that has its request's entry was dropped for another reason.
    if passage.dropped?.event.conntrack.is_some_and(|entry| entry.is_reply) {
        return None;
    }
    let exemptions = Exemptions::of(suspects, passage)?;
    // The symptom already names the doNotTrack policy.
    if RuleOwner::of(exemptions.0[0].1) == Some(RuleOwner::Calico) && !symptom.rules.policies.is_empty() {
        return None;
    }
    let without: Vec<RuleRef> = exemptions.0.iter().map(|&(_, rule)| rule.clone()).collect();
    if passage.ruleset()?.replay(&Query { without: &without, ..passage.query() }).result.discards() {
        return None;
    }
    let dropper = match (&symptom.what, &symptom.rules.culprit) {
        (Clause::By(what), _) if symptom.cause != Cause::ConntrackInvalid => what.clone(),
        (_, culprit) => culprit.as_ref()?.rule.as_ref()?.to_string(),
    };
    let why = vec![
        format!("On {}, {} exempted the flow from connection tracking.", passage.place(), exemptions.names()),
        "So the reply belongs to no connection, and the rule that accepts established connections misses it."
            .to_owned(),
    ];
    let what = Clause::By(format!("{dropper}, because NOTRACK hid that it is a reply"));
    Some(Finding { what, why, ..symptom.clone() }.fix(exemptions.fix()))
}

impl<'c, 'a> Exemptions<'c, 'a> {
    fn of(suspects: &Suspects<'c, 'a>, passage: &'c Passage<'a>) -> Option<Self> {
        let with_rule = |passage: &'c Passage<'a>| {
            let is_tracked = passage.exit().is_some_and(|step| !step.event.untracked);
            Some((passage, &passage.rules()?.notrack.as_ref().filter(|_| !is_tracked)?.rule))
        };
        let found: Vec<_> =
            suspects.request_beside(passage).into_iter().chain([passage]).filter_map(with_rule).collect();
        (!found.is_empty()).then_some(Self(found))
    }

    fn names(&self) -> String {
        let mut names: Vec<String> = self.0.iter().map(|(_, rule)| owner::name(rule)).collect();
        names.dedup();
        prose::list(&names, 2)
    }

    fn fix(&self) -> Fix {
        let (passage, rule) = self.0[0];
        let lasting = match RuleOwner::of(rule) {
            // Felix would undo a rule in its own chains.
            Some(RuleOwner::Calico) => {
                return Fix::advice(
                    "A doNotTrack policy needs a rule for each direction, and can't be used with NAT. Add the missing \
                     rule to that GlobalNetworkPolicy, or take doNotTrack out of it.",
                );
            }
            _ if passage.before.dport == 53 || passage.before.sport == 53 => {
                "NodeLocal DNSCache writes such rules. While it runs, allow its answers in the client's ingress policy. \
                 If it was removed, delete them."
            }
            _ => "For good, narrow or delete the NOTRACK rules where they are written.",
        };
        // The later rule first, so that an insertion does not move the other.
        let mut rules = self.0.clone();
        rules.sort_by_key(|(_, rule)| std::cmp::Reverse(rule.index));
        let exemptions: Option<Vec<_>> =
            rules.iter().map(|(passage, rule)| edits::exempt(passage, rule)).collect();
        match exemptions.and_then(|all| edits::fix(passage.location(), all)) {
            Some(fix) => fix.with_note(format!("That has only this client's flows tracked again. {lasting}")),
            None => Fix::advice(format!("Have conntrack track this flow in both directions. {lasting}")),
        }
    }
}
