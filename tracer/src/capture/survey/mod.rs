//! When snapshots are taken: at the start, when the wiring changes, when a fault asks for one, and at the end.
//! It happens on threads, for dumping a ruleset takes longer than the ring can wait.

mod details;
mod pace;
mod wiring;

use std::collections::BTreeSet;
use std::io::{self, PipeWriter};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::Clock;
use super::probes::Scope;
use super::snapshot::{Depth, Node, Pod, Watcher};
use crate::recording::{Filter, NetnsId, Snapshot};

/// So many pods are read in full before the trace is ready. Any other is when its first packet is seen.
const EARLY_PODS: usize = 16;

/// What the threads share.
struct Site {
    node: Node,
    clock: Clock,
    pods: Mutex<Vec<Pod>>,
}

impl Site {
    fn pods(&self) -> Vec<Pod> {
        self.pods.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set_pods(&self, pods: Vec<Pod>) {
        *self.pods.lock().unwrap_or_else(PoisonError::into_inner) = pods;
    }

    /// `None` if the namespace is gone.
    fn in_full(&self, netns: NetnsId) -> Option<Snapshot> {
        if netns == self.node.netns() {
            return Some(self.node.snapshot(Depth::Full, self.clock.now()));
        }
        let pod = self.pods().into_iter().find(|pod| pod.netns == netns)?;
        self.node.pod_snapshot(&pod, Depth::Full, self.clock.now())
    }
}

/// The state before the trace, so that counters have something to be compared with.
pub struct Baseline {
    site: Site,
    watcher: Watcher,
    /// The node's comes first.
    pub snapshots: Vec<Snapshot>,
}

impl Baseline {
    pub fn take(node: Node, clock: Clock, filter: &Filter) -> Result<Self> {
        let watcher = node.watch().context("cannot watch this node's devices over netlink")?;
        let own = node.snapshot(Depth::Full, clock.now());
        let mut pods = node.pods();
        pods.sort_by_cached_key(|pod| std::cmp::Reverse(closeness(pod, &own, filter)));
        let early =
            pods.iter().take(EARLY_PODS).filter_map(|pod| node.pod_snapshot(pod, Depth::Full, clock.now()));
        let snapshots = [own].into_iter().chain(early).collect();
        Ok(Self { site: Site { node, clock, pods: Mutex::new(pods) }, watcher, snapshots })
    }
}

/// The length of the longest prefix in the filter that covers a route to the pod.
fn closeness(pod: &Pod, node: &Snapshot, filter: &Filter) -> Option<u8> {
    let routes =
        node.routes.iter().filter(|route| route.next_hops.iter().any(|hop| hop.device == pod.host_device));
    let named = || filter.to.iter().filter_map(|to| to.net).chain(filter.from.iter().copied());
    let covering = routes.flat_map(|route| named().filter(|net| net.contains(&route.destination)));
    covering.map(|net| net.prefix_len()).max()
}

pub struct Survey {
    site: Arc<Site>,
    wanted: Sender<NetnsId>,
    taken: Receiver<Snapshot>,
    /// Closing it ends the thread that follows the wiring.
    running: PipeWriter,
    threads: [JoinHandle<()>; 2],
    /// The namespaces that were read in full, or soon will be.
    detailed: BTreeSet<NetnsId>,
}

impl Survey {
    /// The probes record the pods once this returns. Gives back the baseline's snapshots.
    pub fn start(baseline: Baseline, mut scope: Scope) -> Result<(Self, Vec<Snapshot>)> {
        let Baseline { site, watcher, snapshots } = baseline;
        scope.set(site.pods().iter().map(|pod| pod.netns).collect());
        let site = Arc::new(site);
        let detailed: BTreeSet<NetnsId> = snapshots.iter().map(|snapshot| snapshot.netns).collect();
        let (wanted, requests) = mpsc::channel();
        let (out, taken) = mpsc::channel();
        let (stopped, running) = io::pipe().context("cannot make a pipe")?;
        let known = site.pods().into_iter().filter(|pod| detailed.contains(&pod.netns)).collect();
        let wiring =
            wiring::Wiring { site: Arc::clone(&site), watcher, scope, known, stopped, out: out.clone() };
        let for_details = Arc::clone(&site);
        let threads = [
            thread::Builder::new().name("wiring".into()).spawn(|| wiring.follow()),
            thread::Builder::new()
                .name("details".into())
                .spawn(move || details::serve(&for_details, &requests, &out)),
        ];
        let [Ok(wiring), Ok(details)] = threads else {
            anyhow::bail!("cannot start a thread; check `ulimit -u`")
        };
        Ok((Self { site, wanted, taken, running, threads: [wiring, details], detailed }, snapshots))
    }

    /// A packet was seen in this namespace.
    pub fn notice(&mut self, netns: NetnsId) {
        if !self.detailed.contains(&netns) {
            self.want(netns);
        }
    }

    /// Asks for a full snapshot. One that comes too soon after others is put off, never left out.
    pub fn want(&mut self, netns: NetnsId) {
        self.detailed.insert(netns);
        let _ = self.wanted.send(netns);
    }

    pub fn next_taken(&mut self) -> Option<Snapshot> {
        let snapshot = self.taken.try_recv().ok()?;
        if snapshot.host_device.is_none() {
            let pods: BTreeSet<NetnsId> = self.site.pods().iter().map(|pod| pod.netns).collect();
            self.detailed.retain(|netns| *netns == snapshot.netns || pods.contains(netns));
        } else if snapshot.firewall.is_none() {
            // A new pod, which may have been given the number of one that is gone.
            self.detailed.remove(&snapshot.netns);
        } else {
            self.detailed.insert(snapshot.netns);
        }
        Some(snapshot)
    }

    /// The snapshots that are still on their way, and then the last ones.
    pub fn finish(self) -> impl Iterator<Item = Snapshot> {
        let Self { site, wanted, taken, running, threads, mut detailed } = self;
        drop((wanted, running));
        for thread in threads {
            // A thread that panicked has said so, and the recording is still worth ending.
            let _ = thread.join();
        }
        site.set_pods(site.node.pods());
        let own = detailed.take(&site.node.netns());
        taken.into_iter().chain(own.into_iter().chain(detailed).filter_map(move |netns| site.in_full(netns)))
    }
}
