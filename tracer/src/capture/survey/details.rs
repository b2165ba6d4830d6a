//! Takes the full snapshots that are asked for, each namespace at its own pace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::Site;
use super::pace::Pace;
use crate::recording::{NetnsId, Snapshot};

/// Short enough to catch a rule that lasts ten seconds, however many other faults there are.
const INTERVAL: Duration = Duration::from_secs(4);

/// Runs until nobody is left to ask.
pub fn serve(site: &Site, requests: &Receiver<NetnsId>, out: &Sender<Snapshot>) {
    let mut wanted = BTreeSet::new();
    let mut paces: BTreeMap<NetnsId, Pace> = BTreeMap::new();
    loop {
        let now = Instant::now();
        paces.retain(|_, pace| !pace.is_rested(now));
        // The node's rules are the likeliest to change, so it does not queue behind its pods.
        let turn = |netns: &NetnsId| {
            (paces.get(netns).map_or(now, Pace::next).max(now), *netns != site.node.netns(), *netns)
        };
        let next = wanted.iter().map(turn).min();
        match requests.recv_timeout(next.map_or(Duration::MAX, |(due, ..)| due - now)) {
            Ok(netns) => drop(wanted.insert(netns)),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let Some((.., netns)) = next else { continue };
                wanted.remove(&netns);
                let began = Instant::now();
                if let Some(snapshot) = site.in_full(netns) {
                    let _ = out.send(snapshot);
                }
                paces.entry(netns).or_insert(Pace::new(INTERVAL, began)).count(began, Instant::now());
            }
        }
    }
}
