//! Ctrl-C and the like end the current step, and not the process, which still has to clean up.

use anyhow::{Context, Result, bail};
use futures::stream::{LocalBoxStream, SelectAll, StreamExt, select_all};

use crate::os;

pub struct Interrupt(SelectAll<LocalBoxStream<'static, ()>>);

impl Interrupt {
    pub fn listen() -> Result<Self> {
        os::interrupts().map(select_all).map(Self).context("cannot handle signals")
    }

    /// The work's result, unless a signal comes first.
    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            result = work => Ok(result),
            _ = self.0.next() => bail!("interrupted"),
        }
    }
}
