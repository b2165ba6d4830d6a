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
use std::time::Instant;

use anyhow::{Context, Result};

use self::on_demand::SnapshotReader;
pub use self::on_demand::Urgency;
use super::Clock;
use super::probes::Scope;
use super::snapshot::{Depth, LocalNode, Pod, Watcher};
use podpath_recording::{Filter, NetnsId, Section, Snapshot};

/// This many pods are read in full at the start. Any other pod is read when its first packet is seen.
const EARLY_PODS: usize = 16;
const NO_THREAD: &str = "cannot start a thread; check `ulimit -u`";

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

/// The state before the trace, so that counters have something to be compared with. The rules are read on threads,
/// which the trace need not wait for.
pub struct Baseline {
    shared: Arc<Shared>,
    watcher: Watcher,
    /// The node's. It stands in until its rules are read.
    without_rules: Snapshot,
    /// The node has a thread of its own, because its rules may take seconds and a pod may not last that long.
    readers: [SnapshotReader; 2],
    early_pods: Vec<NetnsId>,
    out: Sender<Snapshot>,
    taken: Receiver<Snapshot>,
}

impl Baseline {
    pub fn begin(node: LocalNode, clock: Clock, filter: &Filter) -> Result<Self> {
        let watcher = node.watch().context("cannot watch this node's devices over netlink")?;
        let (shared, time) = (Arc::new(Shared { node, clock, pods: Mutex::default() }), clock.now());
        let (out, taken) = mpsc::channel();
        let of_node = SnapshotReader::start(&shared, vec![shared.node.netns()], &out)?;
        let mut without_rules = shared.node.snapshot(Depth::WithoutRules, time);
        without_rules.finished = clock.now();
        let mut pods = shared.node.pods();
        pods.sort_by_cached_key(|pod| std::cmp::Reverse(relevance(pod, &without_rules, filter)));
        let early_pods: Vec<NetnsId> = pods.iter().take(EARLY_PODS).map(|pod| pod.netns).collect();
        shared.set_pods(pods);
        let readers = [of_node, SnapshotReader::start(&shared, early_pods.clone(), &out)?];
        Ok(Self { shared, watcher, without_rules, readers, early_pods, out, taken })
    }

    /// What has been read by that time, or as soon as all has. The node's comes first.
    fn snapshots(&mut self, until: Instant) -> Vec<Snapshot> {
        self.readers.iter().for_each(|reader| reader.wait_for_first(until));
        let (own, pods): (Vec<_>, Vec<_>) = self.taken.try_iter().partition(|it| it.host_device.is_none());
        let stand_in =
            own.iter().all(|it| it.firewall.is_none()).then(|| std::mem::take(&mut self.without_rules));
        stand_in.into_iter().chain(own).chain(pods).collect()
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
    /// The node's, and the pods'.
    readers: [SnapshotReader; 2],
    taken: Receiver<Snapshot>,
    /// Closing it ends the thread that follows links and routes.
    running: PipeWriter,
    topology: JoinHandle<()>,
    /// The namespaces that were read in full, or soon will be.
    read_in_full: BTreeSet<NetnsId>,
}

impl SnapshotScheduler {
    /// The probes record the pods once this returns. Gives back the baseline's snapshots, for whose rules it waits
    /// until that time.
    pub fn start(mut baseline: Baseline, mut scope: Scope, until: Instant) -> Result<(Self, Vec<Snapshot>)> {
        let snapshots = baseline.snapshots(until);
        let Baseline { shared, watcher, readers, early_pods, out, taken, .. } = baseline;
        scope.set(shared.pods().iter().map(|pod| pod.netns).collect());
        let is_read = |pod: &Pod| snapshots.iter().any(|snapshot| snapshot.netns == pod.netns);
        let known = shared.pods().into_iter().filter(is_read).collect();
        let (stopped, running) = io::pipe().context("cannot make a pipe")?;
        let monitor =
            topology::TopologyMonitor { shared: Arc::clone(&shared), watcher, scope, known, stopped, out };
        let topology =
            thread::Builder::new().name("topology".into()).spawn(|| monitor.follow()).context(NO_THREAD)?;
        let read_in_full = early_pods.into_iter().chain([shared.node.netns()]).collect();
        Ok((Self { shared, readers, taken, running, topology, read_in_full }, snapshots))
    }

    /// A packet was seen in this namespace.
    pub fn saw_packet(&mut self, netns: NetnsId) {
        if !self.read_in_full.contains(&netns) {
            self.request(netns, Urgency::Routine);
        }
    }

    /// Asks for a full snapshot. One that comes too soon after others is delayed, never skipped.
    pub fn request(&mut self, netns: NetnsId, urgency: Urgency) {
        self.read_in_full.insert(netns);
        self.readers[usize::from(netns != self.shared.node.netns())].request(netns, urgency);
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
    pub fn finish(self) -> Vec<Snapshot> {
        let Self { shared, readers, taken, running, topology, mut read_in_full } = self;
        drop(running);
        for thread in readers.map(SnapshotReader::stop).into_iter().chain([topology]) {
            // A thread that panicked has said so, and the recording is still worth ending.
            let _ = thread.join();
        }
        shared.set_pods(shared.node.pods());
        let own = read_in_full.take(&shared.node.netns());
        let read = |netns| shared.full_snapshot(netns);
        let mut last: Vec<Snapshot> = taken.into_iter().collect();
        thread::scope(|scope| {
            let pods = read_in_full.into_iter().take_while(|_| !shared.node.is_cut_off());
            let pods = scope.spawn(|| pods.filter_map(read).collect::<Vec<_>>());
            last.extend(own.and_then(read));
            last.extend(pods.join().unwrap_or_default());
        });
        last
    }
}
