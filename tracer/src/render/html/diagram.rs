//! A flow as one line of stops from its client to its server, along which the request runs and the reply returns.

use crate::render::phrases;
use podpath_analysis::diagnose::{FlowReport, HopEvent, HopReport, HopTunnel, Outcome, Party};
use podpath_analysis::path::Direction;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The client or the server, or a pod on the way.
    End,
    Device,
    /// Where the packet failed.
    Failure,
}

#[derive(Debug)]
pub struct Stop<'a> {
    pub node: Option<&'a str>,
    pub shape: Shape,
    pub title: String,
    pub note: String,
    pub tunnel: Option<&'a HopTunnel>,
    /// Which packets were seen here.
    pub request: bool,
    pub reply: bool,
    hop: Option<&'a HopReport>,
}

/// A place on the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    At(usize),
    /// In the network between this stop and the next.
    After(usize),
}

#[derive(Debug)]
pub struct Diagram<'a> {
    /// The request starts at the first.
    pub stops: Vec<Stop<'a>>,
    pub request_end: Position,
    /// Where the reply starts, and where it ends.
    pub reply: Option<(usize, Position)>,
    /// The packet that failed, at its end, and what happened to it.
    pub failure: Option<(Direction, &'static str)>,
    /// It was only last seen there.
    pub is_unknown: bool,
}

impl<'a> Diagram<'a> {
    pub fn of(flow: &'a FlowReport) -> Self {
        let result = match flow.verdict.outcome {
            Outcome::Delivered => None,
            Outcome::Lost => Some("never arrived"),
            Outcome::Unknown => Some("not seen again"),
            other => Some(phrases::outcome(other)),
        };
        let is_silent = flow.verdict.outcome == Outcome::Unanswered;
        let failed = flow.verdict.direction.filter(|_| !is_silent).unwrap_or(Direction::Request);
        let failure = result.map(|result| (failed, result));
        let is_unknown = flow.verdict.outcome == Outcome::Unknown;
        let mut diagram =
            Self { stops: Vec::new(), request_end: Position::At(0), reply: None, failure, is_unknown };
        let turn = diagram.add_request(flow);
        if failed == Direction::Reply || moves(flow, Direction::Reply).next().is_some() {
            diagram.add_reply(flow, turn);
        }
        diagram
    }

    /// Returns the stop from which a reply would come.
    fn add_request(&mut self, flow: &'a FlowReport) -> usize {
        for hop in moves(flow, Direction::Request) {
            match self.stops.last_mut().filter(|stop| stop.is_of(hop)) {
                Some(stop) => stop.note = Stop::of(hop).note,
                None => self.stops.push(Stop::of(hop)),
            }
        }
        let arrived = moves(flow, Direction::Request)
            .last()
            .is_some_and(|it| it.pod.is_some() && it.event == HopEvent::In);
        if self.stops.first().is_none_or(|stop| stop.shape != Shape::End) {
            let node = flow.client.node.as_deref();
            self.stops
                .insert(0, Stop { request: true, ..Stop::end(&flow.client, node, flow.src.to_string()) });
        }
        let last_seen = self.stops.len() - 1;
        if !arrived {
            let address = phrases::endpoint(flow.server.address, flow.server.port);
            self.stops.push(Stop::end(&flow.server, flow.server.node.as_deref(), address));
        }
        let server = self.stops.len() - 1;
        let Some((Direction::Request, result)) = self.failure else {
            self.request_end = Position::At(server);
            return server;
        };
        let last = if flow.verdict.outcome == Outcome::Unanswered { server } else { last_seen };
        if ends_in_the_network(flow) && self.node(last) != self.node(server) {
            self.request_end = Position::After(last);
            return last;
        }
        self.stops.insert(last + 1, Stop::failure(flow, result, self.node(last)));
        self.request_end = Position::At(last + 1);
        // A server that was never reached is not worth a column if it has no node, or if there are two already.
        let (own, far) = (self.node(last + 1), self.node(last + 2));
        if far != own && (far.is_none() || (0..=last).any(|place| self.node(place) != own)) {
            self.stops.truncate(last + 2);
        }
        last + 1
    }

    fn add_reply(&mut self, flow: &'a FlowReport, turn: usize) {
        let (laid, mut at) = (self.stops.len(), turn);
        for hop in moves(flow, Direction::Reply) {
            let behind = self.stops.get(..=at).unwrap_or_default();
            match behind.iter().rposition(|stop| stop.is_of(hop)) {
                Some(place) => at = place,
                // The reply took another path. Its stop goes beside those of the same node.
                None => {
                    let beside = behind.iter().rposition(|stop| stop.node == Some(&hop.node));
                    at = beside.map_or(at, |place| at.min(place + 1)).max(1);
                    self.stops.insert(at, Stop { request: false, ..Stop::of(hop) });
                }
            }
            if let Some(stop) = self.stops.get_mut(at) {
                stop.reply = true;
            }
        }
        let end = match self.failure {
            Some((Direction::Reply, result)) => {
                match (0..at)
                    .rfind(|&place| self.node(place) != self.node(at))
                    .filter(|_| ends_in_the_network(flow))
                {
                    Some(place) => Position::After(place),
                    None => {
                        self.stops.insert(at, Stop::failure(flow, result, self.node(at)));
                        Position::At(at)
                    }
                }
            }
            // An answer that the client never got, such as an ICMP error about the tunnel packet.
            Some(_) if flow.verdict.outcome == Outcome::Dropped => Position::At(at),
            _ => Position::At(0),
        };
        // All new stops are before the one where the reply starts.
        let added = self.stops.len() - laid;
        self.request_end = match self.request_end {
            Position::At(place) => Position::At(place + added),
            Position::After(place) => Position::After(place + added),
        };
        self.reply = Some((turn + added, end));
    }

    fn node(&self, place: usize) -> Option<&'a str> {
        self.stops.get(place)?.node
    }
}

/// Of a loop, only its first round.
fn moves(flow: &FlowReport, direction: Direction) -> impl Iterator<Item = &HopReport> {
    let moves = flow.hops.iter().enumerate().filter(move |&(place, hop)| {
        let is_looping = flow.hops.iter().take(place).any(|earlier| phrases::is_repeat(earlier, hop));
        hop.direction == direction && hop.event.is_move() && !is_looping
    });
    moves.map(|(_, hop)| hop)
}

/// The packet left a node, and that is the last that is known of it.
fn ends_in_the_network(flow: &FlowReport) -> bool {
    let failed = flow.verdict.direction.unwrap_or(Direction::Request);
    let Some(last) = flow.hops.iter().rfind(|hop| hop.direction == failed) else { return false };
    match flow.verdict.outcome {
        Outcome::Lost => last.event.is_move(),
        Outcome::Unknown => matches!(last.event, HopEvent::Out | HopEvent::Seen),
        // A capture shows only that the refusal came from further on.
        Outcome::Refused => flow.verdict.capture.is_some(),
        _ => false,
    }
}

impl<'a> Stop<'a> {
    fn new(node: Option<&'a str>, shape: Shape, title: String, note: String) -> Self {
        Self { node, shape, title, note, tunnel: None, request: false, reply: false, hop: None }
    }

    fn of(hop: &'a HopReport) -> Self {
        let (place, event) = (phrases::place(hop), phrases::event(hop.event));
        let stop = match &hop.pod {
            Some(pod) => {
                let own = if hop.event == HopEvent::In { &hop.dst } else { &hop.src };
                Self::new(Some(&hop.node), Shape::End, pod.clone(), format!("pod, {own}"))
            }
            None if hop.tunnel.is_some() => {
                Self::new(Some(&hop.node), Shape::Device, place, format!("{event}, inside the tunnel"))
            }
            None => {
                let note = format!("{event}, to {}", hop.dst);
                Self::new(Some(&hop.node), Shape::Device, place, note)
            }
        };
        Self { tunnel: hop.tunnel.as_ref(), request: true, hop: Some(hop), ..stop }
    }

    fn end(party: &Party, node: Option<&'a str>, address: String) -> Self {
        match (&party.pod, party.host_network) {
            (Some(pod), _) => Self::new(node, Shape::End, pod.clone(), format!("pod, {address}")),
            (None, true) => Self::new(node, Shape::End, "host network".to_owned(), address),
            (None, false) => Self::new(node, Shape::End, address, String::new()),
        }
    }

    fn failure(flow: &'a FlowReport, result: &str, near: Option<&'a str>) -> Self {
        let verdict = &flow.verdict;
        let hook = verdict.rule.as_ref().and_then(|rule| rule.hook).map(|hook| format!(" in {hook}"));
        let cause = phrases::cause_of(verdict).1;
        let node = phrases::fatal_drop(flow).map(|hop| hop.node.as_str());
        Self::new(
            node.or(near),
            Shape::Failure,
            format!("{result}{}", hook.unwrap_or_default()),
            cause.to_owned(),
        )
    }

    /// How long the request took from the stop before, on the same node.
    pub fn delay_ms(&self) -> Option<f64> {
        self.hop.filter(|hop| hop.direction == Direction::Request)?.after_ms
    }

    fn is_of(&self, hop: &HopReport) -> bool {
        self.hop.is_some_and(|own| (&own.node, &own.pod, &own.device) == (&hop.node, &hop.pod, &hop.device))
    }
}
