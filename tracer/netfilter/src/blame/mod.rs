//! Names the rule behind a drop that the kernel reported. Replay gives the candidates; the packet's end state
//! and the counters that moved choose among them. Where they disagree, the kernel's report wins.

use foldhash::HashSet;

use super::identity::Counters;
use super::replay::{FinishedWalk, WalkEnd, walk};
use super::{Backend, Decision, Ending, Query, RuleRef, Ruleset};
use podpath_recording::{Mark, Tuple};

/// How many candidates, and how many rules whose counters moved, are worth a reader's time.
const MAX_LISTED: usize = 16;

/// What the drop event and its surroundings say. All of it only chooses among replay's endings.
#[derive(Clone, Copy, Debug, Default)]
pub struct ObservedDrop {
    /// The packet's header when it was dropped.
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

/// What identified the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// No other rule can drop this packet.
    Replay,
    /// The others would have left another mark or header.
    EndState,
    Counters,
}

struct Candidate<'a> {
    walked: &'a FinishedWalk<'a>,
    end: &'a WalkEnd<'a>,
    identity: u64,
    delta: Option<u64>,
}

/// `before` was read before the drop and `after` after it. With one snapshot only, pass it as `after`.
pub fn blame(before: Option<&Ruleset>, after: &Ruleset, query: &Query<'_>, seen: &ObservedDrop) -> Blame {
    let changed = before.is_some_and(|before| before.differs_from(after));
    let rulesets = [Some(after), before.filter(|_| changed)];
    let walks: Vec<FinishedWalk<'_>> =
        rulesets.into_iter().flatten().map(|rules| walk(rules, query, true)).collect();
    let counters = before.map(|before| Counters { before, after });
    let mut notes = Vec::new();
    if changed {
        notes.push(
            "The rules changed during the trace, so they were replayed as they were before and after.".into(),
        );
    }

    let mut remaining = Vec::new();
    let mut incomplete = false;
    for walked in &walks {
        for end in &walked.ends {
            match end.place {
                Some(place) if end.result.discards() => {
                    let identity = walked.ruleset.identity(place);
                    let delta = counters.as_ref().and_then(|counters| counters.delta(identity));
                    remaining.push(Candidate { walked, end, identity, delta });
                }
                _ if end.result == Decision::Unknown => {
                    incomplete = true;
                    let note = format!("Replay is unsure: {}.", walked.why_unknown(end));
                    if notes.len() < MAX_LISTED && !notes.contains(&note) {
                        notes.push(note);
                    }
                }
                _ => {}
            }
        }
    }

    let mut basis = Basis::Replay;
    let mut fits = true;
    if distinct(&remaining) > 1 {
        basis = Basis::EndState;
    }
    narrow(&mut remaining, |candidate| !seen.answered || candidate.end.result == Decision::Reject);
    fits &= narrow(&mut remaining, |candidate| {
        let backend = candidate.end.place.map(|place| candidate.walked.ruleset.table_at(place).backend);
        !seen.by_nf_tables || backend != Some(Backend::IptablesLegacy)
    });
    fits &= narrow(&mut remaining, |candidate| seen.tuple.is_none_or(|tuple| candidate.end.may_have(tuple)));
    fits &=
        narrow(&mut remaining, |candidate| seen.mark.is_none_or(|mark| candidate.end.may_be_marked(mark)));
    if distinct(&remaining) > 1 || incomplete || !fits {
        basis = Basis::Counters;
    }
    // Only a counter that stood still clears a rule. One that rose may have counted other packets, so it does not
    // clear a rule that has no counter.
    let counted = narrow(&mut remaining, |candidate| candidate.delta != Some(0));
    let has_risen = |candidate: &Candidate<'_>| candidate.delta.is_some_and(|delta| delta > 0);
    let rose = remaining.iter().any(has_risen);
    remaining.sort_by_key(|candidate| !has_risen(candidate));

    let mut listed = HashSet::default();
    remaining.retain(|candidate| listed.insert(candidate.identity));
    let settled = remaining.len() == 1 && counted && (rose || (fits && !incomplete));
    if remaining.is_empty() && !incomplete {
        notes.push(
            "The kernel dropped the packet in netfilter, but according to the recorded rules it passes."
                .into(),
        );
    } else if !remaining.is_empty() && !counted {
        notes
            .push("The rule that replay finds counted no packet, so something else dropped this one.".into());
    } else if !remaining.is_empty() && !fits {
        notes
            .push("The dropped packet's mark, header or drop site differs from the result of replay.".into());
    }

    let mut candidates: Vec<Ending> = remaining.iter().take(MAX_LISTED).map(Candidate::ending).collect();
    if settled && let Some(culprit) = candidates.pop() {
        return Blame { culprit: Some((culprit, basis)), candidates, moved: Vec::new(), changed, notes };
    }
    let ipv6 = query.tuple.dst.is_ipv6();
    let moved = counters.iter().flat_map(|counters| counters.moved(ipv6)).take(MAX_LISTED).collect();
    Blame { culprit: None, candidates, moved, changed, notes }
}

impl Candidate<'_> {
    fn ending(&self) -> Ending {
        let mut ending = self.walked.ending(self.end);
        if let Some(rule) = &mut ending.rule {
            rule.counter_delta = self.delta;
        }
        ending
    }
}

fn distinct(remaining: &[Candidate<'_>]) -> usize {
    remaining.iter().map(|candidate| candidate.identity).collect::<HashSet<_>>().len()
}

/// Keeps those that fit. If none does, keeps all and returns false.
fn narrow(remaining: &mut Vec<Candidate<'_>>, fits: impl Fn(&Candidate<'_>) -> bool) -> bool {
    let any = remaining.iter().any(&fits);
    if any {
        remaining.retain(fits);
    }
    any
}

#[cfg(test)]
mod tests;
