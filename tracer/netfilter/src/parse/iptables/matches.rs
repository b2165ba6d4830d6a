//! The match extensions. One that depends on time, chance or state outside the dump is unknown, with the reason;
//! so is any extension or option that is not listed here.

use super::conntrack;
use super::options::Opt;
use super::verbose::UNREAD;
use crate::bits::Span;
use crate::op::{Device, Field, Match, Side, address_type, ct_state};
use crate::parse::lines::excerpt;
use crate::parse::values::{
    self, ADDRESS_TYPES, DSCP_CLASSES, ICMP_TYPES, ICMPV6_TYPES, Names, PACKET_TYPES, TCP_FLAGS, named,
    number, number_or,
};

/// All of the result must hold. `name` is empty for options that follow `-p` without `-m`.
pub fn extension(name: &str, options: &[&Opt<'_>]) -> Vec<Match> {
    let find = |wanted: &str| options.iter().find(|option| option.name == wanted);
    let unknown = |why: &'static str| Match::Unknown(why.into());
    vec![match name {
        "conntrack" => return conntrack::conntrack(options),
        "addrtype" => return address_types(options),
        "rpfilter" => reverse_path(options),
        // These change what `--match-set` itself answers.
        "set"
            if options
                .iter()
                .any(|option| option.name == "--return-nomatch" || option.argument().is_some()) =>
        {
            unknown("it depends on the counters or flags of the set's members")
        }
        "nfacct" => return Vec::new(),
        "recent" => match find("--set") {
            Some(set) => Match::constant(!set.negated),
            None => unknown("it depends on the packets seen before"),
        },
        "statistic" => match find("--probability")
            .and_then(|option| Some((option.argument()?.parse::<f64>().ok()?, option.negated)))
        {
            Some((1.0, negated)) => Match::constant(!negated),
            Some((0.0, negated)) => Match::constant(negated),
            _ => unknown("the kernel picks at random or by round robin"),
        },
        "limit" | "hashlimit" | "rateest" => unknown("it depends on the rate of packets"),
        "connlimit" => unknown("it depends on the number of connections"),
        "connbytes" | "quota" => unknown("it depends on how much has been sent"),
        UNREAD => {
            let words = options.first().and_then(|option| option.argument()).unwrap_or_default();
            Match::Unknown(format!("the listing does not show what {} tests", excerpt(words)).into())
        }
        "time" => unknown("it depends on the time"),
        "owner" | "cgroup" | "socket" => unknown("it depends on the packet's socket"),
        "policy" => unknown("it depends on whether IPsec carries the packet"),
        "ipvs" => unknown("it depends on whether IPVS handles the packet"),
        "mac" => unknown("the sender's MAC address is not known"),
        "string" | "u32" | "bpf" | "osf" | "tcpmss" => unknown("it depends on the packet's contents"),
        "rt" | "frag" | "hbh" | "dst" | "srh" => Match::unusual(),
        // Only a connection that a helper expected has one.
        "helper" if options.iter().all(|option| !option.negated) => {
            let expected = Match::any_bit(Field::CtState, ct_state::RELATED | ct_state::ESTABLISHED);
            Match::All([expected, unknown("the connection's helper is not known")].into())
        }
        "" | "tcp" | "udp" | "sctp" | "udplite" | "dccp" | "multiport" | "icmp" | "icmp6" | "icmpv6"
        | "mark" | "connmark" | "state" | "set" | "iprange" | "length" | "ttl" | "hl" | "tos" | "dscp"
        | "pkttype" | "physdev" => {
            let read = |option: &&Opt<'_>| one(name, option).unwrap_or_else(|| unread(option));
            return options.iter().map(read).collect();
        }
        _ => Match::Unknown(format!("podpath does not know the match {}", excerpt(name)).into()),
    }]
}

pub fn unread(option: &Opt<'_>) -> Match {
    let text = format!("{} {}", option.name, option.arguments.join(" "));
    Match::Unknown(format!("podpath does not understand {}", excerpt(text.trim_end())).into())
}

fn one(extension: &str, option: &Opt<'_>) -> Option<Match> {
    let arguments: smallvec::SmallVec<[&str; 2]> = option.arguments.iter().map(AsRef::as_ref).collect();
    let (source, destination) = (Field::Port(Side::Source), Field::Port(Side::Destination));
    let test = match (option.name, arguments.as_slice()) {
        ("--sport" | "--sports" | "--source-port" | "--source-ports", [list]) => ports(source, list)?,
        ("--dport" | "--dports" | "--destination-port" | "--destination-ports", [list]) => {
            ports(destination, list)?
        }
        ("--ports", [list]) => Match::Any([ports(source, list)?, ports(destination, list)?].into()),
        ("--syn", []) => Match::masked(Field::TcpFlags, 0x17u8, 0x02u8),
        ("--tcp-flags", [mask, set]) => {
            Match::masked(Field::TcpFlags, flags(TCP_FLAGS, mask)?, flags(TCP_FLAGS, set)?)
        }
        ("--icmp-type", ["any" | "255"]) => Match::constant(true),
        ("--icmp-type", [word]) => icmp(ICMP_TYPES, word)?,
        ("--icmpv6-type", [word]) => icmp(ICMPV6_TYPES, word)?,
        ("--mark", [word]) if extension == "connmark" => {
            let test = masked(Field::CtMark, word)?.negated_if(option.negated);
            return Some(Match::All([Match::tracked(), test].into()));
        }
        ("--mark", [word]) => masked(Field::Mark, word)?,
        ("--state", [list]) => conntrack::state(list)?,
        ("--match-set" | "--set", [name, sides]) => {
            Match::IpSet((*name).into(), sides.split(',').map(side).collect::<Option<_>>()?)
        }
        ("--update-counters" | "--update-subcounters", []) => return Some(Match::constant(true)),
        ("--src-range", [word]) => Match::within(Field::Address(Side::Source), values::addresses(word)?),
        ("--dst-range", [word]) => Match::within(Field::Address(Side::Destination), values::addresses(word)?),
        ("--length", [word]) => Match::within(Field::Length, colon_range(word)?),
        ("--ttl-eq" | "--hl-eq", [word]) => Match::equals(Field::Ttl, number(word)?),
        ("--ttl-gt" | "--hl-gt", [word]) => {
            Match::within(Field::Ttl, Span::new(0u8, number(word)?)).negated_if(true)
        }
        ("--ttl-lt" | "--hl-lt", [word]) => {
            Match::within(Field::Ttl, Span::new(number(word)?, u128::MAX)).negated_if(true)
        }
        ("--tos", [word]) => masked(Field::Tos, word)?,
        ("--dscp" | "--dscp-class", [word]) => {
            Match::masked(Field::Tos, 0xfcu8, number_or(DSCP_CLASSES, word)? << 2)
        }
        ("--pkt-type", [word]) => Match::equals(Field::PacketType, named(PACKET_TYPES, word)?),
        ("--physdev-in" | "--physdev-out", [_])
        | ("--physdev-is-in" | "--physdev-is-out" | "--physdev-is-bridged", []) => Match::All(
            [Match::equals(Field::Bridged, 1u8), Match::Unknown("the bridge port is not known".into())]
                .into(),
        ),
        _ => return None,
    };
    Some(test.negated_if(option.negated))
}

fn side(word: &str) -> Option<Side> {
    match word {
        "src" => Some(Side::Source),
        "dst" => Some(Side::Destination),
        _ => None,
    }
}

pub fn ports(field: Field, list: &str) -> Option<Match> {
    Some(Match::Within(field.into(), list.split(',').map(colon_range).collect::<Option<_>>()?))
}

/// Either end may be left out.
fn colon_range(word: &str) -> Option<Span> {
    let Some((low, high)) = word.split_once(':') else { return values::port(word).map(Span::one) };
    let end = |word: &str, open| if word.is_empty() { Some(open) } else { values::port(word) };
    Some(Span::new(end(low, 0)?, end(high, 0xffff)?))
}

pub fn flags(names: Names, list: &str) -> Option<u128> {
    list.split(',').try_fold(0, |all, word| Some(all | named(names, word)?))
}

/// `VALUE` or `VALUE/MASK`.
pub fn value_and_mask(word: &str) -> Option<(u128, u128)> {
    match word.split_once('/') {
        Some((value, mask)) => Some((number(value)?, number(mask)?)),
        None => Some((number(word)?, u32::MAX.into())),
    }
}

fn masked(field: Field, word: &str) -> Option<Match> {
    value_and_mask(word).map(|(value, mask)| Match::masked(field, mask, value))
}

fn icmp(names: Names, word: &str) -> Option<Match> {
    Some(match word.split_once('/') {
        Some((kind, code)) => Match::All(
            [Match::equals(Field::IcmpType, number(kind)?), Match::equals(Field::IcmpCode, number(code)?)]
                .into(),
        ),
        None => Match::equals(Field::IcmpType, number_or(names, word)?),
    })
}

fn address_types(options: &[&Opt<'_>]) -> Vec<Match> {
    let limit = |option: &Opt<'_>| match option.name {
        "--limit-iface-in" => Some(Device::Input),
        "--limit-iface-out" => Some(Device::Output),
        _ => None,
    };
    let device = options.iter().find_map(|option| limit(option));
    let read = |option: &Opt<'_>| {
        let side = side(option.name.strip_prefix("--")?.strip_suffix("-type")?)?;
        let kinds: Vec<u128> =
            option.argument()?.split(',').map(|word| named(ADDRESS_TYPES, word)).collect::<Option<_>>()?;
        Some(address_type(side, device, &kinds).negated_if(option.negated))
    };
    options
        .iter()
        .filter(|option| limit(option).is_none())
        .map(|option| read(option).unwrap_or_else(|| unread(option)))
        .collect()
}

/// For IPv6, unicast and multicast depend on the address alone, and must hold as well as one of the other types.
fn address_type(side: Side, device: Option<Device>, kinds: &[u128]) -> Match {
    let is_one_of = |kinds: &[u128]| {
        Match::Within(
            Field::AddressType(side, device).into(),
            kinds.iter().map(|&kind| Span::one(kind)).collect(),
        )
    };
    let [unspecified, unicast, multicast] =
        [0, address_type::UNICAST, address_type::MULTICAST].map(u128::from);
    let (by_address, by_route): (Vec<u128>, Vec<u128>) =
        kinds.iter().partition(|kind| [unspecified, unicast, multicast].contains(kind));
    if by_address.is_empty() {
        return is_one_of(kinds);
    }
    let by_address = by_address.into_iter().map(|kind| {
        let span = match kind {
            _ if kind == multicast => Span::new(0xffu128 << 120, u128::MAX),
            _ if kind == unicast => Span::new(1u8, (0xffu128 << 120) - 1),
            _ => Span::one(0u8),
        };
        Match::within(Field::Address(side), span)
    });
    let ipv6 = by_address.chain((!by_route.is_empty()).then(|| is_one_of(&by_route)));
    let version = |version: u8| Match::equals(Field::IpVersion, version);
    Match::Any(
        [Match::All([version(4), is_one_of(kinds)].into()), Match::All(ipv6.chain([version(6)]).collect())]
            .into(),
    )
}

fn reverse_path(options: &[&Opt<'_>]) -> Match {
    let has = |name: &str| options.iter().any(|option| option.name == name);
    if let Some(other) = options
        .iter()
        .find(|option| !["--loose", "--validmark", "--accept-local", "--invert"].contains(&option.name))
    {
        return unread(other);
    }
    let only = (!has("--loose")).then_some(Device::Input);
    let routed = Field::RouteDevice { side: Side::Source, only, by_mark: has("--validmark") };
    let mut passes = Match::equals(routed, 0u8).negated_if(true);
    if has("--accept-local") {
        let local = Match::equals(Field::AddressType(Side::Source, None), address_type::LOCAL);
        let whose = Match::Unknown("the source is a local address".into());
        passes = Match::Any([passes, Match::All([local, whose].into())].into());
    }
    passes.negated_if(has("--invert"))
}
