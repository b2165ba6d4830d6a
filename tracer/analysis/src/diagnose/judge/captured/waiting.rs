//! A TCP connection in a capture on which an end waits for data. That data was not sent, or was lost before the capture.

use std::time::Duration;

use super::{Captured, Judgement, subject};
use crate::diagnose::judge::with_finding;
use crate::diagnose::progress::{ANSWER_TIMEOUT, Silence};
use crate::diagnose::{Cause, Evidence, Outcome, Verdict, words};
use crate::path::Direction::{Reply, Request};
use crate::path::{Direction, Step, Trail, seq_after};
use crate::{Finding, Fix};

impl<'a> Captured<'a> {
    /// A capture ends with its last packet, so it may not show how long an end went on waiting.
    pub(super) fn unfinished(self) -> Option<Judgement<'a>> {
        let flow = self.flow;
        let closes = |step: &Step| step.packet.is_fin() || step.packet.is_reset();
        let has_data = |step: &&Step| step.packet.payload > 0;
        let trail =
            |sent: &Step| Trail::of(flow, sent.direction, |step| step.packet.body == sent.packet.body);
        let is_first_request =
            flow.sent(Request).any(|step| step.packet.is_syn()) && flow.sent(Reply).find(has_data).is_none();
        if let Some(request) =
            flow.sent(Request).find(has_data).filter(|_| is_first_request && !flow.steps.iter().any(closes))
        {
            let why = "A slow or stuck server looks like this, and so does a client that wants no answer.";
            let advice = "Capture for longer, until the client gets its answer or gives up.";
            return Some(self.unknown(
                trail(request)?,
                "has no answer by the end of the capture",
                why,
                advice,
            ));
        }
        let stranded = [Request, Reply].into_iter().find_map(|direction| self.behind_a_gap(direction))?;
        let why = "Later data is in the capture, and the receiver kept asking for an earlier part. Small packets that pass \
                   while full ones do not point to the path's MTU.";
        let advice = "Capture or trace on the sender's node too.";
        Some(self.unknown(trail(stranded)?, "lacks a part that its receiver never acknowledged", why, advice))
    }

    /// The last data, if it starts past all that its receiver acknowledged, then and for long afterwards.
    fn behind_a_gap(self, direction: Direction) -> Option<&'a Step> {
        let (flow, back) = (self.flow, direction.opposite());
        let leg = flow.first_leg(back)?;
        let data = flow.on_leg(direction, leg).rfind(|step| step.packet.payload > 0)?;
        let answer = flow
            .on_leg(back, leg)
            .rfind(|step| step.packet.ack().is_some() && step.event.time > data.event.time)?;
        let (wanted, time) = (answer.packet.ack()?, data.event.time);
        let is_missing = seq_after(data.packet.seq()?, wanted)
            && !flow.sent(direction).any(|step| step.packet.carries(wanted));
        let aborted = flow.steps.iter().find(|step| step.leg == leg && step.packet.is_reset());
        let until = aborted.map_or(flow.node(data.node).until, |reset| reset.event.time);
        (is_missing && until.since(time) >= ANSWER_TIMEOUT).then_some(data)
    }

    /// The server acknowledged the request, and the client gave up. The server's later packets tell by their sequence
    /// numbers whether it had sent an answer that no capture has.
    pub(super) fn silent(self, trail: Trail<'a>, waited: Duration, silence: Silence) -> Judgement<'a> {
        let (request, subject) = (trail.last(), subject(self.flow, Request));
        let leg = self.flow.first_leg(Reply).unwrap_or(request.leg);
        let began = self.flow.on_leg(Request, leg).find(|step| step.packet.body == request.packet.body);
        let is_late =
            |step: &&Step| began.is_some_and(|it| step.event.time.since(it.event.time) >= waited / 2);
        let is_ahead = |step: &&Step| {
            step.packet.seq().zip(request.packet.ack()).is_some_and(|(seq, known)| seq_after(seq, known))
        };
        let telling = self.flow.on_leg(Reply, leg).find(|step| is_late(step) || is_ahead(step));
        let has_sent = telling.map(|step| is_ahead(&step));
        let gave_up = format!(
            "The server acknowledged the client's data. The client gave up after {}.",
            words::seconds(waited)
        );
        let reply = Trail::typical(self.flow, Reply);
        let node = reply.as_ref().and_then(|reply| self.servers_side(reply));
        let verdict = match has_sent {
            Some(true) if silence != Silence::NotReading => {
                let summary = format!(
                    "{subject} was answered, but the start of the answer is not in {}.",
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
            None if silence != Silence::NotReading && node.is_none() => Verdict {
                why: vec![
                    gave_up,
                    "The server sent no answer, or its answer was lost before the capture.".to_owned(),
                ],
                fix: Some(Fix::next_step("Read the server's log, and capture or trace on its node.")),
                ..Verdict::new(
                    self.outcome_of_silence(leg),
                    Evidence::Inferred,
                    format!("{subject} got no answer."),
                )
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

    /// Nothing came from the server after the request's acknowledgement. The path may be broken, unless the client's FIN
    /// was sent only once.
    fn outcome_of_silence(self, leg: usize) -> Outcome {
        let fin = Trail::of(self.flow, Request, |step| step.leg == leg && step.packet.is_fin());
        if fin.is_some_and(|fin| fin.attempts.len() == 1) { Outcome::Unanswered } else { Outcome::Unknown }
    }
}
