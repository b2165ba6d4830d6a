//! One table for each group of connections: a row for each target, and a column for each client.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use textwrap::core::display_width;

use super::mark;
use crate::diagnose::Report;
use crate::diagnose::check::{Check, Expect, Grade, Trial};
use crate::prose::counted;
use crate::render::{Page, Tone, words};

/// Without `--verbose`, so many rows or columns are shown, the worst first.
const SHOWN: usize = 16;

pub fn write(check: &Check, report: &Report, verbose: bool, page: &mut Page<impl Write>) -> io::Result<()> {
    let word = |trial: &Trial| match (trial.flow.and_then(|place| report.flows.get(place)), trial.result) {
        (None, _) => "not tried",
        (_, Grade::Passed) if check.expect == Expect::Denied => "denied",
        (_, Grade::Passed) => "",
        (_, Grade::Failed) if check.expect == Expect::Denied => "got in",
        (Some(flow), Grade::Failed) if !flow.verdict.outcome.is_failure() => "failed",
        (Some(flow), _) => words::outcome(flow.verdict.outcome),
    };
    for group in in_order(check.trials.iter().map(|trial| &trial.group)) {
        let trials: Vec<_> = check.trials.iter().filter(|trial| trial.group == *group).collect();
        let cells: BTreeMap<_, _> = trials.iter().map(|&it| ((label(it), it.client.clone()), it)).collect();
        let (rows, hidden_rows) = shown(&trials, label, verbose);
        let (columns, hidden_columns) = shown(&trials, |trial| trial.client.clone(), verbose);
        let cell = |row: &String, column: &String| match cells.get(&(row.clone(), column.clone())) {
            Some(trial) => (mark(trial.result).0, format!("{}{}", mark(trial.result).1, word(trial))),
            None => (Tone::Faint, "·".to_owned()),
        };
        let column = |client: &String| {
            let heading = (Tone::Faint, client.clone());
            Column::new([heading].into_iter().chain(rows.iter().map(|row| cell(row, client))).collect())
        };
        let labels = rows.iter().map(|row| (Tone::Plain, row.clone()));
        let labels =
            Column::new([(Tone::Faint, "to \\ from".to_owned())].into_iter().chain(labels).collect());

        page.paragraph(0, Tone::Strong, group)?;
        table(page, &labels, &columns.iter().map(column).collect::<Vec<_>>())?;
        for (count, noun) in [(hidden_rows, "more target"), (hidden_columns, "more client")] {
            if count > 0 {
                page.paragraph(
                    2,
                    Tone::Faint,
                    &format!("… and {}; --verbose shows all.", counted(count as u64, noun)),
                )?;
            }
        }
        page.blank()?;
    }
    Ok(())
}

fn label(trial: &Trial) -> String {
    format!("{} {}", trial.target, trial.address).trim_start().to_owned()
}

fn in_order<T: Ord + Clone>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut known = BTreeSet::new();
    items.filter(|item| known.insert(item.clone())).collect()
}

/// The rows or the columns to show, and how many are left out.
fn shown(trials: &[&Trial], key: impl Fn(&Trial) -> String, verbose: bool) -> (Vec<String>, usize) {
    let mut all = in_order(trials.iter().map(|trial| key(trial)));
    // A Service stays ahead of its pods.
    if !all.iter().any(|name| name.starts_with("svc/")) {
        all.sort();
    }
    if verbose || all.len() <= SHOWN {
        return (all, 0);
    }
    let mut worst_first = trials.to_vec();
    worst_first.sort_by_key(|trial| trial.result);
    let mut chosen = in_order(worst_first.into_iter().map(key));
    chosen.truncate(SHOWN);
    (chosen, all.len() - SHOWN)
}

struct Column {
    cells: Vec<(Tone, String)>,
    width: usize,
}

impl Column {
    fn new(cells: Vec<(Tone, String)>) -> Self {
        Self { width: cells.iter().map(|(_, text)| display_width(text)).max().unwrap_or(0) + 2, cells }
    }
}

/// The columns that the page has no room for go in a further table.
fn table(page: &mut Page<impl Write>, labels: &Column, mut columns: &[Column]) -> io::Result<()> {
    while !columns.is_empty() {
        let mut used = labels.width;
        let fits = |column: &&Column| {
            used += column.width;
            used <= page.width()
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
            spans.last_mut().into_iter().for_each(|(_, text)| *text = text.trim_end());
            page.line(&spans)?;
        }
    }
    Ok(())
}
