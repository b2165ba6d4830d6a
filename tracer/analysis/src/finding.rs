//! A fault that was found: by a cause in a trace, by `policy` in a rule, or by `doctor` on a node.

use crate::Fix;
use crate::diagnose::{Cause, Evidence, Outcome};
use crate::path::Direction;
use crate::policy::PolicyFix;
use crate::policy::reach::DecidedBy;
use podpath_netfilter::Ending;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub cause: Cause,
    pub evidence: Evidence,
    pub what: Clause,
    /// `what` names the tunnel's protocol or port, so the summary need not.
    pub names_tunnel: bool,
    /// The reasoning and the evidence, a sentence or two each.
    pub why: Vec<String>,
    pub fix: Option<Fix>,
    /// The MTU that the packet does not fit, if it is known.
    pub mtu: Option<u32>,
    pub rules: Rules,
    /// This and the next two override what the judge takes from the packet's trail.
    pub node: Option<String>,
    pub outcome: Option<Outcome>,
    pub direction: Option<Direction>,
}

/// The fault in a few words, for people only. Similar flows must get the same words, so it names no source port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Clause {
    /// What dropped the packet, as in `the NetworkPolicy shop/guard`.
    By(String),
    /// What is wrong, as in `the conntrack table is full`.
    Statement(String),
}

/// What replay adds to a finding.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub culprit: Option<Ending>,
    pub candidates: Vec<Ending>,
    pub policies: Vec<String>,
    pub decided_by: Option<DecidedBy>,
    /// For a NetworkPolicy: what `-o fix` needs.
    pub policy_fix: Option<PolicyFix>,
}

impl Clause {
    /// As it follows "was dropped on NODE", with its own space or colon.
    pub fn suffix(&self) -> String {
        match self {
            Self::By(what) => format!(" by {what}"),
            Self::Statement(what) => format!(": {what}"),
        }
    }

    /// As a sentence, but without the capital and the full stop.
    pub fn statement(&self) -> String {
        match self {
            Self::By(what) => format!("it was dropped by {what}"),
            Self::Statement(what) => what.clone(),
        }
    }
}

impl Finding {
    /// `what` is a [`Clause::Statement`].
    pub fn new(cause: Cause, evidence: Evidence, what: impl Into<String>) -> Self {
        Self {
            cause,
            evidence,
            what: Clause::Statement(what.into()),
            names_tunnel: false,
            why: Vec::new(),
            fix: None,
            mtu: None,
            rules: Rules::default(),
            node: None,
            outcome: None,
            direction: None,
        }
    }

    /// `what` is a [`Clause::By`].
    pub fn by(cause: Cause, evidence: Evidence, what: impl Into<String>) -> Self {
        Self { what: Clause::By(what.into()), ..Self::new(cause, evidence, "") }
    }

    /// A drop that replay traced to a rule. `what` is what the rule stands for.
    pub fn by_rule(cause: Cause, what: impl Into<String>) -> Self {
        Self::by(cause, Evidence::Replayed, what)
    }

    pub fn because(mut self, sentence: impl Into<String>) -> Self {
        self.why.push(sentence.into());
        self
    }

    pub fn noting(mut self, sentences: impl IntoIterator<Item = String>) -> Self {
        self.why.extend(sentences);
        self
    }

    pub fn fix(self, fix: Fix) -> Self {
        Self { fix: Some(fix), ..self }
    }

    pub fn fix_advice(self, advice: impl Into<String>) -> Self {
        self.fix(Fix::advice(advice))
    }

    pub fn fix_command(self, node: &str, words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.fix(Fix::on_node(node, words))
    }

    pub fn with_policies(mut self, policies: impl IntoIterator<Item = String>) -> Self {
        self.rules.policies.extend(policies);
        self
    }

    pub fn naming_tunnel(self) -> Self {
        Self { names_tunnel: true, ..self }
    }

    pub fn dropped(self) -> Self {
        Self { outcome: Some(Outcome::Dropped), ..self }
    }
}
