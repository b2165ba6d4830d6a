//! Flags a node's known traps with no traffic and no BPF, and says what a trace could see there.
//! Each check is one file, and a pure function of the node's [`Facts`].

mod conntrack;
mod firewall;
mod forwarding;
mod names;
mod passages;
mod reverse_path;
mod sight;
mod tunnel_mtu;
mod tunnels;

use serde::Serialize;

pub use self::sight::Sight;
use crate::capture::snapshot::Names;
use crate::diagnose::Cause;
use crate::netfilter::RuleRef;
use crate::recording::{Features, Snapshot};

type Question = fn(&Facts) -> Answer;

const CHECKS: [(&str, Question); 7] = [
    ("forwarding", forwarding::check),
    ("reverse_path", reverse_path::check),
    ("tunnel_up", tunnels::check),
    ("tunnel_mtu", tunnel_mtu::check),
    ("firewall", firewall::check),
    ("conntrack", conntrack::check),
    ("names", names::check),
];

/// What was read from the node.
pub struct Facts {
    pub node: String,
    pub kernel: String,
    pub snapshot: Snapshot,
    /// The pods' addresses and listeners.
    pub pods: Vec<Snapshot>,
    pub pod_ranges: Vec<ipnet::IpNet>,
    pub names: Names,
    /// What the probes can and can't see here, or why they can't be loaded.
    pub probes: Result<(Features, Vec<String>), String>,
}

/// Serialises as the JSON that scripts read.
#[derive(Debug, Serialize)]
pub struct Checkup {
    schema: u32,
    pub node: String,
    pub kernel: String,
    pub findings: Vec<Finding>,
    pub checks: Vec<Check>,
    pub tracing: Sight,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    /// What was looked at, or why it could not be. A check that failed has findings instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Failed,
    Unknown,
    Passed,
    /// The node has nothing that the check applies to.
    Skipped,
}

#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub check: &'static str,
    /// The cause that a trace would give a flow that this breaks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    pub summary: String,
    pub why: Vec<String>,
    /// With `fix_node` it is a shell command and nothing else; without, it is advice.
    pub fix: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix_node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
}

enum Answer {
    Found(Vec<Finding>),
    Unknown(String),
    Passed(String),
    Skipped(String),
}

impl Answer {
    fn found_or(self, findings: Vec<Finding>) -> Self {
        if findings.is_empty() { self } else { Self::Found(findings) }
    }
}

pub fn examine(facts: &Facts) -> Checkup {
    let mut findings = Vec::new();
    let checks = CHECKS.map(|(name, check)| {
        let (status, summary) = match check(facts) {
            Answer::Found(found) => {
                findings.extend(found.into_iter().map(|finding| Finding { check: name, ..finding }));
                (Status::Failed, None)
            }
            Answer::Unknown(why) => (Status::Unknown, Some(why)),
            Answer::Passed(what) => (Status::Passed, Some(what)),
            Answer::Skipped(why) => (Status::Skipped, Some(why)),
        };
        Check { name, status, summary }
    });
    Checkup {
        schema: 1,
        node: facts.node.clone(),
        kernel: facts.kernel.clone(),
        findings,
        checks: checks.into(),
        tracing: Sight::of(facts),
    }
}
