//! What the network plugin publishes on a Node for the other nodes to read.

use std::net::IpAddr;

use serde_json::Value;

use super::fields::{self, text};

const FLANNEL: &str = "flannel.alpha.coreos.com";

#[derive(Clone, Debug, Default)]
pub struct Published {
    /// As in `vxlan`, `host-gw` or `wireguard`. None where flannel has not set up the node.
    pub flannel_backend: Option<String>,
    /// Where the other nodes send its pods' traffic.
    pub endpoints: Vec<IpAddr>,
    /// Those of flannel's VXLAN devices, in lower case.
    pub tunnel_macs: Vec<String>,
}

impl Published {
    pub(super) fn read(annotations: &Value) -> Self {
        let flannel = |key: &str| &annotations[format!("{FLANNEL}/{key}")];
        let Some(backend) = flannel("backend-type").as_str() else {
            let calico = ["projectcalico.org/IPv4Address", "projectcalico.org/IPv6Address"];
            let endpoints = fields::addresses(calico.iter().map(|key| &annotations[key]));
            return Self { endpoints, ..Self::default() };
        };
        let mac = |key: &str| {
            let data: Value = serde_json::from_str(text(flannel(key))).ok()?;
            Some(data["VtepMAC"].as_str()?.to_lowercase())
        };
        Self {
            flannel_backend: Some(backend.to_owned()),
            endpoints: fields::addresses(["public-ip", "public-ipv6"].into_iter().map(flannel)),
            tunnel_macs: ["backend-data", "backend-v6-data"].into_iter().filter_map(mac).collect(),
        }
    }
}
