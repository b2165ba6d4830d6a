//! The token bucket that rate-limits bulk flows and floods. Its whole state is one time, so that CPUs can share it
//! without a lock: a race lets one packet too many through, and no more.

pub const BURST: u32 = 32;
pub const REFILL_MS: u32 = 100;

#[derive(Clone, Copy)]
pub struct Rate {
    burst: u64,
    refill_ns: u64,
}

impl Rate {
    /// For packets of one flow and class at one point.
    pub const POINT: Self = Self { burst: BURST as u64, refill_ns: REFILL_MS as u64 * 1_000_000 };
    /// For all flows between two addresses at one point, while the ring is nearly full.
    pub const CROWDED: Self = Self { burst: 64, refill_ns: 10_000_000 };

    /// Takes a token from a bucket that is full again at `full_at`, and returns the new `full_at`.
    #[inline(always)]
    pub fn take(self, full_at: u64, now: u64) -> Option<u64> {
        (full_at <= now + (self.burst - 1) * self.refill_ns).then(|| full_at.max(now) + self.refill_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(full_at: &mut u64, now: u64) -> usize {
        core::iter::from_fn(|| Rate::POINT.take(*full_at, now).map(|next| *full_at = next)).count()
    }

    #[test]
    fn a_point_gets_its_burst_then_one_each_refill_and_saves_up_no_more_than_a_burst() {
        let ms = 1_000_000;
        let mut full_at = 0;
        assert_eq!(drain(&mut full_at, 5000 * ms), 32);
        assert_eq!(drain(&mut full_at, 5099 * ms), 0);
        assert_eq!(drain(&mut full_at, 5100 * ms), 1);
        assert_eq!(drain(&mut full_at, 5450 * ms), 3);
        assert_eq!(drain(&mut full_at, 900_000 * ms), 32);
    }
}
