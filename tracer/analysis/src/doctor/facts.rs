//! What doctor knows of one node: read there, or taken from a recording or a support bundle.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::Command;
use crate::consistency::calico_pools;
use crate::diagnose::tell_namesakes_apart;
use crate::path::RecordedNode;
use podpath_recording::{Features, Link, Names, Snapshot};

/// What the probes can and can't see on a node, or why they can't be loaded.
pub type Probes = Result<(Features, Vec<String>), String>;

#[derive(Clone)]
pub struct Facts {
    pub node: String,
    pub kernel: String,
    pub snapshot: Arc<Snapshot>,
    /// The pods' addresses and listeners.
    pub pods: Vec<Arc<Snapshot>>,
    /// A recording has none.
    pub names: Option<Names>,
    pub probes: Probes,
    pub bundle: Option<Bundled>,
}

/// How far a snapshot from a support bundle can be trusted.
#[derive(Clone)]
pub struct Bundled {
    /// The devices' kinds and a tunnel's port are inferred from their names.
    pub has_inferred_devices: bool,
    /// What was assumed in reading it, each as a sentence.
    pub premises: Vec<String>,
    /// `podpath explain` for this node's files, still without a packet.
    pub explain: Command,
}

impl Facts {
    /// Each node's last state. Of several recordings of one node, the latest counts.
    pub fn of_recordings(mut nodes: Vec<RecordedNode>) -> Vec<Self> {
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        tell_namesakes_apart(&mut nodes);
        Self::of_named_nodes(&nodes)
    }

    /// The same, where namesakes have been told apart.
    pub(crate) fn of_named_nodes(nodes: &[RecordedNode]) -> Vec<Self> {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by_cached_key(|node| (node.name.clone(), std::cmp::Reverse(node.wall(node.until))));
        nodes.dedup_by(|earlier, kept| earlier.name == kept.name);
        nodes.into_iter().map(Self::of_recording).collect()
    }

    /// Names machines that have one name `NAME@ADDRESS`, as recordings are. The nodes are in the order of their names.
    pub fn tell_namesakes_apart(nodes: &mut [Self]) {
        for namesakes in nodes.chunk_by_mut(|a, b| a.node == b.node).filter(|all| all.len() > 1) {
            let is_nic = |link: &Link| link.tunnel.is_none();
            let addresses: Vec<_> =
                namesakes.iter().map(|facts| facts.snapshot.addresses_on(is_nic)).collect();
            for (place, facts) in namesakes.iter_mut().enumerate() {
                let is_own =
                    |address: &&IpAddr| addresses.iter().filter(|all| all.contains(address)).count() == 1;
                let own =
                    addresses[place].iter().find(is_own).map_or((place + 1).to_string(), IpAddr::to_string);
                facts.node = format!("{}@{own}", facts.node);
            }
        }
    }

    pub fn of_recording(node: &RecordedNode) -> Self {
        let (own, mut pods): (Vec<_>, Vec<_>) =
            node.last_states().cloned().partition(|it| it.netns == node.netns);
        let snapshot = own.into_iter().next().unwrap_or_default();
        pods.retain(|pod| pod.host_device.is_some_and(|veth| snapshot.link(veth).is_some()));
        pods.sort_by_key(|pod| pod.host_device);
        Self {
            node: node.name.clone(),
            kernel: node.header.kernel.clone(),
            snapshot,
            pods,
            names: None,
            probes: Ok((node.header.features, node.header.limits.clone())),
            bundle: None,
        }
    }

    /// Why the checks of names and certificates have nothing to look at.
    pub(super) fn without_names(&self) -> String {
        let source = if self.bundle.is_some() { "The bundle" } else { "A recording" };
        format!("{source} has no certificate of the kubelet. Run doctor on the node.")
    }

    /// The cluster's pod addresses, as far as this node shows them.
    pub(super) fn pod_network(&self) -> Vec<IpNet> {
        self.snapshot.pod_network(calico_pools(&self.snapshot))
    }
}
