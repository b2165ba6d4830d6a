//! Takes a capture's events into a tracker, and does what the probes do for a trace: it gives offloaded packets their
//! segment size, and bounds the memory.

use std::hash::Hash;
use std::net::IpAddr;

use foldhash::HashMap;
use podpath_recording::{Event, Time};

use super::{Leg, Packet, Tracker};

/// Past either of these, flows are left out until three fifths remain.
const MAX_FLOWS: usize = 50_000;
const MAX_BYTES: usize = 96 << 20;
/// How often the flows' bytes are added up.
const EVENTS_PER_COUNT: u64 = 1 << 17;
const MAX_ADDRESS_PAIRS: usize = 1 << 16;
/// No path has smaller segments.
const MIN_SEGMENT: u32 = 256;

/// The flows of a capture that were not kept.
#[derive(Clone, Copy, Debug, Default)]
pub struct LeftOut {
    pub flows: u64,
    /// Those of them that had a reset, an ICMP error or a retransmission.
    pub suffered: u64,
}

#[derive(Default)]
pub(super) struct CaptureIntake {
    /// For two addresses, the lower first: the smaller MSS of their last handshake.
    mss: HashMap<(IpAddr, IpAddr), u16>,
    events: u64,
    left_out: LeftOut,
}

impl CaptureIntake {
    pub fn push(&mut self, tracker: &mut Tracker, event: &mut Event, packet: &Packet) {
        event.gso_size = self.segment_size(packet).unwrap_or(0);
        tracker.push(event, packet, false);
        self.events += 1;
        let is_too_large = || tracker.legs().map(|(_, leg)| leg.bytes()).sum::<usize>() > MAX_BYTES;
        if tracker.legs().len() > MAX_FLOWS
            || (self.events.is_multiple_of(EVENTS_PER_COUNT) && is_too_large())
        {
            self.make_room(tracker, event.time);
        }
    }

    /// A capture on a host has packets from before the NIC segments them, and from after it merges them.
    fn segment_size(&mut self, packet: &Packet) -> Option<u16> {
        let (src, dst) = (packet.tuple.src, packet.tuple.dst);
        let pair = || (src.min(dst), src.max(dst));
        if packet.mss != 0 {
            if self.mss.len() == MAX_ADDRESS_PAIRS {
                self.mss.clear();
            }
            let known = self.mss.entry(pair()).or_insert(packet.mss);
            *known = if packet.is_syn() { packet.mss } else { packet.mss.min(*known) };
        }
        packet.seq().filter(|_| packet.payload > MIN_SEGMENT)?;
        let options = (packet.length - packet.payload).saturating_sub(if dst.is_ipv4() { 40 } else { 60 });
        let size = u32::from(*self.mss.get(&pair())?).saturating_sub(options);
        (MIN_SEGMENT..packet.payload).contains(&size).then_some(size as u16)
    }

    /// Leaves out the flows that most others are like, the latest first: by how they fare, and by their hosts or their
    /// target. So a flood or a scan hides no flow that differs from it, and two captures keep much the same flows.
    fn make_room(&mut self, tracker: &mut Tracker, now: Time) {
        let mut legs: Vec<_> = tracker.legs().collect();
        legs.sort_unstable_by_key(|&(id, _)| id);
        let (mut by_hosts, mut by_target) = (HashMap::default(), HashMap::default());
        let with_rank = legs.into_iter().filter_map(|(id, leg)| {
            let (tuple, condition) = (leg.aliases.first()?.tuple, leg.condition());
            let alike = count(&mut by_hosts, (tuple.src, tuple.dst, condition))
                + count(&mut by_target, (tuple.proto, tuple.destination(), condition));
            Some((alike, id, leg.bytes()))
        });
        let mut ranked: Vec<_> = with_rank.collect();
        ranked.sort_unstable();
        let mut bytes = 0;
        let fits = |&&(_, _, size): &&(_, _, usize)| {
            bytes += size;
            bytes <= MAX_BYTES / 5 * 3
        };
        let kept = ranked.iter().take(MAX_FLOWS / 5 * 3).take_while(fits).count();
        for &(_, id, _) in &ranked[kept..] {
            if let Some(leg) = tracker.retire(id, now).filter(|leg| !leg.is_continuation) {
                self.left_out.flows += 1;
                self.left_out.suffered += u64::from(leg.condition().has_suffered());
            }
        }
    }

    /// The rest of a flow that was left out is kept only if it suffered.
    pub fn finish(self, legs: &mut Vec<Leg>) -> LeftOut {
        legs.retain(|leg| !leg.is_continuation || leg.condition().has_suffered());
        self.left_out
    }
}

/// Counts one more of this key, and returns the count.
fn count<K: Eq + Hash>(counts: &mut HashMap<K, u32>, key: K) -> u32 {
    let count = counts.entry(key).or_default();
    *count += 1;
    *count
}
