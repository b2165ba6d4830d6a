//! A Service: its addresses and ports, and which pods it selects.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::fields::{self, compact, list, typed};
use super::{Labels, Name, PortRef, Protocol};

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub name: Name,
    pub ports: Vec<ServicePort>,
    pub selector: Labels,
    /// None for a headless Service.
    pub cluster_addresses: Vec<IpAddr>,
    /// Its external and load-balancer addresses.
    pub external_addresses: Vec<IpAddr>,
    /// Of a load balancer that has a name and no fixed address.
    pub external_hostnames: Vec<String>,
    pub is_load_balancer: bool,
    /// Where a load balancer asks each node whether it has a backend.
    pub health_check_node_port: Option<u16>,
    /// It has the label `k8s-app=kube-dns`.
    pub is_dns: bool,
    pub external_name: Option<String>,
    /// `internalTrafficPolicy: Local`: a node without a backend drops its traffic by design.
    pub node_local: bool,
    /// `externalTrafficPolicy: Local`: a node passes outside traffic only to its own backends, unmasqueraded.
    pub external_local: bool,
}

/// A port of a Service, or of one of its EndpointSlices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub target_port: Option<PortRef>,
    pub node_port: Option<u16>,
    pub app_protocol: String,
}

impl Service {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let (metadata, spec) = (&manifest["metadata"], &manifest["spec"]);
        let (balancers, external_hostnames) = fields::load_balancer(manifest);
        let external = list(&spec["externalIPs"]).filter_map(fields::address).chain(balancers);
        Ok(Self {
            name: fields::name(metadata),
            ports: ServicePort::read_all(&spec["ports"])?,
            selector: typed(&spec["selector"])?,
            cluster_addresses: fields::addresses(list(&spec["clusterIPs"]).chain([&spec["clusterIP"]])),
            external_addresses: fields::distinct(external),
            external_hostnames,
            is_load_balancer: spec["type"] == "LoadBalancer",
            health_check_node_port: fields::port(&spec["healthCheckNodePort"]),
            is_dns: metadata["labels"]["k8s-app"] == "kube-dns",
            external_name: (spec["type"] == "ExternalName")
                .then(|| fields::text(&spec["externalName"]).to_owned()),
            node_local: spec["internalTrafficPolicy"] == "Local",
            external_local: spec["externalTrafficPolicy"] == "Local",
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.cluster_addresses.iter().chain(&self.external_addresses).copied()
    }
}

impl ServicePort {
    /// The pods' port, which is the Service's own unless it names another.
    pub fn target(&self) -> PortRef {
        let set = self.target_port.clone().filter(|port| *port != PortRef::Number(0));
        set.unwrap_or(PortRef::Number(self.port))
    }

    /// To Kubernetes, port 0 is a port that is not set, and kube-proxy writes no rule for it.
    pub(super) fn read_all(ports: &Value) -> serde_json::Result<Vec<Self>> {
        let mut ports: Vec<Self> = typed(ports)?;
        ports.retain(|port| port.port != 0);
        for port in &mut ports {
            port.node_port = port.node_port.filter(|&node_port| node_port != 0);
        }
        Ok(compact(ports))
    }
}
