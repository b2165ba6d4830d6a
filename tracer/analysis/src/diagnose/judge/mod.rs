//! A flow's verdict: its outcome by how far it got, its cause by what `causes` find, and no more than that.

pub mod captured;
mod degraded;
mod delivered;
mod failed;
mod reset;
mod unclear;
mod unknown;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::causes::application;
use super::context::{Context, Moment};
use super::progress::{self, ANSWER_TIMEOUT, Failure, Observed, Progress, Silence};
use super::timing::Timing;
use super::transit::Transits;
use super::{Cause, Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate, Flow, RecordedNode, Step, Trail};
use crate::{Finding, Location};
use podpath_recording::Time;

/// A packet that is still under way this soon before a recording ends was cut off by that end.
const LAST_MOMENT: Duration = Duration::from_millis(100);

pub struct Judgement<'a> {
    pub verdict: Verdict,
    /// One request and then one reply, as far as there are any. Where a packet failed, it is one of them.
    pub trails: [Option<Trail<'a>>; 2],
}

/// None where too little of the flow was recorded to say anything: its first or its last moment only.
pub fn judge<'a>(
    context: Context<'a>,
    flow: &'a Flow<'a>,
    transits: &'a Transits<'a>,
    timing: &Timing,
) -> Option<Judgement<'a>> {
    let mut judgement = by_progress(context, flow, transits, timing)?;
    let state = |location: &Location| {
        let node = context.nodes.iter().find(|node| location.node_name() == Some(&node.name))?;
        node.full_before(node.netns, node.until).map(Arc::as_ref)
    };
    let Verdict { fix, degraded, .. } = &mut judgement.verdict;
    let fixes = fix.iter_mut().chain(degraded.iter_mut().filter_map(|degraded| degraded.fix.as_mut()));
    fixes.for_each(|fix| fix.fit_to_nodes(&state));
    Some(judgement)
}

fn by_progress<'a>(
    context: Context<'a>,
    flow: &'a Flow<'a>,
    transits: &'a Transits<'a>,
    timing: &Timing,
) -> Option<Judgement<'a>> {
    let confirm = |failure: &Failure<'_>| {
        let verdict = failed::as_if_final(context, flow, failure);
        verdict.outcome.is_failure().then_some(verdict.cause.unwrap_or(Cause::Other))
    };
    let typical = |direction: Direction| Trail::typical(flow, direction);
    let both = || [Direction::Request, Direction::Reply].map(typical);
    match progress::assess(Observed { context, flow, transits, confirm: &confirm }) {
        Progress::Remnant => None,
        Progress::Delivered(delivery) => {
            let trails = both();
            let degraded = degraded::find(context, flow, transits, timing, delivery.setback.as_ref());
            let mut verdict = delivered::verdict(context, flow, &delivery, &trails);
            // The summary stands alone, and already tells of a setback.
            if let Some(degraded) = degraded.as_ref().filter(|_| delivery.setback.is_none()) {
                verdict.summary += &format!(" {}", degraded.summary);
            }
            verdict.degraded = degraded.map(Box::new);
            Some(Judgement { verdict, trails })
        }
        Progress::Failed(failure) => {
            let verdict = failed::verdict(context, flow, &failure);
            if verdict.outcome == Outcome::Unknown
                && verdict.cause.is_none()
                && is_cut_off(flow, &failure.trail)
            {
                return None;
            }
            let trails = match failure.direction {
                Direction::Request => [Some(failure.trail), failure.refusal],
                Direction::Reply => [typical(Direction::Request), Some(failure.trail)],
            };
            Some(Judgement { verdict, trails })
        }
        Progress::Reset(reset) => {
            let verdict = reset::verdict(context, flow, &reset);
            Some(Judgement {
                verdict,
                trails: [reset.request.or_else(|| typical(Direction::Request)), Some(reset.trail)],
            })
        }
        Progress::Silent { trail, silence: Silence::NoDatagram, .. } if is_cut_off(flow, &trail) => None,
        Progress::Silent { trail, waited, silence } => {
            let verdict = unanswered(context, flow, &trail, waited, silence);
            Some(Judgement { verdict, trails: [Some(trail), typical(Direction::Reply)] })
        }
        Progress::Unclear(doubt) => {
            let trails = both();
            Some(Judgement { verdict: unclear::verdict(context, flow, doubt, trails[0].as_ref()), trails })
        }
    }
}

fn is_cut_off(flow: &Flow<'_>, trail: &Trail<'_>) -> bool {
    let last = trail.last_hop();
    flow.node(last.step.node).until.since(last.since) < LAST_MOMENT
}

/// Whether the node may have failed to record what became of the trail's packet in that period.
fn may_lack_events(node: &RecordedNode, trail: &Trail<'_>, period: Range<Time>, margin: Duration) -> bool {
    node.lost_during(period.start, period.end, margin) || node.may_hide_drops(trail.last_hop())
}

fn unanswered(
    context: Context<'_>,
    flow: &Flow<'_>,
    trail: &Trail<'_>,
    waited: Duration,
    silence: Silence,
) -> Verdict {
    let (last, node) = (trail.last(), flow.node(trail.last().node));
    let watched = trail.fate != Fate::Arrived || node.until.since(trail.last_hop().since) >= ANSWER_TIMEOUT;
    let wait = last.event.time..last.event.time.plus(waited);
    let is_early = silence == Silence::NoDatagram && (waited < ANSWER_TIMEOUT || !watched);
    if is_early || may_lack_events(node, trail, wait, Duration::ZERO) {
        let summary = format!(
            "{} reached {}, and the recording does not show whether it was answered.",
            subject(flow, Direction::Request),
            node.name
        );
        return Verdict {
            node: Some(node.name.clone()),
            ..Verdict::new(Outcome::Unknown, Evidence::Observed, summary)
        };
    }
    let finding = application::explain(flow, trail, waited, silence);
    let server = destination_node(context, flow, trail);
    let place = server.as_ref().map_or_else(String::new, |name| format!(" on {name}"));
    let summary =
        format!("{} went unanswered{place}{}.", subject(flow, Direction::Request), finding.what.suffix());
    Verdict { node: server, ..with_finding(Outcome::Unanswered, summary, finding) }
}

/// As in `The request to 10.43.0.10:53`.
fn subject(flow: &Flow<'_>, direction: Direction) -> String {
    let server = words::destination(flow.tuple());
    match direction {
        Direction::Request => format!("The request to {server}"),
        Direction::Reply => format!("The reply from {server}"),
    }
}

fn moment(step: &Step) -> Moment {
    Moment(step.node, step.event.time)
}

/// The node that the trail's packet was for.
fn destination_node(context: Context<'_>, flow: &Flow<'_>, trail: &Trail<'_>) -> Option<String> {
    let last = trail.last();
    match trail.fate {
        Fate::Arrived => Some(flow.node(last.node).name.clone()),
        _ => context.node_name(last.packet.own_tuple().dst, moment(last)),
    }
}

fn with_finding(outcome: Outcome, summary: String, finding: Finding) -> Verdict {
    let clause = outcome.is_failure().then_some(finding.what);

    let (rule, steps) = finding.rules.culprit.map(|ending| (ending.rule, ending.steps)).unwrap_or_default();
    Verdict {
        cause: Some(finding.cause),
        why: finding.why,
        fix: finding.fix,
        mtu: finding.mtu,
        clause,
        rule,
        steps: steps.into(),
        candidates: finding.rules.candidates,
        policies: finding.rules.policies,
        decided_by: finding.rules.decided_by,
        policy_fix: finding.rules.policy_fix,
        ..Verdict::new(outcome, finding.evidence, summary)
    }
}
