//! A check for a CI server: a suite for each group of connections, and a case for each connection.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{gaps, heading, trial_status};
use crate::render::groups::FlowGroups;
use crate::render::junit::limit_case;
use crate::render::overview::Overview;
use crate::render::status::Status;
use crate::render::{baseline, clean, phrases, text};
use podpath_analysis::diagnose::Report;
use podpath_analysis::diagnose::check::{Check, Grade, Trial};

pub fn write(check: &Check, report: &Report, overview: &Overview, out: &mut impl Write) -> io::Result<()> {
    let mut trials: Vec<_> = check.trials.iter().collect();
    trials.sort_by_key(|trial| &trial.group);
    let mut junit = quick_junit::Report::new("podpath");
    for group in trials.chunk_by(|a, b| a.group == b.group) {
        let mut suite = TestSuite::new(&*clean(group.first().map_or("", |trial| &trial.group)));
        for trial in group {
            suite.add_test_case(case(trial, report, overview)?);
        }
        junit.add_test_suite(suite);
    }

    // The check may fail, or be inconclusive, for reasons that no connection shows.
    let lines = |lines: Vec<String>| lines.iter().map(|line| clean(line)).collect::<Vec<_>>().join("\n");
    let mut whole = status(check.result);
    whole
        .set_message(&*clean(&heading(check, report, overview).text))
        .set_description(lines(gaps(check).collect()));
    let mut suite = TestSuite::new("podpath check");
    suite.add_test_case(TestCase::new(&*clean(&check.target), whole));
    suite.add_test_cases(overview.limits.iter().map(limit_case));
    let not_tested = check.not_tested.iter().map(|what| format!("Not tested: {what}"));
    suite.set_system_out(lines(
        gaps(check)
            .chain(check.notes.iter().cloned())
            .chain(baseline::notes(report.baseline.as_ref()))
            .chain(not_tested)
            .collect(),
    ));
    junit.add_test_suite(suite);
    junit.serialize(out).map_err(io::Error::other)
}

/// An inconclusive result is an error, because a CI server counts a skipped test as passed.
fn status(grade: Grade) -> TestCaseStatus {
    match grade {
        Grade::Passed => TestCaseStatus::success(),
        Grade::Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
        Grade::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
    }
}

fn case(trial: &Trial, report: &Report, overview: &Overview) -> io::Result<TestCase> {
    let mut status = status(trial.result);
    status.set_message(&*clean(&trial.seen));
    let flow = trial.flow.and_then(|index| report.flows.get(index));
    let mut explanation = None;
    if let Some(flow) = flow.filter(|_| trial_status(trial, report) != Status::Healthy) {
        let mut groups = FlowGroups::new(1);
        groups.add(flow);
        for group in groups.by_verdict().into_iter().flat_map(|(_, members)| members) {
            explanation = Some(text::quoted(&groups, overview, group)?);
        }
        status.set_type(phrases::outcome(flow.verdict.outcome)).set_message(&*clean(&flow.verdict.summary));
    }
    let target = format!("{} {}", trial.target, trial.address);
    let mut case = TestCase::new(&*clean(&format!("{} → {}", trial.client, target.trim_start())), status);
    case.time = trial.ms.map(|time| std::time::Duration::from_secs_f64(time / 1e3));
    case.set_classname(&*clean(&trial.group));
    match explanation {
        // A case that passed has no description.
        Some(text) if trial.result == Grade::Passed => _ = case.set_system_out(text),
        Some(text) => _ = case.status.set_description(text),
        None => {}
    }
    Ok(case)
}
