//! The few annotations that the analysis reads.

use podpath_analysis::kubernetes::{Ingress, IngressClass, NodeArgs};
use serde_json::{Map, Value, json};

use super::Field;
use crate::Redactor;

/// That a node has any annotation of theirs tells what runs on it.
const OWNERS: [&str; 3] = ["projectcalico.org", "flannel.alpha.coreos.com", "k3s.io"];
const ADDRESSES: [&str; 9] = [
    "IPv4Address",
    "IPv6Address",
    "IPv4VXLANTunnelAddr",
    "IPv6VXLANTunnelAddr",
    "IPv4IPIPTunnelAddr",
    "IPv4WireguardInterfaceAddr",
    "IPv6WireguardInterfaceAddr",
    "public-ip",
    "public-ipv6",
];

impl Redactor {
    pub(super) fn annotations(&mut self, annotations: &Map<String, Value>) -> Value {
        annotations
            .iter()
            .filter_map(|(key, value)| self.annotation(key, value.as_str().unwrap_or_default()))
            .collect()
    }

    fn annotation(&mut self, key: &str, text: &str) -> Option<(String, Value)> {
        let replacement = match key {
            Ingress::CLASS_ANNOTATION => self.name(text),
            IngressClass::DEFAULT_ANNOTATION => self.text(Field::Constant, text),
            _ if NodeArgs::ANNOTATIONS.contains(&key) => {
                self.node_args(NodeArgs::parse(text).unwrap_or_default())
            }
            _ => match key.split_once('/').filter(|(owner, _)| OWNERS.contains(owner))? {
                (_, name) if ADDRESSES.contains(&name) => self.text(Field::Address, text),
                (_, "backend-type") => self.text(Field::Constant, text),
                (_, "backend-data" | "backend-v6-data") => {
                    let data: Value = serde_json::from_str(text).unwrap_or_default();
                    data["VtepMAC"]
                        .as_str()
                        .map(|mac| json!({ "VtepMAC": self.mac(mac) }))
                        .unwrap_or_default()
                        .to_string()
                }
                (owner, _) => return Some((format!("{owner}/redacted"), "".into())),
            },
        };
        Some((key.to_owned(), replacement.into()))
    }

    fn node_args(
        &mut self,
        NodeArgs { egress_selector_mode, cluster_domain, bind_address }: NodeArgs,
    ) -> String {
        let args = NodeArgs {
            egress_selector_mode: egress_selector_mode.map(|it| self.text(Field::Constant, &it)),
            cluster_domain: cluster_domain.map(|it| self.host(&it)),
            bind_address: bind_address.map(|it| self.host(&it)),
        };
        args.to_annotation()
    }
}
