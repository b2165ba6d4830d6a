//! What each kind of target stands for, and who really calls it.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::aims::aim;
use super::{Callers, Planner};
use crate::cluster::inventory::{API_SERVICE, Callee};
use crate::cluster::objects::EGRESS_MODE;
use crate::cluster::target::{Port, Target};
use crate::diagnose::check::{Aim, Client, Defect, Speech};

const METRICS_API: &str = "v1beta1.metrics.k8s.io";
/// How many other nodes each node tries its tunnel to. Up to one more than this, every pair is tried.
const TUNNEL_PEERS: usize = 15;

/// How the API server dials kubelets and pods.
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
        let (request, inventory) = (self.request, self.inventory);
        let aims = match &request.target {
            Target::Metrics => return self.metrics(),
            Target::Dns => return self.dns(self.dns_service().context(NO_DNS)?),
            Target::Cluster => return self.cluster(),
            Target::ApiService(name) => {
                let found = inventory.api_services.iter().find(|callee| callee.name == *name);
                let callee = found.with_context(|| self.no_such("APIService", name))?;
                ensure!(
                    callee.service.is_some(),
                    "the API server serves {name} itself, with no network between"
                );
                return self.callee("apiservice", callee).map(drop);
            }
            Target::Webhook(name) => {
                let named = |callee: &&Callee| callee.name == *name || callee.owner == *name;
                let webhooks: Vec<_> = inventory.webhooks.iter().filter(named).collect();
                ensure!(!webhooks.is_empty(), self.no_such("webhook or webhook configuration", name));
                return webhooks.into_iter().try_for_each(|callee| self.callee("webhook", callee).map(drop));
            }
            Target::Pod(name, port) => self.pod_aims(name, port.as_ref())?,
            Target::Service(name, port) => self.service_aims(name, port.as_ref())?,
            Target::Node(name, port) => {
                let address = self.node(name)?.addresses.first();
                let address =
                    *address.with_context(|| format!("{name} has no address; name an ADDR:PORT"))?;
                self.address_aims(SocketAddr::new(address, *port))
            }
            Target::Address(address) => self.address_aims(*address),
        };
        self.connect(&request.target.to_string(), Callers::Nodes, &aims)
    }

    fn metrics(&mut self) -> Result<()> {
        let inventory = self.inventory;
        let registered = inventory.api_services.iter().find(|callee| callee.name == METRICS_API);
        let by_name =
            inventory.services.iter().find(|(name, _)| is_system(name) && name.contains("metrics-server"));
        let aims = match (registered, by_name) {
            (Some(callee), _) => self.callee("apiservice", callee)?,
            (None, Some((name, _))) => {
                if inventory.from_api {
                    let why =
                        "It is not registered, so the API server never calls metrics-server.".to_owned();
                    self.log.defects.push(Defect { target: format!("apiservice/{METRICS_API}"), why });
                }
                let aims = self.service_aims(name, None)?;
                self.called_by_api_server("API server → metrics-server", aims)?
            }
            (None, None) => bail!(self.no_such("APIService", METRICS_API)),
        };
        let pod = |aim: &Aim| {
            let named = aim.name.strip_prefix("pod/").and_then(|name| name.split(' ').next());
            let name = named.or_else(|| inventory.pod_at(aim.address.ip()).map(|(name, _)| name.as_str()))?;
            self.pod_client(name).ok()
        };
        let scrapers: Vec<_> = aims.iter().filter_map(pod).collect();
        if scrapers.is_empty() {
            self.skip("metrics-server's connections to the kubelets: no pod of it was found");
            return Ok(());
        }
        let kubelets = self.kubelets();
        self.connect("metrics-server → kubelets", Callers::Exactly(scrapers), &kubelets)
    }

    fn dns_service(&self) -> Option<&'a str> {
        let mut services = self.inventory.services.iter().filter(|(name, _)| is_system(name));
        services.find(|(_, service)| service.is_dns).map(|(name, _)| name.as_str())
    }

    fn dns(&mut self, service: &str) -> Result<()> {
        let aims = self.service_aims(service, Some(&Port::Number(53)))?;
        self.connect("DNS", Callers::Nodes, &aims)
    }

    fn cluster(&mut self) -> Result<()> {
        let inventory = self.inventory;
        ensure!(self.request.proto.is_none(), "`cluster` uses each port's own protocol; leave --proto out");
        self.tunnels()?;
        self.api_server_to_kubelets()?;
        if inventory.services.contains_key(API_SERVICE) {
            let aims = self.service_aims(API_SERVICE, None)?;
            self.connect("Nodes → API server", Callers::Nodes, &aims)?;
        }
        match self.dns_service() {
            Some(service) => self.dns(service)?,
            None if inventory.from_api => {
                self.log.defects.push(Defect { target: "dns".into(), why: NO_DNS.into() })
            }
            None => self.skip("DNS: no node's rules name its Service"),
        }
        for callee in inventory.api_services.iter().filter(|callee| callee.service.is_some()) {
            self.callee("apiservice", callee)?;
        }
        for callee in &inventory.webhooks {
            self.callee("webhook", callee)?;
        }
        if !inventory.from_api {
            self.skip("APIServices and webhooks, which only the API server can list");
        }
        self.skip("conversion webhooks, and the cluster's other Services");
        Ok(())
    }

    /// A full-size ping to a node's tunnel address crosses the tunnel both ways, and needs no server.
    fn tunnels(&mut self) -> Result<()> {
        let nodes: Vec<_> = self.sample().into_iter().collect();
        let ends = |name: &&str| {
            let addresses =
                self.inventory.nodes.get(*name).into_iter().flat_map(|node| &node.tunnel_addresses);
            addresses
                .map(|&it| aim(format!("node/{name}"), (it, 0).into(), Speech::Echo, Some(name)))
                .collect()
        };
        let ends: Vec<Vec<Aim>> = nodes.iter().map(ends).collect();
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
        for client in self.clients(Callers::Nodes, &[])? {
            let own = nodes.iter().position(|name| *name == client.node).unwrap_or_default();
            let following = ends.iter().cycle().skip(own).take(nodes.len().min(TUNNEL_PEERS + 1)).flatten();
            let peers: Vec<_> =
                following.filter(|aim| aim.node.as_ref() != Some(&client.node)).cloned().collect();
            self.connect("Tunnel between nodes", Callers::Exactly(vec![client]), &peers)?;
        }
        Ok(())
    }

    fn kubelets(&mut self) -> Vec<Aim> {
        let mut nodes: Vec<String> = self.sample().into_iter().map(str::to_owned).collect();
        nodes.extend(self.nodes.iter().filter(|name| !nodes.contains(name)).cloned().collect::<Vec<_>>());
        nodes.iter().filter_map(|name| self.kubelet_aim(name)).collect()
    }

    fn api_server_to_kubelets(&mut self) -> Result<()> {
        let kubelets = self.kubelets();
        let (Egress::Agent(port) | Egress::Tunnelled(port)) = self.egress() else {
            return self.connect("API server → kubelets", Callers::ApiServers, &kubelets);
        };
        self.supervisors(port, Callers::Nodes)?;
        for kubelet in &kubelets {
            let Some(node) = kubelet.node.as_deref().filter(|node| self.can_run_on(node)) else { continue };
            let address = (Ipv4Addr::LOCALHOST, kubelet.address.port()).into();
            let own = aim("its own kubelet".to_owned(), address, Speech::Tls, Some(node));
            self.connect("Agents → kubelets", Callers::Exactly(vec![Client::host(node)]), &[own])?;
        }
        // Exec and logs do without this, but metrics-server does not.
        self.connect("Servers → kubelets", Callers::ApiServers, &kubelets)
    }

    /// The connections that the agents' tunnels to the servers run over.
    fn supervisors(&mut self, port: u16, callers: Callers) -> Result<()> {
        let at_port = |kubelet: Aim| Aim { address: (kubelet.address.ip(), port).into(), ..kubelet };
        let servers: Vec<_> =
            self.api_servers().iter().filter_map(|name| self.kubelet_aim(name)).map(at_port).collect();
        self.connect("Agents → servers' tunnel port", callers, &servers)
    }

    /// Returns what it planned to connect to.
    fn callee(&mut self, kind: &str, callee: &Callee) -> Result<Vec<Aim>> {
        let target = format!("{kind}/{}", callee.name);
        if let Some(reason) = &callee.unavailable {
            self.note(format!(
                "The API server reported {target} as unavailable ({reason}) when the check began."
            ));
        }
        let aims = match &callee.service {
            Some((name, _)) if self.service(name).is_ok_and(|service| service.is_alias) => {
                self.skip(format!("{target}, whose Service is an ExternalName"));
                Vec::new()
            }
            Some((name, port)) => {
                self.service_aims(name, Some(&Port::Number(*port))).unwrap_or_else(|error| {
                    let why = format!("It calls svc/{name}:{port}, but {error}.");
                    self.log.defects.push(Defect { target: target.clone(), why });
                    Vec::new()
                })
            }
            None => {
                let host = callee.url.trim_start_matches("https://");
                let address = host.parse().or_else(|_| format!("{host}:443").parse()).ok();
                if address.is_none() {
                    self.skip(format!(
                        "{target} at {}; look the name up, and check its ADDR:PORT",
                        callee.url
                    ));
                }
                address.map(|address| self.address_aims(address)).unwrap_or_default()
            }
        };
        self.called_by_api_server(&format!("API server → {target}"), aims)
    }

    fn called_by_api_server(&mut self, group: &str, mut aims: Vec<Aim>) -> Result<Vec<Aim>> {
        aims.retain(|aim| aim.speech.proto() == Speech::Tls.proto());
        aims.iter_mut().for_each(|aim| aim.speech = Speech::Tls);
        let on_nodes: Vec<_> =
            aims.iter().filter_map(|aim| Some((Client::host(aim.node.as_ref()?), aim))).collect();
        match self.egress() {
            Egress::Tunnelled(port) if self.request.from.is_empty() && !on_nodes.is_empty() => {
                for (client, aim) in on_nodes {
                    self.connect(group, Callers::Exactly(vec![client.clone()]), std::slice::from_ref(aim))?;
                    self.supervisors(port, Callers::Exactly(vec![client]))?;
                }
            }
            _ if aims.is_empty() => {}
            _ => self.connect(group, Callers::ApiServers, &aims)?,
        }
        Ok(aims)
    }

    fn egress(&mut self) -> Egress {
        let nodes = &self.inventory.nodes;
        let runs = |name| nodes.values().any(|node| node.kubelet_version.contains(name));
        let published = nodes.values().any(|node| node.settings.is_some());
        let port = if runs("+k3s") { 6443 } else { 9345 };
        match self.inventory.setting(EGRESS_MODE) {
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
                    "No egress-selector-mode was found, so the API server was assumed to dial directly.",
                );
                Egress::Direct
            }
        }
    }
}

const NO_DNS: &str =
    "No Service in kube-system has the label k8s-app=kube-dns. Name yours as svc/NS/NAME:53.";

fn is_system(name: &str) -> bool {
    name.starts_with("kube-system/")
}
