//! Each node must have each Service's rules, with backends that the EndpointSlices list. A node may have fewer
//! backends than another, because traffic policies and topology hints choose some for it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use super::service_rules::{Frontend, ProxiedPort};
use super::{Cluster, Controller, MAX_NAMED, Member, inferred};
use crate::diagnose::Cause;
use crate::kubernetes::Service;
use crate::{Finding, Fix, prose};
use podpath_recording::{Firewall, Link, Proto, Section};

/// How a node's rules for one Service port are out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lag {
    NoRule,
    NoBackend,
    StaleBackend(SocketAddr),
    /// The Service no longer exists.
    Deleted,
}

impl Lag {
    /// Whether another node's rules for the same port do not have this fault.
    fn is_absent_from(self, port: Option<&ProxiedPort>) -> bool {
        match self {
            Self::NoRule => port.is_some(),
            Self::NoBackend => port.is_some_and(|port| !port.backends.is_empty()),
            Self::StaleBackend(backend) => port.is_none_or(|port| !port.backends.contains(&backend)),
            Self::Deleted => port.is_none(),
        }
    }
}

/// One port of a Service, as the objects and all nodes have it.
pub struct ServiceView<'c, 'a> {
    cluster: &'c Cluster<'a>,
    pub frontend: Frontend,
    service: Option<&'a Service>,
    /// None where the objects have no EndpointSlice for it.
    listed: Option<Listed>,
    /// The nodes that have any Service's rules, each with those of this one.
    nodes: Vec<(&'c Member<'a>, Option<&'c ProxiedPort>)>,
}

struct Listed {
    ready: BTreeSet<SocketAddr>,
    /// kube-proxy uses these too, while none is ready.
    terminating: BTreeSet<SocketAddr>,
}

impl Member<'_> {
    /// Whether eBPF programs, Open vSwitch or another user of IPVS may do kube-proxy's work.
    fn has_other_proxy(&self) -> bool {
        let translates =
            |link: &Link| !link.programs.is_empty() || link.kind.as_deref() == Some("openvswitch");
        let has_ipvs =
            !self.state.virtual_servers.is_empty() && self.state.link_named("kube-ipvs0").is_none();
        self.service_rules().is_empty() && (has_ipvs || self.state.links.iter().any(translates))
    }

    /// Whether a Service that its rules lack is really missing. A bundle that has kube-proxy's rules has them all.
    pub fn has_service_rules(&self) -> bool {
        let mut unread = self.state.firewall.iter().flat_map(|firewall| &firewall.unread);
        self.has_all_rules()
            || (!self.service_rules().is_empty() && unread.all(|(_, why)| why == Firewall::NOT_COLLECTED))
    }

    pub fn has_all_rules(&self) -> bool {
        self.state.firewall.as_ref().is_some_and(|firewall| firewall.unread.is_empty())
            && (self.state.has(Section::VirtualServers) || self.state.link_named("kube-ipvs0").is_none())
    }
}

impl Cluster<'_> {
    /// What a packet for `address` is for on that node.
    pub fn frontend(&self, member: &Member<'_>, address: SocketAddr, proto: Proto) -> Frontend {
        let exact = Frontend { address, proto };
        let is_listed =
            || self.objects.services().any(|service| service.addresses().any(|it| it == address.ip()));
        let is_written = || self.members.iter().any(|it| it.service_rules().of(exact).next().is_some());
        match member.state.device_of(address.ip()).is_some() && !is_written() && !is_listed() {
            true => Frontend::node_port(address.is_ipv6(), address.port(), proto),
            false => exact,
        }
    }
}

impl<'c, 'a> ServiceView<'c, 'a> {
    /// `address` is the frontend's own, or for a node port that of some node.
    pub fn new(cluster: &'c Cluster<'a>, frontend: Frontend, address: IpAddr) -> Self {
        let (objects, number) = (cluster.objects, frontend.address.port());
        let service = objects.service_at(address, number, frontend.proto);
        let listed = service.filter(|service| objects.has_endpoint_slices(&service.name)).map(|service| {
            let ports = service.ports.iter().filter(|port| {
                port.protocol.0 == frontend.proto
                    && (if frontend.is_node_port() { port.node_port } else { Some(port.port) })
                        == Some(number)
            });
            let endpoints = ports.flat_map(|port| objects.endpoints(&service.name, port));
            let usable = endpoints
                .filter(|it| it.address.is_ipv6() == address.is_ipv6() && (it.ready || it.terminating));
            let (ready, terminating): (Vec<_>, Vec<_>) = usable.partition(|endpoint| endpoint.ready);
            let [ready, terminating] =
                [ready, terminating].map(|all| all.iter().map(|it| it.socket_address()).collect());
            Listed { ready, terminating }
        });
        let proxied = cluster
            .members
            .iter()
            .filter(|member| member.has_service_rules() && !member.service_rules().is_empty());
        let nodes =
            proxied.map(|member| (member, member.service_rules().of(frontend).next().map(|(_, port)| port)));
        Self { cluster, frontend, service, listed, nodes: nodes.collect() }
    }

    fn others<'s>(
        &'s self,
        of: &'s Member<'_>,
    ) -> impl Iterator<Item = (&'c Member<'a>, Option<&'c ProxiedPort>)> + Clone + 's {
        self.nodes.iter().copied().filter(move |(member, _)| member.name != of.name)
    }

    /// `is_gone` says whether it is known that no pod has an address.
    pub fn lag(&self, member: &Member<'_>, is_gone: &dyn Fn(IpAddr) -> bool) -> Option<Lag> {
        let mut ports = member.service_rules().of(self.frontend).map(|(_, port)| port).peekable();
        if ports.peek().is_none() {
            return self.lacks_rule(member).then_some(Lag::NoRule);
        }
        ports.find_map(|port| self.lag_of(member, port, is_gone))
    }

    pub(super) fn lag_of(
        &self,
        member: &Member<'_>,
        port: &ProxiedPort,
        is_gone: &dyn Fn(IpAddr) -> bool,
    ) -> Option<Lag> {
        if self.service.is_none() && self.holders() < self.nodes.len() - self.holders() {
            return Some(Lag::Deleted);
        }
        if port.backends.is_empty() {
            return (!port.lacks_local_backend && self.lacks_backend(member, is_gone))
                .then_some(Lag::NoBackend);
        }
        port.backends.iter().copied().find(|&it| self.is_stale(member, it, is_gone)).map(Lag::StaleBackend)
    }

    fn holders(&self) -> usize {
        self.nodes.iter().filter(|(_, port)| port.is_some()).count()
    }

    fn lacks_rule(&self, member: &Member<'_>) -> bool {
        let address = self.frontend.address.ip();
        let is_required =
            |service: &Service| self.frontend.is_node_port() || service.cluster_addresses.contains(&address);
        let is_usual = self.holders() > 0 && 2 * self.holders() >= self.nodes.len();
        member.has_service_rules()
            && member.is_node()
            && !member.has_other_proxy()
            && (self.service.is_some_and(is_required) || is_usual)
    }

    fn lacks_backend(&self, member: &Member<'_>, is_gone: &dyn Fn(IpAddr) -> bool) -> bool {
        // A node that serves a Service only from its own pods proves nothing about the others.
        let is_shared = |holder: &Member<'_>, backend: &SocketAddr| {
            let is_own = holder.pod_range_of(backend.ip()).is_some() || holder.has_address(backend.ip());
            !is_gone(backend.ip()) && (!is_own || self.listed.is_some())
        };
        let others = self.others(member).filter_map(|(other, port)| Some((other, port?)));
        let serving = others
            .clone()
            .filter(|(other, port)| port.backends.iter().any(|it| is_shared(other, it)))
            .count();
        match &self.listed {
            _ if self.service.is_some_and(|service| service.node_local) => false,
            Some(listed) => !listed.ready.is_empty() && (serving > 0 || others.count() == 0),
            None => serving > 0 && serving >= others.filter(|(_, port)| port.backends.is_empty()).count(),
        }
    }

    /// The objects may have been saved at another time, so they need a second witness: another node, or the pod's absence.
    pub fn is_stale(
        &self,
        member: &Member<'_>,
        backend: SocketAddr,
        is_gone: &dyn Fn(IpAddr) -> bool,
    ) -> bool {
        let is_disputed =
            || self.others(member).any(|(_, port)| Lag::StaleBackend(backend).is_absent_from(port));
        match &self.listed {
            Some(listed) if listed.ready.contains(&backend) || listed.terminating.contains(&backend) => false,
            Some(_) => is_gone(backend.ip()) || (is_disputed() && !self.is_newer_than_objects(backend.ip())),
            None => is_disputed() && is_gone(backend.ip()),
        }
    }

    /// For an address that is not gone: a pod has it, and the objects do not know that pod.
    fn is_newer_than_objects(&self, address: IpAddr) -> bool {
        let objects = self.cluster.objects;
        self.cluster.pod_owner(address).is_some_and(Member::is_read)
            && objects.pod_at(address).is_none()
            && objects.pods().next().is_some()
    }

    /// The EndpointSlices are wrong themselves, and kube-proxy only follows them.
    pub fn lists_unknown_pod(&self, backend: SocketAddr) -> bool {
        self.listed.as_ref().is_some_and(|listed| listed.ready.contains(&backend))
            && self.is_newer_than_objects(backend.ip())
    }

    /// The other nodes' rules are the same, so only the objects say that they are wrong.
    pub fn is_unanimous(&self, member: &Member<'_>, lag: Lag) -> bool {
        let mut others = self.others(member).peekable();
        others.peek().is_some()
            && !member.service_rules().is_empty()
            && !others.any(|(_, port)| lag.is_absent_from(port))
    }

    /// As in `the Service shop/web`.
    pub fn name(&self) -> String {
        let label = self.nodes.iter().find_map(|(_, port)| (*port)?.label.as_deref()?.split(':').next());
        match (self.service, label) {
            (Some(service), _) => format!("the Service {}", service.name),
            (None, Some(label)) => format!("the Service {label}"),
            (None, None) => format!("the Service at {}", self.frontend.address),
        }
    }

    pub fn explain(&self, member: &Member<'_>, lag: Lag) -> Finding {
        let (node, service) = (member.name, self.name());
        let (fix, is_unanimous) =
            (self.cluster.restart(Controller::KubeProxy, member), self.is_unanimous(member, lag));
        let what = match lag {
            Lag::NoRule if is_unanimous => {
                format!("kube-proxy has no rule for {service} on any recorded node")
            }
            Lag::StaleBackend(backend) if is_unanimous => {
                format!(
                    "kube-proxy sends {service} to {backend} on every recorded node, and no pod has that address"
                )
            }
            Lag::NoRule if member.service_rules().is_empty() => {
                format!(
                    "kube-proxy on {node} has written no Service rules, so nothing translates the address of {service}"
                )
            }
            Lag::NoRule => format!("kube-proxy on {node} is behind, and has no rule for {service}"),
            Lag::NoBackend => format!("kube-proxy on {node} is behind, and has no backend for {service}"),
            Lag::StaleBackend(backend) => {
                format!("kube-proxy on {node} is behind, and still sends {service} to {backend}")
            }
            Lag::Deleted => format!("kube-proxy on {node} is behind, and still has rules for {service}"),
        };
        let save_again =
            |advice| format!("Save the objects again. If they still differ from the rules: {advice}");
        let advice = fix.advice.clone().map(|advice| if is_unanimous { save_again(advice) } else { advice });
        inferred(Cause::ServiceRules, what)
            .noting(self.according_to_objects(lag))
            .noting(self.according_to_others(member, lag))
            .fix(Fix { advice, ..fix })
    }

    /// For a packet that got past kube-proxy's rejection of a Service without endpoints.
    pub fn without_endpoints(&self, member: &Member<'_>) -> Option<Finding> {
        let mut ports = member.service_rules().of(self.frontend).map(|(_, port)| port);
        ports.next().filter(|port| {
            port.backends.is_empty() && !port.lacks_local_backend && !self.frontend.is_node_port()
        })?;
        let finding = inferred(Cause::NoEndpoints, format!("{} has no endpoints", self.name()))
            .because("Another rule accepted the packet before kube-proxy's could reject it, so the client gets no error.")
            .fix_advice("Give the Service a ready pod. Check its selector, and its pods' readiness.");
        Some(finding)
    }

    fn according_to_objects(&self, lag: Lag) -> Option<String> {
        let ready = match self.listed.as_ref().map(|listed| &listed.ready) {
            Some(ready) if ready.is_empty() => " It has no ready endpoint.".to_owned(),
            Some(ready) => format!(" Its ready endpoints are: {}.", addresses(ready)),
            None => String::new(),
        };
        let fact = match lag {
            Lag::StaleBackend(backend) if self.listed.is_some() => {
                format!("{backend} is not a ready endpoint in any EndpointSlice of it")
            }
            Lag::StaleBackend(backend) => return Some(format!("No pod has the address {}.", backend.ip())),
            Lag::NoRule | Lag::NoBackend => self.service.map(|_| "the Service exists".to_owned())?,
            Lag::Deleted => return None,
        };
        Some(format!("According to the saved Kubernetes objects, {fact}.{ready}"))
    }

    fn according_to_others(&self, member: &Member<'_>, lag: Lag) -> Option<String> {
        let (nodes, ports): (Vec<&str>, Vec<_>) = self
            .others(member)
            .filter(|&(_, port)| lag.is_absent_from(port))
            .map(|(other, port)| (other.name, port))
            .unzip();
        let backends: BTreeSet<SocketAddr> =
            ports.iter().flatten().flat_map(|port| &port.backends).copied().collect();
        let nodes = prose::list(&nodes, MAX_NAMED);
        Some(match ports.first() {
            Some(_) if !backends.is_empty() => format!("The rules on {nodes} send it to {}.", addresses(&backends)),
            Some(Some(_)) => format!("The rules on {nodes} have it with no backend."),
            Some(None) => format!("The rules on {nodes} do not have that Service."),
            None if self.cluster.others(member).any(Member::has_service_rules) => {
                "The other recorded nodes are no different. So every kube-proxy is behind, or the objects were saved at another time.".to_owned()
            }
            None => "This holds if the objects were saved at that time. Another node's recording would confirm it.".to_owned(),
        })
    }
}

fn addresses(all: &BTreeSet<SocketAddr>) -> String {
    prose::list(&all.iter().map(ToString::to_string).collect::<Vec<_>>(), MAX_NAMED)
}
