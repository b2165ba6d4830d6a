//! What a trace was told to watch. A packet's absence from a recording means something only where this
//! filter matches the packet.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Proto, Tuple};

/// Entries of one list are alternatives. Every list that is not empty must hold, for the packet or its reverse.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub to: Vec<Target>,
    pub from: Vec<IpNet>,
    /// The source or the destination port.
    pub ports: Vec<u16>,
    /// [`Proto::ICMP`] stands for ICMPv6 too.
    pub protos: Vec<Proto>,
    /// The UDP ports that the probes looked into for VXLAN.
    pub vxlan_ports: Vec<u16>,
}

/// One alternative for the destination. What is absent matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    pub net: Option<IpNet>,
    pub port: Option<u16>,
    pub proto: Option<Proto>,
}

impl Filter {
    pub fn matches(&self, tuple: Tuple) -> bool {
        self.matches_forward(tuple) || self.matches_forward(tuple.reversed())
    }

    /// Whether the tuple matches with its source as the client.
    pub fn matches_forward(&self, tuple: Tuple) -> bool {
        let proto = if tuple.proto.is_icmp() { Proto::ICMP } else { tuple.proto };
        let is_port = |wanted: u16, port: u16| tuple.proto.has_ports() && wanted == port;
        let within = |net: &IpNet, address: IpAddr| net.contains(&address);
        any(&self.to, |target| {
            target.net.is_none_or(|net| within(&net, tuple.dst))
                && target.port.is_none_or(|port| is_port(port, tuple.dport))
                && target.proto.is_none_or(|wanted| wanted == proto)
        }) && any(&self.from, |net| within(net, tuple.src))
            && any(&self.ports, |&port| is_port(port, tuple.dport) || is_port(port, tuple.sport))
            && any(&self.protos, |&wanted| wanted == proto)
    }
}

fn any<T>(alternatives: &[T], holds: impl Fn(&T) -> bool) -> bool {
    alternatives.is_empty() || alternatives.iter().any(holds)
}
