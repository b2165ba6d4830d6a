//! A TCP connection of which the captures have only one direction. Its acknowledgements tell of the other.

use super::{Captured, Judgement};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, TIMER_PAUSE, TcpFlags, Trail, seq_after};

impl<'a> Captured<'a> {
    /// The filter or the routing left out the other direction, or nothing comes back any more.
    pub(super) fn one_direction(self, direction: Direction, leg: usize) -> Option<Judgement<'a>> {
        let own = || self.flow.on_leg(direction, leg);
        if let Some(trail) = self.unacknowledged(direction, leg) {
            return Some(self.stopped(direction, trail));
        }
        let reset = own().find(|step| step.packet.is_reset()).filter(|_| direction == Reply);
        // A reset that answers a SYN has the sequence number 0.
        if let Some(reset) =
            reset.filter(|step| step.packet.seq() == Some(0) && step.packet.flags().has(TcpFlags::ACK))
        {
            return Some(self.refused(None, self.first_copy(reset)?));
        }
        let first_ack = own().find_map(|step| step.packet.ack());
        let got_data = own()
            .filter_map(|step| step.packet.ack())
            .any(|ack| first_ack.is_some_and(|first| seq_after(ack, first.wrapping_add(1))));
        let has_data = own().any(|step| step.packet.payload > 0);
        if reset.is_none() && if direction == Request { got_data } else { has_data } {
            return Some(self.delivered_because(match direction {
                Request => "The capture has only the client's packets. They acknowledge the server's answer.",
                Reply => "The capture has only the server's packets, with its answer.",
            }));
        }
        let last = reset.or_else(|| own().rfind(|step| step.packet.content().is_some()))?;
        let trail = Trail::of(self.flow, direction, |step| step.packet.body == last.packet.body)?;
        Some(self.stopped(direction, trail))
    }

    /// The last data, if a timer sent it again and its sender did not get on after that.
    fn unacknowledged(self, direction: Direction, leg: usize) -> Option<Trail<'a>> {
        let own = || self.flow.on_leg(direction, leg);
        let last = own().rfind(|step| step.packet.content().is_some())?;
        let (seq, _) = last.packet.content()?;
        own()
            .find(|step| step.packet.carries(seq) && last.event.time.since(step.event.time) > TIMER_PAUSE)?;
        let got_on =
            own().any(|step| step.event.time > last.event.time && step.packet.ack() != last.packet.ack());
        Trail::of(self.flow, direction, |step| step.packet.carries(seq)).filter(|_| !got_on)
    }
}
