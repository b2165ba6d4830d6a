//! Random packets, as bytes for the kernel and as a query for replay.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use podpath_netfilter::{Query, Tracking, Way};
use podpath_recording::{Conntrack, CtState, Mark, Proto, Snapshot, Tuple};

use crate::generator::{DEVICES, Generator};

const FIN: u8 = 1;
const SYN: u8 = 2;
const ACK: u8 = 16;

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub tuple: Tuple,
    /// The index of the device that it comes in by. Without one, the node sends it.
    pub input: Option<usize>,
    pub mark: u32,
    tcp_flags: u8,
    icmp_type: u8,
    ttl: u8,
    tos: u8,
    padding: usize,
    tracking: Tracking,
}

impl Packet {
    pub fn random(generator: &mut Generator) -> Self {
        let icmp = generator.by_version(Proto::ICMP, Proto::ICMPV6);
        let proto = generator.pick(&[
            Proto::TCP,
            Proto::TCP,
            Proto::TCP,
            Proto::UDP,
            Proto::UDP,
            Proto::SCTP,
            icmp,
            Proto::IPIP,
        ]);
        let input = (!generator.one_in(4)).then(|| generator.below(DEVICES.len()));
        let src = match input {
            // Half pass a strict reverse-path check.
            Some(device) if generator.one_in(2) => generator.at(device as u8, 2),
            Some(_) => generator.foreign(),
            None => generator.own(),
        };
        let all_nodes = generator.by_version(
            IpAddr::from(Ipv4Addr::new(224, 0, 0, 1)),
            Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1).into(),
        );
        let dst = match generator.below(8) {
            0 if input.is_some() && proto == Proto::UDP => {
                generator.pick(&[all_nodes, generator.by_version(Ipv4Addr::BROADCAST.into(), all_nodes)])
            }
            0..=2 => generator.own(),
            _ => generator.foreign(),
        };
        let (sport, dport) = if proto.has_ports() { (generator.port(), generator.port()) } else { (0, 0) };
        let is_invalid = (proto == Proto::TCP || proto.is_icmp()) && generator.one_in(6);
        let (request, reply) = generator.by_version((8, 0), (128, 129));
        Self {
            tuple: Tuple { proto, src, sport, dst, dport },
            input,
            mark: if input.is_none() { generator.mark() } else { 0 },
            tcp_flags: if is_invalid { SYN | FIN } else { generator.pick(&[SYN, SYN, SYN, ACK]) },
            icmp_type: if is_invalid { reply } else { request },
            ttl: generator.ttl(),
            tos: generator.dscp() << 2,
            padding: generator.pick(&[0, 20, 200]),
            tracking: if is_invalid { Tracking::Invalid } else { Tracking::State(CtState::New) },
        }
    }

    pub fn is_for_many(&self) -> bool {
        self.tuple.dst.is_multicast() || self.tuple.dst == Ipv4Addr::BROADCAST
    }

    /// The answer to this packet, which left the node as `sent`, with the entry that a recording would show.
    pub fn answer(&self, sent: Tuple, device: usize) -> Option<Self> {
        const SEEN_REPLY_CONFIRMED_AND_NAT_DONE: u32 = 0x18a;
        let snat = if sent.source() == self.tuple.source() { 0 } else { 0x10 };
        let dnat = if sent.destination() == self.tuple.destination() { 0 } else { 0x20 };
        let entry = Conntrack {
            state: CtState::Established,
            is_reply: true,
            status: SEEN_REPLY_CONFIRMED_AND_NAT_DONE | snat | dnat,
            original: self.tuple,
            reply: sent.reversed(),
        };
        let is_simple = sent.proto == Proto::UDP
            || (sent.proto == Proto::TCP && self.tcp_flags == SYN && self.padding == 0);
        let tracking = Tracking::Entry(entry);
        is_simple.then_some(Self {
            tuple: entry.reply,
            input: Some(device),
            mark: 0,
            tcp_flags: SYN | ACK,
            tracking,
            ..*self
        })
    }

    pub fn query<'a>(&self, host: &'a Snapshot) -> Query<'a> {
        Query {
            tcp_flags: Some(self.tcp_flags),
            icmp: Some((self.icmp_type, 0)),
            length: Some(self.bytes().len() as u32),
            ttl: Some(self.ttl),
            tos: Some(self.tos),
            mark: Some(Mark(self.mark)),
            input: self.input.map(|device| DEVICES[device]),
            tracking: self.tracking,
            host: Some(host),
            ..Query::new(self.tuple, if self.input.is_some() { Way::Received } else { Way::FromNode })
        }
    }

    /// From the IP header on. Only that header has a checksum, so that the node's own stack answers nothing.
    pub fn bytes(&self) -> Vec<u8> {
        let Tuple { proto, src, sport, dst, dport } = self.tuple;
        let ports = [sport.to_be_bytes(), dport.to_be_bytes()].concat();
        let acknowledged = u8::from(self.tcp_flags & ACK != 0) * 2;
        let mut body = match proto {
            Proto::TCP => [
                &ports[..],
                &[0, 0, 0, 1, 0, 0, 0, acknowledged, 0x50, self.tcp_flags, 0xff, 0xff, 0, 0, 0, 0],
            ]
            .concat(),
            Proto::UDP => [&ports[..], &(8 + self.padding as u16).to_be_bytes(), &[0, 1]].concat(),
            // An INIT chunk, with the padding inside it.
            Proto::SCTP => {
                [&ports[..], &[0; 8], &[1, 0], &(20 + self.padding as u16).to_be_bytes(), &[1; 16]].concat()
            }
            _ if proto.is_icmp() => vec![self.icmp_type, 0, 0, 0, 0, 7, 0, 1],
            _ => vec![0; 20],
        };
        body.resize(body.len() + self.padding, 0);
        let header = match (src, dst) {
            (IpAddr::V4(src), IpAddr::V4(dst)) => {
                let length = (20 + body.len() as u16).to_be_bytes();
                let mut header = [
                    &[0x45, self.tos],
                    &length[..],
                    &[0, 1, 0, 0, self.ttl, proto.0, 0, 0],
                    &src.octets(),
                    &dst.octets(),
                ]
                .concat();
                let checksum = pnet::util::checksum(&header, 5);
                header[10..12].copy_from_slice(&checksum.to_be_bytes());
                header
            }
            (IpAddr::V6(src), IpAddr::V6(dst)) => {
                let start = (6 << 28 | u32::from(self.tos) << 20).to_be_bytes();
                [
                    &start[..],
                    &(body.len() as u16).to_be_bytes(),
                    &[proto.0, self.ttl],
                    &src.octets(),
                    &dst.octets(),
                ]
                .concat()
            }
            _ => unreachable!("a packet has one IP version"),
        };
        [header, body].concat()
    }
}

/// Of a packet that [`Packet::bytes`] made, as the kernel logged it.
pub fn tuple_of(bytes: &[u8]) -> Tuple {
    let (proto, src, dst, body): (_, IpAddr, IpAddr, _) = if bytes[0] >> 4 == 4 {
        let address = |at: usize| <[u8; 4]>::try_from(&bytes[at..at + 4]).unwrap().into();
        (Proto(bytes[9]), address(12), address(16), &bytes[20..])
    } else {
        let address = |at: usize| <[u8; 16]>::try_from(&bytes[at..at + 16]).unwrap().into();
        (Proto(bytes[6]), address(8), address(24), &bytes[40..])
    };
    let port = |at: usize| if proto.has_ports() { u16::from_be_bytes([body[at], body[at + 1]]) } else { 0 };
    Tuple { proto, src, sport: port(0), dst, dport: port(2) }
}
