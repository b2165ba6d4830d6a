//! A rule dropped the packet for its mark. The cause is the rule that set the mark.

use super::{Setter, Suspects, edits};
use crate::diagnose::Cause;
use crate::diagnose::steering::owner::{self, RuleOwner};
use crate::diagnose::steering::passage::Passage;
use crate::policy::{self, DropContext};
use crate::{Clause, Finding, Fix};
use podpath_netfilter::{Ending, Query, RuleRef};
use podpath_recording::Mark;

pub fn dropped_by_mark(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let symptom = suspects.symptom.filter(|symptom| symptom.cause == Cause::Firewall)?;
    let (ending, passage) = (symptom.rules.culprit.as_ref()?, suspects.passages.last()?);
    let mark = passage.dropped.map(|step| step.event.mark).filter(|mark| mark.0 != 0)?;
    let dropper = passage.ruleset()?.steering_rule(&ending.steps)?;
    let bits = Some(Mark(mark.0 & dropper.tested_mark.0)).filter(|bits| bits.0 != 0)?;
    let dropped_by = RuleOwner::of(&dropper.rule);
    if dropped_by.is_some_and(RuleOwner::keeps_state_in_marks)
        || is_dropped_without(passage, bits, &dropper.rule)
    {
        return None;
    }
    let setter = suspects.setter(passage, bits, |_| true);
    let mut finding = symptom.clone();
    finding.why.insert(0, suspects.origin_of(bits, setter.as_ref()));
    let Some(setter) = setter else { return Some(finding) };
    let deciding = owner::deciding(&setter.write.by);
    finding.what = Clause::Statement(format!(
        "{} set the mark {bits}, which {} drops",
        owner::name(deciding),
        owner::name(&dropper.rule)
    ));
    finding.why[0] = "The dropping rule goes only by the mark, so the rule that set it decided.".to_owned();
    if setter.write.is_copy {
        finding.why.insert(1, suspects.origin_of(bits, Some(&setter)));
    }
    Some(match RuleOwner::of(&setter.write.by.rule) {
        Some(RuleOwner::KubeProxy) if dropped_by == Some(RuleOwner::KubeProxy) => {
            by_kube_proxy(suspects, finding, ending, deciding)
        }
        Some(owner) => finding.because(format!(
            "If the dropping rule is not meant for {owner}'s mark, the two need different bits."
        )),
        None => match exemption(&setter) {
            Some(fix) => finding.fix(fix),
            None => finding,
        },
    })
}

/// Whether the same rule drops the packet if nothing sets these bits.
fn is_dropped_without(passage: &Passage<'_>, bits: Mark, dropper: &RuleRef) -> bool {
    let Some((rules, ruleset)) = passage.rules().zip(passage.ruleset()) else { return true };
    let setters = rules.marks.iter().filter(|write| !write.on_connection && write.bits.0 & bits.0 != 0);
    let without: Vec<RuleRef> = setters.map(|write| write.by.rule.clone()).collect();
    let query =
        Query { mark: Some(Mark(passage.first_mark.0 & !bits.0)), without: &without, ..passage.query() };
    let replay = ruleset.replay(&query);
    let rule =
        replay.certain().filter(|ending| ending.result.discards()).and_then(|ending| ending.rule.as_ref());
    rule.is_some_and(|rule| (&rule.chain, rule.index) == (&dropper.chain, dropper.index))
}

/// Leaving a nat chain early would skip the flow's translation too.
fn exemption(Setter { passage, write }: &Setter<'_, '_>) -> Option<Fix> {
    let rule = Some(&write.by.rule).filter(|rule| rule.table != "nat")?;
    let fix = edits::fix(passage.location(), edits::exempt(passage, rule))?;
    Some(fix.with_note("That keeps only this flow from being marked, until the rules are next loaded."))
}

/// Up to Kubernetes 1.24, kube-proxy only marks what it refuses, and the kubelet's chain drops it.
fn by_kube_proxy(
    suspects: &Suspects<'_, '_>,
    finding: Finding,
    ending: &Ending,
    deciding: &RuleRef,
) -> Finding {
    let case = suspects.case;
    let ruleset = suspects.passages.last().and_then(Passage::ruleset);
    let as_if_dropping = Ending { rule: Some(deciding.clone()), ..ending.clone() };
    let meaning = ruleset.and_then(|ruleset| {
        let context = DropContext::new(ruleset, &as_if_dropping, case.context.objects);
        policy::explain_drop(&DropContext { node: Some(&case.node.name), ..context })
    });
    match meaning.filter(|meaning| meaning.cause == Cause::NoEndpoints) {
        Some(meaning) => {
            let marked = crate::prose::sentence(&finding.what.statement());
            Finding { rules: finding.rules, evidence: finding.evidence, ..meaning }.because(marked)
        }
        None if deciding.chain.starts_with("KUBE-FW-") => finding.fix_advice(format!(
            "Add {} to the Service's loadBalancerSourceRanges.",
            ending.packet.tuple.src
        )),
        None => {
            finding.fix_advice("Check the Service that the marking rule's comment names, and its endpoints.")
        }
    }
}
