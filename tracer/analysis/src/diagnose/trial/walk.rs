//! A packet's way through the modelled namespaces: rules, NAT, the reverse-path filter, forwarding and routes.

use super::link::Next;
use super::namespace::{Namespace, Surroundings};
use super::recorded::Recorded;
use super::{Changes, End};
use crate::diagnose::{Cause, Evidence, causes, forwarding, rp_filter};
use crate::path::{Direction, NodeId, Step, TcpFlags};
use crate::{Finding, Location};
use podpath_netfilter::{HookPoint, Query, SeenPacket, Tracking, Way};
use podpath_recording::{
    CtState, Mark, NetnsId, Proto, RouteQuery, Routed, Snapshot, Tuple, Vni, device_sysctl,
};

const MAX_VISITS: usize = 24;
const SYN_LENGTH: u32 = 60;

/// One network namespace of one recorded node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub node: NodeId,
    pub netns: NetnsId,
}

impl Site {
    pub fn of(step: &Step) -> Self {
        Self { node: step.node, netns: step.event.netns }
    }
}

/// A packet as it comes to a namespace.
#[derive(Clone)]
pub struct Packet {
    pub tuple: Tuple,
    pub direction: Direction,
    /// None where it is made in that namespace.
    pub input: Option<String>,
    pub mark: Mark,
    pub length: u32,
    pub flags: u8,
    /// It opens its connection.
    pub is_first: bool,
    pub tunnelled: Option<Box<Tunnelled>>,
}

/// What a tunnel packet carries.
#[derive(Clone)]
pub struct Tunnelled {
    pub packet: Packet,
    pub vni: Option<Vni>,
    /// The frame's destination.
    pub mac: Option<String>,
}

/// A packet that got to a socket's namespace, after that namespace's NAT.
pub struct Delivery {
    pub site: Site,
    tuple: Tuple,
}

impl Packet {
    pub fn opening(tuple: Tuple) -> Self {
        let (direction, flags) = (Direction::Request, TcpFlags::SYN);
        Self {
            tuple,
            direction,
            input: None,
            mark: Mark(0),
            length: SYN_LENGTH,
            flags,
            is_first: true,
            tunnelled: None,
        }
    }

    /// Each tunnel packet is a connection of its own.
    pub fn inside(self, outer: Tuple, vni: Option<Vni>) -> Self {
        let (direction, mark, length) = (self.direction, self.mark, self.length);
        let tunnelled = Some(Box::new(Tunnelled { packet: self, vni, mac: None }));
        Self { direction, mark, length, tunnelled, ..Self::opening(outer) }
    }

    /// With the flags and the size of a recorded packet of the same connection.
    pub fn like(mut self, step: &Step) -> Self {
        let packet = match &mut self.tunnelled {
            Some(tunnelled) => &mut tunnelled.packet,
            None => &mut self,
        };
        let overhead = step.packet.tunnel.map_or(0, |tunnel| tunnel.overhead.into());
        (packet.flags, packet.length) = (step.packet.flags().0, step.wire_size().saturating_sub(overhead));
        packet.is_first &= packet.tuple.proto != Proto::TCP;
        self
    }
}

impl Delivery {
    pub fn answer(&self) -> Packet {
        let flags = TcpFlags::SYN | TcpFlags::ACK;
        Packet {
            direction: Direction::Reply,
            flags,
            is_first: false,
            ..Packet::opening(self.tuple.reversed())
        }
    }
}

pub struct Walk<'a> {
    pub model: &'a Recorded<'a>,
    changes: &'a Changes,
    /// The model's conntrack: the request as it came to a namespace, and as it went on.
    entries: Vec<(Site, Tuple, Tuple)>,
    pub admits_stranger: bool,
}

pub fn unsure() -> End {
    End::Unsure(Vec::new())
}

impl<'a> Walk<'a> {
    pub fn new(model: &'a Recorded<'a>, changes: &'a Changes) -> Self {
        Self { model, changes, entries: Vec::new(), admits_stranger: false }
    }

    pub fn carry(&mut self, mut site: Site, mut packet: Packet) -> Result<Delivery, End> {
        for _ in 0..MAX_VISITS {
            match self.visit(site, &packet)? {
                Next::Delivered(tuple) => return Ok(Delivery { site, tuple }),
                Next::At(next, arriving) => (site, packet) = (next, arriving),
            }
        }
        let finding = Finding::new(Cause::Ttl, Evidence::Replayed, "the routes form a loop");
        Err(self.blocked(site, &packet, finding))
    }

    /// A client takes a reply only from the address that it sent to.
    pub fn check_reply(&self, reply: &Delivery, request: &Packet) -> Result<(), End> {
        let is_client = request.input.is_none();
        if !is_client || reply.tuple.src == request.tuple.dst {
            return Ok(());
        }
        let what = format!("it comes from {}, and is not translated back", reply.tuple.src);
        let reply_packet = Packet { direction: Direction::Reply, ..Packet::opening(reply.tuple) };
        Err(self.blocked(
            reply.site,
            &reply_packet,
            Finding::new(Cause::ConntrackInvalid, Evidence::Replayed, what),
        ))
    }

    pub fn blocked(&self, site: Site, packet: &Packet, finding: Finding) -> End {
        let Some(location) = self.location(site, packet.tuple) else { return unsure() };
        End::Blocked(Box::new(super::Stop {
            location,
            direction: packet.direction,
            tuple: packet.tuple,
            finding,
        }))
    }

    fn location(&self, site: Site, tuple: Tuple) -> Option<Location> {
        let recorded = self.model.case.flow.node(site.node);
        let node = Some(recorded.name.clone());
        if site.netns == recorded.netns {
            return Some(Location::Node { node });
        }
        let address =
            [tuple.dst, tuple.src].into_iter().find(|&it| recorded.netns_of(it) == Some(site.netns))?;
        Some(Location::Pod { node, address })
    }

    fn is_at(&self, site: Site, location: &Location) -> bool {
        let node = self.model.case.flow.node(site.node);
        let netns = match location {
            Location::Node { .. } => Some(node.netns),
            Location::Pod { address, .. } => node.netns_of(*address),
            Location::Anywhere => None,
        };
        location.node_name() == Some(&node.name) && netns == Some(site.netns)
    }

    fn visit(&mut self, site: Site, packet: &Packet) -> Result<Next, End> {
        let (state, rules) = self.model.snapshot(site).ok_or(End::Left)?;
        let changes: Vec<_> =
            self.changes.iter().filter(|(at, _)| self.is_at(site, at)).map(|(_, it)| it).collect();
        let location = self.location(site, packet.tuple).ok_or_else(unsure)?;
        let namespace = Namespace::new(location, &rules, Some(state), &changes).ok_or_else(unsure)?;
        let state = namespace.state.as_deref().ok_or_else(unsure)?;
        if let Some(next) = self.bridged_past_rules(site, state, packet) {
            return next;
        }
        let filtered = self.filter(site, &namespace, packet);
        let refusal =
            as_routed(&filtered).and_then(|seen| refusal_to_route(&namespace.location, state, packet, seen));
        if let Some(finding) = refusal {
            return Err(namespace.blocked(packet.direction, packet.tuple, finding));
        }
        let seen = filtered?;
        if state.virtual_server(seen.tuple).is_some() {
            // IPVS chooses the backend, and the rules don't show which.
            return Err(unsure());
        }
        if packet.is_first && packet.tunnelled.is_none() {
            self.entries.push((site, packet.tuple, seen.tuple));
        }
        match (state.is_local(seen.tuple.dst), &packet.tunnelled) {
            (true, None) => Ok(Next::Delivered(seen.tuple)),
            (true, Some(tunnelled)) => self.decapsulate(site, state, &seen, tunnelled),
            (false, _) => self.transmit(site, state, packet, &seen),
        }
    }

    fn filter(&mut self, site: Site, namespace: &Namespace<'_>, packet: &Packet) -> Result<SeenPacket, End> {
        let (case, tuple) = (self.model.case, packet.tuple);
        let is_reply = packet.direction == Direction::Reply;
        let echo = if tuple.dst.is_ipv6() {
            128 + u8::from(is_reply)
        } else if is_reply {
            0
        } else {
            8
        };
        let mut query = Query {
            sport_known: packet.tunnelled.is_none(),
            tcp_flags: Some(packet.flags),
            icmp: Some((echo, 0)),
            length: Some(packet.length).filter(|_| packet.tunnelled.is_none()),
            mark: Some(packet.mark),
            input: packet.input.as_deref(),
            host: namespace.state.as_deref(),
            ..Query::new(tuple, if packet.input.is_some() { Way::Received } else { Way::FromNode })
        };
        query.tracking = self.tracking(site, namespace, packet, &query);
        self.admits_stranger |= namespace.admits_stranger(&query);
        let owner = |address| causes::owner(case, address);
        let around = Surroundings {
            objects: case.context.objects,
            owner: &owner,
            client: case.flow.tuple(),
            direction: packet.direction,
            is_tunnel: packet.tunnelled.is_some(),
        };
        let seen = namespace.filter(&query, around)?.packet;
        if seen.addresses_known { Ok(seen) } else { masqueraded(namespace, seen).ok_or_else(unsure) }
    }

    fn tracking(
        &self,
        site: Site,
        namespace: &Namespace<'_>,
        packet: &Packet,
        query: &Query<'_>,
    ) -> Tracking {
        if packet.is_first {
            // A Service's backend is the one that the flow really got, or else any.
            let recorded = self.model.backend(site, packet.tuple).filter(|_| !namespace.edits_nat);
            let any = || namespace.rules().destinations(query).filter(|all| all.len() > 1)?.first().copied();
            let backend = recorded.or_else(any);
            return backend
                .map_or(Tracking::State(CtState::New), |it| Tracking::to_backend(packet.tuple, it));
        }
        let is_reply = packet.direction == Direction::Reply;
        let entry = self.entries.iter().find(|&&(at, came, went)| {
            at == site && packet.tuple == if is_reply { went.reversed() } else { came }
        });
        // Where the model starts on the way, it has not seen the entries before that.
        let unchanged = if is_reply { packet.tuple.reversed() } else { packet.tuple };
        let (came, went) = entry.map_or((unchanged, unchanged), |&(_, came, went)| (came, went));
        Tracking::established(came, went, is_reply)
    }
}

/// Masquerading on a device with several addresses takes the first.
fn masqueraded(namespace: &Namespace<'_>, seen: SeenPacket) -> Option<SeenPacket> {
    let state = namespace.state.as_deref()?;
    let src = super::link::address_on(state, state.link_named(seen.output.as_deref()?)?, seen.tuple.dst)?;
    Some(SeenPacket { tuple: Tuple { src, ..seen.tuple }, addresses_known: true, ..seen })
}

/// The packet, if it got as far as routing, which comes before all hooks but the first.
fn as_routed(filtered: &Result<SeenPacket, End>) -> Option<&SeenPacket> {
    match filtered {
        Ok(seen) => Some(seen),
        Err(End::Blocked(stop)) if stop.rule()?.hook > Some(HookPoint::Prerouting) => {
            stop.finding.rules.culprit.as_ref().map(|ending| &ending.packet)
        }
        Err(_) => None,
    }
}

/// The kernel's own checks of a packet that came in: the reverse path, and whether it may forward.
fn refusal_to_route(
    location: &Location,
    state: &Snapshot,
    packet: &Packet,
    seen: &SeenPacket,
) -> Option<Finding> {
    let input = state.link_named(packet.input.as_deref()?)?;
    let source = packet.tuple.src;
    let by_mark = state.sysctl(&device_sysctl(false, "all", "src_valid_mark")) == Some(1);
    let mark = seen.mark.filter(|_| by_mark).unwrap_or_default();
    let back = state.route(&RouteQuery { src: Some(seen.tuple.dst), mark, ..RouteQuery::to(source) });
    let fails = match rp_filter::mode(state, input) {
        _ if source.is_ipv6() || back == Routed::Unsure || state.is_local(source) => false,
        None | Some(0) => false,
        Some(1) => back.next_hops().iter().all(|hop| hop.device != input.index),
        Some(_) => back.next_hops().is_empty(),
    };
    if fails {
        let what = format!("the reverse-path filter drops packets from {source} on {}", input.name);
        let advice = format!("Route {source} through {}.", input.name);
        return Some(Finding::new(Cause::RpFilter, Evidence::Replayed, what).fix_advice(advice));
    }
    let is_bridged = seen.output.as_ref() == Some(&input.name) && input.kind.as_deref() == Some("bridge");
    let sysctl = forwarding::switched_off(state, source.is_ipv6(), &input.name)
        .filter(|_| !state.is_local(seen.tuple.dst) && !is_bridged)?;
    Some(forwarding::finding(Evidence::Replayed, location.clone(), &sysctl))
}
