//! A check's result: the verdict, a matrix of clients and targets, each distinct fault, and what was not tested.

mod junit;
mod matrix;
mod times;

use std::io::{self, Write};

use anyhow::Context;

use super::groups::FlowGroups;
use super::heading::{Heading, exceeded_limit, main_cause};
use super::overview::Overview;
use super::prometheus::Metrics;
use super::status::Status;
use super::{Format, Options, Printer, Tone, Written, baseline, doctor, json, phrases, text, warn};
use podpath_analysis::Command;
use podpath_analysis::diagnose::Report;
use podpath_analysis::diagnose::check::{Check, Defect, Expect, Grade, Trial};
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
        Format::Prometheus => {
            let mut metrics = Metrics::new(true);
            report.flows.iter().for_each(|flow| metrics.add_flow(flow));
            metrics.add_report(&report);
            metrics.add_check(check);
            metrics.write(&mut out)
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
    let defects = check.defects.iter().map(|defect| {
        let command = (!defect.command.is_empty()).then(|| Command::new(&defect.command).to_string());
        let sentences = [&defect.why].into_iter().chain(&defect.details).chain(&defect.fix).chain(&command);
        format!("{}: {}", defect.target, sentences.map(String::as_str).collect::<Vec<_>>().join(" "))
    });
    let findings = check
        .findings
        .iter()
        .map(|it| format!("{}: {}", it.finding.node.as_deref().unwrap_or("doctor"), it.summary()));
    defects
        .chain(findings)
        .chain(check.not_recorded.iter().map(|it| format!("{} was not recorded: {}", it.node, it.why)))
}

fn symbol(status: Status) -> String {
    format!("{} ", status.symbol())
}

/// A connection that passed may still be degraded.
fn trial_status(trial: &Trial, report: &Report) -> Status {
    let flow = trial.flow.and_then(|index| report.flows.get(index));
    let is_degraded = flow.is_some_and(|flow| Status::of(&flow.verdict) == Status::Degraded)
        || trial.repeats.as_ref().is_some_and(|repeats| repeats.failed > 0);
    if is_degraded && trial.result == Grade::Passed { Status::Degraded } else { trial.result.into() }
}

fn heading(check: &Check, report: &Report, overview: &Overview) -> Heading {
    let statuses = check.trials.iter().map(|trial| trial_status(trial, report));
    let status = statuses.fold(check.result.into(), Status::min);
    let mut deciding = FlowGroups::new(1);
    let trials = check.trials.iter().filter(|trial| trial_status(trial, report) == status);
    trials.filter_map(|trial| report.flows.get(trial.flow?)).for_each(|flow| deciding.add(flow));
    let defects = || check.defects.iter().filter(|_| check.expect == Expect::Allowed);
    // A Service's own fault is why its connections fail.
    let of_service = defects().find(|defect| defect.kind.is_some()).map(|defect| defect.why.clone());
    let of_setup =
        || defects().map(|it| it.why.clone()).chain(check.findings.iter().map(|it| it.summary())).next();
    let cause =
        of_service.or_else(|| main_cause(&deciding)).or_else(of_setup).or_else(|| exceeded_limit(overview));
    let cause = cause.map(|cause| cause.trim_end_matches('.').to_owned());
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
        parts.push(format!("{} in the set-up", counted(check.defects.len() as u64, "fault")));
    }
    if !check.findings.is_empty() {
        parts.push(format!("doctor found {}", counted(check.findings.len() as u64, "fault")));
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
    times::steps(check, report, options.verbose, printer)?;
    times::repeats(check, report, options.verbose, printer)?;
    baseline::write(report.baseline.as_ref(), options.verbose, printer)?;
    check.defects.iter().try_for_each(|it| defect(it, printer))?;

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
    check.findings.iter().try_for_each(|it| doctor::finding(printer, it, None))?;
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

fn defect(defect: &Defect, printer: &mut Printer<impl Write>) -> io::Result<()> {
    printer.wrapped(&[(Tone::Bad, &symbol(Status::Failed))], &[(Tone::Strong, &defect.target)])?;
    printer.fields("Why", [&defect.why].into_iter().chain(&defect.details))?;
    printer.fields("Fix", &defect.fix)?;
    if !defect.command.is_empty() {
        printer.command("", &Command::new(&defect.command))?;
    }
    printer.blank()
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
