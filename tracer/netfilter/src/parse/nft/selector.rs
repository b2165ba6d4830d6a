//! What an nft rule can look at: headers, `meta`, `ct`, `fib` and the number generators. One that podpath does
//! not model still has its words taken, and an unknown value.

use super::kind::{CT_DIRECTIONS, CT_STATUSES, IP_VERSIONS, Kind};
use super::scan::Tokens;
use crate::bits::Span;
use crate::op::{Device, Expr, Field, Match, Operator, Side, ct_status};
use crate::parse::lines::excerpt;
use crate::parse::values::{self, number};

pub struct Selector {
    pub value: Expr,
    pub kind: Kind,
    /// The rule ends, without a match, for a packet that doesn't have the thing at all.
    pub needs: Vec<Match>,
}

/// The `meta` keys that nft also takes without that word.
const BARE_META: [&str; 16] = [
    "mark",
    "iif",
    "iifname",
    "iiftype",
    "iifgroup",
    "oif",
    "oifname",
    "oiftype",
    "oifgroup",
    "skuid",
    "skgid",
    "pkttype",
    "nftrace",
    "cpu",
    "cgroup",
    "rtclassid",
];

type Known = (Expr, Kind);

fn known(field: Field, kind: Kind) -> Option<Known> {
    Some((field.into(), kind))
}

/// `None`, with the tokens anywhere, where no selector comes next.
pub fn selector(tokens: &mut Tokens<'_>) -> Option<Selector> {
    let start = *tokens;
    let mut needs = Vec::new();
    let first = tokens.take()?;
    let found = match first {
        "meta" => meta(tokens.take()?),
        _ if BARE_META.contains(&first) => meta(first),
        "ip" | "ip6" => {
            needs.push(Match::equals(Field::IpVersion, if first == "ip" { 4u8 } else { 6 }));
            network_header(first, tokens)?
        }
        "th" => port(tokens.take()?),
        "tcp" | "udp" | "udplite" | "sctp" | "dccp" | "icmp" | "icmpv6" | "igmp" | "gre" | "esp" | "ah"
        | "comp" => {
            needs.push(Match::equals(Field::Proto, values::named(values::PROTOCOLS, first)?));
            transport_header(first, tokens)?
        }
        "ct" => conntrack(tokens, &mut needs)?,
        "fib" => fib(tokens)?,
        "numgen" | "jhash" | "symhash" => choice(tokens)?,
        "exthdr" => tokens.take().map(|_| known(Field::Unusual, Kind::Presence))?,
        "ether" => (tokens.take()? == "type").then(|| (Field::IpVersion.into(), IP_VERSIONS)),
        "rt" | "frag" | "hbh" | "dst" | "srh" | "mh" | "rt0" | "rt2" => {
            tokens.eat_any(&["ip", "ip6"]);
            if !matches!(tokens.take()?, "classid" | "nexthop" | "mtu" | "ipsec") {
                needs.push(Match::unusual());
            }
            None
        }
        "socket" | "vlan" | "arp" | "osf" => tokens.take().map(|_| None)?,
        "@ll" | "@nh" | "@th" | "@ih" => (0..4).try_for_each(|_| tokens.take().map(drop)).map(|()| None)?,
        _ => return None,
    };
    let unmodelled = || {
        (Expr::Unknown(format!("podpath cannot tell {}", excerpt(tokens.since(start))).into()), Kind::Opaque)
    };
    let (value, kind) = found.unwrap_or_else(unmodelled);
    Some(Selector { value, kind, needs })
}

fn meta(key: &str) -> Option<Known> {
    match key {
        "mark" => known(Field::Mark, Kind::Word),
        "iif" | "iifname" => known(Field::Device(Device::Input), Kind::Device),
        "oif" | "oifname" => known(Field::Device(Device::Output), Kind::Device),
        "l4proto" => known(Field::Proto, Kind::Named(values::PROTOCOLS)),
        "nfproto" | "protocol" => known(Field::IpVersion, IP_VERSIONS),
        "length" => known(Field::Length, Kind::Word),
        "pkttype" => known(Field::PacketType, Kind::Named(values::PACKET_TYPES)),
        _ => None,
    }
}

fn side(word: &str) -> Option<Side> {
    match word {
        "saddr" | "sport" | "proto-src" => Some(Side::Source),
        "daddr" | "dport" | "proto-dst" => Some(Side::Destination),
        _ => None,
    }
}

fn port(key: &str) -> Option<Known> {
    known(Field::Port(side(key)?), Kind::Port)
}

fn network_header(version: &str, tokens: &mut Tokens<'_>) -> Option<Option<Known>> {
    let key = tokens.take()?;
    Some(match key {
        "saddr" | "daddr" => known(Field::Address(side(key)?), Kind::Address),
        "protocol" | "nexthdr" => known(Field::Proto, Kind::Named(values::PROTOCOLS)),
        "ttl" | "hoplimit" => known(Field::Ttl, Kind::Word),
        "version" => known(Field::IpVersion, Kind::Word),
        "length" if version == "ip" => known(Field::Length, Kind::Word),
        "dscp" => Some((Expr::Shift(Box::new(Field::Tos.into()), -2), Kind::Named(values::DSCP_CLASSES))),
        "frag-off" => {
            let dont_fragment =
                Expr::Unknown("the packet's DF flag is not known".into()).with(Operator::And, 0x4000u16);
            Some((dont_fragment.combine(Operator::Or, Field::Unusual.into()), Kind::Word))
        }
        "option" => return None,
        _ => None,
    })
}

fn transport_header(proto: &str, tokens: &mut Tokens<'_>) -> Option<Option<Known>> {
    Some(match (proto, tokens.take()?) {
        (_, key @ ("sport" | "dport")) => port(key),
        ("tcp", "flags") => known(Field::TcpFlags, Kind::Flags(values::TCP_FLAGS)),
        ("icmp", "type") => known(Field::IcmpType, Kind::Named(values::ICMP_TYPES)),
        ("icmp", "code") => known(Field::IcmpCode, Kind::Named(values::ICMP_CODES)),
        ("icmpv6", "type") => known(Field::IcmpType, Kind::Named(values::ICMPV6_TYPES)),
        ("icmpv6", "code") => known(Field::IcmpCode, Kind::Named(values::ICMPV6_CODES)),
        (_, "option" | "chunk") => {
            tokens.take()?;
            tokens.eat_any(&[
                "size", "length", "kind", "count", "left", "right", "tsval", "tsecr", "type", "flags",
            ]);
            None
        }
        _ => None,
    })
}

fn conntrack(tokens: &mut Tokens<'_>, needs: &mut Vec<Match>) -> Option<Option<Known>> {
    let reply = tokens.eat_any(&["original", "reply"]) == Some("reply");
    if let Some(version) = tokens.eat_any(&["ip", "ip6"]) {
        needs.push(Match::equals(Field::IpVersion, if version == "ip" { 4u8 } else { 6 }));
    }
    let key = tokens.take()?;
    if key == "state" {
        return Some(known(Field::CtState, Kind::Flags(values::CT_STATES)));
    }
    needs.push(Match::tracked());
    Some(match key {
        "status" => {
            // Replay doesn't follow these bits, which only a comparison of the whole status sees.
            let unfollowed = !(ct_status::EXPECTED
                | ct_status::SEEN_REPLY
                | ct_status::ASSURED
                | ct_status::CONFIRMED
                | ct_status::SNAT
                | ct_status::DNAT
                | ct_status::DYING);
            let rest =
                Expr::Unknown("the conntrack entry is not known".into()).with(Operator::And, unfollowed);
            Some((Expr::from(Field::CtStatus).combine(Operator::Or, rest), CT_STATUSES))
        }
        "mark" => known(Field::CtMark, Kind::Word),
        "direction" => known(Field::CtDirection, CT_DIRECTIONS),
        "l3proto" => known(Field::IpVersion, IP_VERSIONS),
        "protocol" => known(Field::Proto, Kind::Named(values::PROTOCOLS)),
        "saddr" | "daddr" => known(Field::CtAddress { reply, side: side(key)? }, Kind::Address),
        "proto-src" | "proto-dst" => known(Field::CtPort { reply, side: side(key)? }, Kind::Port),
        "count" => {
            tokens.eat("over");
            None
        }
        _ => None,
    })
}

fn fib(tokens: &mut Tokens<'_>) -> Option<Option<Known>> {
    let (mut address, mut only, mut by_mark) = (None, None, false);
    loop {
        match tokens.take()? {
            "iif" => only = Some(Device::Input),
            "oif" => only = Some(Device::Output),
            "mark" => by_mark = true,
            other => address = Some(side(other)?),
        }
        if !tokens.eat(".") {
            break;
        }
    }
    let side = address?;
    Some(match tokens.take()? {
        "type" => known(Field::AddressType(side, only), Kind::Named(values::ADDRESS_TYPES)),
        "oif" | "oifname" | "check" => known(Field::RouteDevice { side, only, by_mark }, Kind::Device),
        _ => None,
    })
}

fn choice(tokens: &mut Tokens<'_>) -> Option<Option<Known>> {
    while tokens.take()? != "mod" {}
    let count = number(tokens.take()?)?;
    if tokens.eat("seed") {
        tokens.take()?;
    }
    let offset = if tokens.eat("offset") { number(tokens.take()?)? } else { 0 };
    Some(Some((Expr::Choice(Span::new(offset, offset + count.checked_sub(1)?)), Kind::Word)))
}
