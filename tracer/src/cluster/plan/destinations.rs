//! The addresses behind a Service, a pod or a node, each with its port's application protocol.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use podpath_analysis::diagnose::check::{AppProtocol, Defect, Destination, Role, TlsCheck};
use podpath_analysis::kubernetes::{
    Endpoint, Name, Node, Pod, PortRef, Reference, Service, ServiceFault, ServicePort, Workload,
};
use podpath_recording::Proto;

use super::Planner;
use super::ports::{self, ServerPort};

pub const SAMPLED_ENDPOINTS: usize = 10;

/// The error may end on a question, which suggests another name.
pub fn leads_nowhere(lead: &str, service: &Name, port: &PortRef, error: &anyhow::Error) -> String {
    let error = error.to_string();
    format!("{lead} svc/{service}:{port}, but {error}{}", if error.ends_with('?') { "" } else { "." })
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

    pub(super) fn can_test(&self, port: ServerPort<'_>) -> bool {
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

    pub(super) fn service(&self, name: &Name) -> Result<&'a Service> {
        self.objects.service(name).with_context(|| self.not_found(&Reference::Service(name.clone())))
    }

    /// Never empty.
    pub(super) fn wanted_ports(
        &mut self,
        service: &'a Service,
        wanted: Option<&PortRef>,
    ) -> Result<Vec<&'a ServicePort>> {
        let label = format!("svc/{}", service.name);
        let ports: Vec<_> =
            service.ports.iter().filter(|&port| self.is_wanted(&label, port.into(), wanted)).collect();
        ensure!(!ports.is_empty(), "{label} has no such port; it has {}", ports::describe(&service.ports));
        Ok(ports)
    }

    pub(super) fn service_destinations(
        &mut self,
        name: &Name,
        wanted: Option<&PortRef>,
    ) -> Result<Vec<Destination>> {
        let service = self.service(name)?;
        let ports = self.wanted_ports(service, wanted)?;
        Ok(ports.into_iter().flat_map(|port| self.cluster_destinations(service, port)).collect())
    }

    /// The Service's own addresses, and then each backend's: one connection through it would reach only one.
    pub(super) fn cluster_destinations(
        &mut self,
        service: &'a Service,
        port: &'a ServicePort,
    ) -> Vec<Destination> {
        if service.node_local {
            self.skip(format!(
                "the address of svc/{}, which leads only to a backend on the client's node",
                service.name
            ));
        }
        let addresses = service.cluster_addresses.iter().filter(|_| !service.node_local);
        let frontends: Vec<_> = addresses.map(|&address| SocketAddr::new(address, port.port)).collect();
        self.port_destinations(service, port, &frontends)
    }

    fn note_faults(&mut self, service: &Service, port: &ServicePort) {
        let fault =
            ServiceFault::without_endpoints(self.objects, service, port).filter(|_| self.view.from_api);
        fault
            .into_iter()
            .for_each(|it| self.plan.log.add_defect(Defect::of_service(format!("svc/{}", service.name), it)));
    }

    /// Records where a Service's address may lead, without connecting there.
    pub(super) fn watch_backends(&mut self, address: SocketAddr, proto: Proto) {
        let Some(service) = self.objects.service_at(address.ip(), address.port(), proto) else { return };
        let ports =
            service.ports.iter().filter(|port| port.protocol.0 == proto && port.port == address.port());
        ports.for_each(|port| self.watch_endpoints(service, port));
    }

    pub(super) fn watch_endpoints(&mut self, service: &'a Service, port: &'a ServicePort) {
        let all = self.endpoints(service, port);
        self.watched.extend(all.iter().map(Endpoint::socket_address));
        let sample = self.sample_of(all, SAMPLED_ENDPOINTS);
        self.plan.nodes.extend(sample.iter().filter_map(|endpoint| endpoint.node.map(str::to_owned)));
    }

    /// Each address once: an endpoint may be in two slices while it moves between them.
    fn endpoints(&self, service: &'a Service, port: &'a ServicePort) -> Vec<Endpoint<'a>> {
        let mut endpoints: Vec<_> = self.objects.endpoints(&service.name, port).collect();
        endpoints.retain(|endpoint| !endpoint.is_draining());
        endpoints.sort();
        endpoints.dedup_by_key(|endpoint| endpoint.socket_address());
        endpoints
    }

    pub(super) fn port_destinations(
        &mut self,
        service: &'a Service,
        port: &'a ServicePort,
        frontends: &[SocketAddr],
    ) -> Vec<Destination> {
        self.note_faults(service, port);
        // The Service may choose any of them.
        self.watch_endpoints(service, port);
        let app_protocol = ServerPort::from(port).app_protocol();
        let label = format!("svc/{}", service.name);
        let mut destinations: Vec<_> = frontends
            .iter()
            .map(|&address| Destination::new(label.clone(), address, app_protocol, None))
            .collect();
        for endpoint in self.told_sample_of(
            self.endpoints(service, port),
            SAMPLED_ENDPOINTS,
            &format!("endpoints of {label}"),
        ) {
            let destination = self.endpoint_destination(endpoint, app_protocol);
            // A client of a name or a route never gets to a pod that is not ready.
            destinations.extend((endpoint.ready || !self.plan.log.by_name).then_some(destination));
        }
        if app_protocol.has_tls() {
            let host = format!("{}.{}.svc", service.name.name, service.name.namespace);
            destinations.iter_mut().for_each(|destination| destination.host = Some(host.clone()));
        }
        if service.is_dns && matches!(app_protocol, AppProtocol::Dns | AppProtocol::DnsOverTcp) {
            let question = self.dns_question();
            self.skip(format!("names other than {question} (--dns-name)"));
            destinations.iter_mut().for_each(|destination| destination.question = Some(question.clone()));
        }
        destinations
    }

    pub(super) fn cluster_domain(&self) -> &'a str {
        let configured = self.objects.nodes().find_map(|node| node.args.as_ref()?.cluster_domain.as_deref());
        configured.unwrap_or("cluster.local")
    }

    fn dns_question(&self) -> String {
        let given = self.request.dns_name.as_ref().map(|name| name.trim_end_matches('.').to_owned());
        given.unwrap_or_else(|| format!("kubernetes.default.svc.{}", self.cluster_domain()))
    }

    fn endpoint_destination(&mut self, endpoint: Endpoint<'a>, app_protocol: AppProtocol) -> Destination {
        let mut destination = self.named_destination(endpoint.socket_address(), app_protocol);
        if let Some(pod) = endpoint.pod {
            destination.name = format!("pod/{pod}");
            self.endpoint_pods.insert(destination.address, pod);
        }
        if !endpoint.ready {
            destination.name += " (not ready)";
            let pod = endpoint.pod.and_then(|name| self.objects.pod(name));
            if let Some((pod, why)) = pod.and_then(|pod| Some((pod, pod.not_ready.as_ref()?))) {
                self.note(format!(
                    "The pod {} is not ready, and gets no traffic from its Service. It {why}.",
                    pod.name
                ));
            }
        }
        destination.node = endpoint.node.map(str::to_owned).or(destination.node);
        destination
    }

    /// Under the name of whichever node or pod has the address.
    fn named_destination(&self, address: SocketAddr, app_protocol: AppProtocol) -> Destination {
        if let Some(node) = self.objects.node_at(address.ip()) {
            let kubelet = self.objects.node(node).filter(|it| it.kubelet_port() == address.port());
            let tls = kubelet.map(|it| self.api_server_to_kubelet(it)).unwrap_or_default();
            return Destination {
                tls,
                ..Destination::new(format!("node/{node}"), address, app_protocol, Some(node))
            };
        }
        let pod = self.objects.pod_at(address.ip());
        let name = pod.filter(|_| self.view.from_api).map(|pod| format!("pod/{}", pod.name));
        Destination::new(
            name.unwrap_or_default(),
            address,
            app_protocol,
            pod.and_then(|pod| pod.node.as_deref()),
        )
    }

    /// One list for each workload and port.
    pub(super) fn pod_destinations(
        &mut self,
        reference: &Reference,
        pods: &[&'a Pod],
        wanted: Option<&PortRef>,
    ) -> Result<Vec<Vec<Destination>>> {
        // Of a namespace's pods, only those that declare the port are meant, if any do.
        let declares = |pod: &&Pod| {
            pod.ports.iter().any(|it| wanted.is_some_and(|wanted| wanted.is(it.container_port, &it.name)))
        };
        let is_declared = pods.iter().any(declares);
        let mut by_port: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for pod in pods {
            let label = format!("pod/{}", pod.name);
            let declared = pod.ports.iter().map(ServerPort::from);
            let mut ports: Vec<_> = declared.filter(|&port| self.is_wanted(&label, port, wanted)).collect();
            if let (true, Some(&PortRef::Number(number))) =
                (ports.is_empty() && (!is_declared || declares(pod)), wanted)
            {
                ports = self.undeclared(number);
            }
            for port in ports {
                let at = |&address| {
                    Destination::new(
                        label.clone(),
                        SocketAddr::new(address, port.number),
                        port.app_protocol(),
                        pod.node.as_deref(),
                    )
                };
                by_port
                    .entry((Workload::of(pod), port.number, port.proto))
                    .or_default()
                    .extend(pod.addresses.iter().map(at));
            }
        }
        let declared = pods.first().map(|pod| ports::describe(&pod.ports)).unwrap_or_default();
        ensure!(
            !by_port.is_empty(),
            "name a port number, as in {reference}:8080; the pod declares {declared}"
        );
        Ok(by_port.into_values().collect())
    }

    /// Where the address and port are a Service's, its backends too.
    pub(super) fn address_destinations(&mut self, address: SocketAddr) -> Vec<Destination> {
        let through_service = self.frontend_destinations(address);
        if !through_service.is_empty() {
            return through_service;
        }
        let node = self.objects.node_at(address.ip());
        let on_node = self
            .objects
            .pods()
            .filter(|pod| node.is_some() && pod.node.as_deref() == node && !pod.host_network);
        let through_host_port: Vec<_> =
            on_node.flat_map(|pod| self.host_ports(pod, |_, outer| outer == address.port())).collect();
        if !through_host_port.is_empty() {
            return through_host_port
                .into_iter()
                .map(|it| Destination { address, role: Role::HostPort, ..it })
                .collect();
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
                    self.plan.nodes.extend(node.map(str::to_owned));
                }
            }
        }
        destinations
    }

    pub(super) fn kubelet_destination(&self, node: &Node, tls: TlsCheck) -> Option<Destination> {
        let (name, address) = (&node.name, SocketAddr::new(*node.addresses.first()?, node.kubelet_port()));
        Some(Destination {
            tls,
            ..Destination::new(format!("node/{name}"), address, AppProtocol::Tls, Some(name))
        })
    }
}
