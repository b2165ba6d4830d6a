//! The headers of a packet on the wire, outside and inside a tunnel.

use std::net::{IpAddr, SocketAddr};

use pnet::ip::IpNextHeaderProtocols as Protocols;
use pnet::ipv4::{self, Ipv4Packet, MutableIpv4Packet};
use pnet::ipv6::{Ipv6Packet, MutableIpv6Packet};
use pnet::tcp::{TcpFlags, TcpPacket};
use pnet::udp::UdpPacket;

pub(super) const ETHERNET_HEADER: usize = 14;
pub(super) const UDP_HEADER: usize = 8;
pub(super) const VXLAN_HEADER: usize = 8;
pub(super) const IPV4_HEADER: usize = 20;
pub(super) const IPV6_HEADER: usize = 40;
const FRAGMENT_HEADER: usize = 8;
/// How a VXLAN header starts, on whatever port: the flag for a valid VNI, and reserved bits.
const VXLAN_FLAGS: [u8; 4] = [8, 0, 0, 0];

/// What a filter sees of a packet.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Packet {
    /// Of the outer IP packet.
    pub length: usize,
    /// Counts from 1 in each direction, since its conditions were set.
    pub number: u64,
    pub outer: Header,
    /// Inside VXLAN or IP-in-IP. Without a tunnel it is the same as `outer`.
    pub inner: Header,
}

/// An IP header, and the TCP or UDP header after it.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: u8,
    /// 0 where the packet has no ports.
    pub source_port: u16,
    pub destination_port: u16,
    /// A fragment other than the first.
    pub later_fragment: bool,
    /// The number of bytes after these headers.
    pub payload: usize,
    pub(super) tcp: Option<Tcp>,
    /// Where the IP header starts, counted from the outer one.
    pub(super) offset: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tcp {
    pub flags: u8,
    pub sequence: u32,
    pub acknowledgement: u32,
}

impl Packet {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let outer = Header::parse(bytes, 0)?;
        let inner = outer.tunnelled(bytes).and_then(|offset| Header::parse(bytes, offset)).unwrap_or(outer);
        Some(Self { length: bytes.len(), number: 0, outer, inner })
    }

    /// Multicast and neighbour discovery belong to the link, not to a path between two nodes.
    pub(super) fn is_link_local(&self, bytes: &[u8]) -> bool {
        let discovery = self.outer.protocol == Protocols::Icmpv6.0
            && !self.outer.later_fragment
            && matches!(bytes.get(self.length - self.outer.payload), Some(133..=137));
        discovery || self.outer.destination.is_multicast()
    }
}

impl Header {
    pub fn has_port(&self, port: u16) -> bool {
        self.source_port == port || self.destination_port == port
    }

    /// The first packet of a TCP handshake.
    pub fn is_syn(&self) -> bool {
        self.tcp.is_some_and(|tcp| tcp.flags & (TcpFlags::SYN | TcpFlags::ACK) == TcpFlags::SYN)
    }

    pub(super) fn endpoints(&self) -> (SocketAddr, SocketAddr) {
        ((self.source, self.source_port).into(), (self.destination, self.destination_port).into())
    }

    fn parse(bytes: &[u8], offset: usize) -> Option<Self> {
        let mut header = Self::parse_ip(bytes.get(offset..)?)?;
        header.offset = offset;
        let transport = &bytes[bytes.len() - header.payload..];
        if header.later_fragment {
            return Some(header);
        }
        if header.protocol == Protocols::Tcp.0 {
            let tcp = TcpPacket::new(transport)?;
            (header.source_port, header.destination_port) = (tcp.get_source(), tcp.get_destination());
            header.payload = transport.len().checked_sub(4 * usize::from(tcp.get_data_offset()))?;
            let (sequence, acknowledgement) = (tcp.get_sequence(), tcp.get_acknowledgement());
            header.tcp = Some(Tcp { flags: tcp.get_flags(), sequence, acknowledgement });
        } else if header.protocol == Protocols::Udp.0 {
            let udp = UdpPacket::new(transport)?;
            (header.source_port, header.destination_port) = (udp.get_source(), udp.get_destination());
            header.payload -= UDP_HEADER;
        }
        Some(header)
    }

    fn parse_ip(bytes: &[u8]) -> Option<Self> {
        let header = |source: IpAddr, destination: IpAddr, protocol, later_fragment, length: usize| {
            Some(Self {
                source,
                destination,
                protocol,
                source_port: 0,
                destination_port: 0,
                later_fragment,
                payload: bytes.len().checked_sub(length)?,
                tcp: None,
                offset: 0,
            })
        };
        if bytes.first()? >> 4 == 4 {
            let ip = Ipv4Packet::new(bytes)?;
            let (protocol, length) =
                (ip.get_next_level_protocol().0, 4 * usize::from(ip.get_header_length()));
            let later_fragment = ip.get_fragment_offset() > 0;
            return header(
                ip.get_source().into(),
                ip.get_destination().into(),
                protocol,
                later_fragment,
                length,
            );
        }
        let ip = Ipv6Packet::new(bytes).filter(|ip| ip.get_version() == 6)?;
        let (source, destination) = (ip.get_source().into(), ip.get_destination().into());
        if ip.get_next_header() != Protocols::Ipv6Frag {
            return header(source, destination, ip.get_next_header().0, false, IPV6_HEADER);
        }
        let &[protocol, _, high, low] = bytes.get(IPV6_HEADER..)?.first_chunk()?;
        let later_fragment = u16::from_be_bytes([high, low]) >> 3 > 0;
        header(source, destination, protocol, later_fragment, IPV6_HEADER + FRAGMENT_HEADER)
    }

    /// Where the IP packet inside this one starts.
    fn tunnelled(&self, bytes: &[u8]) -> Option<usize> {
        let start = bytes.len() - self.payload;
        if self.later_fragment {
            None
        } else if self.protocol == Protocols::Ipv4.0 {
            Some(start)
        } else {
            let (vxlan, frame) = bytes[start..].split_at_checked(VXLAN_HEADER)?;
            let is_vxlan = self.protocol == Protocols::Udp.0 && vxlan.starts_with(&VXLAN_FLAGS);
            (is_vxlan && carries_ip(frame)).then_some(start + VXLAN_HEADER + ETHERNET_HEADER)
        }
    }
}

pub(super) fn carries_ip(frame: &[u8]) -> bool {
    matches!(frame.get(12..ETHERNET_HEADER), Some([0x08, 0x00] | [0x86, 0xdd]))
}

/// A routed fabric forwards each packet twice, into the wire and out of it, and should count as one router.
pub(super) fn restore_ttl(bytes: &mut [u8], header: &Header) {
    if header.source.is_ipv6() {
        if let Some(mut ip) = MutableIpv6Packet::new(bytes) {
            ip.set_hop_limit(ip.get_hop_limit().saturating_add(1));
        }
    } else if let Some(mut ip) = MutableIpv4Packet::new(bytes) {
        ip.set_ttl(ip.get_ttl().saturating_add(1));
        ip.set_checksum(ipv4::checksum(&ip.to_immutable()));
    }
}
