//! What a node is called: by its kernel, by its kubelet and in its certificates.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The names of this node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    pub hostname: String,
    /// Absent where no kubelet runs or is configured here.
    pub node: Option<NodeName>,
    pub certificates: Vec<Certificate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeName {
    pub name: String,
    /// Where it comes from, in a few words.
    pub source: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Certificate {
    pub path: PathBuf,
    /// Its common name, then its DNS names.
    pub names: Vec<String>,
}
