//! How often something may be read: a few times in quick succession, and after that seldom.

use std::time::{Duration, Instant};

const BURST: u32 = 4;
/// In the long run, reading takes at most the time divided by this.
const TIME_DIVISOR: u32 = 10;

pub struct RateLimit {
    interval: Duration,
    /// When the cost of all earlier reads has expired.
    paid_at: Instant,
    next: Instant,
}

impl RateLimit {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, paid_at: now, next: now }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    /// Whether a full burst is available again.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.paid_at <= now
    }

    pub fn count(&mut self, began: Instant, ended: Instant) {
        let cost_of_read = self.interval.max((ended - began) * TIME_DIVISOR);
        self.paid_at = self.paid_at.max(began) + cost_of_read;
        let earliest = self.paid_at.checked_sub(cost_of_read * (BURST - 1)).unwrap_or(began);
        self.next = earliest.max(ended + self.interval / 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings_in_a_minute(cost: Duration) -> usize {
        let start = Instant::now();
        let mut rate_limit = RateLimit::new(Duration::from_secs(5), start);
        let read = || {
            let began = rate_limit.next();
            rate_limit.count(began, began + cost);
            began
        };
        std::iter::repeat_with(read).take_while(|&began| began < start + Duration::from_secs(60)).count()
    }

    #[test]
    fn after_a_burst_fast_reads_keep_to_the_interval_and_slow_ones_to_a_tenth_of_the_time() {
        assert_eq!(readings_in_a_minute(Duration::from_millis(10)), 4 + 11);
        assert_eq!(readings_in_a_minute(Duration::from_secs(2)), 4 + 2);
    }
}
