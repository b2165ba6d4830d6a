//! One table for each group of connections: a row for each target, and a column for each client.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use textwrap::core::display_width;

use super::{symbol, trial_status};
use crate::render::status::Status;
use crate::render::{Printer, Tone, phrases, times};
use podpath_analysis::diagnose::check::{Check, Expect, Grade, Trial};
use podpath_analysis::diagnose::{Cause, Outcome, Report};
use podpath_analysis::prose::counted;

/// Without `--verbose`, so many rows or columns are shown, the worst first.
const MAX_SHOWN: usize = 16;

pub fn write(
    check: &Check,
    report: &Report,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    for group in in_order(check.trials.iter().map(|trial| &trial.group)) {
        let trials: Vec<_> = check.trials.iter().filter(|trial| trial.group == *group).collect();
        let cells: BTreeMap<_, _> = trials.iter().map(|&it| ((label(it), client(it)), it)).collect();
        // A Service stays ahead of its pods.
        let has_service = trials.iter().any(|trial| trial.is_service);
        let (rows, hidden_rows) = shown(&trials, report, label, has_service, verbose);
        let (columns, hidden_columns) = shown(&trials, report, client, false, verbose);
        let cell = |row: &String, column: &String| match cells.get(&(row.clone(), column.clone())) {
            Some(trial) => {
                let status = trial_status(trial, report);
                (status.tone(), symbol(status) + &cell_text(trial, check, report))
            }
            None => (Tone::Faint, "·".to_owned()),
        };
        let column = |client: &String| {
            let heading = (Tone::Faint, client.clone());
            Column::new([heading].into_iter().chain(rows.iter().map(|row| cell(row, client))).collect())
        };
        let labels = rows.iter().map(|row| (Tone::Plain, row.clone()));
        let labels =
            Column::new([(Tone::Faint, "to \\ from".to_owned())].into_iter().chain(labels).collect());

        printer.paragraph(0, Tone::Strong, group)?;
        table(printer, &labels, &columns.iter().map(column).collect::<Vec<_>>())?;
        for (count, noun) in [(hidden_rows, "more target"), (hidden_columns, "more client")] {
            if count > 0 {
                printer.paragraph(
                    2,
                    Tone::Faint,
                    &format!("… and {}; --verbose shows all.", counted(count as u64, noun)),
                )?;
            }
        }
        printer.blank()?;
    }
    Ok(())
}

fn cell_text(trial: &Trial, check: &Check, report: &Report) -> String {
    let Some(flow) = trial.flow.and_then(|place| report.flows.get(place)) else {
        return "not tried".to_owned();
    };
    let is_bad_status = [flow.verdict.cause, flow.verdict.degraded.as_ref().map(|it| it.cause)]
        .contains(&Some(Cause::HttpStatus));
    let word = match trial.result {
        Grade::Passed if check.expect == Expect::Denied && flow.verdict.outcome.is_failure() => {
            "denied".to_owned()
        }
        Grade::Failed if check.expect == Expect::Denied => "got through".to_owned(),
        _ if let Some(status) = trial.status.filter(|_| is_bad_status) => {
            let pod = trial
                .backend
                .as_deref()
                .map(|pod| format!(" from {}", pod.rsplit('/').next().unwrap_or(pod)));
            format!("HTTP {status}{}", pod.unwrap_or_default())
        }
        _ if trial.cause == Some(Cause::Certificate) => "certificate".to_owned(),
        _ if trial.cause == Some(Cause::Dns) && flow.verdict.outcome == Outcome::Refused => {
            "not resolved".to_owned()
        }
        Grade::Passed if flow.verdict.degraded.is_some() => Status::Degraded.name().to_owned(),
        Grade::Passed if flow.verdict.outcome == Outcome::Delivered => String::new(),
        Grade::Inconclusive if flow.verdict.outcome == Outcome::Delivered => "not verified".to_owned(),
        Grade::Failed if !flow.verdict.outcome.is_failure() => "failed".to_owned(),
        _ => phrases::outcome(flow.verdict.outcome).to_owned(),
    };
    let failures =
        trial.repeats.as_ref().filter(|it| it.failed > 0).map(|it| format!("{} of {}", it.failed, it.count));
    let parts = [Some(word).filter(|word| !word.is_empty()), failures.or(trial.ms.map(times::duration))];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

pub(super) fn label(trial: &Trial) -> String {
    let on_node = trial.on_node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    format!("{}{on_node} {}", trial.target, trial.address).trim_start().to_owned()
}

fn client(trial: &Trial) -> String {
    trial.from_node.clone().unwrap_or_else(|| trial.client.clone())
}

fn in_order<T: Ord + Clone>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut known = BTreeSet::new();
    items.filter(|item| known.insert(item.clone())).collect()
}

/// The rows or the columns to show, and how many are left out.
fn shown(
    trials: &[&Trial],
    report: &Report,
    key: impl Fn(&Trial) -> String,
    keep_order: bool,
    verbose: bool,
) -> (Vec<String>, usize) {
    let mut all = in_order(trials.iter().map(|trial| key(trial)));
    if !keep_order {
        all.sort();
    }
    if verbose || all.len() <= MAX_SHOWN {
        return (all, 0);
    }
    let mut worst_first = trials.to_vec();
    worst_first.sort_by_key(|trial| trial_status(trial, report));
    let mut chosen = in_order(worst_first.into_iter().map(key));
    chosen.truncate(MAX_SHOWN);
    (chosen, all.len() - MAX_SHOWN)
}

pub(super) struct Column {
    cells: Vec<(Tone, String)>,
    width: usize,
}

impl Column {
    pub fn new(cells: Vec<(Tone, String)>) -> Self {
        Self { width: cells.iter().map(|(_, text)| display_width(text)).max().unwrap_or(0) + 2, cells }
    }
}

/// The columns that the page has no room for go in a further table.
pub(super) fn table(
    printer: &mut Printer<impl Write>,
    labels: &Column,
    mut columns: &[Column],
) -> io::Result<()> {
    while !columns.is_empty() {
        let mut used = labels.width;
        let fits = |column: &&Column| {
            used += column.width;
            used <= printer.width()
        };
        let now;
        (now, columns) = columns.split_at(columns.iter().take_while(fits).count().max(1));
        for row in 0..labels.cells.len() {
            let padded = |column: &Column| {
                let (tone, text) = column.cells.get(row)?;
                Some((*tone, format!("{text}{}", " ".repeat(column.width - display_width(text)))))
            };
            let cells: Vec<_> = [labels].into_iter().chain(now).filter_map(padded).collect();
            let mut spans = vec![(Tone::Plain, "  ")];
            spans.extend(cells.iter().map(|(tone, text)| (*tone, text.as_str())));
            while spans.len() > 1 && spans.last().is_some_and(|(_, text)| text.trim().is_empty()) {
                spans.pop();
            }
            spans.last_mut().into_iter().for_each(|(_, text)| *text = text.trim_end());
            printer.line(&spans)?;
        }
    }
    Ok(())
}
