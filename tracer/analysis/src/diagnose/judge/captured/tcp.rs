//! TCP in a capture. `progress` follows the connection as it does for a trace. What it takes for granted there, that an
//! end was recorded and that both directions were, has to be shown here.

use std::time::Duration;

use super::{Captured, Judgement, subject};
use crate::diagnose::captured::absence::before_reset;
use crate::diagnose::causes::reset::by_middlebox;
use crate::diagnose::judge::{reset, unclear, with_finding};
use crate::diagnose::progress::{self, Failure, Observed, Progress, Reset, Resetter};
use crate::diagnose::{Evidence, Outcome, Verdict};
use crate::path::Direction::{Reply, Request};
use crate::path::{Fingerprint, Step, TIMER_PAUSE, TcpFlags, Trail};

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
                Progress::Delivered(delivery) => {
                    self.unfinished().unwrap_or_else(|| self.delivered(&delivery))
                }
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
    pub(super) fn first_copy(self, got: &Step) -> Option<Trail<'a>> {
        let moment = |step: &Step| self.context.at(got.node, super::super::moment(step)).time;
        Trail::earliest(self.flow, got.direction, |step| {
            (Fingerprint::of(&step.packet), step.packet.body)
                == (Fingerprint::of(&got.packet), got.packet.body)
                && moment(step) <= got.event.time.plus(TIMER_PAUSE)
        })
    }
}
