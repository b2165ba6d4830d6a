//! The part of a check that runs on a node. It traces and connects as it is told, keeps all in memory, and ends
//! when its orders do.

pub(super) mod connect;
mod services;
mod survey;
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
use super::protocol::{FORSAKEN, Order, PIECE, Reply};
use super::way::mailbox::Mailbox;
use crate::capture::snapshot::Node;

/// The subcommand's name.
pub const COMMAND: &str = "agent";

/// Take a check's orders on this node
#[derive(clap::Args)]
pub struct Args {
    /// Take them from this ConfigMap of the pod's namespace, and not from standard input
    #[arg(long, value_name = "NAME")]
    mailbox: Option<String>,

    /// Where the API server may be reached, besides its Service
    #[arg(long, value_name = "ADDR:PORT")]
    api_server: Vec<SocketAddr>,
}

pub fn serve(args: Args) -> Result<()> {
    super::block_on(async {
        let mut agent = Agent { node: Arc::new(Node::open()?), tracer: None, recording: Vec::new() };
        match args.mailbox {
            Some(name) => agent.serve_mailbox(Mailbox::from_inside(&name, &args.api_server).await?).await,
            None => agent.serve_pipe().await,
        }
    })
}

struct Agent {
    node: Arc<Node>,
    tracer: Option<Tracer>,
    recording: Vec<u8>,
}

impl Agent {
    async fn serve_pipe(&mut self) -> Result<()> {
        let (mut orders, mut out) = (BufReader::new(tokio::io::stdin()).lines(), tokio::io::stdout());
        while let Ok(Ok(Some(order))) = timeout(FORSAKEN, orders.next_line()).await {
            out.write_all((self.answer(&order).await? + "\n").as_bytes()).await?;
            out.flush().await?;
        }
        Ok(())
    }

    async fn serve_mailbox(&mut self, mut mailbox: Mailbox) -> Result<()> {
        while let Ok(Some(order)) = timeout(FORSAKEN, mailbox.next_order()).await {
            mailbox.reply(&self.answer(&order).await?).await?;
        }
        Ok(())
    }

    async fn answer(&mut self, order: &str) -> Result<String> {
        let reply = match serde_json::from_str(order) {
            Ok(order) => self.obey(order).await,
            Err(error) => {
                Err(error).context("its podpath does not know that order; use the same version there")
            }
        };
        Ok(serde_json::to_string(&reply.unwrap_or_else(|error| Reply::Failed(format!("{error:#}"))))?)
    }

    async fn obey(&mut self, order: Order) -> Result<Reply> {
        let node = self.node.clone();
        Ok(match order {
            Order::Ping => Reply::Done,
            Order::Hello => Reply::Hello(spawn_blocking(move || survey::hello(&node)).await??),
            Order::Survey => Reply::Survey(spawn_blocking(move || survey::workloads(&node)).await?),
            Order::Trace { node, selectors } => {
                self.tracer = Some(Tracer::start(&node, &selectors).await?);
                Reply::Done
            }
            Order::Connect(errands) => {
                Reply::Seen(spawn_blocking(move || connect::all(&node, &errands)).await?)
            }
            Order::Stop => {
                let early;
                (self.recording, early) = self.tracer.take().context("it was not tracing")?.stop().await?;
                Reply::Stopped { size: self.recording.len(), early }
            }
            Order::Fetch { offset } => {
                let piece = self.recording.get(offset..).and_then(|rest| rest.chunks(PIECE).next());
                Reply::Piece(STANDARD.encode(piece.unwrap_or_default()))
            }
        })
    }
}
