//! The clients and the targets of a whole cluster: its workloads, and the paths that it needs itself.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;

use podpath_recording::Proto;

use super::is_among;
use crate::kubernetes::policy::{Action, Condition, End, Policy, Port, Rule};
use crate::kubernetes::{ExtensionServer, Name, Objects, Pod, Reference, Workload};
use crate::policy::Side;
use crate::policy::reach::groups::{Group, Grouper};
use crate::policy::reach::parties::{Member, api_servers};
use crate::policy::reach::servers::Listener;
use crate::policy::reach::{Checkpoint, Evaluator};

/// Beyond this many, equal nodes answer for each other.
const MAX_NODES: usize = 16;
/// How many of the ports that the change names are added to a workload's own.
const MAX_NAMED_PORTS: usize = 8;
/// Stands for any port of a workload that declares none.
const ANY_PORT: (Proto, u16) = (Proto::TCP, 80);
/// RKE2's agents keep a tunnel to this port of each server.
const SUPERVISOR_PORT: u16 = 9345;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientKind {
    ApiServer,
    /// A kubelet calls only the API server.
    Node,
    Workload,
}

pub struct Client {
    pub name: String,
    pub kind: ClientKind,
    /// In [`Cluster::senders`].
    pub senders: Range<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    Dns,
    ApiServer,
    Kubelet,
    /// The API server calls it, as this APIService or webhook.
    Extension(String),
}

/// One port of a workload, a node or the API server.
pub struct Target {
    pub name: String,
    pub proto: Proto,
    pub port: u16,
    pub role: Option<Role>,
    /// In [`Cluster::receivers`].
    pub receivers: Range<usize>,
}

impl Target {
    pub fn is_called_by(&self, client: &Client) -> bool {
        match client.kind {
            ClientKind::Node => self.role == Some(Role::ApiServer),
            ClientKind::ApiServer => self.role != Some(Role::ApiServer),
            ClientKind::Workload => true,
        }
    }

    /// What the cluster needs that client's calls for.
    pub fn role_for(&self, client: &Client) -> Option<&str> {
        match self.role.as_ref()? {
            Role::Dns => Some("DNS"),
            Role::ApiServer => Some("the API server"),
            Role::Kubelet => Some("the kubelet"),
            Role::Extension(name) => (client.kind == ClientKind::ApiServer).then_some(name),
        }
    }
}

pub struct Receiver<'a> {
    pub group: Group<'a>,
    pub proto: Proto,
    pub port: u16,
}

#[derive(Default)]
pub struct Cluster<'a> {
    pub clients: Vec<Client>,
    pub targets: Vec<Target>,
    pub senders: Vec<Group<'a>>,
    pub receivers: Vec<Receiver<'a>>,
    pub workloads: usize,
}

type Ports = BTreeMap<(Proto, u16), Option<Role>>;

impl<'a> Cluster<'a> {
    /// In the IP version of the pods' first addresses. `changed` are the policies that the change adds or removes.
    pub fn new(evaluators: [&Evaluator<'a>; 2], grouper: &Grouper<'_, 'a>, changed: &[&Policy]) -> Self {
        let objects = evaluators[1].objects;
        let ipv6 = objects.pods().find_map(|pod| pod.addresses.first()).is_some_and(IpAddr::is_ipv6);
        let of_version = |member: &Member| member.address.is_ipv6() == ipv6;
        let mut cluster = Self::default();

        let servers: Vec<_> = api_servers(objects).into_iter().filter(of_version).collect();
        cluster.add_client(
            Reference::ApiServer,
            ClientKind::ApiServer,
            servers.iter().copied().map(Group::of),
        );
        cluster.add_api_server(objects, &servers, of_version);
        let mut nodes: Vec<_> = objects.nodes().flat_map(Member::of_node).filter(of_version).collect();
        if nodes.len() > MAX_NODES {
            nodes = grouper.groups(nodes).into_iter().flat_map(Group::members).collect();
        }
        for member in nodes {
            let Some(node) = member.node.and_then(|name| objects.node(name)) else { continue };
            let (name, group) = (Reference::Node(node.name.clone()), [Group::of(member)]);
            cluster.add_target(&name, (Proto::TCP, node.kubelet_port()), Some(Role::Kubelet), &group);
            cluster.add_client(name, ClientKind::Node, group);
        }

        let mut workloads: BTreeMap<Workload, Vec<&Pod>> = BTreeMap::new();
        objects.pods().for_each(|pod| workloads.entry(Workload::of(pod)).or_default().push(pod));
        let served = served_ports(objects);
        let denied_everywhere = named_ports(changed.iter().copied(), Side::Egress);
        for (workload, pods) in workloads {
            let groups = grouper.groups(pods.iter().flat_map(|pod| Member::of_pod(pod)).filter(of_version));
            let Some(first) = groups.first() else { continue };
            let mut ports = own_ports(&pods, &served);
            if let Some(pod) = first.first.isolated_pod() {
                let selecting =
                    evaluators.iter().flat_map(|it| it.selecting(Checkpoint::pod(pod, Side::Ingress)));
                let selecting = selecting.filter(|policy| is_among(policy, changed));
                let named = named_ports(selecting, Side::Ingress);
                let any = ports.is_empty().then_some(ANY_PORT);
                for port in named.into_iter().chain(denied_everywhere.iter().copied()).chain(any) {
                    ports.entry(port).or_default();
                }
            }
            let name = Reference::Workload(workload);
            ports.into_iter().for_each(|(port, role)| cluster.add_target(&name, port, role, &groups));
            cluster.add_client(name, ClientKind::Workload, groups);
            cluster.workloads += 1;
        }
        cluster
    }

    fn add_client(&mut self, name: Reference, kind: ClientKind, groups: impl IntoIterator<Item = Group<'a>>) {
        let first = self.senders.len();
        self.senders.extend(groups);
        self.clients.push(Client { name: name.to_string(), kind, senders: first..self.senders.len() });
    }

    fn add_target(
        &mut self,
        name: &Reference,
        (proto, port): (Proto, u16),
        role: Option<Role>,
        groups: &[Group<'a>],
    ) {
        let first = self.receivers.len();
        self.receivers.extend(groups.iter().map(|&group| Receiver { group, proto, port }));
        self.targets.push(Target {
            name: name.to_string(),
            proto,
            port,
            role,
            receivers: first..self.receivers.len(),
        });
    }

    fn add_api_server(
        &mut self,
        objects: &'a Objects,
        servers: &[Member<'a>],
        of_version: impl Fn(&Member) -> bool,
    ) {
        let nodes = servers.iter().filter_map(|server| Some((objects.node(server.node?)?, *server)));
        let published = objects.kubernetes_service().and_then(|service| {
            Some((service, Listener::of_service(service, service.ports.first()?, objects)))
        });
        let published = published.filter(|(_, listener)| !listener.servers.is_empty());
        if let Some((service, Listener { proto, port, servers, .. })) = &published {
            let (proto, first) = (*proto, self.receivers.len());
            let servers = servers.iter().filter(|(server, _)| of_version(server));
            self.receivers.extend(servers.map(|&(server, port)| Receiver {
                group: Group::of(server),
                proto,
                port,
            }));
            let name = Reference::Service(service.name.clone()).to_string();
            let receivers = first..self.receivers.len();
            self.targets.push(Target { name, proto, port: *port, role: Some(Role::ApiServer), receivers });
        }
        for (node, member) in nodes {
            let usual = published.is_none().then_some(6443);
            for port in
                usual.into_iter().chain(node.kubelet_version.contains("+rke2").then_some(SUPERVISOR_PORT))
            {
                let name = Reference::Node(node.name.clone());
                self.add_target(&name, (Proto::TCP, port), Some(Role::ApiServer), &[Group::of(member)]);
            }
        }
    }
}

/// The ports that Services send to, by pod.
fn served_ports(objects: &Objects) -> BTreeMap<&Name, Ports> {
    let api_services =
        objects.api_services().filter_map(|it| Some((it.server.as_ref()?, "APIService", &it.name)));
    let webhooks = objects.webhook_configurations().flat_map(|configuration| &configuration.webhooks);
    let extensions = api_services.chain(webhooks.map(|it| (&it.server, "webhook", &it.name)));
    let extensions: Vec<_> = extensions.collect();

    let mut served: BTreeMap<_, Ports> = BTreeMap::new();
    for (service, port) in objects.services().flat_map(|it| it.ports.iter().map(move |port| (it, port))) {
        let is_called = |server: &ExtensionServer| matches!(server, ExtensionServer::Service(name, number) if *name == service.name && *number == port.port);
        let role = match extensions.iter().find(|(server, ..)| is_called(server)) {
            Some((_, kind, name)) => Some(Role::Extension(format!("the {kind} {name}"))),
            None if service.name.name.contains("metrics-server") => {
                Some(Role::Extension("metrics".to_owned()))
            }
            None => (port.port == 53).then_some(Role::Dns),
        };
        for endpoint in objects.endpoints(&service.name, port) {
            let Some(pod) = endpoint.pod.or_else(|| Some(&objects.pod_at(endpoint.address)?.name)) else {
                continue;
            };
            let known = served.entry(pod).or_default().entry((port.protocol.0, endpoint.port)).or_default();
            *known = known.take().or_else(|| role.clone());
        }
    }
    served
}

fn own_ports(pods: &[&Pod], served: &BTreeMap<&Name, Ports>) -> Ports {
    let mut ports = Ports::new();
    for pod in pods {
        ports.extend(served.get(&pod.name).into_iter().flatten().map(|(port, role)| (*port, role.clone())));
        for port in &pod.ports {
            let role = (port.container_port == 53).then_some(Role::Dns);
            ports.entry((port.protocol.0, port.container_port)).or_insert(role);
        }
    }
    ports
}

/// The first port of each range in these policies' rules. Of egress, which bears on all workloads, only what is denied.
fn named_ports<'p>(policies: impl Iterator<Item = &'p Policy>, side: Side) -> Vec<(Proto, u16)> {
    let rules = policies.flat_map(|policy| policy.rules(side).unwrap_or_default());
    let ports: BTreeSet<_> = rules
        .filter(|rule| side == Side::Ingress || rule.action == Action::Deny)
        .flat_map(ports_of)
        .collect();
    ports.into_iter().take(MAX_NAMED_PORTS).collect()
}

fn ports_of(rule: &Rule) -> Vec<(Proto, u16)> {
    let (mut proto, mut found) = (Proto::TCP, Vec::new());
    for condition in &rule.conditions {
        match condition {
            Condition::Protocol { negated: false, proto: own } => proto = *own,
            Condition::Ports { end: End::Destination, ports, .. } => {
                found.extend(ports.iter().filter_map(|it| match &it.port {
                    Port::Range(range) => Some((it.proto.unwrap_or(proto), *range.start().max(&1))),
                    _ => None,
                }));
            }
            _ => {}
        }
    }
    found
}
