//! What `kubectl apply` and `kubectl delete` would do to the objects.

use super::{Object, documents};

/// Deletions come first, so that an object can be replaced.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub apply: Vec<Object>,
    pub delete: Vec<Object>,
}

impl Change {
    /// From manifests in YAML or JSON.
    pub fn applying(text: &str) -> anyhow::Result<Self> {
        Ok(Self { apply: documents::objects(text)?, delete: Vec::new() })
    }

    /// Those of the kinds that podpath uses.
    pub fn objects_in(text: &str) -> anyhow::Result<Vec<Object>> {
        documents::objects(text)
    }
}
