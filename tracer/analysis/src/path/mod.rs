//! From events to packets to flows, joined across NAT, tunnels and nodes.
//!
//! A [`Tracker`] sorts one node's events into [`Leg`]s: a connection as that node saw it. [`join`] finds the legs
//! that belong together, a [`Flow`] holds their steps, and a [`Trail`] is the way that one packet took.

mod arranged;
mod blind_spans;
mod captured;
mod clock;
mod counters;
mod flow;
mod fragments;
mod icmp;
mod join;
mod leg;
mod log;
mod node;
mod packet;
mod recorded;
mod tracker;
mod trail;

use serde::Serialize;

pub use blind_spans::BlindSpans;
pub use captured::LeftOut;
pub use clock::Clocks;
pub use counters::{SenderCounters, TIMER_PAUSE};
pub use flow::{Flow, Step};
pub use icmp::{IcmpError, IcmpErrorKind};
pub use join::join;
pub use leg::{Fingerprint, Leg};
pub use node::{NodeId, Place, RecordedNode};
pub use packet::{Body, Encapsulation, Packet, TcpFlags};
pub use podpath_recording::DropClass;
pub use recorded::Recorded;
pub use tracker::{LegId, Tracker};
pub use trail::{Fate, Hop, Trail, WIRE_FUNCTIONS, leaves};

pub const DNS_PORT: u16 = 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Request,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        match self {
            Self::Request => Self::Reply,
            Self::Reply => Self::Request,
        }
    }
}

/// Whether TCP sequence number `a` comes after `b`.
pub fn seq_after(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) > 0
}
