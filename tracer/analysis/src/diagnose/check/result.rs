//! What a check's client saw of one connection.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use podpath_recording::Certificate;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    #[serde(default)]
    pub steps: Steps,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Box<SeenCertificate>>,
    /// What a lookup gave.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
}

/// How long each step took that the client completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Steps {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connect_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_ms: Option<f64>,
    /// From the request to the answer, in any other protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Dns,
    Connect,
    Tls,
    Http,
    Answer,
}

impl Steps {
    pub fn completed(&self) -> impl Iterator<Item = (Step, f64)> + use<> {
        let all = [
            (Step::Dns, self.dns_ms),
            (Step::Connect, self.connect_ms),
            (Step::Tls, self.tls_ms),
            (Step::Http, self.http_ms),
            (Step::Answer, self.answer_ms),
        ];
        all.into_iter().filter_map(|(step, time)| Some((step, time?)))
    }

    pub fn is_empty(&self) -> bool {
        self.total_ms().is_none()
    }

    pub fn total_ms(&self) -> Option<f64> {
        let total = self.completed().map(|(_, time)| time).reduce(|sum, time| sum + time)?;
        Some((total * 1e3).round() / 1e3)
    }
}

impl Step {
    pub fn name(self) -> &'static str {
        match self {
            Self::Dns => "DNS",
            Self::Connect => "connect",
            Self::Tls => "TLS",
            Self::Http => "HTTP",
            Self::Answer => "answer",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SeenCertificate {
    #[serde(flatten)]
    pub leaf: Certificate,
    /// By the client's clock.
    pub seen_at: Timestamp,
    pub chain: Chain,
}

/// Whether the server's chain leads to an authority that the caller trusts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Chain {
    Trusted,
    UnknownAuthority,
    /// An authority's certificate is out of date.
    OutOfDate(Box<Certificate>),
    /// It is issued for another use than a server's.
    WrongUsage,
    /// The caller's authorities are not known, or podpath can't verify such a chain.
    NotVerified,
}

impl ClientResult {
    pub fn only(ending: ConnectOutcome) -> Self {
        let (source, full_request, full_reply, remark, steps, status, certificate, addresses) =
            Default::default();
        Self { source, ending, full_request, full_reply, remark, steps, status, certificate, addresses }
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
    /// The name server knows no address for the name.
    NoSuchName,
    NotTried(String),
}

impl ConnectOutcome {
    pub fn is_failure(&self) -> bool {
        !matches!(self, Self::Answered | Self::Sent | Self::NotTried(_))
    }

    /// Whether the client has proof that something of its own reached the server.
    pub fn got_through(&self) -> bool {
        matches!(
            self,
            Self::Answered | Self::Stalled | Self::Silent | Self::ServerFailure(_) | Self::NoSuchName
        )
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
            Self::NoSuchName => f.write_str("the name server knows no such name"),
            Self::NotTried(why) => write!(f, "not tried: {why}"),
        }
    }
}
