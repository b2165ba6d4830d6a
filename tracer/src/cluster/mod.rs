//! `podpath check`: from a target to recordings of the nodes that matter, and a log of the connections tried.
//!
//! `plan` chooses the connections, a `transport` starts an `agent` on each node, and `run` directs the agents.

#[cfg(target_os = "linux")]
pub mod agent;
mod api;
mod connect;
mod error;
pub mod folder;
mod kubeconfig;
mod name_service;
mod objects;
mod plan;
mod policy_kinds;
mod progress;
mod protocol;
mod proxy;
mod request;
mod run;
mod target;
mod transport;
mod view;

pub use objects::read_objects;
pub use protocol::AGENT_COMMAND;
pub use request::{Access, Request};
pub use run::{check, dry_run, survey};

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    use anyhow::Context;

    name_service::use_built_in_sources();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot set up timers and signals")?;
    let result = runtime.block_on(work);
    // A read of standard input, or a name's look-up, can't be cancelled and is not worth waiting for.
    runtime.shutdown_background();
    result
}
