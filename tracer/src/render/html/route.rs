//! A flow as one line of stops from its client to its server, along which the request runs and the reply returns.

use crate::diagnose::{FlowReport, HopEvent, HopReport, HopTunnel, Outcome, Party};
use crate::path::Direction;
use crate::render::words;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The client or the server, or a pod on the way.
    End,
    Device,
    /// Where the packet died.
    Death,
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
pub enum Spot {
    At(usize),
    /// In the network between this stop and the next.
    After(usize),
}

#[derive(Debug)]
pub struct Route<'a> {
    /// The request starts at the first.
    pub stops: Vec<Stop<'a>>,
    pub request_end: Spot,
    /// Where the reply starts, and where it ends.
    pub reply: Option<(usize, Spot)>,
    /// The packet that failed, at its end, and what became of it.
    pub death: Option<(Direction, &'static str)>,
    /// Its trail merely ends there.
    pub is_unknown: bool,
}

impl<'a> Route<'a> {
    pub fn of(flow: &'a FlowReport) -> Self {
        let fate = match flow.verdict.outcome {
            Outcome::Delivered => None,
            Outcome::Lost => Some("never arrived"),
            Outcome::Unknown => Some("not seen again"),
            other => Some(words::outcome(other)),
        };
        let is_silent = flow.verdict.outcome == Outcome::Unanswered;
        let failed = flow.verdict.direction.filter(|_| !is_silent).unwrap_or(Direction::Request);
        let death = fate.map(|fate| (failed, fate));
        let is_unknown = flow.verdict.outcome == Outcome::Unknown;
        let mut route = Self { stops: Vec::new(), request_end: Spot::At(0), reply: None, death, is_unknown };
        let turn = route.lay_request(flow);
        if failed == Direction::Reply || moves(flow, Direction::Reply).next().is_some() {
            route.lay_reply(flow, turn);
        }
        route
    }

    /// Returns the stop from which a reply would come.
    fn lay_request(&mut self, flow: &'a FlowReport) -> usize {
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
            let address = words::endpoint(flow.server.address, flow.server.port);
            self.stops.push(Stop::end(&flow.server, flow.server.node.as_deref(), address));
        }
        let server = self.stops.len() - 1;
        let Some((Direction::Request, fate)) = self.death else {
            self.request_end = Spot::At(server);
            return server;
        };
        let last = if flow.verdict.outcome == Outcome::Unanswered { server } else { last_seen };
        if vanished(flow) && self.node(last) != self.node(server) {
            self.request_end = Spot::After(last);
            return last;
        }
        self.stops.insert(last + 1, Stop::death(flow, fate, self.node(last)));
        self.request_end = Spot::At(last + 1);
        // A server that was never reached is not worth a column if it has no node, or if there are two already.
        let (own, far) = (self.node(last + 1), self.node(last + 2));
        if far != own && (far.is_none() || (0..=last).any(|place| self.node(place) != own)) {
            self.stops.truncate(last + 2);
        }
        last + 1
    }

    fn lay_reply(&mut self, flow: &'a FlowReport, turn: usize) {
        let (laid, mut at) = (self.stops.len(), turn);
        for hop in moves(flow, Direction::Reply) {
            let behind = self.stops.get(..=at).unwrap_or_default();
            match behind.iter().rposition(|stop| stop.is_of(hop)) {
                Some(place) => at = place,
                // The reply came another way. Its stop goes beside those of the same node.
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
        let end = match self.death {
            Some((Direction::Reply, fate)) => {
                match (0..at).rfind(|&place| self.node(place) != self.node(at)).filter(|_| vanished(flow)) {
                    Some(place) => Spot::After(place),
                    None => {
                        self.stops.insert(at, Stop::death(flow, fate, self.node(at)));
                        Spot::At(at)
                    }
                }
            }
            // An answer that the client never got, such as an ICMP error about the tunnel packet.
            Some(_) if flow.verdict.outcome == Outcome::Dropped => Spot::At(at),
            _ => Spot::At(0),
        };
        // All that was put in lies before the turn.
        let added = self.stops.len() - laid;
        self.request_end = match self.request_end {
            Spot::At(place) => Spot::At(place + added),
            Spot::After(place) => Spot::After(place + added),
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
        let is_looping = flow.hops.iter().take(place).any(|earlier| earlier == hop);
        hop.direction == direction && matches!(hop.event, HopEvent::In | HopEvent::Out) && !is_looping
    });
    moves.map(|(_, hop)| hop)
}

/// The packet left a node, and that is the last that is known of it.
fn vanished(flow: &FlowReport) -> bool {
    let failed = flow.verdict.direction.unwrap_or(Direction::Request);
    matches!(flow.verdict.outcome, Outcome::Lost | Outcome::Unknown)
        && flow.hops.iter().rfind(|hop| hop.direction == failed).is_some_and(|hop| hop.event == HopEvent::Out)
}

impl<'a> Stop<'a> {
    fn new(node: Option<&'a str>, shape: Shape, title: String, note: String) -> Self {
        Self { node, shape, title, note, tunnel: None, request: false, reply: false, hop: None }
    }

    fn of(hop: &'a HopReport) -> Self {
        let (place, event) = (words::place(hop), words::event(hop.event));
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

    fn death(flow: &'a FlowReport, fate: &str, near: Option<&'a str>) -> Self {
        let verdict = &flow.verdict;
        let hook = verdict.rule.as_ref().and_then(|rule| rule.hook).map(|hook| format!(" in {hook}"));
        let cause = verdict.cause.map_or("", words::cause).trim_start_matches([' ', ':', ',']);
        let node = words::fatal_drop(flow).map(|hop| hop.node.as_str());
        Self::new(
            node.or(near),
            Shape::Death,
            format!("{fate}{}", hook.unwrap_or_default()),
            cause.to_owned(),
        )
    }

    fn is_of(&self, hop: &HopReport) -> bool {
        self.hop.is_some_and(|own| (&own.node, &own.pod, &own.device) == (&hop.node, &hop.pod, &hop.device))
    }
}
