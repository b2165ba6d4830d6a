//! The servers that the API server calls, and how it reaches them.

use anyhow::Result;

use super::Planner;
use super::clients::Clients;
use super::destinations::leads_nowhere;
use super::names::NamedServer;
use crate::cluster::target::Url;
use podpath_analysis::diagnose::check::{
    AppProtocol, Client, Defect, Destination, TargetObject, TlsCheck, Trust,
};
use podpath_analysis::kubernetes::{ApiService, ExtensionServer, Flags, Name, Node, PortRef, Webhook};

/// How the API server connects to kubelets and pods.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Egress {
    Direct,
    /// Kubelets through their node's tunnel to the server's supervisor port, and pods directly.
    Agent(u16),
    /// Both through the tunnel.
    Tunnelled(u16),
}

impl<'a> Planner<'a> {
    /// Those of this name, or in the configuration of this name. Without a name, all.
    pub(super) fn webhooks(&self, name: Option<&str>) -> Vec<&'a Webhook> {
        let mut webhooks = Vec::new();
        for configuration in self.objects.webhook_configurations() {
            let is_named = |webhook: &&Webhook| {
                name.is_none_or(|name| webhook.name == name || configuration.name == name)
            };
            webhooks.extend(configuration.webhooks.iter().filter(is_named));
        }
        webhooks
    }

    pub(super) fn webhook(&mut self, webhook: &Webhook) -> Result<()> {
        let target = format!("webhook/{}", webhook.name);
        let trust = self.extension_trust(&target, webhook.ca_bundle.as_deref());
        self.extension_server(&target, &webhook.server, trust).map(drop)
    }

    /// Returns what it planned to connect to.
    pub(super) fn api_service(&mut self, service: &ApiService) -> Result<Vec<Destination>> {
        let Some(server) = &service.server else { return Ok(Vec::new()) };
        let target = format!("apiservice/{}", service.name);
        if let Some(reason) = &service.unavailable {
            self.note(format!(
                "The API server reported {target} as unavailable ({reason}) when the check began."
            ));
        }
        let trust = match service.skips_verification {
            true => Trust::Anything(format!("{target} has insecureSkipTLSVerify")),
            false => self.extension_trust(&target, service.ca_bundle.as_deref()),
        };
        self.extension_server(&target, server, trust)
    }

    fn extension_server(
        &mut self,
        target: &str,
        server: &ExtensionServer,
        trust: Trust,
    ) -> Result<Vec<Destination>> {
        let group = format!("API server → {target}");
        let called = |host: &str, port: u16, expected: String| NamedServer {
            authority: expected.clone(),
            app_protocol: Some(AppProtocol::Tls),
            tls: TlsCheck { hosts: vec![expected], trust: trust.clone() },
            ..NamedServer::new(host, port)
        };
        let named = match server {
            ExtensionServer::Service(name, port) => {
                let external =
                    self.objects.service(name).and_then(|service| service.external_name.as_deref());
                let server = called(
                    external.unwrap_or_default(),
                    *port,
                    format!("{}.{}.svc", name.name, name.namespace),
                );
                if external.is_none() {
                    return self.extension_service(&group, target, name, &server);
                }
                server
            }
            ExtensionServer::Url(text) => match text.parse::<Url>() {
                Ok(url) => called(&url.host, url.port, url.host.clone()),
                Err(why) => {
                    self.skip(format!("{target}: {why}"));
                    return Ok(Vec::new());
                }
            },
        };
        for client in self.clients(Clients::ApiServers, &[])? {
            self.connect_by_name(&group, &client, &named)?;
        }
        Ok(Vec::new())
    }

    fn extension_service(
        &mut self,
        group: &str,
        target: &str,
        name: &Name,
        server: &NamedServer,
    ) -> Result<Vec<Destination>> {
        let mut destinations =
            self.service_destinations(name, Some(&PortRef::Number(server.port))).unwrap_or_else(|error| {
                self.plan.log.add_defect(Defect::new(
                    target,
                    leads_nowhere("It calls", name, &PortRef::Number(server.port), &error),
                ));
                Vec::new()
            });
        server.apply(&mut destinations);
        self.called_by_api_server(group, destinations)
    }

    pub(super) fn called_by_api_server(
        &mut self,
        group: &str,
        mut destinations: Vec<Destination>,
    ) -> Result<Vec<Destination>> {
        let is_rancher = || self.objects.nodes().any(Node::is_rancher);
        let dials_pods =
            self.api_server_flags().map_or_else(is_rancher, |it| it.is_on(Flags::AGGREGATOR_ROUTING));
        if dials_pods && self.request.from.is_empty() {
            destinations.retain(|it| !matches!(it.object(), Some(TargetObject::Service(_))));
        }
        let on_nodes: Vec<_> =
            destinations.iter().filter_map(|it| Some((Client::host(it.node.as_ref()?), it))).collect();
        match self.egress() {
            Egress::Tunnelled(port) if self.request.from.is_empty() && !on_nodes.is_empty() => {
                for (client, destination) in on_nodes {
                    self.connect_from(group, &client, std::slice::from_ref(destination))?;
                    self.supervisors(port, Clients::Exactly(vec![client]))?;
                }
            }
            _ if destinations.is_empty() => {}
            _ => self.connect(group, Clients::ApiServers, &destinations)?,
        }
        Ok(destinations)
    }

    /// The agents' tunnels go to the addresses that the servers publish as the endpoints of `kubernetes`.
    pub(super) fn supervisors(&mut self, port: u16, clients: Clients) -> Result<()> {
        let objects = self.objects;
        let server = |name: &str| {
            let mut published = objects.api_server_endpoints().map(|endpoint| endpoint.address);
            let address = published.find(|&it| objects.node_at(it) == Some(name));
            let address = address.or(objects.node(name)?.addresses.first().copied())?;
            Some(Destination::new(
                format!("node/{name}"),
                (address, port).into(),
                AppProtocol::Tls,
                Some(name),
            ))
        };
        // A server that advertises another address than its node's is known only by that.
        let others = objects.api_server_endpoints().filter(|it| objects.node_at(it.address).is_none());
        let others: Vec<_> = others
            .map(|it| Destination::new(String::new(), (it.address, port).into(), AppProtocol::Tls, None))
            .collect();
        let is_published =
            |it: &Destination| objects.api_server_endpoints().any(|own| own.address == it.address.ip());
        let servers = objects.api_server_nodes().into_iter().filter_map(server);
        let servers: Vec<_> = servers
            .filter(|it| others.is_empty() || is_published(it))
            .chain(others.iter().cloned())
            .collect();
        self.connect("Agents → servers' tunnel port", clients, &servers)
    }

    pub(super) fn egress(&mut self) -> Egress {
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
