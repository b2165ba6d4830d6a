//! The attributes that flows are compared by: header fields before and after NAT, the path, and the time.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use pnet::ipv4::Ipv4Packet;
use pnet::ipv6::Ipv6Packet;
use serde::Serialize;

use crate::diagnose::FlowReport;
use crate::path::{Direction, Flow, Step};

/// Where several fields separate the flows equally well, the first in this order is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    Family,
    Protocol,
    Backend,
    SourceAddress,
    DestinationAddress,
    DestinationPort,
    ClientNode,
    ServerNode,
    SourceAddressAfterNat,
    DestinationAddressAfterNat,
    DestinationPortAfterNat,
    TunnelSource,
    TunnelDestination,
    Device,
    Dscp,
    Ttl,
    DontFragment,
    LargestRequest,
    LargestReply,
    StartTime,
    SourcePort,
    SourcePortAfterNat,
    TunnelSourcePort,
    ReplyTunnelSourcePort,
}

impl Field {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Family => "IP version",
            Self::Protocol => "protocol",
            Self::Backend => "backend",
            Self::SourceAddress => "source address",
            Self::DestinationAddress => "destination address",
            Self::DestinationPort => "destination port",
            Self::ClientNode => "client node",
            Self::ServerNode => "server node",
            Self::SourceAddressAfterNat => "source address after NAT",
            Self::DestinationAddressAfterNat => "destination address after NAT",
            Self::DestinationPortAfterNat => "destination port after NAT",
            Self::TunnelSource => "tunnel source address",
            Self::TunnelDestination => "tunnel destination address",
            Self::Device => "device",
            Self::Dscp => "DSCP",
            Self::Ttl => "TTL",
            Self::DontFragment => "don't-fragment bit",
            Self::LargestRequest => "request size",
            Self::LargestReply => "reply size",
            Self::StartTime => "start time",
            Self::SourcePort => "source port",
            Self::SourcePortAfterNat => "source port after NAT",
            Self::TunnelSourcePort => "tunnel source port",
            Self::ReplyTunnelSourcePort => "tunnel source port of the reply",
        }
    }

    pub(super) fn is_size(self) -> bool {
        matches!(self, Self::LargestRequest | Self::LargestReply)
    }

    pub(super) fn is_source_port(self) -> bool {
        matches!(
            self,
            Self::SourcePort
                | Self::SourcePortAfterNat
                | Self::TunnelSourcePort
                | Self::ReplyTunnelSourcePort
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum Value {
    Number(u32),
    Address(IpAddr),
    Endpoint(SocketAddr),
    Time(Timestamp),
    Name(Box<str>),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Address(address) => address.fmt(f),
            Self::Endpoint(endpoint) => endpoint.fmt(f),
            Self::Time(time) => time.strftime("%H:%M:%S%.1f").fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// The header fields of a flow that its report shows nowhere else.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeaderFields(pub(super) Vec<(Field, u32)>);

impl HeaderFields {
    pub(in crate::diagnose) fn of(flow: &Flow<'_>) -> Self {
        let steps = |direction| {
            flow.steps.iter().filter(move |step| step.direction == direction && step.packet.error().is_none())
        };
        let first = steps(Direction::Request).next();
        let largest =
            |direction| steps(direction).map(|step| step.packet.wire_size(step.event.gso_size)).max();
        let tunnel_port = |direction| {
            let vxlan = steps(direction).find_map(|step| step.packet.tunnel.filter(|it| it.vni.is_some()));
            vxlan.map(|tunnel| u32::from(tunnel.outer.sport))
        };
        let fields = [
            (Field::Dscp, first.and_then(dscp).map(u32::from)),
            (Field::Ttl, first.map(|step| step.packet.ttl.into())),
            (Field::DontFragment, first.map(|step| step.packet.dont_fragment.into())),
            (Field::LargestRequest, largest(Direction::Request)),
            (Field::LargestReply, largest(Direction::Reply)),
            (Field::TunnelSourcePort, tunnel_port(Direction::Request)),
            (Field::ReplyTunnelSourcePort, tunnel_port(Direction::Reply)),
        ];
        Self(fields.into_iter().filter_map(|(field, value)| Some((field, value?))).collect())
    }
}

fn dscp(step: &Step) -> Option<u8> {
    let inner = step.event.headers.get(step.packet.tunnel.map_or(0, |tunnel| tunnel.overhead.into())..)?;
    match step.packet.tuple.src {
        IpAddr::V4(_) => Ipv4Packet::new(inner).map(|ip| ip.get_dscp()),
        IpAddr::V6(_) => Ipv6Packet::new(inner).map(|ip| ip.get_traffic_class() >> 2),
    }
}

/// A field can have several values, in the order of the request's path: one for each NAT, tunnel or device.
#[derive(Debug, Default)]
pub(super) struct Attributes(Vec<(Field, Value)>);

impl Attributes {
    pub fn of(flow: &FlowReport) -> Self {
        let mut all = Self::default();
        all.add_original(flow);
        all.add_translations(flow);
        all.add_path(flow);
        flow.headers.0.iter().for_each(|&(field, number)| all.add(field, Value::Number(number)));
        all.0.shrink_to_fit();
        all
    }

    pub fn values(&self, field: Field) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |(own, _)| *own == field).map(|(_, value)| value)
    }

    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.0.iter().map(|&(field, _)| field)
    }

    fn add(&mut self, field: Field, value: Value) {
        if self.values(field).all(|known| *known != value) {
            self.0.push((field, value));
        }
    }

    fn add_original(&mut self, flow: &FlowReport) {
        self.add(Field::Family, Value::Number(if flow.src.is_ipv4() { 4 } else { 6 }));
        self.add(Field::Protocol, Value::Name(flow.proto.as_str().into()));
        self.add(Field::SourceAddress, Value::Address(flow.src));
        self.add(Field::DestinationAddress, Value::Address(flow.dst));
        self.add(Field::StartTime, Value::Time(flow.first_seen));
        if let Some((sport, dport)) = flow.sport.zip(flow.dport) {
            self.add(Field::SourcePort, Value::Number(sport.into()));
            self.add(Field::DestinationPort, Value::Number(dport.into()));
        }
    }

    /// Only what NAT changed. A packet that was dropped before a NAT must not differ for that reason.
    fn add_translations(&mut self, flow: &FlowReport) {
        let server = &flow.server;
        if server.address != flow.dst {
            let with_port = server.port.map(|port| Value::Endpoint(SocketAddr::new(server.address, port)));
            self.add(Field::Backend, with_port.unwrap_or(Value::Address(server.address)));
        }
        for tuple in &flow.tuples {
            if tuple.src != flow.src {
                self.add(Field::SourceAddressAfterNat, Value::Address(tuple.src));
            }
            if flow.sport.is_some_and(|sport| (tuple.src, tuple.sport) != (flow.src, sport)) {
                self.add(Field::SourcePortAfterNat, Value::Number(tuple.sport.into()));
            }
            if tuple.dst != flow.dst {
                self.add(Field::DestinationAddressAfterNat, Value::Address(tuple.dst));
            }
            if flow.dport.is_some_and(|dport| (tuple.dst, tuple.dport) != (flow.dst, dport)) {
                self.add(Field::DestinationPortAfterNat, Value::Number(tuple.dport.into()));
            }
        }
    }

    fn add_path(&mut self, flow: &FlowReport) {
        for (field, party) in [(Field::ClientNode, &flow.client), (Field::ServerNode, &flow.server)] {
            party.node.iter().for_each(|node| self.add(field, Value::Name(node.as_str().into())));
        }
        let requests = flow.hops.iter().filter(|hop| hop.direction == Direction::Request);
        for hop in requests.filter(|hop| hop.event.is_move()) {
            if let Some(tunnel) = &hop.tunnel {
                self.add(Field::TunnelSource, Value::Address(tunnel.src));
                self.add(Field::TunnelDestination, Value::Address(tunnel.dst));
            }
            if let (Some(device), None) = (&hop.device, &hop.pod) {
                self.add(Field::Device, Value::Name(format!("{device} on {}", hop.node).into()));
            }
        }
    }
}
