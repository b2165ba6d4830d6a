//! JUnit XML for a CI server: one test case for each client and target.

use std::collections::BTreeMap;
use std::io::{self, Write};

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::groups::{FlowGroup, FlowGroups};
use super::overview::Overview;
use super::status::Status;
use super::{clean, phrases, text};
use podpath_analysis::diagnose::{LimitResult, Outcome, Report};
use podpath_analysis::prose::counted;

/// How many of a case's groups of flows its description explains.
const MAX_EXPLAINED: usize = 4;

pub fn write(
    groups: &FlowGroups,
    overview: &Overview,
    report: &Report,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut suite = TestSuite::new("podpath");
    let mut pairs: BTreeMap<_, Vec<&FlowGroup>> = BTreeMap::new();
    for (same_verdict, members) in groups.by_verdict() {
        for &group in &members {
            pairs
                .entry((phrases::target(&group.flow), phrases::client(&group.flow)))
                .or_default()
                .push(group);
        }
        if let Some(verdict) =
            members.first().map(|group| &group.flow.verdict).filter(|_| same_verdict.unlisted > 0)
        {
            let name =
                format!("{} {}", counted(same_verdict.unlisted, "more flow"), phrases::verdict(verdict));
            suite.add_test_case(TestCase::new(&*clean(&name), status(verdict.outcome)));
        }
    }
    for ((target, client), members) in &pairs {
        let mut case =
            TestCase::new(&*clean(&format!("{client} → {target}")), case_status(groups, overview, members)?);
        case.set_classname(&*clean(target));
        if let Some(degraded) = members.iter().find(|group| group.status() == Status::Degraded) {
            case.set_system_out(text::quoted(groups, overview, degraded)?);
        }
        suite.add_test_case(case);
    }
    suite.add_test_cases(overview.limits.iter().map(limit_case));
    if groups.total() == 0 {
        let mut status = status(Outcome::Unknown);
        status.set_message(phrases::sentence(phrases::NOTHING_MATCHED));
        status.set_description(&*clean(&phrases::watched(&report.nodes).join(" ")));
        suite.add_test_case(TestCase::new("some flow matches", status));
    }
    if !report.warnings.is_empty() {
        suite.set_system_err(report.warnings.iter().map(|it| clean(it)).collect::<Vec<_>>().join("\n"));
    }
    let mut junit = quick_junit::Report::new("podpath");
    junit.add_test_suite(suite);
    junit.serialize(out).map_err(io::Error::other)
}

/// A degraded flow's own case passes, so this is the one that fails past a limit.
pub fn limit_case(result: &LimitResult) -> TestCase {
    let mut status = match (result.exceeded, result.measured) {
        (true, _) => TestCaseStatus::non_success(NonSuccessKind::Failure),
        (false, Some(_)) => TestCaseStatus::success(),
        (false, None) => TestCaseStatus::skipped(),
    };
    status.set_message(&*clean(&result.summary));
    TestCase::new(result.limit.with_value(result.max), status)
}

/// An unknown verdict is an error, because a CI server counts a skipped test as passed.
fn status(outcome: Outcome) -> TestCaseStatus {
    match outcome {
        Outcome::Delivered => TestCaseStatus::success(),
        Outcome::Unknown => TestCaseStatus::non_success(NonSuccessKind::Error),
        _ => TestCaseStatus::non_success(NonSuccessKind::Failure),
    }
}

/// `members` have the failures first.
fn case_status(
    groups: &FlowGroups,
    overview: &Overview,
    members: &[&FlowGroup],
) -> io::Result<TestCaseStatus> {
    let faulty: Vec<_> =
        members.iter().filter(|group| group.flow.verdict.outcome != Outcome::Delivered).collect();
    let Some(worst) = faulty.first().map(|group| &group.flow.verdict) else {
        return Ok(TestCaseStatus::success());
    };
    let explained = faulty.iter().take(MAX_EXPLAINED).map(|group| text::quoted(groups, overview, group));
    let mut status = status(worst.outcome);
    status.set_type(phrases::outcome(worst.outcome)).set_message(&*clean(&worst.summary));
    status.set_description(explained.collect::<io::Result<Vec<_>>>()?.join("\n"));
    Ok(status)
}
