//! How often something may be read: a few times in quick succession, and after that seldom.

use std::time::{Duration, Instant};

const BURST: u32 = 4;
/// In the long run, reading takes at most one part in so many of the time.
const SHARE: u32 = 10;

pub struct Pace {
    interval: Duration,
    /// When all earlier readings are paid for.
    paid_at: Instant,
    next: Instant,
}

impl Pace {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self { interval, paid_at: now, next: now }
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    /// Whether this is as good as a new one.
    pub fn is_rested(&self, now: Instant) -> bool {
        self.paid_at <= now
    }

    pub fn count(&mut self, began: Instant, ended: Instant) {
        let price = self.interval.max((ended - began) * SHARE);
        self.paid_at = self.paid_at.max(began) + price;
        let earliest = self.paid_at.checked_sub(price * (BURST - 1)).unwrap_or(began);
        self.next = earliest.max(ended + self.interval / 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn readings_in_a_minute(cost: Duration) -> usize {
        let start = Instant::now();
        let mut pace = Pace::new(Duration::from_secs(5), start);
        let read = || {
            let began = pace.next();
            pace.count(began, began + cost);
            began
        };
        std::iter::repeat_with(read).take_while(|&began| began < start + Duration::from_secs(60)).count()
    }

    #[test]
    fn after_a_burst_cheap_readings_keep_to_the_interval_and_dear_ones_to_their_share() {
        assert_eq!(readings_in_a_minute(Duration::from_millis(10)), 4 + 11);
        assert_eq!(readings_in_a_minute(Duration::from_secs(2)), 4 + 2);
    }
}
