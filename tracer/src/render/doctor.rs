//! `doctor`'s findings for a terminal: what is wrong first, then what was checked, then what a trace can see.

use std::io::{self, Write};

use super::{Printer, Terminal, Tone};
use podpath_analysis::doctor::{CheckFinding, Checkup, Missing, Status, Visibility};
use podpath_analysis::prose;

pub fn checkup(checkup: &Checkup, out: impl Write) -> io::Result<()> {
    let mut printer = Printer::new(out, Terminal::detect());
    let unknown = checkup.checks.iter().any(|check| check.status == Status::Unknown);
    let result = match checkup.findings.len() {
        0 if unknown => "no fault found, but not all could be checked".to_owned(),
        0 => "no fault found".to_owned(),
        count => {
            let failed = checkup.checks.iter().filter(|check| check.status == Status::Failed);
            let names: Vec<_> = failed.map(|check| check.name.replace('_', " ")).collect();
            format!("{} found: {}", prose::counted(count as u64, "fault"), names.join(", "))
        }
    };
    let subject = match &checkup.only {
        Some(only) if only.kernel.is_empty() => only.node.clone(),
        Some(only) => format!("{}, kernel {}", only.node, only.kernel),
        None => prose::counted(checkup.nodes.len() as u64, "node"),
    };
    printer.paragraph(0, Tone::Strong, &format!("{subject}: {result}"))?;
    printer.blank()?;
    for found in &checkup.findings {
        finding(&mut printer, found, checkup.only.as_ref().map(|only| only.node.as_str()))?;
    }
    let width = checkup.checks.iter().map(|check| check.name.len()).max().unwrap_or_default();
    for check in &checkup.checks {
        let mark = match check.status {
            Status::Failed => continue,
            Status::Unknown => (Tone::Unsure, "? "),
            Status::Passed => (Tone::Good, "✓ "),
            Status::Skipped => (Tone::Faint, "- "),
        };
        let name = format!("{:width$}  ", check.name.replace('_', " "));
        printer.wrapped(
            &[mark, (Tone::Strong, &name)],
            &[(Tone::Plain, check.summary.as_deref().unwrap_or_default())],
        )?;
    }
    missing(&mut printer, checkup)?;
    if let Some(only) = checkup.only.as_ref().filter(|only| !only.is_from_bundle) {
        printer.blank()?;
        visibility(&mut printer, &only.tracing)?;
    }
    for node in checkup.nodes.iter().filter(|node| !node.tracing.possible && !node.is_from_bundle) {
        let why = node.tracing.limits.first().map_or("", String::as_str);
        printer.wrapped(
            &[(Tone::Unsure, "! ")],
            &[(Tone::Plain, &format!("podpath can't trace on {}: {why}", node.node))],
        )?;
    }
    printer.flush()
}

/// `only` is the node's name, if there is only one.
pub(super) fn finding(
    printer: &mut Printer<impl Write>,
    found: &CheckFinding,
    only: Option<&str>,
) -> io::Result<()> {
    printer.wrapped(&[(Tone::Bad, "✗ ")], &[(Tone::Strong, &found.summary())])?;
    printer.fields("Node", found.finding.node.iter().filter(|node| Some(node.as_str()) != only))?;
    if let Some(rule) = found.rule() {
        printer.field("Rule", Tone::Plain, &rule.to_string())?;
        printer.field("", Tone::Faint, &rule.text)?;
    }
    printer.fields("Why", &found.finding.why)?;
    if let Some(fix) = &found.finding.fix {
        // A bare command for the only node needs no heading.
        match fix.node_command().filter(|(_, node)| *node == only) {
            Some((command, _)) => printer.command("Fix", command)?,
            None => printer.fix(fix)?,
        }
        printer.fields("", fix.remarks())?;
        printer.following_fixes(fix)?;
    }
    printer.blank()
}

/// What was assumed about the support bundles, what they lack, and how to get it.
fn missing(printer: &mut Printer<impl Write>, checkup: &Checkup) -> io::Result<()> {
    if !checkup.premises.is_empty() {
        printer.blank()?;
    }
    for premise in &checkup.premises {
        printer.wrapped(&[(Tone::Unsure, "! ")], &[(Tone::Plain, premise)])?;
    }
    if checkup.missing.is_empty() {
        return Ok(());
    }
    printer.blank()?;
    printer.paragraph(0, Tone::Strong, "The checks would say more with:")?;
    for Missing { what, command, nodes, checks, .. } in &checkup.missing {
        let is_everywhere = nodes.len() >= checkup.nodes.len() || nodes.is_empty();
        let whose = if is_everywhere { String::new() } else { format!(" of {}", prose::list(nodes, 3)) };
        let checks: Vec<String> = checks.iter().map(|check| check.replace('_', " ")).collect();
        printer.paragraph(
            2,
            Tone::Plain,
            &format!("{what}{whose}, for {}", prose::list(&checks, usize::MAX)),
        )?;
        printer.line(&[(Tone::Plain, "    "), (Tone::Command, command)])?;
    }
    let Some(script) = Missing::script(&checkup.missing) else { return Ok(()) };
    printer.blank()?;
    printer.paragraph(
        0,
        Tone::Plain,
        "Have this run on each node, and give doctor its file beside the bundles:",
    )?;
    printer.line(&[(Tone::Plain, "  "), (Tone::Command, &script)])
}

fn visibility(printer: &mut Printer<impl Write>, visibility: &Visibility) -> io::Result<()> {
    let heading = match visibility.possible {
        true => format!("A trace here sees {}.", prose::list(&visibility.sees, usize::MAX)),
        false => {
            "podpath can't trace here. `podpath explain` still works on this node's saved rules.".to_owned()
        }
    };
    printer.paragraph(0, Tone::Plain, &heading)?;
    visibility
        .limits
        .iter()
        .try_for_each(|limit| printer.wrapped(&[(Tone::Unsure, "! ")], &[(Tone::Plain, limit)]))
}
