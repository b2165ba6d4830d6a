//! Finding and running other programs, with errors that show the command.

use std::env;
use std::ffi::OsStr;
use std::iter;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

pub trait Run {
    /// Runs to the end, whatever the exit status.
    fn finish(&mut self) -> Result<ExitStatus>;
    /// Runs to the end, which must be a success.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, and returns standard output, trimmed.
    fn read(&mut self) -> Result<String>;
    /// The command as one would type it.
    fn line(&self) -> String;
}

impl Run for Command {
    fn finish(&mut self) -> Result<ExitStatus> {
        self.status().with_context(|| format!("cannot start `{}`", self.line()))
    }

    fn run(&mut self) -> Result<()> {
        let status = self.finish()?;
        ensure!(status.success(), "`{}` failed ({status})", self.line());
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start `{}`", self.line()))?;
        ensure!(output.status.success(), "`{}` failed ({})", self.line(), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn line(&self) -> String {
        shell_line(iter::once(self.get_program()).chain(self.get_args()))
    }
}

/// Joins words so that a shell splits them back into the same words.
pub fn shell_line(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let quote = |word: &OsStr| {
        let word = word.to_string_lossy();
        // Only a NUL cannot be quoted, and no argument holds one.
        shlex::try_quote(&word).unwrap_or_default().into_owned()
    };
    words.into_iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// A child's exit status as our own, the way a shell passes it on.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    ExitCode::from(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1))
}

/// `PATH`, and the folders that Debian and SUSE leave out of it for ordinary users.
pub fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from)).collect()
}

/// Where a program is. An absolute path stands for itself.
pub fn which(program: &str) -> Option<PathBuf> {
    search_path().iter().map(|folder| folder.join(program)).find(|path| path.exists())
}

/// A command that runs `program` as root: through sudo unless we are root already.
/// sudo clears the environment, so set variables with `as_root("env")`.
pub fn as_root(program: impl AsRef<OsStr>) -> Result<Command> {
    if geteuid().is_root() {
        return Ok(Command::new(program));
    }
    let sudo = which("sudo").context("this needs root, and there is no sudo here; run it as root")?;
    let mut command = Command::new(sudo);
    command.arg("--").arg(program);
    Ok(command)
}
