//! What replay answers. These types serialise as the JSON that scripts read.

use std::fmt;

use serde::Serialize;

use super::{Backend, Family, HookPoint};
use podpath_recording::{Mark, Tuple};

#[derive(Clone, Debug, PartialEq)]
pub struct Replay {
    /// What every possible ending comes to, or else `Unknown`.
    pub result: Decision,
    /// The possible endings, one for each deciding rule, drops first. Never empty.
    pub endings: Vec<Ending>,
    /// Further endings, left out of a very long list.
    pub omitted: usize,
    /// What was assumed, each as a sentence.
    pub premises: Vec<String>,
    /// Why there are several endings, each as a clause.
    pub doubts: Vec<String>,
}

impl Replay {
    /// The ending, where only one is possible.
    pub fn certain(&self) -> Option<&Ending> {
        match self.endings.as_slice() {
            [only] if only.result != Decision::Unknown => Some(only),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Drop,
    Reject,
    Accept,
    Unknown,
}

impl Decision {
    pub fn discards(self) -> bool {
        matches!(self, Self::Drop | Self::Reject)
    }
}

/// One way that the packet's walk through the rules can end.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Ending {
    pub result: Decision,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reject_with: Option<RejectWith>,
    /// What dropped or rejected it, the filter's rule or policy that accepted it, or the rule that replay
    /// can't follow. Absent where no filter saw the packet, and for rules that were not read.
    #[serde(flatten)]
    pub rule: Option<RuleRef>,
    /// The chains from the base chain to the rule's own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub path: Vec<String>,
    /// What must hold for this ending, or why it is unknown, each as a clause. Empty where it is certain.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reasons: Vec<String>,
    /// The packet as the rule saw it; for an accepted one, as it left.
    #[serde(skip)]
    pub packet: SeenPacket,
    /// Every rule that matched, and every chain policy that applied, over all hooks.
    #[serde(skip)]
    pub steps: Vec<RuleStep>,
}

impl Ending {
    /// What ends the walk where no rule's verdict does, and the conditions for it to get there.
    pub fn note_and_conditions(&self) -> (Option<&str>, &[String]) {
        let has_note = self.result == Decision::Unknown || (self.rule.is_none() && self.result.discards());
        match self.reasons.split_first() {
            Some((note, conditions)) if has_note => (Some(note), conditions),
            _ => (None, &self.reasons),
        }
    }
}

/// A rule, or a chain's policy.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct RuleRef {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    pub chain: String,
    /// From 1. Absent for the chain's policy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counter_delta: Option<u64>,
    /// Absent for a rule that was found by its counter alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<HookPoint>,
    #[serde(skip)]
    pub comments: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RuleStep {
    #[serde(flatten)]
    pub rule: RuleRef,
    /// 0 in a base chain, and one more after each jump or goto. So the steps within a chain that a step
    /// entered are those that follow it with a greater depth.
    pub depth: usize,
    #[serde(flatten)]
    pub action: Action,
    /// The element of an nftables map that matched, as nft prints it, comment included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub element: Option<String>,
    /// The rule may or may not match, and this walk assumes that it does.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub assumed: bool,
}

impl RuleStep {
    /// The last step, and then those that led into its chain, the innermost first.
    pub fn enclosing(steps: &[Self]) -> impl Iterator<Item = &Self> {
        let mut depth = usize::MAX;
        steps.iter().rev().filter(move |step| {
            let encloses = step.depth < depth;
            depth = depth.min(step.depth);
            encloses
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "action", content = "to")]
pub enum Action {
    Accept,
    Drop,
    Reject,
    Jump(String),
    Goto(String),
    Return,
    /// The packet's mark afterwards, where all of it is known.
    Mark(Option<Mark>),
    /// The new destination, where it is known.
    Dnat(Option<String>),
    Snat(Option<String>),
    Notrack,
    /// It matched and the walk went on: a log, a counter, a change that is not the mark's.
    Continue,
    /// Replay can't tell what it does.
    Unknown,
}

/// The packet at one point of its walk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeenPacket {
    /// After NAT so far. A part that is not known keeps the value that it entered with.
    pub tuple: Tuple,
    /// Both addresses of `tuple` are known.
    pub addresses_known: bool,
    pub ports_known: bool,
    pub mark: Option<Mark>,
    pub input: Option<String>,
    pub output: Option<String>,
}

/// What a reject tells the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RejectWith {
    TcpReset,
    PortUnreachable,
    HostUnreachable,
    NetUnreachable,
    /// By an administrator: of the host, the network, or the packet.
    Prohibited,
    OtherIcmp,
}

impl fmt::Display for RejectWith {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TcpReset => "a TCP reset",
            Self::PortUnreachable => "ICMP port unreachable",
            Self::HostUnreachable => "ICMP host unreachable",
            Self::NetUnreachable => "ICMP network unreachable",
            Self::Prohibited => "ICMP administratively prohibited",
            Self::OtherIcmp => "an ICMP error",
        })
    }
}

impl fmt::Display for RuleRef {
    /// As in `iptables-nft filter FORWARD, rule 3`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.backend {
            Backend::Nftables => write!(f, "nftables {} {} {}", self.family, self.table, self.chain)?,
            backend => write!(f, "{backend} {} {}", self.table, self.chain)?,
        }
        match self.index {
            Some(index) => write!(f, ", rule {index}"),
            None => f.write_str(", its policy"),
        }
    }
}
