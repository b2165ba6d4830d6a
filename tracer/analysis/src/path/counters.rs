//! What one end of a TCP connection went through, counted as its packets come. A long connection's events are not
//! all kept, and these counts are.

use std::time::Duration;

use podpath_recording::{Event, EventKind, IfIndex, NetnsId, Time};

use super::{Packet, seq_after};

/// A segment that is sent again after this long a pause was sent by a timer, which waits 200 ms at least.
pub const TIMER_PAUSE: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, Default)]
pub struct SenderCounters {
    /// The packets are counted at one point only: where the first of them was seen.
    point: Option<(NetnsId, Option<IfIndex>, bool)>,
    /// A mirror port may show a packet before and after a router, so there the point includes the TTLs.
    ttls: Option<(u8, Option<u8>)>,
    /// The end of what was sent so far, and when the last of it was.
    sent: Option<(u32, Time)>,
    window_closed_since: Option<Time>,
    window_closed_nanos: u64,
    timer_nanos: u64,
    /// The size of a full segment, once an offloaded packet has shown it.
    segment_size: u16,
    /// Segments on the wire that were sent again. In a flow that the budget thins, there may be more.
    pub retransmissions: u32,
    pub segments: u32,
}

impl SenderCounters {
    pub(super) fn add(&mut self, event: &Event, packet: &Packet) {
        let point = match event.kind {
            EventKind::Transmit => (event.netns, event.device, true),
            EventKind::Receive => (event.netns, event.device, false),
            _ => return,
        };
        if *self.point.get_or_insert(point) != point || packet.is_reset() {
            return;
        }
        if event.lacks_direction() && *self.ttls.get_or_insert(packet.ttls()) != packet.ttls() {
            return;
        }
        if let Some(since) = self.window_closed_since.take() {
            self.window_closed_nanos =
                self.window_closed_nanos.saturating_add(event.time.0.saturating_sub(since.0));
        }
        if packet.window == 0 && packet.ack().is_some() {
            self.window_closed_since = Some(event.time);
        }
        let Some((start, end)) = packet.content() else { return };
        let segments = packet.segments(event.gso_size).count() as u32;
        self.segments = self.segments.saturating_add(segments).saturating_add(event.skipped);
        let (highest, last) = self.sent.unwrap_or((start, event.time));
        self.segment_size = self.segment_size.max(event.gso_size);
        // The budget may hide the original. Then one full segment comes after a pause, and the packets that were left out
        // would have reached past it.
        let is_behind_skipped = event.time.since(last) > TIMER_PAUSE
            && packet.payload == u32::from(self.segment_size)
            && (1..event.skipped.saturating_mul(packet.payload)).contains(&start.wrapping_sub(highest));
        if seq_after(highest, start) || is_behind_skipped {
            self.retransmissions = self.retransmissions.saturating_add(segments);
            if event.time.since(last) > TIMER_PAUSE {
                self.timer_nanos = self.timer_nanos.saturating_add(event.time.0 - last.0);
            }
        }
        self.sent = Some((if seq_after(end, highest) { end } else { highest }, event.time));
    }

    /// How long this end waited for its retransmission timer, in all.
    pub fn timer_wait(&self) -> Duration {
        Duration::from_nanos(self.timer_nanos)
    }

    /// How long this end had no room for more data, in all.
    pub fn window_closed(&self) -> Duration {
        Duration::from_nanos(self.window_closed_nanos)
    }
}
