//! One sighting of a packet by a probe.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Conntrack, EventKind, IfIndex, Mark, NetnsId, Time};

/// Its serde form only packs events in memory, and may change. Files hold [`crate::v1::Event`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    pub kind: EventKind,
    pub netns: NetnsId,
    /// `skb->dev`. A packet dropped in OUTPUT has none.
    pub device: Option<IfIndex>,
    /// `skb->skb_iif`: the device on which the packet arrived. Stale on a receive event.
    pub input_device: Option<IfIndex>,
    /// The device of the packet's route, once it has one. Drop and hook events only.
    pub route_device: Option<IfIndex>,
    pub mark: Mark,
    /// Bytes from the first IP header to the end of the packet, all offloaded segments included.
    pub length: u32,
    /// The payload of one segment where the skb stands for several; otherwise 0.
    pub gso_size: u16,
    /// Absent where the skb has no entry: on receive, and for invalid or untracked packets.
    pub conntrack: Option<Conntrack>,
    /// The packet was exempted from connection tracking.
    pub untracked: bool,
    /// How many similar packets the budget left out at this point since the last recorded one.
    pub skipped: u32,
    /// The packet from its first IP header to the end of its last header: through a tunnel's headers, and for
    /// an ICMP error through the quoted IP header and 8 bytes more. Never payload.
    pub headers: Bytes,
}

impl Event {
    /// A capture knows no namespaces, and no real one has this number.
    pub const CAPTURE_NETNS: NetnsId = NetnsId(0);

    /// Whether it is from a capture that does not say if the packet came in or went out. Such an event is a receive
    /// without an input device.
    pub fn lacks_direction(&self) -> bool {
        self.netns == Self::CAPTURE_NETNS && self.kind == EventKind::Receive && self.input_device.is_none()
    }
}
