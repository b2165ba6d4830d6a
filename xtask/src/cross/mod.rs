//! `cargo xtask cross`: podpath for macOS and Windows, as far as a Linux machine can take it.

mod wine;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::build::{self, Profile};
use crate::install::{self, Package};
use crate::process::Run;

pub const MACOS: &str = "aarch64-apple-darwin";
pub const WINDOWS: &str = "x86_64-pc-windows-gnu";

#[derive(clap::Args)]
pub struct Args {
    /// Build for Windows instead, run that under Wine on the tests' files, and compare its output with Linux's
    #[arg(long)]
    wine: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match args.wine {
        true => wine::compare(&build::podpath(Profile::Dev)?, &windows(Profile::Dev)?)?,
        false => type_check()?,
    }
    Ok(ExitCode::SUCCESS)
}

/// With clippy, which the code for those systems would otherwise never meet.
fn type_check() -> Result<()> {
    let mut cargo = build::cargo();
    cargo.args(["clippy", "--locked", "--package", "podpath", "--target-dir"]);
    cargo.arg(build::target().join("cross-check"));
    build::for_targets(&mut cargo, &[MACOS, WINDOWS])?;
    // ring, zstd and psm compile C even now. Nothing is linked, so neither the objects nor Apple's SDK is needed.
    for target in [MACOS, WINDOWS].map(|target| target.replace('-', "_")) {
        cargo.env(format!("CC_{target}"), "true").env(format!("AR_{target}"), "true");
    }
    cargo.args(["--", "-D", "warnings"]).run()?;
    eprintln!("xtask: podpath type-checks for {MACOS} and {WINDOWS}");
    Ok(())
}

/// podpath.exe, built with MinGW, or the one beside `PODPATH_BIN`.
pub fn windows(profile: Profile) -> Result<PathBuf> {
    const COMPILER: &str = "x86_64-w64-mingw32-gcc";
    if let Some(given) = build::given()? {
        let program = given.with_file_name("podpath.exe");
        ensure!(program.exists(), "with PODPATH_BIN nothing is built, and there is no {}", program.display());
        return Ok(program);
    }
    install::system(&[Package::debian(COMPILER, "gcc-mingw-w64-x86-64-win32")])?;
    let mut cargo = build::cargo();
    cargo.args(["build", "--package", "podpath", "--profile", profile.name(), "--target-dir"]);
    cargo.arg(build::target().join("cross")).env("CARGO_TARGET_X86_64_PC_WINDOWS_GNU_LINKER", COMPILER);
    build::for_targets(&mut cargo, &[WINDOWS])?;
    build::executable(cargo, "podpath", &[])
}
