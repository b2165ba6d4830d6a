//! SIGINT, SIGTERM and SIGHUP end the current step, and not the process, which still has to clean up.

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interrupt([Signal; 3]);

impl Interrupt {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot handle signals");
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    /// The work's result, unless a signal comes first.
    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let signals = futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv())));
        tokio::select! {
            result = work => Ok(result),
            _ = signals => bail!("interrupted"),
        }
    }
}
