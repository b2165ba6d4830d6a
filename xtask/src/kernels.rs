//! Runs `podpath verify` on each of Debian's kernels, plain and hardened, and the tests that need a guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::vm::{self, Kernel};

#[derive(clap::Args)]
pub struct Args {
    /// Run every scenario in every guest, which takes over an hour
    #[arg(long)]
    full: bool,
    /// The guests' processor. For arm64, podpath is cross-compiled, and runs the core set on 6.1 and 6.12
    #[arg(long, value_enum, default_value_t = Architecture::Amd64)]
    arch: Architecture,
}

struct Guest {
    kernel: Kernel,
    /// As a CIS node under Secure Boot: `kptr_restrict=2`, and integrity lockdown.
    hardened: bool,
    /// What it runs without `--full`.
    scenarios: &'static [&'static str],
}

/// Under emulation the lab itself can miss a timeout. If it fails in at most this many of a guest's scenarios,
/// they get a second run, and are `FLAKY` if they pass it.
const MAX_RETRIES: usize = 2;

const CORE: &[&str] = &["core"];
const ALL: &[&str] = &[];
/// The groups that depend most on what the kernel says of a drop, or that need a guest. The others are about rules and
/// objects, and `core` has one of each.
const BY_THE_KERNEL: &[&str] = &[
    "core",
    "founding",
    "dataplane",
    "firewall",
    "routing",
    "tunnel",
    "underlay",
    "paths",
    "connection",
    "conntrack",
    "server",
    "drops",
    "healthy",
    "look-alikes",
    "wirings",
    "ipip",
    "wireguard",
    "ipvs",
    "limits",
    "hooks",
];
/// Without a function's name, these drops look like a socket's, or like each other.
const SIMILAR_DROPS: &[&str] = &[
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

const AMD64_GUESTS: &[Guest] = &[
    Guest { kernel: Kernel::V5_10, hardened: false, scenarios: BY_THE_KERNEL },
    Guest { kernel: Kernel::V5_10, hardened: true, scenarios: SIMILAR_DROPS },
    Guest { kernel: Kernel::V6_1, hardened: false, scenarios: CORE },
    Guest { kernel: Kernel::V6_12, hardened: true, scenarios: &["core", "conntrack-clash"] },
];
/// `hooks` is here because its probes depend on the processor: its kprobes read registers.
const ARM64_GUESTS: &[Guest] = &[
    Guest { kernel: Kernel::V6_1, hardened: false, scenarios: &["core", "hooks"] },
    Guest { kernel: Kernel::V6_12, hardened: true, scenarios: &["core", "hooks"] },
];

pub fn run(args: Args) -> Result<ExitCode> {
    let podpath = build::podpath_for(args.arch, Profile::Release)?;
    let (guests, results) = match args.arch {
        Architecture::Amd64 => (AMD64_GUESTS, build::target().join("kernels")),
        Architecture::Arm64 => (ARM64_GUESTS, build::target().join("kernels-arm64")),
    };
    if results.exists() {
        fs::remove_dir_all(&results).with_context(|| format!("cannot clear {}", results.display()))?;
    }
    let mut table = String::from("KERNEL          PASSED  FLAKY  FAILED  SKIPPED  SECONDS\n");
    let mut all_passed = true;
    for guest in guests {
        let name = format!("{}{}", guest.kernel.series(), if guest.hardened { "-hardened" } else { "" });
        let started = Instant::now();
        let scenarios = if args.full { ALL } else { guest.scenarios };
        let verify = |scenarios: &[&str], folder: &str| {
            guest.verify(args.arch, scenarios, &podpath, results.join(folder))
        };
        let tally = verify(scenarios, &name)?;
        let flaky = match tally.retries()[..] {
            [] => 0,
            ref retries => verify(retries, &format!("{name}-again"))?.passed,
        };
        let Tally { passed, skipped, .. } = tally;
        let failed = tally.failed().saturating_sub(flaky);
        // A guest lacks nothing, so a scenario that it skips is broken.
        all_passed &= passed > 0 && failed + skipped == 0;
        let seconds = started.elapsed().as_secs();
        table += &format!("{name:14} {passed:7} {flaky:6} {failed:7} {skipped:8} {seconds:8}\n");
    }
    println!("\n{table}\nThe JUnit files and the recordings are in {}.", results.display());
    // The test program is built for this machine.
    if args.arch == Architecture::HOST {
        guest_tests(&podpath)?;
        refuses_under_confidentiality(&podpath, results.join("confidentiality"))?;
    }
    Ok(if all_passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Guest {
    fn verify(
        &self,
        arch: Architecture,
        scenarios: &[&str],
        podpath: &Path,
        folder: PathBuf,
    ) -> Result<Tally> {
        let mut command = vec!["podpath", "verify", "--junit", "junit.xml", "--keep", "."];
        command.extend(scenarios);
        let junit = folder.join("junit.xml");
        let mut args = vm::Args::new(self.kernel, &command);
        args.arch = arch;
        args.kptr_restrict = self.hardened;
        args.lockdown = self.hardened.then(|| "integrity".into());
        args.share = Some(folder);
        let code = vm::boot(&args, podpath)?;
        ensure!(code <= 1, "`podpath verify` could not run on {}", self.kernel.series());
        Ok(Tally::of(&fs::read_to_string(junit).context("`podpath verify` wrote no JUnit file")?))
    }
}

/// The results in the JUnit file of `podpath verify`.
#[derive(Debug, Default, PartialEq, Eq)]
struct Tally {
    passed: usize,
    /// Scenarios that failed in the KERNEL column: the lab was not built, or its clients did not see the fault.
    lab_failures: Vec<String>,
    /// All other failures. A second run could hide a wrong verdict, so these never get one.
    podpath_failures: usize,
    skipped: usize,
}

impl Tally {
    fn of(junit: &str) -> Self {
        let mut tally = Self::default();
        for case in junit.split("<testcase name=\"").skip(1) {
            let name = case.split('"').next().unwrap_or_default();
            // A quote in a message is escaped, so only the attribute itself can match.
            match start_tag(case, "<failure").or_else(|| start_tag(case, "<error")) {
                Some(tag) if tag.contains(r#" type="kernel""#) => tally.lab_failures.push(name.to_owned()),
                Some(_) => tally.podpath_failures += 1,
                None if case.contains("<skipped") => tally.skipped += 1,
                None => tally.passed += 1,
            }
        }
        tally
    }

    fn failed(&self) -> usize {
        self.lab_failures.len() + self.podpath_failures
    }

    /// The scenarios that get a second run.
    fn retries(&self) -> Vec<&str> {
        if self.lab_failures.len() > MAX_RETRIES {
            return Vec::new();
        }
        self.lab_failures.iter().map(String::as_str).collect()
    }
}

/// The attributes of the first tag that starts with `opening`.
fn start_tag<'a>(xml: &'a str, opening: &str) -> Option<&'a str> {
    xml.split_once(opening)?.1.split('>').next()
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
    let (code, stderr) = (vm::boot(&guest, podpath)?, fs::read_to_string(refusal)?);
    ensure!(
        code == 2 && stderr.contains("confidentiality"),
        "under confidentiality lockdown, trace ended with {code} and said: {stderr}"
    );
    println!("Under confidentiality lockdown, trace refuses and says why.");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(name: &str, column: &str) -> String {
        format!(
            r#"<testcase name="{name}" classname="rules" time="1.0">
                <failure message="a &gt; b, type=&quot;kernel&quot;" type="{column}">the details</failure>
            </testcase>"#
        )
    }

    #[test]
    fn only_a_failure_of_the_lab_gets_a_second_run() {
        let tally = Tally::of(&(failure("wrong-verdict", "podpath") + &failure("slow-client", "kernel")));
        assert_eq!((tally.retries(), tally.failed()), (vec!["slow-client"], 2));
    }

    #[test]
    fn many_failures_of_the_lab_get_no_second_run() {
        let tally = Tally::of(&["a", "b", "c"].map(|name| failure(name, "kernel")).concat());
        assert_eq!((tally.retries(), tally.failed()), (vec![], 3));
    }

    #[test]
    fn a_skip_is_no_pass_and_a_failure_of_no_type_is_podpaths() {
        let junit = r#"<testcase name="a"></testcase><testcase name="b" time="1"><failure/></testcase>
            <testcase name="c"><skipped/></testcase>"#;
        let expected = Tally { passed: 1, lab_failures: Vec::new(), podpath_failures: 1, skipped: 1 };
        assert_eq!(Tally::of(junit), expected);
    }
}
