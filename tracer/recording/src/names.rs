//! What a node is called: by its kernel, by its kubelet and in its certificates.

use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Certificate;

/// The names of this node.
#[derive(Clone, Debug, PartialEq, Default, Serialize, Deserialize)]
pub struct Names {
    pub hostname: String,
    /// Absent where no kubelet runs or is configured here.
    pub node: Option<NodeName>,
    /// The kubelet's `--node-ip`.
    pub node_addresses: Vec<IpAddr>,
    pub certificates: Vec<CertificateFile>,
    /// By the node's own clock.
    pub read_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeName {
    pub name: String,
    /// Where it comes from, in a few words.
    pub source: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CertificateFile {
    pub path: PathBuf,
    pub certificate: Certificate,
}
