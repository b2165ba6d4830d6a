//! The pod network, tested with the cluster's own pods: from each node's pods to each other node's, and to a Service
//! there. Only connections that the policies allow are made, and only their handshakes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::Result;

use super::Planner;
use super::clients::pod_client;
use podpath_analysis::diagnose::check::{AppProtocol, Client, Destination, Role};
use podpath_analysis::kubernetes::{Pod, Workload};
use podpath_analysis::policy::reach::Reach;
use podpath_analysis::prose::list;
use podpath_recording::Proto;

/// Of each node's pods and Services, so many are candidates.
const MAX_CANDIDATES: usize = 12;
/// How many other nodes each node is tested against. Up to one more than this, every pair is.
pub const MAX_PEERS: usize = 15;
/// For a pod that declares none: the discard port, whose reset is an answer too.
const UNDECLARED_PORT: u16 = 9;

/// Each node's candidates, the best first.
pub type ByNode<'a, T> = BTreeMap<&'a str, Vec<T>>;

impl<'a> Planner<'a> {
    /// One of each workload, ready ones and the system's first. Pods that are cut off may fail their probes.
    pub(super) fn candidate_pods(&self, nodes: &BTreeSet<&'a str>) -> ByNode<'a, &'a Pod> {
        let mut by_node: ByNode<'a, &Pod> = BTreeMap::new();
        for pod in self.usable_pods() {
            if let Some(&node) = pod.node.as_deref().and_then(|node| nodes.get(node)) {
                by_node.entry(node).or_default().push(pod);
            }
        }
        for pods in by_node.values_mut() {
            pods.sort_by_key(|pod| (!pod.ready, pod.name.namespace != "kube-system"));
            let mut known = BTreeSet::new();
            pods.retain(|pod| known.len() < MAX_CANDIDATES && known.insert(Workload::of(pod)));
        }
        by_node
    }

    pub(super) fn pod_paths(&mut self) -> Result<()> {
        if !self.view.from_api {
            self.skip(
                "pod to pod and pod to Service: without the policies, podpath can't tell what should work",
            );
            return Ok(());
        }
        let nodes = self.calling_nodes();
        let pods = self.candidate_pods(&nodes);
        let bare: Vec<_> = nodes.iter().filter(|node| !pods.contains_key(*node)).collect();
        if !bare.is_empty() {
            self.skip(format!("the pod network on {}, where no pod has its own address", list(&bare, 4)));
        }
        let servers =
            pods.iter().map(|(&node, own)| (node, own.iter().flat_map(|pod| pod_destination(pod)).collect()));
        self.between_nodes("Pod → pod", &pods, &servers.collect())?;
        self.between_nodes("Pod → Service", &pods, &self.candidate_services(&nodes))
    }

    /// Those whose backends are on the fewest nodes come first, because they are surest to lead to this one.
    fn candidate_services(&self, nodes: &BTreeSet<&'a str>) -> ByNode<'a, Destination> {
        let mut ranked: ByNode<'a, (usize, Destination)> = BTreeMap::new();
        for service in self.objects.services().filter(|it| !it.node_local) {
            let port = service.ports.iter().find(|port| port.protocol.0 == Proto::TCP);
            let Some((port, &address)) = port.zip(service.cluster_addresses.first()) else { continue };
            let backends = self.objects.endpoints(&service.name, port).filter(|it| it.ready);
            let own: BTreeSet<&str> = backends.filter_map(|it| it.node).collect();
            for &node in own.iter().filter_map(|node| nodes.get(node)) {
                let destination =
                    path_destination(format!("svc/{}", service.name), (address, port.port).into(), None);
                ranked.entry(node).or_default().push((own.len(), destination));
            }
        }
        let best = |mut all: Vec<(usize, Destination)>| {
            all.sort();
            all.into_iter().take(MAX_CANDIDATES).map(|(_, destination)| destination).collect()
        };
        ranked.into_iter().map(|(node, all)| (node, best(all))).collect()
    }

    fn between_nodes(
        &mut self,
        group: &str,
        pods: &ByNode<'a, &'a Pod>,
        servers: &ByNode<'a, Destination>,
    ) -> Result<()> {
        let mut untested = Vec::new();
        for (&from, own) in pods {
            let clients: Vec<Client> = own.iter().map(|pod| pod_client(pod)).collect();
            let (before, after): (Vec<_>, Vec<_>) =
                servers.iter().filter(|(to, _)| **to != from).partition(|(to, _)| **to < from);
            for (to, destinations) in after.into_iter().chain(before).take(MAX_PEERS) {
                let mut pairs = destinations
                    .iter()
                    .flat_map(|destination| clients.iter().map(move |it| (it, destination)));
                match pairs.find(|(client, destination)| self.reach(client, destination) == Reach::Allowed) {
                    Some((client, destination)) => {
                        self.watch_backends(destination.address, Proto::TCP);
                        self.connect_from(group, client, std::slice::from_ref(destination))?;
                    }
                    None => untested.push(format!("{from} → {to}")),
                }
            }
        }
        if !untested.is_empty() {
            self.skip(format!("{group} for {}: the policies allow no such connection", list(&untested, 6)));
        }
        Ok(())
    }
}

fn pod_destination(pod: &Pod) -> Option<Destination> {
    let declared = pod.ports.iter().find(|port| port.protocol.0 == Proto::TCP);
    let address =
        SocketAddr::new(*pod.addresses.first()?, declared.map_or(UNDECLARED_PORT, |it| it.container_port));
    let node = pod.node.as_deref()?;
    Some(path_destination(format!("pod/{}", pod.name), address, Some(node)))
}

fn path_destination(name: String, address: SocketAddr, node: Option<&str>) -> Destination {
    Destination { role: Role::Path, ..Destination::new(name, address, AppProtocol::Handshake, node) }
}
