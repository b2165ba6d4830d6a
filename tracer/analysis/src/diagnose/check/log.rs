//! What `podpath check` tried, and what each client saw. It is kept beside the recordings, which hold other
//! traffic too and can't tell which connections were ours.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use podpath_recording::Proto;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Log {
    /// As the user named it.
    pub target: String,
    pub started: Timestamp,
    pub expect: Expect,
    /// Nothing was sent, so every recorded flow counts.
    pub passive: bool,
    /// In a passive check, the only clients that count. Empty for all.
    pub watched_clients: Vec<Client>,
    /// In a passive check, what it listened for.
    #[serde(rename = "watched_aims")]
    pub watched_destinations: Vec<Destination>,
    pub attempts: Vec<Attempt>,
    pub defects: Vec<Defect>,
    /// The nodes that should have been recorded, and were not or not to the end.
    pub absences: Vec<MissingRecording>,
    /// Each names one thing, as in `SCTP port 9 of svc/shop/cart`.
    pub not_tested: Vec<String>,
    /// What was assumed or noticed, a sentence each.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expect {
    /// Every connection gets through
    #[default]
    Allowed,
    /// A rule stops every connection; a dead server or a lost packet proves nothing
    Denied,
}

impl Expect {
    pub const ALL: [Self; 2] = [Self::Allowed, Self::Denied];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Denied => "denied",
        }
    }

    pub fn help(self) -> &'static str {
        match self {
            Self::Allowed => "Every connection gets through",
            Self::Denied => "A rule stops every connection; a dead server or a lost packet proves nothing",
        }
    }
}

impl fmt::Display for Expect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Expect {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|it| it.name() == name).ok_or("give allowed or denied")
    }
}

/// A fault that shows in the cluster's objects and leaves nothing to connect to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defect {
    pub target: String,
    pub why: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MissingRecording {
    pub node: String,
    pub why: String,
}

/// One connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The matrix that it belongs to.
    pub group: String,
    pub client: Client,
    #[serde(rename = "aim")]
    pub destination: Destination,
    pub seen: ClientResult,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Client {
    pub node: String,
    /// `namespace/name`, or the address where the name is not known.
    pub pod: Option<String>,
    /// The pod's own. Without any, the client is in the node's network namespace.
    pub addresses: Vec<IpAddr>,
}

impl Client {
    pub fn host(node: &str) -> Self {
        Self { node: node.to_owned(), pod: None, addresses: Vec::new() }
    }

    pub fn name(&self) -> &str {
        self.pod.as_deref().unwrap_or(&self.node)
    }
}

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
}

/// The Kubernetes object that an address belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetObject<'a> {
    Service(&'a str),
    Pod(&'a str),
    Node(&'a str),
}

impl Destination {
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
    Http,
    DnsOverTcp,
    /// Nothing says what the port speaks.
    Tcp,
    Dns,
    Udp,
    Echo,
}

impl AppProtocol {
    pub fn proto(self) -> Proto {
        match self {
            Self::Tls | Self::Http | Self::DnsOverTcp | Self::Tcp => Proto::TCP,
            Self::Dns | Self::Udp => Proto::UDP,
            Self::Echo => Proto::ICMP,
        }
    }
}

/// What the client saw of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientResult {
    /// For ICMP, the port is the echo's id.
    pub source: Option<SocketAddr>,
    pub ending: ConnectOutcome,
    /// The far end showed that a packet of the path's full size had reached it.
    pub full_request: bool,
    /// As much as a full-size packet holds came back.
    pub full_reply: bool,
    /// What was odd about an answer, as in `answered NXDOMAIN`.
    pub remark: Option<String>,
}

impl ClientResult {
    pub fn only(ending: ConnectOutcome) -> Self {
        Self { source: None, ending, full_request: false, full_reply: false, remark: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConnectOutcome {
    Answered,
    /// No answer was due, or none that tells what arrived. The recordings decide.
    Sent,
    /// Nothing came back at all.
    TimedOut,
    /// With the system's words for it.
    Refused(String),
    /// The client's own kernel had no way to send it.
    NoRoute(String),
    /// Small packets passed both ways, and a full-size one did not.
    Stalled,
    /// The request was acknowledged and never answered.
    Silent,
    /// The server answered that it is broken.
    ServerFailure(String),
    NotTried(String),
}

impl ConnectOutcome {
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Answered | Self::Sent | Self::NotTried(_))
    }

    /// Whether the client has proof that something of its own reached the server.
    pub fn got_through(&self) -> bool {
        matches!(self, Self::Answered | Self::Stalled | Self::Silent | Self::ServerFailure(_))
    }
}

impl fmt::Display for ConnectOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Answered => f.write_str("the client got an answer"),
            Self::Sent => f.write_str("the client sent its packets and can't tell whether they arrived"),
            Self::TimedOut => f.write_str("the client got no answer and timed out"),
            Self::Refused(words) => write!(f, "the client was refused ({words})"),
            Self::NoRoute(words) => write!(f, "the client could not send ({words})"),
            Self::Stalled => f.write_str("small packets passed, and a full-size one did not"),
            Self::Silent => f.write_str("the server accepted the request and never answered"),
            Self::ServerFailure(words) => write!(f, "the server answered {words}"),
            Self::NotTried(why) => write!(f, "not tried: {why}"),
        }
    }
}
