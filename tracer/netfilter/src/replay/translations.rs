//! Every translation that NAT may apply to a packet. Walkers merge, so no one ending's steps show them all.

use serde::Serialize;

use super::run_walk;
use crate::identity::Place;
use crate::op::Side;
use crate::{HookPoint, Query, RuleRef, Ruleset};

/// A Service may have thousands of backends.
const MAX_NOTED: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NatKind {
    Dnat,
    Snat,
}

/// One thing that NAT of one kind may do.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Translation {
    pub what: NatKind,
    /// Absent where the kernel picks the address, and where there is no rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// Absent for the case that no rule applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
}

#[derive(PartialEq)]
struct Noted {
    side: Side,
    to: Option<String>,
    rule: Option<(Place, HookPoint)>,
}

#[derive(Default)]
pub(super) struct NatLog(Vec<Noted>);

impl NatLog {
    pub fn note(&mut self, side: Side, to: Option<String>, rule: Option<(Place, HookPoint)>) {
        let noted = Noted { side, to, rule };
        if (self.0.len() < MAX_NOTED || rule.is_none()) && !self.0.contains(&noted) {
            self.0.push(noted);
        }
    }
}

impl Ruleset {
    /// For each kind of NAT that the packet gets to, all that it may do.
    pub fn translations(&self, query: &Query<'_>) -> Vec<Translation> {
        let translation = |Noted { side, to, rule }| Translation {
            what: if side == Side::Source { NatKind::Snat } else { NatKind::Dnat },
            to,
            rule: rule.map(|(place, hook)| self.rule_ref(place, Some(hook))),
        };
        run_walk(self, query, false).nat_log.0.into_iter().map(translation).collect()
    }
}
