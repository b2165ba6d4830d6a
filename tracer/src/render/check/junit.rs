//! A check for a CI server: a suite for each group of connections, and a case for each connection.

use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{gaps, headline};
use crate::diagnose::Report;
use crate::diagnose::check::{Check, Grade, Trial};
use crate::render::digest::Digest;
use crate::render::{clean, text, words};

pub fn write(check: &Check, report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut trials: Vec<_> = check.trials.iter().collect();
    trials.sort_by_key(|trial| &trial.group);
    let mut junit = quick_junit::Report::new("podpath");
    for group in trials.chunk_by(|a, b| a.group == b.group) {
        let mut suite = TestSuite::new(&*clean(group.first().map_or("", |trial| &trial.group)));
        for trial in group {
            suite.add_test_case(case(trial, report)?);
        }
        junit.add_test_suite(suite);
    }

    // The whole may fail, or stay open, for reasons that no connection shows.
    let lines = |lines: Vec<String>| lines.iter().map(|line| clean(line)).collect::<Vec<_>>().join("\n");
    let mut whole = status(check.result);
    whole.set_message(&*clean(&headline(check))).set_description(lines(gaps(check).collect()));
    let mut suite = TestSuite::new("podpath check");
    suite.add_test_case(TestCase::new(&*clean(&check.target), whole));
    let not_tested = check.not_tested.iter().map(|what| format!("Not tested: {what}"));
    suite.set_system_out(lines(gaps(check).chain(check.notes.iter().cloned()).chain(not_tested).collect()));
    junit.add_test_suite(suite);
    junit.serialize(out).map_err(io::Error::other)
}

/// What is open is an error, for a CI server takes a skipped test for a pass.
fn status(grade: Grade) -> TestCaseStatus {
    match grade {
        Grade::Passed => TestCaseStatus::success(),
        Grade::Inconclusive => TestCaseStatus::non_success(NonSuccessKind::Error),
        Grade::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
    }
}

fn case(trial: &Trial, report: &Report) -> io::Result<TestCase> {
    let mut status = status(trial.result);
    status.set_message(&*clean(&trial.seen));
    if let Some(flow) =
        trial.flow.and_then(|place| report.flows.get(place)).filter(|_| trial.result != Grade::Passed)
    {
        let mut digest = Digest::new(1);
        digest.add(flow);
        for kind in digest.fates().into_iter().flat_map(|(_, kinds)| kinds) {
            status.set_description(text::quoted(&digest, kind)?);
        }
        status.set_type(words::outcome(flow.verdict.outcome)).set_message(&*clean(&flow.verdict.summary));
    }
    let target = format!("{} {}", trial.target, trial.address);
    let mut case = TestCase::new(&*clean(&format!("{} → {}", trial.client, target.trim_start())), status);
    case.set_classname(&*clean(&trial.group));
    Ok(case)
}
