//! A program or script written against release 0.1.0 keeps working.
//!
//! `common`, `lab`, `netfilter` and `recording` name every public Rust item of that release by its path, so a break
//! is a compile error. `flags` and `json` hold the command line. Additions pass. To make a test here pass,
//! restore the item: don't edit the lists.

#[macro_use]
mod macros;

mod behaviour;
mod common;
mod flags;
mod json;
mod lab;
mod netfilter;
mod recording;

use std::path::{Path, PathBuf};
use std::process::{ExitCode, Output};

use anyhow::Result;
use podpath_tests::pair::plain;

const _: fn() -> ExitCode = podpath::cli::main;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/released").join(name)
}

/// Runs podpath in the folder of the fixtures. Spaces separate the arguments.
fn run(arguments: &str) -> Result<Output> {
    Ok(plain().command(None).args(arguments.split_whitespace()).current_dir(fixture("")).output()?)
}
