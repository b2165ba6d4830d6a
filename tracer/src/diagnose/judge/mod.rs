//! A flow's verdict: its outcome by how far it got, its cause by what `causes` find, and no more than that.

mod delivered;
mod failed;
mod unknown;

use std::time::Duration;

use super::causes::application;
use super::finding::{Finding, Fix};
use super::progress::{self, Failure, PATIENCE, Progress};
use super::scene::{Moment, Scene};
use super::{Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate, Flow, Step, Trail};

/// A packet that is still under way this soon before a recording ends was cut off by that end.
const LAST_MOMENT: Duration = Duration::from_millis(100);

pub struct Judgement<'a> {
    pub verdict: Verdict,
    /// One request and then one reply, as far as there are any. Where a packet failed, it is one of them.
    pub trails: [Option<Trail<'a>>; 2],
}

/// None where too little of the flow was recorded to say anything: its first or its last moment only.
pub fn judge<'a>(scene: Scene<'a>, flow: &'a Flow<'a>) -> Option<Judgement<'a>> {
    let confirm = |failure: &Failure<'_>| failed::verdict(scene, flow, failure).outcome.is_failure();
    let typical = |direction: Direction| Trail::typical(flow, direction);
    match progress::assess(flow, &confirm) {
        Progress::Remnant => None,
        Progress::Delivered(delivery) => {
            let trails = [Direction::Request, Direction::Reply].map(typical);
            Some(Judgement { verdict: delivered::verdict(scene, flow, &delivery, &trails), trails })
        }
        Progress::Failed(failure) => {
            let verdict = failed::verdict(scene, flow, &failure);
            if verdict.outcome == Outcome::Unknown && is_cut_off(flow, &failure.trail) {
                return None;
            }
            let trails = match failure.direction {
                Direction::Request => [Some(failure.trail), failure.refusal],
                Direction::Reply => [typical(Direction::Request), Some(failure.trail)],
            };
            Some(Judgement { verdict, trails })
        }
        Progress::Silent { trail, .. } if is_cut_off(flow, &trail) => None,
        Progress::Silent { trail, waited, gave_up } => {
            let verdict = silence(scene, flow, &trail, waited, gave_up);
            Some(Judgement { verdict, trails: [Some(trail), typical(Direction::Reply)] })
        }
    }
}

fn is_cut_off(flow: &Flow<'_>, trail: &Trail<'_>) -> bool {
    let last = trail.last_hop();
    flow.node(last.step.node).until.since(last.since) < LAST_MOMENT
}

fn silence(scene: Scene<'_>, flow: &Flow<'_>, trail: &Trail<'_>, waited: Duration, gave_up: bool) -> Verdict {
    let (last, node) = (trail.last(), flow.node(trail.last().node));
    let watched = trail.fate != Fate::Arrived || node.until.since(trail.last_hop().since) >= PATIENCE;
    if waited < PATIENCE
        || !watched
        || node.lost_during(last.event.time, last.event.time.plus(waited), Duration::ZERO)
        || node.may_hide_drops(trail.last_hop())
    {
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
    let finding = application::explain(flow, trail, waited, gave_up);
    let server = destination_node(scene, flow, trail);
    let place = server.as_ref().map_or_else(String::new, |name| format!(" on {name}"));
    let summary = format!("{} went unanswered{place}: {}.", subject(flow, Direction::Request), finding.what);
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
fn destination_node(scene: Scene<'_>, flow: &Flow<'_>, trail: &Trail<'_>) -> Option<String> {
    let last = trail.last();
    match trail.fate {
        Fate::Arrived => Some(flow.node(last.node).name.clone()),
        _ => scene.node_name(last.packet.own_tuple().dst, moment(last)),
    }
}

fn with_finding(outcome: Outcome, summary: String, finding: Finding) -> Verdict {
    let clause = outcome.is_failure().then(|| finding.clause());
    let (fix, fix_node) = match finding.fix {
        Some(Fix::Command { node, line }) => (Some(line), Some(node)),
        Some(Fix::Advice(advice)) => (Some(advice), None),
        None => (None, None),
    };
    let (rule, steps) = finding.rules.culprit.map(|ending| (ending.rule, ending.steps)).unwrap_or_default();
    Verdict {
        cause: Some(finding.cause),
        why: finding.why,
        fix,
        fix_node,
        fix_note: finding.fix_note,
        clause,
        rule,
        steps: steps.into(),
        candidates: finding.rules.candidates,
        policies: finding.rules.policies,
        admit: finding.rules.admit,
        ..Verdict::new(outcome, finding.evidence, summary)
    }
}
