//! What a client outside the cluster can call: load balancers, node ports and hostPorts.

use std::net::SocketAddr;

use anyhow::{Result, ensure};

use super::Planner;
use super::ports::ServerPort;
use podpath_analysis::diagnose::check::{AppProtocol, Client, Defect, Destination, Expect, HttpCheck, Role};
use podpath_analysis::kubernetes::{Pod, PortRef, Service, ServiceFault, ServicePort};
use podpath_analysis::prose::list;

impl<'a> Planner<'a> {
    pub(super) fn service_from_here(
        &mut self,
        group: &str,
        service: &'a Service,
        wanted: Option<&PortRef>,
    ) -> Result<()> {
        let (label, ports) = (format!("svc/{}", service.name), self.wanted_ports(service, wanted)?);
        let is_exposed =
            !service.external_addresses.is_empty() || ports.iter().any(|port| port.node_port.is_some());
        ensure!(
            is_exposed || service.is_load_balancer,
            "{label} has no node port and no external address, so nothing outside can call it; leave --from here out"
        );
        for port in ports {
            let mut destinations = self.service_entries(service, port)?;
            self.apply_flags(&mut destinations);
            self.connect_from(&format!("{group}, from outside"), &Client::here(), &destinations)?;
            self.health_checks(service, port)?;
            // One connection reaches only one backend, and no policy stops a pod's own node.
            let mut backends = self.port_destinations(service, port, &[]);
            self.apply_flags(&mut backends);
            backends.retain(|it| it.node.as_deref().is_some_and(|node| self.can_run_on(node)));
            for backend in backends.into_iter().filter(|_| self.request.expect == Expect::Allowed) {
                let own_node = Client::host(backend.node.as_deref().unwrap_or_default());
                self.connect_from(
                    &format!("The backends of {label}, each from its own node"),
                    &own_node,
                    &[backend],
                )?;
            }
        }
        Ok(())
    }

    /// The load balancer's addresses, and the port on each node that should serve it.
    pub(super) fn service_entries(
        &mut self,
        service: &'a Service,
        port: &'a ServicePort,
    ) -> Result<Vec<Destination>> {
        let (label, app_protocol) = (format!("svc/{}", service.name), ServerPort::from(port).app_protocol());
        let mut addresses = service.external_addresses.clone();
        for hostname in &service.external_hostnames {
            let resolved = self.look_up(&Client::here(), hostname)?.and_then(Result::ok);
            addresses.extend(resolved.into_iter().flat_map(|it| &it.addresses));
        }
        let has_balancer = !addresses.is_empty() && service.is_load_balancer;
        if service.is_load_balancer
            && service.external_addresses.is_empty()
            && service.external_hostnames.is_empty()
        {
            self.plan.log.add_defect(Defect::of_service(&label, ServiceFault::without_address(service)));
        }
        let mut entries = Vec::new();
        for address in addresses {
            let node = self.objects.node_at(address);
            let entry = Destination::new(label.clone(), (address, port.port).into(), app_protocol, node);
            entries.push(Destination {
                role: if node.is_some() { Role::Server } else { Role::LoadBalancer },
                ..entry
            });
        }
        let nodes = self.serving_nodes(service, port);
        for node in nodes.into_iter().filter(|_| port.node_port.is_some()) {
            let entry = self.on_node(node, port.node_port.unwrap_or_default(), &label, app_protocol);
            let role = if has_balancer { Role::BehindLoadBalancer } else { Role::Server };
            entries.extend(entry.map(|entry| Destination { role, ..entry }));
        }
        self.watch_endpoints(service, port);
        self.watch_inner_addresses(&entries);
        Ok(entries)
    }

    /// Under `externalTrafficPolicy: Local`, a node without a backend drops the traffic by design.
    fn serving_nodes(&mut self, service: &'a Service, port: &'a ServicePort) -> Vec<&'a str> {
        let mut nodes = self.sample_nodes();
        self.plan.nodes.extend(nodes.iter().map(|&node| node.to_owned()));
        let own = self.nodes_with_backends(service, port);
        nodes.extend(self.sample_of(own.clone(), super::destinations::SAMPLED_ENDPOINTS));
        let (serving, idle): (Vec<_>, Vec<_>) = nodes
            .into_iter()
            .partition(|node| !service.external_local || own.is_empty() || own.contains(node));
        if !idle.is_empty() {
            self.note(format!(
                "svc/{} has externalTrafficPolicy: Local, so nodes without a backend ({}) drop its traffic by design. \
                 Whatever sends it to the nodes must leave those out.",
                service.name,
                list(&idle, 4)
            ));
        }
        serving
    }

    fn nodes_with_backends(&self, service: &'a Service, port: &'a ServicePort) -> Vec<&'a str> {
        let mut nodes: Vec<_> = self
            .objects
            .endpoints(&service.name, port)
            .filter(|it| it.ready)
            .filter_map(|it| it.node)
            .collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// A load balancer sends nothing to a node that does not answer 200 there.
    fn health_checks(&mut self, service: &'a Service, port: &'a ServicePort) -> Result<()> {
        let Some(health_port) =
            service.health_check_node_port.filter(|_| self.request.expect == Expect::Allowed)
        else {
            return Ok(());
        };
        let nodes =
            self.sample_of(self.nodes_with_backends(service, port), super::destinations::SAMPLED_ENDPOINTS);
        let check = |node: &str| {
            let destination = self.on_node(node, health_port, &format!("node/{node}"), AppProtocol::Http)?;
            let http = Some(HttpCheck { path: "/healthz".to_owned(), expected_status: Some(200) });
            Some(Destination { http, role: Role::BehindLoadBalancer, ..destination })
        };
        let checks: Vec<_> = nodes.into_iter().filter_map(check).collect();
        self.connect_from("The load balancer's health checks", &Client::here(), &checks)?;
        self.watch_inner_addresses(&checks);
        Ok(())
    }

    /// At the address by which outsiders know the node.
    fn on_node(&self, name: &str, port: u16, label: &str, app_protocol: AppProtocol) -> Option<Destination> {
        let node = self.objects.node(name)?;
        let address =
            node.external_address.filter(|_| self.is_from_here()).or(node.addresses.first().copied())?;
        Some(Destination::new(label.to_owned(), (address, port).into(), app_protocol, Some(name)))
    }

    /// A cloud's NAT translates a node's external address before the node sees it.
    pub(super) fn watch_inner_addresses(&mut self, destinations: &[Destination]) {
        for destination in destinations {
            let node = destination.node.as_deref().and_then(|name| self.objects.node(name));
            let behind_nat = node.filter(|node| node.external_address == Some(destination.address.ip()));
            let inner = behind_nat.and_then(|node| node.addresses.first());
            self.watched.extend(inner.map(|&address| SocketAddr::new(address, destination.address.port())));
        }
    }

    /// The pod's ports on its node. `is_wanted` gets the pod's own port, and the node's.
    pub(super) fn host_ports(
        &mut self,
        pod: &'a Pod,
        is_wanted: impl Fn(ServerPort<'_>, u16) -> bool,
    ) -> Vec<Destination> {
        let mut destinations = Vec::new();
        for port in &pod.ports {
            let (own, outer) =
                (ServerPort::from(port), if pod.host_network { port.container_port } else { port.host_port });
            if outer == 0 || !self.can_test(own) || !is_wanted(own, outer) {
                continue;
            }
            let node = pod.node.as_deref().unwrap_or_default();
            let entry = self.on_node(node, outer, &format!("pod/{}", pod.name), own.app_protocol());
            let role = if pod.host_network { Role::Server } else { Role::HostPort };
            destinations.extend(entry.map(|entry| Destination { role, ..entry }));
            self.watched.extend(pod.addresses.iter().map(|&address| SocketAddr::new(address, own.number)));
        }
        self.watch_inner_addresses(&destinations);
        destinations
    }

    /// Only that address: what is behind it is recorded, and can't be called from outside.
    pub(super) fn outside_address(&mut self, address: SocketAddr) -> Vec<Destination> {
        let (mut called, behind): (Vec<_>, Vec<_>) =
            self.address_destinations(address).into_iter().partition(|it| it.address == address);
        behind.iter().for_each(|backend| self.watch(backend));
        for destination in &mut called {
            destination.node =
                destination.node.take().or(self.objects.node_at(address.ip()).map(str::to_owned));
            if destination.node.is_none()
                && self.objects.services().any(|it| it.external_addresses.contains(&address.ip()))
            {
                destination.role = Role::LoadBalancer;
                let nodes = self.calling_nodes();
                self.plan.nodes.extend(nodes.into_iter().map(str::to_owned));
            }
        }
        self.watch_inner_addresses(&called);
        called
    }
}
