//! A running tcpdump or dumpcap.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ChildStderr, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use podpath_lab::{Netns, long_timeout};

/// It is killed when it is dropped.
pub struct Tcpdump {
    child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Tcpdump {
    pub fn start(netns: &Netns, args: &str, file: &Path) -> Result<Self> {
        // Each slot of its ring has room for the snap length, so a burst needs a large one.
        Self::of(netns, &format!("tcpdump -Z root -n --immediate-mode -B 65536 -w - {args}"), file)
    }

    pub fn of(netns: &Netns, line: &str, file: &Path) -> Result<Self> {
        let mut words = line.split(' ');
        let mut command = netns.command(words.next().context("no program")?);
        let mut child = command.args(words).stdout(File::create(file)?).stderr(Stdio::piped()).spawn()?;
        let stderr = BufReader::new(child.stderr.take().context("no pipe")?);
        Ok(Self { child, stderr })
    }

    pub fn ready(&mut self) -> Result<()> {
        let mut said = String::new();
        while !said.contains("listening on") && !said.contains("File: ") {
            ensure!(self.stderr.read_line(&mut said)? > 0, "it did not start: {said}");
        }
        Ok(())
    }

    /// A packet wakes tcpdump at once, so it has read them all when it sleeps.
    pub fn stop(mut self) -> Result<()> {
        let (id, deadline) = (self.child.id(), Instant::now() + long_timeout());
        while !fs::read_to_string(format!("/proc/{id}/stat"))?.contains(") S ") {
            ensure!(Instant::now() < deadline, "the capture does not come to rest");
            std::thread::sleep(Duration::from_millis(5));
        }
        kill(Pid::from_raw(id.try_into()?), Signal::SIGINT)?;
        ensure!(self.child.wait()?.success(), "the capture failed");
        Ok(())
    }
}

impl Drop for Tcpdump {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
