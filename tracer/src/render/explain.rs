//! `podpath explain` for a terminal: the result first, then why, the rule or the candidates, and the fix.

use std::io::{self, Write};

use super::fix::Fixes;
use super::text::rules;
use super::{FixScope, Page, Tone, warn, words};
use crate::diagnose::Explanation;
use crate::netfilter::{Action, Decision, Ending, Step};
use crate::prose;

/// Without `--verbose`: how many candidates of one result are shown.
const SHOWN: usize = 4;

/// `fix_command` prints the NetworkPolicy that admits the packet.
pub fn write(
    explanation: &Explanation,
    verbose: bool,
    fix_command: Option<&str>,
    page: &mut Page<impl Write>,
) -> io::Result<()> {
    headline(explanation, page)?;
    page.blank()?;
    page.field("Way", Tone::Plain, &explanation.ways.join("; or "))?;
    page.field("Why", Tone::Plain, &explanation.summary)?;
    for reason in &explanation.why {
        page.field("", Tone::Plain, &words::sentence(reason))?;
    }
    if let Some(with) = explanation.reject_with {
        page.field("", Tone::Plain, &format!("The sender gets {with}."))?;
    }
    if !verbose {
        translations(&explanation.steps, page)?;
    }
    if let Some(rule) = &explanation.rule {
        // An accepted packet goes on to further hooks after the rule.
        let own = explanation.steps.iter().rposition(|step| step.rule == *rule);
        let steps = explanation.steps.split_at(own.map_or(0, |own| own + 1)).0;
        rules::rule(page, rule, steps, false)?;
    }
    if verbose {
        rules::steps(page, &explanation.steps)?;
    }
    candidates(explanation, verbose, page)?;
    fix(explanation, fix_command, page)?;
    let mut label = "Note";
    for premise in &explanation.premises {
        page.field(std::mem::take(&mut label), Tone::Faint, premise)?;
    }
    page.flush()
}

/// `-o fix`. Empty, with a warning, where no NetworkPolicy would help.
pub fn fix_manifests(explanation: &Explanation, scope: FixScope) -> anyhow::Result<String> {
    if let Some(fixes) = explanation.admit.as_ref().and_then(Fixes::admitting) {
        return fixes.conclude(scope);
    }
    let fix = explanation.fix.as_deref().unwrap_or_default();
    warn(format_args!("there is no NetworkPolicy to write. {}\n{fix}", explanation.summary));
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

fn headline(explanation: &Explanation, page: &mut Page<impl Write>) -> io::Result<()> {
    let (tone, mark) = match explanation.result {
        Decision::Accept => (Tone::Good, "✓ "),
        Decision::Unknown => (Tone::Unsure, "? "),
        Decision::Drop | Decision::Reject => (Tone::Bad, "✗ "),
    };
    let fate = format!("{}{}", result(explanation.result), explanation.cause.map_or("", words::cause));
    page.wrapped(
        &[(tone, mark)],
        &[(Tone::Strong, &format!("{}:", explanation.ends.join(" → "))), (tone, &fate)],
    )
}

fn translations(steps: &[Step], page: &mut Page<impl Write>) -> io::Result<()> {
    for step in steps {
        let (side, to) = match &step.action {
            Action::Dnat(to) => ("destination", to),
            Action::Snat(to) => ("source", to),
            _ => continue,
        };
        let to = to.as_deref().unwrap_or("an address that the kernel picks");
        page.field("NAT", Tone::Plain, &format!("the {side} becomes {to} ({})", step.rule))?;
    }
    Ok(())
}

fn candidates(explanation: &Explanation, verbose: bool, page: &mut Page<impl Write>) -> io::Result<()> {
    let mut left_out = 0;
    for alike in explanation.candidates.chunk_by(|a, b| a.result == b.result) {
        let (shown, rest) = alike.split_at(if verbose { alike.len() } else { alike.len().min(SHOWN) });
        left_out += rest.len();
        for candidate in shown.iter().filter(|candidate| !repeats_summary(candidate, explanation)) {
            self::candidate(candidate, page)?;
        }
    }
    if left_out + explanation.omitted > 0 {
        let more = prose::counted((left_out + explanation.omitted) as u64, "more candidate");
        let hint = if left_out > 0 { "; --verbose lists more" } else { "" };
        page.field("", Tone::Faint, &format!("… and {more}{hint}."))?;
    }
    Ok(())
}

fn repeats_summary(candidate: &Ending, explanation: &Explanation) -> bool {
    let is_gap = candidate.result == Decision::Unknown && candidate.rule.is_none();
    is_gap && candidate.reasons.first().is_some_and(|why| explanation.summary.contains(why))
}

fn candidate(candidate: &Ending, page: &mut Page<impl Write>) -> io::Result<()> {
    let (note, conditions) = candidate.note_and_conditions();
    let preposition = if note.is_some() { "at" } else { "by" };
    let place = candidate.rule.as_ref().map(|rule| format!(" {preposition} {rule}")).unwrap_or_default();
    let rest = match (note, conditions) {
        (Some(note), _) => format!(": {note}"),
        (None, []) => ", as far as podpath can follow the rules".to_owned(),
        (None, _) => String::new(),
    };
    page.field("Maybe", Tone::Plain, &format!("{}{place}{rest}", result(candidate.result)))?;
    if let Some(rule) = &candidate.rule {
        page.field("", Tone::Faint, &rule.text)?;
    }
    for (word, condition) in std::iter::once("if").chain(std::iter::repeat("and")).zip(conditions) {
        page.wrapped(&[(Tone::Plain, &format!("{word:>11} "))], &[(Tone::Plain, condition)])?;
    }
    Ok(())
}

fn fix(explanation: &Explanation, fix_command: Option<&str>, page: &mut Page<impl Write>) -> io::Result<()> {
    let Some(fix) = &explanation.fix else { return Ok(()) };
    if explanation.fix_is_command {
        page.field("Fix", Tone::Plain, "On the node, as root:")?;
        page.command("", fix)?;
        return explanation.fix_note.iter().try_for_each(|note| page.field("", Tone::Plain, note));
    }
    page.field("Fix", Tone::Plain, fix)?;
    fix_command.map_or(Ok(()), |command| page.command("", command))
}
