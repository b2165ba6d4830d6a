//! An object with the fields that its file has, for the commands that write objects again.

use serde_json::Value;

use super::manifest::{Reduced, group_of};
use super::{Object, documents};

#[derive(Clone, Debug)]
pub enum SavedObject {
    /// As JSON text, which takes far less memory than a tree.
    Used(String),
    /// The kind of one that podpath has no use for.
    Unused(String),
}

impl SavedObject {
    /// From the same files as [`Objects::parse`](super::Objects::parse), and with the same errors.
    pub fn all_in(text: &str) -> anyhow::Result<Vec<Self>> {
        documents::objects(text)
    }

    /// None for one that podpath has no use for.
    pub fn manifest(&self) -> Option<Value> {
        match self {
            Self::Used(json) => serde_json::from_str(json).ok(),
            Self::Unused(_) => None,
        }
    }
}

impl Reduced for SavedObject {
    fn read(version: Option<&str>, kind: &str, mut manifest: Value) -> Result<Option<Self>, String> {
        if Object::read(version.map(group_of), kind, &manifest)?.is_none() {
            return Ok(Some(Self::Unused(kind.to_owned())));
        }
        manifest["kind"] = kind.into();
        if let Some(version) = version {
            manifest["apiVersion"] = version.into();
        }
        Ok(Some(Self::Used(manifest.to_string())))
    }
}
