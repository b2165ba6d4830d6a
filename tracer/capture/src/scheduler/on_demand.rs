//! Takes the full snapshots that are asked for, with a rate limit for each namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Shared;
use super::rate_limit::{RateLimit, Share};
use podpath_recording::{Firewall, NetnsId, Snapshot};

/// Short enough to catch a rule that lasts ten seconds, however many other faults there are.
const INTERVAL: Duration = Duration::from_secs(4);
/// Beyond either, reading the rules is a load on the node. So is parsing them, which takes longer for each MiB.
const LARGE_RULES: usize = 1 << 20;
const LONG_READING: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Routine,
    /// The rules that were last read do not explain a drop.
    Urgent,
}

/// A thread that reads one namespace at a time.
pub struct SnapshotReader {
    requests: Sender<(NetnsId, Urgency)>,
    /// Closes once the first snapshots are taken.
    first_taken: Receiver<()>,
    thread: JoinHandle<()>,
}

impl SnapshotReader {
    pub fn start(shared: &Arc<Shared>, first: Vec<NetnsId>, out: &Sender<Snapshot>) -> Result<Self> {
        let ((requests, received), (taking_first, first_taken)) = (mpsc::channel(), mpsc::channel());
        let mut server =
            Server { shared: Arc::clone(shared), out: out.clone(), rate_limits: BTreeMap::new() };
        let serve = move || {
            for netns in first {
                if server.take(netns) == Share::Usual {
                    server.rate_limits.remove(&netns);
                }
            }
            drop(taking_first);
            server.serve(&received);
        };
        let thread = thread::Builder::new().name("snapshots".into()).spawn(serve);
        Ok(Self { requests, first_taken, thread: thread.context(super::NO_THREAD)? })
    }

    pub fn wait_for_first(&self, until: Instant) {
        let _ = self.first_taken.recv_timeout(until.saturating_duration_since(Instant::now()));
    }

    pub fn request(&self, netns: NetnsId, urgency: Urgency) {
        let _ = self.requests.send((netns, urgency));
    }

    /// The thread ends when its current reading does.
    pub fn stop(self) -> JoinHandle<()> {
        self.thread
    }
}

struct Server {
    shared: Arc<Shared>,
    out: Sender<Snapshot>,
    rate_limits: BTreeMap<NetnsId, RateLimit>,
}

impl Server {
    /// Runs until the channel of requests is closed.
    fn serve(&mut self, requests: &Receiver<(NetnsId, Urgency)>) {
        let mut wanted: BTreeMap<NetnsId, Urgency> = BTreeMap::new();
        loop {
            let now = Instant::now();
            self.rate_limits.retain(|_, rate_limit| !rate_limit.is_idle(now));
            let turn = |(&netns, &urgency): (&NetnsId, &Urgency)| {
                let next = if urgency == Urgency::Urgent { RateLimit::next_urgent } else { RateLimit::next };
                (self.rate_limits.get(&netns).map_or(now, next).max(now), netns)
            };
            let next = wanted.iter().map(turn).min();
            match requests.recv_timeout(next.map_or(Duration::MAX, |(due, _)| due - now)) {
                Ok((netns, urgency)) => {
                    wanted.entry(netns).and_modify(|known| *known = urgency.max(*known)).or_insert(urgency);
                }
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let Some((_, netns)) = next else { continue };
                    wanted.remove(&netns);
                    self.take(netns);
                }
            }
        }
    }

    fn take(&mut self, netns: NetnsId) -> Share {
        let began = Instant::now();
        let snapshot = self.shared.full_snapshot(netns);
        let bytes = snapshot.as_ref().and_then(|it| it.firewall.as_ref()).map_or(0, Firewall::bytes);
        let share = if bytes > LARGE_RULES || began.elapsed() > LONG_READING {
            Share::Small((bytes / LARGE_RULES) as u32)
        } else {
            Share::Usual
        };
        let rate_limit = self.rate_limits.entry(netns).or_insert(RateLimit::new(INTERVAL, began));
        rate_limit.count(began, Instant::now(), share);
        if let Some(snapshot) = snapshot {
            let _ = self.out.send(snapshot);
        }
        share
    }
}
