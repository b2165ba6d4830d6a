//! The results of `podpath verify`: a table that grows as the scenarios end, and JUnit XML.

use std::io::{self, Write};

use podpath_lab::scenario::{Finding, Scenario, Trial};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{Printer, Terminal, Tone, clean};

const COLUMN: usize = 9;

pub struct Table<W> {
    printer: Printer<W>,
    name_width: usize,
}

impl<W: Write> Table<W> {
    pub fn new(out: W, terminal: Terminal, scenarios: &[Scenario]) -> Self {
        let longest = scenarios.iter().map(|scenario| scenario.name.len()).max();
        Self {
            printer: Printer::new(out, terminal),
            name_width: longest.unwrap_or(0).max("SCENARIO".len()) + 2,
        }
    }

    pub fn list(&mut self, scenarios: &[Scenario]) -> io::Result<()> {
        for group in scenarios.chunk_by(|a, b| a.group == b.group) {
            self.printer.line(&[(Tone::Strong, group.first().map_or("", |first| first.group))])?;
            for scenario in group {
                let name = format!("  {:1$}", scenario.name, self.name_width);
                let core = if scenario.core { "(core)" } else { "" };
                self.printer.wrapped(
                    &[(Tone::Plain, &name)],
                    &[(Tone::Plain, &scenario.about), (Tone::Faint, core)],
                )?;
            }
        }
        self.printer.flush()
    }

    pub fn begin(&mut self, kernel: &str) -> io::Result<()> {
        let legend = format!(
            "On Linux {kernel}. KERNEL says whether the packets behaved as expected, and PODPATH whether \
             the verdict was correct."
        );
        self.printer.paragraph(0, Tone::Plain, &legend)?;
        self.printer.blank()?;
        let heading =
            format!("{:1$}{2:COLUMN$}{3:COLUMN$}   TIME", "SCENARIO", self.name_width, "KERNEL", "PODPATH");
        self.printer.line(&[(Tone::Strong, &heading)])?;
        self.printer.flush()
    }

    pub fn row(&mut self, trial: &Trial) -> io::Result<()> {
        let cell = |finding: &Finding| {
            let (tone, word) = match finding {
                Finding::Right => (Tone::Good, "ok"),
                Finding::Wrong(_) => (Tone::Bad, "FAILED"),
                Finding::NotReached if trial.skipped.is_some() => (Tone::Unsure, "skipped"),
                Finding::NotReached => (Tone::Faint, "-"),
            };
            (tone, format!("{word:COLUMN$}"))
        };
        let (name, kernel, podpath) =
            (format!("{:1$}", trial.name, self.name_width), cell(&trial.kernel), cell(&trial.podpath));
        let took = format!("{:5.1} s", trial.took.as_secs_f64());
        self.printer.line(&[
            (Tone::Plain, &name),
            (kernel.0, &kernel.1),
            (podpath.0, &podpath.1),
            (Tone::Faint, &took),
        ])?;
        for line in trial.skipped.iter().cloned().chain(details(trial)) {
            self.printer.paragraph(4, Tone::Plain, &line)?;
        }
        self.printer.flush()
    }

    pub fn end(&mut self, trials: &[Trial]) -> io::Result<()> {
        let failed: Vec<&str> = trials.iter().filter(|it| it.failed()).map(|it| it.name.as_str()).collect();
        let passed = trials.iter().filter(|trial| trial.passed()).count();
        self.printer.blank()?;
        if !failed.is_empty() {
            self.printer
                .command("Again", &podpath_analysis::Command::new(["podpath", "verify"]).args(&failed))?;
        }
        let skipped = trials.len() - passed - failed.len();
        let totals = format!("{passed} passed, {} failed, {skipped} skipped", failed.len());
        self.printer.line(&[(if failed.is_empty() { Tone::Strong } else { Tone::Bad }, &totals)])?;
        self.printer.flush()
    }
}

/// What went wrong, and where the files are that show it.
fn details(trial: &Trial) -> impl Iterator<Item = String> {
    let kept = trial.kept.iter().filter(|_| trial.failed()).map(|it| format!("Recordings: {}", it.display()));
    trial.kernel.problems().iter().chain(trial.podpath.problems()).cloned().chain(kept)
}

pub fn junit(trials: &[Trial], kernel: &str, out: impl Write) -> io::Result<()> {
    let mut suite = TestSuite::new("podpath verify");
    suite.add_property(("kernel", &*clean(kernel)));
    for trial in trials {
        let mut case = TestCase::new(&trial.name, status(trial));
        case.set_classname(trial.group).set_time(trial.took);
        suite.add_test_case(case);
    }
    let mut report = quick_junit::Report::new("podpath verify");
    report.add_test_suite(suite);
    report.serialize(out).map_err(io::Error::other)
}

fn status(trial: &Trial) -> TestCaseStatus {
    if trial.passed() {
        return TestCaseStatus::success();
    }
    let details: Vec<String> = details(trial).map(|line| clean(&line).into_owned()).collect();
    let Some(first) = details.first() else {
        let mut status = TestCaseStatus::skipped();
        status.set_message(&*clean(trial.skipped.as_deref().unwrap_or_default()));
        return status;
    };
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
    let at_fault = if trial.kernel.problems().is_empty() { "podpath" } else { "kernel" };
    status.set_type(at_fault).set_message(first).set_description(details.join("\n"));
    status
}
