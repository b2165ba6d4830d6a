//! The connections behind each kind of target, and their real clients.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};

use super::Planner;
use super::clients::{Clients, pod_client};
use super::names::NamedServer;
use super::ports::ServerPort;
use crate::cluster::target::Target;
use podpath_analysis::diagnose::check::{
    AppProtocol, Client, Defect, Destination, Expect, HttpCheck, TlsCheck,
};
use podpath_analysis::kubernetes::{Name, Node, PortRef, Reference, Service};
use podpath_analysis::path::DNS_PORT;
use podpath_analysis::policy::reach::Reach;
use podpath_recording::Proto;

pub const METRICS_API: &str = "v1beta1.metrics.k8s.io";
pub const NO_DNS: &str = "No Service has the label k8s-app=kube-dns. Name yours as svc/NS/NAME:53.";

impl<'a> Planner<'a> {
    pub(super) fn target(&mut self) -> Result<()> {
        match &self.request.target {
            Some(target) => self.connections(target)?,
            None => self.watch_pods()?,
        }
        self.try_named_resolvers()
    }

    fn connections(&mut self, target: &Target) -> Result<()> {
        let (objects, group) = (self.objects, &target.to_string());
        match target {
            Target::Metrics => self.metrics(),
            Target::Dns => self.dns(objects.dns_service().context(NO_DNS)?),
            Target::Cluster => self.cluster(),
            Target::ApiService(name) => {
                let others = objects.api_services().map(|it| format!("apiservice/{}", it.name));
                let service = objects.api_service(name).with_context(|| self.no_such(group, others))?;
                ensure!(
                    service.server.is_some(),
                    "the API server serves {name} itself, with no network between"
                );
                self.api_service(service).map(drop)
            }
            Target::Webhook(name) => {
                let configurations = objects.webhook_configurations().map(|it| &it.name);
                let others = self.webhooks(None).into_iter().map(|it| &it.name).chain(configurations);
                let webhooks = self.webhooks(Some(name));
                ensure!(
                    !webhooks.is_empty(),
                    self.no_such(group, others.map(|name| format!("webhook/{name}")))
                );
                webhooks.into_iter().try_for_each(|webhook| self.webhook(webhook))
            }
            Target::Pods(reference, port) => self.pods_target(group, reference, port.as_ref()),
            Target::Service(name, port) => self.service_target(group, name, port.as_ref()),
            Target::Ingress(name) => self.ingress(name),
            Target::Node(name, port) => {
                let node = self.node(name)?;
                let address = node
                    .addresses
                    .first()
                    .with_context(|| format!("{name} has no address; name an ADDR:PORT"))?;
                self.address_target(group, SocketAddr::new(*address, *port))
            }
            Target::Address(address) => self.address_target(group, *address),
            Target::Host(host, port) => self.host_target(group, host, *port),
            Target::Url(url) => {
                let server = NamedServer::of_url(url, self.request.expect_status, self.given_trust());
                self.named_target(group, &server)
            }
        }
    }

    /// All the traffic of the named pods.
    fn watch_pods(&mut self) -> Result<()> {
        let clients = self.named_clients()?;
        let names: Vec<&str> = clients.iter().map(Client::name).collect();
        self.plan.log.target = format!("calls of {}", podpath_analysis::prose::list(&names, 2));
        for client in &clients {
            let mut addresses = client.addresses.clone();
            if addresses.is_empty() {
                self.note(format!(
                    "{} is on the host network, so all that {} calls counts.",
                    client.name(),
                    client.node
                ));
                let node = self.node(&client.node)?;
                addresses.extend(node.addresses.iter().chain(&node.tunnel_addresses));
            }
            self.watched.extend(addresses.into_iter().map(|address| SocketAddr::new(address, 0)));
            self.plan.nodes.insert(client.node.clone());
        }
        Ok(())
    }

    /// Adds what `--expect-status` and `--cacert` demand.
    pub(super) fn apply_flags(&mut self, destinations: &mut [Destination]) {
        for destination in destinations.iter_mut().filter(|it| it.app_protocol.proto() == Proto::TCP) {
            if let (expected_status @ Some(_), None) = (self.request.expect_status, &destination.http) {
                destination.http = Some(HttpCheck { path: "/".to_owned(), expected_status });
                destination.app_protocol =
                    if destination.app_protocol.has_tls() { AppProtocol::Https } else { AppProtocol::Http };
            }
            if let Some(trust) = self.given_trust() {
                destination.tls.trust = trust;
            }
        }
    }

    fn service_target(&mut self, group: &str, name: &Name, wanted: Option<&PortRef>) -> Result<()> {
        let service = self.service(name)?;
        if let Some(external) = &service.external_name {
            let declared =
                service.ports.iter().find(|it| wanted.is_none_or(|wanted| wanted.is(it.port, &it.name)));
            let given = if let Some(&PortRef::Number(number)) = wanted { Some(number) } else { None };
            let port = given.or(declared.map(|it| it.port));
            let port = port.with_context(|| {
                format!("svc/{name} is an ExternalName for {external}; give its port, as in svc/{name}:443")
            })?;
            self.note(format!("svc/{name} is an ExternalName for {external}."));
            let host = if self.is_from_inside() {
                format!("{}.{}.svc", name.name, name.namespace)
            } else {
                external.clone()
            };
            return self.named_target(group, &NamedServer::new(&host, port));
        }
        if self.is_from_here() {
            self.service_from_here(group, service, wanted)?;
        }
        if !self.is_from_inside() {
            return Ok(());
        }
        for port in self.wanted_ports(service, wanted)? {
            let mut destinations = self.cluster_destinations(service, port);
            self.apply_flags(&mut destinations);
            self.connect_as_allowed(group, &destinations)?;
            if (port.node_port.is_some() || !service.external_addresses.is_empty()) && !self.is_from_here() {
                self.skip(format!(
                    "svc/{name} from outside, at its load balancer and node ports (--from here)"
                ));
            }
        }
        Ok(())
    }

    fn pods_target(&mut self, group: &str, reference: &Reference, wanted: Option<&PortRef>) -> Result<()> {
        let pods = self.pods(reference)?;
        if self.is_from_here() {
            let is_wanted = |port: ServerPort<'_>, outer| {
                wanted.is_none_or(|it| it.is(port.number, port.name) || it.is(outer, ""))
            };
            let mut destinations: Vec<_> =
                pods.iter().flat_map(|pod| self.host_ports(pod, is_wanted)).collect();
            ensure!(
                !destinations.is_empty(),
                "{group} has no such hostPort, so nothing outside can call it; check its Service or Ingress, or its ADDR:PORT"
            );
            self.apply_flags(&mut destinations);
            self.connect_from(&format!("{group}, from outside"), &Client::here(), &destinations)?;
        }
        if self.is_from_inside() {
            for mut destinations in self.pod_destinations(reference, &pods, wanted)? {
                self.apply_flags(&mut destinations);
                self.connect_as_allowed(group, &destinations)?;
            }
        }
        Ok(())
    }

    fn address_target(&mut self, group: &str, address: SocketAddr) -> Result<()> {
        if self.is_from_here() {
            let mut destinations = self.outside_address(address);
            self.apply_flags(&mut destinations);
            self.connect_from(group, &Client::here(), &destinations)?;
        }
        if !self.is_from_inside() {
            return Ok(());
        }
        let mut destinations = self.address_destinations(address);
        self.apply_flags(&mut destinations);
        self.connect(group, Clients::Nodes, &destinations)
    }

    /// Without a URL it is not known that the client verifies the name, unless `--cacert` says so.
    fn host_target(&mut self, group: &str, host: &str, port: u16) -> Result<()> {
        let hosts = Vec::from_iter(self.request.cacert.as_ref().map(|_| host.to_owned()));
        self.named_target(
            group,
            &NamedServer { tls: TlsCheck { hosts, ..TlsCheck::default() }, ..NamedServer::new(host, port) },
        )
    }

    fn metrics(&mut self) -> Result<()> {
        let objects = self.objects;
        let by_name =
            objects.services_in("kube-system").find(|service| service.name.name.contains("metrics-server"));
        let destinations = match (objects.api_service(METRICS_API), by_name) {
            (Some(registered), _) => self.api_service(registered)?,
            (None, Some(service)) => {
                if self.view.from_api {
                    let why = "It is not registered, so the API server never calls metrics-server.";
                    self.plan.log.add_defect(Defect::new(format!("apiservice/{METRICS_API}"), why));
                }
                let mut destinations = self.service_destinations(&service.name, None)?;
                destinations.iter_mut().for_each(|destination| destination.app_protocol = AppProtocol::Tls);
                self.called_by_api_server("API server → metrics-server", destinations)?
            }
            (None, None) => bail!(self.no_such(&format!("apiservice/{METRICS_API}"), [])),
        };
        self.scrapes(&destinations)
    }

    /// From the metrics-server pods at these addresses to the kubelets.
    pub(super) fn scrapes(&mut self, servers: &[Destination]) -> Result<()> {
        let pod = |destination: &Destination| {
            let of_endpoint = self.endpoint_pods.get(&destination.address).copied();
            self.pod(of_endpoint.or_else(|| Some(&self.objects.pod_at(destination.address.ip())?.name))?).ok()
        };
        let scrapers: Vec<_> = servers.iter().filter_map(pod).collect();
        if scrapers.is_empty() {
            self.skip("metrics-server's connections to the kubelets: no pod of it was found");
        }
        for scraper in scrapers {
            let nodes = self.kubelet_nodes();
            let kubelet =
                |node: &&Node| self.kubelet_destination(node, self.scraper_to_kubelet(scraper, node));
            let kubelets: Vec<_> = nodes.iter().filter_map(kubelet).collect();
            self.connect_from("metrics-server → kubelets", &pod_client(scraper), &kubelets)?;
        }
        Ok(())
    }

    /// The sample, and the nodes that are in the plan anyway.
    pub(super) fn kubelet_nodes(&mut self) -> Vec<&'a Node> {
        let sample = self.sample_nodes();
        let others = self.plan.nodes.iter().map(String::as_str).filter(|name| !sample.contains(name));
        sample.iter().copied().chain(others).filter_map(|name| self.objects.node(name)).collect()
    }

    /// The Service and its pods; and on each node, one pod's own resolver, which may be a cache in front of them.
    pub(super) fn dns(&mut self, service: &'a Service) -> Result<()> {
        let mut frontend = None;
        for port in self.wanted_ports(service, Some(&PortRef::Number(DNS_PORT)))? {
            let destinations = self.cluster_destinations(service, port);
            frontend =
                frontend.or(destinations.iter().find(|it| it.app_protocol == AppProtocol::Dns).cloned());
            self.connect_as_allowed("DNS", &destinations)?;
        }
        let request = self.request;
        let may_ask = request.from.is_empty() && !request.passive && request.expect == Expect::Allowed;
        let Some(frontend) = frontend.filter(|_| may_ask) else { return Ok(()) };
        let nodes = self.calling_nodes();
        for pods in self.candidate_pods(&nodes).into_values() {
            let mut clients = pods.into_iter().filter(|pod| pod.uses_cluster_dns).map(pod_client);
            if let Some(client) = clients.find(|client| self.reach(client, &frontend) == Reach::Allowed) {
                self.try_resolver(&client)?;
            }
        }
        Ok(())
    }
}
