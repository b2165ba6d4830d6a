//! Names the rule behind a drop that the kernel reported. Replay gives the candidates; the packet's end state
//! and the counters that moved choose among them. Where they disagree, the kernel's word stands.

use foldhash::HashSet;

use super::identity::Counters;
use super::replay::{End, Walked, walk};
use super::{Backend, Decision, Ending, Query, RuleRef, Ruleset};
use crate::recording::{Mark, Tuple};

/// How many candidates, and how many rules whose counters moved, are worth a reader's time.
const MOST_LISTED: usize = 16;

/// What the drop event and its surroundings say. All of it only chooses among replay's endings.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObservedDrop {
    /// The packet's header when it was freed.
    pub tuple: Option<Tuple>,
    pub mark: Option<Mark>,
    /// `nft_do_chain` freed it, so no legacy rule did. Older kernels free all in `nf_hook_slow`.
    pub by_nf_tables: bool,
    /// The node was seen to answer it with a reset or an ICMP error.
    pub answered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Blame {
    /// The rule that did it, with its `counter_delta`, where one can be named.
    pub culprit: Option<(Ending, Basis)>,
    /// Otherwise the rules that may have. None where replay finds no way to drop the packet.
    pub candidates: Vec<Ending>,
    /// Without a culprit: the dropping rules and policies whose counters moved, the busiest first.
    pub moved: Vec<RuleRef>,
    /// The rules or sets differ between the two snapshots.
    pub changed: bool,
    /// What limits the answer, each as a sentence: unread rules, a change, a disagreement with the kernel.
    pub notes: Vec<String>,
}

/// What singled the culprit out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// No other rule can drop this packet.
    Replay,
    /// The others would have left another mark or header.
    EndState,
    Counters,
}

struct Suspect<'a> {
    walked: &'a Walked<'a>,
    end: &'a End<'a>,
    identity: u64,
    delta: Option<u64>,
}

/// `before` was read before the drop and `after` after it. With one snapshot only, pass it as `after`.
pub fn blame(before: Option<&Ruleset>, after: &Ruleset, query: &Query<'_>, seen: &ObservedDrop) -> Blame {
    let changed = before.is_some_and(|before| before.differs_from(after));
    let rulesets = [Some(after), before.filter(|_| changed)];
    let walks: Vec<Walked<'_>> =
        rulesets.into_iter().flatten().map(|rules| walk(rules, query, true)).collect();
    let counters = before.map(|before| Counters { before, after });
    let mut notes = Vec::new();
    if changed {
        notes.push(
            "The rules changed during the trace, so they were replayed as they were before and after.".into(),
        );
    }

    let mut suspects = Vec::new();
    let mut blind = false;
    for walked in &walks {
        for end in &walked.ends {
            match end.place {
                Some(place) if end.result.discards() => {
                    let identity = walked.ruleset.identity(place);
                    let delta = counters.as_ref().and_then(|counters| counters.delta(identity));
                    suspects.push(Suspect { walked, end, identity, delta });
                }
                _ if end.result == Decision::Unknown => {
                    blind = true;
                    let note = format!("Replay is unsure: {}.", walked.why_unknown(end));
                    if notes.len() < MOST_LISTED && !notes.contains(&note) {
                        notes.push(note);
                    }
                }
                _ => {}
            }
        }
    }

    let mut basis = Basis::Replay;
    let mut fits = true;
    if distinct(&suspects) > 1 {
        basis = Basis::EndState;
    }
    narrow(&mut suspects, |suspect| !seen.answered || suspect.end.result == Decision::Reject);
    fits &= narrow(&mut suspects, |suspect| {
        let backend = suspect.end.place.map(|place| suspect.walked.ruleset.table_at(place).backend);
        !seen.by_nf_tables || backend != Some(Backend::IptablesLegacy)
    });
    fits &= narrow(&mut suspects, |suspect| seen.tuple.is_none_or(|tuple| suspect.end.may_have(tuple)));
    fits &= narrow(&mut suspects, |suspect| seen.mark.is_none_or(|mark| suspect.end.may_be_marked(mark)));
    if distinct(&suspects) > 1 || blind || !fits {
        basis = Basis::Counters;
    }
    // Only a counter that stood still clears a rule. One that rose may have counted other packets, so it does not
    // clear a rule that has no counter.
    let counted = narrow(&mut suspects, |suspect| suspect.delta != Some(0));
    let has_risen = |suspect: &Suspect<'_>| suspect.delta.is_some_and(|delta| delta > 0);
    let rose = suspects.iter().any(has_risen);
    suspects.sort_by_key(|suspect| !has_risen(suspect));

    let mut listed = HashSet::default();
    suspects.retain(|suspect| listed.insert(suspect.identity));
    let settled = suspects.len() == 1 && counted && (rose || (fits && !blind));
    if suspects.is_empty() && !blind {
        notes.push("The kernel dropped the packet in netfilter, but by the recorded rules it passes.".into());
    } else if !suspects.is_empty() && !counted {
        notes.push("The rule that replay finds counted no packet, so the kernel did something else.".into());
    } else if !suspects.is_empty() && !fits {
        notes.push("The dropped packet's mark, header or drop site is not what replay arrives at.".into());
    }

    let mut candidates: Vec<Ending> = suspects.iter().take(MOST_LISTED).map(Suspect::ending).collect();
    if settled && let Some(culprit) = candidates.pop() {
        return Blame { culprit: Some((culprit, basis)), candidates, moved: Vec::new(), changed, notes };
    }
    let ipv6 = query.tuple.dst.is_ipv6();
    let moved = counters.iter().flat_map(|counters| counters.moved(ipv6)).take(MOST_LISTED).collect();
    Blame { culprit: None, candidates, moved, changed, notes }
}

impl Suspect<'_> {
    fn ending(&self) -> Ending {
        let mut ending = self.walked.ending(self.end);
        if let Some(rule) = &mut ending.rule {
            rule.counter_delta = self.delta;
        }
        ending
    }
}

fn distinct(suspects: &[Suspect<'_>]) -> usize {
    suspects.iter().map(|suspect| suspect.identity).collect::<HashSet<_>>().len()
}

/// Keeps those that fit. If none does, keeps all and returns false.
fn narrow(suspects: &mut Vec<Suspect<'_>>, fits: impl Fn(&Suspect<'_>) -> bool) -> bool {
    let any = suspects.iter().any(&fits);
    if any {
        suspects.retain(fits);
    }
    any
}

#[cfg(test)]
mod tests;
