//! From the names of clients and targets to the connections that they stand for, and to an answer for each pair.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{anyhow, bail, ensure};
use podpath_recording::Proto;

use super::groups::{Group, Grouper};
use super::parties::{Member, api_server_is_tunnelled, api_servers, tunnel_end};
use super::servers::{Called, Listener, listeners};
use super::{Evaluator, Packet, Question, Reply};
use crate::kubernetes::{Objects, Pod, PortRef, Reference};

/// Up to this many pairs of a client and a server, each is evaluated. Beyond it, equal ones answer for each other.
const MAX_PAIRS: usize = 2000;

#[derive(Clone, Debug)]
pub struct Client {
    written: String,
    reference: Reference,
}

#[derive(Clone, Debug)]
pub struct Target {
    /// Without the port.
    pub(super) written: String,
    pub(super) reference: Reference,
    pub(super) port: Option<PortRef>,
}

impl FromStr for Client {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Reference::Service(_) => {
                Err("a Service sends nothing; name its pods, as in deploy/NS/NAME".to_owned())
            }
            reference => Ok(Self { written: text.to_owned(), reference }),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let split = text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err());
        let (written, port) = split.map_or((text, None), |(name, port)| (name, Some(port)));
        let written = written.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(written);
        let port = port.map(str::parse);
        Ok(Self { written: written.to_owned(), reference: written.parse()?, port: port.transpose()? })
    }
}

impl Target {
    pub(super) fn port_number(&self) -> Option<u16> {
        if let Some(PortRef::Number(number)) = self.port { Some(number) } else { None }
    }
}

/// Why a name stands for nothing.
pub(super) enum Unresolved {
    /// The question is wrong.
    Error(anyhow::Error),
    /// The objects don't say.
    Unknown(String),
}

impl From<anyhow::Error> for Unresolved {
    fn from(error: anyhow::Error) -> Self {
        Self::Error(error)
    }
}

/// Keeps an unknown for the reply, and returns an error.
fn unless_error<T>(resolved: Result<T, Unresolved>) -> anyhow::Result<Result<T, String>> {
    match resolved {
        Ok(value) => Ok(Ok(value)),
        Err(Unresolved::Unknown(reason)) => Ok(Err(reason)),
        Err(Unresolved::Error(error)) => Err(error),
    }
}

/// One reply for each client, target and port. With `changed`, they are about those objects, and have `before`.
pub fn ask(
    objects: &Objects,
    changed: Option<&Objects>,
    clients: &[Client],
    targets: &[Target],
    proto: Option<Proto>,
) -> anyhow::Result<Vec<Reply>> {
    let (now, before) =
        (Evaluator::new(changed.unwrap_or(objects)), changed.map(|_| Evaluator::new(objects)));
    let evaluators: Vec<_> = before.iter().chain([&now]).collect();
    let grouper = LazyCell::new(|| Grouper::new(&evaluators));
    let resolve = |target| Ok((target, unless_error(listeners(target, proto, objects))?));
    let targets = targets.iter().map(resolve).collect::<anyhow::Result<Vec<_>>>()?;

    let mut replies = Vec::new();
    for client in clients {
        let senders = unless_error(members(&client.reference, objects))?;
        for (target, listeners) in &targets {
            let new = |proto, port| Reply::new(&client.written, &target.written, proto, port);
            let unknown = |reply, reason: &String| Reply {
                reason: Some(reason.clone()),
                before: changed.map(|_| super::Reach::Unknown),
                ..reply
            };
            if let Err(reason) = listeners {
                replies.push(unknown(new(proto.unwrap_or(Proto::TCP), target.port_number()), reason));
            }
            for listener in listeners.iter().flatten() {
                let pairs = Pairs { objects, client, listener, grouper: &|| &*grouper };
                let reply = new(listener.proto, Some(listener.port));
                replies.push(
                    match senders.as_ref().map_err(String::clone).and_then(|it| pairs.questions(it)) {
                        Ok(questions) => reply.answered(&questions, &now, before.as_ref()),
                        Err(reason) => unknown(reply, &reason),
                    },
                );
            }
        }
    }
    Ok(replies)
}

/// Of anything but a Service.
pub(super) fn members<'a>(
    reference: &Reference,
    objects: &'a Objects,
) -> Result<Vec<Member<'a>>, Unresolved> {
    let lacking =
        |kinds| Unresolved::Unknown(format!("the objects hold no {kinds}, so {reference} is not known"));
    let members: Vec<_> = match reference {
        Reference::Address(address) => vec![Member::at(*address, objects)],
        Reference::ApiServer => api_servers(objects),
        Reference::Node(_) if objects.nodes().len() == 0 => return Err(lacking("nodes")),
        Reference::Node(name) => {
            Member::of_node(objects.node(name).ok_or_else(|| anyhow!(reference.not_found(objects)))?)
                .collect()
        }
        _ if objects.pods().next().is_none() => return Err(lacking("pods")),
        _ => existing_pods(reference, objects)?.into_iter().flat_map(Member::of_pod).collect(),
    };
    match reference {
        _ if !members.is_empty() => Ok(members),
        Reference::ApiServer => Err(lacking("control-plane node and no endpoint of the Service kubernetes")),
        _ => Err(Unresolved::Unknown(format!("{reference} has no address yet"))),
    }
}

fn existing_pods<'a>(reference: &Reference, objects: &'a Objects) -> anyhow::Result<Vec<&'a Pod>> {
    let pods = reference.pods(objects);
    if let (Reference::Workload(workload), []) = (reference, pods.as_slice())
        && objects.pod(&workload.name).is_some_and(Pod::is_finished)
    {
        bail!("the pod {} has finished", workload.name);
    }
    ensure!(!pods.is_empty(), reference.not_found(objects));
    Ok(pods)
}

/// The connections from one client's members to one port of a target.
struct Pairs<'p, 'a> {
    objects: &'a Objects,
    client: &'p Client,
    listener: &'p Listener<'a>,
    grouper: &'p dyn Fn() -> &'p Grouper<'p, 'a>,
}

impl<'a> Pairs<'_, 'a> {
    fn questions(&self, senders: &[Member<'a>]) -> Result<Vec<Question>, String> {
        let servers = &self.listener.servers;
        if servers.is_empty() {
            return Err(self.listener.why_empty(self.objects));
        }
        // Of two IP versions, the one that the target lists first.
        let is_shared = |ipv6: &bool| senders.iter().any(|it| it.address.is_ipv6() == *ipv6);
        let ipv6 = servers.iter().map(|(server, _)| server.address.is_ipv6()).find(is_shared);
        let ipv6 = ipv6.ok_or("the client and the target have no IP version in common")?;
        let is_many = senders.len() * servers.len() > MAX_PAIRS;
        let reduced = |members: Vec<Member<'a>>, may_group: bool| -> Vec<_> {
            let members = members.into_iter().filter(|member| member.address.is_ipv6() == ipv6);
            match is_many && may_group {
                true => (self.grouper)().groups(members).into_iter().flat_map(Group::members).collect(),
                false => members.collect(),
            }
        };

        let senders = reduced(senders.to_vec(), true);
        let is_tunnelled =
            self.client.reference == Reference::ApiServer && api_server_is_tunnelled(self.objects);
        let mut questions = BTreeSet::new();
        for port in servers.iter().map(|&(_, port)| port).collect::<BTreeSet<_>>() {
            let on_port = servers.iter().filter(|(_, own)| *own == port).map(|&(server, _)| server);
            for server in reduced(on_port.collect(), !self.listener.is_node_local()) {
                let own_node = tunnel_end(&server, self.objects).filter(|_| is_tunnelled);
                for sender in own_node.as_ref().map_or(senders.as_slice(), std::slice::from_ref) {
                    questions.extend(self.between(sender, &server, port));
                }
            }
        }
        // A pod that calls itself meets no policy, and says nothing about the others.
        let is_to_itself = |it: &Question| it.packet.source == it.packet.destination && it.service.is_none();
        if !questions.iter().all(is_to_itself) {
            questions.retain(|question| !is_to_itself(question));
        }
        match questions.is_empty() {
            true => Err(self.listener.why_unreachable()),
            false => Ok(questions.into_iter().collect()),
        }
    }

    /// None where kube-proxy never sends that client to that backend.
    fn between(&self, sender: &Member<'a>, server: &Member<'a>, port: u16) -> Vec<Question> {
        let (proto, source, destination) = (self.listener.proto, sender.address, server.address);
        let packet = Packet { proto, source, source_port: None, destination, port };
        let through = |called: SocketAddr| Question { packet, service: Some(called) };
        let of_version = |address: &IpAddr| address.is_ipv6() == source.is_ipv6();
        let Some((service, service_port)) = self.listener.service else { return vec![packet.into()] };
        let on_node = |node: &Member| Some(through(SocketAddr::new(node.address, service_port.node_port?)));
        match (self.listener.called, sender.node) {
            (Called::NodePort(node), _) if service.external_local && node.node != server.node => Vec::new(),
            (Called::NodePort(node), _) => on_node(&node).into_iter().collect(),
            (_, Some(node)) if service.node_local && server.node != Some(node) => Vec::new(),
            (Called::Address(address), Some(_)) => vec![through(SocketAddr::new(address, service_port.port))],
            // From outside, a load balancer hands it to the node port of any node, or of the backend's own.
            (_, None)
                if self.client.reference != Reference::ApiServer && service_port.node_port.is_some() =>
            {
                let nodes =
                    self.objects.nodes().flat_map(Member::of_node).filter(|it| of_version(&it.address));
                let (own, others): (Vec<_>, Vec<_>) = nodes.partition(|node| node.node == server.node);
                let others =
                    if service.external_local { Vec::new() } else { (self.grouper)().groups(others) };
                own.iter().chain(others.iter().map(|group| &group.first)).filter_map(on_node).collect()
            }
            // A headless Service has no address, and an outside client needs its own route to the pod.
            (_, node) => {
                let address =
                    service.cluster_addresses.iter().copied().find(of_version).filter(|_| node.is_some());
                vec![Question { packet, service: address.map(|it| SocketAddr::new(it, service_port.port)) }]
            }
        }
    }
}
