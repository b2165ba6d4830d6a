//! `podpath inspect`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("inspect is not written yet")
}
