//! What a trace or a recording gives to the analysis: a header, and then records.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{Budget, DropSite, End, Event, Features, Filter, Loss, Snapshot, Time};

/// Records are in order of time, except for events that raced on two CPUs, and for snapshots, which are written
/// when they are complete.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Event(Event),
    /// Comes before the first event that refers to it.
    DropSite(DropSite),
    Snapshot(Arc<Snapshot>),
    Loss(Loss),
    /// The trace was still running at this time, and every earlier event has been written.
    Tick {
        time: Time,
    },
    End(End),
}

/// The first record: who recorded what.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    /// Random, so that a copy of a file is known as one.
    pub id: String,
    pub podpath: String,
    pub node: String,
    pub kernel: String,
    /// The node's wall clock at `Time(0)`.
    pub started: Timestamp,
    /// When the probes were live.
    pub ready: Time,
    pub filter: Filter,
    pub budget: Budget,
    pub features: Features,
    /// Events of flows that did not fail on this node were left out.
    pub failures_only: bool,
    /// What this trace could not see, each as a sentence for the user.
    pub limits: Vec<String>,
}

impl Header {
    /// A capture has every packet that its filter let in.
    const NO_BUDGET: Budget = Budget { burst: u32::MAX, refill_ms: 0 };

    /// For a pcap or pcapng file. Its times count from the Unix epoch, and its filter is not known.
    pub fn of_capture(node: &str, first_packet: Time) -> Self {
        Self {
            id: format!("capture of {node} from {first_packet}"),
            podpath: env!("CARGO_PKG_VERSION").to_owned(),
            node: node.to_owned(),
            kernel: "unknown".to_owned(),
            started: Timestamp::UNIX_EPOCH,
            ready: first_packet,
            filter: Filter::default(),
            budget: Self::NO_BUDGET,
            features: Features::default(),
            failures_only: false,
            limits: vec![
                "A capture holds only packets: it has no drops, rules, routes or settings to check."
                    .to_owned(),
            ],
        }
    }

    pub fn is_capture(&self) -> bool {
        self.budget == Self::NO_BUDGET && self.features == Features::default()
    }
}
