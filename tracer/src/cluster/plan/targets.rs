//! The connections behind each kind of target, and their real clients.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::destinations::destination;
use super::{Clients, Planner};
use crate::cluster::target::{PortRef, Target};
use podpath_analysis::diagnose::check::{AppProtocol, Client, Defect, Destination};
use podpath_analysis::kubernetes::{ApiService, ExtensionServer, Name, Webhook};

const SYSTEM: &str = "kube-system";
const METRICS_API: &str = "v1beta1.metrics.k8s.io";
/// How many other nodes each node tries its tunnel to. Up to one more than this, every pair is tried.
const TUNNEL_PEERS: usize = 15;

/// How the API server connects to kubelets and pods.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Egress {
    Direct,
    /// Kubelets through their node's tunnel to the server's supervisor port, and pods directly.
    Agent(u16),
    /// Both through the tunnel.
    Tunnelled(u16),
}

impl<'a> Planner<'a> {
    pub(super) fn target(&mut self) -> Result<()> {
        let request = self.request;
        let destinations = match &request.target {
            Target::Metrics => return self.metrics(),
            Target::Dns => return self.dns(self.dns_service().context(NO_DNS)?),
            Target::Cluster => return self.cluster(),
            Target::ApiService(name) => {
                let service =
                    self.objects.api_service(name).with_context(|| self.no_such("APIService", name))?;
                ensure!(
                    service.server.is_some(),
                    "the API server serves {name} itself, with no network between"
                );
                return self.api_service(service).map(drop);
            }
            Target::Webhook(name) => {
                let webhooks = self.webhooks(Some(name));
                ensure!(!webhooks.is_empty(), self.no_such("webhook or webhook configuration", name));
                return webhooks.into_iter().try_for_each(|webhook| self.webhook(webhook));
            }
            Target::Pod(name, port) => self.pod_destinations(name, port.as_ref())?,
            Target::Service(name, port) => self.service_destinations(name, port.as_ref())?,
            Target::Node(name, port) => {
                let address = self.node(name)?.addresses.first();
                let address =
                    *address.with_context(|| format!("{name} has no address; name an ADDR:PORT"))?;
                self.address_destinations(SocketAddr::new(address, *port))
            }
            Target::Address(address) => self.address_destinations(*address),
        };
        self.connect(&request.target.to_string(), Clients::Nodes, &destinations)
    }

    fn metrics(&mut self) -> Result<()> {
        let objects = self.objects;
        let by_name =
            objects.services_in(SYSTEM).find(|service| service.name.name.contains("metrics-server"));
        let destinations = match (objects.api_service(METRICS_API), by_name) {
            (Some(registered), _) => self.api_service(registered)?,
            (None, Some(service)) => {
                if self.from_api {
                    let why =
                        "It is not registered, so the API server never calls metrics-server.".to_owned();
                    self.log.defects.push(Defect { target: format!("apiservice/{METRICS_API}"), why });
                }
                let destinations = self.service_destinations(&service.name, None)?;
                self.called_by_api_server("API server → metrics-server", destinations)?
            }
            (None, None) => bail!(self.no_such("APIService", METRICS_API)),
        };
        let pod = |destination: &Destination| {
            let of_endpoint = self.endpoint_pods.get(&destination.address).copied();
            let name = of_endpoint.or_else(|| Some(&objects.pod_at(destination.address.ip())?.name))?;
            self.pod_client(name).ok()
        };
        let scrapers: Vec<_> = destinations.iter().filter_map(pod).collect();
        if scrapers.is_empty() {
            self.skip("metrics-server's connections to the kubelets: no pod of it was found");
            return Ok(());
        }
        let kubelets = self.kubelets();
        self.connect("metrics-server → kubelets", Clients::Exactly(scrapers), &kubelets)
    }

    fn dns_service(&self) -> Option<&'a Name> {
        self.objects.services_in(SYSTEM).find(|service| service.is_dns).map(|service| &service.name)
    }

    fn dns(&mut self, service: &Name) -> Result<()> {
        let destinations = self.service_destinations(service, Some(&PortRef::Number(53)))?;
        self.connect("DNS", Clients::Nodes, &destinations)
    }

    fn cluster(&mut self) -> Result<()> {
        let objects = self.objects;
        ensure!(self.request.proto.is_none(), "`cluster` uses each port's own protocol; leave --proto out");
        self.tunnels()?;
        self.api_server_to_kubelets()?;
        if let Some(service) = objects.kubernetes_service() {
            let destinations = self.service_destinations(&service.name, None)?;
            self.connect("Nodes → API server", Clients::Nodes, &destinations)?;
        }
        match self.dns_service() {
            Some(service) => self.dns(service)?,
            None if self.from_api => {
                self.log.defects.push(Defect { target: "dns".into(), why: NO_DNS.into() })
            }
            None => self.skip("DNS: no node's rules name its Service"),
        }
        for service in objects.api_services() {
            self.api_service(service)?;
        }
        for webhook in self.webhooks(None) {
            self.webhook(webhook)?;
        }
        if !self.from_api {
            self.skip("APIServices and webhooks, which only the API server can list");
        }
        self.skip("conversion webhooks, and the cluster's other Services");
        Ok(())
    }

    /// A full-size ping to a node's tunnel address crosses the tunnel both ways, and needs no server.
    fn tunnels(&mut self) -> Result<()> {
        let nodes: Vec<_> = self.sample_nodes().into_iter().collect();
        let ends = |name: &&str| {
            let addresses = self.objects.node(name).into_iter().flat_map(|node| &node.tunnel_addresses);
            addresses
                .map(|&it| destination(format!("node/{name}"), (it, 0).into(), AppProtocol::Echo, Some(name)))
                .collect()
        };
        let ends: Vec<Vec<Destination>> = nodes.iter().map(ends).collect();
        if ends.iter().all(Vec::is_empty) {
            self.skip("the tunnel between nodes: no node has an address on a tunnel device");
            return Ok(());
        }
        for (name, _) in nodes.iter().zip(&ends).filter(|(_, ends)| ends.is_empty()) {
            self.skip(format!("the tunnel to {name}, which has no known tunnel address"));
        }
        if nodes.len() > TUNNEL_PEERS + 1 {
            self.skip(format!("the tunnel from each node to more than {TUNNEL_PEERS} others"));
        }
        for client in self.clients(Clients::Nodes, &[])? {
            let own = nodes.iter().position(|name| *name == client.node).unwrap_or_default();
            let following = ends.iter().cycle().skip(own).take(nodes.len().min(TUNNEL_PEERS + 1)).flatten();
            let peers: Vec<_> = following
                .filter(|destination| destination.node.as_ref() != Some(&client.node))
                .cloned()
                .collect();
            self.connect("Tunnel between nodes", Clients::Exactly(vec![client]), &peers)?;
        }
        Ok(())
    }

    fn kubelets(&mut self) -> Vec<Destination> {
        let mut nodes: Vec<String> = self.sample_nodes().into_iter().map(str::to_owned).collect();
        nodes.extend(self.nodes.iter().filter(|name| !nodes.contains(name)).cloned().collect::<Vec<_>>());
        nodes.iter().filter_map(|name| self.kubelet_destination(name)).collect()
    }

    fn api_server_to_kubelets(&mut self) -> Result<()> {
        let kubelets = self.kubelets();
        let (Egress::Agent(port) | Egress::Tunnelled(port)) = self.egress() else {
            return self.connect("API server → kubelets", Clients::ApiServers, &kubelets);
        };
        self.supervisors(port, Clients::Nodes)?;
        for kubelet in &kubelets {
            let Some(node) = kubelet.node.as_deref().filter(|node| self.can_run_on(node)) else { continue };
            let address = (Ipv4Addr::LOCALHOST, kubelet.address.port()).into();
            let own = destination("its own kubelet".to_owned(), address, AppProtocol::Tls, Some(node));
            self.connect("Agents → kubelets", Clients::Exactly(vec![Client::host(node)]), &[own])?;
        }
        // Exec and logs do without this, but metrics-server does not.
        self.connect("Servers → kubelets", Clients::ApiServers, &kubelets)
    }

    /// The connections that the agents' tunnels to the servers run over.
    fn supervisors(&mut self, port: u16, clients: Clients) -> Result<()> {
        let at_port =
            |kubelet: Destination| Destination { address: (kubelet.address.ip(), port).into(), ..kubelet };
        let servers: Vec<_> = self
            .api_servers()
            .iter()
            .filter_map(|name| self.kubelet_destination(name))
            .map(at_port)
            .collect();
        self.connect("Agents → servers' tunnel port", clients, &servers)
    }

    /// Those of this name, or in the configuration of this name. Without a name, all.
    fn webhooks(&self, name: Option<&str>) -> Vec<&'a Webhook> {
        let mut webhooks = Vec::new();
        for configuration in self.objects.webhook_configurations() {
            let is_named = |webhook: &&Webhook| {
                name.is_none_or(|name| webhook.name == name || configuration.name == name)
            };
            webhooks.extend(configuration.webhooks.iter().filter(is_named));
        }
        webhooks
    }

    fn webhook(&mut self, webhook: &Webhook) -> Result<()> {
        self.extension_server(&format!("webhook/{}", webhook.name), &webhook.server).map(drop)
    }

    /// Returns what it planned to connect to.
    fn api_service(&mut self, service: &ApiService) -> Result<Vec<Destination>> {
        let Some(server) = &service.server else { return Ok(Vec::new()) };
        let target = format!("apiservice/{}", service.name);
        if let Some(reason) = &service.unavailable {
            self.note(format!(
                "The API server reported {target} as unavailable ({reason}) when the check began."
            ));
        }
        self.extension_server(&target, server)
    }

    fn extension_server(&mut self, target: &str, server: &ExtensionServer) -> Result<Vec<Destination>> {
        let destinations = match server {
            ExtensionServer::Service(name, _)
                if self.objects.service(name).is_some_and(|it| it.is_external_name) =>
            {
                self.skip(format!("{target}, whose Service is an ExternalName"));
                Vec::new()
            }
            ExtensionServer::Service(name, port) => {
                self.service_destinations(name, Some(&PortRef::Number(*port))).unwrap_or_else(|error| {
                    let why = format!("It calls svc/{name}:{port}, but {error}.");
                    self.log.defects.push(Defect { target: target.to_owned(), why });
                    Vec::new()
                })
            }
            ExtensionServer::Url(url) => {
                let host = url.trim_start_matches("https://");
                let address = host.parse().or_else(|_| format!("{host}:443").parse()).ok();
                if address.is_none() {
                    self.skip(format!("{target} at {url}; look the name up, and check its ADDR:PORT"));
                }
                address.map(|address| self.address_destinations(address)).unwrap_or_default()
            }
        };
        self.called_by_api_server(&format!("API server → {target}"), destinations)
    }

    fn called_by_api_server(
        &mut self,
        group: &str,
        mut destinations: Vec<Destination>,
    ) -> Result<Vec<Destination>> {
        destinations.retain(|destination| destination.app_protocol.proto() == AppProtocol::Tls.proto());
        destinations.iter_mut().for_each(|destination| destination.app_protocol = AppProtocol::Tls);
        let on_nodes: Vec<_> = destinations
            .iter()
            .filter_map(|destination| Some((Client::host(destination.node.as_ref()?), destination)))
            .collect();
        match self.egress() {
            Egress::Tunnelled(port) if self.request.from.is_empty() && !on_nodes.is_empty() => {
                for (client, destination) in on_nodes {
                    self.connect(
                        group,
                        Clients::Exactly(vec![client.clone()]),
                        std::slice::from_ref(destination),
                    )?;
                    self.supervisors(port, Clients::Exactly(vec![client]))?;
                }
            }
            _ if destinations.is_empty() => {}
            _ => self.connect(group, Clients::ApiServers, &destinations)?,
        }
        Ok(destinations)
    }

    fn egress(&mut self) -> Egress {
        let objects = self.objects;
        let runs = |name| objects.nodes().any(|node| node.kubelet_version.contains(name));
        let published = objects.nodes().any(|node| node.args.is_some());
        let port = if runs("+k3s") { 6443 } else { 9345 };
        match objects.nodes().find_map(|node| node.args.as_ref()?.egress_selector_mode.as_deref()) {
            Some("disabled") => Egress::Direct,
            Some(mode @ ("pod" | "cluster")) => {
                self.note(format!(
                    "egress-selector-mode is {mode}, so the API server reaches a pod through its agent's tunnel, \
                     from the pod's own node."
                ));
                Egress::Tunnelled(port)
            }
            Some(_) => Egress::Agent(port),
            None if published || runs("+rke2") || runs("+k3s") => {
                self.note("No server sets egress-selector-mode, so its default, agent, was assumed.");
                Egress::Agent(port)
            }
            None => {
                self.note(
                    "No egress-selector-mode was found, so the API server was assumed to connect directly.",
                );
                Egress::Direct
            }
        }
    }
}

const NO_DNS: &str =
    "No Service in kube-system has the label k8s-app=kube-dns. Name yours as svc/NS/NAME:53.";
