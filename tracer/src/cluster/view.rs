//! What a check knows of the cluster: the API server's objects, and what the nodes tell of themselves.

use std::collections::BTreeMap;
use std::net::IpAddr;

use podpath_analysis::kubernetes::{
    Backend, EndpointSlice, Name, Node, Object, Objects, Phase, Pod, Protocol, Service, ServicePort,
};

use super::connect::resolver::Resolution;
use super::protocol::{Hello, Lookup, ProxiedPort, Workloads};

#[derive(Debug, Default)]
pub struct ClusterView {
    pub objects: Objects,
    /// Without the API server, a pod's name is its address, and a Service is what kube-proxy last knew of it.
    pub from_api: bool,
    /// The cluster's own authorities, in PEM.
    pub authorities: Option<String>,
    /// What the clients' resolvers gave, or why one could not be asked.
    pub resolutions: BTreeMap<Lookup, Result<Resolution, String>>,
}

impl ClusterView {
    pub fn from_api(objects: impl IntoIterator<Item = Object>) -> Self {
        let mut view = Self { from_api: true, ..Self::default() };
        view.objects.extend(objects);
        view
    }

    /// The name of a host's Node object, which may differ from its hostname.
    pub fn registered_name(&self, hello: &Hello) -> Option<String> {
        let is_host = |node: &&Node| node.addresses.first().is_some_and(|own| hello.addresses.contains(own));
        // A floating address may be another node's, so the name is tried first.
        let named = self.objects.node(&hello.name).filter(is_host);
        named.or_else(|| self.objects.nodes().find(is_host)).map(|node| node.name.clone())
    }

    /// Adds the hosts that are not registered. A node's own tunnel addresses replace the annotated ones.
    pub fn add_nodes<'a>(&mut self, hosts: impl IntoIterator<Item = (&'a str, &'a Hello)>) {
        let mut nodes = Vec::new();
        for (name, hello) in hosts {
            let unregistered =
                || Node { name: name.to_owned(), addresses: hello.addresses.clone(), ..Node::default() };
            let mut node = self.objects.node(name).cloned().unwrap_or_else(unregistered);
            if !hello.tunnel_addresses.is_empty() {
                node.tunnel_addresses.clone_from(&hello.tunnel_addresses);
            }
            nodes.push(Object::Node(node));
        }
        self.objects.extend(nodes);
    }

    /// Every node has rules for every Service, so the first node to name a Service describes it.
    pub fn add_workloads(&mut self, node: &str, workloads: Workloads) {
        let mut added: Vec<_> =
            workloads.pods.into_iter().filter_map(|addresses| unnamed_pod(node, addresses)).collect();
        let mut by_service: BTreeMap<Name, Vec<ProxiedPort>> = BTreeMap::new();
        for port in workloads.service_ports {
            by_service.entry(Name::new(&port.namespace, &port.service)).or_default().push(port);
        }
        by_service.retain(|name, _| self.objects.service(name).is_none());
        added.extend(by_service.into_iter().flat_map(|(name, ports)| proxied_service(name, &ports)));
        self.objects.extend(added);
    }
}

fn unnamed_pod(node: &str, addresses: Vec<IpAddr>) -> Option<Object> {
    let name = Name::new("", &addresses.first()?.to_string());
    Some(Object::Pod(Pod {
        name,
        node: Some(node.to_owned()),
        addresses,
        phase: Phase::Running,
        ..Pod::default()
    }))
}

/// The Service, and an EndpointSlice for each backend, since each may have a port number of its own.
fn proxied_service(name: Name, proxied_ports: &[ProxiedPort]) -> Vec<Object> {
    let mut service = Service { name, ..Service::default() };
    let Name { namespace, name } = service.name.clone();
    // Labels never reach a node.
    let is_named_dns = name.contains("dns") && !name.ends_with("upstream");
    let mut objects = Vec::new();
    for proxied in proxied_ports {
        let port = ServicePort {
            name: proxied.port_name.clone(),
            protocol: Protocol(proxied.proto),
            port: proxied.address.port(),
            ..ServicePort::default()
        };
        for backend in &proxied.backends {
            objects.push(Object::EndpointSlice(EndpointSlice {
                name: Name::new(&namespace, &format!("{name}/{}", objects.len())),
                service: name.clone(),
                ports: vec![ServicePort { port: backend.port(), ..port.clone() }],
                backends: vec![Backend {
                    address: backend.ip(),
                    ready: true,
                    terminating: false,
                    pod: None,
                    node: None,
                }],
            }));
        }
        service.is_dns |= is_named_dns && port.port == 53;
        if !service.cluster_addresses.contains(&proxied.address.ip()) {
            service.cluster_addresses.push(proxied.address.ip());
        }
        if !service.ports.contains(&port) {
            service.ports.push(port);
        }
    }
    objects.push(Object::Service(service));
    objects
}
