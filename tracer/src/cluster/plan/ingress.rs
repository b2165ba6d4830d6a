//! An Ingress: from its clients to the controller, and from the controller to each backend.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::Planner;
use super::clients::pod_client;
use super::destinations::leads_nowhere;
use super::names::NamedServer;
use super::ports::ServerPort;
use super::trust::unverified;
use crate::cluster::target::Url;
use podpath_analysis::diagnose::check::{AppProtocol, Client, Defect, Destination, Expect, HttpCheck, Role};
use podpath_analysis::kubernetes::{Ingress, IngressRoute, Name, Pod, Service};

const SAMPLED_ROUTES: usize = 8;
const SAMPLED_CONTROLLERS: usize = 4;
/// A word in an IngressClass's controller, and words in the names of the pods that take its traffic.
const CONTROLLERS: [(&str, &[&str]); 5] = [
    ("traefik", &["traefik"]),
    ("nginx", &["ingress-nginx", "nginx-ingress"]),
    ("haproxy", &["haproxy"]),
    ("contour", &["envoy"]),
    ("kong", &["kong"]),
];
const NAME_LABELS: [&str; 3] = ["app.kubernetes.io/name", "app", "k8s-app"];

impl<'a> Planner<'a> {
    pub(super) fn ingress(&mut self, name: &Name) -> Result<()> {
        let all = || self.objects.ingresses();
        let ingress = all().find(|it| it.name == *name);
        let label = format!("ingress/{name}");
        let ingress =
            ingress.with_context(|| self.no_such(&label, all().map(|it| format!("ingress/{}", it.name))))?;
        self.plan.log.by_name = true;
        let controllers = self.controllers(ingress);
        if controllers.is_empty() && ingress.addresses.is_empty() && ingress.hostnames.is_empty() {
            let class = ingress
                .class
                .as_ref()
                .map_or("It has no class.".to_owned(), |it| format!("Its class is {it}."));
            let defect = Defect::new(
                &label,
                format!("No controller has taken {label}: it has no address, and none was found."),
            );
            let advice = "Set ingressClassName to a class that `kubectl get ingressclass` lists, or start its controller.";
            self.plan.log.add_defect(Defect { details: vec![class], ..defect.with_fix(advice) });
        } else if controllers.is_empty() {
            self.skip("the controller's connections to the backends: its pods were not found");
        }
        let sample =
            self.told_sample_of(controllers.clone(), SAMPLED_CONTROLLERS, "pods of the ingress controller");
        for route in self.told_sample_of(
            ingress.routes.iter().collect(),
            SAMPLED_ROUTES,
            &format!("routes of {label}"),
        ) {
            let (host, path) = (example_host(route), example_path(route));
            let shown = format!("{}{path}", host.as_deref().unwrap_or("*"));
            self.route_entries(&shown, ingress, &controllers, route)?;
            self.route_backends(&shown, &label, &sample, route)?;
            if let Some(host) = host {
                self.skip(format!("the DNS record of {host} (check its URL, with --from here)"));
            }
        }
        Ok(())
    }

    fn route_entries(
        &mut self,
        shown: &str,
        ingress: &'a Ingress,
        controllers: &[&'a Pod],
        route: &IngressRoute,
    ) -> Result<()> {
        let mut entries = self.entries(ingress, controllers, route.has_tls)?;
        if entries.is_empty() && !controllers.is_empty() && self.plan.lookups.is_empty() {
            let why = "The ingress controller has no load balancer, node port or hostPort, so nothing outside reaches it.";
            self.plan.log.add_defect(Defect::new(format!("ingress/{}", ingress.name), why));
        }
        let host = example_host(route);
        let url = Url {
            is_https: route.has_tls,
            host: host.clone().unwrap_or_default(),
            port: 0,
            authority: host.clone().unwrap_or_default(),
            path: example_path(route),
        };
        NamedServer::of_url(&url, self.request.expect_status, self.given_trust()).apply(&mut entries);
        entries.iter_mut().for_each(|entry| entry.host.clone_from(&host));
        let mut clients = self.named_clients()?;
        clients.extend((self.request.from.is_empty() || self.is_from_here()).then(Client::here));
        let group = format!("{shown} → the ingress controller");
        clients.iter().try_for_each(|client| self.connect_from(&group, client, &entries))
    }

    /// Controllers connect to the pods, not to their Service.
    fn route_backends(
        &mut self,
        shown: &str,
        label: &str,
        controllers: &[&'a Pod],
        route: &'a IngressRoute,
    ) -> Result<()> {
        let Some((name, port)) = route.service.as_ref().filter(|_| self.request.expect == Expect::Allowed)
        else {
            return Ok(());
        };
        if self.objects.service(name).is_some_and(|service| service.external_name.is_some()) {
            self.skip(format!("the backend of {shown}, which is an ExternalName"));
            return Ok(());
        }
        let mut backends = self.service_destinations(name, Some(port)).unwrap_or_else(|error| {
            self.plan.log.add_defect(Defect::new(
                label,
                leads_nowhere(&format!("{shown} leads to"), name, port, &error),
            ));
            Vec::new()
        });
        let speaks_http_2 = self.objects.service(name).is_some_and(|service| {
            service
                .ports
                .iter()
                .any(|own| port.is(own.port, &own.name) && ServerPort::from(own).needs_http_2())
        });
        backends.retain(|it| it.node.is_some() || !it.name.starts_with("svc/"));
        for backend in &mut backends {
            backend.app_protocol = match backend.app_protocol.has_tls() {
                _ if speaks_http_2 => AppProtocol::Handshake,
                true => AppProtocol::Https,
                false => AppProtocol::Http,
            };
            backend.http =
                (!speaks_http_2).then(|| HttpCheck { path: example_path(route), expected_status: None });
            backend.tls = unverified("an ingress controller mostly does not".to_owned());
            (backend.host, backend.role) = (example_host(route), Role::IngressBackend);
        }
        let group = format!("The ingress controller → the backends of {shown}");
        controllers.iter().try_for_each(|pod| self.connect_from(&group, &pod_client(pod), &backends))
    }

    /// The pods behind the Service that has the Ingress's address, or else those that its class points to.
    fn controllers(&self, ingress: &Ingress) -> Vec<&'a Pod> {
        let objects = self.objects;
        let has_its_address = |service: &&Service| {
            service
                .external_addresses
                .iter()
                .any(|it| ingress.addresses.contains(it) && objects.node_at(*it).is_none())
                || service.external_hostnames.iter().any(|it| ingress.hostnames.contains(it))
        };
        let backends = objects.services().filter(has_its_address).flat_map(|it| objects.slices_of(&it.name));
        let names: BTreeSet<&Name> =
            backends.flat_map(|slice| &slice.backends).filter_map(|it| it.pod.as_ref()).collect();
        let is_running = |pod: &&Pod| !pod.addresses.is_empty() && !pod.terminating;
        if !names.is_empty() {
            return names.into_iter().filter_map(|name| objects.pod(name)).filter(is_running).collect();
        }
        let is_its =
            |name: &str, is_default| ingress.class.as_deref().map_or(is_default, |class| class == name);
        let class = objects.ingress_classes().find(|class| is_its(&class.name, class.is_default));
        let controller = class.map(|class| class.controller.as_str()).or(ingress.class.as_deref());
        let known = CONTROLLERS.iter().filter(|(word, _)| controller.is_none_or(|it| it.contains(word)));
        let words: Vec<&str> = known.flat_map(|(_, words)| words.iter().copied()).collect();
        objects.pods().filter(is_running).filter(|pod| is_controller(pod, &words)).collect()
    }

    /// Every way into the controller, each address once.
    fn entries(
        &mut self,
        ingress: &'a Ingress,
        controllers: &[&'a Pod],
        is_https: bool,
    ) -> Result<Vec<Destination>> {
        let (number, names) = if is_https { (443, ["https", "websecure"]) } else { (80, ["http", "web"]) };
        let is_wanted = |port: ServerPort<'_>, outer: u16| outer == number || names.contains(&port.name);
        let mut entries = Vec::new();
        let selects = |service: &&Service| {
            let is_its = |pod: &&Pod| {
                pod.name.namespace == service.name.namespace && pod.labels.includes(&service.selector)
            };
            !service.selector.is_empty() && controllers.iter().any(is_its)
        };
        for service in self.objects.services().filter(selects) {
            let is_admission = service.ports.iter().all(|port| port.node_port.is_none())
                && service.external_addresses.is_empty();
            for port in
                service.ports.iter().filter(|&port| !is_admission && is_wanted(port.into(), port.port))
            {
                entries.extend(self.service_entries(service, port)?);
            }
        }
        for pod in self.sample_of(controllers.to_vec(), super::destinations::SAMPLED_ENDPOINTS) {
            entries.extend(self.host_ports(pod, is_wanted));
        }
        let mut published = ingress.addresses.clone();
        for hostname in &ingress.hostnames {
            let resolved = self.look_up(&Client::here(), hostname)?.and_then(Result::ok);
            published.extend(resolved.into_iter().flat_map(|it| &it.addresses));
        }
        // The status has no port. Where the controller is known to have that address, its port is known too.
        published.retain(|&address| entries.iter().all(|it| it.address.ip() != address));
        let is_inner = |address: &_| self.objects.services().any(|it| it.cluster_addresses.contains(address));
        published.retain(|address| !is_inner(address));
        for address in self.sample_of(published, super::destinations::SAMPLED_ENDPOINTS) {
            entries.extend(self.outside_address((address, number).into()));
        }
        let mut known = BTreeSet::new();
        entries.retain(|entry| known.insert(entry.address));
        Ok(entries)
    }
}

/// k3s's `svclb` pods and a default backend carry the controller's name too.
fn is_controller(pod: &Pod, words: &[&str]) -> bool {
    let labels = NAME_LABELS.iter().filter_map(|key| pod.labels.get(key));
    let mut names = labels.chain(pod.images.iter().map(|image| image.name.as_str()));
    let is_helper = pod.name.name.starts_with("svclb-")
        || pod.labels.get("app.kubernetes.io/component") == Some("default-backend");
    !pod.ports.is_empty() && !is_helper && names.any(|name| words.iter().any(|word| name.contains(word)))
}

fn example_host(route: &IngressRoute) -> Option<String> {
    route.host.as_ref().map(|host| host.replacen('*', "podpath", 1))
}

/// Some controllers take a regular expression, whose plain start matches it mostly.
fn example_path(route: &IngressRoute) -> String {
    let plain = route.path.split(|c: char| !c.is_ascii_alphanumeric() && !"/-_.~%".contains(c)).next();
    plain.filter(|path| path.starts_with('/')).unwrap_or("/").to_owned()
}
