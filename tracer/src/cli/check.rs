//! `podpath check`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("check is not written yet")
}
