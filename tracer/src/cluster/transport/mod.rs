//! How a check reaches a node. Each transport starts an agent there, and returns a [`AgentClient`] for it.

mod agent_client;
mod binary;
mod cleanup;
pub mod config_map;
mod images;
mod manifest;
mod pipe;
mod pods;
mod preflight;
pub mod ssh;

use anyhow::Result;
use futures::future::BoxFuture;

pub use self::agent_client::AgentClient;
pub use self::binary::AgentBinaries;
pub use self::cleanup::Cleanup;
pub use self::pods::PodTransport;

/// Carries one line of JSON to an agent, and one back.
trait Channel: Send {
    fn exchange(&mut self, request: String) -> BoxFuture<'_, Result<String>>;

    /// Returns when the agent has exited. Needed only where no pod is deleted.
    fn close(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
