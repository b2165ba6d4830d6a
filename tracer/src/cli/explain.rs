//! `podpath explain`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("explain is not written yet")
}
