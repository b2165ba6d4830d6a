//! The rule that decided, the chains that lead to it, and the candidates if no single rule is known.

use std::io::{self, Write};

use crate::render::{Printer, Tone, phrases};
use podpath_analysis::diagnose::{Steering, SteeringKind};
use podpath_netfilter::{Ending, RuleRef, RuleStep};

/// Deeper chains are indented no further, so that their text keeps its room.
const MAX_INDENT_DEPTH: usize = 6;

/// `steps` end with the rule's own.
pub fn rule(
    printer: &mut Printer<impl Write>,
    rule: &RuleRef,
    steps: &[RuleStep],
    verbose: bool,
) -> io::Result<()> {
    printer.field("Rule", Tone::Plain, &phrases::rule(rule))?;
    printer.field("", Tone::Faint, &rule.text)?;
    let chains = phrases::chains(steps);
    if verbose {
        self::steps(printer, steps)
    } else if chains.len() > 1 {
        printer.field("Via", Tone::Plain, &chains.join(" → "))
    } else {
        Ok(())
    }
}

/// Every rule that matched, under its hook and table.
pub fn steps(printer: &mut Printer<impl Write>, steps: &[RuleStep]) -> io::Result<()> {
    let mut label = "Steps";
    for (title, run) in phrases::steps_by_table(steps) {
        printer.field(std::mem::take(&mut label), Tone::Strong, &title)?;
        for step in run {
            let indent = " ".repeat(10 + 2 * step.depth.min(MAX_INDENT_DEPTH));
            let (place, text) = (phrases::step_place(step), phrases::step_text(step));
            printer.wrapped(&[(Tone::Plain, &indent)], &[(Tone::Plain, &place)])?;
            printer.wrapped(&[(Tone::Plain, &indent), (Tone::Plain, "  ")], &[(Tone::Faint, &text)])?;
        }
    }
    Ok(())
}

pub fn candidates(printer: &mut Printer<impl Write>, candidates: &[Ending]) -> io::Result<()> {
    for (rule, reasons) in candidates.iter().filter_map(|it| Some((it.rule.as_ref()?, &it.reasons))) {
        printer.field("Maybe", Tone::Plain, &phrases::candidate(rule, reasons))?;
        printer.field("", Tone::Faint, &rule.text)?;
    }
    Ok(())
}

/// Without `verbose`, what every cluster does is told only if it changed an address, and without the rule's text.
pub fn steering(printer: &mut Printer<impl Write>, steering: &[Steering], verbose: bool) -> io::Result<()> {
    let mut label = "Steer";
    for one in steering {
        let in_full = verbose || !one.is_routine();
        if in_full || matches!(one.what, SteeringKind::Dnat | SteeringKind::Snat) {
            printer.field(std::mem::take(&mut label), Tone::Plain, &one.summary)?;
        }
        if let Some(rule) = one.rule.as_ref().filter(|_| in_full) {
            printer.field("", Tone::Faint, &rule.text)?;
        }
    }
    Ok(())
}
