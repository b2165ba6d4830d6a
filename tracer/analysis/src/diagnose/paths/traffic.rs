//! What a network between two nodes can tell a flow's packets by.

use std::net::IpAddr;

use podpath_recording::Proto;

use crate::path::{Flow, Step};

/// What the packets travel in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Carrier {
    Plain,
    /// With the protocol and the destination port of the outer packet, and whether that is IPv6.
    Tunnel(Proto, u16, bool),
    WireGuard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Feature {
    LaterFragment,
    /// Whether the source address is a pod's, and no node's.
    PodSource(bool),
    /// The protocol, and the server's port.
    Port(Proto, u16),
    Source(IpAddr),
    Destination(IpAddr),
}

/// One direction of a flow as it leaves a node, after that node's NAT.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub carrier: Carrier,
    features: [Feature; 4],
}

impl Traffic {
    pub fn of(flow: &Flow<'_>, sent: &Step) -> Self {
        let (node, tuple) = (flow.node(sent.node), sent.packet.tuple);
        let is_wireguard =
            node.device(&sent.event).is_some_and(|link| link.kind.as_deref() == Some("wireguard"));
        let carrier = match sent.packet.tunnel {
            Some(tunnel) => {
                Carrier::Tunnel(tunnel.outer.proto, tunnel.outer.dport, tunnel.outer.dst.is_ipv6())
            }
            None if is_wireguard => Carrier::WireGuard,
            None => Carrier::Plain,
        };
        let server =
            if sent.direction == crate::path::Direction::Request { tuple.dport } else { tuple.sport };
        let features = [
            Feature::PodSource(node.netns_of(tuple.src).is_some_and(|netns| netns != node.netns)),
            Feature::Port(tuple.proto, if tuple.proto.has_ports() { server } else { 0 }),
            Feature::Source(tuple.src),
            Feature::Destination(tuple.dst),
        ];
        Self { carrier, features }
    }

    /// The widest first. Nothing on the way can see into WireGuard.
    pub fn features(&self) -> impl Iterator<Item = Feature> {
        self.features.into_iter().filter(|_| self.carrier != Carrier::WireGuard)
    }
}
