//! What `check` runs on a node: podpath's hidden subcommand `agent`, and the program `podpath-agent`, which has no other.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

use super::Exit;
use crate::cluster::{AGENT_COMMAND, agent};
use crate::render;
use crate::selectors::Selectors;
use crate::trace::{self, Destination, TraceOptions, Until};

/// A check's connections last only seconds, and the rules' counters must be from before them.
const WAIT_FOR_RULES: Duration = Duration::from_secs(10);

/// Serve a check's requests on this node
#[derive(clap::Args)]
pub struct Args {
    /// Read them from this ConfigMap in the pod's namespace, instead of standard input
    #[arg(long = "mailbox", value_name = "NAME")]
    config_map: Option<String>,

    /// Where the API server may be reached, besides its Service
    #[arg(long, value_name = "ADDR:PORT")]
    api_server: Vec<SocketAddr>,

    #[command(subcommand)]
    child: Option<Child>,
}

/// What the agent runs in a process of its own.
#[derive(Subcommand)]
enum Child {
    /// Write a recording to standard output, until standard input closes
    Trace {
        /// This node's name in the recording
        #[arg(long, value_name = "NAME")]
        node_name: String,

        #[command(flatten)]
        selectors: Selectors,
    },
}

/// The part of podpath that `podpath check` sends to each node. Keep it beside podpath; there is no need to run it
#[derive(Parser)]
#[command(name = "podpath-agent", version, disable_help_subcommand = true)]
enum Program {
    #[command(hide = true, name = AGENT_COMMAND)]
    Agent {
        #[command(subcommand)]
        child: Option<Child>,
    },
}

pub fn run(args: Args) -> Result<Exit> {
    match args.config_map {
        Some(name) => agent::serve_config_map(&name, &args.api_server),
        None => run_on_pipes(args.child),
    }
    .map(|()| Exit::NoFault)
}

/// Runs `podpath-agent`. Its binary has only what this calls: no Kubernetes client, lab or renderer.
pub fn main() -> ExitCode {
    let Program::Agent { child } = Program::parse();
    crate::logger::install();
    match run_on_pipes(child) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            render::error(format_args!("{error:#}"));
            ExitCode::from(crate::EXIT_ERROR)
        }
    }
}

fn run_on_pipes(child: Option<Child>) -> Result<()> {
    let Some(Child::Trace { node_name, selectors }) = child else { return agent::serve_pipe() };
    trace::record(TraceOptions {
        selectors,
        node_name: Some(node_name),
        wait_for_rules: WAIT_FOR_RULES,
        until: Until { stdin_closes: true, ..Until::default() },
        destination: Some(Destination::new("-".into(), false, agent::MAX_RECORDING as u64, false)),
        ..TraceOptions::default()
    })
}
