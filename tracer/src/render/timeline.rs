//! Failures, loss and round trips by time, in a bounded number of equal intervals.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::status::Status;
use podpath_analysis::diagnose::{FlowReport, PathReport};

const MAX_INTERVALS: i64 = 120;
/// In milliseconds. Each is a multiple of the one before, so that intervals merge exactly. Later ones double.
const WIDTHS: [i64; 12] =
    [100, 200, 1_000, 2_000, 10_000, 20_000, 60_000, 120_000, 600_000, 1_200_000, 3_600_000, 7_200_000];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interval {
    /// The flows that began in it.
    pub flows: BTreeMap<Status, u64>,
    pub retransmissions: u64,
    /// Packets between nodes.
    pub sent: u64,
    pub lost: u64,
    pub max_round_trip_ms: Option<f64>,
    pub max_server_ms: Option<f64>,
}

impl Interval {
    fn merge(&mut self, other: Self) {
        let max = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(f64::max);
        for (status, count) in other.flows {
            *self.flows.entry(status).or_default() += count;
        }
        self.retransmissions += other.retransmissions;
        self.sent += other.sent;
        self.lost += other.lost;
        self.max_round_trip_ms = max(self.max_round_trip_ms, other.max_round_trip_ms);
        self.max_server_ms = max(self.max_server_ms, other.max_server_ms);
    }
}

pub struct Timeline {
    width_ms: i64,
    /// By their start, in widths since the epoch.
    intervals: BTreeMap<i64, Interval>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width_ms: WIDTHS[0], intervals: BTreeMap::new() }
    }
}

impl Timeline {
    pub fn add_flow(&mut self, flow: &FlowReport) {
        let interval = Interval {
            flows: [(Status::of(&flow.verdict), 1)].into(),
            retransmissions: flow.timing.retransmissions,
            max_round_trip_ms: flow.timing.round_trip_ms,
            max_server_ms: flow.timing.server_ms,
            ..Interval::default()
        };
        self.add(flow.first_seen, interval);
    }

    pub fn add_path(&mut self, path: &PathReport) {
        for slice in &path.slices {
            let (sent, lost) = (slice.sent, slice.sent.saturating_sub(slice.arrived));
            self.add(
                slice.start,
                Interval { sent, lost, max_round_trip_ms: slice.round_trip_ms, ..Interval::default() },
            );
        }
    }

    fn add(&mut self, time: Timestamp, interval: Interval) {
        self.intervals.entry(time.as_millisecond().div_euclid(self.width_ms)).or_default().merge(interval);
        while self.span().is_some_and(|(first, last)| last - first >= MAX_INTERVALS) {
            self.widen();
        }
    }

    fn span(&self) -> Option<(i64, i64)> {
        Some((*self.intervals.first_key_value()?.0, *self.intervals.last_key_value()?.0))
    }

    fn widen(&mut self) {
        let wider = WIDTHS.into_iter().find(|&width| width > self.width_ms).unwrap_or(2 * self.width_ms);
        for (index, interval) in std::mem::take(&mut self.intervals) {
            self.intervals.entry(index.div_euclid(wider / self.width_ms)).or_default().merge(interval);
        }
        self.width_ms = wider;
    }

    pub fn width_ms(&self) -> i64 {
        self.width_ms
    }

    /// How many intervals have data.
    pub fn filled(&self) -> usize {
        self.intervals.len()
    }

    /// All from the first to the last, with the empty ones, each with its start.
    pub fn intervals(&self) -> Vec<(Timestamp, Interval)> {
        let indexes = self.span().into_iter().flat_map(|(first, last)| first..=last);
        let with_start = |index: i64| {
            let start = Timestamp::from_millisecond(index * self.width_ms).unwrap_or(Timestamp::MIN);
            (start, self.intervals.get(&index).cloned().unwrap_or_default())
        };
        indexes.map(with_start).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_duration_fits_and_keeps_its_totals_and_its_peak() {
        for step_ms in [1, 70, 9_000, 86_400_000, 40_000_000_000] {
            let mut timeline = Timeline::default();
            for n in (0..1_000).rev() {
                let max_round_trip_ms = Some(if n == 700 { 90.0 } else { 1.0 });
                let time = Timestamp::from_millisecond(n * step_ms).unwrap();
                timeline.add(time, Interval { sent: 2, max_round_trip_ms, ..Interval::default() });
            }
            let intervals = timeline.intervals();
            assert!((10..=MAX_INTERVALS as usize).contains(&intervals.len()), "{}", intervals.len());
            assert_eq!(intervals.iter().map(|(_, it)| it.sent).sum::<u64>(), 2_000);
            let (start, _) = intervals.iter().find(|(_, it)| it.max_round_trip_ms == Some(90.0)).unwrap();
            assert!((0..timeline.width_ms()).contains(&(700 * step_ms - start.as_millisecond())));
        }
    }
}
