//! When the budget could have left packets out at one point. Outside those times, a packet that is not in the
//! recording did not pass there.

use podpath_recording::{Budget, Time};

/// Sorted by their ends.
#[derive(Debug, Default)]
pub struct BlindSpans {
    spans: Vec<(Time, Time)>,
    /// As in the probes' token bucket: when it is full again.
    full_at: u64,
    last: Time,
}

impl BlindSpans {
    /// Takes the point's next recorded packet, and whether any before it are known to be left out.
    pub fn add(&mut self, budget: Budget, time: Time, after_gap: bool) {
        let refill = u64::from(budget.refill_ms) * 1_000_000;
        let burst = refill.saturating_mul(budget.burst.into());
        if after_gap {
            self.extend(self.last, time);
            self.full_at = time.0.saturating_add(burst);
        } else {
            self.full_at = self.full_at.max(time.0).saturating_add(refill);
        }
        let next_token = Time(self.full_at.saturating_add(refill).saturating_sub(burst));
        if next_token > time {
            self.extend(time, next_token);
        }
        self.last = time;
    }

    fn extend(&mut self, mut from: Time, mut to: Time) {
        while let Some((start, end)) = self.spans.pop_if(|(_, end)| *end >= from) {
            (from, to) = (from.min(start), to.max(end));
        }
        self.spans.push((from, to));
    }

    pub fn touch(&self, from: Time, to: Time) -> bool {
        let next = self.spans.partition_point(|&(_, end)| end < from);
        self.spans.get(next).is_some_and(|&(start, _)| start <= to)
    }

    /// For a live trace's memory.
    pub fn forget(&mut self, horizon: Time) {
        self.spans.retain(|&(_, end)| end >= horizon);
    }
}

#[cfg(test)]
mod tests {
    use podpath_common::{BURST, REFILL_MS, Rate};

    use super::*;

    /// The probes' own bucket is the oracle.
    #[test]
    fn every_packet_that_the_probes_skip_is_in_a_span_and_a_slow_flow_has_none() {
        let budget = Budget { burst: BURST, refill_ms: REFILL_MS };
        for (gap_ms, count, skips) in [(0, 31, false), (1, 500, true), (30, 500, true), (101, 500, false)] {
            let (mut spans, mut full_at, mut skipped) = (BlindSpans::default(), 0, Vec::new());
            for time in (0..count).map(|index| Time(9_000_000_000 + index * gap_ms * 1_000_000)) {
                match Rate::POINT.take(full_at, time.0) {
                    Some(next) => {
                        full_at = next;
                        spans.add(budget, time, false);
                    }
                    None => skipped.push(time),
                }
            }
            assert!(skipped.iter().all(|&time| spans.touch(time, time)), "every {gap_ms} ms");
            assert_eq!(spans.touch(Time(0), Time(u64::MAX)), skips, "every {gap_ms} ms");
        }
    }
}
