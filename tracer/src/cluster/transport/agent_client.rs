//! An agent, as the check sees it. Every request has a time limit, and a heartbeat keeps the agent running.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use humantime::format_duration;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Channel;
use super::binary::AgentBinary;
use crate::cluster::connect::{self, resolver::Resolution};
use crate::cluster::protocol::{
    AgentReply, AgentRequest, ConnectRequest, Examined, Hello, IDLE_TIMEOUT, Lookup, MAX_RECORDING, Workloads,
};
use podpath_analysis::diagnose::check::ClientResult;
use podpath_recording::Names;

const UNEXPECTED_REPLY: &str = "its podpath sent an unexpected reply";

/// The channel, or what broke it. After a timeout, a late reply would be taken for the next one.
type Shared = Arc<Mutex<Result<Box<dyn Channel>, String>>>;

pub struct AgentClient {
    pub hello: Hello,
    channel: Shared,
    limit: Duration,
    _heartbeat: JoinSet<()>,
}

impl AgentClient {
    /// Nothing is `sent` where the pod runs podpath's image.
    pub(super) async fn handshake(
        channel: impl Channel + 'static,
        sent: Option<&AgentBinary>,
        limit: Duration,
    ) -> Result<Self> {
        let channel: Shared = Arc::new(Mutex::new(Ok(Box::new(channel))));
        let AgentReply::Hello(hello) = ask(&channel, AgentRequest::Hello, limit).await? else {
            bail!(UNEXPECTED_REPLY)
        };
        ensure!(sent.is_none_or(|it| it.program.digest == hello.digest), "podpath was corrupted in transfer");
        let own = env!("CARGO_PKG_VERSION");
        ensure!(
            hello.version == own,
            "{} is version {}, and this podpath is {own}; take both from one release",
            sent.map_or("its image's podpath".into(), |sent| sent.path.to_string_lossy()),
            hello.version
        );
        let (mut heartbeat, heartbeat_link) = (JoinSet::new(), channel.clone());
        heartbeat.spawn(async move {
            loop {
                sleep(IDLE_TIMEOUT / 5).await;
                // The next real request finds out what went wrong.
                let _ = ask(&heartbeat_link, AgentRequest::Ping, IDLE_TIMEOUT).await;
            }
        });
        Ok(Self { hello, channel, limit, _heartbeat: heartbeat })
    }

    pub async fn workloads(&self) -> Result<Workloads> {
        let AgentReply::Workloads(workloads) = self.ask(AgentRequest::Workloads).await? else {
            bail!(UNEXPECTED_REPLY)
        };
        Ok(workloads)
    }

    /// Returns once the probes are live.
    pub async fn trace(&self, node: &str, selectors: &[String]) -> Result<()> {
        self.ask(AgentRequest::Trace { node: node.to_owned(), selectors: selectors.to_vec() }).await.map(drop)
    }

    pub async fn names(&self) -> Result<Names> {
        let AgentReply::Names(names) = self.ask(AgentRequest::Names).await? else { bail!(UNEXPECTED_REPLY) };
        Ok(names)
    }

    pub async fn resolve(
        &self,
        lookups: Vec<Lookup>,
        timeout: Duration,
    ) -> Result<Vec<Result<Resolution, String>>> {
        let (count, limit) = (lookups.len(), self.limit + connect::resolver::max_duration(timeout));
        match ask(&self.channel, AgentRequest::Resolve { lookups, timeout }, limit).await? {
            AgentReply::Resolved(resolved) if resolved.len() == count => Ok(resolved),
            _ => bail!(UNEXPECTED_REPLY),
        }
    }

    pub async fn connect(
        &self,
        requests: Vec<ConnectRequest>,
        bundles: BTreeMap<String, String>,
    ) -> Result<Vec<ClientResult>> {
        let (count, limit) = (requests.len(), self.limit + connect::max_duration(&requests));
        match ask(&self.channel, AgentRequest::Connect { requests, bundles }, limit).await? {
            AgentReply::Seen(seen) if seen.len() == count => Ok(seen),
            _ => bail!(UNEXPECTED_REPLY),
        }
    }

    /// The recording's size, and why it had ended already if it had.
    pub async fn stop(&self) -> Result<(usize, Option<String>)> {
        let AgentReply::Stopped { size, early } = self.ask(AgentRequest::Stop).await? else {
            bail!(UNEXPECTED_REPLY)
        };
        ensure!(size <= 2 * MAX_RECORDING, "its recording is larger than any that podpath makes");
        Ok((size, early))
    }

    pub async fn examine(&self) -> Result<Examined> {
        let AgentReply::Examined(examined) = self.ask(AgentRequest::Examine).await? else {
            bail!(UNEXPECTED_REPLY)
        };
        ensure!(examined.size <= MAX_RECORDING, "its snapshots are larger than any that podpath makes");
        Ok(examined)
    }

    pub async fn fetch(&self, size: usize) -> Result<Vec<u8>> {
        let mut recording = Vec::new();
        while recording.len() < size {
            match self.ask(AgentRequest::Fetch { offset: recording.len() }).await? {
                AgentReply::Piece(chunk) if !chunk.is_empty() => {
                    STANDARD.decode_vec(chunk, &mut recording)?
                }
                _ => bail!(UNEXPECTED_REPLY),
            }
        }
        Ok(recording)
    }

    pub async fn close(&self) {
        let closed = async {
            if let Ok(channel) = &mut *self.channel.lock().await {
                channel.close().await;
            }
        };
        let _ = timeout(Duration::from_secs(5), closed).await;
    }

    async fn ask(&self, request: AgentRequest) -> Result<AgentReply> {
        ask(&self.channel, request, self.limit).await
    }
}

async fn ask(channel: &Shared, request: AgentRequest, limit: Duration) -> Result<AgentReply> {
    let mut channel = channel.lock().await;
    let exchange =
        channel.as_mut().map_err(|why| anyhow!(why.clone()))?.exchange(serde_json::to_string(&request)?);
    let timed_out = |_| Err(anyhow!("it did not answer within {} (--node-timeout)", format_duration(limit)));
    let reply = timeout(limit, exchange).await.unwrap_or_else(timed_out);
    let reply = reply.inspect_err(|error| *channel = Err(format!("{error:#}")))?;
    match serde_json::from_str(&reply).context("its podpath is a different version")? {
        AgentReply::Failed(why) => bail!(why),
        reply => Ok(reply),
    }
}
