//! `podpath doctor`.

use anyhow::Context;

use super::Exit;
use crate::capture::probes;
use crate::capture::snapshot::{Depth, Node};
use crate::doctor::{self, Facts, Status};
use crate::recording::Time;
use crate::render;

/// Flag this node's known traps, and say what a trace can see here
///
/// Sends no packet and changes nothing. The checks need no BPF, so they also run on a kernel that is too old to
/// trace. Exits with 1 if it finds a fault, and with 3 if it finds none but could not check everything.
#[derive(clap::Args)]
pub struct Args {
    /// How to print the findings
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let node = Node::open()?;
    let checkup = doctor::examine(&Facts {
        node: node.name(),
        kernel: probes::kernel_release(),
        snapshot: node.snapshot(Depth::Full, Time::default()),
        pods: node.pod_outlines(),
        pod_ranges: node.pod_ranges(),
        names: node.names(),
        probes: probes::what_is_visible().map_err(|error| format!("{error:#}")),
    });
    match args.output {
        Format::Text => render::checkup(&checkup, render::stdout()),
        Format::Json => render::json(&checkup, render::stdout()),
    }
    .context("cannot write the findings")?;
    Ok(match checkup.checks.iter().map(|check| check.status).min() {
        Some(Status::Failed) => Exit::Fault,
        Some(Status::Unknown) => Exit::Inconclusive,
        _ => Exit::NoFault,
    })
}
