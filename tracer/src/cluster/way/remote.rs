//! An agent, as the check sees it. Every order has a time limit, and the agent is told meanwhile that we live.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use humantime::format_duration;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Link;
use crate::cluster::agent::connect;
use crate::cluster::protocol::{Errand, FORSAKEN, Hello, LARGEST_RECORDING, Order, Reply, Survey};
use crate::diagnose::check::Seen;

const OUT_OF_TURN: &str = "its podpath answered out of turn";

/// The link, or what broke it. After a reply that never came, the next could not be told from it.
type Shared = Arc<Mutex<Result<Box<dyn Link>, String>>>;

pub struct Remote {
    pub hello: Hello,
    link: Shared,
    patience: Duration,
    _heartbeat: JoinSet<()>,
}

impl Remote {
    /// `digest` is that of the program that was sent, if one was.
    pub(super) async fn greet(
        link: impl Link + 'static,
        digest: Option<&str>,
        patience: Duration,
    ) -> Result<Self> {
        let link: Shared = Arc::new(Mutex::new(Ok(Box::new(link))));
        let Reply::Hello(hello) = ask(&link, Order::Hello, patience).await? else { bail!(OUT_OF_TURN) };
        ensure!(digest.is_none_or(|digest| digest == hello.digest), "podpath was changed on its way there");
        let own = env!("CARGO_PKG_VERSION");
        ensure!(
            hello.version == own,
            "its podpath is {}, and this one {own}; use one version",
            hello.version
        );
        let (mut heartbeat, beating) = (JoinSet::new(), link.clone());
        heartbeat.spawn(async move {
            loop {
                sleep(FORSAKEN / 5).await;
                // The next real order finds out what went wrong.
                let _ = ask(&beating, Order::Ping, FORSAKEN).await;
            }
        });
        Ok(Self { hello, link, patience, _heartbeat: heartbeat })
    }

    pub async fn survey(&self) -> Result<Survey> {
        let Reply::Survey(survey) = self.ask(Order::Survey).await? else { bail!(OUT_OF_TURN) };
        Ok(survey)
    }

    /// Returns once the probes are live.
    pub async fn trace(&self, node: &str, selectors: &[String]) -> Result<()> {
        self.ask(Order::Trace { node: node.to_owned(), selectors: selectors.to_vec() }).await.map(drop)
    }

    pub async fn connect(&self, errands: Vec<Errand>) -> Result<Vec<Seen>> {
        let (count, patience) = (errands.len(), self.patience + connect::longest(&errands));
        match ask(&self.link, Order::Connect(errands), patience).await? {
            Reply::Seen(seen) if seen.len() == count => Ok(seen),
            _ => bail!(OUT_OF_TURN),
        }
    }

    /// The recording's size, and why it had ended already if it had.
    pub async fn stop(&self) -> Result<(usize, Option<String>)> {
        let Reply::Stopped { size, early } = self.ask(Order::Stop).await? else { bail!(OUT_OF_TURN) };
        ensure!(size <= 2 * LARGEST_RECORDING, "its recording is larger than any that podpath makes");
        Ok((size, early))
    }

    pub async fn fetch(&self, size: usize) -> Result<Vec<u8>> {
        let mut recording = Vec::new();
        while recording.len() < size {
            match self.ask(Order::Fetch { offset: recording.len() }).await? {
                Reply::Piece(piece) if !piece.is_empty() => STANDARD.decode_vec(piece, &mut recording)?,
                _ => bail!(OUT_OF_TURN),
            }
        }
        Ok(recording)
    }

    pub async fn close(&self) {
        let closed = async {
            if let Ok(link) = &mut *self.link.lock().await {
                link.close().await;
            }
        };
        let _ = timeout(Duration::from_secs(5), closed).await;
    }

    async fn ask(&self, order: Order) -> Result<Reply> {
        ask(&self.link, order, self.patience).await
    }
}

async fn ask(link: &Shared, order: Order, patience: Duration) -> Result<Reply> {
    let mut link = link.lock().await;
    let exchange =
        link.as_mut().map_err(|why| anyhow!(why.clone()))?.exchange(serde_json::to_string(&order)?);
    let late = |_| Err(anyhow!("it did not answer within {} (--node-timeout)", format_duration(patience)));
    let reply = timeout(patience, exchange).await.unwrap_or_else(late);
    let reply = reply.inspect_err(|error| *link = Err(format!("{error:#}")))?;
    match serde_json::from_str(&reply).context("its podpath is of another version")? {
        Reply::Failed(why) => bail!(why),
        reply => Ok(reply),
    }
}
