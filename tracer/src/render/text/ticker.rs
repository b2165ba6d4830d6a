//! The lines that a live trace prints as flows settle: one for each new kind of verdict.

use std::io::{self, Write};

use foldhash::HashSet;

use crate::diagnose::{Cause, FlowReport, Outcome};
use crate::render::digest::KindKey;
use crate::render::{Page, Tone, words};

/// Lines for each outcome, cause and firewall rule. A port scan must not scroll another fault away.
const LINES: usize = 20;

type Group = (Outcome, Option<Cause>, Option<String>);

#[derive(Default)]
pub struct Ticker {
    announced: foldhash::HashMap<Group, HashSet<KindKey>>,
}

impl Ticker {
    pub fn announce(&mut self, flow: &FlowReport, page: &mut Page<impl Write>) -> io::Result<()> {
        let verdict = &flow.verdict;
        let rule = verdict.rule.as_ref().filter(|_| verdict.cause == Some(Cause::Firewall));
        let group = (verdict.outcome, verdict.cause, rule.map(|rule| rule.text.to_string()));
        let like = self.announced.entry(group).or_default();
        if like.len() >= LINES || !like.insert(KindKey::of(flow)) {
            return Ok(());
        }
        let time = format!("({})", words::clock(flow.first_seen));
        super::headline(page, verdict.outcome, &words::way(flow), &words::fate(verdict), &time)?;
        if like.len() == LINES {
            page.paragraph(2, Tone::Faint, "… more like these are counted at the end.")?;
        }
        page.flush()
    }

    /// Sets the report that follows apart from the live lines.
    pub fn end(self, page: &mut Page<impl Write>) -> io::Result<()> {
        if self.announced.is_empty() {
            return Ok(());
        }
        page.blank()?;
        page.line(&[(Tone::Faint, &"─".repeat(page.width()))])?;
        page.blank()
    }
}
