//! Cuts a packet off after its last header. The walk is the probes' own, so a capture keeps what a trace keeps.

use podpath_common::{Class, MAX_HEADERS, Tables, Walk, Window, proto};

/// The standard port, and Linux's default, which flannel uses.
pub const VXLAN_PORTS: [u16; 2] = [4789, 8472];
/// The flag for a valid VNI, and reserved bits.
const VXLAN_START: [u8; 4] = [8, 0, 0, 0];
/// A TCP header's window, checksum and urgent pointer. A segment can be judged without them.
const TCP_TAIL: usize = 6;

pub enum Found<'a> {
    Headers(&'a [u8]),
    /// The snap length cut off a header that the analysis needs.
    Cut,
    NotIp,
}

pub struct HeaderWalker {
    tables: Box<Tables>,
    window: Window,
}

impl Default for HeaderWalker {
    fn default() -> Self {
        let mut tables = Box::new(Tables::EMPTY);
        for (index, port) in VXLAN_PORTS.into_iter().enumerate() {
            let [high, low] = port.to_be_bytes();
            tables.port[0][usize::from(high)] |= 1 << index;
            tables.port[1][usize::from(low)] |= 1 << index;
            tables.vxlan |= 1 << index;
        }
        Self { tables, window: Window([0; _]) }
    }
}

impl HeaderWalker {
    /// `packet` is what was captured of an IP packet of this length.
    pub fn find<'a>(&mut self, packet: &'a [u8], length: u32) -> Found<'a> {
        let Some(version @ (4 | 6)) = packet.first().map(|byte| byte >> 4) else { return Found::NotIp };
        let available = packet.len().min(MAX_HEADERS);
        self.window.0[..available].copy_from_slice(&packet[..available]);
        let walk = self.walk(version, available);
        if walk.cut_short && packet.len() < length as usize {
            self.window.0[available..][..TCP_TAIL].fill(0);
            let longer = self.walk(version, available + TCP_TAIL);
            if longer.cut_short || longer.tuple.proto != proto::TCP || longer.class == Class::IcmpError {
                return Found::Cut;
            }
        }
        let (headers, rest) = packet.split_at(walk.end);
        let is_vxlan = walk.tuple.proto == proto::UDP && self.tables.is_vxlan(walk.tuple.dport);
        // The walk ends at a VXLAN header only if that carries something else than IP, such as ARP.
        if headers.is_empty() || (is_vxlan && walk.class == Class::Ordinary && rest.starts_with(&VXLAN_START))
        {
            return Found::NotIp;
        }
        Found::Headers(headers)
    }

    fn walk(&self, version: u8, available: usize) -> Walk {
        let mut walk = Walk::default();
        walk.start(version, available);
        for _ in 0..Walk::MAX_LAYERS {
            if !walk.has_more() || !walk.step(&self.window, &self.tables) {
                break;
            }
        }
        walk
    }
}

/// What the IP header says. An offloaded packet's may be 0.
pub fn ip_length(packet: &[u8]) -> Option<u32> {
    let (at, header) = if packet.first()? >> 4 == 4 { (2, 0) } else { (4, 40) };
    let length = u16::from_be_bytes(*packet.get(at..)?.first_chunk()?);
    (length != 0).then_some(u32::from(length) + header)
}
