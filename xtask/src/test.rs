//! Runs every test, as root, and ends on one line that counts them all.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::panic::resume_unwind;
use std::process::{Command, ExitCode};
use std::{env, fmt, thread};

use anyhow::{Context, Result};
use nix::unistd::geteuid;

use crate::build::{self, Profile};
use crate::firewalls;
use crate::install::{self, Package};
use crate::process::{Run, as_root, search_path, which};

/// What the tests run beside the lab's own tools.
const TOOLS: &[Package] = &[
    Package::named("bpftool"),
    Package::named("zstd"),
    Package::named("bzip2"),
    Package::new("xz", "xz-utils", "xz"),
    Package::new("sysctl", "procps", "procps"),
    Package::named("openssl"),
    Package::named("chromium"),
    Package::named("tcpdump"),
    Package::named("curl"),
    Package::new("iperf3", "iperf3", "iperf"),
    Package::new("dig", "bind9-dnsutils", "bind-utils"),
    Package::new("dnsmasq", "dnsmasq-base", "dnsmasq"),
    Package::new("tshark", "tshark", "wireshark"),
    Package::new("man", "man-db", "man"),
    Package::new("/usr/bin/jsonschema", "python3-jsonschema", "python3-jsonschema"),
    Package::new("/usr/share/fonts/truetype/dejavu", "fonts-dejavu-core", "dejavu-fonts"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Passed to `cargo test`, such as a name or `--test scenarios`. Without any, the cluster's tests run too
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    selection: Vec<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    install::system(&[install::LAB, TOOLS].concat())?;
    let (podpath, firewalls) = thread::scope(|scope| {
        let firewalls = scope.spawn(firewalls::unpack);
        (build::podpath(Profile::Dev), firewalls.join().unwrap_or_else(|panic| resume_unwind(panic)))
    });
    let podpath = podpath?;
    let path = path_with_nginx()?;

    let mut cargo = build::cargo();
    cargo.env("PATH", &path).envs(firewalls?.map(|folder| ("PODPATH_FIREWALLS", folder)));
    if !geteuid().is_root() {
        eprintln!("xtask: the tests load probes and make network namespaces, so they run through sudo");
        as_root("true")?.run()?;
        // Only the tests run as root, so that target/ stays the user's own.
        let path = format!("PATH={}", path.display());
        let runner = serde_json::json!(["sudo", "--preserve-env", "env", path]);
        cargo.args(["--config", &format!("target.'cfg(all())'.runner={runner}")]);
    }
    cargo.args(["test", "--locked", "--no-fail-fast"]).args(&args.selection).env("PODPATH_BIN", &podpath);

    let mut tally = Tally::default();
    tally.follow(cargo)?;
    if args.selection.is_empty() {
        let mut cluster = build::cargo();
        cluster.args(["xtask", "cluster", "--test"]).env("PODPATH_BIN", podpath);
        tally.follow(cluster)?;
    }
    writeln!(io::stdout(), "{tally}")?;
    Ok(if tally.failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Debian's nginx starts a server on the machine when it is installed, and conda-forge's does not.
fn path_with_nginx() -> Result<OsString> {
    let mut folders = search_path();
    if which("nginx").is_none() {
        folders.push(install::conda("nginx", &["nginx"])?.join("sbin"));
    }
    Ok(env::join_paths(folders)?)
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    ignored: u32,
    /// Tests that found a prerequisite missing and said so. The harness counts them as passed.
    gave_up: u32,
}

impl Tally {
    /// Runs tests with their output passed through, and counts them.
    fn follow(&mut self, mut command: Command) -> Result<()> {
        let (output, input) = io::pipe()?;
        command.stdout(input.try_clone()?).stderr(input);
        let mut tests = command.spawn().with_context(|| format!("cannot start `{}`", command.line()))?;
        // The command holds the pipe's writing ends, and the output ends only once they are closed.
        drop(command);
        let failed_before = self.failed;
        for line in BufReader::new(output).split(b'\n') {
            let line = line?;
            let line = String::from_utf8_lossy(&line);
            self.read(&line);
            writeln!(io::stdout(), "{line}")?;
        }
        if !tests.wait()?.success() {
            // A build error or a crash counts no test, and must not read as "0 failed".
            self.failed = self.failed.max(failed_before + 1);
        }
        Ok(())
    }

    fn read(&mut self, line: &str) {
        if line.contains("SKIPPED: ") {
            self.gave_up += 1;
        }
        let Some(result) = line.strip_prefix("test result: ") else { return };
        let words: Vec<_> = result.split(' ').collect();
        for (count, kind) in words.iter().zip(words.iter().skip(1)) {
            match (count.parse::<u32>(), *kind) {
                (Ok(count), "passed;") => self.passed += count,
                (Ok(count), "failed;") => self.failed += count,
                (Ok(count), "ignored;") => self.ignored += count,
                _ => {}
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let passed = self.passed.saturating_sub(self.gave_up);
        write!(out, "{passed} passed, {} failed, {} skipped", self.failed, self.ignored + self.gave_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds_up_all_binaries_and_never_counts_a_skip_as_passed() {
        let mut tally = Tally::default();
        for line in [
            "test result: ok. 12 passed; 0 failed; 1 ignored; 0 measured; 4 filtered out; finished in 0.10s",
            "test reads_pcapng ... SKIPPED: tshark is missing",
            "test result: FAILED. 3 passed; 2 failed; 0 ignored; 0 measured; 0 filtered out; finished in 9s",
            "31 passed; 0 failed; says a program that a test ran",
        ] {
            tally.read(line);
        }
        assert_eq!(tally.to_string(), "14 passed, 2 failed, 2 skipped");
    }
}
