//! A Service: its addresses and ports, and which pods it selects.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::fields::{self, compact, list, typed};
use super::{Labels, Name, Protocol};

#[derive(Clone, Debug, Default)]
pub struct Service {
    pub name: Name,
    pub ports: Vec<ServicePort>,
    pub selector: Labels,
    /// None for a headless Service.
    pub cluster_addresses: Vec<IpAddr>,
    /// Its external and load-balancer addresses.
    pub external_addresses: Vec<IpAddr>,
    /// It has the label `k8s-app=kube-dns`.
    pub is_dns: bool,
    pub is_external_name: bool,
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
    pub node_port: Option<u16>,
    pub app_protocol: String,
}

impl Service {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let (metadata, spec) = (&manifest["metadata"], &manifest["spec"]);
        let balancers = list(&manifest["status"]["loadBalancer"]["ingress"]).map(|entry| &entry["ip"]);
        Ok(Self {
            name: fields::name(metadata),
            ports: ServicePort::read_all(&spec["ports"])?,
            selector: typed(&spec["selector"])?,
            cluster_addresses: fields::addresses(list(&spec["clusterIPs"]).chain([&spec["clusterIP"]])),
            external_addresses: fields::addresses(list(&spec["externalIPs"]).chain(balancers)),
            is_dns: metadata["labels"]["k8s-app"] == "kube-dns",
            is_external_name: spec["type"] == "ExternalName",
            node_local: spec["internalTrafficPolicy"] == "Local",
            external_local: spec["externalTrafficPolicy"] == "Local",
        })
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.cluster_addresses.iter().chain(&self.external_addresses).copied()
    }
}

impl ServicePort {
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
