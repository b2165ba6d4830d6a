//! What `doctor` reads of the node that it runs on.

use std::sync::Arc;

use podpath_analysis::doctor::Facts;
use podpath_capture::probes;
use podpath_capture::snapshot::{Depth, LocalNode};
use podpath_recording::Time;

pub fn facts() -> anyhow::Result<Facts> {
    let node = LocalNode::open()?;
    Ok(Facts {
        node: node.name(),
        kernel: probes::kernel_release(),
        snapshot: Arc::new(node.snapshot(Depth::Full, Time::default())),
        pods: node.pod_outlines().into_iter().map(Arc::new).collect(),
        names: Some(node.names()),
        probes: probes::what_is_visible().map_err(|error| format!("{error:#}")),
        bundle: None,
    })
}
