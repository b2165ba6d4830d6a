//! Failures whose cause lies before the place where the packet died. The rule that drops is often innocent, and the one
//! that steered is to blame.

mod diverted;
mod edits;
mod marked;
mod masquerade;
mod return_path;
mod tproxy;
mod translation;
mod untracked;

use super::owner;
use super::passage::Passage;
use crate::Finding;
use crate::diagnose::Cause;
use crate::diagnose::case::Case;
use crate::path::{Direction, Trail};
use podpath_netfilter::MarkWrite;
use podpath_recording::Mark;

/// A failed packet's passages, and what the causes made of its last step.
struct Suspects<'c, 'a> {
    case: &'c Case<'a>,
    passages: &'c [Passage<'a>],
    /// Where the reply failed: the request's.
    request: &'c [Passage<'a>],
    symptom: Option<&'c Finding>,
}

/// The first that finds something wins.
const CULPRITS: &[fn(&Suspects<'_, '_>) -> Option<Finding>] = &[
    untracked::missed_nat,
    untracked::dropped_as_new,
    marked::dropped_by_mark,
    tproxy::without_proxy,
    translation::leads_nowhere,
    diverted::by_routing_rule,
    diverted::by_missing_rule,
    return_path::leaves_by_another_device,
    masquerade::missing,
];

/// Puts what steered the packet in the place of the symptom that the causes found, if it is to blame.
pub fn blame<'a>(case: &Case<'a>, symptom: Option<Finding>) -> Option<Finding> {
    let passages = |trail: &Trail<'a>| Passage::all(case.context, case.flow, trail);
    let request = (case.direction == Direction::Reply).then(|| Trail::typical(case.flow, Direction::Request));
    let request = request.flatten().as_ref().map(passages).unwrap_or_default();
    let suspects =
        Suspects { case, passages: &passages(case.trail), request: &request, symptom: symptom.as_ref() };
    CULPRITS.iter().find_map(|find| find(&suspects)).or(symptom)
}

impl<'c, 'a> Suspects<'c, 'a> {
    /// Whether the causes found one of these, or nothing in a packet that left its node.
    fn is_one_of_or_unexplained(&self, causes: &[Cause]) -> bool {
        self.symptom.map_or(self.case.departure().is_some(), |symptom| causes.contains(&symptom.cause))
    }

    /// The request's passage through the namespace that this one of the reply is in.
    fn request_beside(&self, reply: &Passage<'_>) -> Option<&'c Passage<'a>> {
        self.request.iter().find(|it| it.is_beside(reply.first) && it.first.packet.tunnel.is_none())
    }

    /// The rule that last set one of these bits in this passage, or in the one whose mark it inherited.
    fn setter(
        &self,
        passage: &Passage<'_>,
        bits: Mark,
        is_in_time: fn(&MarkWrite) -> bool,
    ) -> Option<Setter<'c, 'a>> {
        let position = self.passages.iter().position(|other| std::ptr::eq(other.first, passage.first))?;
        let earlier = self.passages[..=position].iter().rev().take_while(|it| it.is_beside(passage.first));
        earlier.enumerate().find_map(|(age, passage)| {
            let sets = |write: &&MarkWrite| !write.on_connection && write.bits.0 & bits.0 != 0;
            let write =
                passage.rules()?.marks.iter().filter(sets).rfind(|write| age > 0 || is_in_time(write))?;
            Some(Setter { passage, write })
        })
    }

    /// Where a mark came from, as a sentence.
    fn origin_of(&self, bits: Mark, setter: Option<&Setter<'_, '_>>) -> String {
        let Some(Setter { passage, write }) = setter else {
            return format!(
                "No rule set the mark {bits}: it is from a socket's SO_MARK, a tunnel device, or a tc or eBPF program."
            );
        };
        let rule = owner::name(owner::deciding(&write.by));
        if !write.is_copy {
            return format!("The mark {bits} was set by {rule}.");
        }
        let first = self.request_beside(passage).unwrap_or(passage).rules();
        let saved = first
            .and_then(|rules| rules.marks.iter().rfind(|it| it.on_connection && it.bits.0 & bits.0 != 0));
        let saved = saved.map(|saved| format!(", which got it from {}", owner::name(&saved.by.rule)));
        format!("The mark {bits} was copied by {rule} from the connection{}.", saved.unwrap_or_default())
    }
}

struct Setter<'c, 'a> {
    passage: &'c Passage<'a>,
    write: &'c MarkWrite,
}
