//! `cargo xtask bench`: builds the release binary and the benchmark in tests/src/bin/bench, and runs that.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::debian::Release;
use crate::install::{self, Package};
use crate::process::{Run, as_root, exit_code, search_path};
use crate::vm::{self, Kernel};

const TOOLS: &[Package] = &[Package::new("iperf3", "iperf3", "iperf"), Package::named("tcpdump")];

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// The parts to run, and their options; --help lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

pub fn run(Args { words }: Args) -> Result<ExitCode> {
    install::system(&[install::LAB, TOOLS].concat())?;
    build::cargo().args(["build", "--locked", "--bin", "bench"]).run()?;
    let bench = build::target().join("debug/bench");
    let podpath = build::podpath(Profile::Release)?;
    if words == ["pwru"] {
        let script = &format!(r#"cp "$0" {} && exec "$1" pwru"#, vm::PROGRAMS);
        let (pwru, bench) = (pwru()?, bench.to_string_lossy());
        let guest = vm::Args::new(Kernel::V6_12, &["sh", "-c", script, &pwru.to_string_lossy(), &bench]);
        return vm::boot(&guest, &podpath).map(ExitCode::from);
    }
    if words == ["check"] {
        return crate::cluster::beside(
            &podpath,
            &["env".into(), "PODPATH_BIN=podpath".into(), bench.into(), "check".into()],
        );
    }
    let path = format!("PATH={}", env::join_paths(search_path())?.display());
    let mut command = as_root("env")?;
    command.arg(path).arg(format!("PODPATH_BIN={}", podpath.display())).arg(bench).args(words);
    command.finish().map(exit_code)
}

fn pwru() -> Result<PathBuf> {
    let unpack = |folder: &_| Release::open("trixie", Architecture::HOST)?.unpack(&["pwru"], folder);
    Ok(install::cached("pwru", "trixie", unpack)?.join("usr/bin/pwru"))
}
