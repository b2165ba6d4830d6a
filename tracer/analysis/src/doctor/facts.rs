//! What doctor knows of one node: read there, or taken from a recording.

use std::sync::Arc;

use ipnet::IpNet;

use crate::consistency::calico_pools;
use crate::diagnose::tell_namesakes_apart;
use crate::path::RecordedNode;
use podpath_recording::{Features, Names, Snapshot};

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
        }
    }

    /// The cluster's pod addresses, as far as this node shows them.
    pub(super) fn pod_network(&self) -> Vec<IpNet> {
        self.snapshot.pod_network(calico_pools(&self.snapshot))
    }
}
