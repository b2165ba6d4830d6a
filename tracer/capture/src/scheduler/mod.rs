//! When snapshots are taken: at the start, when links or routes change, when a fault asks for one, and at the end.
//! It happens on threads, because dumping a ruleset takes longer than the ring can wait.

mod on_demand;
mod rate_limit;
mod topology;

use std::collections::BTreeSet;
use std::io::{self, PipeWriter};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Clock;
use super::probes::Scope;
use super::snapshot::{Depth, LocalNode, Pod, Watcher};
use podpath_recording::{Filter, NetnsId, Section, Snapshot};

/// This many pods are read in full before the trace is ready. Any other pod is read when its first packet is seen.
const EARLY_PODS: usize = 16;
/// No pod is begun later than this, so that a rule tool that hangs delays the start only once.
const EARLY_TIME: Duration = Duration::from_secs(15);

/// What the threads share.
struct Shared {
    node: LocalNode,
    clock: Clock,
    pods: Mutex<Vec<Pod>>,
}

impl Shared {
    fn pods(&self) -> Vec<Pod> {
        self.pods.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set_pods(&self, pods: Vec<Pod>) {
        *self.pods.lock().unwrap_or_else(PoisonError::into_inner) = pods;
    }

    /// `None` if the namespace is gone.
    fn full_snapshot(&self, netns: NetnsId) -> Option<Snapshot> {
        if netns == self.node.netns() {
            return Some(self.node.snapshot(Depth::Full, self.clock.now()));
        }
        let pod = self.pods().into_iter().find(|pod| pod.netns == netns)?;
        self.node.pod_snapshot(&pod, Depth::Full, self.clock.now())
    }
}

/// The state before the trace, so that counters have something to be compared with.
pub struct Baseline {
    shared: Shared,
    watcher: Watcher,
    /// The node's comes first.
    pub snapshots: Vec<Snapshot>,
}

impl Baseline {
    pub fn take(node: LocalNode, clock: Clock, filter: &Filter) -> Result<Self> {
        let watcher = node.watch().context("cannot watch this node's devices over netlink")?;
        let began = Instant::now();
        let own = node.snapshot(Depth::Full, clock.now());
        let mut pods = node.pods();
        pods.sort_by_cached_key(|pod| std::cmp::Reverse(relevance(pod, &own, filter)));
        let early = pods
            .iter()
            .take(EARLY_PODS)
            .take_while(|_| began.elapsed() < EARLY_TIME)
            .filter_map(|pod| node.pod_snapshot(pod, Depth::Full, clock.now()));
        let snapshots = [own].into_iter().chain(early).collect();
        Ok(Self { shared: Shared { node, clock, pods: Mutex::new(pods) }, watcher, snapshots })
    }
}

/// The length of the longest prefix in the filter that covers a route to the pod.
fn relevance(pod: &Pod, node: &Snapshot, filter: &Filter) -> Option<u8> {
    let routes =
        node.routes.iter().filter(|route| route.next_hops.iter().any(|hop| hop.device == pod.host_device));
    let named = || filter.to.iter().filter_map(|to| to.net).chain(filter.from.iter().copied());
    let covering = routes.flat_map(|route| named().filter(|net| net.contains(&route.destination)));
    covering.map(|net| net.prefix_len()).max()
}

pub struct SnapshotScheduler {
    shared: Arc<Shared>,
    wanted: Sender<NetnsId>,
    taken: Receiver<Snapshot>,
    /// Closing it ends the thread that follows links and routes.
    running: PipeWriter,
    threads: [JoinHandle<()>; 2],
    /// The namespaces that were read in full, or soon will be.
    read_in_full: BTreeSet<NetnsId>,
}

impl SnapshotScheduler {
    /// The probes record the pods once this returns. Gives back the baseline's snapshots.
    pub fn start(baseline: Baseline, mut scope: Scope) -> Result<(Self, Vec<Snapshot>)> {
        let Baseline { shared, watcher, snapshots } = baseline;
        scope.set(shared.pods().iter().map(|pod| pod.netns).collect());
        let shared = Arc::new(shared);
        let read_in_full: BTreeSet<NetnsId> = snapshots.iter().map(|snapshot| snapshot.netns).collect();
        let (wanted, requests) = mpsc::channel();
        let (out, taken) = mpsc::channel();
        let (stopped, running) = io::pipe().context("cannot make a pipe")?;
        let known = shared.pods().into_iter().filter(|pod| read_in_full.contains(&pod.netns)).collect();
        let topology = topology::TopologyMonitor {
            shared: Arc::clone(&shared),
            watcher,
            scope,
            known,
            stopped,
            out: out.clone(),
        };
        let for_on_demand = Arc::clone(&shared);
        let threads = [
            thread::Builder::new().name("topology".into()).spawn(|| topology.follow()),
            thread::Builder::new()
                .name("snapshots".into())
                .spawn(move || on_demand::serve(&for_on_demand, &requests, &out)),
        ];
        let [Ok(topology), Ok(on_demand)] = threads else {
            anyhow::bail!("cannot start a thread; check `ulimit -u`")
        };
        Ok((Self { shared, wanted, taken, running, threads: [topology, on_demand], read_in_full }, snapshots))
    }

    /// A packet was seen in this namespace.
    pub fn saw_packet(&mut self, netns: NetnsId) {
        if !self.read_in_full.contains(&netns) {
            self.request(netns);
        }
    }

    /// Asks for a full snapshot. One that comes too soon after others is delayed, never skipped.
    pub fn request(&mut self, netns: NetnsId) {
        self.read_in_full.insert(netns);
        let _ = self.wanted.send(netns);
    }

    pub fn next_snapshot(&mut self) -> Option<Snapshot> {
        let snapshot = self.taken.try_recv().ok()?;
        if snapshot.host_device.is_none() {
            let pods: BTreeSet<NetnsId> = self.shared.pods().iter().map(|pod| pod.netns).collect();
            self.read_in_full.retain(|netns| *netns == snapshot.netns || pods.contains(netns));
        } else if !snapshot.has(Section::Firewall) {
            // A new pod, which may have been given the number of one that is gone.
            self.read_in_full.remove(&snapshot.netns);
        } else {
            self.read_in_full.insert(snapshot.netns);
        }
        Some(snapshot)
    }

    /// The snapshots that are still on their way, and then the last ones.
    pub fn finish(self) -> impl Iterator<Item = Snapshot> {
        let Self { shared, wanted, taken, running, threads, mut read_in_full } = self;
        drop((wanted, running));
        for thread in threads {
            // A thread that panicked has said so, and the recording is still worth ending.
            let _ = thread.join();
        }
        shared.set_pods(shared.node.pods());
        let own = read_in_full.take(&shared.node.netns());
        taken
            .into_iter()
            .chain(own.into_iter().chain(read_in_full).filter_map(move |netns| shared.full_snapshot(netns)))
    }
}
