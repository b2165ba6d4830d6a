//! A trace as the agent's child. It ends when its standard input closes, and so never outlives the agent.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;

use crate::cluster::protocol::{AGENT_COMMAND, MAX_RECORDING};

pub struct Tracer {
    child: Child,
    recording: JoinHandle<io::Result<Vec<u8>>>,
    messages: JoinHandle<io::Result<Vec<u8>>>,
}

impl Tracer {
    /// Returns once the probes are live.
    pub async fn start(node: &str, selectors: &[String]) -> Result<Self> {
        let mut trace = Command::new("/proc/self/exe");
        trace.arg0("podpath").args(loader_arguments()?).args([AGENT_COMMAND, "trace"]);
        trace.arg(format!("--node-name={node}"));
        trace.args(selectors.iter().map(|selector| format!("--to={selector}")));
        trace.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = trace.spawn().context("cannot start the trace")?;
        let (out, err) = child.stdout.take().zip(child.stderr.take()).context("the trace has no pipes")?;

        let messages = collect(err);
        let mut out = BufReader::new(out);
        // The trace writes its recording's header only after it has attached the probes.
        if !out.fill_buf().await?.is_empty() {
            return Ok(Self { child, recording: collect(out), messages });
        }
        let status = child.wait().await?;
        bail!(failure(status, &messages.await??))
    }

    /// The recording, and why it had ended already if it had.
    pub async fn stop(mut self) -> Result<(Vec<u8>, Option<String>)> {
        let had_ended = self.child.try_wait()?.is_some();
        // This closes its standard input.
        let status = self.child.wait().await?;
        let messages = self.messages.await??;
        let early = match status.success() {
            true => had_ended.then(|| format!("it reached {} MiB", MAX_RECORDING >> 20)),
            false => Some(failure(status, &messages)),
        };
        Ok((self.recording.await??, early))
    }
}

fn collect(mut pipe: impl AsyncRead + Unpin + Send + 'static) -> JoinHandle<io::Result<Vec<u8>>> {
    tokio::spawn(async move {
        let mut bytes = Vec::new();
        pipe.read_to_end(&mut bytes).await.map(|_| bytes)
    })
}

/// After an error, the trace's last message gives the cause. After a signal or a panic there is only the status.
fn failure(status: ExitStatus, messages: &[u8]) -> String {
    let messages = String::from_utf8_lossy(messages);
    match messages.rsplit_once("podpath: ").filter(|_| status.code() == Some(crate::EXIT_ERROR.into())) {
        Some((_, last)) => last.split_whitespace().collect::<Vec<_>>().join(" "),
        None => format!("the trace ended with {status}"),
    }
}

/// A dynamically linked podpath comes with its loader, which then is this process's program and takes
/// arguments of its own. A static one has none.
fn loader_arguments() -> Result<Vec<OsString>> {
    let line = std::fs::read("/proc/self/cmdline").context("cannot read /proc/self/cmdline")?;
    let words = line.split(|&byte| byte == 0).skip(1).map(OsStr::from_bytes);
    Ok(words.take_while(|word| *word != AGENT_COMMAND).map(OsStr::to_owned).collect())
}
