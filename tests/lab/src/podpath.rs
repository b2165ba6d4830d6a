//! The program under test, known only by its command line.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::Netns;
use crate::scratch::path_of;
use crate::timeouts::wait_until;

pub(crate) const UNTIL_STDIN_CLOSES: &str = "--until-stdin-closes";
const WAIT_FOR_RULES: &str = "PODPATH_WAIT_FOR_RULES";
const READY: &str = "podpath: tracing";

#[derive(Clone, Debug)]
pub struct Podpath {
    program: PathBuf,
    /// What comes before podpath's own arguments, where `program` only launches it.
    leading: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
}

/// How a run of podpath ended.
#[derive(Clone, Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Fails unless the exit code is one of a run that gave verdicts.
    pub fn with_verdicts(self) -> Result<Self> {
        ensure!(
            matches!(self.status.code(), Some(0 | 1 | 3)),
            "podpath ended with {}: {}",
            self.status,
            self.stderr.trim()
        );
        Ok(self)
    }

    pub fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.stdout)
            .with_context(|| format!("podpath printed no JSON: {}", self.stderr.trim()))
    }
}

impl Podpath {
    pub fn new(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), leading: Vec::new(), environment: Vec::new() }
            // Under emulation, a few rules take as long to read as a large node's.
            .env(WAIT_FOR_RULES, std::env::var_os(WAIT_FOR_RULES).unwrap_or("20s".into()))
    }

    /// Its traces start as a user's do, whether or not the rules have been read.
    pub fn without_waiting_for_rules(mut self) -> Self {
        self.environment.retain(|(name, _)| name != WAIT_FOR_RULES);
        self
    }

    /// Has it started by a program such as `setpriv`, which must become podpath and not fork it.
    pub fn through(self, launcher: impl Into<PathBuf>, args: &[impl AsRef<OsStr>]) -> Self {
        let args = args.iter().map(|arg| arg.as_ref().to_owned());
        let leading = args.chain([self.program.into()]).chain(self.leading).collect();
        Self { program: launcher.into(), leading, ..self }
    }

    /// A command that lacks only podpath's arguments.
    pub fn command(&self, netns: Option<&Netns>) -> Command {
        let mut command = netns.map_or_else(|| Command::new(&self.program), |it| it.command(&self.program));
        command.args(&self.leading).envs(self.environment.iter().cloned());
        command
    }

    /// Runs any subcommand to its end.
    pub fn run(&self, netns: Option<&Netns>, args: &[impl AsRef<OsStr>]) -> Result<Finished> {
        let output = self.command(netns).args(args).output();
        let output = output.with_context(|| format!("cannot start {}", self.program.display()))?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) })
    }

    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Starts `podpath trace` with these arguments, and does not wait for it to be ready.
    /// It is killed when the `Trace` is dropped, or the calling thread ends.
    pub fn start_trace(&self, netns: &Netns, args: &[impl AsRef<OsStr>]) -> Result<Trace> {
        // Files and not pipes, so that it never waits for a reader.
        let memory = || memfd_create(c"podpath-output", MFdFlags::MFD_CLOEXEC).map(File::from);
        let (stdout, stderr) = (memory()?, memory()?);
        let mut command = self.command(Some(netns));
        command.arg("trace").args(args);
        let watches_stdin = args.iter().any(|argument| argument.as_ref() == UNTIL_STDIN_CLOSES);
        command
            .stdin(if watches_stdin { Stdio::piped() } else { Stdio::null() })
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?);
        let child = command.spawn().with_context(|| format!("cannot start {}", self.program.display()))?;
        Ok(Trace { child, stdout, stderr })
    }

    /// Starts `podpath trace`, and returns once its probes are live.
    pub fn trace(&self, netns: &Netns, args: &[impl AsRef<OsStr>]) -> Result<Trace> {
        let mut trace = self.start_trace(netns, args)?;
        trace.ready()?;
        Ok(trace)
    }

    /// Runs `podpath report FILES [--objects FILE] ARGS`.
    pub fn report(&self, files: &[PathBuf], objects: Option<&Path>, args: &[&str]) -> Result<Finished> {
        let mut words = vec![OsStr::new("report")];
        words.extend(files.iter().map(|file| file.as_os_str()).chain(args.iter().map(OsStr::new)));
        words.extend(objects.into_iter().flat_map(|objects| ["--objects".as_ref(), objects.as_os_str()]));
        self.run(None, &words)
    }

    /// The NetworkPolicies that `podpath report -o fix` writes.
    pub fn fix(&self, files: &[PathBuf], objects: &Path) -> Result<String> {
        let run = self.report(files, Some(objects), &["-o", "fix"])?;
        ensure!(run.status.success(), "`-o fix` ended with {}: {}", run.status, run.stderr.trim());
        Ok(run.stdout)
    }
}

/// A running `podpath trace`.
pub struct Trace {
    child: Child,
    stdout: File,
    stderr: File,
}

impl Trace {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the line that says that the probes are live.
    pub fn ready(&mut self) -> Result<()> {
        wait_until("podpath trace to be ready", || {
            let ended = self.child.try_wait()?;
            let said = written(&self.stderr)?;
            match ended {
                _ if said.lines().any(|line| line.starts_with(READY)) => Ok(true),
                Some(status) => {
                    bail!("podpath trace ended with {status} before it was ready: {}", said.trim())
                }
                None => Ok(false),
            }
        })
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> Result<String> {
        written(&self.stdout)
    }

    /// Does nothing once the trace has ended.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            kill(Pid::from_raw(self.child.id().try_into()?), signal)?;
        }
        Ok(())
    }

    /// Ends a recording's trace as `check` does. A signal would give a slow node too little time for the last snapshot.
    pub(crate) fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// Ends it as Ctrl-C does.
    pub fn stop(mut self) -> Result<Finished> {
        self.signal(Signal::SIGINT)?;
        self.wait()
    }

    pub(crate) fn wait_for_exit(&mut self) -> Result<()> {
        wait_until("podpath trace to end", || Ok(self.child.try_wait()?.is_some()))
    }

    /// Waits for it to end by itself.
    pub fn wait(mut self) -> Result<Finished> {
        self.wait_for_exit()?;
        Ok(Finished {
            status: self.child.wait()?,
            stdout: written(&self.stdout)?,
            stderr: written(&self.stderr)?,
        })
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// Opens the file again, because the child shares the position of this descriptor.
fn written(file: &File) -> Result<String> {
    Ok(String::from_utf8_lossy(&std::fs::read(path_of(file))?).into_owned())
}
