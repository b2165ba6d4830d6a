//! What podpath concludes about a flow. These types serialise as the JSON that scripts read.

use std::sync::Arc;

use serde::Serialize;

use super::{Edge, Steering};
use crate::cause::Cause;
use crate::path::Direction;
use crate::policy::PolicyFix;
use crate::policy::reach::DecidedBy;
use crate::{Clause, Fix};
use podpath_netfilter::{Ending, RuleRef, RuleStep};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Absent where it is the server's or the refuser's, and that node is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Where the verdict rests on a capture, which shows no drops or rules: that capture's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<String>,
    /// Which packet failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
    pub evidence: Evidence,
    /// One sentence that stands alone: what happened, and where.
    pub summary: String,
    /// The end of `summary`, from its cause on, for a headline that has said the rest.
    #[serde(skip)]
    pub clause: Option<Clause>,
    /// The reasoning and the evidence, a sentence or two each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub why: Vec<String>,
    /// What was unusual about a delivered flow. `why` says the same in words.
    #[serde(skip)]
    pub remarks: Vec<Remark>,
    /// A delivered flow that suffered on its way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub degraded: Option<Box<Degraded>>,
    /// What to change, often on another node than the one that dropped the packet.
    #[serde(flatten)]
    pub fix: Option<Fix>,
    /// The MTU that the packet does not fit, if it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelWords>,
    /// The rule or chain policy that discarded the packet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    /// Every rule that matched on the way to `rule`, that one last. Similar flows share them.
    #[serde(skip)]
    pub steps: Arc<[RuleStep]>,
    /// Where no one rule can be named: those that may have done it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Ending>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// The policy and rule, or the end of the tier, that denied the packet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<DecidedBy>,
    /// What sent the packets where they went, in order. Similar flows share it.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub steering: Arc<[Steering]>,
    /// How the failed packet left the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub edge: Option<Box<Edge>>,
    /// What `-o fix` makes of a NetworkPolicy's denial.
    #[serde(skip)]
    pub policy_fix: Option<PolicyFix>,
}

/// What cost a delivered flow the most time.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Degraded {
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
    pub summary: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<DecidedBy>,
    #[serde(flatten)]
    pub fix: Option<Fix>,
}

impl Verdict {
    pub(super) fn new(outcome: Outcome, evidence: Evidence, summary: String) -> Self {
        Self {
            outcome,
            cause: None,
            node: None,
            capture: None,
            direction: None,
            evidence,
            summary,
            clause: None,
            why: Vec::new(),
            fix: None,
            remarks: Vec::new(),
            degraded: None,
            mtu: None,
            kernel: None,
            rule: None,
            steps: Default::default(),
            candidates: Vec::new(),
            policies: Vec::new(),
            decided_by: None,
            steering: Default::default(),
            edge: None,
            policy_fix: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Dropped,
    Refused,
    Lost,
    Unanswered,
    Unknown,
    Delivered,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Delivered | Self::Unknown)
    }
}

/// Ordered from the strongest to the weakest, so that `max` gives what a verdict rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    Observed,
    Replayed,
    Inferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Remark {
    /// A packet was seen to fail, and its retransmission got through.
    RecoveredLoss,
    /// The client's last few bytes got no answer, and it closed a second or more later.
    ServerSilent,
    ResetWhileIdle,
    ClosedWithoutAnswer,
    ClosedInTlsHandshake,
    /// The client's node has a server on that port too, and another node answered.
    OtherNodeAnswered,
}

/// What the kernel says about a drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct KernelWords {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}
