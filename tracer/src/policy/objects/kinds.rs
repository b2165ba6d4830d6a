//! What podpath keeps of each kind of object, and where in its manifest that is.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::policy::network_policy::NetworkPolicy;
use crate::policy::selector::Labels;
use crate::recording::Proto;

/// The label that the API server gives every namespace, with its name.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

const TUNNEL_ANNOTATIONS: [&str; 5] = [
    "projectcalico.org/IPv4VXLANTunnelAddr",
    "projectcalico.org/IPv6VXLANTunnelAddr",
    "projectcalico.org/IPv4IPIPTunnelAddr",
    "projectcalico.org/IPv4WireguardInterfaceAddr",
    "projectcalico.org/IPv6WireguardInterfaceAddr",
];
const ADDRESS_ANNOTATIONS: [&str; 4] = [
    "projectcalico.org/IPv4Address",
    "projectcalico.org/IPv6Address",
    "flannel.alpha.coreos.com/public-ip",
    "flannel.alpha.coreos.com/public-ipv6",
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// One of the three protocols that Kubernetes knows. Where a manifest names none, it means TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Protocol(pub Proto);

impl Default for Protocol {
    fn default() -> Self {
        Self(Proto::TCP)
    }
}

impl TryFrom<String> for Protocol {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = [Proto::TCP, Proto::UDP, Proto::SCTP];
        let found = known.into_iter().find(|proto| proto.to_string().eq_ignore_ascii_case(&name));
        found.map(Self).ok_or_else(|| format!("the protocol {name:?} is not TCP, UDP or SCTP"))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.to_string().to_uppercase())
    }
}

#[derive(Clone, Debug)]
pub enum Object {
    Node(Node),
    Namespace(String, Labels),
    Pod(Pod),
    Service(Service),
    EndpointSlice(EndpointSlice),
    NetworkPolicy(NetworkPolicy),
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub tunnel_addresses: Vec<IpAddr>,
    /// Its podCIDRs, unless Calico deals addresses out by its own blocks.
    pub pod_ranges: Vec<IpNet>,
}

impl Node {
    /// Whether a pod here with these addresses proves that the network plugin ignores podCIDRs.
    pub(super) fn disowns(&self, addresses: &[IpAddr]) -> bool {
        let owns = |address| self.pod_ranges.iter().any(|range| range.contains(address));
        !self.pod_ranges.is_empty() && !addresses.is_empty() && !addresses.iter().any(owns)
    }
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: Name,
    pub node: Option<String>,
    pub(in crate::policy) labels: Labels,
    pub(in crate::policy) addresses: Vec<IpAddr>,
    pub(in crate::policy) host_network: bool,
    pub(in crate::policy) ready: bool,
    pub(in crate::policy) ports: Vec<ContainerPort>,
    /// The kind and name of its controller. Pods of one controller are replicas of each other.
    pub(in crate::policy) controller: Option<String>,
    pub(super) host_addresses: Vec<IpAddr>,
    pub(super) finished: bool,
    pub(super) terminating: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub protocol: Protocol,
    pub container_port: u16,
}

#[derive(Clone, Debug)]
pub struct Service {
    pub name: Name,
    pub ports: Vec<ServicePort>,
    pub(in crate::policy) selector: Labels,
    pub(super) addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub port: u16,
    pub ready: bool,
}

#[derive(Clone, Debug)]
pub struct EndpointSlice {
    pub name: Name,
    pub service: String,
    ports: Vec<ServicePort>,
    /// Each with whether it is ready.
    addresses: Vec<(IpAddr, bool)>,
}

impl EndpointSlice {
    pub fn endpoints(&self, port_name: &str) -> impl Iterator<Item = Endpoint> {
        self.ports.iter().filter(move |port| port.name == port_name).flat_map(|port| {
            self.addresses.iter().map(|&(address, ready)| Endpoint { address, port: port.port, ready })
        })
    }
}

impl Object {
    /// None for a kind that podpath has no use for. Other API groups have kinds of the same names: Calico's
    /// own NetworkPolicy, Knative's Service, Longhorn's Node.
    pub fn read(group: Option<&str>, kind: &str, manifest: &Value) -> Result<Option<Self>, String> {
        let namespace = text(manifest, "/metadata/namespace").filter(|name| !name.is_empty());
        let name =
            Name::new(namespace.unwrap_or("default"), text(manifest, "/metadata/name").unwrap_or_default());
        let described = format!("the {kind} {}", name.name);
        let object = match (group, kind) {
            (None | Some(""), "Node") => Ok(Self::Node(node(name.name, manifest))),
            (None | Some(""), "Namespace") => {
                field(manifest, "/metadata/labels").map(|mut labels: Labels| {
                    labels.0.insert(NAMESPACE_NAME.to_owned(), name.name.clone());
                    Self::Namespace(name.name, labels)
                })
            }
            (None | Some(""), "Pod") => pod(name, manifest).map(Self::Pod),
            (None | Some(""), "Service") => service(name, manifest).map(Self::Service),
            (None | Some("discovery.k8s.io"), "EndpointSlice") => {
                slice(name, manifest).map(Self::EndpointSlice)
            }
            (None | Some("networking.k8s.io" | "extensions"), "NetworkPolicy") => {
                field(manifest, "/spec").map(|spec| Self::NetworkPolicy(NetworkPolicy { name, spec }))
            }
            _ => return Ok(None),
        };
        object.map(Some).map_err(|error| {
            format!(
                "{described} is not valid: {}",
                error.to_string().replace("expected u16", "expected a port number")
            )
        })
    }
}

fn node(name: String, manifest: &Value) -> Node {
    let annotations = manifest.pointer("/metadata/annotations").and_then(Value::as_object);
    let annotated = |keys: &'static [&str]| keys.iter().filter_map(|&key| address(annotations?.get(key)?));
    let has_any = |prefix| annotations.is_some_and(|all| all.keys().any(|key| key.starts_with(prefix)));
    let (flannel, calico) = (has_any("flannel.alpha.coreos.com/"), has_any("projectcalico.org/"));

    let ranges = list(manifest, "/spec/podCIDRs").chain(manifest.pointer("/spec/podCIDR"));
    let mut pod_ranges: Vec<IpNet> = distinct(ranges.filter_map(|range| range.as_str()?.parse().ok()));
    pod_ranges.retain(|_| flannel || !calico);
    // flannel gives its tunnel the first address of the node's range; host-gw has no tunnel.
    let backend = annotations.and_then(|all| all.get("flannel.alpha.coreos.com/backend-type")?.as_str());
    let flannels = pod_ranges.iter().map(IpNet::network).filter(|_| flannel && backend != Some("host-gw"));
    let listed = list(manifest, "/status/addresses").filter_map(|entry| address(entry.get("address")?));
    Node {
        name,
        addresses: distinct(listed.chain(annotated(&ADDRESS_ANNOTATIONS))),
        tunnel_addresses: distinct(flannels.chain(annotated(&TUNNEL_ANNOTATIONS))),
        pod_ranges,
    }
}

fn pod(name: Name, manifest: &Value) -> Result<Pod, serde_json::Error> {
    let addresses = |several, one| {
        let all = list(manifest, several).filter_map(|entry| entry.get("ip")).chain(manifest.pointer(one));
        distinct(all.filter_map(address))
    };
    let containers = list(manifest, "/spec/containers").chain(list(manifest, "/spec/initContainers"));
    let ports = containers.flat_map(|container| list(container, "/ports")).map(ContainerPort::deserialize);
    let ready =
        list(manifest, "/status/conditions").find(|condition| text(condition, "/type") == Some("Ready"));
    Ok(Pod {
        name,
        node: text(manifest, "/spec/nodeName").map(str::to_owned),
        labels: field(manifest, "/metadata/labels")?,
        addresses: addresses("/status/podIPs", "/status/podIP"),
        host_network: field(manifest, "/spec/hostNetwork")?,
        ready: ready.is_none_or(|condition| text(condition, "/status") == Some("True")),
        ports: ports.collect::<Result<_, _>>()?,
        controller: list(manifest, "/metadata/ownerReferences").find_map(|owner| {
            // The kubelet's static pods all belong to their node.
            let kind = text(owner, "/kind").filter(|&kind| kind != "Node")?;
            Some(format!("{kind}/{}", text(owner, "/name")?))
        }),
        host_addresses: addresses("/status/hostIPs", "/status/hostIP"),
        finished: matches!(text(manifest, "/status/phase"), Some("Succeeded" | "Failed")),
        terminating: manifest.pointer("/metadata/deletionTimestamp").is_some(),
    })
}

fn service(name: Name, manifest: &Value) -> Result<Service, serde_json::Error> {
    let addresses = (list(manifest, "/spec/clusterIPs").chain(manifest.pointer("/spec/clusterIP")))
        .chain(list(manifest, "/spec/externalIPs"))
        .chain(list(manifest, "/status/loadBalancer/ingress").filter_map(|entry| entry.get("ip")));
    Ok(Service {
        name,
        ports: field(manifest, "/spec/ports")?,
        selector: field(manifest, "/spec/selector")?,
        addresses: distinct(addresses.filter_map(address)),
    })
}

fn slice(name: Name, manifest: &Value) -> Result<EndpointSlice, serde_json::Error> {
    let addresses = list(manifest, "/endpoints").filter_map(|endpoint| {
        let ready = endpoint.pointer("/conditions/ready").and_then(Value::as_bool).unwrap_or(true);
        Some((address(endpoint.pointer("/addresses/0")?)?, ready))
    });
    Ok(EndpointSlice {
        name,
        service: text(manifest, "/metadata/labels/kubernetes.io~1service-name")
            .unwrap_or_default()
            .to_owned(),
        ports: field(manifest, "/ports")?,
        addresses: addresses.collect(),
    })
}

fn field<T: DeserializeOwned + Default>(manifest: &Value, pointer: &str) -> Result<T, serde_json::Error> {
    manifest.pointer(pointer).map_or_else(|| Ok(T::default()), T::deserialize)
}

fn text<'a>(manifest: &'a Value, pointer: &str) -> Option<&'a str> {
    manifest.pointer(pointer)?.as_str()
}

fn list<'a>(manifest: &'a Value, pointer: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    manifest.pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}

/// An address, with or without a prefix length. Such fields also hold host names and `None`.
fn address(value: &Value) -> Option<IpAddr> {
    value.as_str()?.split('/').next()?.parse().ok()
}

/// In their order, which puts a node's internal address before its external one.
fn distinct<T: Copy + Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = BTreeSet::new();
    items.filter(|&item| seen.insert(item)).collect()
}
