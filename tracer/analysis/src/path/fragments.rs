//! Finds the flow of a later fragment, which has no ports: it is the flow of the first fragment with the same id.

use std::collections::VecDeque;
use std::net::IpAddr;

use podpath_recording::Event;

use super::{LegId, Packet};

/// Datagrams whose fragments can be under way at once.
const MAX_DATAGRAMS: usize = 256;

/// What all fragments of a datagram have in common at one point.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DatagramId(IpAddr, IpAddr, u32);

impl DatagramId {
    pub fn of(packet: &Packet) -> Option<Self> {
        packet.fragment.map(|fragment| Self(packet.tuple.src, packet.tuple.dst, fragment.id))
    }
}

#[derive(Default)]
pub(super) struct FragmentIndex {
    /// With the leg, and whether the datagram goes in its forward direction.
    known: VecDeque<(DatagramId, LegId, bool)>,
    /// Fragments that overtook their first, and whether the kernel discarded them.
    early: VecDeque<(DatagramId, Event, bool)>,
}

impl FragmentIndex {
    /// Returns the datagram's fragments that came before this first one.
    pub fn add_first(&mut self, id: DatagramId, leg: LegId, forward: bool) -> Vec<(Event, bool)> {
        if self.known.back() != Some(&(id, leg, forward)) {
            push_bounded(&mut self.known, (id, leg, forward));
        }
        let mut found = Vec::new();
        while let Some(position) = self.early.iter().position(|(early, ..)| *early == id) {
            found.extend(self.early.remove(position).map(|(_, event, discarded)| (event, discarded)));
        }
        found
    }

    /// Returns the leg and the direction, or else keeps the event until the first fragment comes.
    pub fn add_later(&mut self, id: DatagramId, event: &Event, discarded: bool) -> Option<(LegId, bool)> {
        let found =
            self.known.iter().rfind(|(known, ..)| *known == id).map(|&(_, leg, forward)| (leg, forward));
        if found.is_none() {
            push_bounded(&mut self.early, (id, event.clone(), discarded));
        }
        found
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_DATAGRAMS {
        queue.pop_front();
    }
    queue.push_back(item);
}
