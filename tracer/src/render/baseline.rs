//! What changed since the run of `--baseline`.

use std::io::{self, Write};

use super::{Printer, Tone};
use podpath_analysis::diagnose::check::{Baseline, Difference, DifferenceKind};

/// Without `--verbose`.
const MAX_SHOWN: usize = 30;

pub fn write(
    baseline: Option<&Baseline>,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let Some(baseline @ Baseline { changes, .. }) = baseline else { return Ok(()) };
    printer.paragraph(0, Tone::Strong, &title(baseline))?;
    let (shown, rest) = changes.split_at(if verbose { changes.len() } else { changes.len().min(MAX_SHOWN) });
    for change in shown {
        let (tone, label) = label(change.kind);
        printer.wrapped(&[(tone, &format!("  {label:8} "))], &[(Tone::Plain, &describe(change))])?;
    }
    if !rest.is_empty() {
        printer.paragraph(2, Tone::Faint, &format!("… and {} more; --verbose lists them.", rest.len()))?;
    }
    printer.blank()
}

/// A line each, for the formats that have only notes.
pub fn notes(baseline: Option<&Baseline>) -> impl Iterator<Item = String> {
    baseline.into_iter().flat_map(|baseline| {
        let line = |change: &Difference| {
            format!("{}: {}, {}", title(baseline), label(change.kind).1, describe(change))
        };
        baseline.changes.iter().map(line).chain(baseline.changes.is_empty().then(|| title(baseline)))
    })
}

fn title(Baseline { source, changes }: &Baseline) -> String {
    format!("{} since {source}", if changes.is_empty() { "Nothing changed" } else { "Changed" })
}

fn label(kind: DifferenceKind) -> (Tone, &'static str) {
    match kind {
        DifferenceKind::Broke => (Tone::Bad, "broke"),
        DifferenceKind::Slower => (Tone::Unsure, "slower"),
        DifferenceKind::Changed => (Tone::Unsure, "changed"),
        DifferenceKind::Fixed => (Tone::Good, "fixed"),
        DifferenceKind::Faster => (Tone::Good, "faster"),
        DifferenceKind::Setting => (Tone::Faint, "setting"),
        DifferenceKind::Added => (Tone::Faint, "new"),
        DifferenceKind::Removed => (Tone::Faint, "gone"),
    }
}

fn describe(Difference { subject, before, now, .. }: &Difference) -> String {
    match (before, now) {
        (Some(before), Some(now)) => format!("{subject}: was {before}, now {now}"),
        (Some(before), None) => format!("{subject}: was {before}, now absent"),
        (None, Some(now)) => format!("{subject}: was absent, now {now}"),
        (None, None) => subject.clone(),
    }
}
