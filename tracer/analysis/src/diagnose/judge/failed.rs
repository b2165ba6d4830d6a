//! The verdict on a packet that did not get through, or may not have.

use std::time::Duration;

use super::{destination_node, may_lack_events, moment, subject, unknown, with_finding};
use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::causes::{self, other};
use crate::diagnose::context::{Context, Moment};
use crate::diagnose::progress::{Failure, Persistence};
use crate::diagnose::steering::{Edge, next_node};
use crate::diagnose::transit::LOSS_MARGIN;
use crate::diagnose::{Cause, Evidence, KernelWords, Outcome, Verdict, trial, words};
use crate::path::{Fate, Flow, Trail};
use podpath_recording::Time;

/// A fault that strikes this long after a flow began gets its own time in the verdict.
const LATE: Duration = Duration::from_secs(2);

pub fn verdict(context: Context<'_>, flow: &Flow<'_>, failure: &Failure<'_>) -> Verdict {
    let case = Case::new(context, flow, failure);
    let mut finding = causes::find(&case);
    finding.iter_mut().for_each(|finding| trial::try_on_recordings(&case, finding));
    let verdict = conclude(case, finding, failure);
    let is_told = verdict.outcome == Outcome::Refused;
    if !verdict.outcome.is_failure() || is_told || failure.persistence >= needed_persistence(&verdict) {
        return verdict;
    }
    unknown::still_trying(flow, failure.direction, verdict)
}

/// TCP sends a packet again. How long it must have done so in vain depends on whether the cause strikes every time.
fn needed_persistence(verdict: &Verdict) -> Persistence {
    match verdict.cause {
        Some(Cause::PacketLoss | Cause::Queue | Cause::SocketBuffer | Cause::ConntrackClash) => {
            Persistence::Final
        }
        Some(Cause::TcpTimestamp) => Persistence::Repeated,
        Some(Cause::Mtu) if verdict.evidence == Evidence::Observed => Persistence::Brief,
        Some(Cause::Underlay | Cause::Middlebox | Cause::Mtu | Cause::ListenOverflow | Cause::Other) => {
            Persistence::Repeated
        }
        _ => Persistence::Brief,
    }
}

/// The verdict if the sender does not try again.
pub fn as_if_final(context: Context<'_>, flow: &Flow<'_>, failure: &Failure<'_>) -> Verdict {
    let case = Case::new(context, flow, failure);
    let finding = causes::find(&case);
    conclude(case, finding, failure)
}

fn conclude(case: Case<'_>, finding: Option<Finding>, failure: &Failure<'_>) -> Verdict {
    let direction = finding.as_ref().and_then(|finding| finding.direction).unwrap_or(failure.direction);
    let mut verdict = match (case.trail.fate, finding) {
        (_, finding) if failure.client_was_told() => refused(&case, finding),
        (Fate::Dropped, finding) => dropped(&case, finding.unwrap_or_else(|| other::explain(&case))),
        // The kernel did not say why it dropped the packet at its destination, and the node's state does.
        (Fate::Arrived, Some(finding)) if case.site.is_some() && finding.outcome.is_none() => {
            dropped(&case, finding)
        }
        (Fate::Left, finding) => match (case.never_arrived(), finding) {
            (Some(Ok(evidence)), Some(finding)) => lost(&case, finding, evidence),
            // No recording could show a packet arrive at an address that no host has.
            (_, Some(finding)) if finding.outcome == Some(Outcome::Lost) => {
                lost(&case, finding, Evidence::Inferred)
            }
            (Some(Err(reason)), finding) => unknown::beyond(&case, &reason, finding),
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
    let period = case.trail.last_hop().since..case.last.event.time;
    !may_lack_events(case.node, case.trail, period, LOSS_MARGIN)
}

/// As in `The request to 10.42.0.7:80, for node-b, was dropped on node-a by …`.
fn summary(case: &Case<'_>, finding: &Finding, verb: &str, node: &str) -> String {
    let direction = finding.direction.unwrap_or(case.direction);
    let meant_for = destination_node(case.context, case.flow, case.trail)
        .filter(|name| name != node && direction == case.direction);
    let meant_for = meant_for.map_or_else(String::new, |name| format!(", on its way to {name},"));
    let tunnel = case.last.packet.tunnel.filter(|_| !finding.names_tunnel);
    let wrapped =
        tunnel.map_or_else(String::new, |it| format!(" inside its tunnel packet ({})", words::tunnel(&it)));
    let pod = if case.in_pod() && node == case.node.name && finding.rules.culprit.is_none() {
        " in a pod"
    } else {
        ""
    };
    format!(
        "{}{meant_for} was {verb}{pod} on {node}{wrapped}{}.",
        subject(case.flow, direction),
        finding.what.suffix()
    )
}

fn dropped(case: &Case<'_>, finding: Finding) -> Verdict {
    let node = finding.node.clone().unwrap_or_else(|| case.node.name.clone());
    let outcome = finding.outcome.filter(|outcome| outcome.is_failure()).unwrap_or(Outcome::Dropped);
    let summary =
        summary(case, &finding, if outcome == Outcome::Refused { "refused" } else { "dropped" }, &node);
    let undelivered_error = case
        .refusal
        .filter(|_| outcome == Outcome::Dropped && case.is_answered_here())
        .and_then(|refusal| undelivered_error(case, refusal));
    Verdict { node: Some(node), ..with_finding(outcome, summary, finding.noting(undelivered_error)) }
}

/// Why the client waits although the packet was answered.
fn undelivered_error(case: &Case<'_>, refusal: &Trail<'_>) -> Option<String> {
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
        true => case.context.node_name(from, moment(answer)),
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
        if case.departure().is_some() {
            verdict.why.push("The refusal came from outside the recordings: a closed port or a firewall there, or on the way.".to_owned());
            verdict.edge = Edge::of(case).map(Box::new);
            verdict.why.extend(verdict.edge.as_deref().map(Edge::facts));
            let on_node = || Some(unknown::record_next(case, next_node(case)?));
            verdict.fix = verdict.edge.as_deref().map(Edge::after_refusal).or_else(on_node);
        }
        return Verdict { node: refuser, ..verdict };
    };
    // A refusal from between the nodes is placed at the last node that saw the packet.
    let node = finding.node.clone().unwrap_or_else(|| case.node.name.clone());
    let summary = match case.departure() {
        Some(_) if finding.node.is_none() => {
            let far = destination_node(case.context, case.flow, case.trail)
                .map_or_else(String::new, |name| format!(" for {name}"));
            format!(
                "{} left {node}{far} and was refused by {from}{}.",
                subject(case.flow, case.direction),
                finding.what.suffix()
            )
        }
        _ => summary(case, &finding, "refused", &node),
    };
    Verdict { node: Some(node), ..with_finding(Outcome::Refused, summary, finding.because(told)) }
}

fn lost(case: &Case<'_>, mut finding: Finding, absence: Evidence) -> Verdict {
    let near = &case.node.name;
    let far = destination_node(case.context, case.flow, case.trail)
        .or_else(|| Some(case.departure()?.far()?.name().to_owned()));
    let far = far.filter(|far| far != near).unwrap_or_else(|| "its pod".to_owned());
    let tunnel = case.last.packet.tunnel.filter(|_| !finding.names_tunnel);
    let wrapped = tunnel.map_or_else(String::new, |it| format!(" in {}", words::tunnel(&it)));
    let summary = format!(
        "{} left {near}{wrapped} and never reached {far}{}.",
        subject(case.flow, case.direction),
        finding.what.suffix()
    );
    finding.evidence = finding.evidence.max(absence);
    let assumed = clock_assumption(case);
    let node = finding.node.clone().unwrap_or_else(|| near.clone());
    Verdict { node: Some(node), ..with_finding(Outcome::Lost, summary, finding.noting(assumed)) }
}

/// Where only the wall clocks say that the far node was recording: by how much they may be wrong.
fn clock_assumption(case: &Case<'_>) -> Option<String> {
    let far =
        case.departure()?.far().filter(|far| !case.context.clocks.are_linked(case.last.node, far.id))?;
    let tolerance = |time: Time| {
        let time = case.context.at(far.id, Moment(case.last.node, time)).time;
        time.since(far.node.header.ready).min(far.node.until.since(time))
    };
    let tolerance = tolerance(case.trail.last_hop().since).max(tolerance(case.last.event.time));
    // Rounded down, so that similar flows get the same words.
    let tolerance = [1000, 100, 10].into_iter().find(|&limit| tolerance.as_millis() >= limit).unwrap_or(1);
    Some(format!(
        "The recordings of {} and {} have no packet in common. They ran at the same time if the nodes' clocks agree to within {}.",
        case.node.name,
        far.name(),
        if tolerance == 1000 { "1 s".to_owned() } else { format!("{tolerance} ms") }
    ))
}

/// How much of the flow the fault hit, and when.
fn circumstances(case: &Case<'_>, failure: &Failure<'_>) -> impl Iterator<Item = String> {
    let share = failure.tally.filter(|&(failed, all)| failed < all);
    let share = share.map(|(failed, all)| {
        format!("It affected {failed} of this flow's {all} recorded datagrams in that direction.")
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
