//! `podpath explain` for a terminal: the result first, then why, the rule or the candidates, and the fix.

use std::io::{self, Write};

use super::fix::Fixes;
use super::text::rules;
use super::{FixScope, Printer, Tone, phrases, warn};
use podpath_analysis::diagnose::Explanation;
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::policy::PolicyFix;
use podpath_analysis::{Command, prose};
use podpath_netfilter::{Decision, Ending, NatKind, Translation};

/// Without `--verbose`: how many candidates of one result are shown.
const MAX_CANDIDATES: usize = 4;

/// `fix_command` prints the NetworkPolicy that allows the packet.
pub fn write(
    explanation: &Explanation,
    verbose: bool,
    fix_command: Option<&Command>,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    headline(explanation, printer)?;
    printer.blank()?;
    printer.field("Path", Tone::Plain, &explanation.ways.join("; or "))?;
    printer.field("Why", Tone::Plain, &explanation.summary)?;
    for reason in &explanation.why {
        printer.field("", Tone::Plain, &phrases::sentence(reason))?;
    }
    if let Some(with) = explanation.reject_with {
        printer.field("", Tone::Plain, &format!("The sender gets {with}."))?;
    }
    for possible in explanation.nat.chunk_by(|a, b| a.what == b.what) {
        translations(possible, verbose, printer)?;
    }
    if let Some(rule) = &explanation.rule {
        // An accepted packet goes on to further hooks after the rule.
        let own = explanation.steps.iter().rposition(|step| step.rule == *rule);
        let steps = explanation.steps.split_at(own.map_or(0, |own| own + 1)).0;
        rules::rule(printer, rule, steps, false)?;
    }
    if verbose {
        rules::steps(printer, &explanation.steps)?;
    }
    candidates(explanation, verbose, printer)?;
    fix(explanation, fix_command, printer)?;
    let mut label = "Note";
    for premise in &explanation.premises {
        printer.field(std::mem::take(&mut label), Tone::Faint, premise)?;
    }
    printer.flush()
}

/// `-o fix`. Empty, with a warning, where no NetworkPolicy would help.
pub fn fix_manifests(
    explanation: &Explanation,
    objects: &Objects,
    scope: FixScope,
) -> anyhow::Result<String> {
    if let Some(policy_fix @ (PolicyFix::Openings(_) | PolicyFix::NeedsObjects(_))) = &explanation.policy_fix
    {
        let mut fixes = Fixes::default();
        fixes.add_policy_fix(policy_fix);
        return fixes.conclude(objects, scope);
    }
    let fix = explanation.fix.as_ref().map(super::fix::lines).unwrap_or_default();
    warn(format_args!("there is no NetworkPolicy to write. {}{fix}", explanation.summary));
    Ok(String::new())
}

fn result(decision: Decision) -> &'static str {
    match decision {
        Decision::Accept => "accepted",
        Decision::Drop => "dropped",
        Decision::Reject => "rejected",
        Decision::Unknown => "unknown",
    }
}

fn headline(explanation: &Explanation, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let (tone, symbol) = match explanation.result {
        Decision::Accept => (Tone::Good, "✓ "),
        Decision::Unknown => (Tone::Unsure, "? "),
        Decision::Drop | Decision::Reject => (Tone::Bad, "✗ "),
    };
    let result_text = format!(
        "{}{}",
        result(explanation.result),
        explanation.cause.map(phrases::cause).unwrap_or_default()
    );
    printer.wrapped(
        &[(tone, symbol)],
        &[(Tone::Strong, &format!("{}:", explanation.ends.join(" → "))), (tone, &result_text)],
    )
}

/// All are of one kind, and only one happens.
fn translations(
    possible: &[Translation],
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let side = if possible.iter().all(|it| it.what == NatKind::Dnat) { "destination" } else { "source" };
    let clause = |Translation { to, rule, .. }: &Translation| match (to, rule) {
        (_, None) => "stays as it is".to_owned(),
        (Some(to), Some(rule)) => format!("becomes {to} ({rule})"),
        (None, Some(rule)) => format!("becomes an address that the kernel picks ({rule})"),
    };
    let (rules, unchanged) = possible.split_at(possible.partition_point(|it| it.rule.is_some()));
    let (shown, rest) = rules.split_at(if verbose { rules.len() } else { rules.len().min(MAX_CANDIDATES) });
    let more =
        (!rest.is_empty()).then(|| format!("becomes one of {} more, which --verbose lists", rest.len()));
    let mut clauses = shown.iter().map(clause).chain(more).chain(unchanged.iter().map(clause));
    let either = if possible.len() > 1 { "either " } else { "" };
    printer.field(
        "NAT",
        Tone::Plain,
        &format!("the {side} {either}{}", clauses.next().unwrap_or_default()),
    )?;
    clauses.try_for_each(|clause| printer.field("", Tone::Plain, &format!("or {clause}")))
}

fn candidates(explanation: &Explanation, verbose: bool, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let mut left_out = 0;
    for alike in explanation.candidates.chunk_by(|a, b| a.result == b.result) {
        let (shown, rest) =
            alike.split_at(if verbose { alike.len() } else { alike.len().min(MAX_CANDIDATES) });
        left_out += rest.len();
        for candidate in shown.iter().filter(|candidate| !explanation.is_in_summary(candidate)) {
            self::candidate(candidate, printer)?;
        }
    }
    if left_out + explanation.omitted > 0 {
        let more = prose::counted((left_out + explanation.omitted) as u64, "more candidate");
        let hint = if left_out > 0 { "; --verbose lists more" } else { "" };
        printer.field("", Tone::Faint, &format!("… and {more}{hint}."))?;
    }
    Ok(())
}

fn candidate(candidate: &Ending, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let (note, conditions) = candidate.note_and_conditions();
    let preposition = if note.is_some() { "at" } else { "by" };
    let place = candidate.rule.as_ref().map(|rule| format!(" {preposition} {rule}")).unwrap_or_default();
    let rest = match (note, conditions) {
        (Some(note), _) => format!(": {note}"),
        (None, []) => ", as far as podpath can follow the rules".to_owned(),
        (None, _) => String::new(),
    };
    printer.field("Maybe", Tone::Plain, &format!("{}{place}{rest}", result(candidate.result)))?;
    if let Some(rule) = &candidate.rule {
        printer.field("", Tone::Faint, &rule.text)?;
    }
    for (word, condition) in std::iter::once("if").chain(std::iter::repeat("and")).zip(conditions) {
        printer.wrapped(&[(Tone::Plain, &format!("{word:>11} "))], &[(Tone::Plain, condition)])?;
    }
    Ok(())
}

fn fix(
    explanation: &Explanation,
    fix_command: Option<&Command>,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let Some(fix) = &explanation.fix else { return Ok(()) };
    printer.fix(fix)?;
    printer.fields("", fix.remarks())?;
    fix_command.map_or(Ok(()), |command| printer.command("", command))?;
    printer.following_fixes(fix)
}
