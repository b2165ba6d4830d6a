//! Pods and Services.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::Dual;

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Sctp,
    Tcp,
    Udp,
}

impl Protocol {
    /// From a Kubernetes `protocol` field, whose default is TCP.
    pub fn from_field(field: Option<&str>) -> Self {
        match field {
            Some("UDP") => Self::Udp,
            Some("SCTP") => Self::Sctp,
            _ => Self::Tcp,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Sctp => "sctp",
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub number: u16,
}

#[derive(Clone, Debug)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub node: String,
    pub labels: Labels,
    pub ports: Vec<Port>,
    pub address: Dual<IpAddr>,
}

impl Pod {
    /// The label in which Calico keeps a pod's service account.
    pub(crate) const ACCOUNT_LABEL: &str = "projectcalico.org/serviceaccount";

    /// `name` is `namespace/name`, or a name in `default`. The pod is labelled `app=name`.
    pub fn new(name: &str, node: &str) -> Self {
        let (namespace, name) = split_name(name);
        let labels = Labels::from([("app".into(), name.clone())]);
        Self { namespace, name, node: node.into(), labels, ports: Vec::new(), address: Dual::UNSPECIFIED }
    }

    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    pub fn service_account(self, name: &str) -> Self {
        self.label(Self::ACCOUNT_LABEL, name)
    }

    pub(crate) fn account(&self) -> &str {
        self.labels.get(Self::ACCOUNT_LABEL).map_or("default", String::as_str)
    }

    /// Names a container port.
    pub fn port(mut self, name: &str, protocol: Protocol, number: u16) -> Self {
        self.ports.push(Port { name: name.into(), protocol, number });
        self
    }

    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

/// A Service with one port.
#[derive(Clone, Debug)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub selector: Labels,
    pub port: Port,
    pub target_port: u16,
    pub node_port: Option<u16>,
    pub address: Dual<IpAddr>,
}

impl Service {
    /// `name` is as for a pod. It selects the pods labelled `app=name`.
    pub fn new(name: &str, protocol: Protocol, port: u16, target_port: u16) -> Self {
        let (namespace, name) = split_name(name);
        let selector = Labels::from([("app".into(), name.clone())]);
        let port =
            Port { name: if port == 443 { "https" } else { protocol.name() }.into(), protocol, number: port };
        Self { namespace, name, selector, port, target_port, node_port: None, address: Dual::UNSPECIFIED }
    }

    pub fn selecting(mut self, key: &str, value: &str) -> Self {
        self.selector = Labels::from([(key.into(), value.into())]);
        self
    }

    pub fn node_port(mut self, port: u16) -> Self {
        self.node_port = Some(port);
        self
    }
}

pub(super) fn split_name(name: &str) -> (String, String) {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    (namespace.into(), name.into())
}
