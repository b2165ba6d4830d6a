//! What `doctor` reads of the node that it runs on.

use podpath_analysis::doctor::Facts;

#[cfg(target_os = "linux")]
pub fn facts() -> anyhow::Result<Facts> {
    use std::sync::Arc;

    use podpath_capture::probes;
    use podpath_capture::snapshot::{Depth, LocalNode};
    use podpath_recording::Time;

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

#[cfg(not(target_os = "linux"))]
pub fn facts() -> anyhow::Result<Facts> {
    anyhow::bail!(
        "doctor needs Linux to check the machine that it runs on\n\
         From here, run `podpath doctor --cluster`, or give it support bundles or recordings."
    )
}
