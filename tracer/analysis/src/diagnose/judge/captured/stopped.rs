//! A packet that got no answer: `lost` if the next place proves that it never got there, and else `unknown`.

use super::{Captured, Judgement, subject};
use crate::diagnose::captured::absence::Absence;
use crate::diagnose::progress::ANSWER_TIMEOUT;
use crate::diagnose::{Cause, Evidence, Outcome, Verdict, words};
use crate::path::{Direction, Fate, IcmpErrorKind, Step, Trail};
use crate::{Fix, prose};

impl<'a> Captured<'a> {
    pub(super) fn stopped(self, direction: Direction, trail: Trail<'a>) -> Judgement<'a> {
        let (last, subject) = (trail.last(), subject(self.flow, direction));
        let copies = trail.hops.iter().map(|hop| hop.count).max().unwrap_or(1);
        let absence = self
            .witnesses
            .absence(&self.context, self.flow, &trail)
            .filter(|_| !self.is_by_clocks && trail.fate == Fate::Left);
        // A capture may miss a packet without saying so. So the ends must show that something is missing, or much must be.
        let has_failed = match last.packet.seq() {
            Some(_) => copies > 1,
            None => self.wants_answer() || !self.arrived_just_before(last),
        };
        let mut verdict = match absence {
            Some(Absence { place, doubt: None }) if has_failed => {
                self.lost(last, &subject, &place.name, place.is_capture())
            }
            absence => self.last_seen(last, &subject, absence),
        };
        let repeats = (copies > 1 && last.packet.seq().is_some())
            .then(|| format!("The {} was sent {}, so its sender got no answer.", last.packet, times(copies)));
        verdict.why.splice(..0, repeats);
        self.add_error(last, &mut verdict);
        let verdict =
            Verdict { node: Some(self.name(last).to_owned()), direction: Some(direction), ..verdict };
        Judgement { verdict, trails: self.with_request(trail) }
    }

    /// Whether the next place has a datagram of this flow from the last second.
    fn arrived_just_before(self, last: &Step) -> bool {
        let onward = self.transits.toward(last.direction).filter(|path| path.from == last.node);
        let mut packets = onward.flat_map(|path| &path.packets);
        packets.any(|it| it.has_arrived() && last.event.time.since(it.sent.event.time) < ANSWER_TIMEOUT)
    }

    fn lost(self, last: &Step, subject: &str, far: &str, is_capture: bool) -> Verdict {
        let near = self.name(last);
        let summary = format!(
            "{subject} was last seen in {}{}, and never reached {far}.",
            self.place(last),
            wrapping(last)
        );
        let proof = match is_capture {
            true => format!(
                "The capture of {far} has other packets like it, and was running then. It does not have this one."
            ),
            false => format!("{far} was being traced for such packets, and did not get this one."),
        };
        let advice = format!(
            "Look between those two places: at what {near} does with the packet after that point, at the network, and at \
             what {far} does before its own."
        );
        Verdict {
            capture: (!self.flow.is_captured(last) && is_capture).then(|| far.to_owned()),
            why: vec![proof],
            fix: Some(Fix::next_step(advice)),
            ..Verdict::new(Outcome::Lost, Evidence::Inferred, summary)
        }
    }

    fn last_seen(self, last: &Step, subject: &str, absence: Option<Absence<'_>>) -> Verdict {
        let summary = format!("{subject} was last seen in {}{}.", self.place(last), wrapping(last));
        let limit = "A capture does not show what became of it, and its filter may have left out an answer.";
        let limit = match self.flow.sent(last.direction.opposite()).any(|step| step.leg == last.leg) {
            true => "A capture does not show what became of it.",
            false => limit,
        };
        let next = absence.and_then(|Absence { place, doubt }| {
            let kind = if place.is_capture() { "capture" } else { "recording" };
            Some(format!("The {kind} of {} does not have it, but {}.", place.name, doubt?))
        });
        let advice = "Trace the node that the packet was for, and the one that sent it.";
        Verdict {
            why: [limit.to_owned()].into_iter().chain(next.or_else(|| self.others_without(last))).collect(),
            fix: Some(self.trace_next(advice, last.outermost().dst, last)),
            ..Verdict::new(Outcome::Unknown, Evidence::Observed, summary)
        }
    }

    /// The captures that have nothing of this flow.
    fn others_without(self, last: &Step) -> Option<String> {
        let has_flow = |name: &str| self.flow.legs().any(|leg| self.name(&leg[0]) == name);
        let others = self.context.nodes.iter().filter(|node| node.is_capture() && !has_flow(&node.name));
        let names: Vec<&str> = others.map(|node| node.name.as_str()).collect();
        (!names.is_empty() && self.flow.first_leg(last.direction) == Some(last.leg)).then(|| {
            format!(
                "It is not in what was captured on {}. That proves nothing, because the filter may have left it out.",
                prose::list(&names, 3)
            )
        })
    }

    /// An ICMP error about the packet that did not end the flow.
    fn add_error(self, last: &Step, verdict: &mut Verdict) {
        let mut answers = self.flow.steps.iter().rev().filter(|step| step.direction != last.direction);
        let Some((step, error)) = answers.find_map(|step| Some((step, step.packet.error()?))) else { return };
        let about = if error.about_tunnel { "its tunnel packet" } else { "a packet of this flow" };
        verdict.why.push(format!(
            "{} answered {about} with {error}, as {} shows.",
            error.from,
            self.place(step)
        ));
        if error.kind() == IcmpErrorKind::TooBig && last.wire_size() > u32::from(error.mtu) {
            (verdict.cause, verdict.mtu) = (Some(Cause::Mtu), Some(error.mtu.into()));
        }
    }
}

fn wrapping(step: &Step) -> String {
    step.packet.tunnel.map_or_else(String::new, |tunnel| format!(" (in {})", words::tunnel(&tunnel)))
}

fn times(count: u32) -> String {
    if count == 2 { "twice".to_owned() } else { prose::counted(count.into(), "time") }
}
