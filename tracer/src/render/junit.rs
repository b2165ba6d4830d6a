//! JUnit XML for a CI server: one test case for each client and target.

use std::collections::BTreeMap;
use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::digest::{Digest, Kind};
use super::{clean, text, words};
use crate::diagnose::{Outcome, Report};
use crate::prose::counted;

/// How many of a case's kinds of flow its description explains.
const EXPLAINED: usize = 4;

pub fn write(digest: &Digest, report: &Report, out: &mut impl Write) -> io::Result<()> {
    let mut suite = TestSuite::new("podpath");
    let mut pairs: BTreeMap<_, Vec<&Kind>> = BTreeMap::new();
    for (fate, kinds) in digest.fates() {
        for &kind in &kinds {
            pairs.entry((words::target(&kind.flow), words::client(&kind.flow))).or_default().push(kind);
        }
        if let Some(verdict) = kinds.first().map(|kind| &kind.flow.verdict).filter(|_| fate.unlisted > 0) {
            let name = format!("{} {}", counted(fate.unlisted, "more flow"), words::fate(verdict));
            suite.add_test_case(TestCase::new(&*clean(&name), status(verdict.outcome)));
        }
    }
    for ((target, client), kinds) in &pairs {
        let mut case = TestCase::new(&*clean(&format!("{client} → {target}")), graded(digest, kinds)?);
        case.set_classname(&*clean(target));
        suite.add_test_case(case);
    }
    if digest.total() == 0 {
        let mut status = status(Outcome::Unknown);
        status.set_message("No flow matched, so there is no verdict.");
        status.set_description(&*clean(&words::watched(&report.nodes).join(" ")));
        suite.add_test_case(TestCase::new("some flow matches", status));
    }
    if !report.warnings.is_empty() {
        suite.set_system_err(report.warnings.iter().map(|it| clean(it)).collect::<Vec<_>>().join("\n"));
    }
    let mut junit = quick_junit::Report::new("podpath");
    junit.add_test_suite(suite);
    junit.serialize(out).map_err(io::Error::other)
}

/// What is unknown is an error, for a CI server takes a skipped test for a pass.
fn status(outcome: Outcome) -> TestCaseStatus {
    match outcome {
        Outcome::Delivered => TestCaseStatus::success(),
        Outcome::Unknown => TestCaseStatus::non_success(NonSuccessKind::Error),
        _ => TestCaseStatus::non_success(NonSuccessKind::Failure),
    }
}

/// `kinds` have the failures first.
fn graded(digest: &Digest, kinds: &[&Kind]) -> io::Result<TestCaseStatus> {
    let faulty: Vec<_> =
        kinds.iter().filter(|kind| kind.flow.verdict.outcome != Outcome::Delivered).collect();
    let Some(worst) = faulty.first().map(|kind| &kind.flow.verdict) else {
        return Ok(TestCaseStatus::success());
    };
    let explained = faulty.iter().take(EXPLAINED).map(|kind| text::quoted(digest, kind));
    let mut status = status(worst.outcome);
    status.set_type(words::outcome(worst.outcome)).set_message(&*clean(&worst.summary));
    status.set_description(explained.collect::<io::Result<Vec<_>>>()?.join("\n"));
    Ok(status)
}
