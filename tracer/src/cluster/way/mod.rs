//! The ways onto a node. Each starts an agent there, and gives back a [`Link`] to it.

mod images;
mod ledger;
pub mod mailbox;
mod manifest;
mod payload;
mod pipe;
mod pods;
mod preflight;
mod remote;
pub mod ssh;

use anyhow::Result;
use futures::future::BoxFuture;

pub use self::ledger::Ledger;
pub use self::payload::Payloads;
pub use self::pods::Pods;
pub use self::remote::Remote;

/// All that a check needs of a way in: a line of JSON there, and one back.
trait Link: Send {
    fn exchange(&mut self, order: String) -> BoxFuture<'_, Result<String>>;

    /// Returns when the agent has gone, where no pod takes it along.
    fn close(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}
