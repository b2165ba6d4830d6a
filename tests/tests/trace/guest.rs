//! What changes the whole machine, and so runs only under `cargo xtask vm`.

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use nix::sys::time::TimeSpec;
use nix::time::ClockId;
use podpath_lab::Seen;
use podpath_tests::pair::{OPEN, Pair, verdict};

use crate::*;

pub fn is_guest() -> bool {
    std::env::var_os("PODPATH_LAB_DISPOSABLE").is_some()
}

fn step_clock(seconds: i64) -> Result<()> {
    let now = ClockId::CLOCK_REALTIME.now()?;
    Ok(ClockId::CLOCK_REALTIME.set_time(now + TimeSpec::new(seconds, 0))?)
}

#[test]
#[ignore = "it sets the clock, so it runs in a guest"]
fn a_step_of_the_clock_moves_no_flow_and_changes_no_verdict() -> Result<()> {
    ensure!(is_guest(), "run this under `cargo xtask vm`");
    let pair = Pair::up()?;
    firewall(&pair, "-I")?;
    let (began, since) = (Timestamp::now(), Instant::now());
    let recording = pair.lab.record(&plain(), &["a", "b"], &["--duration", "30m"])?;
    step_clock(3600)?;
    let delivered = pair.call(OPEN, Seen::Answered)?;
    step_clock(-7200)?;
    let dropped = pair.call(BLOCKED, Seen::Timeout)?;
    let report = report(&recording.stop()?)?;
    step_clock(3600)?;

    assert_eq!(verdict(&report, delivered)?["outcome"], "delivered");
    assert_names_the_rule(verdict(&report, dropped)?);
    for flow in list(&report["flows"]) {
        let time: Timestamp = flow["first_seen"].as_str().context("no time")?.parse()?;
        assert!((began..began + SignedDuration::try_from(since.elapsed())?).contains(&time), "{time}");
    }
    Ok(())
}
