//! The rule that decided, the way to it through the chains, and the candidates where there is no one rule.

use std::io::{self, Write};

use crate::netfilter::{Ending, RuleRef, Step};
use crate::render::{Page, Tone, words};

/// Deeper chains are indented no further, so that their text keeps its room.
const DEEPEST: usize = 6;

/// `steps` end with the rule's own.
pub fn rule(page: &mut Page<impl Write>, rule: &RuleRef, steps: &[Step], verbose: bool) -> io::Result<()> {
    page.field("Rule", Tone::Plain, &words::rule(rule))?;
    page.field("", Tone::Faint, &rule.text)?;
    let chains = words::chains(steps);
    if verbose {
        self::steps(page, steps)
    } else if chains.len() > 1 {
        page.field("Via", Tone::Plain, &chains.join(" → "))
    } else {
        Ok(())
    }
}

/// Every rule that matched, under its hook and table.
pub fn steps(page: &mut Page<impl Write>, steps: &[Step]) -> io::Result<()> {
    let mut label = "Steps";
    for (title, run) in words::passages(steps) {
        page.field(std::mem::take(&mut label), Tone::Strong, &title)?;
        for step in run {
            let indent = " ".repeat(10 + 2 * step.depth.min(DEEPEST));
            let (place, text) = (words::step_place(step), words::step_text(step));
            page.wrapped(&[(Tone::Plain, &indent)], &[(Tone::Plain, &place)])?;
            page.wrapped(&[(Tone::Plain, &indent), (Tone::Plain, "  ")], &[(Tone::Faint, &text)])?;
        }
    }
    Ok(())
}

pub fn candidates(page: &mut Page<impl Write>, candidates: &[Ending]) -> io::Result<()> {
    for (rule, reasons) in candidates.iter().filter_map(|it| Some((it.rule.as_ref()?, &it.reasons))) {
        page.field("Maybe", Tone::Plain, &words::candidate(rule, reasons))?;
        page.field("", Tone::Faint, &rule.text)?;
    }
    Ok(())
}
