//! Takes the full snapshots that are asked for, with a rate limit for each namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::Shared;
use super::rate_limit::RateLimit;
use podpath_recording::{NetnsId, Snapshot};

/// Short enough to catch a rule that lasts ten seconds, however many other faults there are.
const INTERVAL: Duration = Duration::from_secs(4);

/// Runs until the channel of requests is closed.
pub fn serve(shared: &Shared, requests: &Receiver<NetnsId>, out: &Sender<Snapshot>) {
    let mut wanted = BTreeSet::new();
    let mut rate_limits: BTreeMap<NetnsId, RateLimit> = BTreeMap::new();
    loop {
        let now = Instant::now();
        rate_limits.retain(|_, rate_limit| !rate_limit.is_idle(now));
        // The node's rules are the likeliest to change, so it does not queue behind its pods.
        let turn = |netns: &NetnsId| {
            (
                rate_limits.get(netns).map_or(now, RateLimit::next).max(now),
                *netns != shared.node.netns(),
                *netns,
            )
        };
        let next = wanted.iter().map(turn).min();
        match requests.recv_timeout(next.map_or(Duration::MAX, |(due, ..)| due - now)) {
            Ok(netns) => drop(wanted.insert(netns)),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let Some((.., netns)) = next else { continue };
                wanted.remove(&netns);
                let began = Instant::now();
                if let Some(snapshot) = shared.full_snapshot(netns) {
                    let _ = out.send(snapshot);
                }
                rate_limits
                    .entry(netns)
                    .or_insert(RateLimit::new(INTERVAL, began))
                    .count(began, Instant::now());
            }
        }
    }
}
