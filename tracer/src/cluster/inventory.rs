//! What a check must know of the cluster to choose its connections: from the API's objects, and where there
//! are none, from what the nodes themselves tell.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::api::{entries, text};
use super::objects::NODE_ARGUMENTS;
use super::protocol::{Hello, Survey};
use crate::recording::Proto;

pub const KUBELET_PORT: u16 = 10250;
/// The Service whose endpoints are the API servers.
pub const API_SERVICE: &str = "default/kubernetes";

/// Pods and Services are kept by `namespace/name`.
#[derive(Debug, Default)]
pub struct Inventory {
    pub from_api: bool,
    pub nodes: BTreeMap<String, Node>,
    pub pods: BTreeMap<String, Pod>,
    pub services: BTreeMap<String, Service>,
    pub api_services: Vec<Callee>,
    pub webhooks: Vec<Callee>,
}

#[derive(Debug, Default)]
pub struct Node {
    /// The internal ones first.
    pub addresses: Vec<IpAddr>,
    pub tunnel_addresses: Vec<IpAddr>,
    pub kubelet_port: u16,
    pub kubelet_version: String,
    pub architecture: String,
    pub windows: bool,
    pub not_ready: bool,
    pub control_plane: bool,
    pub images: Vec<String>,
    /// Of RKE2's or k3s's flags, those that a check needs. None where the node does not publish them.
    pub settings: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Default)]
pub struct Pod {
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub host_network: bool,
    pub running: bool,
    pub ports: Vec<NamedPort>,
    /// Each with whether it runs privileged.
    pub images: Vec<(String, bool)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub cluster_addresses: Vec<IpAddr>,
    /// Its external and load-balancer addresses.
    pub outer_addresses: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub is_dns: bool,
    pub is_alias: bool,
    /// `internalTrafficPolicy: Local`: a node without a backend drops its traffic by design.
    pub node_local: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    pub port: NamedPort,
    pub node_port: Option<u16>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedPort {
    pub name: String,
    pub number: u16,
    pub proto: Proto,
    pub app_protocol: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    pub ready: bool,
}

/// What the API server calls: an APIService's server, or a webhook.
#[derive(Debug, Default)]
pub struct Callee {
    pub name: String,
    /// The configuration that a webhook is part of.
    pub owner: String,
    /// `namespace/name` and port.
    pub service: Option<(String, u16)>,
    pub url: String,
    /// Why the API server holds it to be unavailable.
    pub unavailable: Option<String>,
}

impl Inventory {
    pub fn new(objects: &[Value]) -> Self {
        let mut inventory = Self { from_api: true, ..Self::default() };
        let of_kind = |kind| objects.iter().filter(move |object| text(object, "/kind").ends_with(kind));
        let exactly = |kind| of_kind(kind).filter(move |object| text(object, "/kind") == kind);
        let name = |object| text(object, "/metadata/name").to_owned();
        inventory.nodes.extend(exactly("Node").map(|object| (name(object), node(object))));
        inventory.pods.extend(exactly("Pod").map(|object| (full_name(&object["metadata"]), pod(object))));
        inventory.services.extend(exactly("Service").map(|it| (full_name(&it["metadata"]), service(it))));
        exactly("EndpointSlice").for_each(|slice| inventory.add_slice(slice));
        inventory.api_services.extend(exactly("APIService").map(api_service));
        for configuration in of_kind("WebhookConfiguration") {
            inventory.webhooks.extend(entries(configuration, "/webhooks").map(|webhook| Callee {
                name: text(webhook, "/name").to_owned(),
                owner: name(configuration),
                service: webhook.pointer("/clientConfig/service").map(called_service),
                url: text(webhook, "/clientConfig/url").to_owned(),
                unavailable: None,
            }));
        }
        inventory
    }

    fn add_slice(&mut self, slice: &Value) {
        let owner = text(slice, "/metadata/labels/kubernetes.io~1service-name");
        let owner = format!("{}/{owner}", text(slice, "/metadata/namespace"));
        let Some(service) = self.services.get_mut(&owner) else { return };
        for port in entries(slice, "/ports").filter_map(|port| named_port(port, "port")) {
            let Some(own) = service.ports.iter_mut().find(|own| own.port.name == port.name) else { continue };
            let staying = entries(slice, "/endpoints").filter(|it| it["conditions"]["terminating"] != true);
            own.endpoints.extend(staying.filter_map(|endpoint| {
                Some(Endpoint {
                    address: SocketAddr::new(text(endpoint, "/addresses/0").parse().ok()?, port.number),
                    pod: endpoint.get("targetRef").filter(|it| it["kind"] == "Pod").map(full_name),
                    node: endpoint["nodeName"].as_str().map(str::to_owned),
                    ready: endpoint["conditions"]["ready"] != false,
                })
            }));
        }
    }

    pub fn node_at(&self, address: IpAddr) -> Option<&str> {
        let has = |node: &Node| node.addresses.contains(&address) || node.tunnel_addresses.contains(&address);
        self.nodes.iter().find(|(_, node)| has(node)).map(|(name, _)| name.as_str())
    }

    /// The running pod whose own address this is.
    pub fn pod_at(&self, address: IpAddr) -> Option<(&String, &Pod)> {
        self.pods.iter().find(|(_, pod)| pod.running && !pod.host_network && pod.addresses.contains(&address))
    }

    /// The value that some node gives one of RKE2's flags.
    pub fn setting(&self, flag: &str) -> Option<&str> {
        self.nodes.values().find_map(|node| node.settings.as_ref()?.get(flag)).map(String::as_str)
    }

    /// The Node object that a host answers to. Its hostname may differ from the name that it registered with.
    pub fn registered_name(&self, hello: &Hello) -> Option<String> {
        let is_it = |node: &Node| node.addresses.first().is_some_and(|own| hello.addresses.contains(own));
        // A floating address may be another node's, so the name has the first say.
        let named = self.nodes.get_key_value(&hello.name).filter(|(_, node)| is_it(node));
        named.or_else(|| self.nodes.iter().find(|(_, node)| is_it(node))).map(|(name, _)| name.clone())
    }

    pub fn learn_node(&mut self, name: &str, hello: &Hello) {
        let unregistered =
            || Node { addresses: hello.addresses.clone(), kubelet_port: KUBELET_PORT, ..Node::default() };
        let node = self.nodes.entry(name.to_owned()).or_insert_with(unregistered);
        if !hello.tunnel_addresses.is_empty() {
            node.tunnel_addresses.clone_from(&hello.tunnel_addresses);
        }
    }

    /// Without the API a pod has no name but its address, and a Service is what kube-proxy last knew of it.
    pub fn learn_workloads(&mut self, node: &str, survey: Survey) {
        for addresses in survey.pods {
            let Some(name) = addresses.first().map(IpAddr::to_string) else { continue };
            self.pods.insert(name, Pod { node: node.to_owned(), addresses, running: true, ..Pod::default() });
        }
        for (name, service) in survey.services {
            self.services.entry(name).or_insert(service);
        }
    }
}

fn full_name(reference: &Value) -> String {
    format!("{}/{}", text(reference, "/namespace"), text(reference, "/name"))
}

fn addresses<'a>(values: impl Iterator<Item = &'a Value>) -> Vec<IpAddr> {
    values.filter_map(|value| value.as_str()?.parse().ok()).collect()
}

fn port_number(value: &Value) -> Option<u16> {
    value.as_u64()?.try_into().ok().filter(|&number| number != 0)
}

fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    entries(object, "/status/conditions").find(|condition| condition["type"] == kind)
}

fn node(object: &Value) -> Node {
    let typed = |kind| entries(object, "/status/addresses").filter(move |entry| entry["type"] == kind);
    let has_label = |label| object["metadata"]["labels"].get(label).is_some();
    let annotations = &object["metadata"]["annotations"];
    let tunnels =
        annotations.as_object().into_iter().flatten().filter(|(key, _)| key.ends_with("TunnelAddr"));
    let arguments = NODE_ARGUMENTS.iter().find_map(|key| annotations[key].as_str());
    let arguments = arguments.and_then(|list| serde_json::from_str::<Vec<String>>(list).ok());
    let images = entries(object, "/status/images").flat_map(|image| entries(image, "/names"));
    Node {
        addresses: addresses(typed("InternalIP").chain(typed("ExternalIP")).map(|entry| &entry["address"])),
        tunnel_addresses: addresses(tunnels.map(|(_, address)| address)),
        kubelet_port: port_number(&object["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"])
            .unwrap_or(KUBELET_PORT),
        kubelet_version: text(object, "/status/nodeInfo/kubeletVersion").to_owned(),
        architecture: text(object, "/status/nodeInfo/architecture").to_owned(),
        windows: text(object, "/status/nodeInfo/operatingSystem") == "windows",
        not_ready: condition(object, "Ready").is_none_or(|ready| ready["status"] != "True"),
        control_plane: has_label("node-role.kubernetes.io/control-plane")
            || has_label("node-role.kubernetes.io/master"),
        images: images.filter_map(|name| name.as_str().map(str::to_owned)).collect(),
        settings: arguments.map(|words| {
            words.as_chunks().0.iter().map(|[flag, value]| (flag.clone(), value.clone())).collect()
        }),
    }
}

fn pod(object: &Value) -> Pod {
    let containers = || entries(object, "/spec/containers");
    let ports =
        containers().chain(entries(object, "/spec/initContainers")).flat_map(|it| entries(it, "/ports"));
    let image = |it: &Value| (text(it, "/image").to_owned(), it["securityContext"]["privileged"] == true);
    Pod {
        node: text(object, "/spec/nodeName").to_owned(),
        addresses: addresses(entries(object, "/status/podIPs").map(|entry| &entry["ip"])),
        host_network: object["spec"]["hostNetwork"] == true,
        running: text(object, "/status/phase") == "Running",
        ports: ports.filter_map(|port| named_port(port, "containerPort")).collect(),
        images: containers().map(image).collect(),
    }
}

fn named_port(port: &Value, number: &str) -> Option<NamedPort> {
    Some(NamedPort {
        name: text(port, "/name").to_owned(),
        number: port_number(&port[number])?,
        proto: match text(port, "/protocol") {
            "UDP" => Proto::UDP,
            "SCTP" => Proto::SCTP,
            _ => Proto::TCP,
        },
        app_protocol: text(port, "/appProtocol").to_owned(),
    })
}

fn service(object: &Value) -> Service {
    let balancers = entries(object, "/status/loadBalancer/ingress").map(|entry| &entry["ip"]);
    let port = |port: &Value| {
        let node_port = port_number(&port["nodePort"]);
        Some(ServicePort { port: named_port(port, "port")?, node_port, endpoints: Vec::new() })
    };
    Service {
        cluster_addresses: addresses(entries(object, "/spec/clusterIPs")),
        outer_addresses: addresses(entries(object, "/spec/externalIPs").chain(balancers)),
        ports: entries(object, "/spec/ports").filter_map(port).collect(),
        is_dns: text(object, "/metadata/labels/k8s-app") == "kube-dns",
        is_alias: text(object, "/spec/type") == "ExternalName",
        node_local: text(object, "/spec/internalTrafficPolicy") == "Local",
    }
}

fn called_service(reference: &Value) -> (String, u16) {
    (full_name(reference), port_number(&reference["port"]).unwrap_or(443))
}

fn api_service(object: &Value) -> Callee {
    let failing = condition(object, "Available").filter(|available| available["status"] != "True");
    Callee {
        name: text(object, "/metadata/name").to_owned(),
        service: object.pointer("/spec/service").map(called_service),
        unavailable: failing.map(|available| text(available, "/reason").to_owned()),
        ..Callee::default()
    }
}
