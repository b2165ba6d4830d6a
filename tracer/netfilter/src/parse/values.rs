//! The words for numbers, addresses, protocols and ICMP types that iptables, ipset and nft have in common.

use std::net::IpAddr;

use crate::bits::{Span, address_value};
use crate::op::{address_type, ct_state, packet_type};

pub type Names = &'static [(&'static str, u32)];

pub fn named(names: Names, word: &str) -> Option<u128> {
    names.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|&(_, value)| value.into())
}

pub fn number(word: &str) -> Option<u128> {
    match word.strip_prefix("0x").or_else(|| word.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16).ok().map(u128::from),
        // The tools read a leading zero as octal, and never print one.
        None if word.len() > 1 && word.starts_with('0') => None,
        None => word.parse::<u64>().ok().map(u128::from),
    }
}

pub fn number_or(names: Names, word: &str) -> Option<u128> {
    number(word).or_else(|| named(names, word))
}

/// One value, or two with `separator` between them. A name may itself hold the separator.
pub fn range(word: &str, separator: char, one: impl Fn(&str) -> Option<u128>) -> Option<Span> {
    let split = |(at, _)| {
        let (low, high) = word.split_at_checked(at)?;
        Some(Span::new(one(low)?, one(high.get(1..)?)?))
    };
    one(word).map(Span::one).or_else(|| word.match_indices(separator).take(8).find_map(split))
}

/// The values of `bits` bits that share the first `length` with `value`.
pub fn prefix(value: u128, length: u32, bits: u32) -> Option<Span> {
    let rest = u128::MAX.checked_shr(128 - bits.checked_sub(length)?).unwrap_or(0);
    Some(Span::new(value & !rest, value | rest))
}

pub fn address(word: &str) -> Option<u128> {
    let bare = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')).unwrap_or(word);
    bare.parse::<IpAddr>().ok().map(address_value)
}

/// An address, a prefix or a range.
pub fn addresses(word: &str) -> Option<Span> {
    match word.split_once('/') {
        Some((first, length)) => {
            prefix(address(first)?, length.parse().ok()?, if word.contains(':') { 128 } else { 32 })
        }
        None => range(word, '-', address),
    }
}

pub fn port(word: &str) -> Option<u128> {
    number_or(SERVICES, word).filter(|&port| port <= 0xffff)
}

/// What NAT translates to: `ADDRESSES`, `ADDRESSES:PORTS` or `:PORTS`, with IPv6 in brackets before a port.
pub fn translation(word: &str) -> Option<(Option<Span>, Option<Span>)> {
    if let Some(alone) = addresses(word) {
        return Some((Some(alone), None));
    }
    let (hosts, ports) = word.rsplit_once(':')?;
    let bare = hosts.replace(['[', ']'], "");
    Some((if bare.is_empty() { None } else { Some(addresses(&bare)?) }, Some(range(ports, '-', port)?)))
}

#[rustfmt::skip]
pub const PROTOCOLS: Names = &[
    ("ip", 0), ("hopopt", 0), ("icmp", 1), ("igmp", 2), ("ggp", 3), ("ipencap", 4), ("ipv4", 4), ("st", 5), ("tcp", 6),
    ("egp", 8), ("igp", 9), ("pup", 12), ("udp", 17), ("rdp", 27), ("dccp", 33), ("ipv6", 41), ("ipv6-route", 43),
    ("ipv6-frag", 44), ("rsvp", 46), ("gre", 47), ("esp", 50), ("ipv6-crypt", 50), ("ah", 51), ("ipv6-auth", 51),
    ("icmpv6", 58), ("ipv6-icmp", 58), ("ipv6-nonxt", 59), ("ipv6-opts", 60), ("eigrp", 88), ("ospf", 89),
    ("ospfigp", 89), ("ipip", 94), ("etherip", 97), ("encap", 98), ("pim", 103), ("comp", 108), ("ipcomp", 108),
    ("vrrp", 112), ("l2tp", 115), ("isis", 124), ("sctp", 132), ("mh", 135), ("ipv6-mh", 135),
    ("mobility-header", 135), ("udplite", 136), ("mpls-in-ip", 137),
];

/// nft before 0.9.1 prints ports by name, and so do people.
#[rustfmt::skip]
const SERVICES: Names = &[
    ("ftp-data", 20), ("ftp", 21), ("ssh", 22), ("telnet", 23), ("smtp", 25), ("domain", 53), ("bootps", 67),
    ("bootpc", 68), ("tftp", 69), ("http", 80), ("www", 80), ("pop3", 110), ("sunrpc", 111), ("ntp", 123),
    ("netbios-ns", 137), ("netbios-dgm", 138), ("netbios-ssn", 139), ("imap", 143), ("imap2", 143), ("snmp", 161),
    ("bgp", 179), ("ldap", 389), ("https", 443), ("microsoft-ds", 445), ("isakmp", 500), ("dhcpv6-client", 546),
    ("dhcpv6-server", 547), ("submission", 587), ("ldaps", 636), ("imaps", 993), ("pop3s", 995), ("openvpn", 1194),
    ("nfs", 2049), ("mysql", 3306), ("mdns", 5353), ("postgresql", 5432),
];

#[rustfmt::skip]
pub const ICMP_TYPES: Names = &[
    ("echo-reply", 0), ("pong", 0), ("destination-unreachable", 3), ("source-quench", 4), ("redirect", 5),
    ("echo-request", 8), ("ping", 8), ("router-advertisement", 9), ("router-solicitation", 10), ("time-exceeded", 11),
    ("ttl-exceeded", 11), ("parameter-problem", 12), ("timestamp-request", 13), ("timestamp-reply", 14),
    ("info-request", 15), ("info-reply", 16), ("address-mask-request", 17), ("address-mask-reply", 18),
];

#[rustfmt::skip]
pub const ICMPV6_TYPES: Names = &[
    ("destination-unreachable", 1), ("packet-too-big", 2), ("time-exceeded", 3), ("parameter-problem", 4),
    ("echo-request", 128), ("ping", 128), ("echo-reply", 129), ("pong", 129), ("mld-listener-query", 130),
    ("mld-listener-report", 131), ("mld-listener-done", 132), ("mld-listener-reduction", 132),
    ("nd-router-solicit", 133), ("router-solicitation", 133), ("nd-router-advert", 134), ("router-advertisement", 134),
    ("nd-neighbor-solicit", 135), ("neighbour-solicitation", 135), ("neighbor-solicitation", 135),
    ("nd-neighbor-advert", 136), ("neighbour-advertisement", 136), ("neighbor-advertisement", 136),
    ("nd-redirect", 137), ("redirect", 137), ("router-renumbering", 138), ("ind-neighbor-solicit", 141),
    ("ind-neighbor-advert", 142), ("mld2-listener-report", 143),
];

#[rustfmt::skip]
pub const ICMP_CODES: Names = &[
    ("net-unreachable", 0), ("host-unreachable", 1), ("prot-unreachable", 2), ("port-unreachable", 3),
    ("frag-needed", 4), ("net-prohibited", 9), ("host-prohibited", 10), ("admin-prohibited", 13),
];

#[rustfmt::skip]
pub const ICMPV6_CODES: Names = &[
    ("no-route", 0), ("admin-prohibited", 1), ("addr-unreachable", 3), ("port-unreachable", 4), ("policy-fail", 5),
    ("reject-route", 6),
];

#[rustfmt::skip]
pub const TCP_FLAGS: Names = &[
    ("fin", 1), ("syn", 2), ("rst", 4), ("psh", 8), ("ack", 16), ("urg", 32), ("ecn", 64), ("cwr", 128), ("none", 0),
    ("all", 63),
];

#[rustfmt::skip]
pub const DSCP_CLASSES: Names = &[
    ("be", 0), ("df", 0), ("cs0", 0), ("lephb", 1), ("cs1", 8), ("cs2", 16), ("cs3", 24), ("cs4", 32), ("cs5", 40),
    ("cs6", 48), ("cs7", 56), ("af11", 10), ("af12", 12), ("af13", 14), ("af21", 18), ("af22", 20), ("af23", 22),
    ("af31", 26), ("af32", 28), ("af33", 30), ("af41", 34), ("af42", 36), ("af43", 38), ("va", 44), ("ef", 46),
];

pub const CT_STATES: Names = &[
    ("invalid", ct_state::INVALID),
    ("established", ct_state::ESTABLISHED),
    ("related", ct_state::RELATED),
    ("new", ct_state::NEW),
    ("untracked", ct_state::UNTRACKED),
];

pub const ADDRESS_TYPES: Names = &[
    ("unspec", 0),
    ("unicast", address_type::UNICAST),
    ("local", address_type::LOCAL),
    ("broadcast", address_type::BROADCAST),
    ("anycast", address_type::ANYCAST),
    ("multicast", address_type::MULTICAST),
    ("blackhole", address_type::BLACKHOLE),
    ("unreachable", address_type::UNREACHABLE),
    ("prohibit", address_type::PROHIBIT),
];

pub const PACKET_TYPES: Names = &[
    ("host", packet_type::HOST),
    ("unicast", packet_type::HOST),
    ("broadcast", packet_type::BROADCAST),
    ("multicast", packet_type::MULTICAST),
    ("other", packet_type::OTHER),
    ("otherhost", packet_type::OTHER),
];
