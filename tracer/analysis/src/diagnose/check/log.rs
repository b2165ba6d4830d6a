//! What `podpath check` tried, and what each client saw. It is kept beside the recordings, which hold other
//! traffic too and can't tell which connections were ours.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ClientResult, Destination};
use crate::kubernetes::{ServiceFault, ServiceFaultKind};
use podpath_recording::Names;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Log {
    /// As the user named it.
    pub target: String,
    pub started: Timestamp,
    pub expect: Expect,
    /// The real traffic counts.
    pub passive: bool,
    /// In a passive check, the only clients that count. Empty for all.
    pub watched_clients: Vec<Client>,
    /// In a passive check, what it listened for.
    #[serde(rename = "watched_aims")]
    pub watched_destinations: Vec<Destination>,
    /// Each connection was made more than once.
    pub repeated: bool,
    /// The target is a name or a URL, so each step is worth showing.
    pub by_name: bool,
    pub attempts: Vec<Attempt>,
    /// The nodes that `doctor` examines, each with what no recording holds.
    pub examined: BTreeMap<String, Names>,
    pub defects: Vec<Defect>,
    /// The nodes that should have been recorded, and were not or not to the end.
    pub absences: Vec<MissingRecording>,
    /// Each names one thing, as in `SCTP port 9 of svc/shop/cart`.
    pub not_tested: Vec<String>,
    /// What was assumed or noticed, a sentence each.
    pub notes: Vec<String>,
}

impl Log {
    pub fn add_defect(&mut self, defect: Defect) {
        if !self.defects.contains(&defect) {
            self.defects.push(defect);
        }
    }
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

/// A fault of the set-up, which no packet explains.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defect {
    pub target: String,
    pub why: String,
    /// For a Service's own fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<ServiceFaultKind>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub details: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// The words of a command that helps with the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
}

impl Defect {
    pub fn new(target: impl Into<String>, why: impl Into<String>) -> Self {
        Self { target: target.into(), why: why.into(), ..Self::default() }
    }

    pub fn of_service(target: impl Into<String>, fault: ServiceFault) -> Self {
        let ServiceFault { kind, summary, details, advice, command } = fault;
        Self { kind: Some(kind), details, fix: Some(advice), command, ..Self::new(target, summary) }
    }

    pub fn with_fix(self, advice: impl Into<String>) -> Self {
        Self { fix: Some(advice.into()), ..self }
    }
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
    /// It is the machine that runs the check, and no node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_outside: bool,
}

impl Client {
    pub fn host(node: &str) -> Self {
        Self { node: node.to_owned(), pod: None, addresses: Vec::new(), is_outside: false }
    }

    pub fn here() -> Self {
        Self { is_outside: true, ..Self::host("here") }
    }

    pub fn name(&self) -> &str {
        self.pod.as_deref().unwrap_or(&self.node)
    }
}
