//! An agent at the far end of a pipe, as exec and ssh give it. `receive.sh` runs there first, and takes the program.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::BoxFuture;
use humantime::format_duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::payload::Payload;
use super::{Link, Remote};
use crate::cluster::agent;

const RECEIVE: &str = include_str!("receive.sh");
const READY: &str = "podpath-ready";
const LONGEST_LINE: u64 = 16 << 20;
/// So much must be sent within the node's timeout. A slow link then takes as long as it needs.
const STRIDE: usize = 256 << 10;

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
    /// One task, which holds the connection and ends with the last that the far end said of its troubles.
    complaint: JoinSet<String>,
    has_gzip: bool,
}

impl Pipe {
    /// `ending` is the connection: it gives the reason for its end, and ends it when it is dropped.
    pub fn new(
        input: impl AsyncWrite + Send + Unpin + 'static,
        output: impl AsyncRead + Send + Unpin + 'static,
        mut errors: impl AsyncRead + Send + Unpin + 'static,
        ending: impl Future<Output = String> + Send + 'static,
    ) -> Self {
        let mut complaint = JoinSet::new();
        complaint.spawn(async move {
            let mut said = Vec::new();
            let _ = (&mut errors).take(64 << 10).read_to_end(&mut said).await;
            let _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await;
            let (ending, said) = (ending.await, String::from_utf8_lossy(&said).into_owned());
            said.lines().rfind(|line| !line.trim().is_empty()).map_or(ending, |line| line.trim().to_owned())
        });
        Self { input: Box::new(input), output: BufReader::new(Box::new(output)), complaint, has_gzip: false }
    }

    /// Waits for the script, and gives the node's architecture where it could tell.
    pub async fn greeting(&mut self) -> Result<String> {
        let said = self.ready().await?;
        let architecture = said.strip_suffix("gzip");
        self.has_gzip = architecture.is_some();
        Ok(architecture.unwrap_or(&said).trim().to_owned())
    }

    /// Sends the program and starts it, after the [`greeting`](Self::greeting).
    pub async fn boot(mut self, payload: &Payload, patience: Duration) -> Result<Remote> {
        let late =
            |_| anyhow!("sending podpath there stalled for {} (--node-timeout)", format_duration(patience));
        for file in payload.libraries.iter().chain([&payload.program]) {
            let bytes = if self.has_gzip { file.packed() } else { &file.bytes };
            let announcement = format!("{} {} {}\n", file.name, bytes.len(), file.digest);
            for stride in [announcement.as_bytes()].into_iter().chain(bytes.chunks(STRIDE)) {
                timeout(patience, self.write(stride)).await.map_err(late)??;
            }
            // `head` may read ahead, so nothing follows until it is done.
            timeout(patience, self.ready()).await.map_err(late)??;
        }
        let run = format!("run {} {}\n", payload.command(), agent::COMMAND);
        timeout(patience, self.write(run.as_bytes())).await.map_err(late)??;
        Remote::greet(self, Some(&payload.program.digest), patience).await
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
            Some(Ok(complaint)) = self.complaint.join_next() => Err(anyhow!(complaint)),
        }
    }

    async fn read(&mut self) -> Result<String> {
        let mut line = Vec::new();
        match (&mut self.output).take(LONGEST_LINE).read_until(b'\n', &mut line).await {
            Ok(_) if line.ends_with(b"\n") => Ok(String::from_utf8_lossy(&line).into_owned()),
            _ => Err(self.broken().await),
        }
    }

    async fn broken(&mut self) -> anyhow::Error {
        match timeout(Duration::from_secs(2), self.complaint.join_next()).await {
            Ok(Some(Ok(complaint))) => anyhow!(complaint),
            _ => anyhow!("the connection to it broke"),
        }
    }
}

impl Link for Pipe {
    fn exchange(&mut self, order: String) -> BoxFuture<'_, Result<String>> {
        Box::pin(async {
            self.write((order + "\n").as_bytes()).await?;
            self.read().await
        })
    }

    fn close(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let _ = self.input.shutdown().await;
            self.input = Box::new(tokio::io::sink());
            self.complaint.join_next().await;
        })
    }
}
