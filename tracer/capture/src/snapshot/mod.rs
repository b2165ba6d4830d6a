//! Reads the state of the node and of its pods, and changes none of it.
//!
//! All calls block, and read the network namespace of the calling thread, which must be the node's.

mod capabilities;
mod containers;
mod deadline;
mod devices;
mod files;
mod firewall;
mod ipsec;
mod ipset;
mod ipvs;
mod kubelet;
mod links;
mod listeners;
mod listing;
mod modules;
mod namespaces;
mod netlink;
mod nftables;
mod pods;
mod process;
mod programs;
mod queues;
mod ranges;
mod roots;
mod routes;
mod sandbox;
mod sections;
mod settings;
mod tools;
mod uplinks;
mod watcher;
mod wireguard;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use anyhow::Context;
use ipnet::IpNet;

pub use self::containers::Container;
pub use self::deadline::Cutoff;
pub use self::files::Files;
use self::kubelet::Kubelet;
use self::links::Peers;
use self::netlink::Netlink;
pub use self::pods::Pod;
use self::pods::PodFinder;
use self::sections::{read_details, read_topology};
pub use self::tools::Tool;
use self::tools::Toolbox;
pub use self::watcher::Watcher;
use podpath_recording::{Firewall, Names, NetnsId, Section, Snapshot, Time};

/// How much a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Links, addresses, routes and routing rules.
    Light,
    /// Everything but the rulesets, so it runs no tool.
    WithoutRules,
    /// Everything, the rulesets included.
    Full,
}

/// The network namespace that podpath runs in, and the pods behind its veths.
pub struct LocalNode {
    netns: NetnsId,
    pods: Mutex<PodFinder>,
    tools: Toolbox,
    /// The node's own, as they were last read.
    rules: Mutex<Firewall>,
}

impl LocalNode {
    pub fn open() -> anyhow::Result<Self> {
        let netns = namespaces::current()
            .context("cannot tell which network namespace this is; mount /proc and try again")?;
        Netlink::route().context("cannot open a netlink socket to read this node's devices and routes")?;
        Ok(Self { netns, pods: Mutex::default(), tools: Toolbox::new(netns), rules: Mutex::default() })
    }

    pub fn with_cutoff(mut self, cutoff: Cutoff) -> Self {
        self.tools.cutoff = cutoff;
        self
    }

    /// Whether the time for last snapshots is up.
    pub fn is_cut_off(&self) -> bool {
        self.tools.cutoff.has_passed()
    }

    /// The kubelet's name for this node where that can be learned, or else the hostname.
    pub fn name(&self) -> String {
        Kubelet::find(self.netns).node_name().map_or_else(kubelet::hostname, |node| node.name)
    }

    pub fn names(&self) -> Names {
        let kubelet = Kubelet::find(self.netns);
        Names {
            hostname: kubelet::hostname(),
            node: kubelet.node_name(),
            node_addresses: kubelet.node_addresses(),
            certificates: kubelet.certificates(),
            read_at: jiff::Timestamp::now(),
        }
    }

    pub fn netns(&self) -> NetnsId {
        self.netns
    }

    /// What can't be read is missing from the snapshot's `sections`, and its `gaps` say why.
    pub fn snapshot(&self, depth: Depth, time: Time) -> Snapshot {
        self.read(depth, Snapshot { time, netns: self.netns, ..Snapshot::default() }, |snapshot, peers| {
            self.finder().find(snapshot, peers);
        })
    }

    /// The pods as they are now, one for each veth. Only a pod that is new costs a search.
    pub fn pods(&self) -> Vec<Pod> {
        let mut snapshot = Snapshot::default();
        let peers = read_topology(&mut snapshot);
        self.finder().find(&mut snapshot, &peers)
    }

    /// `None` if the pod is gone.
    pub fn pod_snapshot(&self, pod: &Pod, depth: Depth, time: Time) -> Option<Snapshot> {
        let blank =
            Snapshot { time, netns: pod.netns, host_device: Some(pod.host_device), ..Snapshot::default() };
        Some(self.in_pod(pod, || self.read(depth, blank.clone(), |_, _| ()))?.unwrap_or_else(|error| {
            let why = format!(
                "the pod could not be entered: {error}{}",
                capabilities::missing_note(&[capabilities::SYS_ADMIN])
            );
            let mut snapshot =
                Snapshot { gaps: vec![format!("Nothing is known about a pod: {why}.")], ..blank };
            if depth == Depth::Full {
                snapshot.set_firewall(Firewall::unread(why));
            }
            snapshot
        }))
    }

    /// Empty if the pod is gone.
    pub fn pod_addresses(&self, pod: &Pod) -> Vec<std::net::IpAddr> {
        self.pod_snapshot(pod, Depth::Light, Time::default())
            .map(|it| it.addresses_on(|_| true))
            .unwrap_or_default()
    }

    /// Every pod's light snapshot, with its listeners.
    pub fn pod_outlines(&self) -> Vec<Snapshot> {
        let outline = |pod: &Pod| {
            let listeners = self.in_pod(pod, listeners::read)?.flatten();
            let mut snapshot = self.pod_snapshot(pod, Depth::Light, Time::default())?;
            if let Ok(listeners) = listeners {
                snapshot.listeners = listeners;
                snapshot.sections.insert(Section::Listeners);
            }
            Some(snapshot)
        };
        self.pods().iter().filter_map(outline).collect()
    }

    /// Runs `work` on a thread inside the pod's network namespace. `None` if the pod is gone.
    pub fn in_pod<T: Send>(&self, pod: &Pod, work: impl FnOnce() -> T + Send) -> Option<io::Result<T>> {
        let namespace = self.finder().open(pod)?;
        Some(namespace.enter(work))
    }

    /// The cluster's pod addresses, as far as this node shows them. Adjacent ranges are merged.
    pub fn pod_ranges(&self) -> Vec<IpNet> {
        self.snapshot(Depth::Light, Time::default()).pod_network(ranges::calico_pools(&self.tools))
    }

    /// The UDP ports of this node's own VXLAN devices.
    pub fn vxlan_ports(&self) -> Vec<u16> {
        let links =
            Netlink::route().and_then(|mut netlink| links::read(&mut netlink)).unwrap_or_default().links;
        let vxlans = links.iter().filter(|link| link.kind.as_deref() == Some("vxlan"));
        let mut ports: Vec<u16> = vxlans.filter_map(|link| link.tunnel.as_ref()?.port).collect();
        ports.sort_unstable();
        ports.dedup();
        ports
    }

    pub fn watch(&self) -> io::Result<Watcher> {
        Watcher::open()
    }

    /// Finds a program such as `iptables-legacy-restore`, `ipset` or `nft`, where a snapshot would look for it.
    pub fn tool(&self, name: &str) -> Option<Tool> {
        self.tools.search().find(name).into_iter().next()
    }

    fn finder(&self) -> MutexGuard<'_, PodFinder> {
        self.pods.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn read_rules(&self, netns: NetnsId) -> Firewall {
        if netns != self.netns {
            return firewall::read(&self.tools, &Firewall::default());
        }
        let rules = firewall::read(&self.tools, &self.last_rules());
        if !rules.dumps.is_empty() {
            *self.rules.lock().unwrap_or_else(PoisonError::into_inner) = rules.clone();
        }
        rules
    }

    fn last_rules(&self) -> Firewall {
        self.rules.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn read(
        &self,
        depth: Depth,
        mut snapshot: Snapshot,
        mark_pods: impl FnOnce(&mut Snapshot, &Peers),
    ) -> Snapshot {
        let began = Instant::now();
        let netns = snapshot.netns;
        let had_rules = netns != self.netns || !self.last_rules().dumps.is_empty();
        thread::scope(|scope| {
            let firewall = (depth == Depth::Full).then(|| scope.spawn(|| self.read_rules(netns)));
            let peers = read_topology(&mut snapshot);
            mark_pods(&mut snapshot, &peers);
            if depth != Depth::Light {
                read_details(&mut snapshot);
                if let Some(programs) = (snapshot.netns == self.netns).then(programs::read).flatten() {
                    snapshot.programs = programs;
                    snapshot.sections.insert(Section::Programs);
                }
                match firewall.map(|firewall| firewall.join()) {
                    None => snapshot.set_firewall(Firewall::unread(Firewall::NOT_READ_YET)),
                    // Half of the rules would hide an earlier snapshot that has them all.
                    Some(Ok(firewall))
                        if self.is_cut_off()
                            && !firewall.unread.is_empty()
                            && (had_rules || firewall.dumps.is_empty()) =>
                    {
                        snapshot
                            .gaps
                            .push("The trace ended before the rule tools had printed the rules.".into());
                    }
                    Some(Ok(firewall)) => snapshot.set_firewall(firewall),
                    Some(Err(_)) => {}
                }
                snapshot.finished = snapshot.time.plus(began.elapsed());
            }
        });
        snapshot
    }
}
