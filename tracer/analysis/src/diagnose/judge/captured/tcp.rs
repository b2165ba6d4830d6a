//! TCP in a capture. `progress` follows the connection as it does for a trace. What it takes for granted there, that an
//! end was recorded and that both directions were, has to be shown here.

use std::time::Duration;

use super::{Captured, Judgement, subject};
use crate::diagnose::captured::absence::before_reset;
use crate::diagnose::causes::reset::by_middlebox;
use crate::diagnose::judge::{reset, unclear, with_finding};
use crate::diagnose::progress::{self, Failure, Observed, Progress, Reset, Resetter, Silence};
use crate::diagnose::{Cause, Evidence, Outcome, Verdict, words};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Fingerprint, Step, TIMER_PAUSE, TcpFlags, Trail, seq_after};
use crate::{Finding, Fix};

/// Linux sends a SYN or a SYN-ACK again within this time.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_millis(1500);

impl<'a> Captured<'a> {
    pub(super) fn tcp(self) -> Option<Judgement<'a>> {
        let (context, flow) = (self.context, self.flow);
        let is_past_syn = flow.sent(Request).any(|step| !step.packet.is_syn());
        match (flow.first_leg(Request), flow.first_leg(Reply)) {
            (None, Some(leg)) => return self.one_direction(Reply, leg),
            (Some(leg), None) if is_past_syn => return self.one_direction(Request, leg),
            _ => {}
        }
        Some(
            match progress::assess(Observed { context, flow, transits: self.transits, confirm: &|_| None }) {
                Progress::Remnant => return None,
                Progress::Delivered(delivery) => self.delivered(&delivery),
                Progress::Failed(failure) => self.failed(failure),
                Progress::Reset(reset) => self.reset(reset),
                Progress::Silent { trail, waited, silence } => self.silent(trail, waited, silence),
                Progress::Unclear(doubt) => {
                    let trails = self.typical();
                    let verdict = unclear::verdict(context, flow, doubt, trails[0].as_ref());
                    let node = trails[0].as_ref().map(|trail| self.name(trail.last()).to_owned());
                    Judgement { verdict: Verdict { node, ..verdict }, trails }
                }
            },
        )
    }

    fn failed(self, failure: Failure<'a>) -> Judgement<'a> {
        let (trail, last) = (&failure.trail, failure.trail.last());
        let was_sent_once = trail.attempts.len() == 1;
        // The capture nearest to the client may have only one direction. A client that is not told tries again.
        let is_told = failure.client_was_told()
            || (last.packet.is_syn()
                && was_sent_once
                && failure.refusal.as_ref().is_some_and(|it| it.first().packet.is_reset()));
        let is_only_handshake = failure.direction == Reply
            && last.packet.flags().has(TcpFlags::SYN)
            && was_sent_once
            && Trail::typical(self.flow, Request).is_some_and(|syn| syn.attempts.len() == 1)
            && self.flow.node(last.node).until.since(last.event.time) > HANDSHAKE_TIMEOUT;
        match failure.refusal {
            Some(refusal) if is_told => self.refused(Some(failure.trail), refusal),
            _ if is_only_handshake => self
                .delivered_because("The capture has only the SYN and the SYN-ACK. Neither was sent again."),
            _ => self.stopped(failure.direction, failure.trail),
        }
    }

    fn reset(self, mut cut: Reset<'a>) -> Judgement<'a> {
        // An end that has been reset answers with resets of its own, with the same sequence number.
        let got = self
            .flow
            .on_leg(cut.trail.last().direction, cut.trail.last().leg)
            .find(|step| step.packet.is_reset());
        if let Some(trail) = got.and_then(|got| self.first_copy(got)) {
            cut.trail = trail;
        }
        let first = cut.trail.first();
        let is_traced = !self.flow.is_captured(first) && !self.flow.enters(first);
        let forged = before_reset(&self.context, self.flow, first).filter(|it| it.is_capture() && !is_traced);
        let mut verdict = match (forged, cut.by) {
            (Some(before), _) => {
                let proof = format!(
                    "The reset has the {}'s address. It is in {}, and not in the capture of {}, which is nearer to that \
                     end and has its other packets.",
                    if first.direction == Reply { "server" } else { "client" },
                    self.place(first),
                    before.name
                );
                let finding = by_middlebox(&cut, Evidence::Inferred).because(proof);
                let summary = format!("{} was reset{}.", subject(self.flow, Request), finding.what.suffix());
                Verdict {
                    node: Some(self.name(first).to_owned()),
                    ..with_finding(Outcome::Refused, summary, finding)
                }
            }
            (None, Resetter::Unrecorded) => {
                let verdict = reset::verdict(self.context, self.flow, &cut);
                let told =
                    format!("A TCP reset is in {}, sent {}.", self.place(first), reset::when(cut.waiting));
                let source = "It has the server's address. A capture does not show whether the server sent it, or something on the way.";
                Verdict {
                    node: Trail::typical(self.flow, Reply)
                        .filter(|usual| usual.first().leg == first.leg)
                        .and_then(|usual| self.servers_side(&usual)),
                    why: vec![told, source.to_owned()],
                    ..verdict
                }
            }
            (None, _) => reset::verdict(self.context, self.flow, &cut),
        };
        verdict.direction = Some(Request);
        Judgement {
            verdict,
            trails: [cut.request.or_else(|| Trail::typical(self.flow, Request)), Some(cut.trail)],
        }
    }

    /// The trail of this very reset. Where it was first seen, it was no later than here.
    fn first_copy(self, got: &Step) -> Option<Trail<'a>> {
        let moment = |step: &Step| self.context.at(got.node, super::super::moment(step)).time;
        Trail::earliest(self.flow, got.direction, |step| {
            (Fingerprint::of(&step.packet), step.packet.body)
                == (Fingerprint::of(&got.packet), got.packet.body)
                && moment(step) <= got.event.time.plus(TIMER_PAUSE)
        })
    }

    /// The server acknowledged the request, and the client gave up. The server's later packets tell by their sequence
    /// numbers whether it had sent an answer that no capture has.
    fn silent(self, trail: Trail<'a>, waited: Duration, silence: Silence) -> Judgement<'a> {
        let (request, subject) = (trail.last(), subject(self.flow, Request));
        let leg = self.flow.first_leg(Reply).unwrap_or(request.leg);
        let began = self.flow.on_leg(Request, leg).find(|step| step.packet.body == request.packet.body);
        let is_late =
            |step: &&Step| began.is_some_and(|it| step.event.time.since(it.event.time) >= waited / 2);
        let position = self.flow.on_leg(Reply, leg).find(is_late).and_then(|step| step.packet.seq());
        let has_sent = position.zip(request.packet.ack()).map(|(seq, known)| seq_after(seq, known));
        let gave_up = format!(
            "The server acknowledged the client's data. The client gave up after {}.",
            words::seconds(waited)
        );
        let reply = Trail::typical(self.flow, Reply);
        let node = reply.as_ref().and_then(|reply| self.servers_side(reply));
        let verdict = match has_sent {
            Some(true) if silence != Silence::NotReading => {
                let summary = format!(
                    "{subject} was answered, but the answer is not in {}.",
                    self.place(began.unwrap_or(request))
                );
                let why = "The server's later packets show that it sent data. That was lost before this place, or the capture left it out.";
                Verdict {
                    direction: Some(Reply),
                    why: vec![gave_up, why.to_owned()],
                    fix: Some(self.trace_next("Trace the server's node.", request.outermost().dst, request)),
                    ..Verdict::new(Outcome::Unknown, Evidence::Inferred, summary)
                }
            }
            None if silence != Silence::NotReading => Verdict {
                node,
                why: vec![
                    gave_up,
                    "The server sent no answer, or its answer was lost before the capture.".to_owned(),
                ],
                fix: Some(Fix::next_step("Read the server's log, and capture or trace on its node.")),
                ..Verdict::new(Outcome::Unanswered, Evidence::Inferred, format!("{subject} went unanswered."))
            },
            _ => {
                let what = match silence {
                    Silence::NotReading => {
                        "the server stopped reading the client's data, and its receive window stayed full"
                    }
                    _ => {
                        "the server took the client's data, and by its sequence numbers sent no answer in time"
                    }
                };
                let finding = Finding::new(Cause::Application, Evidence::Observed, what)
                    .because(gave_up)
                    .fix_advice("Check the server process: its logs, and what it is waiting for.");
                let summary = format!("{subject} went unanswered{}.", finding.what.suffix());
                Verdict { node, ..with_finding(Outcome::Unanswered, summary, finding) }
            }
        };
        Judgement { verdict, trails: [Some(trail), reply] }
    }

    /// The filter or the routing left out the other direction, or nothing comes back any more.
    fn one_direction(self, direction: Direction, leg: usize) -> Option<Judgement<'a>> {
        let own = || self.flow.on_leg(direction, leg);
        if let Some(trail) = self.unacknowledged(direction, leg) {
            return Some(self.stopped(direction, trail));
        }
        let reset = own().find(|step| step.packet.is_reset()).filter(|_| direction == Reply);
        // A reset that answers a SYN has the sequence number 0.
        if let Some(reset) =
            reset.filter(|step| step.packet.seq() == Some(0) && step.packet.flags().has(TcpFlags::ACK))
        {
            return Some(self.refused(None, self.first_copy(reset)?));
        }
        let first_ack = own().find_map(|step| step.packet.ack());
        let got_data = own()
            .filter_map(|step| step.packet.ack())
            .any(|ack| first_ack.is_some_and(|first| seq_after(ack, first.wrapping_add(1))));
        let has_data = own().any(|step| step.packet.payload > 0);
        if reset.is_none() && if direction == Request { got_data } else { has_data } {
            return Some(self.delivered_because(match direction {
                Request => "The capture has only the client's packets. They acknowledge the server's answer.",
                Reply => "The capture has only the server's packets, with its answer.",
            }));
        }
        let last = reset.or_else(|| own().rfind(|step| step.packet.content().is_some()))?;
        let trail = Trail::of(self.flow, direction, |step| step.packet.body == last.packet.body)?;
        Some(self.stopped(direction, trail))
    }

    /// The last data, if a timer sent it again and its sender did not get on after that.
    fn unacknowledged(self, direction: Direction, leg: usize) -> Option<Trail<'a>> {
        let own = || self.flow.on_leg(direction, leg);
        let last = own().rfind(|step| step.packet.content().is_some())?;
        let (seq, _) = last.packet.content()?;
        own()
            .find(|step| step.packet.carries(seq) && last.event.time.since(step.event.time) > TIMER_PAUSE)?;
        let got_on =
            own().any(|step| step.event.time > last.event.time && step.packet.ack() != last.packet.ack());
        Trail::of(self.flow, direction, |step| step.packet.carries(seq)).filter(|_| !got_on)
    }
}
