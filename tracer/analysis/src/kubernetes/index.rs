//! Which pod, node or Service has an address.

use std::net::IpAddr;

use foldhash::HashMap;
use ipnet::IpNet;
use podpath_recording::Proto;

use super::{Name, Node, Objects, Pod, Service};

#[derive(Debug, Default)]
pub struct Index {
    pub pods: HashMap<IpAddr, Name>,
    pub nodes: HashMap<IpAddr, String>,
    pub tunnels: HashMap<IpAddr, String>,
    /// Empty where the cluster's pods take their addresses from elsewhere.
    pub pod_ranges: Vec<(IpNet, String)>,
    /// A node port has no address of its own.
    pub services: HashMap<(Option<IpAddr>, Proto, u16), Name>,
}

impl Index {
    pub fn of(objects: &Objects) -> Self {
        let mut index = Self::default();
        objects.nodes().for_each(|node| index.add_node(node));
        // A pod that is being deleted may keep its address in its status after another pod has been given it.
        let mut pods: Vec<_> = objects.pods().collect();
        pods.sort_by_key(|pod| !pod.terminating);
        for pod in pods {
            index.add_pod(pod, pod.node.as_deref().and_then(|name| objects.node(name)));
        }
        objects.services().for_each(|service| index.add_service(service));
        index
    }

    fn add_node(&mut self, node: &Node) {
        self.nodes.extend(node.addresses.iter().map(|&address| (address, node.name.clone())));
        self.tunnels.extend(node.tunnel_addresses.iter().map(|&address| (address, node.name.clone())));
        self.pod_ranges.extend(node.pod_ranges.iter().map(|&range| (range, node.name.clone())));
    }

    fn add_pod(&mut self, pod: &Pod, node: Option<&Node>) {
        if let Some(name) = &pod.node {
            for &address in &pod.host_addresses {
                self.nodes.entry(address).or_insert_with(|| name.clone());
            }
        }
        if pod.host_network {
            return;
        }
        self.pods.extend(pod.addresses.iter().map(|&address| (address, pod.name.clone())));
        if node.is_some_and(|node| node.is_outside_pod_ranges(&pod.addresses)) {
            self.pod_ranges.clear();
        }
    }

    fn add_service(&mut self, service: &Service) {
        for port in &service.ports {
            let own = service.addresses().map(|address| (Some(address), port.protocol.0, port.port));
            let on_nodes = port.node_port.map(|node_port| (None, port.protocol.0, node_port));
            self.services.extend(own.chain(on_nodes).map(|key| (key, service.name.clone())));
        }
    }
}
