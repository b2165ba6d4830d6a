//! A Namespace and a ServiceAccount, for the labels by which policies select their pods.

use serde_json::Value;

use super::fields::{self, text, typed};
use super::{Labels, Name};

/// The label that the API server gives every namespace, with its name.
pub const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug)]
pub struct Namespace {
    pub name: String,
    pub labels: Labels,
}

impl Namespace {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let name = text(&manifest["metadata"]["name"]).to_owned();
        let mut labels: Labels = typed(&manifest["metadata"]["labels"])?;
        labels.0.insert(NAMESPACE_NAME.to_owned(), name.clone());
        Ok(Self { name, labels })
    }
}

#[derive(Clone, Debug)]
pub struct ServiceAccount {
    pub name: Name,
    pub labels: Labels,
}

impl ServiceAccount {
    pub(super) fn read(manifest: &Value) -> serde_json::Result<Self> {
        let metadata = &manifest["metadata"];
        Ok(Self { name: fields::name(metadata), labels: typed(&metadata["labels"])? })
    }
}
