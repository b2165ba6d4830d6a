//! nft's data types, and how a constant of each is written.

use super::scan::{Tokens, unquoted};
use crate::bits::{Span, name_value};
use crate::op::ct_status;
use crate::parse::values::{self, Names, number, number_or};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Address,
    Port,
    /// A number of 32 bits.
    Word,
    Device,
    Named(Names),
    /// A bare list of these means any of them.
    Flags(Names),
    /// Only whether it is zero matters.
    Presence,
    /// Its values are not modelled, so nothing that has this type is ever known.
    Opaque,
}

pub const IP_VERSIONS: Kind = Kind::Named(&[
    ("ipv4", 4),
    ("ipv6", 6),
    ("ip", 4),
    ("ip6", 6),
    ("2", 4),
    ("10", 6),
    ("0x0800", 4),
    ("0x86dd", 6),
    ("arp", 0),
    ("8021q", 0),
    ("8021ad", 0),
    ("vlan", 0),
]);
pub const CT_DIRECTIONS: Kind = Kind::Named(&[("original", 0), ("reply", 1)]);
pub const CT_STATUSES: Kind = Kind::Flags(&[
    ("expected", ct_status::EXPECTED),
    ("seen-reply", ct_status::SEEN_REPLY),
    ("assured", ct_status::ASSURED),
    ("confirmed", ct_status::CONFIRMED),
    ("snat", ct_status::SNAT),
    ("dnat", ct_status::DNAT),
    ("dying", ct_status::DYING),
]);

impl Kind {
    /// By its name in a set's `type`.
    pub fn of_type(name: &str) -> Option<Self> {
        Some(match name {
            "ipv4_addr" | "ipv6_addr" => Self::Address,
            "inet_service" => Self::Port,
            "mark" => Self::Word,
            "ifname" | "iface_index" => Self::Device,
            "inet_proto" => Self::Named(values::PROTOCOLS),
            "nf_proto" | "ether_type" => IP_VERSIONS,
            "icmp_type" => Self::Named(values::ICMP_TYPES),
            "icmpv6_type" => Self::Named(values::ICMPV6_TYPES),
            "icmp_code" => Self::Named(values::ICMP_CODES),
            "icmpv6_code" => Self::Named(values::ICMPV6_CODES),
            "dscp" => Self::Named(values::DSCP_CLASSES),
            "pkt_type" => Self::Named(values::PACKET_TYPES),
            "fib_addrtype" => Self::Named(values::ADDRESS_TYPES),
            "ct_dir" => CT_DIRECTIONS,
            "ct_state" => Self::Flags(values::CT_STATES),
            "ct_status" => CT_STATUSES,
            "tcp_flag" => Self::Flags(values::TCP_FLAGS),
            "ether_addr" | "uid" | "gid" | "ct_label" | "devgroup" | "realm" | "classid" | "iface_type" => {
                Self::Opaque
            }
            _ => return None,
        })
    }

    /// One constant, or several joined by `|`. The outer `None`: there is none. The inner: it is not understood.
    pub fn constant(self, tokens: &mut Tokens<'_>) -> Option<Option<Span>> {
        let bracketed = tokens.eat("(");
        let mut span = self.word(tokens.take().filter(|token| !matches!(*token, "{" | "}" | "," | ")"))?);
        while (bracketed || matches!(self, Self::Flags(_))) && tokens.eat("|") {
            let other = self.word(tokens.take()?);
            span = span.zip(other).map(|(a, b)| Span::one(a.low | b.low));
        }
        if bracketed {
            tokens.expect(")")?;
        }
        Some(span)
    }

    /// As `constant`, but a list with commas, as flags are written, is all of them together.
    pub fn list(self, tokens: &mut Tokens<'_>) -> Option<Option<Span>> {
        let mut span = self.constant(tokens)?;
        while tokens.eat(",") {
            let other = self.constant(tokens)?.filter(|_| matches!(self, Self::Flags(_) | Self::Opaque));
            span = span.zip(other).map(|(a, b)| Span::one(a.low | b.low));
        }
        Some(span)
    }

    fn word(self, token: &str) -> Option<Span> {
        let word = unquoted(token);
        let numbers = |one: fn(&str) -> Option<u128>, bits| match word.split_once('/') {
            Some((value, length)) => values::prefix(one(value)?, length.parse().ok()?, bits),
            None => values::range(word, '-', one),
        };
        match self {
            _ if token.starts_with('$') => None,
            Self::Opaque => Some(Span::one(0u8)),
            Self::Device | Self::Presence if matches!(token, "missing" | "0") => Some(Span::one(0u8)),
            Self::Device | Self::Presence if matches!(token, "exists" | "1") => {
                Some(Span::new(1u8, u128::MAX))
            }
            Self::Presence => None,
            Self::Device => Some(match (word.strip_suffix("\\*"), word.strip_suffix('*')) {
                (Some(start), _) => Span::one(name_value(&format!("{start}*"))),
                (None, Some(start)) => Span::names_from(start),
                (None, None) => Span::one(name_value(word)),
            }),
            Self::Address => values::addresses(word),
            Self::Port => numbers(values::port, 16),
            Self::Word => numbers(number, 32),
            // Its numbers are the kernel's, and not the versions that stand for them here.
            Self::Named(names) if self == IP_VERSIONS => values::named(names, word).map(Span::one),
            Self::Named(names) | Self::Flags(names) => {
                values::range(word, '-', |word| number_or(names, word))
            }
        }
    }
}
