//! What a recording is made of. All records but events are stored as JSON, so a field with a default can
//! be added without a new format version.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Event, Filter, SiteId, Snapshot, Time};

/// Records are in order of time, but for events that raced on two CPUs, and for snapshots, which are written
/// when they are complete.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "record", rename_all = "snake_case")]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    #[serde(default)]
    pub failures_only: bool,
    /// What this trace could not see, each as a sentence for the user.
    #[serde(default)]
    pub limits: Vec<String>,
}

/// How ordinary packets are thinned. Each point (tuple, namespace, device and kind of event) may record `burst`
/// of them, and earns one more every `refill_ms`. SYN, FIN, RST, ICMP errors and drops do not draw on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub burst: u32,
    pub refill_ms: u32,
}

/// What the kernel let the probes see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    pub receives: bool,
    pub transmits: bool,
    pub drops: bool,
    pub drop_reasons: bool,
    pub conntrack: bool,
    pub hooks: bool,
}

/// Where and why the kernel freed a packet, as far as it says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DropSite {
    pub id: SiteId,
    /// Without offset, module, or a compiler's suffix such as `.isra.0`.
    pub function: Option<String>,
    /// Without the `SKB_DROP_REASON_` prefix.
    pub reason: Option<String>,
}

/// Events that happened between two times and are not in the recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub from: Time,
    pub to: Time,
    pub events: u64,
    pub why: LossKind,
    /// All were the drop probe's, so every packet that was received or sent is there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_drops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossKind {
    /// The reader fell behind.
    RingFull,
    /// The kernel skipped a probe that was already running on that CPU.
    Recursion,
    /// The packet's headers could not be read.
    Unreadable,
    /// Left out to keep a flood within bounds.
    Flood,
    /// `--ring` gave up the oldest part.
    Overwritten,
}

/// The last record of a whole file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// When the probes stopped.
    pub time: Time,
    /// What ended the trace, in a few words.
    pub why: String,
}
