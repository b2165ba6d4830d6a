//! Targets that are names or URLs, and the clients' own resolvers.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Result, bail, ensure};

use super::Planner;
use super::clients::{Clients, pod_client};
use super::ports::ServerPort;
use crate::cluster::connect::resolver::Resolution;
use crate::cluster::protocol::Lookup;
use crate::cluster::proxy;
use crate::cluster::target::Url;
use podpath_analysis::diagnose::check::{
    AppProtocol, Client, Defect, Destination, Expect, HttpCheck, Role, TargetObject, TlsCheck, Trust,
};
use podpath_analysis::kubernetes::{Name, Service};
use podpath_recording::Proto;

const MAX_ADDRESSES: usize = 4;
const MAX_CLIENTS: usize = 3;
const RESOLVERS: &str = "The clients' own DNS";

/// A server as its clients name it, and what they ask of it.
pub struct NamedServer {
    /// A name or an address.
    pub host: String,
    pub port: u16,
    /// As in the `Host` header.
    pub authority: String,
    /// Without one, each port's own.
    pub app_protocol: Option<AppProtocol>,
    pub http: Option<HttpCheck>,
    pub tls: TlsCheck,
}

impl NamedServer {
    pub fn new(host: &str, port: u16) -> Self {
        let (http, tls, app_protocol) = Default::default();
        Self { host: host.to_owned(), port, authority: format!("{host}:{port}"), app_protocol, http, tls }
    }

    pub fn of_url(url: &Url, expected_status: Option<u16>, trust: Option<Trust>) -> Self {
        Self {
            authority: url.authority.clone(),
            app_protocol: Some(if url.is_https { AppProtocol::Https } else { AppProtocol::Http }),
            http: Some(HttpCheck { path: url.path.clone(), expected_status }),
            tls: TlsCheck { hosts: vec![url.host.clone()], trust: trust.unwrap_or(Trust::Usual) },
            ..Self::new(&url.host, url.port)
        }
    }

    /// Makes the same request of each of these addresses.
    pub fn apply(&self, destinations: &mut Vec<Destination>) {
        destinations.retain(|it| self.app_protocol.is_none() || it.app_protocol.proto() == Proto::TCP);
        for destination in destinations {
            destination.app_protocol = self.app_protocol.unwrap_or(destination.app_protocol);
            destination.host = Some(self.authority.clone());
            (destination.http, destination.tls) = (self.http.clone(), self.tls.clone());
        }
    }
}

impl<'a> Planner<'a> {
    pub(super) fn named_target(&mut self, group: &str, server: &NamedServer) -> Result<()> {
        self.plan.log.by_name = true;
        let mut clients = match self.is_from_inside() {
            true => self.clients_of_name(&server.host, server.port)?,
            false => BTreeSet::new(),
        };
        clients.extend(self.is_from_here().then(Client::here));
        clients.iter().try_for_each(|client| self.connect_by_name(group, client, server))
    }

    /// Only pods resolve the cluster's names.
    fn clients_of_name(&mut self, host: &str, port: u16) -> Result<BTreeSet<Client>> {
        let service = self.service_named(host);
        let is_clusters =
            service.is_some() || host.trim_end_matches('.').split('.').skip(2).any(|label| label == "svc");
        if !self.request.from.is_empty() || !is_clusters {
            let is_short = |it: &&Service| it.name.name == host && self.objects.node(host).is_none();
            if let Some(Service { name, .. }) =
                self.objects.services().find(is_short).filter(|_| self.request.from.is_empty())
            {
                bail!(
                    "{host} resolves only in a pod of its namespace; add --from pod/{}/NAME, or check svc/{name}",
                    name.namespace
                );
            }
            return self.clients(Clients::Nodes, &[]);
        }
        let frontends = service.into_iter().flat_map(|it| it.cluster_addresses.first());
        let destinations: Vec<_> =
            frontends.flat_map(|&it| self.address_destinations((it, port).into())).collect();
        let mut pods = self.allowed_pods(&destinations);
        if pods.is_empty() {
            pods = self.usable_pods().collect();
            pods.sort_by_key(|pod| Some(pod.name.namespace.as_str()) != host.split('.').nth(1));
        }
        pods.retain(|pod| pod.uses_cluster_dns);
        ensure!(!pods.is_empty(), "{host} resolves only in a pod, and no running pod uses the cluster's DNS");
        self.note(format!(
            "Only pods resolve {host}, so it was tested from some; --from pod/NS/NAME names others."
        ));
        Ok(pods.into_iter().take(MAX_CLIENTS).map(pod_client).collect())
    }

    /// As in `web.shop` or `web.shop.svc.cluster.local`.
    fn service_named(&self, host: &str) -> Option<&'a Service> {
        match host.split('.').collect::<Vec<_>>()[..] {
            [name, namespace] | [name, namespace, "svc", ..] => {
                self.objects.service(&Name::new(namespace, name))
            }
            _ => None,
        }
    }

    pub(super) fn connect_by_name(
        &mut self,
        group: &str,
        client: &Client,
        server: &NamedServer,
    ) -> Result<()> {
        let (addresses, dns_ms) = match server.host.parse::<IpAddr>() {
            Ok(address) => (vec![address], None),
            Err(_) => match self.look_up(client, &server.host)? {
                None => return Ok(()),
                Some(Ok(resolution)) => (resolution.addresses.clone(), resolution.took_ms),
                Some(Err(why)) => {
                    self.unresolved(group, client, server, why);
                    return Ok(());
                }
            },
        };
        for address in self.told_sample_of(addresses, MAX_ADDRESSES, &format!("addresses of {}", server.host))
        {
            let address = SocketAddr::new(address, server.port);
            let mut destinations = if client.is_outside {
                self.outside_address(address)
            } else {
                self.address_destinations(address)
            };
            server.apply(&mut destinations);
            self.apply_flags(&mut destinations);
            let planned = self.plan.log.attempts.len();
            self.connect_from(group, client, &destinations)?;
            let called =
                self.plan.log.attempts[planned..].iter_mut().filter(|it| it.destination.address == address);
            called.for_each(|attempt| attempt.seen.steps.dns_ms = dns_ms);
        }
        Ok(())
    }

    /// Keeps the target in the matrix, and the check from passing.
    fn unresolved(&mut self, group: &str, client: &Client, server: &NamedServer, why: String) {
        let guess = ServerPort::unnamed(server.port, Proto::TCP).app_protocol();
        let nowhere =
            Destination::new(String::new(), (Ipv4Addr::UNSPECIFIED, server.port).into(), guess, None);
        self.add_untried(group, client, Destination { host: Some(server.authority.clone()), ..nowhere }, why);
    }

    /// None until the client has been asked. The lookup is also planned, to be traced.
    pub(super) fn look_up(
        &mut self,
        client: &Client,
        name: &str,
    ) -> Result<Option<Result<&'a Resolution, String>>> {
        let resolution = match self.resolution(client, Some(name)) {
            None => return Ok(None),
            Some(Err(why)) => return Ok(Some(Err(why.clone()))),
            Some(Ok(resolution)) => resolution,
        };
        let who = client.name();
        if resolution.is_from_hosts_file {
            self.note(format!(
                "{who} has {name} in its hosts file, as {}, and so asks no name server.",
                resolution.addresses[0]
            ));
        } else if client.is_outside && resolution.addresses.is_empty() {
            let defect = Defect::new(name, format!("This machine can't resolve {name}."));
            self.plan
                .log
                .add_defect(defect.with_fix("Correct the name, or check this machine's DNS and VPN."));
        } else {
            for &nameserver in &resolution.nameservers {
                self.ask_resolver(client, resolution.lookup(name, nameserver))?;
            }
            if let ([first, _, ..], false) =
                (resolution.nameservers.as_slice(), resolution.addresses.is_empty())
            {
                self.note(format!(
                    "{who} resolves {name} only after its first name server, {first}, has failed."
                ));
            }
        }
        let failure = || format!("{name} did not resolve");
        Ok(Some(Some(resolution).filter(|it| !it.addresses.is_empty()).ok_or_else(failure)))
    }

    fn resolution(&mut self, client: &Client, name: Option<&str>) -> Option<&'a Result<Resolution, String>> {
        let lookup = Lookup { client: client.clone(), name: name.map(str::to_owned) };
        self.plan.nodes.extend((!client.is_outside).then(|| client.node.clone()));
        let known = self.view.resolutions.get(&lookup);
        self.plan.lookups.extend(known.is_none().then_some(lookup));
        known
    }

    /// Of the pods that the user named, unless a lookup of the target has done it.
    pub(super) fn try_named_resolvers(&mut self) -> Result<()> {
        if self.request.passive || self.request.expect == Expect::Denied {
            return Ok(());
        }
        let has_asked = |planner: &Self, client: &Client| {
            let lookups = planner.plan.lookups.iter().map(|lookup| &lookup.client);
            let resolvers = planner.plan.log.attempts.iter().filter(|it| it.destination.role.is_resolver());
            lookups.chain(resolvers.map(|attempt| &attempt.client)).any(|asked| asked == client)
        };
        let clients = self.named_clients()?.into_iter().filter(|it| it.pod.is_some() && !has_asked(self, it));
        clients.collect::<Vec<_>>().iter().try_for_each(|client| self.try_resolver(client))
    }

    /// Asks the pod's first name server for a name that it must know.
    pub(super) fn try_resolver(&mut self, client: &Client) -> Result<()> {
        // The nodes of the cluster's DNS then start with the others.
        if let Some(&dns) = self.objects.dns_service().and_then(|it| it.cluster_addresses.first()) {
            self.watch_backends((dns, podpath_analysis::path::DNS_PORT).into(), Proto::UDP);
        }
        let (resolution, who) = match self.resolution(client, None) {
            None => return Ok(()),
            Some(Err(why)) => {
                self.skip(format!("the DNS of {}: {why}", client.name()));
                return Ok(());
            }
            Some(Ok(resolution)) => (resolution, client.name()),
        };
        let Some(&nameserver) = resolution.nameservers.first() else {
            self.skip(format!("the DNS of {who}, whose resolv.conf names no server"));
            return Ok(());
        };
        let own_name = resolution.cluster_domain().map(|domain| format!("kubernetes.default.svc.{domain}."));
        let destination = match self.request.dns_name.as_ref().or(own_name.as_ref()) {
            Some(name) => resolution.lookup(name, nameserver),
            None => {
                self.note(format!(
                    "The search path of {who} is not the cluster's, so it can't use a Service's short name."
                ));
                Destination { question: None, search: Vec::new(), ..resolution.lookup(".", nameserver) }
            }
        };
        self.ask_resolver(client, destination)
    }

    fn ask_resolver(&mut self, client: &Client, mut destination: Destination) -> Result<()> {
        let address = destination.address;
        let service = self.objects.service_at(address.ip(), address.port(), Proto::UDP);
        (destination.name, destination.role) = match service {
            Some(service) => (format!("svc/{}", service.name), Role::Resolver),
            None => (String::new(), Role::ForeignResolver),
        };
        if !self.request.passive {
            self.watch_backends(address, Proto::UDP);
            self.connect_from(RESOLVERS, client, &[destination])?;
        }
        Ok(())
    }

    /// Keeps the first request of a named pod that a proxy might take.
    pub(super) fn note_web_request(&mut self, client: &Client, destination: &Destination) {
        let is_web = matches!(destination.app_protocol, AppProtocol::Http | AppProtocol::Https);
        let Some(pod) = client.pod.clone().filter(|_| is_web && destination.role != Role::IngressBackend)
        else {
            return;
        };
        let authority =
            destination.host.as_deref().and_then(|host| host.parse::<http::uri::Authority>().ok());
        let host = match (authority, destination.object()) {
            (_, Some(TargetObject::Service(name)))
                if !self.plan.log.by_name
                    && let Some((namespace, name)) = name.split_once('/') =>
            {
                format!("{name}.{namespace}.svc.{}", self.cluster_domain())
            }
            (Some(authority), _) => authority.host().trim_matches(['[', ']']).to_owned(),
            (None, _) => destination.address.ip().to_string(),
        };
        let request = proxy::Request {
            is_https: destination.app_protocol.has_tls(),
            host,
            port: destination.address.port(),
        };
        self.plan.web_requests.entry(pod).or_insert(request);
    }
}
