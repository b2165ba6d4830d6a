//! The pods: the namespaces behind the node's veths, except for those behind an uplink.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::links::Peers;
use super::namespaces::{self, Location, Namespace, Nsid};
use super::netlink::Netlink;
use super::sections::read_topology;
use super::uplinks::Uplinks;
use super::{capabilities, routes};
use podpath_recording::{IfIndex, Link, NetnsId, Snapshot};

/// How long a namespace that a thorough search missed gets only quick ones.
const SEARCH_PAUSE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub netns: NetnsId,
    /// The node's end of its veth.
    pub host_device: IfIndex,
    nsid: Nsid,
}

/// An index alone may be reused, so a veth is known by its address and its far side too.
type VethKey = (IfIndex, Option<String>, Nsid);

/// Remembers what it found earlier, so that an unchanged node needs no search.
#[derive(Default)]
pub struct PodFinder {
    locations: BTreeMap<Nsid, Location>,
    missed: BTreeMap<VethKey, Instant>,
    /// An uplink stays one when its routes go away, which may be the very fault that is being traced.
    uplinks: BTreeSet<VethKey>,
}

struct Veth<'a> {
    link: &'a Link,
    nsid: Nsid,
}

impl Veth<'_> {
    fn key(&self) -> VethKey {
        (self.link.index, self.link.mac.clone(), self.nsid)
    }
}

impl PodFinder {
    /// Marks the links that lead to pods, and returns those pods whose namespace can be found.
    pub fn find(&mut self, node: &mut Snapshot, peers: &Peers) -> Vec<Pod> {
        let Ok(mut netlink) = Netlink::route() else { return Vec::new() };
        let uplinks = uplinks(&mut netlink, node, peers);
        let veths = node.links.iter().filter(|link| matches!(link.kind.as_deref(), Some("veth" | "netkit")));
        let mut veths: Vec<Veth> =
            veths.filter_map(|link| Some(Veth { link, nsid: *peers.get(&link.index)? })).collect();

        let is_uplink = |veth: &&Veth| uplinks.contains(veth.link) || self.uplinks.contains(&veth.key());
        let (keys, mut outside): (_, BTreeSet<Nsid>) =
            veths.iter().filter(is_uplink).map(|veth| (veth.key(), veth.nsid)).unzip();
        self.uplinks = keys;
        veths.retain(|veth| !outside.contains(&veth.nsid));
        self.locate(&mut netlink, &veths);

        // A pod that is still being set up looks like an uplink here, so this is asked anew each time.
        let on_uplink_bridge = veths.iter().filter(|veth| uplinks.shares_bridge(veth.link));
        let is_leaf =
            |veth: &Veth| self.far_side(veth.nsid).is_some_and(|far| uplinks.is_leaf(veth.link, &far));
        outside.extend(on_uplink_bridge.filter(|veth| !is_leaf(veth)).map(|veth| veth.nsid));
        veths.retain(|veth| !outside.contains(&veth.nsid));

        let pod = |veth: &Veth| {
            Some(Pod {
                netns: self.locations.get(&veth.nsid)?.id,
                host_device: veth.link.index,
                nsid: veth.nsid,
            })
        };
        let pods: Vec<Pod> = veths.iter().filter_map(pod).collect();
        let to_pods: BTreeSet<IfIndex> = veths.iter().map(|veth| veth.link.index).collect();
        node.links.iter_mut().for_each(|link| link.to_pod = to_pods.contains(&link.index));
        if pods.len() < to_pods.len() {
            node.gaps.push(format!(
                "Could not find the namespace of {} of the {} pods, so what happens inside them is not seen{}. \
                 In a container, podpath needs the host's processes (hostPID) or the host's root at /host.",
                to_pods.len() - pods.len(),
                to_pods.len(),
                capabilities::missing_note(&[capabilities::SYS_PTRACE])
            ));
        }
        let missing = capabilities::missing_note(&[capabilities::SYS_ADMIN]);
        if !pods.is_empty() && !missing.is_empty() {
            node.gaps.push(format!("Could not read the pods' own rules, routes and listeners{missing}."));
        }
        pods
    }

    /// `None` if the pod is gone.
    pub fn open(&mut self, pod: &Pod) -> Option<Namespace> {
        let mut netlink = Netlink::route().ok()?;
        if self.open_known(&mut netlink, pod.nsid).is_none() {
            // The process that it was found by may have ended. A pod that is gone altogether has taken its veth
            // along, and is not worth a search.
            self.locations.remove(&pod.nsid)?;
            let peers = super::links::read(&mut netlink).ok()?.peers;
            if peers.get(&pod.host_device) == Some(&pod.nsid) {
                self.locations.extend(namespaces::search(&mut netlink, [pod.nsid].into(), true));
            }
        }
        self.locations.get(&pod.nsid).filter(|location| location.id == pod.netns)?.open()
    }

    fn open_known(&self, netlink: &mut Netlink, nsid: Nsid) -> Option<Namespace> {
        self.locations.get(&nsid)?.open().filter(|namespace| namespace.nsid(netlink) == Some(nsid))
    }

    fn locate(&mut self, netlink: &mut Netlink, veths: &[Veth]) {
        let wanted: BTreeSet<Nsid> = veths.iter().map(|veth| veth.nsid).collect();
        let (known, unknown): (BTreeSet<Nsid>, _) =
            wanted.iter().partition(|&&nsid| self.open_known(netlink, nsid).is_some());
        self.locations.retain(|nsid, _| known.contains(nsid));
        self.missed.retain(|_, when| when.elapsed() < SEARCH_PAUSE);
        if unknown.is_empty() {
            return;
        }
        let thorough =
            veths.iter().any(|veth| unknown.contains(&veth.nsid) && !self.missed.contains_key(&veth.key()));
        self.locations.extend(namespaces::search(netlink, unknown, thorough));
        for veth in veths.iter().filter(|veth| !self.locations.contains_key(&veth.nsid)) {
            self.missed.entry(veth.key()).or_insert_with(Instant::now);
        }
    }

    fn far_side(&self, nsid: Nsid) -> Option<Snapshot> {
        let mut snapshot = Snapshot::default();
        self.locations.get(&nsid)?.open()?.enter(|| read_topology(&mut snapshot)).ok()?;
        Some(snapshot)
    }
}

/// If a VXLAN device has no underlay device, only its forwarding entries show which uplink it uses.
fn uplinks(netlink: &mut Netlink, node: &mut Snapshot, peers: &Peers) -> Uplinks {
    let unbound = |link: &Link| {
        link.tunnel.as_ref().is_some_and(|tunnel| tunnel.vni.is_some() && tunnel.underlay.is_none())
    };
    if node.links.iter().any(unbound) {
        node.fdb = routes::fdb(netlink).unwrap_or_default();
    }
    let uplinks = Uplinks::of(node, peers);
    node.fdb.clear();
    uplinks
}
