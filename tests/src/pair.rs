//! The smallest cluster that has a path to trace, and the questions that tests put to podpath's output.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use podpath_lab::{Client, Cluster, Finished, Lab, Pod, Podpath, Seen, Serve, Server, Wiring};
use serde_json::Value;

/// `web` answers here.
pub const OPEN: u16 = 8080;
/// Nothing listens here.
pub const CLOSED: u16 = 8081;

/// The pod `client` on node `a`, and the pod `web` on node `b`.
pub struct Pair {
    pub lab: Lab,
    _server: Server,
}

impl Pair {
    pub fn cluster(wiring: Wiring) -> Cluster {
        Cluster::new(wiring).node("a").node("b").pod(Pod::new("client", "a")).pod(Pod::new("web", "b"))
    }

    pub fn up() -> Result<Self> {
        Self::of(Self::cluster(Wiring::CALICO))
    }

    pub fn of(cluster: Cluster) -> Result<Self> {
        let lab = Lab::up(cluster)?;
        Ok(Self { _server: lab.serve("web", Serve::Tcp, OPEN)?, lab })
    }

    /// Calls `web` from `client`, makes sure of what the client saw, and returns the client's port.
    pub fn call(&self, port: u16, expected: Seen) -> Result<u16> {
        let attempt =
            Client::tcp((self.lab.ip("web")?, port)).awaiting(expected).run(self.lab.at("client")?)?;
        ensure!(attempt.seen == expected, "the client saw {:?}, not {expected:?}", attempt.seen);
        Ok(attempt.from.port())
    }

    /// A path in the lab's own folder.
    pub fn file(&self, name: &str) -> String {
        self.lab.scratch().path().join(name).display().to_string()
    }
}

/// The binary under test, as it is.
pub fn plain() -> Podpath {
    Podpath::new(crate::podpath())
}

/// The verdict on the one flow from this client port.
pub fn verdict(report: &Value, sport: u16) -> Result<&Value> {
    let flows: Vec<&Value> = list(&report["flows"]).iter().filter(|flow| flow["sport"] == sport).collect();
    match flows.as_slice() {
        [flow] => Ok(&flow["verdict"]),
        _ => anyhow::bail!("{} flows come from port {sport} in {report:#}", flows.len()),
    }
}

/// Empty for a field that is absent.
pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// What `podpath inspect` prints of a recording.
pub fn records(file: impl AsRef<Path>) -> Result<Vec<Value>> {
    let shown = plain().run(None, &["inspect".as_ref(), file.as_ref().as_os_str()])?.with_verdicts()?;
    shown.stdout.lines().map(|line| serde_json::from_str(line).context("a line is no JSON")).collect()
}

/// podpath could not run, and said so in one message that has all these words.
#[track_caller]
pub fn assert_refused(run: &Finished, words: &[&str]) {
    assert_eq!(run.status.code(), Some(2), "{run:?}");
    let is_error = |json: Value| json["error"].is_string() && json["flows"].is_null();
    assert!(run.stdout.is_empty() || run.json().is_ok_and(is_error), "{run:?}");
    let openings = ["podpath:", "error:", "thread "];
    let messages = run.stderr.lines().filter(|line| openings.iter().any(|opening| line.starts_with(opening)));
    assert_eq!(messages.count(), 1, "{}", run.stderr);
    for word in words {
        assert!(run.stderr.contains(word), "`{word}` is not in: {}", run.stderr);
    }
}
