//! Each format of a report, made from real recordings and read by the program that it is meant for.

mod browser;
mod check;
mod commands;
mod degraded;
mod fix;
mod html;
mod incident;
mod json;
mod pcapng;
mod terminal;

use std::path::{Path, PathBuf};
use std::process::Command;

/// Whether the program is installed. If not, the test is counted as skipped.
fn has(program: &str) -> bool {
    let found = Command::new(program).arg("--version").output().is_ok();
    if !found {
        podpath_tests::skip(program);
    }
    found
}

/// The folder of a golden case. Reading it needs no root.
fn golden(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/golden").join(case)
}
