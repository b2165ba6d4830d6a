//! `--ssh`: the user's own ssh, with their own configuration, and sudo where the login is not root's.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::timeout;

use super::pipe::{self, Closed, Pipe};
use super::{AgentBinaries, AgentClient};
use crate::os;
use podpath_analysis::Command;

/// Memory before disk. A hardened host mounts most of these noexec.
const FOLDERS: [&str; 6] = ["/run", "/dev/shm", "/tmp", "/var/tmp", "/var/lib", "/dev"];
/// Neither ssh nor `receive.sh` exits with this code.
const EXIT_NO_SUDO: i32 = 77;

/// The whole command, for a shell.
pub fn command_line(host: &str) -> Command {
    Command::new(["ssh"]).args(arguments(host))
}

fn arguments(host: &str) -> [String; 8] {
    let script = pipe::script();
    let as_root = format!(
        r#"[ "$(id -u)" = 0 ] && exec "$@"; sudo -n sh -c : < /dev/null || exit {EXIT_NO_SUDO}; exec sudo -n "$@""#
    );
    let remote =
        Command::new(["sh", "-c", &as_root, "sh", "sh", "-c", &script, "sh"].into_iter().chain(FOLDERS));
    ["-T", "-o", "ConnectTimeout=15", "-o", "RemoteCommand=none", "--", host, &remote.to_string()]
        .map(str::to_owned)
}

pub async fn open(host: &str, binaries: &AgentBinaries, limit: Duration) -> Result<AgentClient> {
    // Ctrl-C is for podpath, which may still need the connection. ssh keeps the terminal, to ask for a passphrase.
    let mut ssh = os::command_that_ignores_ctrl_c("ssh");
    ssh.args(arguments(host));
    ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut ssh = ssh.spawn().context("cannot start ssh; install OpenSSH's client")?;
    let pipes = ssh.stdin.take().zip(ssh.stdout.take()).zip(ssh.stderr.take());
    let ((input, output), errors) = pipes.context("ssh has no pipes")?;
    let connection = async move {
        let status = ssh.wait().await.ok();
        let message = status.map_or("ssh ended".into(), |status| format!("ssh ended with {status}"));
        Closed { message, exit_code: status.and_then(|status| status.code()) }
    };
    let mut pipe = Pipe::new(input, output, errors, connection);
    let timed_out =
        |_| anyhow!("ssh did not log in within {} (--node-timeout)", humantime::format_duration(limit));
    match timeout(limit, pipe.wait_for_script()).await.map_err(timed_out)? {
        Ok(architecture) => pipe.start_agent(binaries.choose(&architecture)?, limit).await,
        Err(error) if matches!(error.downcast_ref(), Some(Closed { exit_code: Some(EXIT_NO_SUDO), .. })) => {
            bail!("{error}; log in as root, or as a user whose sudo needs no password and no terminal")
        }
        Err(error) => Err(error),
    }
}
