//! The verdict on a flow that a capture has. It names the last place that saw a packet, and never a drop or a rule.

mod datagram;
mod one_direction;
mod stopped;
mod tcp;
mod waiting;

use podpath_recording::{EventKind, Proto};

use super::{Judgement, degraded, delivered, subject};
use crate::diagnose::captured::absence::Witnesses;
use crate::diagnose::context::Context;
use crate::diagnose::progress::Delivery;
use crate::diagnose::timing::Timing;
use crate::diagnose::transit::Transits;
use crate::diagnose::{Evidence, Outcome, Verdict, words};
use crate::path::Direction::{Reply, Request};
use crate::path::{Flow, Step, Trail};
use crate::{Command, Fix, Location};

/// What hosts send packets with.
const INITIAL_TTLS: [u8; 3] = [64, 128, 255];

#[derive(Clone, Copy)]
pub struct Captured<'a> {
    pub context: Context<'a>,
    pub flow: &'a Flow<'a>,
    pub transits: &'a Transits<'a>,
    pub timing: &'a Timing,
    pub witnesses: &'a Witnesses,
    /// Only the clocks say in which order the packets passed the captures.
    pub is_by_clocks: bool,
}

impl<'a> Captured<'a> {
    /// None where too little of the flow was captured to say anything.
    pub fn judge(self) -> Option<Judgement<'a>> {
        let is_tcp = self.flow.tuple().proto == Proto::TCP;
        let mut judgement = if is_tcp { self.tcp() } else { self.datagrams() }?;
        let Judgement { verdict, trails } = &mut judgement;
        let captures = || {
            self.flow.legs_toward(Reply).into_iter().map(|leg| &leg[0]).filter(|it| self.flow.is_captured(it))
        };
        let named = captures().find(|step| verdict.node.as_deref() == Some(self.name(step)));
        let nearest = named.or_else(|| captures().next()).map(|step| self.name(step).to_owned());
        verdict.capture = verdict.capture.take().or(nearest);
        let has_several = trails.iter().flatten().any(|trail| trail.first().leg != trail.last().leg);
        if self.is_by_clocks && has_several && verdict.outcome != Outcome::Delivered {
            verdict.evidence = Evidence::Inferred;
            verdict.why.push(
                "Only the clocks say in which order the packet passed these places, and they may differ by more than \
                 it took. With --objects, the captures' names say it."
                    .to_owned(),
            );
        }
        Some(judgement)
    }

    fn name(self, step: &Step) -> &'a str {
        &self.flow.node(step.node).name
    }

    /// As in `the capture of node-a`.
    fn place(self, step: &Step) -> String {
        format!(
            "the {} of {}",
            if self.flow.is_captured(step) { "capture" } else { "recording" },
            self.name(step)
        )
    }

    fn typical(self) -> [Option<Trail<'a>>; 2] {
        [Request, Reply].map(|direction| Trail::typical(self.flow, direction))
    }

    /// The place that saw an answer first, if that is on the server's side: the answer has passed no router but its own
    /// node, and the client is further away.
    fn servers_side(self, answer: &Trail<'_>) -> Option<String> {
        let first = answer.first();
        // A node routes its pods' packets once, and a tunnel's packets not at all.
        let is_far = |step: &Step| match step.packet.ttls() {
            (_, Some(outer)) => !INITIAL_TTLS.contains(&outer),
            (ttl, None) => !INITIAL_TTLS.iter().any(|initial| (initial - 1..=*initial).contains(&ttl)),
        };
        let is_beyond_client = self.flow.first_leg(Request).is_some_and(|leg| leg != first.leg)
            || first.event.kind == EventKind::Transmit
            || self.flow.on_leg(Request, first.leg).next().is_some_and(is_far);
        (is_beyond_client && !is_far(first)).then(|| self.name(first).to_owned())
    }

    fn delivered(self, delivery: &Delivery<'_>) -> Judgement<'a> {
        let trails = self.typical();
        let delivery = Delivery { setback: None, remark: delivery.remark };
        let mut verdict = delivered::verdict(self.context, self.flow, &delivery, &trails);
        verdict.node = verdict.node.or_else(|| self.servers_side(trails[1].as_ref()?));
        verdict.degraded =
            degraded::find(self.context, self.flow, self.transits, self.timing, None).map(Box::new);
        verdict.summary.extend(verdict.degraded.iter().map(|degraded| format!(" {}", degraded.summary)));
        Judgement { verdict, trails }
    }

    /// The packets that would prove it are not there, and those that are there imply it.
    fn delivered_because(self, why: &str) -> Judgement<'a> {
        let mut judgement = self.delivered(&Delivery::default());
        judgement.verdict.evidence = Evidence::Inferred;
        judgement.verdict.why.push(why.to_owned());
        judgement
    }

    /// A healthy flow and a failed one could both look like this. `what` is said of the trail's packet.
    fn unknown(self, trail: Trail<'a>, what: &str, why: &str, advice: &str) -> Judgement<'a> {
        let last = trail.last();
        let summary = format!("{} {what}.", subject(self.flow, last.direction));
        let verdict = Verdict {
            node: Some(self.name(last).to_owned()),
            direction: Some(last.direction),
            why: vec![why.to_owned()],
            fix: Some(Fix::next_step(advice)),
            ..Verdict::new(Outcome::Unknown, Evidence::Observed, summary)
        };
        Judgement { verdict, trails: self.with_request(trail) }
    }

    /// A reply's trail comes after a request's.
    fn with_request(self, trail: Trail<'a>) -> [Option<Trail<'a>>; 2] {
        match trail.last().direction {
            Request => [Some(trail), None],
            Reply => [Trail::typical(self.flow, Request), Some(trail)],
        }
    }

    /// `refusal` is the trail of a reset or an ICMP error.
    fn refused(self, request: Option<Trail<'a>>, refusal: Trail<'a>) -> Judgement<'a> {
        let answer = refusal.first();
        let from = self.context.label(answer.packet.own_tuple().src, super::moment(answer));
        let (said, could_be) = match answer.packet.error() {
            Some(error) => (
                error.to_string(),
                "A capture does not show which rule, route or closed port made that host send it.",
            ),
            None => (
                "a TCP reset".to_owned(),
                "A closed port answers like this, and so does a firewall rule that rejects, there or on the way.",
            ),
        };
        let summary = format!("{} was refused with {said} from {from}.", subject(self.flow, Request));
        let verdict = Verdict {
            node: self.servers_side(&refusal),
            direction: Some(Request),
            why: vec![could_be.to_owned()],
            fix: Some(self.trace_next(
                "To learn why, trace the node that answered.",
                answer.packet.own_tuple().src,
                answer,
            )),
            ..Verdict::new(Outcome::Refused, Evidence::Observed, summary)
        };
        Judgement { verdict, trails: [request, Some(refusal)] }
    }

    /// The advice, with a command for the node that has this address.
    fn trace_next(self, advice: &str, node: std::net::IpAddr, step: &Step) -> Fix {
        let tuple = step.packet.tuple;
        let is_forward = (step.direction == Request) != step.packet.error().is_some();
        let server = words::destination(if is_forward { tuple } else { tuple.reversed() });
        let location = Location::Node { node: self.context.node_name(node, super::moment(step)) };
        Fix::next_step(format!(
            "{advice} On a kernel too old to trace, podpath doctor and podpath explain still read the rules."
        ))
        .with_command(location, Command::new(["podpath", "trace", "--to", &server, "-w", "FILE"]))
    }
}
