//! Follows the node's devices and routes: tells the probes of pods that come and go, and records each change.

use std::collections::HashSet;
use std::io::PipeReader;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Shared;
use super::rate_limit::{RateLimit, Share};
use crate::probes::Scope;
use crate::snapshot::{Depth, Pod, Watcher};
use podpath_recording::{Snapshot, Time};

/// A pod is not recorded until it is found, so that is done often. Snapshots take space in the recording, so they are rarer.
const SEARCH_INTERVAL: Duration = Duration::from_millis(20);
const SNAPSHOT_INTERVAL: Duration = Duration::from_secs(1);
/// A pod may be found only once its first process runs, or its own routes are set. The node is told of neither.
const RECHECK_DELAY: Duration = Duration::from_millis(500);

pub struct TopologyMonitor {
    pub shared: Arc<Shared>,
    pub watcher: Watcher,
    pub scope: Scope,
    /// The pods that have a snapshot.
    pub known: HashSet<Pod>,
    /// Readable once the trace has ended.
    pub stopped: PipeReader,
    pub out: Sender<Snapshot>,
}

impl TopologyMonitor {
    pub fn follow(mut self) {
        self.record_new_pods();
        let start = Instant::now();
        let [mut searches, mut snapshots] =
            [SEARCH_INTERVAL, SNAPSHOT_INTERVAL].map(|gap| RateLimit::new(gap, start));
        let (mut search_at, mut snapshot_at, mut recheck_at) = (None, None, None);
        let mut last = Snapshot::default();
        // A pod that was found a moment ago may not have had its address yet.
        let mut new_pods = Vec::new();
        loop {
            let due = [search_at, snapshot_at, recheck_at].into_iter().flatten().min();
            let is_stopped = wait(self.watcher.as_fd(), self.stopped.as_fd(), due);
            let now = Instant::now();
            let changes = self.watcher.drain();
            if changes.links || changes.addresses || changes.routes {
                (search_at, snapshot_at) = (Some(searches.next()), Some(snapshots.next()));
                recheck_at = Some(now + RECHECK_DELAY);
            }
            if is_stopped {
                return;
            }
            let is_due = |at: &mut Option<Instant>| at.take_if(|at| *at <= now).is_some();
            let rechecks = is_due(&mut recheck_at);
            if is_due(&mut search_at) || rechecks {
                self.find_pods();
                searches.count(now, Instant::now(), Share::Usual);
                if rechecks {
                    new_pods.drain(..).for_each(|pod| self.record(&pod));
                }
                new_pods.extend(self.record_new_pods());
                new_pods.retain(|pod| self.known.contains(pod));
            }
            if is_due(&mut snapshot_at) {
                let (began, time) = (Instant::now(), self.shared.clock.now());
                let snapshot = self.shared.node.snapshot(Depth::Light, Time::default());
                if snapshot != last {
                    let _ = self.out.send(Snapshot { time, ..snapshot.clone() });
                    last = snapshot;
                }
                snapshots.count(began, Instant::now(), Share::Usual);
            }
        }
    }

    fn find_pods(&mut self) {
        let pods = self.shared.node.pods();
        self.shared.set_pods(pods.clone());
        self.scope.set(pods.iter().map(|pod| pod.netns).collect());
    }

    fn record_new_pods(&mut self) -> Vec<Pod> {
        let pods: HashSet<Pod> = self.shared.pods().into_iter().collect();
        let new: Vec<Pod> = pods.difference(&self.known).cloned().collect();
        new.iter().for_each(|pod| self.record(pod));
        self.known = pods;
        new
    }

    fn record(&self, pod: &Pod) {
        if let Some(snapshot) = self.shared.node.pod_snapshot(pod, Depth::Light, self.shared.clock.now()) {
            let _ = self.out.send(snapshot);
        }
    }
}

/// Waits for a change, the end or the time, and says whether it was the end.
fn wait(changes: BorrowedFd<'_>, stopped: BorrowedFd<'_>, until: Option<Instant>) -> bool {
    let rounded_up =
        until.map(|until| until.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
    let timeout = rounded_up.and_then(|left| PollTimeout::try_from(left).ok()).unwrap_or(PollTimeout::NONE);
    let mut sources = [changes, stopped].map(|source| PollFd::new(source, PollFlags::POLLIN));
    poll(&mut sources, timeout).is_ok() && sources[1].any().unwrap_or(true)
}
