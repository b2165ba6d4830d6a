//! A Kubernetes NetworkPolicy, as its manifest gives it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::policy::OtherFields;
use super::{NAMESPACE_NAME, Name, Pod, Protocol, Selector, fields};
use crate::prose::list;
use podpath_recording::Tuple;

/// How many of a rule's peers, and of its ports, a sentence names.
const MAX_NAMED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all(serialize = "lowercase"))]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
    /// The address of the pod whose policies these are.
    pub fn own_address(self, packet: Tuple) -> IpAddr {
        self.remote_address(packet.reversed())
    }

    pub fn remote_address(self, packet: Tuple) -> IpAddr {
        match self {
            Self::Ingress => packet.src,
            Self::Egress => packet.dst,
        }
    }

    /// The word that joins a rule to its peers, in a manifest as in a sentence.
    pub fn preposition(self) -> &'static str {
        match self {
            Self::Ingress => "from",
            Self::Egress => "to",
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        })
    }
}

#[derive(Clone, Debug)]
pub struct NetworkPolicy {
    pub name: Name,
    pub spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub(super) pod_selector: Selector,
    policy_types: Vec<Side>,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
    #[serde(flatten)]
    pub(super) other: OtherFields,
}

impl Spec {
    /// Without `policyTypes`, a policy always covers ingress, and egress if it has a rule for it.
    pub(super) fn covers(&self, side: Side) -> bool {
        match self.policy_types.as_slice() {
            [] => side == Side::Ingress || !self.egress.is_empty(),
            listed => listed.contains(&side),
        }
    }

    pub(super) fn rules(&self, side: Side) -> &[Rule] {
        match side {
            Side::Ingress => &self.ingress,
            Side::Egress => &self.egress,
        }
    }
}

/// An empty list of peers stands for all peers, and an empty list of ports for all traffic.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rule {
    #[serde(alias = "from", alias = "to")]
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
    #[serde(flatten)]
    pub(super) other: OtherFields,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Peer {
    pub pod_selector: Option<Selector>,
    /// Where absent, the policy's own namespace.
    pub namespace_selector: Option<Selector>,
    pub ip_block: Option<IpBlock>,
    #[serde(flatten)]
    pub(super) other: OtherFields,
}

#[derive(Clone, Debug, Deserialize)]
pub struct IpBlock {
    pub cidr: IpNet,
    #[serde(default)]
    pub except: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub protocol: Protocol,
    pub port: Option<PortName>,
    pub end_port: Option<u16>,
    #[serde(flatten)]
    pub(super) other: OtherFields,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a port must be a number up to 65535 without quotes, or a name")]
pub enum PortName {
    Number(u16),
    #[serde(deserialize_with = "port_name")]
    Name(String),
}

/// Kubernetes refuses `"443"` too. Taken as a name, it would silently match nothing.
fn port_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?;
    if name.contains(char::is_alphabetic) { Ok(name) } else { Err(D::Error::custom("no name")) }
}

impl NetworkPolicy {
    pub(super) fn read(manifest: &serde_json::Value) -> serde_json::Result<Self> {
        Ok(Self { name: fields::name(&manifest["metadata"]), spec: fields::typed(&manifest["spec"])? })
    }

    /// Whether it isolates the pod on that side. No policy applies to a pod on the host network.
    pub fn isolates(&self, pod: &Pod, side: Side) -> bool {
        self.spec.covers(side)
            && !pod.host_network
            && pod.name.namespace == self.name.namespace
            && self.spec.pod_selector.matches(&pod.labels)
    }

    pub fn selector(&self) -> &Selector {
        &self.spec.pod_selector
    }

    pub fn rules(&self, side: Side) -> &[Rule] {
        self.spec.rules(side)
    }
}

/// Whom and what the rule allows, as in `pods with app=web in its namespace on TCP 80`.
pub fn describe(rule: &Rule) -> String {
    let peers: Vec<_> = rule.peers.iter().map(Peer::to_string).collect();
    let ports: Vec<_> = rule.ports.iter().map(Port::to_string).collect();
    match (list(&peers, MAX_NAMED), list(&ports, MAX_NAMED)) {
        (peers, ports) if ports.is_empty() => peers,
        (peers, ports) if peers.is_empty() => ports,
        (peers, ports) => format!("{peers} on {ports}"),
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(IpBlock { cidr, except }) = &self.ip_block {
            let except: Vec<_> = except.iter().map(IpNet::to_string).collect();
            let but = if except.is_empty() { "" } else { " except " };
            return write!(f, "{cidr}{but}{}", list(&except, MAX_NAMED));
        }
        f.write_str("pods")?;
        if let Some(selector) = self.pod_selector.as_ref().filter(|selector| !selector.is_empty()) {
            write!(f, " with {selector}")?;
        }
        match &self.namespace_selector {
            None => f.write_str(" of its namespace"),
            Some(selector) if selector.is_empty() => f.write_str(" of any namespace"),
            Some(selector) => match selector.label(NAMESPACE_NAME).filter(|_| selector.keys().count() == 1) {
                Some(name) => write!(f, " of the namespace {name}"),
                None => write!(f, " of namespaces with {selector}"),
            },
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.port, self.end_port) {
            (None, _) => write!(f, "any {} port", self.protocol),
            (Some(PortName::Name(name)), _) => write!(f, "the {} port named {name}", self.protocol),
            (Some(PortName::Number(first)), Some(last)) => write!(f, "{} {first}-{last}", self.protocol),
            (Some(PortName::Number(port)), None) => write!(f, "{} {port}", self.protocol),
        }
    }
}
