//! `podpath redact`.

use super::Exit;

/// Replace the names and addresses in recordings and objects
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("redact is not built yet")
}
