//! The programs that `podpath verify` builds its lab with, found where a snapshot finds its own.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use podpath_lab::Tools;

use podpath_capture::snapshot::{LocalNode, Tool};

/// A search reads every process's root, so each program is looked for once.
pub fn lab_tools() -> anyhow::Result<Tools> {
    let (node, found) = (LocalNode::open()?, Mutex::<HashMap<String, Option<Tool>>>::default());
    Ok(Tools::new(move |name| {
        let mut found = found.lock().unwrap_or_else(PoisonError::into_inner);
        found.entry(name.to_owned()).or_insert_with(|| node.tool(name)).as_ref().map(Tool::command)
    }))
}
