//! The steps of each connection with their times, and the loss and percentiles of repeated ones.

use std::io::{self, Write};

use super::matrix::{Column, label, table};
use super::{symbol, trial_status};
use crate::render::status::Status;
use crate::render::times::duration;
use crate::render::{Printer, Tone};
use podpath_analysis::diagnose::Report;
use podpath_analysis::diagnose::check::{Check, Percentiles, Step, Trial};
use podpath_analysis::prose::percent;

/// Without `--verbose`, so many connections are shown, the worst first.
const MAX_SHOWN: usize = 12;

type Cell = (Tone, String);

pub fn steps(
    check: &Check,
    report: &Report,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    // A lookup that worked is the first step of its target's row.
    let has_steps = |trial: &&Trial| {
        let is_shown = verbose && !trial.steps.is_empty() || trial.steps.connect_ms.is_some();
        (check.by_name || verbose) && (is_shown || trial.failed_step.is_some())
    };
    let trials: Vec<_> = check.trials.iter().filter(has_steps).collect();
    let cell = |trial: &Trial, step: Step| {
        let status = trial
            .status
            .filter(|_| step == Step::Http)
            .map(|status| format!("{status}, "))
            .unwrap_or_default();
        let time =
            trial.steps.completed().find(|&(own, _)| own == step).map(|(_, time)| status + &duration(time));
        match trial.failed_step == Some(step) {
            true => Some((Tone::Bad, symbol(Status::Failed) + &time.unwrap_or_else(|| "failed".to_owned()))),
            false => time.map(|time| (Tone::Plain, time)),
        }
    };
    let steps = [Step::Dns, Step::Connect, Step::Tls, Step::Http, Step::Answer];
    let steps: Vec<_> =
        steps.into_iter().filter(|&step| trials.iter().any(|it| cell(it, step).is_some())).collect();
    let headings: Vec<_> = steps.iter().map(|step| step.name()).collect();
    write(
        "Steps",
        &headings,
        trials,
        |trial| steps.iter().map(|&step| cell(trial, step)).collect(),
        (report, verbose),
        printer,
    )
}

pub fn repeats(
    check: &Check,
    report: &Report,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let row = |trial: &Trial| {
        let Some(repeats) = &trial.repeats else { return Vec::new() };
        let tone = if repeats.failed > 0 { Tone::Bad } else { Tone::Plain };
        let times = repeats
            .times
            .iter()
            .flat_map(|&Percentiles { p50_ms, p90_ms, p99_ms, max_ms }| [p50_ms, p90_ms, p99_ms, max_ms]);
        let counts =
            [(Tone::Plain, repeats.count.to_string()), (tone, percent(repeats.loss_percent / 100.0))];
        counts.into_iter().chain(times.map(|time| (Tone::Plain, duration(time)))).map(Some).collect()
    };
    let trials = check.trials.iter().filter(|trial| trial.repeats.is_some()).collect();
    write(
        "Repeats",
        &["count", "failed", "p50", "p90", "p99", "max"],
        trials,
        row,
        (report, verbose),
        printer,
    )
}

fn write(
    title: &str,
    headings: &[&str],
    mut trials: Vec<&Trial>,
    row: impl Fn(&Trial) -> Vec<Option<Cell>>,
    (report, verbose): (&Report, bool),
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    if trials.is_empty() {
        return Ok(());
    }
    trials.sort_by_key(|trial| trial_status(trial, report));
    let rest = trials.split_off(if verbose { trials.len() } else { trials.len().min(MAX_SHOWN) });
    // The client goes on a line of its own, because names are long.
    let (mut labels, mut rows) = (vec![(Tone::Strong, title.to_owned())], Vec::new());
    trials.sort_by_key(|trial| &trial.client);
    for own in trials.chunk_by(|a, b| a.client == b.client) {
        labels.push((Tone::Faint, format!("from {}", own[0].client)));
        labels.extend(own.iter().map(|trial| (Tone::Plain, format!("  {}", short_label(trial)))));
        rows.extend([None].into_iter().chain(own.iter().map(|trial| Some(row(trial)))));
    }
    let column = |(place, heading): (usize, &&str)| {
        let cell = |row: &Option<Vec<Option<Cell>>>| match row {
            Some(cells) => cells.get(place).cloned().flatten().unwrap_or((Tone::Faint, "·".to_owned())),
            None => (Tone::Plain, String::new()),
        };
        Column::new([(Tone::Faint, (*heading).to_owned())].into_iter().chain(rows.iter().map(cell)).collect())
    };
    table(printer, &Column::new(labels), &headings.iter().enumerate().map(column).collect::<Vec<_>>())?;
    if !rest.is_empty() {
        printer.paragraph(2, Tone::Faint, &format!("… and {} more; --verbose shows all.", rest.len()))?;
    }
    printer.blank()
}

/// The matrix above has the address.
fn short_label(trial: &Trial) -> String {
    match trial.target.split(' ').next().filter(|name| !name.is_empty() && trial.on_node.is_none()) {
        Some(name) => format!("{name}:{}", trial.port.trim_end_matches("/tcp")),
        None => label(trial),
    }
}
