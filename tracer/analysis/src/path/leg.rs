//! One connection as one node saw it: its events, and the little that is needed to join and to retire it.

use std::time::Duration;

use smallvec::SmallVec;

use super::counters::SenderCounters;
use super::log::Log;
use super::{Body, Packet, TcpFlags, seq_after};
use foldhash::HashSet;
use podpath_recording::{Event, Time, Tuple};

/// Each retransmission of a dropped first packet may be translated anew.
const MAX_ALIASES: usize = 64;

/// A shorter connection kept no client waiting.
const LONG: Duration = Duration::from_millis(800);

/// How a connection fares, as far as that is known without a look at its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Condition {
    is_closed: bool,
    /// It met a reset, an ICMP error or a drop.
    was_refused: bool,
    is_waiting: bool,
    spoke: [bool; 2],
    has_retransmitted: bool,
    is_long: bool,
}

impl Condition {
    pub fn has_suffered(self) -> bool {
        self.was_refused || self.has_retransmitted
    }
}

/// "Forward" is the direction of the first packet seen, which need not be the client's.
#[derive(Debug)]
pub struct Leg {
    /// The tuples that forward packets have had, before and after NAT.
    pub aliases: SmallVec<[Alias; 1]>,
    pub first: Time,
    pub last: Time,
    /// The sequence number of the client's SYN.
    pub isn: Option<u32>,
    /// Where the first packet is an ICMP error: the sequence number that it quotes.
    pub(super) refused: Option<u32>,
    /// The first and the highest sequence numbers, backward and forward.
    pub(super) sequences: [Option<(u32, u32)>; 2],
    pub(super) opening: Fingerprint,
    /// Its first packet came into the node from outside. It is set once the recording has been read.
    pub(super) came_in: bool,
    pub(super) log: Log,
    /// Backward and forward.
    pub(super) counters: [SenderCounters; 2],
    /// For each direction: the sequence number after its FIN, and whether that was acknowledged.
    fins: [Option<(u32, bool)>; 2],
    /// A live trace has already counted this connection, and retired its start to save memory.
    pub is_continuation: bool,
    reset: bool,
    spoke: [bool; 2],
    /// The direction of a packet that asks for an answer and has had none.
    waiting: Option<bool>,
    /// Something was dropped, or answered by an ICMP error.
    pub troubled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Alias {
    pub tuple: Tuple,
    /// NAT on this node made it.
    pub translated: bool,
}

/// What a packet carries that NAT and tunnels leave alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint {
    ip_id: u16,
    seq: u32,
    payload: u32,
    flags: TcpFlags,
}

impl Fingerprint {
    pub fn of(packet: &Packet) -> Self {
        let (seq, payload) = match packet.body {
            Body::Tcp { seq, .. } => (seq, packet.payload),
            // ICMP has no length of its own, so a large echo's changes as it is fragmented and reassembled.
            Body::Echo { seq, .. } => (seq.into(), 0),
            _ => (0, packet.payload),
        };
        Self { ip_id: packet.ip_id, seq, payload, flags: packet.flags() }
    }

    /// An IPv6 datagram has only its size to be known by.
    pub fn is_distinctive(self) -> bool {
        self.ip_id != 0 || self.seq != 0
    }
}

impl Leg {
    pub(super) fn new(time: Time, packet: &Packet) -> Self {
        Self {
            aliases: SmallVec::new(),
            first: time,
            last: time,
            isn: None,
            refused: packet.error().and_then(|error| error.quoted_seq),
            sequences: [None; 2],
            opening: Fingerprint::of(packet),
            came_in: false,
            log: Log::default(),
            counters: Default::default(),
            fins: [None; 2],
            is_continuation: false,
            reset: false,
            spoke: [false; 2],
            waiting: None,
            troubled: false,
        }
    }

    /// Returns whether the tuple is new to the leg.
    pub(super) fn add_alias(&mut self, tuple: Tuple, translated: bool) -> bool {
        if let Some(known) = self.aliases.iter_mut().find(|alias| alias.tuple == tuple) {
            known.translated |= translated;
            return false;
        }
        let room = self.aliases.len() < MAX_ALIASES;
        if room {
            self.aliases.push(Alias { tuple, translated });
        }
        room
    }

    /// `forward` is the direction in which the packet travels.
    pub(super) fn add(&mut self, event: &Event, packet: &Packet, forward: bool, discarded: bool) {
        (self.first, self.last) = (self.first.min(event.time), self.last.max(event.time));
        let (this, other) = (usize::from(forward), usize::from(!forward));
        if let Body::Tcp { seq, ack, flags } = packet.body {
            if packet.is_syn() {
                self.isn = Some(seq);
            } else if flags.has(TcpFlags::SYN) {
                self.isn.get_or_insert(ack.wrapping_sub(1));
            }
            if !packet.is_reset() {
                self.widen(this, seq);
            }
            if flags.has(TcpFlags::ACK) {
                self.widen(other, ack);
            }
            if packet.is_fin() {
                self.fins[this].get_or_insert((seq.wrapping_add(packet.payload).wrapping_add(1), false));
            }
            if let Some((end, acknowledged)) = &mut self.fins[other] {
                *acknowledged |= packet.ack() == Some(*end);
            }
            self.reset |= packet.is_reset();
            self.counters[this].add(event, packet);
        }
        let asks = packet.payload > 0
            || packet.flags().has(TcpFlags::SYN)
            || matches!(packet.body, Body::Echo { .. });
        if self.waiting == Some(!forward) {
            self.waiting = None;
        } else if asks {
            self.waiting = Some(forward);
        }
        self.spoke[this] |= packet.payload > 0 && packet.error().is_none();
        self.troubled |= discarded || packet.error().is_some();
        self.log.push(event, forward, discarded);
    }

    fn widen(&mut self, side: usize, seq: u32) {
        let (_, highest) = self.sequences[side].get_or_insert((seq, seq));
        if seq_after(seq, *highest) {
            *highest = seq;
        }
    }

    pub(super) fn add_later_fragment(&mut self, event: &Event, forward: bool, discarded: bool) {
        self.last = self.last.max(event.time);
        self.troubled |= discarded;
        self.log.push(event, forward, discarded);
    }

    /// Whether both legs have a packet that can be told from any other.
    pub(super) fn shares_packet_with(&self, other: &Self) -> bool {
        let fingerprints = |leg: &Self| {
            let packets = leg.events().filter_map(|event| Packet::parse(&event));
            packets
                .map(|packet| Fingerprint::of(&packet))
                .filter(|it| it.is_distinctive())
                .collect::<HashSet<_>>()
        };
        (self.opening == other.opening && self.opening.is_distinctive())
            || !fingerprints(self).is_disjoint(&fingerprints(other))
    }

    pub fn is_closed(&self) -> bool {
        self.reset || self.fins.iter().all(|fin| matches!(fin, Some((_, true))))
    }

    /// False only where a look at the events could not find a fault.
    pub fn may_be_failing(&self) -> bool {
        self.troubled || self.waiting.is_some() || self.spoke != [true; 2]
    }

    pub(super) fn condition(&self) -> Condition {
        Condition {
            is_closed: self.is_closed(),
            was_refused: self.reset || self.troubled,
            is_waiting: self.waiting.is_some(),
            spoke: self.spoke,
            has_retransmitted: self.counters.iter().any(|sender| sender.retransmissions > 0),
            is_long: self.last.since(self.first) >= LONG,
        }
    }

    pub fn events(&self) -> impl Iterator<Item = Event> {
        self.log.entries().map(|entry| entry.event)
    }

    /// Roughly the memory that it takes, with its entries in the tracker.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>() + 160 * self.aliases.len() + self.log.bytes()
    }
}
