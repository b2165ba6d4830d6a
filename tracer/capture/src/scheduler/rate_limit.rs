//! How often something may be read: a few times in quick succession, and after that seldom.

use std::time::{Duration, Instant};

/// How much of the time reading may take in the long run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Share {
    /// A tenth, after four reads at once.
    Usual,
    /// A sixtieth, and two more reads at once only if they are urgent. Each counts for at least this many
    /// intervals.
    Small(u32),
}

pub struct RateLimit {
    interval: Duration,
    /// When the cost of all earlier reads has expired.
    paid_at: Instant,
    next: Instant,
    next_urgent: Instant,
}

impl RateLimit {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, paid_at: now, next: now, next_urgent: now }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    pub fn next_urgent(&self) -> Instant {
        self.next_urgent
    }

    /// Whether a full burst is available again.
    pub fn is_idle(&self, now: Instant) -> bool {
        self.paid_at <= now
    }

    pub fn count(&mut self, began: Instant, ended: Instant, share: Share) {
        let (divisor, intervals, spare_reads) = match share {
            Share::Usual => (10, 1, [3, 3]),
            Share::Small(intervals) => (60, intervals, [0, 2]),
        };
        let cost_of_read = (self.interval * intervals).max((ended - began) * divisor);
        self.paid_at = self.paid_at.max(began) + cost_of_read;
        [self.next, self.next_urgent] = spare_reads.map(|spare| {
            self.paid_at.checked_sub(cost_of_read * spare).unwrap_or(began).max(ended + self.interval / 20)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings_in_a_minute(cost: Duration, share: Share, next: fn(&RateLimit) -> Instant) -> usize {
        let start = Instant::now();
        let mut rate_limit = RateLimit::new(Duration::from_secs(5), start);
        let read = || {
            let began = next(&rate_limit);
            rate_limit.count(began, began + cost, share);
            began
        };
        std::iter::repeat_with(read).take_while(|&began| began < start + Duration::from_secs(60)).count()
    }

    #[test]
    fn after_a_burst_fast_reads_keep_to_the_interval_and_slow_ones_to_a_tenth_of_the_time() {
        assert_eq!(readings_in_a_minute(Duration::from_millis(10), Share::Usual, RateLimit::next), 4 + 11);
        assert_eq!(readings_in_a_minute(Duration::from_secs(2), Share::Usual, RateLimit::next), 4 + 2);
    }

    #[test]
    fn only_urgent_reads_of_large_rules_come_in_a_burst() {
        assert_eq!(readings_in_a_minute(Duration::from_millis(600), Share::Small(1), RateLimit::next), 2);
        assert_eq!(
            readings_in_a_minute(Duration::from_millis(600), Share::Small(1), RateLimit::next_urgent),
            2 + 2
        );
    }
}
