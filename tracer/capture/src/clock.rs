//! A trace's time. The wall clock is read once, so a step of it moves no event.

use jiff::Timestamp;
use nix::time::ClockId;

use podpath_recording::Time;

#[derive(Clone, Copy)]
pub struct Clock {
    pub started: Timestamp,
    zero: u64,
    /// How far this process's `CLOCK_MONOTONIC` is ahead of the probes', which no time namespace shifts.
    shift: i64,
}

impl Clock {
    pub fn start() -> Self {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        Self { started: Timestamp::now(), zero: monotonic(), shift: shift(&offsets).unwrap_or(0) }
    }

    pub fn now(self) -> Time {
        Time(monotonic().saturating_sub(self.zero))
    }

    /// Converts a timestamp from a probe.
    pub fn at(self, kernel_time: u64) -> Time {
        Time(kernel_time.saturating_add_signed(self.shift).saturating_sub(self.zero))
    }
}

fn monotonic() -> u64 {
    ClockId::CLOCK_MONOTONIC.now().map_or(0, |now| std::time::Duration::from(now).as_nanos() as u64)
}

fn shift(offsets: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    numbers.next()?.ok()?.checked_mul(1_000_000_000)?.checked_add(numbers.next()?.ok()?)
}
