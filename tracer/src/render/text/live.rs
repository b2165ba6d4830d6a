//! The lines that a live trace prints as flows settle: one for each new group of flows.

use std::io::{self, Write};

use foldhash::HashSet;

use crate::render::groups::GroupKey;
use crate::render::status::Status;
use crate::render::{Printer, Tone, phrases};
use podpath_analysis::diagnose::{Cause, FlowReport, Outcome};

/// Lines for each outcome, cause and firewall rule. A port scan must not scroll another fault away.
const MAX_LINES: usize = 20;

type LimitKey = (Outcome, Option<Cause>, Option<String>);

#[derive(Default)]
pub struct LiveLines {
    announced: foldhash::HashMap<LimitKey, HashSet<GroupKey>>,
}

impl LiveLines {
    pub fn announce(&mut self, flow: &FlowReport, printer: &mut Printer<impl Write>) -> io::Result<()> {
        let verdict = &flow.verdict;
        let rule = verdict.rule.as_ref().filter(|_| verdict.cause == Some(Cause::Firewall));
        let cause = verdict.cause.or(verdict.degraded.as_ref().map(|degraded| degraded.cause));
        let key = (verdict.outcome, cause, rule.map(|rule| rule.text.to_string()));
        let similar = self.announced.entry(key).or_default();
        if similar.len() >= MAX_LINES || !similar.insert(GroupKey::of(flow)) {
            return Ok(());
        }
        let time = format!("({})", phrases::clock(flow.first_seen));
        super::headline(
            printer,
            Status::of(verdict),
            &phrases::client_to_server(flow),
            &phrases::verdict(verdict),
            &time,
        )?;
        if similar.len() == MAX_LINES {
            printer.paragraph(2, Tone::Faint, "… more like these are counted at the end.")?;
        }
        printer.flush()
    }

    /// Sets the report that follows apart from the live lines.
    pub fn end(self, printer: &mut Printer<impl Write>) -> io::Result<()> {
        if self.announced.is_empty() {
            return Ok(());
        }
        printer.blank()?;
        printer.line(&[(Tone::Faint, &"─".repeat(printer.width()))])?;
        printer.blank()
    }
}
