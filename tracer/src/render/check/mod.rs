//! A check's result: the verdict, a matrix of clients and targets, each distinct fault, and what was not tested.

mod junit;
mod matrix;

use std::io::{self, Write};

use anyhow::Context;

use super::digest::Digest;
use super::{Format, Options, Page, Tone, Written, json, text, warn, words};
use crate::diagnose::check::{Check, Expect, Grade};
use crate::diagnose::{Outcome, Report};
use crate::prose::{counted, list};

pub fn write(
    format: Format,
    check: &Check,
    mut report: Report,
    options: Options,
    mut out: impl Write,
) -> anyhow::Result<Written> {
    let written = match format {
        Format::Text => as_text(check, &report, options, &mut out),
        Format::Junit => junit::write(check, &report, &mut out),
        Format::Json => {
            let mut flows = json::Flows::default();
            let added = report.flows.iter().try_for_each(|flow| flows.add(flow, options.verbose, &mut out));
            added.and_then(|()| flows.end_with(&report, Some(check), &mut out))
        }
        Format::Html | Format::Pcapng | Format::Fix => {
            gaps(check).for_each(warn);
            report.warnings.extend(gaps(check).chain(check.notes.iter().cloned()));
            report.warnings.extend(check.not_tested.iter().map(|what| format!("not tested: {what}")));
            let outcome = match check.result {
                Grade::Passed => Outcome::Delivered,
                Grade::Inconclusive => Outcome::Unknown,
                Grade::Failed => Outcome::Dropped,
            };
            let options = Options { title: Some((outcome, headline(check))), ..options };
            return super::report(format, &report, &options, out);
        }
    };
    written.and_then(|()| out.flush()).context("cannot write the report to standard output")?;
    Ok(Written { fix: false })
}

/// What bears on the result, and is in no flow.
fn gaps(check: &Check) -> impl Iterator<Item = String> {
    let defects = check.defects.iter().map(|defect| format!("{}: {}", defect.target, defect.why));
    defects.chain(check.not_recorded.iter().map(|it| format!("{} was not recorded: {}", it.node, it.why)))
}

fn mark(grade: Grade) -> (Tone, &'static str) {
    match grade {
        Grade::Passed => (Tone::Good, "✓ "),
        Grade::Inconclusive => (Tone::Unsure, "? "),
        Grade::Failed => (Tone::Bad, "✗ "),
    }
}

fn headline(check: &Check) -> String {
    let count = |grade| check.trials.iter().filter(|trial| trial.result == grade).count();
    let all = counted(check.trials.len() as u64, if check.passive { "path" } else { "connection" });
    let (failed, open, denied) =
        (count(Grade::Failed), count(Grade::Inconclusive), check.expect == Expect::Denied);
    let every = if check.trials.len() > 1 { format!("all {all}") } else { all.clone() };
    let mut parts = Vec::new();
    if failed > 0 {
        parts.push(format!("{failed} of {all} {}", if denied { "got through" } else { "failed" }));
    }
    if open > 0 {
        let share = if failed > 0 { format!("{open} more") } else { format!("{open} of {all}") };
        parts.push(format!("{share} {}", if denied { "proved no denial" } else { "gave no result" }));
    }
    if parts.is_empty() {
        parts.push(match (check.trials.is_empty(), check.passive, denied) {
            (true, true, _) => "no traffic was seen".to_owned(),
            (true, false, _) => "there was nothing to connect to".to_owned(),
            (false, _, true) => format!("a rule denied {every}"),
            (false, _, false) => format!("{every} worked"),
        });
    }
    if !check.defects.is_empty() {
        parts.push(format!("the cluster's objects show {}", counted(check.defects.len() as u64, "fault")));
    }
    if !check.not_recorded.is_empty() {
        let nodes: Vec<_> = check.not_recorded.iter().map(|absence| &absence.node).collect();
        parts.push(format!("{} could not be recorded", list(&nodes, 3)));
    }
    format!("{}: {}", check.target, parts.join("; "))
}

fn as_text(check: &Check, report: &Report, mut options: Options, out: &mut impl Write) -> io::Result<()> {
    let page = &mut Page::new(out, options.terminal);
    page.wrapped(&[mark(check.result)], &[(Tone::Strong, &headline(check))])?;
    page.blank()?;
    matrix::write(check, report, options.verbose, page)?;
    for defect in &check.defects {
        page.wrapped(&[mark(Grade::Failed)], &[(Tone::Strong, &defect.target)])?;
        page.field("Why", Tone::Plain, &defect.why)?;
        page.blank()?;
    }

    let denied = check.expect == Expect::Denied;
    let mut digest = Digest::new(report.flows.len());
    for flow in report.flows.iter().filter(|it| options.verbose || it.verdict.outcome != Outcome::Delivered) {
        let mut flow = flow.clone();
        if denied {
            (flow.verdict.fix, options.fix_command) = (None, None);
        }
        digest.add(&flow);
    }
    if denied && digest.total() > 0 {
        page.paragraph(0, Tone::Strong, "What stopped them")?;
        page.blank()?;
    }
    text::flows(&digest, &options, page)?;

    let absences = check.not_recorded.iter().map(|it| format!("{}: {}", it.node, words::sentence(&it.why)));
    let mut untried: Vec<_> = check.trials.iter().filter(|it| it.flow.is_none()).map(|it| &it.seen).collect();
    untried.retain(|why| !check.not_recorded.iter().any(|absence| why.ends_with(&absence.node)));
    untried.sort();
    untried.dedup();
    let notes = untried
        .into_iter()
        .map(|why| words::sentence(&why.replacen("not", "Not", 1)))
        .chain(check.notes.iter().cloned());
    section(page, "Not recorded", absences.collect(), options.verbose)?;
    section(page, "Notes", notes.collect(), options.verbose)?;
    section(page, "Not tested", check.not_tested.clone(), true)
}

fn section(page: &mut Page<impl Write>, title: &str, entries: Vec<String>, in_full: bool) -> io::Result<()> {
    const LISTED: usize = 10;
    if entries.is_empty() {
        return Ok(());
    }
    page.paragraph(0, Tone::Strong, title)?;
    let (listed, rest) = entries.split_at(if in_full { entries.len() } else { entries.len().min(LISTED) });
    for entry in listed {
        page.wrapped(&[(Tone::Plain, "  - ")], &[(Tone::Plain, entry)])?;
    }
    if !rest.is_empty() {
        page.paragraph(2, Tone::Faint, &format!("… and {} more; --verbose lists them.", rest.len()))?;
    }
    Ok(())
}
