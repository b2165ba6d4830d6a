//! The size of what `podpath check` sends to every node: the agent beside podpath, or else podpath itself.

use anyhow::{Context, Result};

use crate::table::Table;

const MAX_MB: f64 = 15.0;

pub fn measure(table: &mut Table) -> Result<()> {
    let podpath = podpath_tests::podpath().canonicalize().context("cannot find podpath")?;
    let agent = podpath.with_file_name(podpath_tests::AGENT);
    let sent = if agent.exists() { agent } else { podpath };
    let file = sent.metadata().with_context(|| format!("cannot read {}", sent.display()))?;
    let mb = file.len() as f64 / 1e6;
    table.goal(
        "The binary that `check` sends to each node",
        format_args!("{mb:.1} MB: {}", sent.file_name().unwrap_or_default().display()),
        &format!("under {MAX_MB} MB"),
        mb < MAX_MB,
    );
    Ok(())
}
