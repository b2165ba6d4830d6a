//! A check's result: the verdict, a matrix of clients and targets, each distinct fault, and what was not tested.

mod junit;
mod matrix;

use std::io::{self, Write};

use anyhow::Context;

use super::groups::FlowGroups;
use super::heading::{Heading, exceeded_limit, main_cause};
use super::overview::Overview;
use super::status::Status;
use super::{Format, Options, Printer, Tone, Written, json, phrases, text, warn};
use podpath_analysis::diagnose::Report;
use podpath_analysis::diagnose::check::{Check, Expect, Grade, Trial};
use podpath_analysis::prose::{counted, list};

pub fn write(
    format: Format,
    check: &Check,
    mut report: Report,
    options: Options,
    mut out: impl Write,
) -> anyhow::Result<Written> {
    let overview = Overview::of(&report, options.limits.limits());
    let written = match format {
        Format::Text => as_text(check, &report, &overview, &options, &mut out),
        Format::Junit => junit::write(check, &report, &overview, &mut out),
        Format::Json => {
            let mut flows = json::Flows::default();
            let added = report.flows.iter().try_for_each(|flow| flows.add(flow, options.verbose, &mut out));
            added.and_then(|()| flows.end(&report, &overview, Some(check), &mut out))
        }
        Format::Html | Format::Pcapng | Format::Fix => {
            gaps(check).for_each(warn);
            report.warnings.extend(gaps(check));
            report.notes.extend(check.notes.iter().cloned());
            report.notes.extend(check.not_tested.iter().map(|what| format!("Not tested: {what}")));
            let options = Options { heading: Some(heading(check, &report, &overview)), ..options };
            return super::report(format, &report, &options, out);
        }
    };
    written.and_then(|()| out.flush()).context("cannot write the report to standard output")?;
    Ok(Written { fix: false, limit_exceeded: overview.exceeded().next().is_some() })
}

/// What affects the result but shows in no flow.
fn gaps(check: &Check) -> impl Iterator<Item = String> {
    let defects = check.defects.iter().map(|defect| format!("{}: {}", defect.target, defect.why));
    defects.chain(check.not_recorded.iter().map(|it| format!("{} was not recorded: {}", it.node, it.why)))
}

fn symbol(status: Status) -> String {
    format!("{} ", status.symbol())
}

/// A connection that passed may still be degraded.
fn trial_status(trial: &Trial, report: &Report) -> Status {
    let flow = trial.flow.and_then(|index| report.flows.get(index));
    let is_degraded = flow.is_some_and(|flow| Status::of(&flow.verdict) == Status::Degraded);
    if is_degraded && trial.result == Grade::Passed { Status::Degraded } else { trial.result.into() }
}

fn heading(check: &Check, report: &Report, overview: &Overview) -> Heading {
    let statuses = check.trials.iter().map(|trial| trial_status(trial, report));
    let status = statuses.fold(check.result.into(), Status::min);
    let mut deciding = FlowGroups::new(1);
    let trials = check.trials.iter().filter(|trial| trial_status(trial, report) == status);
    trials.filter_map(|trial| report.flows.get(trial.flow?)).for_each(|flow| deciding.add(flow));
    let defect = || check.defects.first().map(|defect| defect.why.trim_end_matches('.').to_owned());
    let cause = main_cause(&deciding).or_else(defect).or_else(|| exceeded_limit(overview));
    Heading::new(status, cause, counts(check, report))
}

fn counts(check: &Check, report: &Report) -> String {
    let count = |grade| check.trials.iter().filter(|trial| trial.result == grade).count();
    let all = counted(check.trials.len() as u64, if check.passive { "path" } else { "connection" });
    let (failed, inconclusive, denied) =
        (count(Grade::Failed), count(Grade::Inconclusive), check.expect == Expect::Denied);
    let every = if check.trials.len() > 1 { format!("all {all}") } else { all.clone() };
    let mut parts = Vec::new();
    if failed > 0 {
        parts.push(format!("{failed} of {all} {}", if denied { "got through" } else { "failed" }));
    }
    if inconclusive > 0 {
        let share =
            if failed > 0 { format!("{inconclusive} more") } else { format!("{inconclusive} of {all}") };
        parts.push(format!("{share} {}", if denied { "did not prove a denial" } else { "gave no result" }));
    }
    if parts.is_empty() {
        parts.push(match (check.trials.is_empty(), check.passive, denied) {
            (true, true, _) => "no traffic was seen".to_owned(),
            (true, false, _) => "there was nothing to connect to".to_owned(),
            (false, _, true) => format!("a rule denied {every}"),
            (false, _, false) => format!("{every} worked"),
        });
    }
    let degraded =
        check.trials.iter().filter(|trial| trial_status(trial, report) == Status::Degraded).count();
    if degraded > 0 {
        parts.push(format!("{degraded} degraded"));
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

fn as_text(
    check: &Check,
    report: &Report,
    overview: &Overview,
    options: &Options,
    out: &mut impl Write,
) -> io::Result<()> {
    let printer = &mut Printer::new(out, options.terminal);
    text::heading(&heading(check, report, overview), printer)?;
    matrix::write(check, report, options.verbose, printer)?;
    for defect in &check.defects {
        printer.wrapped(&[(Tone::Bad, &symbol(Status::Failed))], &[(Tone::Strong, &defect.target)])?;
        printer.field("Why", Tone::Plain, &defect.why)?;
        printer.blank()?;
    }

    let denied = check.expect == Expect::Denied;
    let mut groups = FlowGroups::new(report.flows.len());
    for flow in report.flows.iter().filter(|it| options.verbose || Status::of(&it.verdict) != Status::Healthy)
    {
        groups.add(flow);
    }
    if denied && groups.total() > 0 {
        printer.paragraph(0, Tone::Strong, "What stopped them")?;
        printer.blank()?;
    }
    text::flows(&groups, overview, options, printer)?;
    text::overview::paths(&report.paths, options.verbose, printer)?;
    text::overview::limits(&overview.limits, printer)?;

    let absences = check.not_recorded.iter().map(|it| format!("{}: {}", it.node, phrases::sentence(&it.why)));
    let mut untried: Vec<_> = check.trials.iter().filter_map(|it| it.not_tried.as_ref()).collect();
    untried.sort();
    untried.dedup();
    let notes = untried
        .into_iter()
        .map(|why| phrases::sentence(&format!("Not tried: {why}")))
        .chain(check.notes.iter().cloned());
    section(printer, "Not recorded", absences.collect(), options.verbose)?;
    section(printer, "Notes", notes.collect(), options.verbose)?;
    section(printer, "Not tested", check.not_tested.clone(), true)
}

fn section(
    printer: &mut Printer<impl Write>,
    title: &str,
    entries: Vec<String>,
    in_full: bool,
) -> io::Result<()> {
    const MAX_LISTED: usize = 10;
    if entries.is_empty() {
        return Ok(());
    }
    printer.paragraph(0, Tone::Strong, title)?;
    let (listed, rest) =
        entries.split_at(if in_full { entries.len() } else { entries.len().min(MAX_LISTED) });
    for entry in listed {
        printer.wrapped(&[(Tone::Plain, "  - ")], &[(Tone::Plain, entry)])?;
    }
    if !rest.is_empty() {
        printer.paragraph(2, Tone::Faint, &format!("… and {} more; --verbose lists them.", rest.len()))?;
    }
    Ok(())
}
