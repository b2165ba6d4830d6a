//! What `check` and its agent on a node say to each other: one reply to each order, as JSON.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::inventory::Service;
use crate::diagnose::check::{Aim, Seen};

/// An agent that gets no order for this long takes its `check` for dead, and ends.
pub const FORSAKEN: Duration = Duration::from_secs(90);
/// A node's recording is held in its memory, and ends at this size.
pub const LARGEST_RECORDING: usize = 64 << 20;
/// In base64 this still fits a ConfigMap.
pub const PIECE: usize = 512 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Hello,
    Ping,
    Survey,
    Trace {
        node: String,
        selectors: Vec<String>,
    },
    Connect(Vec<Errand>),
    Stop,
    /// The recording's next piece.
    Fetch {
        offset: usize,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    Hello(Hello),
    Survey(Survey),
    /// In the errands' order.
    Seen(Vec<Seen>),
    Stopped {
        size: usize,
        /// Why the recording had ended before it was told to.
        early: Option<String>,
    },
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

/// What a node knows of the cluster without the API server.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// Each pod's addresses.
    pub pods: Vec<Vec<IpAddr>>,
    pub services: BTreeMap<String, Service>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Errand {
    /// The addresses of the pod to connect from. None for the node itself.
    pub from: Vec<IpAddr>,
    pub aim: Aim,
}
