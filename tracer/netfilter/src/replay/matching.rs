//! Matches in three values: yes, no, or maybe with the reason.

use smallvec::SmallVec;

use super::Walk;
use super::history::Why;
use super::packet::{PORT, Packet, WORD};
use crate::bits::{Bits, Key};
use crate::model::SetId;
use crate::op::{Device, Expr, Field, Match, Operator, Side, ct_state};
use crate::set::{Data, Dimension, Element, IpSet, Mapping, Set};
use crate::{Table, Tracking};
use podpath_recording::{CtState, Proto};

type Keys = SmallVec<[Key; 4]>;

pub enum Truth<'r> {
    Yes,
    No,
    Maybe(Why<'r>),
}

impl<'r> Truth<'r> {
    fn of(answer: Option<bool>, why: impl FnOnce() -> Why<'r>) -> Self {
        match answer {
            Some(true) => Self::Yes,
            Some(false) => Self::No,
            None => Self::Maybe(why()),
        }
    }

    fn not(self) -> Self {
        match self {
            Self::Yes => Self::No,
            Self::No => Self::Yes,
            maybe => maybe,
        }
    }

    fn any(truths: impl Iterator<Item = Self>) -> Self {
        let mut so_far = Self::No;
        for truth in truths {
            match (&so_far, truth) {
                (_, Self::Yes) => return Self::Yes,
                (Self::No, truth) => so_far = truth,
                _ => {}
            }
        }
        so_far
    }
}

impl<'r> Walk<'r> {
    pub(super) fn test(&self, table: &'r Table, test: &'r Match, packet: &Packet) -> Truth<'r> {
        match test {
            Match::Within(value, spans) => {
                let key = self.key(table, value, packet);
                let why = || self.why_unknown(table, std::slice::from_ref(value), packet);
                Truth::any(spans.iter().map(|&span| Truth::of(key.is_within(span), why)))
            }
            Match::Member(key, set) => {
                let keys: Keys = key.iter().map(|part| self.key(table, part, packet)).collect();
                self.member(&table[*set], &keys, || self.why_unknown(table, key, packet))
            }
            Match::IpSet(name, sides) => match self.ruleset.ipsets.get(&**name) {
                Some(set) if set.union.is_empty() || set.members.unknown.is_some() => {
                    self.in_ipset(set, sides, packet)
                }
                Some(list) => Truth::any(list.union.iter().map(|name| match self.ruleset.ipsets.get(name) {
                    Some(set) => self.in_ipset(set, sides, packet),
                    None => missing_ipset(name),
                })),
                None => missing_ipset(name),
            },
            Match::Not(test) => self.test(table, test, packet).not(),
            Match::Any(tests) => Truth::any(tests.iter().map(|test| self.test(table, test, packet))),
            Match::All(tests) => {
                Truth::any(tests.iter().map(|test| self.test(table, test, packet).not())).not()
            }
            Match::Unknown(why) => Truth::Maybe(why.as_ref().into()),
        }
    }

    fn member(&self, set: &'r Set, key: &[Key], why: impl FnOnce() -> Why<'r>) -> Truth<'r> {
        let mut work = 0;
        let answer = set.contains(key, &mut work);
        self.spend(work);
        Truth::of(answer, || set.unknown.as_ref().map_or_else(why, Why::from))
    }

    fn in_ipset(&self, set: &'r IpSet, sides: &[Side], packet: &Packet) -> Truth<'r> {
        if set.ipv6.is_some_and(|ipv6| ipv6 != self.ipv6) || sides.len() < set.dimensions.len() {
            return Truth::No;
        }
        let proto = self.query.tuple.proto;
        let mut key = Keys::new();
        for (dimension, &side) in set.dimensions.iter().zip(sides) {
            let port = match proto {
                _ if proto.has_ports() => packet.end(side).port,
                _ if proto.is_icmp() => {
                    Bits::or_any(self.query.icmp.map(|(kind, code)| u16::from_be_bytes([kind, code])), PORT)
                }
                _ => Bits::ZERO,
            };
            key.push(Key::from(match dimension {
                Dimension::Address => packet.end(side).address,
                Dimension::ProtoPort => port.or(Bits::known(u128::from(proto.0) << 16)),
                Dimension::Port if matches!(proto, Proto::TCP | Proto::UDP) => port,
                Dimension::Port => return Truth::No,
                Dimension::Mark => packet.mark,
                Dimension::Device if side == Side::Source => self.input,
                Dimension::Device => packet.output,
                Dimension::Mac => Bits::ANY,
            }));
        }
        if let ([Dimension::Address, Dimension::Device], [address, _]) =
            (set.dimensions.as_slice(), key.as_slice())
            && set.members.unknown.is_none()
        {
            return Truth::of(self.by_narrowest_network(&set.members, *address, &key), || {
                "a part of the set's key is not known".into()
            });
        }
        self.member(&set.members, &key, || "a part of the set's key is not known".into())
    }

    /// In a `hash:net,iface` set the search ends at the narrowest network with the address, whatever its device.
    fn by_narrowest_network(&self, set: &Set, address: Key, key: &[Key]) -> Option<bool> {
        let mut work = 0;
        let networks = set.hits(&[address, Bits::ANY.into()], &mut work);
        let mut hits = set.hits(key, &mut work);
        self.spend(work);
        let width = |element: &Element| element.key.first().map(|network| network.width());
        let narrowest = networks.iter().filter_map(|(element, _)| width(element)).min();
        hits.retain(|(element, _)| width(element) == narrowest || address.bits.exact().is_none());
        match hits.as_slice() {
            [] => Some(false),
            [(only, true)] if address.bits.exact().is_some() => Some(matches!(only.data, Data::Member)),
            _ => None,
        }
    }

    /// The map's elements that the key may be.
    pub(super) fn mappings(
        &self,
        table: &'r Table,
        key: &'r [Expr],
        map: SetId,
        packet: &Packet,
    ) -> Vec<&'r Mapping> {
        let keys: Keys = key.iter().map(|part| self.key(table, part, packet)).collect();
        let mut work = 0;
        let mut hits = table[map].hits(&keys, &mut work);
        self.spend(work);
        // Elements don't overlap, except for the catch-all, which only gets what no other does.
        let is_catch_all = |mapping: &Mapping| mapping.text.starts_with('*');
        let found =
            |&(element, sure): &(&Element, bool)| sure && !element.mapping().is_some_and(is_catch_all);
        if hits.iter().any(found) {
            hits.retain(found);
        }
        hits.into_iter().filter_map(|(element, _)| element.mapping()).collect()
    }

    fn key(&self, table: &'r Table, expr: &'r Expr, packet: &Packet) -> Key {
        match expr {
            Expr::Choice(range) => Key { bits: range.bits(), range: *range },
            _ => self.value(table, expr, packet).into(),
        }
    }

    pub(super) fn value(&self, table: &'r Table, expr: &'r Expr, packet: &Packet) -> Bits {
        match expr {
            Expr::Field(field) => self.field(*field, packet),
            Expr::Const(value) => Bits::known(*value),
            Expr::Binary(operator, operands) => {
                let (left, right) =
                    (self.value(table, &operands.0, packet), self.value(table, &operands.1, packet));
                match operator {
                    Operator::And => left.and(right),
                    Operator::Or => left.or(right),
                    Operator::Xor => left.xor(right),
                }
            }
            Expr::Shift(value, count) => self.value(table, value, packet).shift(*count),
            Expr::Choice(range) => range.bits(),
            Expr::Mapped(key, map) if table[*map].unknown.is_none() => {
                let mappings = self.mappings(table, key, *map, packet);
                let values = mappings.iter().filter_map(|mapping| mapping.values.first());
                values.map(|span| span.bits()).reduce(Bits::join).unwrap_or(Bits::ANY)
            }
            Expr::Mapped(..) | Expr::Unknown(_) => Bits::ANY,
        }
    }

    fn field(&self, field: Field, packet: &Packet) -> Bits {
        let query = &self.query;
        let entry = match query.tracking {
            Tracking::Entry(entry) => Some(entry),
            _ => None,
        };
        match field {
            Field::Address(side) => packet.end(side).address,
            Field::Port(side) if query.tuple.proto.has_ports() => packet.end(side).port,
            Field::Port(_) => Bits::any(PORT),
            Field::Proto => Bits::known(query.tuple.proto.0.into()),
            Field::IpVersion => Bits::known(if self.ipv6 { 6 } else { 4 }),
            Field::TcpFlags => Bits::or_any(query.tcp_flags, 0xff),
            Field::IcmpType => Bits::or_any(query.icmp.map(|(kind, _)| kind), 0xff),
            Field::IcmpCode => Bits::or_any(query.icmp.map(|(_, code)| code), 0xff),
            Field::Length => Bits::or_any(query.length, WORD),
            Field::Ttl => packet.ttl,
            Field::Tos => packet.tos,
            Field::Unusual => Bits::any(if query.ordinary { 0 } else { PORT }),
            Field::Mark => packet.mark,
            Field::Device(device) => self.device(device, packet),
            Field::PacketType => self.packet_type(),
            Field::Bridged => self.bridged(),
            Field::CtState => Bits::known(packet.ct_state.unwrap_or(ct_state::INVALID).into()),
            Field::CtStatus => packet.ct_status,
            Field::CtMark => packet.ct_mark,
            Field::CtDirection => Bits::known(entry.is_some_and(|entry| entry.is_reply).into()),
            Field::CtAddress { reply, side } | Field::CtPort { reply, side } => {
                let is_port = matches!(field, Field::CtPort { .. });
                let settled = entry.filter(|entry| entry.state != CtState::New || self.entry_is_older);
                let end = match (settled, reply) {
                    _ if is_port && !query.tuple.proto.has_ports() => return Bits::any(PORT),
                    (Some(entry), false) => super::nat::endpoint(entry.original, side),
                    (Some(entry), true) => super::nat::endpoint(entry.reply, side),
                    (None, false) if packet.ct_state != Some(ct_state::RELATED) => {
                        Packet::entering(query).end(side)
                    }
                    // A first packet's reply tuple follows it as it is translated.
                    (None, true) if packet.ct_state == Some(ct_state::NEW) => {
                        packet.end(if side == Side::Source { Side::Destination } else { Side::Source })
                    }
                    (None, _) => return Bits::ANY,
                };
                if is_port { end.port } else { end.address }
            }
            Field::AddressType(side, device) => self.address_type(packet, side, device),
            Field::RouteDevice { side, only, by_mark } => self.route_device(packet, side, only, by_mark),
        }
    }

    pub(super) fn device(&self, device: Device, packet: &Packet) -> Bits {
        if device == Device::Input { self.input } else { packet.output }
    }

    /// Names the first part of the key that is not known.
    pub(super) fn why_unknown(&self, table: &'r Table, key: &'r [Expr], packet: &Packet) -> Why<'r> {
        let why = key.iter().find_map(|part| self.unknown_part(table, part, packet));
        why.unwrap_or("a value is not known").into()
    }

    fn unknown_part(&self, table: &'r Table, expr: &'r Expr, packet: &Packet) -> Option<&'r str> {
        let within = |expr| self.unknown_part(table, expr, packet);
        match expr {
            Expr::Const(_) => None,
            Expr::Field(field) => self.field(*field, packet).exact().is_none().then(|| unknown_field(*field)),
            Expr::Binary(_, operands) => within(&operands.0).or_else(|| within(&operands.1)),
            Expr::Shift(value, _) => within(value),
            Expr::Choice(_) => Some("the kernel picks at random, by round robin or by a hash"),
            Expr::Mapped(key, map) => table[*map].unknown.as_deref().or_else(|| key.iter().find_map(within)),
            Expr::Unknown(why) => Some(why),
        }
    }
}

fn missing_ipset<'r>(name: &str) -> Truth<'r> {
    Truth::Maybe(format!("the set {name} is in no dump: add the output of `ipset save`").into())
}

fn unknown_field(field: Field) -> &'static str {
    match field {
        Field::Address(Side::Source) => "the source address after NAT is not known",
        Field::Address(Side::Destination) => "the destination address after NAT is not known",
        Field::Port(Side::Source) => "the source port is not known",
        Field::Port(Side::Destination) => "the destination port is not known",
        Field::TcpFlags => "the TCP flags are not known",
        Field::IcmpType | Field::IcmpCode => "the ICMP type is not known",
        Field::Length => "the packet's length is not known",
        Field::Ttl => "the TTL is not known",
        Field::Tos => "the TOS byte is not known",
        Field::Unusual => "the packet is a fragment or has extension headers",
        Field::Mark => "the packet's mark is not known",
        Field::Device(Device::Input) => "the input device is not known",
        Field::Device(Device::Output) => "the output device is not known",
        Field::Bridged => "the bridge port is not known",
        Field::CtMark => "the connection's mark is not known",
        Field::CtStatus | Field::CtAddress { .. } | Field::CtPort { .. } => {
            "the conntrack entry is not known"
        }
        Field::AddressType(..) | Field::RouteDevice { .. } | Field::PacketType => {
            "it depends on the node's addresses and routes"
        }
        Field::Proto | Field::IpVersion | Field::CtState | Field::CtDirection => "a value is not known",
    }
}
