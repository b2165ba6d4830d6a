//! A packet that left a node: whom it was sent to, whom it was for, and whether its absence there proves anything.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Evidence;
use super::context::{Context, Moment, NodeAt};
use super::transit::{FarView, LOSS_MARGIN, UnknownReason};
use crate::path::{Flow, Place, Step, Trail};
use podpath_recording::{Link, Route, RouteQuery, Routed, Snapshot, TABLE_MAIN};

pub struct Crossing<'a> {
    /// The transmission out of the node.
    pub step: &'a Step,
    pub device: Option<&'a Link>,
    /// The far end of the tunnel that it is in.
    pub peer: Option<IpAddr>,
    /// The route of the packet as it left: for one in a tunnel, the underlay's.
    pub route: Option<&'a Route>,
    /// The recorded node that has the packet's destination, and where on it that is.
    pub intended: Option<(NodeAt<'a>, Place)>,
    /// The recorded node that the packet was addressed or routed to.
    pub receiver: Option<NodeAt<'a>>,
}

impl<'a> Crossing<'a> {
    pub fn of(context: &Context<'a>, flow: &Flow<'a>, step: &'a Step) -> Self {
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
            |address: IpAddr| context.owner(address, moment).filter(|(at, _)| at.name() != node.name);
        let intended = elsewhere(destination);
        let gateway = route.and_then(|route| route.next_hops.first()?.gateway);
        let receiver = match peer {
            Some(peer) => elsewhere(peer),
            None => gateway.and_then(elsewhere).or(intended),
        };
        Self { step, device, peer, route, intended, receiver: receiver.map(|(at, _)| at) }
    }

    /// The recorded node where the packet should have shown up next.
    pub fn far(&self) -> Option<NodeAt<'a>> {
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
        context: &Context<'_>,
        flow: &Flow<'_>,
        trail: &Trail<'_>,
    ) -> Result<Evidence, UnknownReason> {
        let far = self.far().ok_or(UnknownReason::NotRecorded)?;
        let (step, hop) = (self.step, trail.last_hop());
        let view =
            FarView::new(context, flow, step, far.id, 2 * context.paths().queueing(step.node, far.id))?;
        let near = flow.node(step.node);
        if near.lost_during(hop.since, step.event.time, LOSS_MARGIN) || near.may_hide_drops(hop) {
            return Err(UnknownReason::EventsLost(near.name.clone()));
        }
        // Any one of its transmissions that the far node would have shown is proof.
        let same_leg = trail.first().leg == step.leg;
        let others = trail.attempts.iter().copied().filter(|&time| same_leg && time > hop.since);
        let shown = |time| view.would_show(&step.packet, time);
        shown(step.event.time)
            .or_else(|reason| others.chain([hop.since]).find_map(|time| shown(time).ok()).ok_or(reason))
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
