//! How long the lab waits. Everything is slower under emulation, so waits scale with the machine.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

/// `PODPATH_LAB_SLOWDOWN`, or else 4 under QEMU's emulator and 1 anywhere else.
static SLOWDOWN: LazyLock<u32> = LazyLock::new(|| {
    let emulated = || std::fs::read_to_string("/proc/cpuinfo").is_ok_and(|cpus| cpus.contains("QEMU"));
    let chosen = std::env::var("PODPATH_LAB_SLOWDOWN").ok().and_then(|factor| factor.parse().ok());
    chosen.unwrap_or_else(|| if emulated() { 4 } else { 1 }).clamp(1, 100)
});

/// How long to wait for something that should happen. Only a failure ever takes this long.
pub fn long_timeout() -> Duration {
    Duration::from_secs(20) * *SLOWDOWN
}

/// How long to wait for something that should not happen. TCP sends its SYN again after a second.
pub(crate) fn short_timeout() -> Duration {
    Duration::from_millis(1200) + Duration::from_millis(200) * *SLOWDOWN
}

pub(crate) fn wait_until(what: &str, mut happened: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !happened()? {
        if started.elapsed() > long_timeout() {
            bail!("timed out after {} s waiting for {what}", long_timeout().as_secs());
        }
        std::thread::sleep(Duration::from_millis(5) * *SLOWDOWN + started.elapsed() / 20);
    }
    Ok(())
}
