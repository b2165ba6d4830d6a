//! `podpath trace`.

use super::Exit;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!("trace is not written yet")
}
