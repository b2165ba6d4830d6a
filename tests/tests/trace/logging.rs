//! `PODPATH_LOG`, in the commands that load the probes.

use anyhow::Result;
use podpath_tests::pair::{Pair, plain};

#[test]
fn debug_logging_shows_the_loader_in_trace_and_in_doctor() -> Result<()> {
    let pair = Pair::up()?;
    let node = Some(pair.lab.at("b")?);
    for command in [&["doctor"][..], &["trace", "--duration", "100ms"]] {
        let verbose = plain().env("PODPATH_LOG", "debug").run(node, command)?;
        assert!(verbose.stderr.contains("debug: loading podpath_drop"), "{verbose:?}");
        let quiet = plain().run(node, command)?;
        assert!(!quiet.stderr.contains("debug:"), "{quiet:?}");
    }
    Ok(())
}
