//! Which namespaces need a snapshot. A new kind of fault gets one at once, for its cause may be gone in seconds.
//! One that goes on gets them ever more rarely.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;

use podpath_recording::{EventKind, NetnsId, Time, Tuple};

/// Between one kind's snapshots lies an eighth of the time that it has lasted, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A kind that comes back after so long is a new one.
const EPISODE_GAP: Duration = Duration::from_secs(15);
const MAX_KINDS: usize = 4096;

#[derive(PartialEq, Eq, Hash)]
struct FaultKind {
    netns: NetnsId,
    /// Where the packet was dropped, if it was.
    site: Option<EventKind>,
    destination: IpAddr,
    /// The lower one, which is likely the server's.
    port: u16,
}

struct Episode {
    first: Time,
    last: Time,
    /// When it may have its next snapshot.
    next: Time,
    /// It has happened since its last one.
    waits: bool,
}

pub struct WantedSnapshots {
    pub routine: Vec<NetnsId>,
    /// Their rules as last read do not explain a drop, whose verdict waits.
    pub urgent: BTreeSet<NetnsId>,
}

#[derive(Default)]
pub struct SnapshotRequests(HashMap<FaultKind, Episode>);

impl SnapshotRequests {
    /// Returns when this kind of fault began.
    pub fn note(&mut self, netns: NetnsId, site: Option<EventKind>, tuple: Tuple, time: Time) -> Time {
        // A scan must not keep another fault from its snapshot, so each namespace's request outlives the purge.
        if self.0.len() >= MAX_KINDS {
            let mut kept = foldhash::HashSet::default();
            self.0.retain(|kind, episode| episode.waits && episode.next <= time && kept.insert(kind.netns));
        }
        let port = if tuple.proto.has_ports() { tuple.sport.min(tuple.dport) } else { 0 };
        let kind = FaultKind { netns, site, destination: tuple.dst, port };
        let episode =
            self.0.entry(kind).or_insert(Episode { first: time, last: time, next: time, waits: true });
        (episode.last, episode.waits) = (time, true);
        episode.first
    }

    /// Whoever takes the snapshots limits their rate for each namespace.
    pub fn take(&mut self, now: Time) -> Vec<NetnsId> {
        let mut wanted = Vec::new();
        self.0.retain(|kind, episode| {
            let is_over = now.since(episode.last) > EPISODE_GAP;
            if episode.waits && (episode.next <= now || is_over) {
                wanted.push(kind.netns);
                episode.waits = false;
                episode.next = now.plus((now.since(episode.first) / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            }
            !is_over
        });
        wanted.sort_unstable();
        wanted.dedup();
        wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use podpath_recording::Proto;

    fn to_port(dport: u16) -> Tuple {
        Tuple {
            proto: Proto::TCP,
            src: [10, 0, 0, 1].into(),
            sport: 60_000,
            dst: [10, 0, 0, 2].into(),
            dport,
        }
    }

    /// The seconds of an hour at which a snapshot is wanted.
    fn snapshots(fails_at: impl Fn(u64) -> bool) -> Vec<u64> {
        let mut snapshot_requests = SnapshotRequests::default();
        let wants = |&second: &u64| {
            let now = Time(0).plus(Duration::from_secs(second));
            if fails_at(second) {
                snapshot_requests.note(NetnsId(1), None, to_port(80), now);
            }
            !snapshot_requests.take(now).is_empty()
        };
        (0..3600).filter(wants).collect()
    }

    #[test]
    fn each_episode_gets_a_snapshot_at_once_and_one_after_its_last_drop() {
        assert_eq!(snapshots(|second| matches!(second, 10 | 11 | 40)), [10, 14, 40]);
    }

    #[test]
    fn a_lasting_fault_ends_up_with_one_a_minute() {
        assert_eq!(snapshots(|_| true).into_iter().filter(|&second| second >= 3000).count(), 10);
    }

    #[test]
    fn a_scan_takes_bounded_room_and_no_other_faults_snapshot() {
        let mut snapshot_requests = SnapshotRequests::default();
        snapshot_requests.note(NetnsId(1), None, to_port(80), Time(0));
        (1..50_000).for_each(|port| _ = snapshot_requests.note(NetnsId(2), None, to_port(port), Time(0)));
        assert!(snapshot_requests.0.len() <= MAX_KINDS);
        assert_eq!(snapshot_requests.take(Time(0)), [NetnsId(1), NetnsId(2)]);
    }
}
