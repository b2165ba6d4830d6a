//! What a cluster consists of, as plain data: nodes, pods, Services, policies and the software's versions.

mod address;
mod objects;
pub mod policy;
mod workload;

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::{Value, json};

pub(crate) use address::nth;
pub use address::{Dual, Family};
pub(crate) use workload::Labels;
pub use workload::{Pod, Port, Protocol, Service};

use crate::wiring::{Cni, Underlay, Wiring};

/// The Calico release whose rules the lab writes. Each differs from the one before in names, marks or order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Calico {
    V3_27,
    V3_28,
    V3_29,
    V3_30,
    V3_32,
}

/// Where rules are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Legacy,
    Nft,
    /// Native nftables. A program that only speaks iptables then uses iptables-nft.
    Nftables,
}

impl Backend {
    /// The iptables program that writes here.
    pub fn iptables(self, family: Family) -> String {
        let program = if family == Family::V4 { "iptables" } else { "ip6tables" };
        format!("{program}-{}", if self == Self::Legacy { "legacy" } else { "nft" })
    }
}

/// kube-proxy's mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Iptables,
    Nftables,
    Ipvs,
    /// The lab writes no rules for Services.
    None,
}

/// How far a machine is part of the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Member,
    /// It has a Node object, but the CNI never set it up: it has no tunnel and no rules, and no peer knows it.
    NotSetUp,
    /// A machine beside the nodes.
    Outsider,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub role: Role,
    pub nic: String,
    /// Its address with the subnet's length. The subnet's first address is its gateway.
    pub address: Dual<IpNet>,
    /// Its pods' range. The first address of that is the node's own in the tunnel.
    pub block: Dual<IpNet>,
}

impl Node {
    pub fn ip(&self, family: Family) -> IpAddr {
        self.address[family].addr()
    }

    pub fn gateway(&self, family: Family) -> IpAddr {
        nth(self.address[family], 1)
    }

    pub fn tunnel_ip(&self, family: Family) -> IpAddr {
        self.block[family].network()
    }
}

#[derive(Clone)]
pub struct Cluster {
    pub wiring: Wiring,
    pub calico: Calico,
    /// Where the CNI keeps its rules, and kube-proxy too in its iptables mode.
    pub backend: Backend,
    pub proxy: Proxy,
    /// Everything has an IPv6 address in the model. This says whether they are used.
    pub dual_stack: bool,
    /// Three ranges from which `node`, `pod` and `service` take addresses; a /16 each in IPv4.
    pub node_range: Dual<IpNet>,
    pub pod_range: Dual<IpNet>,
    pub service_range: Dual<IpNet>,
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
    pub services: Vec<Service>,
    /// Policies of any kind, and the other objects that their enforcer reads, such as tiers and host endpoints.
    pub policies: Vec<Value>,
    /// Labels beyond `kubernetes.io/metadata.name`, which every namespace has.
    pub namespace_labels: BTreeMap<String, Labels>,
}

impl Cluster {
    /// No nodes yet, with RKE2's ranges, Calico 3.27 and iptables-nft.
    pub fn new(wiring: Wiring) -> Self {
        Self {
            wiring,
            calico: Calico::V3_27,
            backend: Backend::Nft,
            proxy: Proxy::Iptables,
            dual_stack: false,
            node_range: Dual::ranges([172, 31], 0x31),
            pod_range: Dual::ranges([10, 42], 0x42),
            service_range: Dual::ranges([10, 43], 0x43),
            nodes: Vec::new(),
            pods: Vec::new(),
            services: Vec::new(),
            policies: Vec::new(),
            namespace_labels: BTreeMap::new(),
        }
    }

    /// Adds a node, and gives it an address and a block.
    pub fn node(self, name: &str) -> Self {
        self.machine(name, Role::Member)
    }

    pub fn machine(mut self, name: &str, role: Role) -> Self {
        let index = self.nodes.len() as u32;
        let subnet = if self.wiring.underlay == Underlay::Switched { 0 } else { index + 1 };
        let address = self.node_range.map(|range| address::subnet(range, subnet, 10 + index, 8));
        let block = self.pod_range.map(|range| match self.wiring.cni {
            // Calico gives its blocks in no order, and ignores the node's `podCIDR`.
            Cni::Calico => address::subnet(range, (81 + 57 * index) % 256, 192, 6),
            Cni::Canal | Cni::Flannel => address::subnet(range, index, 0, 8),
        });
        self.nodes.push(Node { name: name.into(), role, nic: "eth0".into(), address, block });
        self
    }

    /// Adds a pod, and gives it the next address of its node's block.
    pub fn pod(mut self, pod: Pod) -> Self {
        self.add_pod(pod);
        self
    }

    pub(crate) fn add_pod(&mut self, mut pod: Pod) {
        if let Ok(node) = self.find_node(&pod.node) {
            let address = |host| node.block.map(|block| nth(block, host));
            let free = (8..).map(address).find(|address| self.pods.iter().all(|pod| pod.address != *address));
            pod.address = free.unwrap_or(pod.address);
        }
        self.pods.push(pod);
    }

    /// Adds a Service, and gives it an address.
    pub fn service(mut self, mut service: Service) -> Self {
        service.address = self.service_range.map(|range| nth(range, 10 + self.services.len() as u32));
        self.services.push(service);
        self
    }

    pub fn policies(mut self, policies: impl IntoIterator<Item = Value>) -> Self {
        self.policies.extend(policies);
        self
    }

    /// kube-router enforces the NetworkPolicies, as on k3s. Only flannel's wiring has room for it.
    pub fn kube_router(self) -> Self {
        let metadata = json!({"namespace": "kube-system", "name": "kube-router"});
        self.policies([json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata})])
    }

    pub(crate) fn has_kube_router(&self) -> bool {
        self.objects_of("DaemonSet").any(|it| it["metadata"]["name"] == "kube-router")
    }

    pub(crate) fn objects_of<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.policies.iter().filter(move |object| object["kind"] == kind)
    }

    pub fn families(&self) -> &'static [Family] {
        if self.dual_stack { &[Family::V4, Family::V6] } else { &[Family::V4] }
    }

    pub fn find_node(&self, name: &str) -> Result<&Node> {
        self.nodes
            .iter()
            .find(|node| node.name == name)
            .with_context(|| format!("the lab has no node {name}"))
    }

    /// By `name` or `namespace/name`.
    pub fn find_pod(&self, name: &str) -> Result<&Pod> {
        let pod = self.pods.iter().find(|pod| pod.name == name || pod.full_name() == name);
        pod.with_context(|| format!("the lab has no pod {name}"))
    }

    /// The address of a node, a pod or `svc/NAME`. An address stands for itself.
    pub fn ip(&self, name: &str, family: Family) -> Result<IpAddr> {
        let service = self.services.iter().find(|service| name.strip_prefix("svc/") == Some(&service.name));
        (name.parse().ok())
            .or(service.map(|service| service.address[family]))
            .or(self.find_node(name).ok().map(|node| node.ip(family)))
            .or(self.find_pod(name).ok().map(|pod| pod.address[family]))
            .with_context(|| format!("the lab has no node, pod or Service {name}"))
    }

    pub fn peers<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().filter(move |peer| peer.name != node.name && peer.role == Role::Member)
    }

    pub fn pods_on<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |pod| pod.node == node.name)
    }

    /// The pods behind a Service, each with its own port.
    pub fn endpoints<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = (&'a Pod, u16)> {
        let selected = |pod: &&Pod| {
            pod.namespace == service.namespace
                && service.selector.iter().all(|(k, v)| pod.labels.get(k) == Some(v))
        };
        self.pods.iter().filter(selected).map(|pod| (pod, service.target_port))
    }

    pub(crate) fn labels_of_namespace(&self, namespace: &str) -> Labels {
        let mut labels = self.namespace_labels.get(namespace).cloned().unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".into(), namespace.into());
        labels
    }
}
