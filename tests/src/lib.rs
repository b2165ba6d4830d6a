//! What the tests in `tests/` share.

use std::path::PathBuf;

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
