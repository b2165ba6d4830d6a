//! The text for the pairs that were asked about.

use std::io::{self, Write};

use podpath_analysis::policy::reach::{Check, Evaluator, Reach, Reply, explain};
use podpath_analysis::prose::{counted, sentence};

use super::{Answers, mark, outcome, port};
use crate::render::{Printer, Tone};

/// Beyond this many answers that are not `allowed`, only `--verbose` explains each.
const MAX_EXPLAINED: usize = 6;

pub fn write(answers: &Answers<'_>, printer: &mut Printer<impl Write>) -> io::Result<()> {
    let evaluator = Evaluator::new(answers.objects);
    let count = |result| answers.replies.iter().filter(|reply| reply.result == result).count();
    let is_short = count(Reach::Denied) <= MAX_EXPLAINED;
    for reply in answers.replies {
        let heading = format!("{} → {} {}", reply.from, reply.to, port(reply));
        printer.wrapped(&[mark(reply.result)], &[(Tone::Strong, &heading)])?;
        printer.paragraph(2, Tone::Plain, &sentence(&outcome(reply)))?;
        if let Some(before) = reply.before {
            let was = if before == reply.result { "also" } else { "it is" };
            printer.paragraph(2, Tone::Plain, &format!("Without the change, {was} {}.", before.name()))?;
        }
        if answers.verbose || (is_short && reply.result == Reach::Denied) {
            details(reply, &evaluator, answers.verbose, printer)?;
        }
    }
    if answers.replies.len() > 1 {
        let results = [Reach::Allowed, Reach::Denied, Reach::Unknown].into_iter().filter(|&it| count(it) > 0);
        let counts: Vec<_> = results.map(|result| format!("{} {}", count(result), result.name())).collect();
        let hint = if is_short || answers.verbose { "" } else { " With -v, each is explained." };
        let all = counted(answers.replies.len() as u64, "answer");
        printer.blank()?;
        printer.paragraph(0, Tone::Strong, &format!("{all}: {}.{hint}", counts.join(", ")))?;
    }
    Ok(())
}

fn details(
    reply: &Reply,
    evaluator: &Evaluator<'_>,
    verbose: bool,
    printer: &mut Printer<impl Write>,
) -> io::Result<()> {
    let Some(question) = reply.questions.first() else { return Ok(()) };
    if reply.partly_allowed {
        let text = "The answer differs among the pods or nodes behind these names. This is one pair that is not allowed.";
        printer.field("Note", Tone::Plain, text)?;
    }
    let answer = evaluator.answer(question);
    let shown = answer.checks.iter().filter(|check| verbose || check.result == Reach::Denied);
    for (place, check) in shown.enumerate() {
        let label = if place == 0 || verbose { "At" } else { "Also" };
        printer.field(label, Tone::Plain, &position(check, evaluator))?;
        printer.fields("Why", explain(evaluator, check, verbose))?;
    }
    Ok(())
}

/// The checkpoint, and the other end as it is seen there.
fn position(check: &Check<'_>, evaluator: &Evaluator<'_>) -> String {
    let describe = |address| match evaluator.objects().describe(address) {
        Some(owner) => format!("{address} ({owner})"),
        None => format!("{address}"),
    };
    let (packet, side) = (check.packet, check.at.side);
    match (check.at.host_endpoint(), side) {
        (Some(_), _) => {
            format!("{}, from {} to {}", check.at, describe(packet.source), describe(packet.destination))
        }
        (None, podpath_analysis::policy::Side::Ingress) => {
            format!("{}, from {}", check.at, describe(packet.source))
        }
        (None, _) => format!("{}, to {}", check.at, describe(packet.destination)),
    }
}
