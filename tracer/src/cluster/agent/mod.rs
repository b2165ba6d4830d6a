//! The part of a check that runs on a node. It traces and connects on request, keeps everything in memory, and
//! exits when the requests end.

mod clients;
mod node_info;
mod tracer;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::tracer::Tracer;
pub use super::protocol::MAX_RECORDING;
use super::protocol::{AgentReply, AgentRequest, CHUNK_SIZE, IDLE_TIMEOUT};
use super::transport::config_map::ConfigMapChannel;
use podpath_capture::snapshot::LocalNode;

/// Takes the requests from standard input.
pub fn serve_pipe() -> Result<()> {
    super::block_on(async {
        let mut agent = Agent::new()?;
        let (mut requests, mut out) = (BufReader::new(tokio::io::stdin()).lines(), tokio::io::stdout());
        while let Ok(Ok(Some(request))) = timeout(IDLE_TIMEOUT, requests.next_line()).await {
            out.write_all((agent.answer(&request).await? + "\n").as_bytes()).await?;
            out.flush().await?;
        }
        Ok(())
    })
}

/// Takes them from a ConfigMap in the pod's namespace.
pub fn serve_config_map(name: &str, api_servers: &[SocketAddr]) -> Result<()> {
    super::block_on(async {
        let mut agent = Agent::new()?;
        let mut config_map = ConfigMapChannel::from_inside(name, api_servers).await?;
        while let Ok(Some(request)) = timeout(IDLE_TIMEOUT, config_map.next_request()).await {
            config_map.reply(&agent.answer(&request).await?).await?;
        }
        Ok(())
    })
}

struct Agent {
    node: Arc<LocalNode>,
    tracer: Option<Tracer>,
    recording: Vec<u8>,
}

impl Agent {
    fn new() -> Result<Self> {
        Ok(Self { node: Arc::new(LocalNode::open()?), tracer: None, recording: Vec::new() })
    }

    async fn answer(&mut self, request: &str) -> Result<String> {
        let reply = match serde_json::from_str(request) {
            Ok(request) => self.handle(request).await,
            Err(error) => {
                Err(error).context("its podpath does not know that request; use the same version there")
            }
        };
        Ok(serde_json::to_string(&reply.unwrap_or_else(|error| AgentReply::Failed(format!("{error:#}"))))?)
    }

    async fn handle(&mut self, request: AgentRequest) -> Result<AgentReply> {
        let node = self.node.clone();
        Ok(match request {
            AgentRequest::Ping => AgentReply::Done,
            AgentRequest::Hello => AgentReply::Hello(spawn_blocking(move || node_info::hello(&node)).await??),
            AgentRequest::Workloads => {
                AgentReply::Workloads(spawn_blocking(move || node_info::workloads(&node)).await?)
            }
            AgentRequest::Trace { node, selectors } => {
                self.tracer = Some(Tracer::start(&node, &selectors).await?);
                AgentReply::Done
            }
            AgentRequest::Names => AgentReply::Names(spawn_blocking(move || node.names()).await?),
            AgentRequest::Resolve { lookups, timeout } => AgentReply::Resolved(
                spawn_blocking(move || clients::resolve(&node, &lookups, timeout)).await?,
            ),
            AgentRequest::Connect { requests, bundles } => {
                AgentReply::Seen(spawn_blocking(move || clients::connect(&node, &requests, &bundles)).await?)
            }
            AgentRequest::Stop => {
                let early;
                (self.recording, early) = self.tracer.take().context("it was not tracing")?.stop().await?;
                AgentReply::Stopped { size: self.recording.len(), early }
            }
            AgentRequest::Examine => {
                let examined;
                (self.recording, examined) = spawn_blocking(move || node_info::examine(&node)).await??;
                AgentReply::Examined(examined)
            }
            AgentRequest::Fetch { offset } => {
                let chunk = self.recording.get(offset..).and_then(|rest| rest.chunks(CHUNK_SIZE).next());
                AgentReply::Piece(STANDARD.encode(chunk.unwrap_or_default()))
            }
        })
    }
}
