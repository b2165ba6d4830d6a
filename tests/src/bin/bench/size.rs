//! The size of the binary, which `podpath check` sends to every node.

use anyhow::{Context, Result};

use crate::table::Table;

const MAX_MB: f64 = 15.0;

pub fn measure(table: &mut Table) -> Result<()> {
    let podpath = podpath_tests::podpath();
    let file = podpath.metadata().with_context(|| format!("cannot read {}", podpath.display()))?;
    let mb = file.len() as f64 / 1e6;
    table.goal(
        "The binary that `check` sends to each node",
        format_args!("{mb:.1} MB"),
        &format!("under {MAX_MB} MB"),
        mb < MAX_MB,
    );
    Ok(())
}
