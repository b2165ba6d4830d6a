//! `podpath doctor`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("doctor is not written yet")
}
