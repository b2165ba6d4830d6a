//! Events. postcard names no field, so these types' fields and variants may never be added to, removed or reordered.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{IfIndex, Mark, NetnsId, SiteId, Time};

/// The stored form of [`crate::Event`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Time,
    pub kind: EventKind,
    pub netns: NetnsId,
    pub device: Option<IfIndex>,
    pub input_device: Option<IfIndex>,
    pub route_device: Option<IfIndex>,
    pub mark: Mark,
    pub length: u32,
    pub gso_size: u16,
    pub conntrack: Option<Conntrack>,
    pub untracked: bool,
    pub skipped: u32,
    pub headers: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Receive,
    Transmit,
    /// The kernel called `kfree_skb` on the packet. That happens in healthy connections too.
    Drop(SiteId),
    HookEntry(Hook),
    HookVerdict(Hook, HookVerdict),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prerouting => "PREROUTING",
            Self::Input => "INPUT",
            Self::Forward => "FORWARD",
            Self::Output => "OUTPUT",
            Self::Postrouting => "POSTROUTING",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookVerdict {
    Accept,
    Drop,
    /// Queued to userspace, or kept by a hook function, as fragments are.
    Stolen,
}

/// The conntrack entry that the packet carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conntrack {
    pub state: CtState,
    /// The packet travels in the entry's reply direction.
    pub is_reply: bool,
    /// The kernel's `IPS_*` bits.
    pub status: u32,
    pub original: Tuple,
    pub reply: Tuple,
}

impl Conntrack {
    pub fn translates(&self) -> bool {
        self.original != self.reply.reversed()
    }

    /// Whether a packet with this tuple, at any stage of NAT, goes in the entry's original direction. None where
    /// the entry is not that packet's, but for instance its tunnel's.
    pub fn direction_of(&self, tuple: Tuple) -> Option<bool> {
        let (before, after) = (self.original, self.reply.reversed());
        let fits = |tuple: Tuple| {
            tuple.proto == before.proto
                && (tuple.source() == before.source() || tuple.source() == after.source())
                && (tuple.destination() == before.destination() || tuple.destination() == after.destination())
        };
        if fits(tuple) { Some(true) } else { fits(tuple.reversed()).then_some(false) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CtState {
    New,
    Established,
    Related,
}

/// Addresses, ports and protocol. An ICMP echo has its id as both ports; other portless packets have 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tuple {
    pub proto: Proto,
    pub src: IpAddr,
    pub sport: u16,
    pub dst: IpAddr,
    pub dport: u16,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { proto: self.proto, src: self.dst, sport: self.dport, dst: self.src, dport: self.sport }
    }

    pub fn source(&self) -> SocketAddr {
        SocketAddr::new(self.src, self.sport)
    }

    pub fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.dst, self.dport)
    }
}

/// An IP protocol number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Proto(pub u8);

impl Proto {
    pub const ICMP: Self = Self(1);
    pub const IPIP: Self = Self(4);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const IPV6: Self = Self(41);
    pub const ICMPV6: Self = Self(58);
    pub const SCTP: Self = Self(132);

    pub fn has_ports(self) -> bool {
        matches!(self, Self::TCP | Self::UDP | Self::SCTP)
    }

    pub fn is_icmp(self) -> bool {
        matches!(self, Self::ICMP | Self::ICMPV6)
    }
}

impl fmt::Display for Proto {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ICMP | Self::ICMPV6 => f.write_str("icmp"),
            Self::IPIP => f.write_str("ipip"),
            Self::TCP => f.write_str("tcp"),
            Self::UDP => f.write_str("udp"),
            Self::SCTP => f.write_str("sctp"),
            Self(number) => write!(f, "{number}"),
        }
    }
}
