//! Runs `podpath verify` on each of Debian's kernels, plain and hardened, and the tests that need a guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::build::{self, Profile};
use crate::vm::{self, Kernel};

#[derive(clap::Args)]
pub struct Args {
    /// Run every scenario in every guest, which takes most of an hour
    #[arg(long)]
    full: bool,
}

struct Guest {
    kernel: Kernel,
    /// As a CIS node under Secure Boot: `kptr_restrict=2`, and integrity lockdown.
    hardened: bool,
    /// What it runs without `--full`.
    scenarios: &'static [&'static str],
}

/// Emulation stretches every race. So many scenarios of a guest get a second run, and are `FLAKY` if they pass it.
const MOST_FLAKY: usize = 2;

const CORE: &[&str] = &["core"];
const ALL: &[&str] = &[];
/// Without a function's name, these drops look like a socket's, or like each other.
const UNNAMED: &[&str] = &[
    "metrics-server",
    "input-dropped",
    "rp-filter",
    "forwarding-off",
    "wrong-vni",
    "conntrack-full",
    "mixed-traffic",
    "queue-without-reader",
    "wireguard-no-peer",
];

const GUESTS: [Guest; 4] = [
    Guest { kernel: Kernel::V5_10, hardened: false, scenarios: ALL },
    Guest { kernel: Kernel::V5_10, hardened: true, scenarios: UNNAMED },
    Guest { kernel: Kernel::V6_1, hardened: false, scenarios: CORE },
    Guest { kernel: Kernel::V6_12, hardened: true, scenarios: &["core", "conntrack-clash"] },
];

pub fn run(args: Args) -> Result<ExitCode> {
    let (podpath, results) = (build::podpath(Profile::Release)?, build::target().join("kernels"));
    if results.exists() {
        fs::remove_dir_all(&results).with_context(|| format!("cannot clear {}", results.display()))?;
    }
    let mut table = String::from("KERNEL          PASSED  FLAKY  FAILED  SKIPPED  SECONDS\n");
    let mut sound = true;
    for guest in GUESTS {
        let name = format!("{}{}", guest.kernel.series(), if guest.hardened { "-hardened" } else { "" });
        let started = Instant::now();
        let scenarios = if args.full { ALL } else { guest.scenarios };
        let Tally { passed, failed, skipped } = guest.verify(scenarios, &podpath, results.join(&name))?;
        let failed: Vec<&str> = failed.iter().map(String::as_str).collect();
        let flaky = match failed.len() {
            1..=MOST_FLAKY => guest.verify(&failed, &podpath, results.join(format!("{name}-again")))?.passed,
            _ => 0,
        };
        let failed = failed.len().saturating_sub(flaky);
        // A guest lacks nothing, so a scenario that it skips is broken.
        sound &= passed > 0 && failed + skipped == 0;
        let seconds = started.elapsed().as_secs();
        table += &format!("{name:14} {passed:7} {flaky:6} {failed:7} {skipped:8} {seconds:8}\n");
    }
    println!("\n{table}\nThe JUnit files and the recordings are in {}.", results.display());
    guest_tests(&podpath)?;
    refuses_under_confidentiality(&podpath, results.join("confidentiality"))?;
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Guest {
    fn verify(&self, scenarios: &[&str], podpath: &Path, folder: PathBuf) -> Result<Tally> {
        let mut command = vec!["podpath", "verify", "--junit", "junit.xml", "--keep", "."];
        command.extend(scenarios);
        let junit = folder.join("junit.xml");
        let mut args = vm::Args::new(self.kernel, &command);
        args.kptr_restrict = self.hardened;
        args.lockdown = self.hardened.then(|| "integrity".into());
        args.share = Some(folder);
        let code = vm::boot(&args, podpath)?;
        ensure!(code <= 1, "`podpath verify` could not run on {}", self.kernel.series());
        Ok(Tally::of(&fs::read_to_string(junit).context("`podpath verify` wrote no JUnit file")?))
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Tally {
    passed: usize,
    failed: Vec<String>,
    skipped: usize,
}

impl Tally {
    fn of(junit: &str) -> Self {
        let mut tally = Self::default();
        for case in junit.split("<testcase name=\"").skip(1) {
            match case.split_once('"') {
                Some((name, rest)) if rest.contains("<failure") => tally.failed.push(name.to_owned()),
                _ if case.contains("<skipped") => tally.skipped += 1,
                _ => tally.passed += 1,
            }
        }
        tally
    }
}

fn guest_tests(podpath: &Path) -> Result<()> {
    let tests = build::test("trace")?;
    let guest = vm::Args::new(Kernel::V5_10, &[&tests.to_string_lossy(), "--ignored", "--test-threads=1"]);
    ensure!(vm::boot(&guest, podpath)? == 0, "the tests that need a guest failed");
    Ok(())
}

fn refuses_under_confidentiality(podpath: &Path, folder: PathBuf) -> Result<()> {
    let refusal = folder.join("refusal");
    let mut guest = vm::Args::new(Kernel::V5_10, &["sh", "-c", "podpath trace --duration 1s 2>refusal"]);
    guest.lockdown = Some("confidentiality".into());
    guest.share = Some(folder);
    let (code, said) = (vm::boot(&guest, podpath)?, fs::read_to_string(refusal)?);
    ensure!(
        code == 2 && said.contains("confidentiality"),
        "under confidentiality lockdown, trace ended with {code} and said: {said}"
    );
    println!("Under confidentiality lockdown, trace refuses and says why.");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_named_and_a_skip_is_no_pass() {
        let junit = r#"<testcase name="a"></testcase><testcase name="b" time="1"><failure/></testcase>
            <testcase name="c"><skipped/></testcase>"#;
        assert_eq!(Tally::of(junit), Tally { passed: 1, failed: vec!["b".into()], skipped: 1 });
    }
}
