//! What an ICMP or ICMPv6 error says.

use std::fmt;
use std::net::IpAddr;

use serde::Serialize;

use podpath_recording::{Proto, Tuple};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct IcmpError {
    pub from: IpAddr,
    pub to: IpAddr,
    pub icmp_type: u8,
    pub code: u8,
    /// Means something only with [`IcmpErrorKind::TooBig`].
    pub mtu: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quoted_seq: Option<u32>,
    /// It answers the tunnel packet around the flow's, so it is for the node and never reaches the client.
    pub about_tunnel: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpErrorKind {
    NoRoute,
    HostUnreachable,
    ProtocolUnreachable,
    PortUnreachable,
    Prohibited,
    TooBig,
    TtlExceeded,
    ReassemblyTimeout,
    Other,
}

impl IcmpError {
    pub fn kind(&self) -> IcmpErrorKind {
        match (self.from.is_ipv6(), self.icmp_type, self.code) {
            (false, 3, 0 | 6) | (true, 1, 0) => IcmpErrorKind::NoRoute,
            (false, 3, 1 | 7) | (true, 1, 3) => IcmpErrorKind::HostUnreachable,
            (false, 3, 2) | (true, 4, 1) => IcmpErrorKind::ProtocolUnreachable,
            (false, 3, 3) | (true, 1, 4) => IcmpErrorKind::PortUnreachable,
            (false, 3, 9 | 10 | 13) | (true, 1, 1 | 5 | 6) => IcmpErrorKind::Prohibited,
            (false, 3, 4) | (true, 2, _) => IcmpErrorKind::TooBig,
            (false, 11, 0) | (true, 3, 0) => IcmpErrorKind::TtlExceeded,
            (false, 11, 1) | (true, 3, 1) => IcmpErrorKind::ReassemblyTimeout,
            _ => IcmpErrorKind::Other,
        }
    }

    pub fn tuple(&self) -> Tuple {
        let proto = if self.from.is_ipv6() { Proto::ICMPV6 } else { Proto::ICMP };
        Tuple { proto, src: self.from, sport: 0, dst: self.to, dport: 0 }
    }
}

impl fmt::Display for IcmpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ICMP ")?;
        match self.kind() {
            IcmpErrorKind::NoRoute => f.write_str("network unreachable"),
            IcmpErrorKind::HostUnreachable => f.write_str("host unreachable"),
            IcmpErrorKind::ProtocolUnreachable => f.write_str("protocol unreachable"),
            IcmpErrorKind::PortUnreachable => f.write_str("port unreachable"),
            IcmpErrorKind::Prohibited => f.write_str("administratively prohibited"),
            IcmpErrorKind::TooBig => write!(f, "too big (MTU {})", self.mtu),
            IcmpErrorKind::TtlExceeded => f.write_str("time exceeded"),
            IcmpErrorKind::ReassemblyTimeout => f.write_str("reassembly timeout"),
            IcmpErrorKind::Other => write!(f, "type {} code {}", self.icmp_type, self.code),
        }
    }
}
