//! What podpath concludes about a flow. These types serialise as the JSON that scripts read.

use std::sync::Arc;

use serde::Serialize;

use crate::cause::Cause;
use crate::netfilter::{Ending, RuleRef, Step};
use crate::path::Direction;
use crate::policy::Admit;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    /// Absent where it is the server's or the refuser's, and that node is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// Which packet failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub direction: Option<Direction>,
    pub evidence: Evidence,
    /// One sentence that stands alone: what happened, and where.
    pub summary: String,
    /// The end of `summary`, from its cause on, for a headline that has said the rest.
    #[serde(skip)]
    pub clause: Option<String>,
    /// The reasoning and the evidence, a sentence or two each.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub why: Vec<String>,
    /// What to change. With `fix_node` it is a shell command and nothing else; without, it is advice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// The node to run `fix` on, which often is not the node that dropped the packet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix_node: Option<String>,
    /// What the fix does not do, such as outlast a reboot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix_note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelWords>,
    /// The rule or chain policy that discarded the packet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    /// Every rule that matched on the way to `rule`, that one last. Like flows share them.
    #[serde(skip)]
    pub steps: Arc<[Step]>,
    /// Where no one rule can be named: those that may have done it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<Ending>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// What `-o fix` makes of a NetworkPolicy's denial.
    #[serde(skip)]
    pub admit: Option<Admit>,
}

impl Verdict {
    pub(super) fn new(outcome: Outcome, evidence: Evidence, summary: String) -> Self {
        Self {
            outcome,
            cause: None,
            node: None,
            direction: None,
            evidence,
            summary,
            clause: None,
            why: Vec::new(),
            fix: None,
            fix_node: None,
            fix_note: None,
            kernel: None,
            rule: None,
            steps: Default::default(),
            candidates: Vec::new(),
            policies: Vec::new(),
            admit: None,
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

/// The kernel's own account of a drop.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct KernelWords {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}
