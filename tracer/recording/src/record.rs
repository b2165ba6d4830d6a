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
