//! Follows a connection's first packet from node to node, through the checkpoints in the order of Felix's chains.

use super::routes::{Link, Place};
use super::{
    Answer, Check, Checkpoint, Decision, Evaluator, Leg, Packet, Question, Reach, Stage, Subject, Unknown,
};
use crate::kubernetes::calico::HostEndpoint;
use crate::kubernetes::{Pod, Tunnel};
use crate::policy::Side;
use podpath_recording::Proto;

impl<'a> Evaluator<'a> {
    /// What all policies on the way do with a connection.
    pub fn answer(&self, question: &Question) -> Answer<'a> {
        let mut path = Path { evaluator: self, checks: Vec::new(), leg: Leg::Request };
        match path.follow(question) {
            Ok(()) => Answer::of(path.checks),
            Err(unknown) => Answer::unknown(unknown),
        }
    }
}

struct Path<'e, 'a> {
    evaluator: &'e Evaluator<'a>,
    checks: Vec<Check<'a>>,
    leg: Leg,
}

/// A packet's way through one node. A link is absent where a process of the node sends or receives it.
#[derive(Clone, Copy)]
struct Hop<'a> {
    node: &'a str,
    from: Option<Link<'a>>,
    to: Option<Link<'a>>,
    before_dnat: Packet,
    packet: Packet,
}

impl<'a> Path<'_, 'a> {
    fn follow(&mut self, question: &Question) -> Result<(), Unknown<'a>> {
        let (evaluator, wanted) = (self.evaluator, question.packet);
        let (client, server) = (evaluator.place(wanted.source)?, evaluator.place(wanted.destination)?);
        if matches!(client, Place::Pod(_))
            && wanted.source == wanted.destination
            && question.service.is_none()
        {
            return Ok(());
        }
        // A node port is translated on the node that is called, and a Service's own address on the first node.
        let entry = question.service.and_then(|called| evaluator.objects.node_at(called.ip()));
        let mut nodes: Vec<_> = [client.node(), entry, server.node()].into_iter().flatten().collect();
        nodes.dedup();
        let first = *nodes.first().ok_or(Unknown::OutsideCluster)?;
        let translating = nodes.iter().position(|&node| Some(node) == entry).unwrap_or(0);

        let called = question.service.map(|it| Packet { destination: it.ip(), port: it.port(), ..wanted });
        let mut packet = called.unwrap_or(wanted);
        let mut from = match client {
            Place::Pod(pod) => Some(Link::Pod(pod)),
            Place::Node(_) => None,
            Place::Outside => Some(self.uplink(first, packet)),
        };
        for (place, &node) in nodes.iter().enumerate() {
            let before_dnat = packet;
            if place == translating {
                packet = Packet { destination: wanted.destination, port: wanted.port, ..packet };
            }
            let next = nodes.get(place + 1).copied();
            let to = self.exit(node, next, server, packet);
            packet = self.cross(Hop { node, from, to, before_dnat, packet });
            if let Some(next) = next {
                from = Some(self.travel(node, next, to, packet));
            }
        }
        Ok(())
    }

    fn uplink(&self, node: &str, packet: Packet) -> Link<'a> {
        let objects = self.evaluator.objects;
        let is_own =
            |&address: &_| objects.node_at(address) == Some(node) && objects.tunnel_owner(address).is_none();
        let own = [packet.destination, packet.source].into_iter().find(is_own);
        Link::Uplink(own.or_else(|| self.evaluator.node_address(node, packet.destination)))
    }

    fn exit(&self, node: &str, next: Option<&str>, server: Place<'a>, packet: Packet) -> Option<Link<'a>> {
        match (next, server) {
            (None, Place::Pod(pod)) => Some(Link::Pod(pod)),
            (None, Place::Node(_)) => None,
            _ => {
                let tunnel = next.and_then(|next| self.evaluator.tunnel(node, next, packet.destination));
                Some(tunnel.map_or_else(|| self.uplink(node, packet), Link::Tunnel))
            }
        }
    }

    /// Returns the packet as it leaves the node.
    fn cross(&mut self, mut hop: Hop<'a>) -> Packet {
        let evaluator = self.evaluator;
        let own = hop.to.and_then(|link| evaluator.address_on(hop.node, link, hop.packet.destination));
        let masqueraded = Packet { source: own.unwrap_or(hop.packet.source), ..hop.packet };
        let is_translated = hop.before_dnat != hop.packet;
        let leaves_as = match (hop.from, hop.to) {
            (None, None) => {
                self.filter(Hop { to: Some(Link::Loopback), ..hop });
                hop = Hop { from: Some(Link::Loopback), before_dnat: hop.packet, ..hop };
                hop.packet
            }
            (_, None | Some(Link::Pod(_))) => hop.packet,
            // The route gives a node's own packet the tunnel's address. One to a Service gets it only as it leaves.
            (None, Some(Link::Tunnel(_))) => {
                if !is_translated {
                    (hop.before_dnat, hop.packet) = (masqueraded, masqueraded);
                }
                masqueraded
            }
            (None, _) => hop.packet,
            (Some(Link::Pod(_)), _) => {
                let is_node_port =
                    is_translated && evaluator.objects.node_at(hop.before_dnat.destination).is_some();
                if is_node_port || evaluator.masquerades(hop.node, hop.packet) {
                    masqueraded
                } else {
                    hop.packet
                }
            }
            _ if is_translated => masqueraded,
            _ => hop.packet,
        };
        self.filter(hop);
        leaves_as
    }

    /// Checks the tunnel's own packets, if there is one, and returns the link by which the packet arrives.
    fn travel(&mut self, from: &'a str, to: &'a str, link: Option<Link<'a>>, packet: Packet) -> Link<'a> {
        let has_hosts = self.evaluator.objects.policy_objects().host_endpoints().next().is_some();
        let arrival = match link {
            Some(Link::Tunnel(tunnel)) => {
                if has_hosts {
                    self.tunnel(tunnel, from, to, packet);
                }
                Link::Tunnel(tunnel)
            }
            _ => self.uplink(to, packet),
        };
        if let Some(back) = has_hosts.then(|| self.evaluator.tunnel(to, from, packet.source)).flatten() {
            self.tunnel(back, to, from, packet);
        }
        arrival
    }

    fn tunnel(&mut self, tunnel: Tunnel, from: &'a str, to: &'a str, inner: Packet) {
        let Some(outer) = self.evaluator.outer_packet(tunnel, from, to, inner.destination) else { return };
        self.leg = Leg::Tunnel;
        let (sending, receiving) = (self.uplink(from, outer), self.uplink(to, outer));
        if !self.early(from, sending, Side::Egress, outer) && !tunnel.is_calicos() {
            self.host(from, sending, Side::Egress, Stage::Normal, outer);
        }
        if !self.early(to, receiving, Side::Ingress, outer) && !tunnel.is_calicos() {
            self.host(to, receiving, Side::Ingress, Stage::Normal, outer);
        }
        self.leg = Leg::Request;
    }

    fn filter(&mut self, hop: Hop<'a>) {
        let Hop { node, before_dnat, packet, .. } = hop;
        let accepted = hop.from.is_some_and(|from| self.early(node, from, Side::Ingress, before_dnat));
        match (hop.from, hop.to) {
            (Some(Link::Pod(pod)), None) => {
                self.pod(pod, Side::Egress, packet);
                self.endpoint_to_host(pod, node, packet);
            }
            (Some(from), None) if !accepted => {
                self.host(node, from, Side::Ingress, Stage::Normal, packet);
            }
            // Nothing is checked between a node and its own pods.
            (_, None) | (None, Some(Link::Pod(_))) => {}
            (None, Some(to)) => {
                if !self.early(node, to, Side::Egress, before_dnat) {
                    self.host(node, to, Side::Egress, Stage::Normal, packet);
                }
            }
            (Some(from), Some(to)) => {
                if !accepted {
                    self.host(node, from, Side::Ingress, Stage::Forward, packet);
                }
                for (link, side) in [(from, Side::Egress), (to, Side::Ingress)] {
                    if let Link::Pod(pod) = link {
                        self.pod(pod, side, packet);
                    }
                }
                self.host(node, to, Side::Egress, Stage::Forward, packet);
            }
        }
    }

    fn pod(&mut self, pod: &'a Pod, side: Side, packet: Packet) {
        self.checks.push(self.evaluator.check(Checkpoint::pod(pod, side), packet));
    }

    /// Where it is not set, every way of installing Calico on Kubernetes sets it to Accept.
    fn endpoint_to_host(&mut self, pod: &'a Pod, node: &str, packet: Packet) {
        let policies = self.evaluator.objects.policy_objects();
        let action = policies.felix_setting(node, |felix| felix.default_endpoint_to_host_action.as_deref());
        if let Some((_, name)) = action.filter(|(action, _)| action.eq_ignore_ascii_case("drop")) {
            let (at, decision) = (Checkpoint::pod(pod, Side::Egress), Decision::EndpointToHost(name));
            self.checks.push(Check {
                at,
                packet,
                leg: self.leg,
                result: Reach::Denied,
                decision,
                unknown: None,
            });
        }
    }

    /// Untracked and pre-DNAT policy. Says whether the packet skips the host endpoint's later stages, or may.
    fn early(&mut self, node: &'a str, link: Link<'a>, side: Side, packet: Packet) -> bool {
        let skips =
            |check: Option<Check<'_>>| check.is_some_and(|it| it.accepts() || it.result == Reach::Unknown);
        let untracked = self.host(node, link, side, Stage::Untracked, packet);
        if let Some(request) = untracked.filter(|_| self.leg == Leg::Request) {
            self.untracked_reply(request);
        }
        skips(untracked)
            || (side == Side::Ingress && skips(self.host(node, link, side, Stage::PreDnat, packet)))
    }

    /// Untracked policy also sees replies. Conntrack takes a TCP reply for invalid unless it saw the request.
    fn untracked_reply(&mut self, request: Check<'a>) {
        let Packet { proto, source, source_port, destination, port } = request.packet;
        let (source, destination, source_port, port) =
            (destination, source, Some(port), source_port.unwrap_or(0));
        let packet = Packet { proto, source, source_port, destination, port };
        let side = if request.at.side == Side::Ingress { Side::Egress } else { Side::Ingress };
        let mut reply = self.evaluator.check(Checkpoint { side, ..request.at }, packet);
        match (request.decision, reply.decision) {
            _ if reply.result != Reach::Allowed || request.accepts() == reply.accepts() => {}
            (Decision::Rule { policy, .. }, _) if request.accepts() && proto == Proto::TCP => {
                (reply.result, reply.decision) = (Reach::Denied, Decision::UntrackedRequest { policy });
            }
            _ if request.accepts() => {
                reply = self.evaluator.check(Checkpoint { side, stage: Stage::Normal, ..request.at }, packet);
            }
            (_, Decision::Rule { policy, .. }) if proto == Proto::TCP => {
                (reply.result, reply.unknown) = (Reach::Unknown, Some(Unknown::UntrackedReply(policy)));
            }
            _ => {}
        }
        self.checks.push(Check { leg: Leg::Reply, ..reply });
    }

    /// None where the link has no host endpoint, or that has no policy of this stage.
    fn host(
        &mut self,
        node: &str,
        link: Link<'a>,
        side: Side,
        stage: Stage,
        packet: Packet,
    ) -> Option<Check<'a>> {
        let evaluator = self.evaluator;
        let mut on_node = evaluator.objects.policy_objects().host_endpoints_on(node);
        let wildcard = on_node.find(|host| host.is_wildcard());
        let has_policies = |host: &&'a HostEndpoint| {
            let selected = evaluator.selected(Subject::Host(host), evaluator.dialects[0]);
            selected.iter().any(|it| stage.includes(it.policy))
        };
        let named = evaluator.named_host_endpoint(node, link);
        let host = match stage {
            Stage::Untracked => named.filter(has_policies),
            Stage::PreDnat => named.filter(has_policies).or(wildcard.filter(has_policies)),
            Stage::Forward => named.or(wildcard).filter(has_policies),
            Stage::Normal => named.or(wildcard),
        };
        let at = Checkpoint { subject: Subject::Host(host?), side, stage };
        let check = Check { leg: self.leg, ..evaluator.check(at, packet) };
        self.checks.push(check);
        Some(check)
    }
}
