//! Reads the state of the node and of its pods, and changes none of it.
//!
//! All calls block, and read the network namespace of the calling thread, which must be the node's.

mod devices;
mod firewall;
mod ipset;
mod ipvs;
mod kubelet;
mod lab;
mod links;
mod listeners;
mod modules;
mod namespaces;
mod netlink;
mod nftables;
mod pods;
mod process;
mod ranges;
mod rights;
mod roots;
mod routes;
mod sandbox;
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

use self::kubelet::Kubelet;
pub use self::kubelet::Names;
pub use self::lab::lab_tools;
use self::links::Peers;
use self::netlink::Netlink;
pub use self::pods::Pod;
use self::pods::PodFinder;
pub use self::tools::Tool;
use self::tools::Toolbox;
pub use self::watcher::Watcher;
use crate::recording::{DumpSource, Firewall, NetnsId, Snapshot, Time};

/// How much a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Links, addresses, routes and routing rules.
    Light,
    /// Everything, the rulesets included.
    Full,
}

/// The network namespace that podpath runs in, and the pods behind its veths.
pub struct Node {
    netns: NetnsId,
    pods: Mutex<PodFinder>,
    tools: Toolbox,
}

impl Node {
    pub fn open() -> anyhow::Result<Self> {
        let netns = namespaces::current()
            .context("cannot tell which network namespace this is; mount /proc and try again")?;
        Netlink::route().context("cannot open a netlink socket to read this node's devices and routes")?;
        Ok(Self { netns, pods: Mutex::default(), tools: Toolbox::new(netns) })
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
            certificates: kubelet.certificates(),
        }
    }

    pub fn netns(&self) -> NetnsId {
        self.netns
    }

    /// What can't be read is named in the snapshot's `gaps`.
    pub fn snapshot(&self, depth: Depth, time: Time) -> Snapshot {
        self.read(depth, Snapshot { time, netns: self.netns, ..Snapshot::default() }, |snapshot, peers| {
            self.finder().survey(snapshot, peers);
        })
    }

    /// The pods as they are now, one for each veth. Only a pod that is new costs a search.
    pub fn pods(&self) -> Vec<Pod> {
        let mut snapshot = Snapshot::default();
        let peers = read_wiring(&mut snapshot);
        self.finder().survey(&mut snapshot, &peers)
    }

    /// `None` if the pod is gone.
    pub fn pod_snapshot(&self, pod: &Pod, depth: Depth, time: Time) -> Option<Snapshot> {
        let blank =
            Snapshot { time, netns: pod.netns, host_device: Some(pod.host_device), ..Snapshot::default() };
        Some(self.in_pod(pod, || self.read(depth, blank.clone(), |_, _| ()))?.unwrap_or_else(|error| {
            let why =
                format!("the pod could not be entered: {error}{}", rights::note_on(&[rights::SYS_ADMIN]));
            let unread = vec![(DumpSource::Nftables, why.clone())];
            let firewall = (depth == Depth::Full).then(|| Firewall { dumps: Vec::new(), unread });
            Snapshot { gaps: vec![format!("Nothing is known of a pod: {why}.")], firewall, ..blank }
        }))
    }

    /// Every pod's light snapshot, with its listeners.
    pub fn pod_outlines(&self) -> Vec<Snapshot> {
        let outline = |pod: &Pod| {
            let listeners = self.in_pod(pod, listeners::read)?.flatten().unwrap_or_default();
            Some(Snapshot { listeners, ..self.pod_snapshot(pod, Depth::Light, Time::default())? })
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
        ranges::pod_ranges(&self.snapshot(Depth::Light, Time::default()), ranges::calico_pools(&self.tools))
    }

    /// The UDP ports of this node's own VXLAN devices.
    pub fn vxlan_ports(&self) -> Vec<u16> {
        let (links, _) =
            Netlink::route().and_then(|mut netlink| links::read(&mut netlink)).unwrap_or_default();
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

    fn read(
        &self,
        depth: Depth,
        mut snapshot: Snapshot,
        mark_pods: impl FnOnce(&mut Snapshot, &Peers),
    ) -> Snapshot {
        let began = Instant::now();
        thread::scope(|scope| {
            let firewall = (depth == Depth::Full).then(|| scope.spawn(|| firewall::read(&self.tools)));
            let peers = read_wiring(&mut snapshot);
            mark_pods(&mut snapshot, &peers);
            if let Some(firewall) = firewall {
                read_details(&mut snapshot);
                snapshot.firewall = firewall.join().ok();
                snapshot.finished = snapshot.time.plus(began.elapsed());
            }
        });
        snapshot
    }
}

fn read_wiring(snapshot: &mut Snapshot) -> Peers {
    let gaps = &mut snapshot.gaps;
    let (links, peers) = ask("the devices", gaps, links::read);
    snapshot.links = links;
    snapshot.addresses = ask("the addresses", gaps, links::addresses);
    snapshot.routes = ask("the routes", gaps, routes::routes);
    snapshot.routing_rules = ask("the routing rules", gaps, routes::rules);
    for link in snapshot.links.iter_mut().filter(|link| link.kind.as_deref() == Some("wireguard")) {
        link.tunnel = Some(or_gap("WireGuard's peers", gaps, wireguard::read(link.index)));
    }
    peers
}

fn read_details(snapshot: &mut Snapshot) {
    let gaps = &mut Vec::new();
    snapshot.counters = settings::counters();
    snapshot.listeners = or_gap("the listening sockets", gaps, listeners::read());
    snapshot.virtual_servers = or_gap("IPVS's virtual servers", gaps, ipvs::read());
    snapshot.neighbours = ask("the neighbours", gaps, routes::neighbours);
    snapshot.fdb = ask("the tunnels' forwarding entries", gaps, routes::fdb);
    snapshot.sysctls = settings::sysctls(&snapshot.links);
    or_gap("the devices' offloads", gaps, devices::add_offloads(&mut snapshot.links));
    ask("the devices' tc filters", gaps, |netlink| devices::add_programs(netlink, &mut snapshot.links));
    ask("the neighbour tables", gaps, |netlink| settings::add_neighbour_tables(netlink, snapshot));
    snapshot.gaps.append(gaps);
}

/// Each question gets a socket of its own, so that a dump that failed halfway can't spill into the next.
fn ask<T: Default>(
    what: &str,
    gaps: &mut Vec<String>,
    read: impl FnOnce(&mut Netlink) -> io::Result<T>,
) -> T {
    or_gap(what, gaps, Netlink::route().and_then(|mut netlink| read(&mut netlink)))
}

fn or_gap<T: Default>(what: &str, gaps: &mut Vec<String>, result: io::Result<T>) -> T {
    result.unwrap_or_else(|error| {
        gaps.push(format!("Could not read {what}: {error}."));
        T::default()
    })
}
