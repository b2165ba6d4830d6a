//! `podpath doctor`.

use std::path::PathBuf;

use anyhow::Context;

use super::Exit;
use crate::cluster::{self, Access};
use crate::inputs;
use crate::{render, this_node};
use podpath_analysis::doctor::{self, Checkup, Status};

/// Find known misconfigurations of this node, of all nodes, or in support bundles and recordings
///
/// Sends no packet and changes no node's settings. The checks need no BPF, so they also run on a kernel that is too old
/// to trace. Exits with 1 if it finds a fault, and with 3 if it finds none but could not check everything.
#[derive(clap::Args)]
#[command(mut_group("Access", |group| group.requires("cluster")))]
pub struct Args {
    /// Support bundles or recordings, as folders or archives, to check in place of this node
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// What `kubectl get -A -o yaml` or `-o json` printed, to compare the nodes with
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,

    /// Check every node of the cluster, reached as `podpath check` reaches them
    #[arg(long, conflicts_with_all = ["files", "objects"])]
    cluster: bool,

    /// How to print the findings
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    #[command(flatten)]
    access: Access,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let checkup = match args.cluster {
        true => of_cluster(&args.access)?,
        false if args.files.is_empty() => {
            doctor::examine(&[this_node::facts()?], &inputs::read_objects(&args.objects)?, &[])
        }
        false => {
            let (nodes, objects) = inputs::read_nodes(&args.files, &args.objects)?;
            doctor::examine(&nodes, &objects, &[])
        }
    };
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

fn of_cluster(access: &Access) -> anyhow::Result<Checkup> {
    let survey = cluster::survey(access)?;
    Ok(doctor::examine(&survey.nodes, &survey.objects, &survey.unreached))
}
