//! The messages between `check` and its agent on a node: one reply to each request, as JSON.
//! `Hello` must keep its form in every release, because it is how two versions find out that they differ.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::connect::resolver::Resolution;
use podpath_analysis::diagnose::check::{Client, ClientResult, Destination};
use podpath_analysis::doctor::Probes;
use podpath_recording::{Names, Proto};

/// The subcommand that starts an agent, in podpath and in podpath-agent.
pub const AGENT_COMMAND: &str = "agent";
/// An agent that gets no request for this long assumes that its `check` is dead, and exits.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
/// A node's recording is held in its memory, and ends at this size.
pub const MAX_RECORDING: usize = 64 << 20;
/// In base64 this still fits a ConfigMap.
pub const CHUNK_SIZE: usize = 512 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum AgentRequest {
    Hello,
    Ping,
    Workloads,
    Trace {
        node: String,
        selectors: Vec<String>,
    },
    Names,
    Resolve {
        lookups: Vec<Lookup>,
        timeout: Duration,
    },
    Connect {
        requests: Vec<ConnectRequest>,
        /// The authorities that the requests name, in PEM.
        bundles: BTreeMap<String, String>,
    },
    Stop,
    /// Read the node's state into a recording without events.
    Examine,
    /// The recording's next chunk.
    Fetch {
        offset: usize,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum AgentReply {
    Done,
    Failed(String),
    Hello(Hello),
    Workloads(Workloads),
    Names(Names),
    /// This and the next are in the order of the requests.
    Resolved(Vec<Result<Resolution, String>>),
    Seen(Vec<ClientResult>),
    Stopped {
        size: usize,
        /// Why the recording had ended before this request.
        early: Option<String>,
    },
    Examined(Examined),
    /// In base64.
    Piece(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    pub version: String,
    /// The SHA-256 of the running program.
    pub digest: String,
    pub name: String,
    /// That of the default route's device comes first.
    pub addresses: Vec<IpAddr>,
    pub tunnel_addresses: Vec<IpAddr>,
}

/// What `doctor` needs of a node besides its snapshots.
#[derive(Debug, Serialize, Deserialize)]
pub struct Examined {
    /// Of the recording that holds the snapshots.
    pub size: usize,
    pub names: Names,
    pub probes: Probes,
}

/// What a node knows of the cluster without the API server.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Workloads {
    /// Each pod's addresses.
    pub pods: Vec<Vec<IpAddr>>,
    pub service_ports: Vec<ProxiedPort>,
}

/// One port of a Service at one of its addresses, as kube-proxy's rules have it.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProxiedPort {
    pub namespace: String,
    pub service: String,
    pub port_name: String,
    pub address: SocketAddr,
    pub proto: Proto,
    pub backends: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lookup {
    pub client: Client,
    /// Without one, only the client's settings are read.
    pub name: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectRequest {
    pub client: Client,
    pub destination: Destination,
    /// How long after the first request it starts.
    pub delay: Duration,
    /// For TCP's handshake.
    pub connect_timeout: Duration,
    /// For each later step.
    pub timeout: Duration,
}
