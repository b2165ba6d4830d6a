//! The report for a terminal: failures first, each verdict before its reasons, and like flows once.

mod hops;
pub mod rules;
mod ticker;

use std::collections::BTreeSet;
use std::io::{self, Write};

pub use ticker::Ticker;

use super::digest::{Digest, Fate, Kind};
use super::{Options, Page, Tone, words};
use crate::diagnose::{Outcome, Report, Verdict};
use crate::policy::{Admit, SAVE_COMMAND};
use crate::prose;

/// Without `--verbose`: how many kinds of one fault are explained, and how many are named.
const EXPLAINED: usize = 4;
const NAMED: usize = 12;
/// Without `--verbose`: how many faults are explained. Further ones get their headlines.
const FAULTS: usize = 8;
/// Without `--verbose`: how many kinds of delivered flow are named.
const DELIVERED: usize = 20;

pub fn write(
    digest: &Digest,
    report: &Report,
    options: &Options,
    page: &mut Page<impl Write>,
) -> io::Result<()> {
    if digest.total() == 0 {
        return nothing_matched(report, page);
    }
    flows(digest, options, page)?;
    Text { digest, options, page }.tally(report)
}

/// The report without its closing tally.
pub fn flows(digest: &Digest, options: &Options, page: &mut Page<impl Write>) -> io::Result<()> {
    let mut text = Text { digest, options, page };
    let (delivered, faults): (Vec<_>, Vec<_>) = digest
        .fates()
        .into_iter()
        .partition(|(_, kinds)| kinds.iter().all(|kind| kind.flow.verdict.outcome == Outcome::Delivered));
    let (explained, further) = faults.split_at(faults.len().min(text.limit(FAULTS)));
    for (fate, kinds) in explained {
        text.fault(fate, kinds)?;
    }
    if !further.is_empty() {
        text.further(further)?;
    }
    if !delivered.is_empty() {
        text.delivered(&delivered)?;
    }
    Ok(())
}

/// One kind in full and without colour, for another format to quote.
pub fn quoted(digest: &Digest, kind: &Kind) -> io::Result<String> {
    let (options, mut out) = (Options::default(), Vec::new());
    let mut text = Text { digest, options: &options, page: &mut Page::new(&mut out, options.terminal) };
    text.headline(kind, &words::fate_in_full(&kind.flow))?;
    text.in_full(kind, &mut BTreeSet::new())?;
    Ok(String::from_utf8_lossy(&out).into_owned())
}

fn tone(outcome: Outcome) -> Tone {
    match outcome {
        Outcome::Delivered => Tone::Good,
        Outcome::Unknown => Tone::Unsure,
        _ => Tone::Bad,
    }
}

/// The way and its fate: on one line where that fits, and else on two.
fn headline(
    page: &mut Page<impl Write>,
    outcome: Outcome,
    way: &str,
    fate: &str,
    aside: &str,
) -> io::Result<()> {
    let mark = format!("{} ", words::mark(outcome));
    let emphasis = if outcome == Outcome::Delivered { Tone::Plain } else { Tone::Strong };
    let (mark, way) = ((tone(outcome), mark.as_str()), (emphasis, way));
    let (fate, aside) = ((tone(outcome), fate), (Tone::Faint, aside));
    let gap = if aside.1.is_empty() { "" } else { " " };
    let line = [mark, way, (Tone::Plain, "   "), fate, (Tone::Plain, gap), aside];
    let width = |(_, text): &(Tone, &str)| textwrap::core::display_width(&super::clean(text));
    if line.iter().map(width).sum::<usize>() <= page.width() {
        return page.line(&line);
    }
    page.wrapped(&[mark], &[way])?;
    page.wrapped(&[(Tone::Plain, "  ")], &[fate, aside])
}

struct Text<'a, W> {
    digest: &'a Digest,
    options: &'a Options,
    page: &'a mut Page<W>,
}

impl<W: Write> Text<'_, W> {
    fn limit(&self, usual: usize) -> usize {
        if self.options.verbose { usize::MAX } else { usual }
    }

    fn headline(&mut self, kind: &Kind, fate: &str) -> io::Result<()> {
        let flow = &kind.flow;
        let share = words::share(flow, kind.count, self.digest.count_of_pair(kind));
        headline(self.page, flow.verdict.outcome, &words::way(flow), fate, &share)
    }

    /// The first kind in full. Of the next few, only what has not been said yet.
    fn fault(&mut self, fate: &Fate, kinds: &[&Kind]) -> io::Result<()> {
        let (named, rest) = kinds.split_at(kinds.len().min(self.limit(NAMED)));
        let mut said = BTreeSet::new();
        for (place, kind) in named.iter().enumerate() {
            let (verdict, fate) = (&kind.flow.verdict, words::fate_in_full(&kind.flow));
            if self.options.verbose {
                said.clear();
            }
            match said.insert(fate.clone()) {
                true if place < self.limit(EXPLAINED) => self.headline(kind, &fate)?,
                true => self.headline(kind, &words::fate(verdict))?,
                false => self.headline(kind, &format!("{}, as above", words::fate(verdict)))?,
            }
            if place == 0 || self.options.verbose {
                self.in_full(kind, &mut said)?;
                self.page.blank()?;
            } else if place < EXPLAINED {
                self.reasons(kind, &mut said)?;
                self.fix(verdict, &mut said)?;
                self.page.blank()?;
            }
        }
        let left_out = self.left_out(rest, fate.unlisted, "with the same verdict")?;
        if left_out || named.len() > self.limit(EXPLAINED) { self.page.blank() } else { Ok(()) }
    }

    fn further(&mut self, faults: &[(&Fate, Vec<&Kind>)]) -> io::Result<()> {
        let firsts = faults.iter().take(NAMED).filter_map(|(_, kinds)| kinds.first());
        firsts.copied().try_for_each(|kind| self.headline(kind, &words::fate_in_full(&kind.flow)))?;
        let others = prose::counted(faults.len() as u64, "further fault");
        self.page.paragraph(2, Tone::Faint, &format!("--verbose explains the {others}."))?;
        self.page.blank()
    }

    fn in_full(&mut self, kind: &Kind, said: &mut BTreeSet<String>) -> io::Result<()> {
        let verdict = &kind.flow.verdict;
        self.page.blank()?;
        if hops::write(&kind.flow, self.options.verbose, self.page)? {
            self.page.blank()?;
        }
        self.reasons(kind, said)?;
        self.fix(verdict, said)?;
        if let Some(rule) = &verdict.rule {
            rules::rule(self.page, rule, &verdict.steps, self.options.verbose)?;
        }
        rules::candidates(self.page, &verdict.candidates)?;
        let basis = words::basis(verdict, kind.first_seen, kind.last_seen, self.options.verbose);
        self.page.field("Basis", Tone::Faint, &basis)
    }

    fn reasons(&mut self, kind: &Kind, said: &mut BTreeSet<String>) -> io::Result<()> {
        let own = words::reasons(&kind.flow.verdict).filter(|reason| said.insert(reason.clone()));
        self.page.fields("Why", own.chain(self.digest.common_ground(kind)))
    }

    fn fix(&mut self, verdict: &Verdict, said: &mut BTreeSet<String>) -> io::Result<()> {
        let Some(fix) = &verdict.fix else { return Ok(()) };
        if !said.insert(format!("{:?} {fix}", verdict.fix_node)) {
            return Ok(());
        }
        match &verdict.fix_node {
            Some(node) => {
                self.page.field("Fix", Tone::Plain, &format!("On {node}, as root:"))?;
                self.page.command("", fix)?;
            }
            None => self.page.field("Fix", Tone::Plain, fix)?,
        }
        self.page.fields("", verdict.fix_note.iter().filter(|&note| said.insert(note.clone())))?;
        let commands = match (&verdict.admit, self.options.fix_command.as_deref()) {
            (Some(Admit::Openings(_)), Some(command)) => vec![command],
            // Where another file of objects was given, saving them anew would not change what the command reads.
            (Some(Admit::NeedsObjects(_)), Some(command)) if command.contains(" --objects cluster.yaml ") => {
                vec![SAVE_COMMAND, command]
            }
            _ => Vec::new(),
        };
        let mut new = commands.into_iter().filter(|&command| said.insert(command.to_owned()));
        new.try_for_each(|command| self.page.command("", command))
    }

    fn delivered(&mut self, fates: &[(&Fate, Vec<&Kind>)]) -> io::Result<()> {
        let kinds: Vec<&Kind> = fates.iter().flat_map(|(_, kinds)| kinds).copied().collect();
        let (named, rest) = kinds.split_at(kinds.len().min(self.limit(DELIVERED)));
        for (place, kind) in named.iter().enumerate() {
            if self.options.verbose && place > 0 {
                self.page.blank()?;
            }
            self.headline(kind, &words::fate(&kind.flow.verdict))?;
            if self.options.verbose {
                self.in_full(kind, &mut BTreeSet::new())?;
                continue;
            }
            self.page.fields("Note", words::reasons(&kind.flow.verdict))?;
        }
        self.left_out(rest, fates.iter().map(|(fate, _)| fate.unlisted).sum(), "delivered")?;
        self.page.blank()
    }

    /// Says how many flows were not named, and whether there were any.
    fn left_out(&mut self, kinds: &[&Kind], unlisted: u64, what: &str) -> io::Result<bool> {
        let count = kinds.iter().map(|kind| kind.count).sum::<u64>() + unlisted;
        if count > 0 {
            let option = if unlisted == 0 { "--verbose" } else { "-o json" };
            let more = prose::counted(count, "more flow");
            self.page.paragraph(2, Tone::Faint, &format!("… and {more} {what}; {option} lists them."))?;
        }
        Ok(count > 0)
    }

    fn tally(&mut self, report: &Report) -> io::Result<()> {
        let tally = words::tally(&self.digest.outcomes);
        let recorded = words::recorded(&report.nodes);
        self.page.wrapped(&[], &[(Tone::Strong, &tally), (Tone::Plain, &recorded)])
    }
}

fn nothing_matched(report: &Report, page: &mut Page<impl Write>) -> io::Result<()> {
    page.line(&[(Tone::Unsure, "? "), (Tone::Strong, "No flow matched, so there is no verdict.")])?;
    page.blank()?;
    for watched in words::watched(&report.nodes) {
        page.paragraph(2, Tone::Plain, &watched)?;
    }
    page.blank()?;
    page.fields("Try", words::IF_NOTHING_MATCHED)
}
