//! A Kubernetes NetworkPolicy, as its manifest gives it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use super::objects::{Name, Pod, Protocol};
use super::selector::Selector;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub fn opposite(self) -> Self {
        match self {
            Self::Ingress => Self::Egress,
            Self::Egress => Self::Ingress,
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
    pod_selector: Selector,
    policy_types: Vec<Side>,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
}

/// An empty list of peers stands for all peers, and an empty list of ports for all traffic.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Rule {
    #[serde(alias = "from", alias = "to")]
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Peer {
    pub pod_selector: Option<Selector>,
    /// Where absent, the policy's own namespace.
    pub namespace_selector: Option<Selector>,
    pub ip_block: Option<IpBlock>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct IpBlock {
    pub cidr: IpNet,
    #[serde(default)]
    pub except: Vec<IpNet>,
}

impl IpBlock {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.cidr.contains(&address) && !self.except.iter().any(|except| except.contains(&address))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub protocol: Protocol,
    pub port: Option<PortName>,
    pub end_port: Option<u16>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a port must be a number up to 65535, or a name")]
pub enum PortName {
    Number(u16),
    Name(String),
}

impl NetworkPolicy {
    /// Whether it isolates the pod on that side. No policy applies to a pod on the host network.
    pub fn isolates(&self, pod: &Pod, side: Side) -> bool {
        self.covers(side)
            && !pod.host_network
            && pod.name.namespace == self.name.namespace
            && self.spec.pod_selector.matches(&pod.labels)
    }

    /// Without `policyTypes`, a policy always covers ingress, and egress if it has a rule for it.
    fn covers(&self, side: Side) -> bool {
        match self.spec.policy_types.as_slice() {
            [] => side == Side::Ingress || !self.spec.egress.is_empty(),
            listed => listed.contains(&side),
        }
    }

    pub fn selector(&self) -> &Selector {
        &self.spec.pod_selector
    }

    pub fn rules(&self, side: Side) -> &[Rule] {
        match side {
            Side::Ingress => &self.spec.ingress,
            Side::Egress => &self.spec.egress,
        }
    }
}
