//! The end of a text report: the paths between the nodes, and the limits.

use std::io::{self, Write};

use textwrap::core::display_width;

use super::hops::padded;
use crate::render::status::Status;
use crate::render::{Printer, Tone, clean, phrases, times};
use podpath_analysis::diagnose::{LimitResult, PathReport};
use podpath_analysis::prose::counted;

/// Without `--verbose`.
const MAX_PATHS: usize = 8;
/// Nodes in one data centre are closer than this.
const NOTABLE_ROUND_TRIP_MS: f64 = 10.0;

/// Without `--verbose`, only if a path lost packets or is slow.
pub fn paths(paths: &[PathReport], verbose: bool, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let is_notable =
        |path: &PathReport| times::lost(path) > 0 || path.round_trip_ms >= Some(NOTABLE_ROUND_TRIP_MS);
    if !paths.iter().any(|path| verbose || is_notable(path)) {
        return Ok(());
    }
    let sorted = times::worst_first(paths);
    let (shown, rest) = sorted.split_at(if verbose { paths.len() } else { paths.len().min(MAX_PATHS) });
    let mut rows = vec![(Tone::Faint, times::PATH_COLUMNS.map(String::from))];
    for path in shown {
        let tone = if times::lost(path) > 0 { Tone::Unsure } else { Tone::Plain };
        rows.push((tone, times::path_row(path).map(|cell| clean(&cell).into_owned())));
    }
    let width =
        |column: usize| rows.iter().map(|(_, row)| display_width(&row[column])).max().unwrap_or_default();
    for (tone, row) in &rows {
        let line: String =
            row.iter().enumerate().map(|(column, cell)| padded(cell, width(column) + 2)).collect();
        printer.line(&[(Tone::Plain, "  "), (*tone, line.trim_end())])?;
    }
    if !rest.is_empty() {
        let more = counted(rest.len() as u64, "more path");
        printer.paragraph(2, Tone::Faint, &format!("… and {more}; --verbose lists them."))?;
    }
    printer.blank()
}

pub fn limits(results: &[LimitResult], printer: &mut Printer<impl Write>) -> io::Result<()> {
    for result in results {
        let (tone, symbol) = match result.exceeded {
            true => (Status::Failed.tone(), Status::Failed.symbol()),
            false => (Tone::Faint, "-"),
        };
        printer
            .wrapped(&[(tone, symbol), (tone, " ")], &[(Tone::Plain, &phrases::sentence(&result.summary))])?;
    }
    if results.is_empty() { Ok(()) } else { printer.blank() }
}
