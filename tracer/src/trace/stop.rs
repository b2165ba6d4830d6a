//! What ends a trace beside the watchdog: its command's exit, or its standard input closing.

use std::ffi::{OsStr, OsString};
use std::future::pending;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

/// The last packets of a command's connections are still on their way when it exits.
const LINGER: Duration = Duration::from_millis(250);
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Until {
    pub duration: Option<Duration>,
    pub stdin_closes: bool,
    /// Empty if there is none.
    pub command: Vec<OsString>,
    /// Standard output is for a program to read, so the command's own goes to standard error.
    pub stdout_is_taken: bool,
}

impl Until {
    /// Finds a mistyped command before there is a recording to spoil.
    pub(super) fn check(&self) -> Result<()> {
        let Some(program) = self.command.first() else { return Ok(()) };
        ensure!(
            is_runnable(program),
            "cannot run {}: there is no such program. Check its name, or give its whole path",
            program.display()
        );
        Ok(())
    }

    pub(super) fn describe(&self) -> String {
        match (self.command.first(), self.duration) {
            (Some(program), _) => format!("until {} exits", program.display()),
            (None, Some(duration)) => format!("for {}", humantime::format_duration(duration)),
            (None, None) => "until Ctrl-C".into(),
        }
    }
}

fn is_runnable(program: &OsStr) -> bool {
    let is_program = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    if program.as_encoded_bytes().contains(&b'/') {
        return is_program(program.as_ref());
    }
    std::env::var_os("PATH")
        .is_none_or(|path| std::env::split_paths(&path).any(|folder| is_program(&folder.join(program))))
}

pub struct StopConditions {
    until: Until,
    command: Option<Child>,
}

impl StopConditions {
    pub fn new(until: Until) -> Self {
        Self { until, command: None }
    }

    pub fn start_command(&mut self) -> Result<()> {
        let Some((program, arguments)) = self.until.command.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        command.args(arguments).kill_on_drop(true);
        // SAFETY: the closure makes one system call. The watchdog's exit would otherwise leave the command running.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        if self.until.stdout_is_taken {
            command.stdout(io::stderr());
        }
        if self.until.stdin_closes {
            command.stdin(Stdio::null());
        }
        self.command = Some(command.spawn().with_context(|| format!("cannot run {}", program.display()))?);
        Ok(())
    }

    /// Says what ended the trace.
    pub async fn wait(&mut self) -> String {
        let Self { until, command } = self;
        let exit = async {
            let Some(command) = command else { return pending().await };
            let status = command.wait().await;
            sleep(LINGER).await;
            status.map_or("the command ended".into(), |status| format!("the command ended with {status}"))
        };
        tokio::select! {
            why = exit => why,
            () = end_of_stdin(), if until.stdin_closes => "standard input closed".into(),
        }
    }

    /// A command that is still running is asked to end, and then made to.
    pub async fn stop_command(self) {
        let Some(mut command) = self.command else { return };
        if let Some(pid) = command.id().and_then(|id| i32::try_from(id).ok()) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGTERM);
            let _ = timeout(TIME_TO_EXIT, command.wait()).await;
        }
    }
}

/// On a thread of its own, because a runtime waits for its blocking reads before it shuts down.
async fn end_of_stdin() {
    let (closed, on_closed) = oneshot::channel();
    std::thread::spawn(move || closed.send(io::copy(&mut io::stdin(), &mut io::sink())));
    let _ = on_closed.await;
}
