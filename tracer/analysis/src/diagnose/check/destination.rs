//! What a check connects to, what it says there, and what it demands of the answer.

use std::fmt;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use podpath_recording::Proto;

/// One address to connect to, and what to say there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Destination {
    /// As in `svc/kube-system/kube-dns`. Empty for a bare address.
    pub name: String,
    /// The port is 0 for ICMP.
    pub address: SocketAddr,
    #[serde(rename = "speech")]
    pub app_protocol: AppProtocol,
    /// Where the server runs, if on one known node.
    pub node: Option<String>,
    /// A name that this DNS server must be able to look up.
    pub question: Option<String>,
    /// What the client's search path makes of `question`, in order. One of them must have an address.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search: Vec<String>,
    /// What the client calls the server, as in its `Host` header.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Without one, `/` is asked for and any answer passes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub http: Option<HttpCheck>,
    #[serde(default)]
    pub tls: TlsCheck,
    #[serde(default)]
    pub role: Role,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HttpCheck {
    pub path: String,
    /// Without one, any status below 500 passes.
    pub expected_status: Option<u16>,
}

/// What the real caller demands of the server's certificate. Of an unknown caller, only that it is in date.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct TlsCheck {
    /// It must be for one of these names or addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    pub trust: Trust,
}

/// Which authorities the caller trusts. Each text names its source for the user, as in `the caBundle of webhook/x`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    #[default]
    Unknown,
    /// It verifies nothing, because of this setting.
    Anything(String),
    /// The text is also the bundle's key in the check's table of bundles.
    Bundle(String),
    /// Those of the client's system, because this has no `caBundle`.
    System(String),
    /// Probably its system's and the cluster's, but it may have others.
    Usual,
}

/// Why the check connects there, where that changes what a failure means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Server,
    /// The client's own name server. It must work, also where the target must be denied.
    Resolver,
    /// The same, at an address that is not the cluster's DNS.
    ForeignResolver,
    LoadBalancer,
    /// A node's port that a load balancer uses. It may be closed to everyone else.
    BehindLoadBalancer,
    HostPort,
    IngressBackend,
    /// Any answer of the far host proves the path, also a reset.
    Path,
}

impl Role {
    pub fn is_resolver(self) -> bool {
        matches!(self, Self::Resolver | Self::ForeignResolver)
    }
}

/// The Kubernetes object that an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetObject<'a> {
    Service(&'a str),
    Pod(&'a str),
    Node(&'a str),
}

impl Destination {
    pub fn new(name: String, address: SocketAddr, app_protocol: AppProtocol, node: Option<&str>) -> Self {
        let (question, search, host, http, tls, role) = Default::default();
        Self {
            name,
            address,
            app_protocol,
            node: node.map(str::to_owned),
            question,
            search,
            host,
            http,
            tls,
            role,
        }
    }

    /// As in `pod/shop/web`, or else the address.
    pub fn name_or_address(&self) -> String {
        self.name
            .split(' ')
            .next()
            .filter(|name| !name.is_empty())
            .map_or_else(|| self.to_string(), str::to_owned)
    }

    /// Saved logs have it only in `name`, as `KIND/NAME` and then perhaps a space and a label.
    pub fn object(&self) -> Option<TargetObject<'_>> {
        match self.name.split(' ').next()?.split_once('/')? {
            ("svc", name) => Some(TargetObject::Service(name)),
            ("pod", name) => Some(TargetObject::Pod(name)),
            ("node", name) => Some(TargetObject::Node(name)),
            _ => None,
        }
    }
}

impl fmt::Display for Destination {
    /// The address, with the protocol unless that is TCP.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.app_protocol.proto() {
            // A name that did not resolve.
            _ if self.address.ip().is_unspecified() => f.write_str(self.host.as_deref().unwrap_or_default()),
            Proto::TCP => write!(f, "{}", self.address),
            Proto::ICMP => write!(f, "{}/icmp", self.address.ip()),
            other => write!(f, "{}/{other}", self.address),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AppProtocol {
    Tls,
    Https,
    Http,
    DnsOverTcp,
    /// Nothing says what the port speaks.
    Tcp,
    Dns,
    Udp,
    Echo,
    /// A TCP handshake, and no request.
    Handshake,
}

impl AppProtocol {
    pub fn has_tls(self) -> bool {
        matches!(self, Self::Tls | Self::Https)
    }

    pub fn proto(self) -> Proto {
        match self {
            Self::Tls | Self::Https | Self::Http | Self::DnsOverTcp | Self::Tcp | Self::Handshake => {
                Proto::TCP
            }
            Self::Dns | Self::Udp => Proto::UDP,
            Self::Echo => Proto::ICMP,
        }
    }
}
