//! Grades a `podpath check`: what the clients saw, set against what the nodes recorded.
//!
//! Only the check's own connections count. The recordings explain a failure, and may find one that the client
//! could not see; they never turn a client's failure into a pass.

mod active;
mod answer;
mod baseline;
mod destination;
mod log;
mod passive;
mod reconcile;
mod result;
mod setup;
#[cfg(test)]
mod tests;
mod trial;
mod untested;

use serde::Serialize;

pub use self::baseline::{Baseline, Difference, DifferenceKind, RunSummary};
pub use self::destination::{AppProtocol, Destination, HttpCheck, Role, TargetObject, TlsCheck, Trust};
pub use self::log::{Attempt, Client, Defect, Expect, Log, MissingRecording};
pub use self::result::{Chain, ClientResult, ConnectOutcome, SeenCertificate, Step, Steps};
pub use self::trial::{Percentiles, Repeats, Trial};
use super::{Cause, Limits, Outcome, Report, Verdict};
use crate::doctor::{self, CheckFinding, Facts, Status};
use crate::kubernetes::Objects;
use crate::path::Direction;

/// Ordered from the worst to the best, so that `min` gives the grade of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Failed,
    #[default]
    Inconclusive,
    Passed,
}

impl Grade {
    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Inconclusive => "inconclusive",
            Self::Passed => "passed",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    pub target: String,
    pub result: Grade,
    pub expect: Expect,
    pub passive: bool,
    pub trials: Vec<Trial>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub defects: Vec<Defect>,
    /// What `doctor` found on the nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<CheckFinding>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_recorded: Vec<MissingRecording>,
    pub not_tested: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip)]
    pub by_name: bool,
}

/// Grades the check, and leaves in `report` only the flows that count. `nodes` are the recorded ones.
pub fn grade(mut log: Log, report: &mut Report, objects: &Objects, nodes: &[Facts], limits: Limits) -> Check {
    let (mut trials, mut others) = active::trials(&mut log, report, objects, limits);
    let mut grades = Vec::new();
    if log.passive {
        passive::select(&mut log, &mut others);
        trials.extend(passive::trials(&others, report.flows.len(), log.expect));
        // An active check says which connections a missing node cost. A passive one can't know.
        grades.extend((others.is_empty() || !log.absences.is_empty()).then_some(Grade::Inconclusive));
        report.flows.append(&mut others);
    } else if log.expect == Expect::Allowed {
        untested::note(&mut log);
    }
    let failed = others.iter().filter(|flow| flow.verdict.outcome.is_failure()).count();
    if failed > 0 {
        log.notes.push(format!(
            "Of the other traffic to these targets during the check, {failed} of {} flows failed. They are not the \
             check's own and do not count; --passive explains them.",
            others.len()
        ));
    }
    let findings = examine(&mut log, nodes, objects);
    let is_defective = (!log.defects.is_empty() || !findings.is_empty()) && log.expect == Expect::Allowed;
    let is_over_limit = limits.results(&report.flows, &report.paths).iter().any(|result| result.exceeded);
    grades.extend((is_defective || is_over_limit).then_some(Grade::Failed));
    Check {
        target: log.target,
        result: trials.iter().map(|trial| trial.result).chain(grades).min().unwrap_or_default(),
        expect: log.expect,
        passive: log.passive,
        trials,
        defects: log.defects,
        findings,
        not_recorded: log.absences,
        not_tested: log.not_tested,
        notes: log.notes,
        by_name: log.by_name,
    }
}

/// Runs `doctor` on the nodes that the check chose for it.
fn examine(log: &mut Log, nodes: &[Facts], objects: &Objects) -> Vec<CheckFinding> {
    let with_names =
        |facts: &Facts| Some(Facts { names: Some(log.examined.get(&facts.node)?.clone()), ..facts.clone() });
    let examined: Vec<Facts> = nodes.iter().filter_map(with_names).collect();
    if examined.is_empty() {
        return Vec::new();
    }
    let checkup = doctor::examine(&examined, objects, &[]);
    for check in checkup.checks.iter().filter(|check| check.status == Status::Unknown) {
        let why = check.summary.as_deref().unwrap_or_default();
        log.not_tested.push(format!("doctor's check {}: {}", check.name, why.trim_end_matches('.')));
    }
    if checkup.findings.is_empty() {
        log.notes.push(format!(
            "doctor found no fault on {}.",
            crate::prose::counted(examined.len() as u64, "node")
        ));
    }
    checkup.findings
}

fn judge(expect: Expect, ending: &ConnectOutcome, verdict: &Verdict) -> Grade {
    let by_rule = matches!(verdict.cause, Some(Cause::NetworkPolicy | Cause::Firewall));
    // Where the reply failed, the request had arrived.
    let arrived = verdict.outcome == Outcome::Delivered || verdict.direction == Some(Direction::Reply);
    match expect {
        Expect::Allowed if ending.is_failure() || verdict.outcome.is_failure() => Grade::Failed,
        Expect::Allowed if verdict.outcome == Outcome::Delivered => Grade::Passed,
        Expect::Denied if ending.got_through() || arrived => Grade::Failed,
        Expect::Denied if verdict.outcome == Outcome::Unanswered => Grade::Failed,
        Expect::Denied if verdict.outcome.is_failure() && by_rule => Grade::Passed,
        _ => Grade::Inconclusive,
    }
}
