//! What a rule does, in one form for all backends: operations that run from left to right until a match fails
//! or a verdict is given. Operations that can't affect the walk, such as logs and counters, are left out.

use std::borrow::Cow;

use super::RejectWith;
use super::bits::Span;
use super::model::{ChainId, SetId};

#[derive(Clone, Debug)]
pub enum Op {
    Match(Match),
    Set(Register, Expr),
    Notrack,
    Verdict(Verdict),
    /// Follows a [`Match::Member`] of the same key and map, which handles a miss.
    VerdictMap(Box<[Expr]>, SetId),
    /// The hook says which side is translated.
    Nat(Box<NatTo>),
    /// Hands the packet to a program outside the kernel, which gives the verdict.
    Queue,
    /// It may do anything. The text is a clause that says what it is.
    Opaque(Cow<'static, str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Reject(RejectWith),
    Continue,
    Return,
    Jump(ChainId),
    Goto(ChainId),
}

impl Verdict {
    pub fn target(self) -> Option<ChainId> {
        match self {
            Self::Jump(chain) | Self::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Match {
    /// The value is in one of the spans.
    Within(Expr, Box<[Span]>),
    Member(Box<[Expr]>, SetId),
    /// The set's name, and the side of the packet for each of its dimensions.
    IpSet(Box<str>, Box<[Side]>),
    Not(Box<Match>),
    Any(Box<[Match]>),
    All(Box<[Match]>),
    /// Replay can't decide it. The text is a clause that says why.
    Unknown(Cow<'static, str>),
}

impl Match {
    pub fn within(value: impl Into<Expr>, span: Span) -> Self {
        Self::Within(value.into(), Box::new([span]))
    }

    pub fn equals(value: impl Into<Expr>, wanted: impl Into<u128>) -> Self {
        Self::within(value, Span::one(wanted))
    }

    pub fn masked(value: impl Into<Expr>, mask: impl Into<u128>, wanted: impl Into<u128>) -> Self {
        Self::equals(value.into().with(Operator::And, mask), wanted)
    }

    pub fn any_bit(value: impl Into<Expr>, mask: impl Into<u128>) -> Self {
        Self::masked(value, mask, 0u8).negated_if(true)
    }

    pub fn constant(holds: bool) -> Self {
        if holds { Self::All(Box::new([])) } else { Self::Any(Box::new([])) }
    }

    /// The packet has a conntrack entry.
    pub fn tracked() -> Self {
        Self::any_bit(Field::CtState, ct_state::NEW | ct_state::ESTABLISHED | ct_state::RELATED)
    }

    /// A test of fragments or extension headers, which an ordinary packet fails.
    pub fn unusual() -> Self {
        Self::equals(Field::Unusual, 0u8).negated_if(true)
    }

    pub fn negated_if(self, negated: bool) -> Self {
        if negated { Self::Not(Box::new(self)) } else { self }
    }
}

#[derive(Clone, Debug)]
pub enum Expr {
    Field(Field),
    Const(u128),
    Binary(Operator, Box<(Expr, Expr)>),
    /// Left for a positive count.
    Shift(Box<Expr>, i8),
    /// One value of the span, picked by chance or by a hash.
    Choice(Span),
    /// Follows a [`Match::Member`] of the same key and map.
    Mapped(Box<[Expr]>, SetId),
    /// The text is a clause that says why.
    Unknown(Cow<'static, str>),
}

impl Expr {
    pub fn combine(self, operator: Operator, other: Self) -> Self {
        Self::Binary(operator, Box::new((self, other)))
    }

    pub fn with(self, operator: Operator, constant: impl Into<u128>) -> Self {
        self.combine(operator, Self::Const(constant.into()))
    }
}

impl From<Field> for Expr {
    fn from(field: Field) -> Self {
        Self::Field(field)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Input,
    Output,
}

/// A fact about the packet. Where it exists only for some packets, the parser puts that test first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Address(Side),
    Port(Side),
    Proto,
    /// 4 or 6.
    IpVersion,
    TcpFlags,
    IcmpType,
    IcmpCode,
    Length,
    Ttl,
    Tos,
    Mark,
    Device(Device),
    /// Zero for a packet that is no fragment and has no IPv6 extension header.
    Unusual,
    /// One of [`packet_type`].
    PacketType,
    /// 1 if the packet came through a bridge.
    Bridged,
    /// One of [`ct_state`].
    CtState,
    /// Some of [`ct_status`]; none without an entry.
    CtStatus,
    CtMark,
    /// 1 in the reply direction.
    CtDirection,
    CtAddress {
        reply: bool,
        side: Side,
    },
    CtPort {
        reply: bool,
        side: Side,
    },
    /// One of [`address_type`]. With a device, only that device's addresses are local.
    AddressType(Side, Option<Device>),
    /// The device that the address is routed by, or none. With `only`, a route by another device is none.
    RouteDevice {
        side: Side,
        only: Option<Device>,
        by_mark: bool,
    },
}

/// What a rule can write, NAT aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    Mark,
    CtMark,
    Ttl,
    Tos,
    Address(Side),
    Port(Side),
}

/// What an address and port become. A span of several values leaves the choice to the kernel.
#[derive(Clone, Debug)]
pub enum NatTo {
    Fixed {
        address: Option<Span>,
        port: Option<Span>,
    },
    /// Masquerade or redirect: an address of the node's own.
    Own {
        port: Option<Span>,
    },
    /// The network part is replaced.
    Prefix(Span),
    /// The element's data is an address, then perhaps a port. Follows a [`Match::Member`] of the same key and map.
    Mapped {
        key: Box<[Expr]>,
        map: SetId,
        port: Option<Span>,
    },
}

pub mod ct_state {
    pub const INVALID: u32 = 1;
    pub const ESTABLISHED: u32 = 2;
    pub const RELATED: u32 = 4;
    pub const NEW: u32 = 8;
    pub const UNTRACKED: u32 = 64;
}

/// The kernel's `IPS_*` bits.
pub mod ct_status {
    pub const EXPECTED: u32 = 1;
    pub const SEEN_REPLY: u32 = 2;
    pub const ASSURED: u32 = 4;
    pub const CONFIRMED: u32 = 8;
    pub const SNAT: u32 = 16;
    pub const DNAT: u32 = 32;
    pub const SNAT_DONE: u32 = 128;
    pub const DNAT_DONE: u32 = 256;
    pub const DYING: u32 = 512;
}

/// The kernel's `RTN_*` numbers.
pub mod address_type {
    pub const UNICAST: u32 = 1;
    pub const LOCAL: u32 = 2;
    pub const BROADCAST: u32 = 3;
    pub const ANYCAST: u32 = 4;
    pub const MULTICAST: u32 = 5;
    pub const BLACKHOLE: u32 = 6;
    pub const UNREACHABLE: u32 = 7;
    pub const PROHIBIT: u32 = 8;
}

pub mod packet_type {
    pub const HOST: u32 = 0;
    pub const BROADCAST: u32 = 1;
    pub const MULTICAST: u32 = 2;
    pub const OTHER: u32 = 3;
}
