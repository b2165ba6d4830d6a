//! The header and the small records.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Event, Filter, Snapshot};
use crate::{SiteId, Time};

/// [`crate::Record`] as `podpath inspect` prints it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "record", rename_all = "snake_case")]
pub enum Record {
    Event(Event),
    DropSite(DropSite),
    Snapshot(Arc<Snapshot>),
    Loss(Loss),
    Tick { time: Time },
    End(End),
}

/// The stored form of [`crate::Header`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub id: String,
    pub podpath: String,
    pub node: String,
    pub kernel: String,
    pub started: Timestamp,
    pub ready: Time,
    pub filter: Filter,
    pub budget: Budget,
    pub features: Features,
    #[serde(default)]
    pub failures_only: bool,
    #[serde(default)]
    pub limits: Vec<String>,
}

/// How ordinary packets are sampled. Each point (tuple, namespace, device and kind of event) may record `burst`
/// of them, and earns one more every `refill_ms`. SYN, FIN, RST, ICMP errors and drops do not count against it.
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

/// Where and why the kernel dropped a packet, as far as it says.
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
    /// `--ring` overwrote the oldest part.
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
