//! A packet that left a node: whom it was sent to, whom it was for, and whether its absence there proves anything.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;

use super::Evidence;
use super::scene::{Located, Moment, Scene};
use crate::path::{Flow, Place, Step, Trail};
use crate::recording::{Link, Route, RouteQuery, Routed, Snapshot, TABLE_MAIN, Time};

/// Allows for the network's delay in comparing two nodes' times.
const MARGIN: Duration = Duration::from_millis(50);
pub const LOSS_MARGIN: Duration = Duration::from_secs(1);
/// Recordings that share no packet, and lie further apart than this by their clocks, are not taken to overlap.
const MOST_SKEW: Duration = Duration::from_secs(3600);

pub struct Crossing<'a> {
    /// The transmission out of the node.
    pub step: &'a Step,
    pub device: Option<&'a Link>,
    /// The far end of the tunnel that it is in.
    pub peer: Option<IpAddr>,
    /// The route of the packet as it left: for one in a tunnel, the underlay's.
    pub route: Option<&'a Route>,
    /// The recorded node that has the packet's destination, and where on it that is.
    pub intended: Option<(Located<'a>, Place)>,
    /// The recorded node that the packet was addressed or routed to.
    pub receiver: Option<Located<'a>>,
}

impl<'a> Crossing<'a> {
    pub fn of(scene: &Scene<'a>, flow: &Flow<'a>, step: &'a Step) -> Self {
        let node = flow.node(step.node);
        let moment = Moment(step.node, step.event.time);
        let device = node.device(&step.event);
        let destination = step.packet.own_tuple().dst;
        let encrypted_to = || {
            let peers = device?.tunnel.iter().flat_map(|tunnel| &tunnel.peers);
            let peer = peers
                .filter(|peer| peer.allowed.iter().any(|net| net.contains(&destination)))
                .find_map(|peer| peer.endpoint);
            peer.map(|endpoint| endpoint.ip())
        };
        let peer = step.packet.tunnel.map(|tunnel| tunnel.outer.dst).or_else(encrypted_to);
        let outermost = step.outermost();
        let query =
            RouteQuery { src: Some(outermost.src), mark: step.event.mark, ..RouteQuery::to(outermost.dst) };
        let routes = node.around(node.netns, step.event.time).filter_map(|state| match state.route(&query) {
            Routed::By(route) => Some((state, route)),
            _ => None,
        });
        // Of the routes before and after, the one that the packet took leads out of its device, or one above it.
        let route = routes
            .min_by_key(|(state, route)| {
                !route.next_hops.iter().any(|hop| {
                    let lower = state.link(hop.device).and_then(|link| link.lower);
                    [Some(hop.device), lower].contains(&step.event.device)
                        || device.and_then(|link| link.master) == Some(hop.device)
                })
            })
            .map(|(_, route)| route);
        let elsewhere =
            |address: IpAddr| scene.owner(address, moment).filter(|(at, _)| at.name() != node.name);
        let intended = elsewhere(destination);
        let gateway = route.and_then(|route| route.next_hops.first()?.gateway);
        let receiver = match peer {
            Some(peer) => elsewhere(peer),
            None => gateway.and_then(elsewhere).or(intended),
        };
        Self { step, device, peer, route, intended, receiver: receiver.map(|(at, _)| at) }
    }

    /// The recorded node where the packet should have shown up next.
    pub fn far(&self) -> Option<Located<'a>> {
        self.receiver.or(self.intended.map(|(at, _)| at))
    }

    /// The address of the node to record next, as far as this node knows it.
    pub fn next_address(&self) -> IpAddr {
        let specific = self.route.filter(|route| route.destination.prefix_len() > 0);
        let gateway = specific.and_then(|route| route.next_hops.first()?.gateway);
        self.peer.or(gateway).unwrap_or(self.step.packet.own_tuple().dst)
    }

    /// Whether the packet left the very node that it was for: one that has the pod, or to which another node routes
    /// that range of pods.
    pub fn is_sent_away(&self, flow: &Flow<'_>, trail: &Trail<'_>) -> bool {
        let (node, time) = (flow.node(self.step.node), self.step.event.time);
        let dst = self.step.packet.own_tuple().dst;
        let routed_here = || {
            let before = trail.steps().rfind(|step| step.node != self.step.node)?;
            let sender = flow.node(before.node);
            let route = sender.at(sender.netns, before.event.time)?.best_route(TABLE_MAIN, dst)?;
            let own = node.at(node.netns, time)?;
            Some(route.destination.prefix_len() > 0 && has_pods_in(own, route.destination))
        };
        let by_default = self.route.is_some_and(|route| route.destination.prefix_len() == 0);
        (self.peer.is_none() && self.far().is_none())
            && (node.place(dst, time) == Some(Place::Pod) || (by_default && routed_here() == Some(true)))
    }

    /// How sure it is that the packet never arrived, or else why that can't be said.
    pub fn never_arrived(
        &self,
        scene: &Scene<'_>,
        flow: &Flow<'_>,
        trail: &Trail<'_>,
    ) -> Result<Evidence, Doubt> {
        let far = self.far().ok_or(Doubt::NotRecorded)?;
        let (header, step) = (&far.node.header, self.step);
        let seen_inside = step.packet.tunnel.is_none_or(|tunnel| {
            tunnel.vni.is_none() || header.filter.vxlan_ports.contains(&tunnel.outer.dport)
        });
        if !((seen_inside && header.filter.matches(step.packet.tuple))
            || header.filter.matches(step.outermost()))
        {
            return Err(Doubt::Filtered);
        }
        if header.failures_only || !header.features.receives {
            return Err(Doubt::Partial);
        }
        let (first, last) = (trail.last_hop().since, step.event.time);
        let near = flow.node(step.node);
        if near.lost_during(first, last, LOSS_MARGIN) || near.may_hide_drops(trail.last_hop()) {
            return Err(Doubt::EventsLost(near.name.clone()));
        }
        let thinned = flow.is_thinned(far.id, step.direction);
        let there = |time: Time| scene.clocks.translate(time, step.node, far.id);
        let Some((first, last)) = there(first).zip(there(last)) else {
            return match () {
                () if far.node.losses.iter().any(|loss| !loss.only_drops) => {
                    Err(Doubt::EventsLost(far.name().to_owned()))
                }
                () if thinned => Err(Doubt::Skipped),
                () if !far.node.whole && far.time > far.node.until => Err(Doubt::NotThen),
                () if far.node.apart_from(near) > MOST_SKEW => Err(Doubt::NotThen),
                () => Ok(Evidence::Inferred),
            };
        };
        let [first, last] = [first, last].map(|nanos| Time(u64::try_from(nanos.max(0)).unwrap_or(u64::MAX)));
        let covered =
            |time: Time| header.ready.plus(MARGIN / 10) <= time && time.plus(MARGIN) <= far.node.until;
        if !covered(first) && !covered(last) {
            return Err(Doubt::NotThen);
        }
        if far.node.lost_during(first, last, LOSS_MARGIN) {
            return Err(Doubt::EventsLost(far.name().to_owned()));
        }
        // The budget skips a packet only within one refill of another that it let through.
        let refill = Duration::from_millis(header.budget.refill_ms.into()) + MARGIN;
        let near = |other: &Step| {
            other.node == far.id
                && last.since(other.event.time) < refill
                && other.event.time.since(last) < MARGIN
        };
        let outlives =
            || flow.sent(step.direction).any(|other| other.node == far.id && other.event.time > last);
        if thinned && (flow.sent(step.direction).any(near) || (flow.has_gap && outlives())) {
            return Err(Doubt::Skipped);
        }
        Ok(Evidence::Observed)
    }
}

/// A tunnel's own address comes from the node's pod range too.
fn has_pods_in(node: &Snapshot, range: IpNet) -> bool {
    let routes = node.routes.iter().filter(|route| range.contains(&route.destination));
    let mut devices = routes.flat_map(|route| &route.next_hops).filter_map(|hop| node.link(hop.device));
    let addresses = node.addresses.iter().filter(|own| range.contains(&own.net.addr()));
    devices.any(|link| link.leads_to_pods(node))
        || addresses.filter_map(|own| node.link(own.device)).any(|link| link.tunnel.is_some())
}

/// Why a packet that no other recording has may have arrived all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Doubt {
    NotRecorded,
    Filtered,
    /// The far recording leaves out whole flows or kinds of event.
    Partial,
    NotThen,
    /// On this node.
    EventsLost(String),
    Skipped,
}
