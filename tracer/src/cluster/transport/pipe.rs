//! An agent at the far end of a pipe, as exec and ssh give it. `receive.sh` runs there first, and receives the program.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::BoxFuture;
use humantime::format_duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::binary::AgentBinary;
use super::{AgentClient, Channel};
use crate::cluster::AGENT_COMMAND;

const RECEIVE: &str = include_str!("receive.sh");
const READY: &str = "podpath-ready";
const MAX_LINE: u64 = 16 << 20;
/// This much must be sent within the node's timeout. A slow link then takes as long as it needs.
const WRITE_SIZE: usize = 256 << 10;

/// The script on one line, which is all that some login shells can quote.
pub fn script() -> String {
    let mut script = String::new();
    for line in RECEIVE.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let is_open = [" do", " in", ";;"].iter().any(|end| line.ends_with(end));
        script.extend([line, if is_open { " " } else { "; " }]);
    }
    script
}

pub struct Pipe {
    input: Box<dyn AsyncWrite + Send + Unpin>,
    output: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    /// One task, which holds the connection and returns when that ends.
    closed: JoinSet<Closed>,
    has_gzip: bool,
}

/// Why the far end closed the pipe.
#[derive(Debug)]
pub struct Closed {
    /// The last line on its standard error, if it wrote any.
    pub message: String,
    pub exit_code: Option<i32>,
}

impl std::error::Error for Closed {}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Pipe {
    /// `connection` returns when the connection ends, and ends it when it is dropped.
    pub fn new(
        input: impl AsyncWrite + Send + Unpin + 'static,
        output: impl AsyncRead + Send + Unpin + 'static,
        mut errors: impl AsyncRead + Send + Unpin + 'static,
        connection: impl Future<Output = Closed> + Send + 'static,
    ) -> Self {
        let mut closed = JoinSet::new();
        closed.spawn(async move {
            let mut stderr = Vec::new();
            let _ = (&mut errors).take(64 << 10).read_to_end(&mut stderr).await;
            let _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await;
            let mut closed = connection.await;
            if let Some(line) = String::from_utf8_lossy(&stderr).lines().rfind(|line| !line.trim().is_empty())
            {
                closed.message = line.trim().to_owned();
            }
            closed
        });
        Self { input: Box::new(input), output: BufReader::new(Box::new(output)), closed, has_gzip: false }
    }

    /// Waits for the script, and gives the node's architecture where it could tell.
    pub async fn wait_for_script(&mut self) -> Result<String> {
        let line = self.ready().await?;
        let architecture = line.strip_suffix("gzip");
        self.has_gzip = architecture.is_some();
        Ok(architecture.unwrap_or(&line).trim().to_owned())
    }

    /// Sends the program and starts it, after [`wait_for_script`](Self::wait_for_script).
    pub async fn start_agent(mut self, binary: &AgentBinary, limit: Duration) -> Result<AgentClient> {
        let stalled =
            |_| anyhow!("sending podpath there stalled for {} (--node-timeout)", format_duration(limit));
        for file in binary.libraries.iter().chain([&binary.program]) {
            let bytes = if self.has_gzip { file.compressed() } else { &file.bytes };
            let announcement = format!("{} {} {}\n", file.name, bytes.len(), file.digest);
            for chunk in [announcement.as_bytes()].into_iter().chain(bytes.chunks(WRITE_SIZE)) {
                timeout(limit, self.write(chunk)).await.map_err(stalled)??;
            }
            // `head` may read ahead, so nothing follows until it is done.
            timeout(limit, self.ready()).await.map_err(stalled)??;
        }
        let run = format!("run {} {AGENT_COMMAND}\n", binary.command());
        timeout(limit, self.write(run.as_bytes())).await.map_err(stalled)??;
        AgentClient::handshake(self, Some(binary), limit).await
    }

    /// A login may print other things first.
    async fn ready(&mut self) -> Result<String> {
        loop {
            if let Some((_, rest)) = self.read().await?.split_once(READY) {
                return Ok(rest.trim().to_owned());
            }
        }
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let written = async { self.input.write_all(bytes).await.and(self.input.flush().await) };
        tokio::select! {
            written = written => if written.is_ok() { Ok(()) } else { Err(self.broken().await) },
            // Exec's pipe just fills up when its connection has gone.
            Some(Ok(closed)) = self.closed.join_next() => Err(anyhow!(closed)),
        }
    }

    async fn read(&mut self) -> Result<String> {
        let mut line = Vec::new();
        match (&mut self.output).take(MAX_LINE).read_until(b'\n', &mut line).await {
            Ok(_) if line.ends_with(b"\n") => Ok(String::from_utf8_lossy(&line).into_owned()),
            _ => Err(self.broken().await),
        }
    }

    async fn broken(&mut self) -> anyhow::Error {
        match timeout(Duration::from_secs(2), self.closed.join_next()).await {
            Ok(Some(Ok(closed))) => anyhow!(closed),
            _ => anyhow!("the connection to it broke"),
        }
    }
}

impl Channel for Pipe {
    fn exchange(&mut self, request: String) -> BoxFuture<'_, Result<String>> {
        Box::pin(async {
            self.write((request + "\n").as_bytes()).await?;
            self.read().await
        })
    }

    fn close(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let _ = self.input.shutdown().await;
            self.input = Box::new(tokio::io::sink());
            self.closed.join_next().await;
        })
    }
}
