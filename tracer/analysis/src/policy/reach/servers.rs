//! The ports of a target, and who serves each.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::anyhow;
use podpath_recording::Proto;

use super::ask::{Target, Unresolved, members};
use super::parties::Member;
use crate::kubernetes::{Name, Objects, PortRef, Reference, Service, ServicePort};

/// One port of a target.
pub(super) struct Listener<'a> {
    pub proto: Proto,
    pub port: u16,
    /// Each with its own port.
    pub servers: Vec<(Member<'a>, u16)>,
    pub service: Option<(&'a Service, &'a ServicePort)>,
    pub called: Called<'a>,
}

/// How the target was named.
#[derive(Clone, Copy)]
pub(super) enum Called<'a> {
    ByName,
    /// One of the Service's own.
    Address(IpAddr),
    NodePort(Member<'a>),
}

impl<'a> Listener<'a> {
    fn direct(proto: Proto, port: u16, servers: impl IntoIterator<Item = Member<'a>>) -> Self {
        let servers = servers.into_iter().map(|server| (server, port)).collect();
        Self { proto, port, servers, service: None, called: Called::ByName }
    }

    /// kube-proxy uses the ready endpoints.
    pub fn of_service(service: &'a Service, port: &'a ServicePort, objects: &'a Objects) -> Self {
        let ready = objects.endpoints(&service.name, port).filter(|endpoint| endpoint.ready);
        let mut servers: Vec<_> = ready.map(|it| (Member::at(it.address, objects), it.port)).collect();
        let first_is_ipv6 = service.cluster_addresses.first().is_some_and(IpAddr::is_ipv6);
        servers.sort_by_key(|(server, _)| server.address.is_ipv6() != first_is_ipv6);
        Self {
            proto: port.protocol.0,
            port: port.port,
            servers,
            service: Some((service, port)),
            called: Called::ByName,
        }
    }

    /// Whether a backend's node decides who is sent to it.
    pub fn is_node_local(&self) -> bool {
        self.service.is_some_and(|(service, _)| service.node_local || service.external_local)
    }

    fn service_name(&self) -> String {
        self.service.map(|(service, _)| format!("the Service {}", service.name)).unwrap_or_default()
    }

    pub fn why_empty(&self, objects: &Objects) -> String {
        match objects.slices().next() {
            None => format!(
                "the objects hold no EndpointSlices, so the backends of {} are not known",
                self.service_name()
            ),
            Some(_) => format!("{} has no ready endpoint, so no policy is asked", self.service_name()),
        }
    }

    pub fn why_unreachable(&self) -> String {
        format!("{} has the traffic policy Local, and no ready endpoint on that node", self.service_name())
    }
}

/// Never empty. Without a port, all that the target declares.
pub(super) fn listeners<'a>(
    target: &Target,
    proto: Option<Proto>,
    objects: &'a Objects,
) -> Result<Vec<Listener<'a>>, Unresolved> {
    let servers = match &target.reference {
        Reference::Service(name) => return of_service(name, target, proto, objects),
        Reference::ApiServer if target.port.is_none() => {
            return of_service(&Name::new("default", "kubernetes"), target, proto, objects);
        }
        reference => members(reference, objects)?,
    };
    let Some(port) = target.port_number() else { return declared(&servers, target, proto, objects) };
    let declared = servers.iter().filter_map(|server| server.pod).flat_map(|pod| &pod.ports);
    let declared = declared.filter(|it| it.container_port == port).map(|it| it.protocol.0);
    let proto = proto.or(declared.min()).unwrap_or(Proto::TCP);
    let translated = matches!(target.reference, Reference::Address(_) | Reference::Node(_))
        .then(|| behind_address(servers[0], proto, port, objects));
    match (translated.flatten(), &target.reference) {
        (Some(listener), _) => Ok(vec![listener]),
        (None, Reference::Address(address))
            if let Some(service) = objects.services().find(|it| it.cluster_addresses.contains(address)) =>
        {
            Err(anyhow!("{address} is the Service {}, which has no {proto} port {port}", service.name).into())
        }
        (None, _) => Ok(vec![Listener::direct(proto, port, servers)]),
    }
}

fn behind_address<'a>(
    called: Member<'a>,
    proto: Proto,
    port: u16,
    objects: &'a Objects,
) -> Option<Listener<'a>> {
    let service = objects.service_at(called.address, port, proto)?;
    let is_own = service.addresses().any(|own| own == called.address);
    let is_called = |it: &&ServicePort| if is_own { it.port == port } else { it.node_port == Some(port) };
    let service_port = service.ports.iter().filter(|it| it.protocol.0 == proto).find(is_called)?;
    let mut listener = Listener { port, ..Listener::of_service(service, service_port, objects) };
    listener.servers.retain(|(server, _)| server.address.is_ipv6() == called.address.is_ipv6());
    listener.called = if is_own { Called::Address(called.address) } else { Called::NodePort(called) };
    Some(listener)
}

fn of_service<'a>(
    name: &Name,
    target: &Target,
    proto: Option<Proto>,
    objects: &'a Objects,
) -> Result<Vec<Listener<'a>>, Unresolved> {
    let reference = Reference::Service(name.clone());
    if objects.services().next().is_none() {
        return Err(Unresolved::Unknown(format!(
            "the objects hold no Services, so {reference} is not known"
        )));
    }
    let service = objects.service(name).ok_or_else(|| anyhow!(reference.not_found(objects)))?;
    if service.external_name.is_some() {
        return Err(Unresolved::Unknown(format!("{reference} is an ExternalName; ask about its address")));
    }
    let is_asked = |port: &&ServicePort| {
        proto.is_none_or(|proto| proto == port.protocol.0)
            && target.port.as_ref().is_none_or(|asked| asked.is(port.port, &port.name))
    };
    let asked = service.ports.iter().filter(is_asked);
    let listeners: Vec<_> = asked.map(|port| Listener::of_service(service, port, objects)).collect();
    if listeners.is_empty() {
        let ports: Vec<_> =
            service.ports.iter().map(|port| format!("{} {}", port.protocol, port.port)).collect();
        let ports = if ports.is_empty() { "none".to_owned() } else { crate::prose::list(&ports, usize::MAX) };
        return Err(anyhow!("{reference} has no such port; it has {ports}").into());
    }
    Ok(listeners)
}

/// All ports that the pods declare, or those of one name. A node has its kubelet's.
fn declared<'a>(
    servers: &[Member<'a>],
    target: &Target,
    proto: Option<Proto>,
    objects: &'a Objects,
) -> Result<Vec<Listener<'a>>, Unresolved> {
    if let (Reference::Node(name), None, None | Some(Proto::TCP)) = (&target.reference, &target.port, proto)
        && let Some(node) = objects.node(name)
    {
        return Ok(vec![Listener::direct(Proto::TCP, node.kubelet_port(), servers.iter().copied())]);
    }
    let mut by_port: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for server in servers {
        for port in server.pod.iter().flat_map(|pod| &pod.ports) {
            let has_name =
                target.port.as_ref().is_none_or(|it| matches!(it, PortRef::Name(name) if *name == port.name));
            if has_name && proto.is_none_or(|proto| proto == port.protocol.0) {
                by_port.entry((port.container_port, port.protocol.0)).or_default().push(*server);
            }
        }
    }
    if by_port.is_empty() {
        let what = if target.port.is_some() { "no such port" } else { "no port" };
        let example = match target.reference {
            Reference::Address(address) => std::net::SocketAddr::new(address, 443).to_string(),
            _ => format!("{}:443", target.written),
        };
        return Err(anyhow!("{} declares {what}; give a number, as in {example}", target.written).into());
    }
    Ok(by_port.into_iter().map(|((port, proto), servers)| Listener::direct(proto, port, servers)).collect())
}
