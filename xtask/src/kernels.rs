//! Runs `podpath verify` on each of Debian's kernels, plain and hardened, and prints the table of docs/kernels.md.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::build::{self, Profile};
use crate::vm::{self, Kernel};

#[derive(clap::Args)]
pub struct Args {
    /// Run every scenario everywhere. Otherwise only plain 5.10 does, and the others run the core set
    #[arg(long)]
    full: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setup {
    Plain,
    /// As a CIS node under Secure Boot: `kptr_restrict=2`, and integrity lockdown.
    Hardened,
}

const GUESTS: [(Kernel, Setup); 4] = [
    (Kernel::V5_10, Setup::Plain),
    (Kernel::V5_10, Setup::Hardened),
    (Kernel::V6_1, Setup::Plain),
    (Kernel::V6_12, Setup::Hardened),
];

pub fn run(args: Args) -> Result<ExitCode> {
    // Emulation makes an unoptimised podpath too slow.
    let podpath = build::podpath(Profile::Release)?;
    let results = build::target().join("kernels");
    if results.exists() {
        fs::remove_dir_all(&results).with_context(|| format!("cannot clear {}", results.display()))?;
    }
    let mut table = String::from(
        "| Kernel | Scenarios | Passed | Failed | Skipped | Seconds |\n|---|---|---|---|---|---|\n",
    );
    let mut sound = true;
    for (index, (kernel, setup)) in GUESTS.into_iter().enumerate() {
        let name = format!("{}{}", kernel.series(), if setup == Setup::Hardened { "-hardened" } else { "" });
        let whole = args.full || index == 0;
        let started = Instant::now();
        let counts = verify(kernel, setup, whole, &podpath, &results.join(&name))?;
        let [passed, failed, skipped] = counts;
        // A guest lacks nothing, so a scenario that it skips is broken.
        sound &= passed > 0 && failed + skipped == 0;
        let (set, seconds) = (if whole { "all" } else { "core" }, started.elapsed().as_secs());
        table += &format!("| {name} | {set} | {passed} | {failed} | {skipped} | {seconds} |\n");
    }
    println!("\n{table}\nThe recordings and JUnit files are in {}.", results.display());
    refuses_under_confidentiality(&podpath, &results.join("confidentiality"))?;
    Ok(if sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// How many scenarios passed, failed and were skipped.
fn verify(kernel: Kernel, setup: Setup, whole: bool, podpath: &Path, folder: &Path) -> Result<[usize; 3]> {
    let mut command = vec!["podpath", "verify", "--junit", "junit.xml", "--keep", "."];
    command.extend((!whole).then_some("core"));
    let guest = vm::Args {
        kptr_restrict: setup == Setup::Hardened,
        lockdown: (setup == Setup::Hardened).then(|| "integrity".into()),
        share: Some(folder.into()),
        ..vm::Args::new(kernel, &command)
    };
    let code = vm::boot(&guest, podpath)?;
    ensure!(code <= 1, "`podpath verify` could not run on {}", kernel.series());
    Ok(count(&fs::read_to_string(folder.join("junit.xml")).context("`podpath verify` wrote no JUnit file")?))
}

fn count(junit: &str) -> [usize; 3] {
    let mut counts = [0; 3];
    for case in junit.split("<testcase ").skip(1) {
        counts[if case.contains("<failure") { 1 } else { 2 * usize::from(case.contains("<skipped")) }] += 1;
    }
    counts
}

fn refuses_under_confidentiality(podpath: &Path, folder: &Path) -> Result<()> {
    let trace = ["sh", "-c", "podpath trace --duration 1s 2>refusal"];
    let guest = vm::Args {
        lockdown: Some("confidentiality".into()),
        share: Some(folder.into()),
        ..vm::Args::new(Kernel::V5_10, &trace)
    };
    let (code, said) = (vm::boot(&guest, podpath)?, fs::read_to_string(folder.join("refusal"))?);
    ensure!(
        code == 2 && said.contains("confidentiality lockdown"),
        "under confidentiality lockdown, trace ended with {code} and said: {said}"
    );
    println!("Under confidentiality lockdown, trace refuses and says why.");
    Ok(())
}
