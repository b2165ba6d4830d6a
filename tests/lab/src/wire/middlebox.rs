//! A stateful firewall or load balancer on the wire, which follows TCP connections and breaks some.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use pnet::ip::{IpNextHeaderProtocol, IpNextHeaderProtocols as Protocols};
use pnet::tcp::{MutableTcpPacket, TcpFlags};
use pnet::{ipv4, ipv6, util};

use super::packet::{ETHERNET_HEADER, IPV4_HEADER, IPV6_HEADER, UDP_HEADER, VXLAN_HEADER};
use super::{Header, Packet};

const TCP_HEADER: usize = 20;
const TTL: u8 = 64;

/// Once it has broken a connection, no more of its packets pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Middlebox {
    /// It forgets a connection that was idle for so long, and drops its packets in silence.
    ForgetsIdle(Duration),
    /// It forgets such a connection too, and resets it at its next packet.
    ResetsIdle(Duration, Toward),
    /// It lets the handshake pass, and resets the connection at its first data.
    ResetsFirstData(Toward),
}

/// Which end of a connection gets a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Toward {
    Client,
    Server,
    Both,
}

/// What becomes of a packet that does not pass.
#[derive(Default)]
pub(super) struct Blocked {
    pub reset_sender: bool,
    pub reset_receiver: bool,
}

struct Connection {
    client: SocketAddr,
    last_packet: Instant,
    broken: bool,
}

pub(super) struct Connections {
    middlebox: Middlebox,
    /// By both endpoints, the lower one first.
    known: HashMap<(SocketAddr, SocketAddr), Connection>,
}

impl Connections {
    pub fn new(middlebox: Middlebox) -> Self {
        Self { middlebox, known: HashMap::new() }
    }

    /// `None` if the packet passes.
    pub fn inspect(&mut self, header: &Header, now: Instant) -> Option<Blocked> {
        let (tcp, (sender, receiver)) = (header.tcp?, header.endpoints());
        let key = (sender.min(receiver), sender.max(receiver));
        if header.is_syn() {
            self.known.remove(&key);
        }
        let connection =
            self.known.entry(key).or_insert(Connection { client: sender, last_packet: now, broken: false });
        let idle = now - std::mem::replace(&mut connection.last_packet, now);
        let (breaks, toward) = match self.middlebox {
            Middlebox::ForgetsIdle(timeout) => (idle > timeout, None),
            Middlebox::ResetsIdle(timeout, toward) => (idle > timeout, Some(toward)),
            Middlebox::ResetsFirstData(toward) => (header.payload > 0, Some(toward)),
        };
        let was_broken = connection.broken;
        connection.broken |= breaks;
        if !connection.broken {
            return None;
        }
        // Nothing answers a reset.
        let Some(toward) = toward.filter(|_| tcp.flags & TcpFlags::RST == 0) else {
            return Some(Blocked::default());
        };
        let gets_reset =
            |end| toward != if end == connection.client { Toward::Server } else { Toward::Client };
        Some(Blocked {
            reset_sender: gets_reset(sender),
            reset_receiver: gets_reset(receiver) && !was_broken,
        })
    }
}

/// Which way a reset goes, compared with the packet that caused it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Same,
    Back,
}

impl Direction {
    fn order<T>(self, (from, to): (T, T)) -> (T, T) {
        if self == Self::Same { (from, to) } else { (to, from) }
    }
}

/// A reset in the name of one end of the packet's connection, in the same tunnel and the same frame.
/// `link` is the frame's Ethernet header, if it has one, and `bytes` the rest.
pub(super) fn reset(link: &[u8], bytes: &[u8], packet: &Packet, direction: Direction) -> Option<Vec<u8>> {
    let Packet { outer, inner, .. } = packet;
    let mut built = ip_packet(inner, direction, Protocols::Tcp, reset_segment(inner, direction)?)?;
    if outer.protocol == Protocols::Udp.0 {
        let tunnel = bytes.get(..inner.offset)?.last_chunk::<{ VXLAN_HEADER + ETHERNET_HEADER }>()?;
        let (vxlan, frame) = tunnel.split_at(VXLAN_HEADER);
        let length = u16::try_from(UDP_HEADER + tunnel.len() + built.len()).ok()?;
        let udp = [outer.source_port, outer.destination_port, length, 0].map(u16::to_be_bytes).concat();
        let datagram = [&udp, vxlan, &ethernet(frame, direction), &built].concat();
        built = ip_packet(outer, direction, Protocols::Udp, datagram)?;
    } else if inner.offset > 0 {
        built = ip_packet(outer, direction, Protocols::Ipv4, built)?;
    }
    Some([ethernet(link, direction), built].concat())
}

fn reset_segment(header: &Header, direction: Direction) -> Option<Vec<u8>> {
    let (tcp, mut bytes) = (header.tcp?, vec![0; TCP_HEADER]);
    let (source, destination) = direction.order((header.source_port, header.destination_port));
    let (sequence, acknowledgement) = direction.order((tcp.sequence, tcp.acknowledgement));
    let mut segment = MutableTcpPacket::new(&mut bytes)?;
    segment.set_source(source);
    segment.set_destination(destination);
    segment.set_sequence(sequence);
    segment.set_acknowledgement(acknowledgement);
    segment.set_data_offset(5);
    segment.set_flags(TcpFlags::RST | TcpFlags::ACK);
    Some(bytes)
}

fn ethernet(header: &[u8], direction: Direction) -> Vec<u8> {
    let mut header = header.to_vec();
    if let (Direction::Back, Some(addresses)) = (direction, header.get_mut(..12)) {
        addresses.rotate_left(6);
    }
    header
}

/// Puts an IP header with the addresses of `like` before a payload, and fills in the checksums.
fn ip_packet(
    like: &Header,
    direction: Direction,
    protocol: IpNextHeaderProtocol,
    mut payload: Vec<u8>,
) -> Option<Vec<u8>> {
    let length = u16::try_from(payload.len()).ok()?;
    let checksum_word = if protocol == Protocols::Tcp { 8 } else { 3 };
    let (header, checksum) = match direction.order((like.source, like.destination)) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let mut bytes = vec![0; IPV4_HEADER];
            let mut ip = ipv4::MutableIpv4Packet::new(&mut bytes)?;
            ip.set_version(4);
            ip.set_header_length(5);
            ip.set_total_length(IPV4_HEADER as u16 + length);
            ip.set_ttl(TTL);
            ip.set_next_level_protocol(protocol);
            ip.set_source(source);
            ip.set_destination(destination);
            ip.set_checksum(ipv4::checksum(&ip.to_immutable()));
            (bytes, util::ipv4_checksum(&payload, checksum_word, &[], &source, &destination, protocol))
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let mut bytes = vec![0; IPV6_HEADER];
            let mut ip = ipv6::MutableIpv6Packet::new(&mut bytes)?;
            ip.set_version(6);
            ip.set_payload_length(length);
            ip.set_hop_limit(TTL);
            ip.set_next_header(protocol);
            ip.set_source(source);
            ip.set_destination(destination);
            (bytes, util::ipv6_checksum(&payload, checksum_word, &[], &source, &destination, protocol))
        }
        _ => return None,
    };
    if protocol != Protocols::Ipv4 {
        payload[2 * checksum_word..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
    Some([header, payload].concat())
}
