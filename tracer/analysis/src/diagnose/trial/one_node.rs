//! The trial where only one node is known, and the packet is a question: `explain` and `doctor`.

use super::namespace::{Namespace, Surroundings};
use super::{Changes, End, Model, Run, try_fix};
use crate::kubernetes::Objects;
use crate::path::{Direction, TcpFlags};
use crate::{Finding, Location};
use podpath_netfilter::{Query, Ruleset, SeenPacket, Tracking, Way};
use podpath_recording::{CtState, Proto, Tuple};

pub struct OneNode<'a> {
    pub node: Option<&'a str>,
    pub ruleset: &'a Ruleset,
    pub objects: &'a Objects,
    /// The packets that the fix is for. It must let all of them through.
    pub packets: &'a [Query<'a>],
    pub is_tunnel: bool,
}

impl OneNode<'_> {
    pub fn try_fix(&self, finding: &mut Finding) {
        try_fix(self, finding);
    }

    fn exchange(&self, namespace: &Namespace<'_>, request: &Query<'_>) -> Result<(), End> {
        let around = Surroundings {
            objects: self.objects,
            owner: &|_| None,
            client: request.tuple,
            direction: Direction::Request,
            is_tunnel: self.is_tunnel,
        };
        let sent = namespace.filter(request, around)?.packet;
        match self.reply(request, &sent) {
            Some(reply) => {
                namespace.filter(&reply, Surroundings { direction: Direction::Reply, ..around }).map(drop)
            }
            None => Ok(()),
        }
    }

    /// None where the packet opens no connection, or it is not known who gets it.
    fn reply<'q>(&self, request: &Query<'q>, sent: &'q SeenPacket) -> Option<Query<'q>> {
        let is_delivered_here = request.host.is_some_and(|host| host.is_local(sent.tuple.dst));
        let way = match request.way {
            Way::FromNode => Way::ToNode,
            Way::ToNode | Way::Received
                if sent.output.is_none() && (request.way == Way::ToNode || is_delivered_here) =>
            {
                Way::FromNode
            }
            Way::ToNode | Way::Received | Way::Forwarded => Way::Forwarded,
            Way::Loopback => return None,
        };
        // A tunnel has no replies: each end sends to the same port.
        let (tuple, tracking) = match self.is_tunnel {
            true => (Tuple { src: sent.tuple.dst, dst: sent.tuple.src, ..sent.tuple }, request.tracking),
            false => (sent.tuple.reversed(), Tracking::established(request.tuple, sent.tuple, true)),
        };
        let reply = Query {
            input: sent.output.as_deref(),
            output: sent.input.as_deref(),
            tcp_flags: (tuple.proto == Proto::TCP).then_some(TcpFlags::SYN | TcpFlags::ACK),
            icmp: request.icmp.map(|_| (if tuple.dst.is_ipv6() { 129 } else { 0 }, 0)),
            tracking,
            host: request.host,
            symmetric: true,
            ..Query::new(tuple, way)
        };
        (request.tracking == Tracking::State(CtState::New) && sent.addresses_known).then_some(reply)
    }
}

impl Model for OneNode<'_> {
    fn send(&self, changes: &Changes) -> Run {
        let location = Location::Node { node: self.node.map(str::to_owned) };
        let changes: Vec<_> = changes.iter().map(|(_, change)| change).collect();
        let host = self.packets.first().and_then(|packet| packet.host);
        let Some(namespace) = Namespace::new(location, self.ruleset, host, &changes) else {
            return Run { end: Err(End::Unsure(Vec::new())), admits_stranger: false };
        };
        Run {
            end: self.packets.iter().try_for_each(|packet| self.exchange(&namespace, packet)),
            admits_stranger: self.packets.iter().any(|packet| namespace.admits_stranger(packet)),
        }
    }

    fn shows_fault(&self, end: &End) -> bool {
        matches!(end, End::Blocked(_))
    }
}
