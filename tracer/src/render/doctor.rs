//! `doctor`'s findings for a terminal: what is wrong first, then what was checked, then what a trace can see.

use std::io::{self, Write};

use super::{Page, Terminal, Tone};
use crate::doctor::{Checkup, Finding, Sight, Status};
use crate::prose;

pub fn checkup(checkup: &Checkup, out: impl Write) -> io::Result<()> {
    let mut page = Page::new(out, Terminal::detect());
    let unknown = checkup.checks.iter().any(|check| check.status == Status::Unknown);
    let result = match checkup.findings.len() {
        0 if unknown => "no fault found, but not all could be checked".to_owned(),
        0 => "no fault found".to_owned(),
        count => format!("{} found", prose::counted(count as u64, "fault")),
    };
    page.paragraph(0, Tone::Strong, &format!("{}, kernel {}: {result}", checkup.node, checkup.kernel))?;
    page.blank()?;
    for found in &checkup.findings {
        finding(&mut page, found)?;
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
        page.wrapped(
            &[mark, (Tone::Strong, &name)],
            &[(Tone::Plain, check.summary.as_deref().unwrap_or_default())],
        )?;
    }
    page.blank()?;
    sight(&mut page, &checkup.tracing)?;
    page.flush()
}

fn finding(page: &mut Page<impl Write>, finding: &Finding) -> io::Result<()> {
    page.wrapped(&[(Tone::Bad, "✗ ")], &[(Tone::Strong, &finding.summary)])?;
    if let Some(rule) = &finding.rule {
        page.field("Rule", Tone::Plain, &rule.to_string())?;
        page.field("", Tone::Faint, &rule.text)?;
    }
    for (at, why) in finding.why.iter().enumerate() {
        page.field(if at == 0 { "Why" } else { "" }, Tone::Plain, why)?;
    }
    match finding.fix_node {
        Some(_) => page.command("Fix", &finding.fix)?,
        None => page.field("Fix", Tone::Plain, &finding.fix)?,
    }
    page.blank()
}

fn sight(page: &mut Page<impl Write>, sight: &Sight) -> io::Result<()> {
    let heading = match sight.possible {
        true => format!("A trace here sees {}.", prose::list(&sight.sees, usize::MAX)),
        false => {
            "podpath can't trace here. `podpath explain` still works on this node's saved rules.".to_owned()
        }
    };
    page.paragraph(0, Tone::Plain, &heading)?;
    sight.limits.iter().try_for_each(|limit| page.wrapped(&[(Tone::Unsure, "! ")], &[(Tone::Plain, limit)]))
}
