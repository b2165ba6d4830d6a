//! `--ssh`: the user's own ssh, with their own configuration, and sudo where the login is not root's.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::process::Command;
use tokio::time::timeout;

use super::pipe::{self, Pipe};
use super::{Payloads, Remote};
use crate::diagnose::command;

/// Memory before disk. A hardened host mounts most of these noexec.
const FOLDERS: [&str; 6] = ["/run", "/dev/shm", "/tmp", "/var/tmp", "/var/lib", "/dev"];
const AS_ROOT: &str = r#"[ "$(id -u)" = 0 ] && exec "$@"; exec sudo -n "$@""#;

/// The whole command, for a shell.
pub fn line(host: &str) -> String {
    let script = pipe::script();
    let remote = command(["sh", "-c", AS_ROOT, "sh", "sh", "-c", &script, "sh"].into_iter().chain(FOLDERS));
    command(["ssh", "-T", "-o", "ConnectTimeout=15", "-o", "RemoteCommand=none", "--", host, &remote])
}

pub async fn open(host: &str, payloads: &Payloads, patience: Duration) -> Result<Remote> {
    let mut ssh = Command::new("sh");
    // Ctrl-C is for podpath, which may still need the connection. ssh keeps the terminal, to ask for a passphrase.
    ssh.arg("-c").arg(format!("trap '' INT; exec {}", line(host)));
    ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut ssh = ssh.spawn().context("cannot start ssh")?;
    let pipes = ssh.stdin.take().zip(ssh.stdout.take()).zip(ssh.stderr.take());
    let ((input, output), errors) = pipes.context("ssh has no pipes")?;
    let ending = async move {
        ssh.wait().await.map_or("ssh ended".into(), |status| format!("ssh ended with {status}"))
    };
    let mut pipe = Pipe::new(input, output, errors, ending);
    let late =
        |_| anyhow!("ssh did not log in within {} (--node-timeout)", humantime::format_duration(patience));
    match timeout(patience, pipe.greeting()).await.map_err(late)? {
        Ok(architecture) => pipe.boot(payloads.choose(&architecture)?, patience).await,
        Err(error) if error.to_string().contains("sudo") => {
            bail!("{error}; log in as root, or as a user whose sudo needs no password and no terminal")
        }
        Err(error) => Err(error),
    }
}
