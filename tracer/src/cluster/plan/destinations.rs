//! The addresses behind a Service, a pod or a node, each with its port's application protocol.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use podpath_analysis::diagnose::check::{AppProtocol, Defect, Destination};
use podpath_analysis::kubernetes::{Endpoint, Name, Service, ServicePort};
use podpath_recording::Proto;

use super::Planner;
use super::ports::{self, ServerPort};
use crate::cluster::target::PortRef;

const SAMPLED_ENDPOINTS: usize = 10;

pub fn destination(
    name: String,
    address: SocketAddr,
    app_protocol: AppProtocol,
    node: Option<&str>,
) -> Destination {
    Destination { name, address, app_protocol, node: node.map(str::to_owned), question: None }
}

impl<'a> Planner<'a> {
    /// A port that no object declares. DNS uses both transports.
    fn undeclared(&self, number: u16) -> Vec<ServerPort<'a>> {
        let protos = match (self.request.proto, number) {
            (Some(proto), _) => vec![proto],
            (None, 53) => vec![Proto::UDP, Proto::TCP],
            (None, _) => vec![Proto::TCP],
        };
        protos.into_iter().map(|proto| ServerPort::unnamed(number, proto)).collect()
    }

    fn can_test(&self, port: ServerPort<'_>) -> bool {
        port.proto != Proto::SCTP && self.request.proto.is_none_or(|proto| proto == port.proto)
    }

    fn is_wanted(&mut self, owner: &str, port: ServerPort<'_>, wanted: Option<&PortRef>) -> bool {
        if wanted.is_some_and(|wanted| !wanted.is(port.number, port.name)) {
            return false;
        }
        if !self.can_test(port) {
            self.skip(format!("{} port {} of {owner}", port.proto.to_string().to_uppercase(), port.number));
        }
        self.can_test(port)
    }

    /// The Service's own addresses, and then each backend's: one connection through it would reach only one.
    pub(super) fn service_destinations(
        &mut self,
        name: &Name,
        wanted: Option<&PortRef>,
    ) -> Result<Vec<Destination>> {
        let service = self.objects.service(name).with_context(|| self.no_such("Service", name))?;
        let label = format!("svc/{name}");
        ensure!(
            !service.is_external_name,
            "{label} is an ExternalName, with no address in the cluster; name an ADDR:PORT"
        );
        let ports: Vec<_> =
            service.ports.iter().filter(|&port| self.is_wanted(&label, port.into(), wanted)).collect();
        ensure!(!ports.is_empty(), "{label} has no such port; it has {}", ports::describe(&service.ports));

        let mut destinations = Vec::new();
        for port in ports {
            if service.node_local {
                self.skip(format!(
                    "the address of {label}, which leads only to a backend on the client's node"
                ));
            }
            let addresses = service.cluster_addresses.iter().filter(|_| !service.node_local);
            let frontends: Vec<_> = addresses.map(|&address| SocketAddr::new(address, port.port)).collect();
            if frontends.is_empty() && self.endpoints(service, port).is_empty() {
                let why = format!("It has no endpoint for port {}.", port.port);
                self.log.defects.push(Defect { target: label.clone(), why });
            }
            if port.node_port.is_some() || !service.external_addresses.is_empty() {
                self.skip(format!(
                    "the node ports and external addresses of {label} (name one as ADDR:PORT)"
                ));
            }
            destinations.extend(self.port_destinations(service, port, &frontends));
        }
        Ok(destinations)
    }

    /// Each address once: an endpoint may be in two slices while it moves between them.
    fn endpoints(&self, service: &'a Service, port: &'a ServicePort) -> Vec<Endpoint<'a>> {
        let mut endpoints: Vec<_> = self.objects.endpoints(&service.name, port).collect();
        endpoints.retain(|endpoint| !endpoint.is_draining());
        endpoints.sort();
        endpoints.dedup_by_key(|endpoint| endpoint.socket_address());
        endpoints
    }

    fn sample_endpoints(&mut self, service: &'a Service, port: &'a ServicePort) -> Vec<Endpoint<'a>> {
        let all = self.endpoints(service, port);
        let sample = self.sample_of(all.clone(), SAMPLED_ENDPOINTS);
        if sample.len() < all.len() {
            let (left_out, total, name) = (all.len() - sample.len(), all.len(), &service.name);
            self.skip(format!("{left_out} of the {total} endpoints of svc/{name} (--all-nodes uses all)"));
            // The Service may choose any of them.
            self.watched.extend(all.iter().map(Endpoint::socket_address));
        }
        sample
    }

    fn port_destinations(
        &mut self,
        service: &'a Service,
        port: &'a ServicePort,
        frontends: &[SocketAddr],
    ) -> Vec<Destination> {
        let app_protocol = ServerPort::from(port).app_protocol();
        let label = format!("svc/{}", service.name);
        let mut destinations: Vec<_> = frontends
            .iter()
            .map(|&address| destination(label.clone(), address, app_protocol, None))
            .collect();
        for endpoint in self.sample_endpoints(service, port) {
            destinations.push(self.endpoint_destination(endpoint, app_protocol));
        }
        if service.is_dns && matches!(app_protocol, AppProtocol::Dns | AppProtocol::DnsOverTcp) {
            let question = self.dns_question();
            self.skip(format!("names other than {question} (--dns-name)"));
            destinations.iter_mut().for_each(|destination| destination.question = Some(question.clone()));
        }
        destinations
    }

    fn dns_question(&self) -> String {
        let configured = self.objects.nodes().find_map(|node| node.args.as_ref()?.cluster_domain.as_deref());
        let domain = configured.unwrap_or("cluster.local");
        self.request.dns_name.clone().unwrap_or_else(|| format!("kubernetes.default.svc.{domain}"))
    }

    fn endpoint_destination(&mut self, endpoint: Endpoint<'a>, app_protocol: AppProtocol) -> Destination {
        let mut destination = self.named_destination(endpoint.socket_address(), app_protocol);
        if let Some(pod) = endpoint.pod {
            destination.name = format!("pod/{pod}");
            self.endpoint_pods.insert(destination.address, pod);
        }
        if !endpoint.ready {
            destination.name += " (not ready)";
        }
        destination.node = endpoint.node.map(str::to_owned).or(destination.node);
        destination
    }

    /// Under the name of whichever node or pod has the address.
    fn named_destination(&self, address: SocketAddr, app_protocol: AppProtocol) -> Destination {
        if let Some(node) = self.objects.node_at(address.ip()) {
            return destination(format!("node/{node}"), address, app_protocol, Some(node));
        }
        let pod = self.objects.pod_at(address.ip());
        let name = pod.filter(|_| self.from_api).map(|pod| format!("pod/{}", pod.name));
        destination(name.unwrap_or_default(), address, app_protocol, pod.and_then(|pod| pod.node.as_deref()))
    }

    pub(super) fn pod_destinations(
        &mut self,
        name: &Name,
        wanted: Option<&PortRef>,
    ) -> Result<Vec<Destination>> {
        let (pod, label) = (self.pod(name)?, format!("pod/{name}"));
        let declared = pod.ports.iter().map(ServerPort::from);
        let declared: Vec<_> = declared.filter(|&port| self.is_wanted(&label, port, wanted)).collect();
        let ports = match wanted {
            _ if !declared.is_empty() => declared,
            Some(&PortRef::Number(number)) => self.undeclared(number),
            _ => bail!(
                "name a port number, as in {label}:8080; the pod declares {}",
                ports::describe(&pod.ports)
            ),
        };
        let mut destinations = Vec::new();
        for port in ports {
            for &address in &pod.addresses {
                let address = SocketAddr::new(address, port.number);
                destinations.push(destination(
                    label.clone(),
                    address,
                    port.app_protocol(),
                    pod.node.as_deref(),
                ));
            }
        }
        Ok(destinations)
    }

    /// Where the address and port are a Service's, its backends too.
    pub(super) fn address_destinations(&mut self, address: SocketAddr) -> Vec<Destination> {
        let through_service = self.frontend_destinations(address);
        if !through_service.is_empty() {
            return through_service;
        }
        let declared = self.objects.pod_at(address.ip()).into_iter().flat_map(|pod| &pod.ports);
        let mut ports: Vec<_> = declared.map(ServerPort::from).collect();
        ports.retain(|&port| port.number == address.port() && self.can_test(port));
        if ports.is_empty() {
            ports = self.undeclared(address.port());
        }
        ports.iter().map(|port| self.named_destination(address, port.app_protocol())).collect()
    }

    /// Empty unless this is a Service's address and port, or a node port.
    fn frontend_destinations(&mut self, address: SocketAddr) -> Vec<Destination> {
        let objects = self.objects;
        let node = objects.node_at(address.ip());
        let mut destinations = Vec::new();
        for service in objects.services() {
            let has_address = service.addresses().any(|own| own == address.ip());
            for port in &service.ports {
                let is_node_port = node.is_some() && port.node_port == Some(address.port());
                let is_frontend = is_node_port || has_address && port.port == address.port();
                if is_frontend && self.is_wanted(&format!("svc/{}", service.name), port.into(), None) {
                    destinations.extend(self.port_destinations(service, port, &[address]));
                    self.nodes.extend(node.map(str::to_owned));
                }
            }
        }
        destinations
    }

    pub(super) fn kubelet_destination(&self, name: &str) -> Option<Destination> {
        let node = self.objects.node(name)?;
        let address = SocketAddr::new(*node.addresses.first()?, node.kubelet_port());
        Some(destination(format!("node/{name}"), address, AppProtocol::Tls, Some(name)))
    }
}
