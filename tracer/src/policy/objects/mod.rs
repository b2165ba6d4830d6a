//! The Kubernetes objects that a user gave, reduced to what a diagnosis needs and indexed by address.

mod documents;
mod kinds;
mod manifest;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use anyhow::ensure;
use foldhash::HashMap;
use ipnet::IpNet;

pub use kinds::{Endpoint, NAMESPACE_NAME, Name, Node, Pod, Protocol, Service, ServicePort};
use kinds::{EndpointSlice, Object};

use super::network_policy::NetworkPolicy;
use super::selector::Labels;
use crate::netfilter::read_saved;
use crate::recording::Proto;

/// The command that saves all that podpath can use.
pub const SAVE_COMMAND: &str =
    "kubectl get nodes,ns,pods,svc,endpointslices,netpol -A -o yaml > cluster.yaml";

#[derive(Debug, Default)]
pub struct Objects {
    nodes: BTreeMap<String, Node>,
    namespaces: BTreeMap<String, Labels>,
    pods: BTreeMap<Name, Pod>,
    services: BTreeMap<Name, Service>,
    slices: BTreeMap<Name, EndpointSlice>,
    policies: BTreeMap<Name, NetworkPolicy>,
    index: Index,
}

#[derive(Debug, Default)]
struct Index {
    pods: HashMap<IpAddr, Name>,
    nodes: HashMap<IpAddr, String>,
    tunnels: HashMap<IpAddr, String>,
    /// Empty where the cluster's pods take their addresses from elsewhere.
    pod_ranges: Vec<(IpNet, String)>,
    /// A node port has no address of its own.
    services: HashMap<(Option<IpAddr>, Proto, u16), Name>,
}

impl Objects {
    /// Reads what `kubectl get -o yaml` or `-o json` printed. Of two objects of one name, the later counts.
    pub fn load(paths: &[impl AsRef<Path>]) -> anyhow::Result<Self> {
        let mut objects = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            let text = read_saved(path)?;
            objects.add_text(&text).map_err(|error| {
                let path = path.display();
                anyhow::anyhow!(
                    "cannot read the objects in {path}: {error:#}\nSave them with: {SAVE_COMMAND}"
                )
            })?;
        }
        Ok(objects.indexed())
    }

    #[cfg(test)]
    pub fn from_text(text: &str) -> anyhow::Result<Self> {
        let mut objects = Self::default();
        objects.add_text(text)?;
        Ok(objects.indexed())
    }

    fn add_text(&mut self, text: &str) -> anyhow::Result<()> {
        let manifests = documents::parse(text)?;
        ensure!(!manifests.is_empty(), "it holds no Kubernetes object in YAML or JSON");
        for manifest in manifests {
            manifest.into_objects()?.into_iter().for_each(|object| self.add(object));
        }
        Ok(())
    }

    fn add(&mut self, object: Object) {
        match object {
            Object::Node(node) => drop(self.nodes.insert(node.name.clone(), node)),
            Object::Namespace(name, labels) => drop(self.namespaces.insert(name, labels)),
            Object::Pod(pod) => drop(self.pods.insert(pod.name.clone(), pod)),
            Object::Service(service) => drop(self.services.insert(service.name.clone(), service)),
            Object::EndpointSlice(slice) => drop(self.slices.insert(slice.name.clone(), slice)),
            Object::NetworkPolicy(policy) => drop(self.policies.insert(policy.name.clone(), policy)),
        }
    }

    fn indexed(mut self) -> Self {
        let mut index = Index::default();
        for node in self.nodes.values() {
            index.nodes.extend(node.addresses.iter().map(|&address| (address, node.name.clone())));
            index.tunnels.extend(node.tunnel_addresses.iter().map(|&address| (address, node.name.clone())));
            index.pod_ranges.extend(node.pod_ranges.iter().map(|&range| (range, node.name.clone())));
        }
        // A finished pod keeps its address in its status after another pod has been given it, and so may one
        // that is being deleted.
        let mut pods: Vec<_> = self.pods.values().filter(|pod| !pod.finished).collect();
        pods.sort_by_key(|pod| !pod.terminating);
        for pod in pods {
            if !pod.host_network {
                index.pods.extend(pod.addresses.iter().map(|&address| (address, pod.name.clone())));
            }
            let Some(node) = &pod.node else { continue };
            for &address in &pod.host_addresses {
                index.nodes.entry(address).or_insert_with(|| node.clone());
            }
            if self.nodes.get(node).is_some_and(|node| !pod.host_network && node.disowns(&pod.addresses)) {
                index.pod_ranges.clear();
            }
        }
        for service in self.services.values() {
            for port in &service.ports {
                let own =
                    service.addresses.iter().map(|&address| (Some(address), port.protocol.0, port.port));
                let on_nodes = port.node_port.map(|node_port| (None, port.protocol.0, node_port));
                index.services.extend(own.chain(on_nodes).map(|key| (key, service.name.clone())));
            }
        }
        self.index = index;
        self
    }

    /// The running pod whose own address this is. A pod on the host network has none of its own.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.get(self.index.pods.get(&address)?)
    }

    /// The node that has this address, on a NIC or on a tunnel.
    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        self.index.nodes.get(&address).map(String::as_str).or_else(|| self.tunnel_owner(address))
    }

    /// The node whose own traffic to other nodes' pods comes from this address.
    pub fn tunnel_owner(&self, address: IpAddr) -> Option<&str> {
        self.index.tunnels.get(&address).map(String::as_str)
    }

    /// The node that an address of the pod network is on, even where no pod has it now.
    pub fn node_of_pod_address(&self, address: IpAddr) -> Option<&str> {
        let in_range = || self.index.pod_ranges.iter().find(|(range, _)| range.contains(&address));
        (self.pod_at(address).and_then(|pod| pod.node.as_deref()))
            .or_else(|| self.tunnel_owner(address))
            .or_else(|| in_range().map(|(_, node)| node.as_str()))
    }

    /// What has this address, as in `pod kube-system/coredns-x2x`.
    pub fn describe(&self, address: IpAddr) -> Option<String> {
        let service = || self.services.values().find(|service| service.addresses.contains(&address));
        (self.pod_at(address).map(|pod| format!("pod {}", pod.name)))
            .or_else(|| self.tunnel_owner(address).map(|node| format!("{node}'s tunnel address")))
            .or_else(|| self.node_at(address).map(|node| format!("node {node}")))
            .or_else(|| service().map(|service| format!("Service {}", service.name)))
    }

    /// The Service behind a cluster, external or load-balancer address, or behind a node's address and port.
    pub fn service_at(&self, address: IpAddr, port: u16, proto: Proto) -> Option<&Service> {
        let on_node = || self.node_at(address).and(self.index.services.get(&(None, proto, port)));
        self.services.get(self.index.services.get(&(Some(address), proto, port)).or_else(on_node)?)
    }

    pub(super) fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name)
    }

    /// The backends of one of a Service's ports, ready or not.
    pub fn endpoints<'a>(
        &'a self,
        service: &'a Name,
        port: &'a ServicePort,
    ) -> impl Iterator<Item = Endpoint> {
        let slices = in_namespace(&self.slices, &service.namespace);
        slices.filter(|slice| slice.service == service.name).flat_map(|slice| slice.endpoints(&port.name))
    }

    /// The pods that have not finished.
    pub(super) fn pods_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Pod> {
        in_namespace(&self.pods, namespace).filter(|pod| !pod.finished)
    }

    pub(super) fn policies_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a NetworkPolicy> {
        in_namespace(&self.policies, namespace)
    }

    pub(super) fn policies(&self) -> impl Iterator<Item = &NetworkPolicy> {
        self.policies.values()
    }

    pub(super) fn namespace_labels(&self, namespace: &str) -> Option<&Labels> {
        self.namespaces.get(namespace)
    }
}

fn in_namespace<'a, T>(objects: &'a BTreeMap<Name, T>, namespace: &'a str) -> impl Iterator<Item = &'a T> {
    let from_there_on = objects.range(Name::new(namespace, "")..);
    from_there_on.take_while(move |(name, _)| name.namespace == namespace).map(|(_, object)| object)
}
