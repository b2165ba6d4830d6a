//! The verdict on a packet that did not get through, or may not have.

use std::time::Duration;

use super::{destination_node, moment, subject, unknown, with_finding};
use crate::diagnose::case::Case;
use crate::diagnose::causes::{self, other};
use crate::diagnose::crossing::LOSS_MARGIN;
use crate::diagnose::finding::Finding;
use crate::diagnose::progress::Failure;
use crate::diagnose::scene::Scene;
use crate::diagnose::{Evidence, KernelWords, Outcome, Verdict, words};
use crate::path::{Fate, Flow, Trail};

/// A fault that strikes this long after a flow began gets its own time in the verdict.
const LATE: Duration = Duration::from_secs(2);

pub fn verdict(scene: Scene<'_>, flow: &Flow<'_>, failure: &Failure<'_>) -> Verdict {
    let case = Case::new(scene, flow, failure);
    let finding = causes::find(&case);
    let direction = finding.as_ref().and_then(|finding| finding.direction).unwrap_or(failure.direction);
    let mut verdict = match (case.trail.fate, finding) {
        (_, finding) if failure.client_was_told() => refused(&case, finding),
        (Fate::Dropped, finding) => dropped(&case, finding.unwrap_or_else(|| other::explain(&case))),
        // The kernel did not say why it freed the packet at its destination, and the node's state does.
        (Fate::Arrived, Some(finding)) if case.site.is_some() && finding.outcome.is_none() => {
            dropped(&case, finding)
        }
        (Fate::Left, finding) => match (case.never_arrived(), finding) {
            (Some(Ok(evidence)), Some(finding)) => lost(&case, finding, evidence),
            (Some(Err(doubt)), finding) => unknown::beyond(&case, &doubt, finding),
            (_, finding) => unknown::within(&case, finding),
        },
        // These causes rest on what did not happen next, which lost events could hide.
        (_, Some(finding)) if finding.outcome.is_some_and(Outcome::is_failure) && is_complete(&case) => {
            dropped(&case, finding)
        }
        (_, finding) => unknown::within(&case, finding),
    };
    verdict.direction = Some(direction);
    verdict.kernel = case
        .site
        .filter(|site| !site.is_unnamed())
        .map(|site| KernelWords { function: site.function.clone(), reason: site.reason.clone() });
    if verdict.outcome.is_failure() {
        verdict.why.extend(circumstances(&case, failure));
    }
    verdict
}

pub fn is_complete(case: &Case<'_>) -> bool {
    !case.node.lost_during(case.trail.last_hop().since, case.last.event.time, LOSS_MARGIN)
        && !case.node.may_hide_drops(case.trail.last_hop())
}

/// As in `The request to 10.42.0.7:80, for node-b, was dropped on node-a by …`.
fn summary(case: &Case<'_>, finding: &Finding, verb: &str, node: &str) -> String {
    let direction = finding.direction.unwrap_or(case.direction);
    let meant_for = destination_node(case.scene, case.flow, case.trail)
        .filter(|name| name != node && direction == case.direction);
    let meant_for = meant_for.map_or_else(String::new, |name| format!(", on its way to {name},"));
    let wrapped = case.last.packet.tunnel.map_or_else(String::new, |tunnel| {
        let port = tunnel.vni.map(|_| format!("UDP {}", tunnel.outer.dport));
        match port.is_some_and(|port| finding.what.contains(&port)) {
            true => String::new(),
            false => format!(" inside its tunnel packet ({})", words::tunnel(&tunnel)),
        }
    });
    let pod = if case.in_pod() && node == case.node.name && finding.rules.culprit.is_none() {
        " in a pod"
    } else {
        ""
    };
    format!(
        "{}{meant_for} was {verb}{pod} on {node}{wrapped}{}.",
        subject(case.flow, direction),
        finding.clause()
    )
}

fn dropped(case: &Case<'_>, finding: Finding) -> Verdict {
    let node = finding.node.clone().unwrap_or_else(|| case.node.name.clone());
    let outcome = finding.outcome.filter(|outcome| outcome.is_failure()).unwrap_or(Outcome::Dropped);
    let summary =
        summary(case, &finding, if outcome == Outcome::Refused { "refused" } else { "dropped" }, &node);
    let untold = case
        .refusal
        .filter(|_| outcome == Outcome::Dropped && case.is_answered_here())
        .and_then(|refusal| untold(case, refusal));
    Verdict { node: Some(node), ..with_finding(outcome, summary, finding.noting(untold)) }
}

/// Why the client waits although the packet was answered.
fn untold(case: &Case<'_>, refusal: &Trail<'_>) -> Option<String> {
    let answer = &refusal.first().packet;
    if answer.error().is_some_and(|error| error.about_tunnel) {
        return Some(format!("The answer, {answer}, is about the tunnel packet, so the client is not told."));
    }
    let node = &case.flow.node(refusal.last().node).name;
    (refusal.fate == Fate::Dropped)
        .then(|| format!("The answer, {answer}, is itself dropped on {node}, so the sender is not told."))
}

fn refused(case: &Case<'_>, finding: Option<Finding>) -> Verdict {
    let answer = case.refusal.map_or(case.last, Trail::first);
    let (from, said) = (answer.packet.own_tuple().src, &answer.packet);
    let told = format!(
        "The client got {}.",
        if said.is_reset() { "a TCP reset".to_owned() } else { said.to_string() }
    );
    let refuser = match case.flow.enters(answer) {
        true => case.scene.node_name(from, moment(answer)),
        false => Some(case.flow.node(answer.node).name.clone()),
    };
    let finding = finding.or_else(|| (case.trail.fate == Fate::Dropped).then(|| other::explain(case)));
    let Some(finding) = finding else {
        let summary = format!(
            "{} was refused by {}, with {said}.",
            subject(case.flow, case.direction),
            case.label(from)
        );
        let mut verdict = Verdict::new(Outcome::Refused, Evidence::Observed, summary);
        if let Some(crossing) = case.departure() {
            verdict.why.push("The refusal came from outside the recordings: a closed port or a firewall there, or on the way.".to_owned());
            verdict.fix = Some(unknown::record_next(case, crossing.next_address()));
        }
        return Verdict { node: refuser, ..verdict };
    };
    // A refusal from between the nodes is placed at the last node that saw the packet.
    let node = finding.node.clone().unwrap_or_else(|| case.node.name.clone());
    let summary = match case.departure() {
        Some(_) if finding.node.is_none() => {
            let far = destination_node(case.scene, case.flow, case.trail)
                .map_or_else(String::new, |name| format!(" for {name}"));
            format!(
                "{} left {node}{far} and was refused by {from}{}.",
                subject(case.flow, case.direction),
                finding.clause()
            )
        }
        _ => summary(case, &finding, "refused", &node),
    };
    Verdict { node: Some(node), ..with_finding(Outcome::Refused, summary, finding.because(told)) }
}

fn lost(case: &Case<'_>, mut finding: Finding, absence: Evidence) -> Verdict {
    let near = &case.node.name;
    let far = destination_node(case.scene, case.flow, case.trail)
        .or_else(|| Some(case.departure()?.far()?.name().to_owned()));
    let far = far.filter(|far| far != near).unwrap_or_else(|| "its pod".to_owned());
    let tunnel = case
        .last
        .packet
        .tunnel
        .map(|tunnel| words::tunnel(&tunnel))
        .filter(|tunnel| !finding.what.contains(tunnel));
    let wrapped = tunnel.map_or_else(String::new, |tunnel| format!(" in {tunnel}"));
    let summary = format!(
        "{} left {near}{wrapped} and never reached {far}{}.",
        subject(case.flow, case.direction),
        finding.clause()
    );
    finding.evidence = finding.evidence.max(absence);
    let assumed = (absence == Evidence::Inferred)
        .then(|| format!("The recordings of {near} and {far} have no packet in common, so it is assumed that they ran at the same time."));
    let node = finding.node.clone().unwrap_or_else(|| near.clone());
    Verdict { node: Some(node), ..with_finding(Outcome::Lost, summary, finding.noting(assumed)) }
}

/// How much of the flow the fault hit, and when.
fn circumstances(case: &Case<'_>, failure: &Failure<'_>) -> impl Iterator<Item = String> {
    let share = failure.tally.filter(|&(failed, all)| failed < all);
    let share = share.map(|(failed, all)| {
        format!("It hit {failed} of this flow's {all} recorded datagrams in that direction.")
    });
    let struck = case.trail.last_hop().since;
    let began = case
        .flow
        .steps
        .iter()
        .find(|step| step.node == case.last.node)
        .map_or(struck, |step| step.event.time);
    let late = (struck.since(began) > LATE)
        .then(|| format!("This packet failed at {}.", words::time_of_day(case.node.wall(struck))));
    share.into_iter().chain(late)
}
