//! JSON for scripts. A report has one flow a line, so that it can be written as flows settle, and searched.

use std::io::{self, Write};

use serde::Serialize;

use super::overview::Overview;
use super::terminal::needs_escape;
use podpath_analysis::diagnose::check::Check;
use podpath_analysis::diagnose::{FlowReport, Report};
use podpath_netfilter::RuleStep;

/// Writes one indented value.
pub fn json(value: &impl Serialize, mut out: impl Write) -> io::Result<()> {
    write_escaped(&serde_json::to_string_pretty(value)?, &mut out)?;
    writeln!(out)?;
    out.flush()
}

/// A report that is being written.
#[derive(Default)]
pub(super) struct Flows {
    begun: bool,
}

/// The steps are several times the size of all the rest, so only `--verbose` gives them.
#[derive(Serialize)]
struct WithSteps<'a> {
    #[serde(flatten)]
    flow: &'a FlowReport,
    steps: &'a [RuleStep],
}

const OPENING: &str = "{\"schema\":1,\"flows\":[";

impl Flows {
    pub fn add(&mut self, flow: &FlowReport, verbose: bool, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}", if self.begun { "," } else { OPENING })?;
        self.begun = true;
        let steps = &flow.verdict.steps;
        let json = match verbose && !steps.is_empty() {
            true => serde_json::to_string(&WithSteps { flow, steps }),
            false => serde_json::to_string(flow),
        };
        write_escaped(&json?, out)
    }

    /// Writes all of the report but its flows.
    pub fn end(
        self,
        report: &Report,
        overview: &Overview,
        check: Option<&Check>,
        out: &mut impl Write,
    ) -> io::Result<()> {
        write!(out, "{}]", if self.begun { "\n" } else { OPENING })?;
        field("nodes", &report.nodes, out)?;
        field("paths", &report.paths, out)?;
        unless_empty("comparisons", &overview.comparisons, out)?;
        unless_empty("limits", &overview.limits, out)?;
        report.answers.iter().try_for_each(|answers| field("answers", answers, out))?;
        report.baseline.iter().try_for_each(|baseline| field("baseline", baseline, out))?;
        unless_empty("warnings", &report.warnings, out)?;
        check.map_or(Ok(()), |check| field("check", check, out))?;
        writeln!(out, "}}")
    }
}

pub(super) fn field(name: &str, value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    write!(out, ",\n\"{name}\":")?;
    write_escaped(&serde_json::to_string(value)?, out)
}

pub(super) fn unless_empty(name: &str, items: &[impl Serialize], out: &mut impl Write) -> io::Result<()> {
    if items.is_empty() { Ok(()) } else { field(name, &items, out) }
}

/// JSON lets a string hold DEL, C1 controls and direction overrides as they are. Terminals act on those.
pub(super) fn write_escaped(json: &str, out: &mut impl Write) -> io::Result<()> {
    if json.is_ascii() && !json.contains('\x7f') {
        return out.write_all(json.as_bytes());
    }
    json.chars().try_for_each(|c| match c {
        '\x7f'.. if needs_escape(c) => write!(out, "\\u{:04x}", u32::from(c)),
        _ => out.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped_and_read_back_the_same() {
        let (text, mut out) = ("é\x1b\x7f\u{9b}\u{202e}", Vec::new());
        super::json(&text, &mut out).unwrap();
        assert_eq!(String::from_utf8_lossy(&out), "\"é\\u001b\\u007f\\u009b\\u202e\"\n");
        assert_eq!(serde_json::from_slice::<String>(&out).unwrap(), text);
    }
}
