//! An EndpointSlice: some of a Service's backends.

use std::net::{IpAddr, SocketAddr};

use serde_json::Value;

use super::fields::{self, compact, list};
use super::{Name, ServicePort};

#[derive(Clone, Debug)]
pub struct EndpointSlice {
    pub name: Name,
    pub service: String,
    pub ports: Vec<ServicePort>,
    pub backends: Vec<Backend>,
}

/// One entry of a slice's `endpoints`. It serves all the slice's ports.
#[derive(Clone, Debug)]
pub struct Backend {
    pub address: IpAddr,
    pub ready: bool,
    pub terminating: bool,
    pub pod: Option<Name>,
    pub node: Option<String>,
}

/// A backend at one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint<'a> {
    pub address: IpAddr,
    pub port: u16,
    pub ready: bool,
    pub terminating: bool,
    pub pod: Option<&'a Name>,
    pub node: Option<&'a str>,
}

impl EndpointSlice {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let metadata = &manifest["metadata"];
        Ok(Self {
            name: fields::name(metadata),
            service: fields::text(&metadata["labels"]["kubernetes.io/service-name"]).to_owned(),
            ports: ServicePort::read_all(&manifest["ports"])?,
            backends: compact(list(&manifest["endpoints"]).filter_map(Backend::read).collect()),
        })
    }

    /// As kube-proxy does, this pairs a slice's port with the Service's by name and protocol.
    pub(super) fn endpoints<'a>(&'a self, of: &'a ServicePort) -> impl Iterator<Item = Endpoint<'a>> {
        let ports = self.ports.iter().filter(|port| port.name == of.name && port.protocol == of.protocol);
        ports.flat_map(|port| self.backends.iter().map(|backend| backend.at(port.port)))
    }
}

impl Backend {
    /// Kubernetes gives no meaning to any address but the first.
    fn read(endpoint: &Value) -> Option<Self> {
        let (conditions, target) = (&endpoint["conditions"], &endpoint["targetRef"]);
        Some(Self {
            address: fields::address(&endpoint["addresses"][0])?,
            ready: conditions["ready"] != false,
            terminating: conditions["terminating"] == true,
            pod: (target["kind"] == "Pod").then(|| fields::name(target)),
            node: endpoint["nodeName"].as_str().map(str::to_owned),
        })
    }

    fn at(&self, port: u16) -> Endpoint<'_> {
        let Self { address, ready, terminating, .. } = *self;
        Endpoint { address, port, ready, terminating, pod: self.pod.as_ref(), node: self.node.as_deref() }
    }
}

impl Endpoint<'_> {
    pub fn socket_address(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }

    /// Its pod is being deleted, and is no longer ready. With `publishNotReadyAddresses` a terminating endpoint
    /// stays ready, and kube-proxy keeps using it.
    pub fn is_draining(&self) -> bool {
        self.terminating && !self.ready
    }
}
