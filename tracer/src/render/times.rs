//! The times of a group of flows, and of the paths between nodes, in words.

use podpath_analysis::diagnose::words::duration_ms;
use podpath_analysis::diagnose::{PathReport, Timing};
use podpath_analysis::prose::{counted, number, percent};

/// A node or a server that takes less than this is not worth a mention.
pub const NOTABLE_MS: f64 = 1.0;

/// As in `0.03 ms`, `4.1 ms` or `19 s`.
pub fn duration(milliseconds: f64) -> String {
    if milliseconds < 1.0 { format!("{milliseconds:.2} ms") } else { duration_ms(milliseconds) }
}

#[derive(Clone, Copy)]
struct Range {
    min: f64,
    max: f64,
}

impl Range {
    fn extend(range: &mut Option<Self>, value: Option<f64>) {
        let Some(value) = value else { return };
        let range = range.get_or_insert(Self { min: value, max: value });
        *range = Self { min: range.min.min(value), max: range.max.max(value) };
    }

    fn in_words(self) -> String {
        let (min, max) = (duration(self.min), duration(self.max));
        if min == max { max } else { format!("{min} to {max}") }
    }
}

#[derive(Default)]
pub struct Times {
    round_trip: Option<Range>,
    server: Option<Range>,
    retransmissions: u64,
    /// The node that held a packet longest.
    slowest_node: Option<(f64, String)>,
}

impl Times {
    pub fn add(&mut self, timing: &Timing) {
        Range::extend(&mut self.round_trip, timing.round_trip_ms);
        Range::extend(&mut self.server, timing.server_ms);
        self.retransmissions += timing.retransmissions;
        for node in &timing.nodes {
            if node.longest_ms > self.slowest_node.as_ref().map_or(NOTABLE_MS, |&(longest, _)| longest) {
                self.slowest_node = Some((node.longest_ms, node.node.clone()));
            }
        }
    }

    /// As in `round trip 4.1 ms, server 12 ms to 250 ms, 3 retransmissions`. None if no time was measured.
    pub fn in_words(&self) -> Option<String> {
        self.round_trip.or(self.server)?;
        let server = self.server.filter(|range| range.max >= NOTABLE_MS || self.round_trip.is_none());
        let parts = [
            self.round_trip.map(|range| format!("round trip {}", range.in_words())),
            server.map(|range| format!("server {}", range.in_words())),
            self.slowest_node
                .as_ref()
                .map(|(longest, node)| format!("up to {} inside {node}", duration(*longest))),
            (self.retransmissions > 0).then(|| counted(self.retransmissions, "retransmission")),
        ];
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

pub const PATH_COLUMNS: [&str; 4] = ["Path", "Sent", "Lost", "Round trip"];

pub fn lost(path: &PathReport) -> u64 {
    path.sent.saturating_sub(path.arrived)
}

fn share_lost(path: &PathReport) -> f64 {
    lost(path) as f64 / path.sent.max(1) as f64
}

/// The highest loss first, and then the longest round trip.
pub fn worst_first(paths: &[PathReport]) -> Vec<&PathReport> {
    let mut sorted: Vec<_> = paths.iter().collect();
    sorted.sort_by(|a, b| {
        let round_trip = |path: &PathReport| path.round_trip_ms.unwrap_or_default();
        let by_loss = share_lost(b).total_cmp(&share_lost(a));
        by_loss.then(round_trip(b).total_cmp(&round_trip(a))).then((&a.from, &a.to).cmp(&(&b.from, &b.to)))
    });
    sorted
}

/// The cells under [`PATH_COLUMNS`].
pub fn path_row(path: &PathReport) -> [String; 4] {
    let lost = match lost(path) {
        0 => "0".to_owned(),
        count => format!("{} ({})", number(count), percent(share_lost(path))),
    };
    let round_trip = path.round_trip_ms.map_or_else(|| "-".to_owned(), duration);
    [format!("{} → {}", path.from, path.to), number(path.sent), lost, round_trip]
}
