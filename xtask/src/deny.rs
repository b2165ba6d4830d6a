//! Checks the dependencies' licences and sources against deny.toml. Advisories are left out, because their
//! database is not a package and so cannot be had offline.

use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::process::{Run, exit_code, which};
use crate::{build, install};

pub fn run() -> Result<ExitCode> {
    let deny = match which("cargo-deny") {
        Some(installed) => installed,
        None => install::conda("cargo-deny", &["cargo-deny=0.19"])?.join("bin/cargo-deny"),
    };
    let mut deny = Command::new(deny);
    deny.args(["--locked", "check", "licenses", "sources"]).current_dir(build::root());
    Ok(exit_code(deny.finish()?))
}
