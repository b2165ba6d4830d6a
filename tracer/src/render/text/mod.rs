//! The report for a terminal: failures first, each verdict before its reasons, and similar flows once.

mod hops;
mod live;
pub mod overview;
pub mod rules;

use std::collections::BTreeSet;
use std::io::{self, Write};

pub use live::LiveLines;

use super::groups::{FlowGroup, FlowGroups, VerdictGroup};
use super::heading::Heading;
use super::overview::Overview;
use super::status::Status;
use super::{Options, Printer, Tone, phrases};
use podpath_analysis::Command;
use podpath_analysis::diagnose::{Report, Verdict};
use podpath_analysis::policy::PolicyFix;
use podpath_analysis::prose;

/// Without `--verbose`: how many groups of one fault are explained, and how many are named.
const MAX_EXPLAINED: usize = 4;
const MAX_NAMED: usize = 12;
/// Without `--verbose`: how many faults are explained. Further ones get their headlines.
const MAX_FAULTS: usize = 8;
/// Without `--verbose`: how many groups of delivered flows are named.
const MAX_DELIVERED: usize = 20;

pub fn write(
    groups: &FlowGroups,
    overview: &Overview,
    report: &Report,
    options: &Options,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    if groups.total() == 0 {
        return nothing_matched(report, printer);
    }
    let heading = Heading::of(groups, overview);
    if heading.status != Status::Healthy {
        self::heading(&heading, printer)?;
    }
    flows(groups, overview, options, printer)?;
    overview::paths(&report.paths, options.verbose, printer)?;
    overview::limits(&overview.limits, printer)?;
    super::baseline::write(report.baseline.as_ref(), options.verbose, printer)?;
    Text { groups, overview, options, printer }.totals(report)
}

pub fn heading(heading: &Heading, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let symbol = format!("{} ", heading.status.symbol());
    printer.wrapped(&[(heading.status.tone(), &symbol)], &[(Tone::Strong, &heading.text)])?;
    printer.blank()
}

/// The report without its heading and totals.
pub fn flows(
    groups: &FlowGroups,
    overview: &Overview,
    options: &Options,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let mut text = Text { groups, overview, options, printer };
    let (delivered, faults): (Vec<_>, Vec<_>) = groups
        .by_verdict()
        .into_iter()
        .partition(|(_, members)| members.iter().all(|group| group.status() == Status::Healthy));
    let (explained, further) = faults.split_at(faults.len().min(text.limit(MAX_FAULTS)));
    for (same_verdict, members) in explained {
        text.fault(same_verdict, members)?;
    }
    if !further.is_empty() {
        text.further(further)?;
    }
    if !delivered.is_empty() {
        text.delivered(&delivered)?;
    }
    Ok(())
}

/// One group in full and without colour, for another format to quote.
pub fn quoted(groups: &FlowGroups, overview: &Overview, group: &FlowGroup) -> io::Result<String> {
    let (options, mut out) = (Options::default(), Vec::new());
    let mut text =
        Text { groups, overview, options: &options, printer: &mut Printer::new(&mut out, options.terminal) };
    text.headline(group, &phrases::verdict_in_full(&group.flow))?;
    text.in_full(group, &mut BTreeSet::new())?;
    Ok(String::from_utf8_lossy(&out).into_owned())
}

/// The client, the target and the verdict: on one line where that fits, and else on two.
fn headline(
    printer: &mut Printer<impl Write>,
    status: Status,
    ends: &str,
    result: &str,
    note: &str,
) -> io::Result<()> {
    let symbol = format!("{} ", status.symbol());
    let emphasis = if status == Status::Healthy { Tone::Plain } else { Tone::Strong };
    let (symbol, ends) = ((status.tone(), symbol.as_str()), (emphasis, ends));
    let (result, note) = ((status.tone(), result), (Tone::Faint, note));
    let gap = if note.1.is_empty() { "" } else { " " };
    let line = [symbol, ends, (Tone::Plain, "   "), result, (Tone::Plain, gap), note];
    let width = |(_, text): &(Tone, &str)| textwrap::core::display_width(&super::clean(text));
    if line.iter().map(width).sum::<usize>() <= printer.width() {
        return printer.line(&line);
    }
    printer.wrapped(&[symbol], &[ends])?;
    printer.wrapped(&[(Tone::Plain, "  ")], &[result, note])
}

struct Text<'a, W> {
    groups: &'a FlowGroups,
    overview: &'a Overview,
    options: &'a Options,
    printer: &'a mut Printer<W>,
}

impl<W: Write> Text<'_, W> {
    fn limit(&self, usual: usize) -> usize {
        if self.options.verbose { usize::MAX } else { usual }
    }

    fn headline(&mut self, group: &FlowGroup, result: &str) -> io::Result<()> {
        let flow = &group.flow;
        let share = phrases::share(flow, group.count, self.groups.count_of_pair(group));
        // Other groups have a field for their times.
        let times =
            group.times.in_words().filter(|_| group.status() == Status::Healthy && !self.options.verbose);
        let note = phrases::in_parentheses(share.into_iter().chain(times));
        headline(self.printer, group.status(), &phrases::client_to_server(flow), result, &note)
    }

    /// The first group in full. Of the next few, only what has not been printed yet.
    fn fault(&mut self, same_verdict: &VerdictGroup, members: &[&FlowGroup]) -> io::Result<()> {
        let (named, rest) = members.split_at(members.len().min(self.limit(MAX_NAMED)));
        let mut printed = BTreeSet::new();
        for (index, group) in named.iter().enumerate() {
            let (verdict, result) = (&group.flow.verdict, phrases::verdict_in_full(&group.flow));
            if self.options.verbose {
                printed.clear();
            }
            match printed.insert(result.clone()) {
                true if index < self.limit(MAX_EXPLAINED) => self.headline(group, &result)?,
                true => self.headline(group, &phrases::verdict(verdict))?,
                false => self.headline(group, &format!("{}, as above", phrases::verdict(verdict)))?,
            }
            if index == 0 || self.options.verbose {
                self.in_full(group, &mut printed)?;
                self.printer.blank()?;
            } else if index < MAX_EXPLAINED {
                self.reasons(group, &mut printed)?;
                self.fix(verdict, &mut printed)?;
                self.printer.blank()?;
            }
        }
        let left_out = self.left_out(rest, same_verdict.unlisted, "with the same verdict")?;
        if left_out || named.len() > self.limit(MAX_EXPLAINED) { self.printer.blank() } else { Ok(()) }
    }

    fn further(&mut self, faults: &[(&VerdictGroup, Vec<&FlowGroup>)]) -> io::Result<()> {
        let firsts = faults.iter().take(MAX_NAMED).filter_map(|(_, members)| members.first());
        firsts.copied().try_for_each(|group| self.headline(group, &phrases::verdict_in_full(&group.flow)))?;
        let others = prose::counted(faults.len() as u64, "other fault");
        self.printer.paragraph(2, Tone::Faint, &format!("--verbose explains the {others}."))?;
        self.printer.blank()
    }

    fn in_full(&mut self, group: &FlowGroup, printed: &mut BTreeSet<String>) -> io::Result<()> {
        let verdict = &group.flow.verdict;
        if self.options.verbose || group.status() != Status::Degraded && !phrases::is_in_the_answer(verdict) {
            self.printer.blank()?;
            if hops::write(&group.flow, self.options.verbose, self.printer)? {
                self.printer.blank()?;
            }
        }
        self.reasons(group, printed)?;
        self.fix(verdict, printed)?;
        if let Some(rule) = &verdict.rule {
            rules::rule(self.printer, rule, &verdict.steps, self.options.verbose)?;
        }
        rules::candidates(self.printer, &verdict.candidates)?;
        rules::steering(self.printer, &verdict.steering, self.options.verbose)?;
        let basis = phrases::basis(verdict, group.first_seen, group.last_seen, self.options.verbose);
        self.printer.field("Basis", Tone::Faint, &basis)
    }

    fn reasons(&mut self, group: &FlowGroup, printed: &mut BTreeSet<String>) -> io::Result<()> {
        let verdict = &group.flow.verdict;
        let reasons = phrases::reasons(verdict).chain(self.overview.difference(verdict));
        self.printer.fields("Why", reasons.filter(|reason| printed.insert(reason.clone())))?;
        self.printer.fields("Time", group.times.in_words())
    }

    fn fix(&mut self, verdict: &Verdict, printed: &mut BTreeSet<String>) -> io::Result<()> {
        let Some(fix) = phrases::fix(verdict) else { return Ok(()) };
        if !printed.insert(fix.to_string()) {
            return Ok(());
        }
        self.printer.fix(fix)?;
        self.printer.fields("", fix.remarks())?;
        let commands = match (&verdict.policy_fix, &self.options.fix_command) {
            (Some(PolicyFix::Openings(_)), Some(apply)) => vec![apply.command.clone()],
            // If another file of objects was given, saving them again would not change what the command reads.
            (Some(PolicyFix::NeedsObjects(_)), Some(apply)) if apply.reads_saved_objects => {
                vec![Command::save_objects(), apply.command.clone()]
            }
            _ => Vec::new(),
        };
        let mut new = commands.iter().filter(|command| printed.insert(command.to_string()));
        new.try_for_each(|command| self.printer.command("", command))?;
        self.printer.following_fixes(fix)
    }

    fn delivered(&mut self, by_verdict: &[(&VerdictGroup, Vec<&FlowGroup>)]) -> io::Result<()> {
        let members: Vec<&FlowGroup> = by_verdict.iter().flat_map(|(_, members)| members).copied().collect();
        let (named, rest) = members.split_at(members.len().min(self.limit(MAX_DELIVERED)));
        for (index, group) in named.iter().enumerate() {
            if self.options.verbose && index > 0 {
                self.printer.blank()?;
            }
            self.headline(group, &phrases::verdict(&group.flow.verdict))?;
            if self.options.verbose {
                self.in_full(group, &mut BTreeSet::new())?;
                continue;
            }
            self.printer.fields("Note", phrases::reasons(&group.flow.verdict))?;
        }
        self.left_out(
            rest,
            by_verdict.iter().map(|(same_verdict, _)| same_verdict.unlisted).sum(),
            "delivered",
        )?;
        self.printer.blank()
    }

    /// Says how many flows were not named, and whether there were any.
    fn left_out(&mut self, members: &[&FlowGroup], unlisted: u64, what: &str) -> io::Result<bool> {
        let count = members.iter().map(|group| group.count).sum::<u64>() + unlisted;
        if count > 0 {
            let option = if unlisted == 0 { "--verbose" } else { "-o json" };
            let more = prose::counted(count, "more flow");
            self.printer.paragraph(2, Tone::Faint, &format!("… and {more} {what}; {option} lists them."))?;
        }
        Ok(count > 0)
    }

    fn totals(&mut self, report: &Report) -> io::Result<()> {
        let totals = phrases::totals(self.groups);
        let recorded = phrases::recorded(&report.nodes);
        self.printer.wrapped(&[], &[(Tone::Strong, &totals), (Tone::Plain, &recorded)])
    }
}

fn nothing_matched(report: &Report, printer: &mut Printer<impl Write>) -> io::Result<()> {
    printer.line(&[(Tone::Unsure, "? "), (Tone::Strong, &phrases::sentence(phrases::NOTHING_MATCHED))])?;
    printer.blank()?;
    for watched in phrases::watched(&report.nodes) {
        printer.paragraph(2, Tone::Plain, &watched)?;
    }
    printer.blank()?;
    printer.fields("Try", phrases::if_nothing_matched(&report.nodes))
}
