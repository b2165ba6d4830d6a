//! Each pair of nodes' loss and round trip, as the report gives them.

use jiff::Timestamp;
use podpath_recording::Time;
use serde::Serialize;

use super::{Path, PathTable, SLICE_NANOS};
use crate::diagnose::timing::{median, round_trip_ms};
use crate::diagnose::transit::Count;
use crate::path::RecordedNode;

const MAX_SLICES: u64 = 240;

/// The packets from one node to another whose arrival the far recording would have shown.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PathReport {
    pub from: String,
    pub to: String,
    pub sent: u64,
    pub arrived: u64,
    /// The median delay there plus the median delay back. Absent unless packets arrived in both directions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub round_trip_ms: Option<f64>,
    /// The same over time, without the packets of busy flows that the budget left out.
    #[serde(skip)]
    pub slices: Vec<PathSlice>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PathSlice {
    pub start: Timestamp,
    pub sent: u64,
    pub arrived: u64,
    pub round_trip_ms: Option<f64>,
}

impl PathTable {
    pub fn reports(&self, nodes: &[RecordedNode]) -> Vec<PathReport> {
        let counted = self.paths.iter().filter(|(_, path)| path.total.sent > 0 || !path.delays.is_empty());
        let report = |(&(from, to), path): (&(crate::path::NodeId, crate::path::NodeId), &Path)| {
            let back = self.paths.get(&(to, from)).and_then(|back| median_delay(&back.delays));
            PathReport {
                from: nodes[from.0].name.clone(),
                to: nodes[to.0].name.clone(),
                sent: path.total.sent,
                arrived: path.total.arrived,
                round_trip_ms: round_trip_ms(median_delay(&path.delays), back),
                slices: path.merged_slices(&nodes[from.0], back),
            }
        };
        counted.map(report).collect()
    }
}

fn median_delay(delays: &[(Time, i64)]) -> Option<i64> {
    median(delays.iter().map(|&(_, nanos)| nanos))
}

impl Path {
    fn merged_slices(&self, sender: &RecordedNode, delay_back: Option<i64>) -> Vec<PathSlice> {
        let width =
            (sender.until.0.saturating_sub(sender.header.ready.0) / SLICE_NANOS).div_ceil(MAX_SLICES).max(1);
        let slices: Vec<(u64, Count)> =
            self.slices.iter().map(|(&index, &count)| (index / width, count)).collect();
        let merge = |parts: &[(u64, Count)]| {
            let start = Time((parts[0].0 * width).saturating_mul(SLICE_NANOS));
            let [from, to] = [start, Time(start.0.saturating_add(width * SLICE_NANOS))]
                .map(|edge| self.delays.partition_point(|&(time, _)| time < edge));
            PathSlice {
                start: sender.wall(start),
                sent: parts.iter().map(|(_, count)| count.sent).sum(),
                arrived: parts.iter().map(|(_, count)| count.arrived).sum(),
                round_trip_ms: round_trip_ms(median_delay(&self.delays[from..to]), delay_back),
            }
        };
        slices.chunk_by(|a, b| a.0 == b.0).map(merge).collect()
    }
}
