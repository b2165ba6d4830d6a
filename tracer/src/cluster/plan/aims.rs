//! The addresses behind a Service, a pod or a node, each with what its port speaks.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail, ensure};

use super::Planner;
use crate::cluster::inventory::{Endpoint, NamedPort, Service, ServicePort};
use crate::cluster::objects::CLUSTER_DOMAIN;
use crate::cluster::target::Port;
use crate::diagnose::check::{Aim, Defect, Speech};
use crate::recording::Proto;

const SAMPLED_ENDPOINTS: usize = 10;
const TLS_PORTS: [u16; 10] = [443, 2379, 2380, 6443, 8443, 9345, 9443, 10250, 10257, 10259];

/// Kubernetes declares only the transport. The rest is a guess, and a wrong one costs an error in a server's log.
fn speech(port: &NamedPort) -> Speech {
    let says = |word| port.name.contains(word) || port.app_protocol.contains(word);
    let dns = port.number == 53 || matches!(port.name.as_str(), "dns" | "dns-tcp" | "dns-udp");
    match port.proto {
        Proto::UDP if dns => Speech::Dns,
        Proto::UDP => Speech::Udp,
        _ if dns => Speech::DnsOverTcp,
        _ if says("https") || says("tls") => Speech::Tls,
        _ if says("http") || matches!(port.number, 80 | 8080) => Speech::Http,
        _ if TLS_PORTS.contains(&port.number) => Speech::Tls,
        _ => Speech::Tcp,
    }
}

pub fn aim(name: String, address: SocketAddr, speech: Speech, node: Option<&str>) -> Aim {
    Aim { name, address, speech, node: node.map(str::to_owned), question: None }
}

impl<'a> Planner<'a> {
    /// A port that no object declares. DNS uses both transports.
    fn undeclared(&self, number: u16) -> Vec<NamedPort> {
        let protos = match (self.request.proto, number) {
            (Some(proto), _) => vec![proto],
            (None, 53) => vec![Proto::UDP, Proto::TCP],
            (None, _) => vec![Proto::TCP],
        };
        let port = |proto| NamedPort { name: String::new(), number, proto, app_protocol: String::new() };
        protos.into_iter().map(port).collect()
    }

    fn is_wanted(&mut self, owner: &str, port: &NamedPort, wanted: Option<&Port>) -> bool {
        if wanted.is_some_and(|wanted| !wanted.is(port.number, &port.name)) {
            return false;
        }
        let testable =
            port.proto != Proto::SCTP && self.request.proto.is_none_or(|proto| proto == port.proto);
        if !testable {
            self.skip(format!("{} port {} of {owner}", port.proto.to_string().to_uppercase(), port.number));
        }
        testable
    }

    pub(super) fn service(&self, name: &str) -> Result<&'a Service> {
        self.inventory.services.get(name).with_context(|| self.no_such("Service", name))
    }

    /// The Service's own addresses, and then each backend's: one connection through it would reach only one.
    pub(super) fn service_aims(&mut self, name: &str, wanted: Option<&Port>) -> Result<Vec<Aim>> {
        let (service, label) = (self.service(name)?, format!("svc/{name}"));
        ensure!(
            !service.is_alias,
            "{label} is an ExternalName, with no address in the cluster; name an ADDR:PORT"
        );
        let ports: Vec<_> =
            service.ports.iter().filter(|it| self.is_wanted(&label, &it.port, wanted)).collect();
        ensure!(
            !ports.is_empty(),
            "{label} has no such port; it has {}",
            listed(service.ports.iter().map(|it| &it.port))
        );

        let mut aims = Vec::new();
        for port in ports {
            if service.node_local {
                self.skip(format!(
                    "the address of {label}, which leads only to a backend on the client's node"
                ));
            }
            let fronts = service.cluster_addresses.iter().filter(|_| !service.node_local);
            let fronts: Vec<_> = fronts.map(|&address| SocketAddr::new(address, port.port.number)).collect();
            if fronts.is_empty() && port.endpoints.is_empty() {
                let why = format!("It has no endpoint for port {}.", port.port.number);
                self.log.defects.push(Defect { target: label.clone(), why });
            }
            if port.node_port.is_some() || !service.outer_addresses.is_empty() {
                self.skip(format!(
                    "the node ports and external addresses of {label} (name one as ADDR:PORT)"
                ));
            }
            aims.extend(self.port_aims(name, service, port, &fronts));
        }
        Ok(aims)
    }

    fn port_aims(
        &mut self,
        name: &str,
        service: &Service,
        port: &ServicePort,
        fronts: &[SocketAddr],
    ) -> Vec<Aim> {
        let speech = speech(&port.port);
        let mut endpoints: Vec<_> = port.endpoints.iter().collect();
        endpoints.sort();
        endpoints.dedup_by_key(|endpoint| endpoint.address);
        let count = endpoints.len();
        let endpoints = self.some_of(endpoints, SAMPLED_ENDPOINTS);
        if endpoints.len() < count {
            let left = count - endpoints.len();
            self.skip(format!("{left} of the {count} endpoints of svc/{name} (--all-nodes takes all)"));
            // The Service may choose any of them.
            self.watched.extend(port.endpoints.iter().map(|endpoint| endpoint.address));
        }
        let fronts = fronts.iter().map(|&address| aim(format!("svc/{name}"), address, speech, None));
        let mut aims: Vec<_> =
            fronts.chain(endpoints.iter().map(|it| self.endpoint_aim(it, speech))).collect();
        if service.is_dns && matches!(speech, Speech::Dns | Speech::DnsOverTcp) {
            let domain = self.inventory.setting(CLUSTER_DOMAIN).unwrap_or("cluster.local");
            let question =
                self.request.dns_name.clone().unwrap_or(format!("kubernetes.default.svc.{domain}"));
            self.skip(format!("names other than {question} (--dns-name)"));
            aims.iter_mut().for_each(|aim| aim.question = Some(question.clone()));
        }
        aims
    }

    fn endpoint_aim(&self, endpoint: &Endpoint, speech: Speech) -> Aim {
        let mut aim = self.named_aim(endpoint.address, speech);
        if let Some(pod) = &endpoint.pod {
            aim.name = format!("pod/{pod}");
        }
        if !endpoint.ready {
            aim.name += " (not ready)";
        }
        aim.node = endpoint.node.clone().or(aim.node);
        aim
    }

    /// Under the name of whichever node or pod has the address.
    pub(super) fn named_aim(&self, address: SocketAddr, speech: Speech) -> Aim {
        if let Some(node) = self.inventory.node_at(address.ip()) {
            return aim(format!("node/{node}"), address, speech, Some(node));
        }
        let pod = self.inventory.pod_at(address.ip());
        let name = pod.filter(|_| self.inventory.from_api).map(|(name, _)| format!("pod/{name}"));
        aim(name.unwrap_or_default(), address, speech, pod.map(|(_, pod)| pod.node.as_str()))
    }

    pub(super) fn pod_aims(&mut self, name: &str, wanted: Option<&Port>) -> Result<Vec<Aim>> {
        let pod = self.inventory.pods.get(name).with_context(|| self.no_such("pod", name))?;
        let label = format!("pod/{name}");
        ensure!(!pod.addresses.is_empty(), "{label} has no address yet; `kubectl describe` it");
        let declared = pod.ports.iter().filter(|port| self.is_wanted(&label, port, wanted));
        let ports = match (declared.cloned().collect::<Vec<_>>(), wanted) {
            (ports, _) if !ports.is_empty() => ports,
            (_, Some(&Port::Number(number))) => self.undeclared(number),
            _ => {
                bail!("name a port number, as in {label}:8080; the pod declares {}", listed(pod.ports.iter()))
            }
        };
        let aims = |port: &NamedPort| {
            let at = |&address: &IpAddr| SocketAddr::new(address, port.number);
            pod.addresses
                .iter()
                .map(|it| aim(label.clone(), at(it), speech(port), Some(&pod.node)))
                .collect::<Vec<_>>()
        };
        Ok(ports.iter().flat_map(aims).collect())
    }

    /// Where the address and port are a Service's, its backends too.
    pub(super) fn address_aims(&mut self, address: SocketAddr) -> Vec<Aim> {
        let (inventory, ip) = (self.inventory, address.ip());
        let on_node = inventory.node_at(ip);
        let mut aims = Vec::new();
        for (name, service) in &inventory.services {
            let own = service.cluster_addresses.contains(&ip) || service.outer_addresses.contains(&ip);
            for port in &service.ports {
                let by_node = on_node.is_some() && port.node_port == Some(address.port());
                let leads_here = by_node || own && port.port.number == address.port();
                if leads_here && self.is_wanted(&format!("svc/{name}"), &port.port, None) {
                    aims.extend(self.port_aims(name, service, port, &[address]));
                    self.nodes.extend(on_node.map(str::to_owned));
                }
            }
        }
        if !aims.is_empty() {
            return aims;
        }
        let declared = inventory.pod_at(ip).into_iter().flat_map(|(_, pod)| &pod.ports);
        let fits = |port: &&NamedPort| {
            port.number == address.port()
                && port.proto != Proto::SCTP
                && self.request.proto.is_none_or(|proto| proto == port.proto)
        };
        let declared: Vec<_> = declared.filter(fits).cloned().collect();
        let ports = if declared.is_empty() { self.undeclared(address.port()) } else { declared };
        ports.iter().map(|port| self.named_aim(address, speech(port))).collect()
    }

    pub(super) fn kubelet_aim(&self, name: &str) -> Option<Aim> {
        let node = self.inventory.nodes.get(name)?;
        let address = SocketAddr::new(*node.addresses.first()?, node.kubelet_port);
        Some(aim(format!("node/{name}"), address, Speech::Tls, Some(name)))
    }
}

fn listed<'a>(ports: impl Iterator<Item = &'a NamedPort>) -> String {
    let described = |port: &NamedPort| match port.name.as_str() {
        "" => format!("{}/{}", port.number, port.proto),
        name => format!("{}/{} ({name})", port.number, port.proto),
    };
    let ports: Vec<_> = ports.map(described).collect();
    if ports.is_empty() { "none".to_owned() } else { ports.join(", ") }
}
