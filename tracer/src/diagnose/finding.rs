//! What a cause says when it is the one.

use super::case::Case;
use super::{Cause, Evidence, Outcome, words};
use crate::netfilter::Ending;
use crate::path::Direction;
use crate::policy::Admit;

/// What a cause found. The judge adds the outcome and the place, unless the finding knows better.
#[derive(Debug)]
pub struct Finding {
    pub cause: Cause,
    pub evidence: Evidence,
    /// A clause that follows "was dropped on NODE": directly if it starts with "by", else after a colon.
    /// Like flows must get the same words, so it names no source port.
    pub what: String,
    pub why: Vec<String>,
    pub fix: Option<Fix>,
    /// What the fix does not do, such as outlast a reboot.
    pub fix_note: Option<String>,
    pub node: Option<String>,
    pub outcome: Option<Outcome>,
    pub direction: Option<Direction>,
    pub rules: Rules,
}

/// What replay adds to a finding.
#[derive(Debug, Default)]
pub struct Rules {
    pub culprit: Option<Ending>,
    pub candidates: Vec<Ending>,
    pub policies: Vec<String>,
    pub admit: Option<Admit>,
}

#[derive(Debug)]
pub enum Fix {
    Advice(String),
    /// A shell command that mends the fault, and the node to run it on.
    Command {
        node: String,
        line: String,
    },
}

impl Finding {
    pub fn new(cause: Cause, evidence: Evidence, what: impl Into<String>) -> Self {
        let (what, rules) = (what.into(), Rules::default());
        Self {
            cause,
            evidence,
            what,
            why: Vec::new(),
            fix: None,
            fix_note: None,
            node: None,
            outcome: None,
            direction: None,
            rules,
        }
    }

    /// `what`, as it follows a sentence's place.
    pub fn clause(&self) -> String {
        format!("{} {}", if self.what.starts_with("by ") { "" } else { ":" }, self.what)
    }

    pub fn because(mut self, sentence: impl Into<String>) -> Self {
        self.why.push(sentence.into());
        self
    }

    pub fn noting(mut self, sentences: impl IntoIterator<Item = String>) -> Self {
        self.why.extend(sentences);
        self
    }

    pub fn advising(self, advice: impl Into<String>) -> Self {
        Self { fix: Some(Fix::Advice(advice.into())), ..self }
    }

    /// The words are quoted for a shell.
    pub fn mended_by<S: AsRef<str>>(self, node: &str, words: impl IntoIterator<Item = S>) -> Self {
        Self { fix: Some(Fix::Command { node: node.to_owned(), line: words::command(words) }), ..self }
    }

    /// What the fix does not do.
    pub fn but(self, note: impl Into<String>) -> Self {
        Self { fix_note: Some(note.into()), ..self }
    }

    /// A second command, which runs if the first went well.
    pub fn and_then<S: AsRef<str>>(mut self, words: impl IntoIterator<Item = S>) -> Self {
        if let Some(Fix::Command { line, .. }) = &mut self.fix {
            *line = format!("{line} && {}", words::command(words));
        }
        self
    }

    /// A command for the namespace where the trail ends: the node's own, or else advice for the pod's.
    pub fn mended_here<S: AsRef<str>>(self, case: &Case<'_>, words: impl IntoIterator<Item = S>) -> Self {
        match case.in_pod() {
            true => self.advising(format!("In the pod's network namespace, run: {}", words::command(words))),
            false => self.mended_by(&case.node.name, words),
        }
    }

    pub fn dropped(self) -> Self {
        Self { outcome: Some(Outcome::Dropped), ..self }
    }
}
