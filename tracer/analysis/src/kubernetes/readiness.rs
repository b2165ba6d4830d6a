//! Why a pod is not ready, from its containers' statuses.

use std::fmt;

use serde_json::Value;

use super::fields::{list, text};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotReady {
    /// `last_end` is as in `exit code 1` or `OOMKilled`.
    Crashes {
        container: String,
        restarts: u64,
        last_end: String,
    },
    /// With the kubelet's reason, such as `ImagePullBackOff`.
    Waits {
        container: String,
        reason: String,
    },
    /// `probe` is as in `readiness probe (HTTP, port 8080)`.
    FailsProbe {
        container: String,
        probe: String,
    },
    Unscheduled,
}

impl NotReady {
    /// None where the statuses show no reason, as for a readiness gate or a node that is down.
    pub(super) fn read(pod: &Value) -> Option<Self> {
        let (spec, status) = (&pod["spec"], &pod["status"]);
        if spec["nodeName"].is_null() {
            return (status["phase"] == "Pending").then_some(Self::Unscheduled);
        }
        let statuses = list(&status["initContainerStatuses"]).chain(list(&status["containerStatuses"]));
        statuses.filter(|it| it["ready"] != true).find_map(|it| Self::of_container(it, spec))
    }

    fn of_container(status: &Value, spec: &Value) -> Option<Self> {
        let (container, state) = (text(&status["name"]).to_owned(), &status["state"]);
        let waiting = text(&state["waiting"]["reason"]);
        let ended = state.get("terminated").filter(|end| end["exitCode"] != 0 || status["restartCount"] != 0);
        if waiting == "CrashLoopBackOff" || ended.is_some() {
            let end = ended.unwrap_or(&status["lastState"]["terminated"]);
            let last_end = match text(&end["reason"]) {
                "" | "Error" | "Completed" => format!("exit code {}", end["exitCode"].as_i64().unwrap_or(1)),
                reason => reason.to_owned(),
            };
            return Some(Self::Crashes { container, restarts: status["restartCount"].as_u64()?, last_end });
        }
        if !waiting.is_empty() {
            return Some(Self::Waits { container, reason: waiting.to_owned() });
        }
        let declared = list(&spec["containers"]).find(|it| it["name"] == status["name"])?;
        let kind = if status["started"] == false { "startup" } else { "readiness" };
        let probe = declared.get(format!("{kind}Probe")).filter(|_| state.get("running").is_some())?;
        Some(Self::FailsProbe { container, probe: format!("{kind} probe{}", describe_probe(probe)) })
    }
}

/// A probe's path, headers and command may hold a secret, so only its port is told.
fn describe_probe(probe: &Value) -> String {
    let kinds = [("httpGet", "HTTP"), ("tcpSocket", "TCP"), ("grpc", "gRPC")];
    let found = kinds.into_iter().find_map(|(field, kind)| Some((kind, probe[field].get("port")?)));
    found.map_or_else(String::new, |(kind, port)| {
        format!(" ({kind}, port {})", port.as_str().map_or_else(|| port.to_string(), str::to_owned))
    })
}

/// Follows the pod's name in a sentence.
impl fmt::Display for NotReady {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Crashes { container, restarts, last_end } => {
                let restarts = crate::prose::counted(*restarts, "restart");
                write!(f, "crashes: its container {container} ended with {last_end}, after {restarts}")
            }
            Self::Waits { container, reason } => {
                write!(f, "has not started its container {container}: {reason}")
            }
            Self::FailsProbe { container, probe } => {
                write!(f, "fails the {probe} of its container {container}")
            }
            Self::Unscheduled => f.write_str("is not scheduled to a node"),
        }
    }
}
