//! A real Kubernetes cluster of three nodes, in namespaces with no way out. `cargo xtask cluster` starts it.
//!
//! The same static program is the nodes' CNI plugin and the pods' server. Calico is not run: the lab wires
//! the pods and writes Felix's rules.

mod cgroups;
mod cni;
mod credentials;
mod felix;
mod images;
mod objects;
mod servers;
mod up;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use podpath_lab::{Cluster, Proxy, Wiring};

/// The cluster's files, in a mount namespace of its own and on each node.
const STATE: &str = "/run/cluster";
const SERVER: &str = "server-1";

#[derive(Parser)]
enum Role {
    /// Start the cluster, and run a command beside it
    Up(up::Args),
    /// Answer the API server as metrics-server or a webhook would
    Https { port: u16 },
    /// Answer every request with this status
    Http { port: u16, status: u16 },
}

fn model() -> Cluster {
    let cluster = Cluster { proxy: Proxy::None, ..Cluster::new(Wiring::CALICO) };
    cluster.node(SERVER).node("agent-1").node("agent-2")
}

fn run() -> Result<ExitCode> {
    if let Ok(command) = std::env::var("CNI_COMMAND") {
        return Ok(cni::run(&command));
    }
    match Role::parse() {
        Role::Up(args) => up::run(&args),
        Role::Https { port } => servers::https(port),
        Role::Http { port, status } => servers::http(port, status),
    }
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("podpath-cluster: {error:#}");
        ExitCode::from(2)
    })
}
