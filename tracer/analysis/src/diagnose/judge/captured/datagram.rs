//! UDP and ICMP in a capture: only an answer shows that a request arrived.

use super::{Captured, Judgement};
use crate::diagnose::progress::{ANSWER_TIMEOUT, Delivery};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fingerprint, IcmpErrorKind, Step, Trail};

impl<'a> Captured<'a> {
    pub(super) fn datagrams(self) -> Option<Judgement<'a>> {
        let flow = self.flow;
        let Some(leg) = flow.first_leg(Request) else {
            flow.first_leg(Reply)?;
            return Some(self.delivered_because("The capture has the answer, and not the request."));
        };
        if let Some(refusal) = self.refusal() {
            return Some(self.refused(self.last_trail(Request), refusal));
        }
        let Some(answer) = flow.on_leg(Reply, leg).next_back() else {
            let direction = if flow.first_leg(Reply).is_some() { Reply } else { Request };
            return Some(self.stopped(direction, self.last_trail(direction)?));
        };
        if self.lacks_fragments(answer) {
            return self.in_part(answer);
        }
        // Of the requests since the last answer, the latest that had time to get one.
        let until = flow.node(answer.node).until;
        let is_overdue = |step: &&Step| {
            step.event.time > answer.event.time && until.since(step.event.time) >= ANSWER_TIMEOUT
        };
        match flow.on_leg(Request, leg).rfind(is_overdue).filter(|_| self.wants_answer()) {
            Some(request) => self.overdue(request),
            None => Some(self.delivered(&Delivery::default())),
        }
    }

    pub(super) fn wants_answer(self) -> bool {
        self.flow.tuple().proto.is_icmp() || self.flow.is_dns()
    }

    /// Whether this is a first fragment, and its leg does not have all the others.
    fn lacks_fragments(self, first: &Step) -> bool {
        let Some(own) = first.packet.fragment else { return false };
        let here = self
            .flow
            .fragments
            .iter()
            .filter(|step| (step.leg, step.direction) == (first.leg, first.direction));
        let mut parts: Vec<_> =
            here.filter_map(|step| step.packet.fragment).filter(|part| part.id == own.id).collect();
        parts.sort_unstable_by_key(|part| part.offset);
        let reach = parts
            .iter()
            .try_fold(own.bytes, |end, part| (part.offset <= end).then(|| end.max(part.offset + part.bytes)));
        reach.is_none() || !parts.iter().any(|part| part.is_last)
    }

    fn in_part(self, answer: &Step) -> Option<Judgement<'a>> {
        let what = format!("is in fragments, and not all of them are in {}", self.place(answer));
        let why = "The others were lost before that place, or the filter left them out: a filter on a port matches only the first.";
        let advice = "Capture again at both ends, with a filter on the hosts alone.";
        Some(self.unknown(self.trail_of(answer)?, &what, why, advice))
    }

    /// A place further on may have the answer.
    fn overdue(self, request: &Step) -> Option<Judgement<'a>> {
        let trail = self.trail_of(request)?;
        let last = trail.last();
        Some(match self.flow.on_leg(Reply, last.leg).rfind(|step| step.event.time > last.event.time) {
            Some(answer) => self.stopped(Reply, self.trail_of(answer)?),
            None => self.stopped(Request, trail),
        })
    }

    /// An ICMP error that is for the client, and after which no answer came.
    fn refusal(self) -> Option<Trail<'a>> {
        let is_final = |step: &Step| {
            let error = step.packet.error().filter(|error| !error.about_tunnel);
            error.is_some_and(|error| {
                !matches!(error.kind(), IcmpErrorKind::TooBig | IcmpErrorKind::ReassemblyTimeout)
            })
        };
        let mut lasts = self.flow.legs().filter_map(|leg| leg.iter().rfind(|step| step.direction == Reply));
        let error = lasts.find(|step| is_final(step))?;
        Trail::of(self.flow, Reply, |step| step.packet.body == error.packet.body)
    }

    fn last_trail(self, direction: Direction) -> Option<Trail<'a>> {
        self.trail_of(self.flow.on_leg(direction, self.flow.first_leg(direction)?).next_back()?)
    }

    fn trail_of(self, sent: &Step) -> Option<Trail<'a>> {
        let is_it = |step: &Step| Fingerprint::of(&step.packet) == Fingerprint::of(&sent.packet);
        Trail::of(self.flow, sent.direction, |step| step.packet.error().is_none() && is_it(step))
    }
}
