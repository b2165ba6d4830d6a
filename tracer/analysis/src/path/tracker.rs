//! Sorts one node's events into legs, as they come, and follows each connection through NAT.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::fragments::{DatagramId, FragmentIndex};
use super::leg::Fingerprint;
use super::{Body, Leg, Packet};
use podpath_recording::{Conntrack, CtState, Event, EventKind, IfIndex, NetnsId, Proto, Time, Tuple};

/// After this long conntrack has forgotten a datagram flow, and its ports may be another's.
const DATAGRAM_IDLE: Duration = Duration::from_secs(30);
/// How long the stragglers of a retired connection are ignored, at least.
const LINGER: Duration = Duration::from_secs(5);
/// With 9 bytes each, and twice.
const MAX_RETIRED_OPEN: usize = 100_000;
const RECENT_ARRIVALS: usize = 16;
const FORWARDING_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LegId(u64);

/// A tuple in one of its two directions, and the namespace where the tuple means nothing outside of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key(Tuple, Option<NetnsId>);

impl Key {
    /// Also returns whether the key has the tuple's direction.
    fn of(tuple: Tuple, netns: NetnsId) -> (Self, bool) {
        let (tuple, same) = undirected(tuple);
        (Self(tuple, is_confined(tuple).then_some(netns)), same)
    }
}

/// The same for a tuple and its reverse; and whether that is the tuple itself.
pub(super) fn undirected(tuple: Tuple) -> (Tuple, bool) {
    let same = (tuple.sport, tuple.src) <= (tuple.dport, tuple.dst);
    (if same { tuple } else { tuple.reversed() }, same)
}

/// Every namespace has its own loopback.
pub(super) fn is_confined(tuple: Tuple) -> bool {
    tuple.src.is_loopback() || tuple.dst.is_loopback()
}

/// A leg's first packet, where it was first seen.
struct Arrival {
    fingerprint: Fingerprint,
    tuple: Tuple,
    time: Time,
    place: (NetnsId, Option<IfIndex>),
    kind: EventKind,
    leg: LegId,
}

impl Arrival {
    /// Whether a packet with another tuple is this one, after NAT.
    fn is(&self, event: &Event, packet: &Packet, tuple: Tuple) -> bool {
        if self.fingerprint != Fingerprint::of(packet) || event.time.since(self.time) >= FORWARDING_TIME {
            return false;
        }
        // No packet passes one point twice. Two sockets' datagrams do, and now and then have the same IP id.
        if (event.kind, (event.netns, event.device)) == (self.kind, self.place) && !packet.is_syn() {
            return false;
        }
        let same_source = self.tuple.source() == tuple.source();
        match self.fingerprint.is_distinctive() {
            true => same_source || self.tuple.destination() == tuple.destination() || packet.is_syn(),
            // The socket's next datagram would be seen first where this one was. A bridge receives it after its DNAT.
            false => {
                same_source && event.kind == EventKind::Receive && (event.netns, event.device) != self.place
            }
        }
    }
}

#[derive(Default)]
pub struct Tracker {
    legs: HashMap<LegId, (Leg, NetnsId)>,
    /// The leg, and whether the key's direction is its forward one.
    bound: HashMap<Key, (LegId, bool)>,
    next: u64,
    /// The first packets that came in last, to follow NAT by where there is no conntrack entry.
    arrivals: VecDeque<Arrival>,
    /// Hashes of retired connections' keys: this period's and the last one's.
    retired: [HashSet<u64>; 2],
    period_began: Time,
    /// The same for connections that were retired while open. A generation ends when it is full.
    retired_open: [HashSet<u64>; 2],
    fragments: FragmentIndex,
}

impl Tracker {
    /// Returns the leg that the event went to; none if it belongs to no flow.
    pub fn push(&mut self, event: &Event, packet: &Packet, discarded: bool) -> Option<LegId> {
        if packet.is_later_fragment() {
            let (id, forward) = self.fragments.add_later(DatagramId::of(packet)?, event, discarded)?;
            self.legs.get_mut(&id)?.0.add_later_fragment(event, forward, discarded);
            return Some(id);
        }
        if matches!(packet.body, Body::Fragment | Body::Control) || !is_unicast(packet.tuple.dst) {
            return None;
        }
        let entry = event.conntrack.and_then(|entry| Some((entry, entry.direction_of(packet.tuple)?)));
        // The tuple before NAT, as this packet's direction has it.
        let tuple = match entry {
            Some((entry, true)) => entry.original,
            Some((entry, false)) => entry.original.reversed(),
            None => packet.tuple,
        };
        let (id, tuple_is_forward) = match self.find(event, packet, tuple, entry) {
            Some(found) => found,
            // A rule in OUTPUT sends its refusal before the packet is freed, and there was no earlier event.
            None if entry.is_none() && packet.error().is_some_and(|error| error.from != error.to) => {
                return None;
            }
            None if !packet.is_syn() && self.was_retired(tuple, event.netns) => return None,
            None => (self.open(event, packet, tuple), true),
        };
        if let Some((entry, _)) = entry.filter(|(entry, _)| entry.translates() && entry.state != CtState::New)
        {
            self.discard_stray_reply(entry.reply, event.netns, id);
        }
        let mut bind = |alias: Tuple, forward: bool, translated: bool| {
            let Some((leg, _)) = self.legs.get_mut(&id) else { return };
            if leg.add_alias(if forward { alias } else { alias.reversed() }, translated) {
                let (key, same) = Key::of(alias, event.netns);
                // The loser of a race for one NAT port does not take the winner's replies.
                if !(translated && discarded && self.bound.contains_key(&key)) {
                    self.bound.insert(key, (id, same == forward));
                }
            }
        };
        bind(tuple, tuple_is_forward, false);
        if let Some((entry, as_original)) = entry.filter(|(entry, _)| entry.translates()) {
            let (before, after) = (entry.original, entry.reply.reversed());
            // A bridge undoes the source's translation in its own PREROUTING, and hands the reply on half done.
            let between = Tuple { dst: after.dst, dport: after.dport, ..before };
            for alias in [between, after].into_iter().filter(|&alias| alias != before) {
                bind(alias, as_original == tuple_is_forward, true);
            }
        }
        // An error travels against the packet that it quotes.
        let forward = tuple_is_forward != packet.error().is_some();
        let (leg, _) = self.legs.get_mut(&id)?;
        leg.add(event, packet, forward, discarded);
        if let Some(datagram) = DatagramId::of(packet).filter(|_| packet.error().is_none()) {
            for (early, discarded) in self.fragments.add_first(datagram, id, forward) {
                leg.add_later_fragment(&early, forward, discarded);
            }
        }
        Some(id)
    }

    fn find(
        &mut self,
        event: &Event,
        packet: &Packet,
        tuple: Tuple,
        entry: Option<(Conntrack, bool)>,
    ) -> Option<(LegId, bool)> {
        if let Some(found) = self.current(tuple, event, packet) {
            return Some(found);
        }
        match entry {
            // Of a connection older than the trace, a reply may be the first packet seen.
            Some((entry, as_original)) if entry.translates() && entry.state != CtState::New => {
                let translated = if as_original { entry.reply.reversed() } else { entry.reply };
                if let Some(found) = self.current(translated, event, packet) {
                    return Some(found);
                }
            }
            _ => {}
        }
        let id = self.arrivals.iter().rfind(|arrival| arrival.is(event, packet, tuple))?.leg;
        let (key, same) = Key::of(tuple, event.netns);
        self.legs.get_mut(&id)?.0.add_alias(tuple, true);
        self.bound.insert(key, (id, same));
        Some((id, true))
    }

    /// Probes attach one by one, so a trace's first packet may show only once, before its translation is undone.
    /// That is no flow of its own.
    fn discard_stray_reply(&mut self, tuple: Tuple, netns: NetnsId, owner: LegId) {
        let Some(&(other, _)) = self.bound.get(&Key::of(tuple, netns).0) else { return };
        if other != owner && self.leg(other).is_some_and(|leg| leg.first == leg.last && !leg.troubled) {
            self.legs.remove(&other);
        }
    }

    /// The leg that has this tuple, unless the packet starts another connection on it.
    fn current(&self, tuple: Tuple, event: &Event, packet: &Packet) -> Option<(LegId, bool)> {
        let (key, same) = Key::of(tuple, event.netns);
        let &(id, key_is_forward) = self.bound.get(&key)?;
        let (leg, _) = self.legs.get(&id)?;
        let starts_anew = match packet.body {
            Body::Tcp { seq, .. } => packet.is_syn() && leg.isn.or(leg.refused) != Some(seq),
            _ => tuple.proto != Proto::TCP && event.time.since(leg.last) > DATAGRAM_IDLE,
        };
        (!starts_anew).then_some((id, same == key_is_forward))
    }

    fn open(&mut self, event: &Event, packet: &Packet, tuple: Tuple) -> LegId {
        let id = LegId(self.next);
        self.next += 1;
        let hash = self.hash(tuple, event.netns);
        let mut leg = Leg::new(event.time, packet);
        leg.is_continuation = !packet.is_syn() && self.retired_open.iter().any(|keys| keys.contains(&hash));
        self.legs.insert(id, (leg, event.netns));
        if !matches!(event.kind, EventKind::Drop(_)) {
            if self.arrivals.len() == RECENT_ARRIVALS {
                self.arrivals.pop_front();
            }
            self.arrivals.push_back(Arrival {
                fingerprint: Fingerprint::of(packet),
                tuple: packet.tuple,
                time: event.time,
                place: (event.netns, event.device),
                kind: event.kind,
                leg: id,
            });
        }
        id
    }

    pub fn leg(&self, id: LegId) -> Option<&Leg> {
        self.legs.get(&id).map(|(leg, _)| leg)
    }

    pub(super) fn legs(&self) -> impl ExactSizeIterator<Item = (LegId, &Leg)> {
        self.legs.iter().map(|(&id, (leg, _))| (id, leg))
    }

    /// Takes a leg out. What follows a closed connection, such as its last ACK, will not open another.
    pub fn retire(&mut self, id: LegId, now: Time) -> Option<Leg> {
        let (leg, netns) = self.legs.remove(&id)?;
        if now.since(self.period_began) > LINGER {
            self.retired.swap(0, 1);
            self.retired[0].clear();
            self.period_began = now;
        }
        if self.retired_open[0].len() >= MAX_RETIRED_OPEN {
            self.retired_open.swap(0, 1);
            self.retired_open[0].clear();
        }
        for alias in &leg.aliases {
            let (key, _) = Key::of(alias.tuple, netns);
            if self.bound.get(&key).is_some_and(|&(bound, _)| bound == id) {
                self.bound.remove(&key);
                let hash = self.hash(alias.tuple, netns);
                if leg.is_closed() {
                    self.retired[0].insert(hash);
                } else if alias.tuple.proto == Proto::TCP || now.since(leg.last) <= DATAGRAM_IDLE {
                    self.retired_open[0].insert(hash);
                }
            }
        }
        Some(leg)
    }

    fn hash(&self, tuple: Tuple, netns: NetnsId) -> u64 {
        self.bound.hasher().hash_one(Key::of(tuple, netns).0)
    }

    fn was_retired(&self, tuple: Tuple, netns: NetnsId) -> bool {
        let hash = self.hash(tuple, netns);
        self.retired.iter().any(|keys| keys.contains(&hash))
    }

    /// In the order in which they began.
    pub fn into_legs(self) -> Vec<Leg> {
        let mut legs: Vec<_> = self.legs.into_iter().collect();
        legs.sort_unstable_by_key(|&(id, _)| id);
        legs.into_iter().map(|(_, (leg, _))| leg).collect()
    }
}

fn is_unicast(address: IpAddr) -> bool {
    !address.is_multicast() && !matches!(address, IpAddr::V4(v4) if v4.is_broadcast())
}
