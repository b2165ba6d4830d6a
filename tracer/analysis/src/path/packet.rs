//! An event's header bytes, parsed: the packet, the tunnel around it, and what an ICMP error quotes.

use std::fmt;
use std::net::IpAddr;

use pnet::ethernet::{EtherTypes, EthernetPacket};
use pnet::icmp::destination_unreachable::DestinationUnreachablePacket;
use pnet::icmp::echo_request::EchoRequestPacket;
use pnet::ipv4::{Ipv4Flags, Ipv4Packet};
use pnet::ipv6::{ExtensionPacket, FragmentPacket, Ipv6Packet};
use pnet::tcp::TcpPacket;
use pnet::udp::UdpPacket;
use pnet::vxlan::VxlanPacket;
use serde::Serialize;

use super::IcmpError;
use podpath_recording::{Event, Proto, Tuple, Vni};

/// Tunnels and quotes within each other that are looked into.
const MAX_DEPTH: u8 = 4;
/// Of one offloaded packet. 64 kB in the smallest segments that paths have are about as many.
const MAX_SEGMENTS: u32 = 128;
/// TCP options, by their kind and length (RFC 9293 and RFC 7323).
const MSS: [u8; 2] = [2, 4];
const TIMESTAMPS: [u8; 2] = [8, 10];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Packet {
    /// The flow's tuple as this packet shows it. For an ICMP error, that of the quoted packet.
    pub tuple: Tuple,
    #[serde(flatten)]
    pub body: Body,
    /// Bytes from the IP header on, without the tunnel, of all offloaded segments together.
    pub length: u32,
    /// Bytes after the last header.
    pub payload: u32,
    pub ip_id: u16,
    pub ttl: u8,
    /// Routers must not fragment it: always so in IPv6.
    pub dont_fragment: bool,
    /// The outermost tunnel that it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Encapsulation>,
    #[serde(skip)]
    pub fragment: Option<Fragment>,
    /// TCP: the receive window, unscaled.
    #[serde(skip)]
    pub window: u16,
    /// TCP: the sender's timestamp, which tells a retransmission from its original. 0 if there is none.
    #[serde(skip)]
    pub timestamp: u32,
    /// TCP: the largest segment that a SYN's sender takes. 0 if it does not say.
    #[serde(skip)]
    pub mss: u16,
}

/// The part of a datagram that an IP fragment carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment {
    pub id: u32,
    pub offset: u32,
    pub bytes: u32,
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Body {
    Tcp {
        seq: u32,
        ack: u32,
        flags: TcpFlags,
    },
    Datagram,
    Echo {
        reply: bool,
        seq: u16,
    },
    Error(IcmpError),
    /// A later fragment, or a header that is cut short: it has no ports to find its flow by.
    Fragment,
    /// ICMP that is no flow's traffic, such as neighbour discovery.
    Control,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Encapsulation {
    pub outer: Tuple,
    /// Absent for IPIP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vni: Option<Vni>,
    /// Bytes that the tunnel adds.
    pub overhead: u16,
    pub ttl: u8,
    /// The outer UDP header has a checksum.
    pub checksummed: bool,
    /// This is only the first fragment of the tunnel packet.
    pub fragmented: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(transparent)]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    pub const FIN: u8 = pnet::tcp::TcpFlags::FIN;
    pub const SYN: u8 = pnet::tcp::TcpFlags::SYN;
    pub const RST: u8 = pnet::tcp::TcpFlags::RST;
    pub const PSH: u8 = pnet::tcp::TcpFlags::PSH;
    pub const ACK: u8 = pnet::tcp::TcpFlags::ACK;

    pub fn has(self, bits: u8) -> bool {
        self.0 & bits != 0
    }
}

impl Packet {
    pub fn parse(event: &Event) -> Option<Self> {
        parse(&event.headers, event.length, 0)
    }

    /// No flag is set unless it is TCP.
    pub fn flags(&self) -> TcpFlags {
        match self.body {
            Body::Tcp { flags, .. } => flags,
            _ => TcpFlags::default(),
        }
    }

    pub fn seq(&self) -> Option<u32> {
        if let Body::Tcp { seq, .. } = self.body { Some(seq) } else { None }
    }

    pub fn is_syn(&self) -> bool {
        self.flags().has(TcpFlags::SYN) && !self.flags().has(TcpFlags::ACK)
    }

    pub fn is_reset(&self) -> bool {
        self.flags().has(TcpFlags::RST)
    }

    pub fn is_fin(&self) -> bool {
        self.flags().has(TcpFlags::FIN)
    }

    /// The sequence numbers that a segment's SYN or data take: the first, and the one after the last.
    pub fn content(&self) -> Option<(u32, u32)> {
        let Body::Tcp { seq, flags, .. } = self.body else { return None };
        let length = self.payload.saturating_add(flags.has(TcpFlags::SYN).into());
        (length > 0 && !flags.has(TcpFlags::RST)).then_some((seq, seq.wrapping_add(length)))
    }

    pub fn carries(&self, wanted: u32) -> bool {
        self.content().is_some_and(|(start, end)| wanted.wrapping_sub(start) < end.wrapping_sub(start))
    }

    /// What a segment other than a reset acknowledges.
    pub fn ack(&self) -> Option<u32> {
        let Body::Tcp { ack, flags, .. } = self.body else { return None };
        (flags.has(TcpFlags::ACK) && !flags.has(TcpFlags::RST)).then_some(ack)
    }

    pub fn is_later_fragment(&self) -> bool {
        self.fragment.is_some_and(|fragment| fragment.offset > 0)
    }

    /// The packets that an offloaded one is on the wire. Any other packet is just itself.
    pub fn segments(self, gso_size: u16) -> impl Iterator<Item = Self> {
        let size = if gso_size == 0 { self.payload } else { gso_size.into() }.max(1);
        let count = self.payload.div_ceil(size).clamp(1, MAX_SEGMENTS);
        (0..count).map(move |index| {
            let offset = index * size;
            let payload = size.min(self.payload - offset);
            let body = match self.body {
                Body::Tcp { seq, ack, flags } if count > 1 => {
                    let only_last = if index + 1 < count { TcpFlags::FIN | TcpFlags::PSH } else { 0 };
                    Body::Tcp { seq: seq.wrapping_add(offset), ack, flags: TcpFlags(flags.0 & !only_last) }
                }
                body => body,
            };
            let ip_id = if self.tuple.dst.is_ipv4() { self.ip_id.wrapping_add(index as u16) } else { 0 };
            Self { body, payload, length: self.length.saturating_sub(self.payload - payload), ip_id, ..self }
        })
    }

    pub fn error(&self) -> Option<&IcmpError> {
        match &self.body {
            Body::Error(error) => Some(error),
            _ => None,
        }
    }

    /// The size of the largest packet that this one is on the wire, tunnel included.
    pub fn wire_size(&self, gso_size: u16) -> u32 {
        let cut = if gso_size == 0 { 0 } else { self.payload.saturating_sub(gso_size.into()) };
        self.length.saturating_sub(cut).saturating_add(self.tunnel.map_or(0, |tunnel| tunnel.overhead.into()))
    }

    /// Its own TTL, and its tunnel's.
    pub fn ttls(&self) -> (u8, Option<u8>) {
        (self.ttl, self.tunnel.map(|tunnel| tunnel.ttl))
    }

    /// The outermost source address, and whether that is a tunnel's.
    pub fn origin(&self) -> (IpAddr, bool) {
        self.tunnel.map_or((self.own_tuple().src, false), |tunnel| (tunnel.outer.src, true))
    }

    /// The addresses in the packet's own IP header, which for an ICMP error are not its flow's.
    pub fn own_tuple(&self) -> Tuple {
        self.error().map_or(self.tuple, IcmpError::tuple)
    }
}

/// What kind of packet it is, in a word or two.
impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.body {
            Body::Tcp { .. } if self.is_reset() => f.write_str("RST"),
            Body::Tcp { .. } if self.is_syn() => f.write_str("SYN"),
            Body::Tcp { flags, .. } if flags.has(TcpFlags::SYN) => f.write_str("SYN-ACK"),
            Body::Tcp { flags, .. } if self.payload == 0 && flags.has(TcpFlags::FIN) => f.write_str("FIN"),
            Body::Tcp { .. } if self.payload == 0 => f.write_str("ACK"),
            Body::Tcp { .. } => write!(f, "{}-byte segment", self.payload),
            Body::Datagram => write!(f, "{}-byte datagram", self.payload),
            Body::Echo { reply: false, .. } => f.write_str("echo request"),
            Body::Echo { reply: true, .. } => f.write_str("echo reply"),
            Body::Error(error) => write!(f, "{error}"),
            Body::Fragment => f.write_str("fragment"),
            Body::Control => f.write_str("ICMP message"),
        }
    }
}

/// An IP header, and what follows it.
struct Network<'a> {
    packet: Packet,
    /// From the transport header on; empty in a later fragment.
    transport: &'a [u8],
}

/// `available` is the skb's length from `bytes` on, which stands in where a large offloaded packet's is 0.
fn network(bytes: &[u8], available: u32) -> Option<Network<'_>> {
    let (src, dst, mut proto, length, ip_id, ttl, dont_fragment);
    let (mut offset, mut fragment_id, mut fragment_offset, mut more_fragments);
    match bytes.first()? >> 4 {
        4 => {
            let ip = Ipv4Packet::new(bytes).filter(|ip| ip.get_header_length() >= 5)?;
            (src, dst) = (IpAddr::from(ip.get_source()), IpAddr::from(ip.get_destination()));
            (proto, ip_id, ttl) = (ip.get_next_level_protocol().0, ip.get_identification(), ip.get_ttl());
            length = u32::from(ip.get_total_length());
            offset = usize::from(ip.get_header_length()) * 4;
            dont_fragment = ip.get_flags() & Ipv4Flags::DontFragment != 0;
            more_fragments = ip.get_flags() & Ipv4Flags::MoreFragments != 0;
            (fragment_id, fragment_offset) = (u32::from(ip_id), u32::from(ip.get_fragment_offset()) * 8);
        }
        6 => {
            let ip = Ipv6Packet::new(bytes)?;
            (src, dst) = (IpAddr::from(ip.get_source()), IpAddr::from(ip.get_destination()));
            (proto, ip_id, ttl, dont_fragment) = (ip.get_next_header().0, 0, ip.get_hop_limit(), true);
            length = if ip.get_payload_length() == 0 { 0 } else { u32::from(ip.get_payload_length()) + 40 };
            (offset, fragment_id, fragment_offset, more_fragments) = (40, 0, 0, false);
            while fragment_offset == 0
                && let Some(extension) = bytes.get(offset..).and_then(ExtensionPacket::new)
            {
                let words = usize::from(extension.get_hdr_ext_len());
                let size = match proto {
                    0 | 43 | 60 => (words + 1) * 8,
                    51 => (words + 2) * 4,
                    44 => {
                        let header = FragmentPacket::new(bytes.get(offset..)?)?;
                        let field = header.get_fragment_offset_with_flags();
                        (fragment_id, fragment_offset, more_fragments) =
                            (header.get_id(), u32::from(field & !7), field & 1 != 0);
                        8
                    }
                    _ => break,
                };
                (proto, offset) = (extension.get_next_header().0, offset + size);
            }
        }
        _ => return None,
    }
    let length = if length == 0 { available } else { length };
    let payload = length.saturating_sub(offset as u32);
    let fragment =
        Fragment { id: fragment_id, offset: fragment_offset, bytes: payload, is_last: !more_fragments };
    let packet = Packet {
        tuple: Tuple { proto: Proto(proto), src, sport: 0, dst, dport: 0 },
        body: Body::Fragment,
        length,
        payload,
        ip_id,
        ttl,
        dont_fragment,
        tunnel: None,
        fragment: (more_fragments || fragment_offset > 0).then_some(fragment),
        window: 0,
        timestamp: 0,
        mss: 0,
    };
    let transport = if fragment_offset > 0 { &[] } else { bytes.get(offset..).unwrap_or_default() };
    Some(Network { packet, transport })
}

fn parse(bytes: &[u8], available: u32, depth: u8) -> Option<Packet> {
    if depth > MAX_DEPTH {
        return None;
    }
    let Network { mut packet, transport } = network(bytes, available)?;
    let more_fragments = packet.fragment.is_some_and(|fragment| !fragment.is_last);
    // Every transport's first 8 bytes, which is all that an ICMP error quotes, begin as UDP's do.
    let Some(start) = UdpPacket::new(transport) else { return Some(packet) };
    if packet.tuple.proto.has_ports() {
        (packet.tuple.sport, packet.tuple.dport) = (start.get_source(), start.get_destination());
    }
    let inside = |inner: &[u8], vni: Option<Vni>, checksummed: bool| {
        let overhead = u16::try_from(bytes.len() - inner.len()).ok()?;
        let inner = parse(inner, available.saturating_sub(overhead.into()), depth + 1)?;
        let (outer, ttl, fragmented) = (packet.tuple, packet.ttl, more_fragments);
        Some(Packet {
            tunnel: Some(Encapsulation { outer, vni, overhead, ttl, checksummed, fragmented }),
            ..inner
        })
    };
    match packet.tuple.proto {
        Proto::TCP => {
            let mut whole = [0; 20];
            whole.iter_mut().zip(transport).for_each(|(to, from)| *to = *from);
            let tcp = TcpPacket::new(&whole)?;
            packet.payload = packet.payload.saturating_sub(u32::from(tcp.get_data_offset()) * 4);
            let flags = TcpFlags(tcp.get_flags());
            packet.body = Body::Tcp { seq: tcp.get_sequence(), ack: tcp.get_acknowledgement(), flags };
            // A capture's snap length may cut off the window, which is then not known to be closed.
            packet.window = if transport.len() < 16 { u16::MAX } else { tcp.get_window() };
            packet.timestamp = option(transport, TIMESTAMPS).map_or(0, u32::from_be_bytes);
            if flags.has(TcpFlags::SYN) {
                packet.mss = option(transport, MSS).map_or(0, u16::from_be_bytes);
            }
        }
        Proto::UDP => {
            // The probes keep bytes past a UDP header only where they are VXLAN's.
            let tunnelled =
                vxlan(transport).and_then(|(vni, ip)| inside(ip, Some(vni), start.get_checksum() != 0));
            if tunnelled.is_some() {
                return tunnelled;
            }
            // A first fragment's UDP header has the whole datagram's length.
            let whole = if more_fragments { start.get_length().into() } else { packet.payload };
            (packet.payload, packet.body) = (whole.saturating_sub(8), Body::Datagram);
        }
        Proto::IPIP | Proto::IPV6 => return inside(transport, None, false).or(Some(packet)),
        Proto::ICMP | Proto::ICMPV6 => return icmp(packet, transport, depth),
        _ => packet.body = Body::Datagram,
    }
    Some(packet)
}

/// The first bytes of the option with this kind and length. Kind 1 is padding.
fn option<const N: usize>(tcp: &[u8], wanted: [u8; 2]) -> Option<[u8; N]> {
    let mut options = tcp.get(20..)?;
    loop {
        options = match options {
            [1, rest @ ..] => rest,
            [kind, length, value @ ..] if [*kind, *length] == wanted => return value.first_chunk().copied(),
            [2..=u8::MAX, length @ 2..=u8::MAX, ..] => options.get(usize::from(*length)..)?,
            _ => return None,
        };
    }
}

/// The VNI and the inner IP packet.
fn vxlan(udp: &[u8]) -> Option<(Vni, &[u8])> {
    let vni = Vni(VxlanPacket::new(udp.get(8..)?)?.get_vni());
    let frame = udp.get(16..)?;
    let mut offset = EthernetPacket::minimum_packet_size();
    if EthernetPacket::new(frame)?.get_ethertype() == EtherTypes::Vlan {
        offset += 4;
    }
    Some((vni, frame.get(offset..)?))
}

fn icmp(mut packet: Packet, message: &[u8], depth: u8) -> Option<Packet> {
    let echo = EchoRequestPacket::new(message)?;
    let (kind, code) = (echo.get_icmp_type().0, echo.get_icmp_code().0);
    packet.payload = packet.payload.saturating_sub(8);
    packet.body = Body::Control;
    match (packet.tuple.proto, kind) {
        (Proto::ICMP, 0 | 8) | (Proto::ICMPV6, 128 | 129) => {
            (packet.tuple.sport, packet.tuple.dport) = (echo.get_identifier(), echo.get_identifier());
            packet.body = Body::Echo { reply: matches!(kind, 0 | 129), seq: echo.get_sequence_number() };
        }
        (Proto::ICMP, 3 | 11 | 12) | (Proto::ICMPV6, 1..=4) => {
            let Some(quoted) = parse(message.get(8..)?, 0, depth + 1) else { return Some(packet) };
            packet.body = Body::Error(IcmpError {
                from: packet.tuple.src,
                to: packet.tuple.dst,
                icmp_type: kind,
                code,
                mtu: DestinationUnreachablePacket::new(message)?.get_next_hop_mtu(),
                quoted_seq: if let Body::Tcp { seq, .. } = quoted.body { Some(seq) } else { None },
                about_tunnel: quoted.tunnel.is_some(),
            });
            packet.tuple = quoted.tuple;
        }
        _ => {}
    }
    Some(packet)
}
