//! What the tests in `tests/` share.

pub mod collectors;
pub mod load;
pub mod objects;
pub mod pair;
pub mod pcap;
pub mod readme;
mod schema;
pub mod surroundings;
pub mod usage;

use std::io::Write;
use std::path::PathBuf;

pub use schema::hold_to_schema;

/// The binary under test: `PODPATH_BIN`, or else the one that cargo built beside this test.
pub fn podpath() -> PathBuf {
    if let Some(path) = std::env::var_os("PODPATH_BIN") {
        return path.into();
    }
    let test = std::env::current_exe().expect("the test's own path");
    let profile = test.ancestors().nth(2).expect("a target folder");
    let path = profile.join("podpath");
    assert!(path.exists(), "{} is not built: run `cargo xtask test`", path.display());
    path
}

/// The name under which podpath looks beside itself for this machine's agent.
pub const AGENT: &str =
    if cfg!(target_arch = "aarch64") { "podpath-agent-linux-arm64" } else { "podpath-agent-linux-amd64" };

/// Says that the test cannot run for want of `what`; the caller then returns. In CI it fails instead.
pub fn skip(what: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {what}; `cargo xtask test` installs it");
    // The harness swallows `eprintln!`, and `cargo xtask test` has to see this to count the test as skipped.
    writeln!(std::io::stderr(), "SKIPPED: needs {what}").expect("a standard error");
}
