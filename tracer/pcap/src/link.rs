//! Finds the IP packet in a frame, and what the link layer says about it.

use podpath_recording::EventKind;

// From tcpdump.org's list of link types. Some systems write their own number for raw IP.
const NULL: u32 = 0;
const ETHERNET: u32 = 1;
const RAW: [u32; 5] = [12, 14, 101, 228, 229];
const LOOP: u32 = 108;
const LINUX_SLL: u32 = 113;
const LINUX_SLL2: u32 = 276;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN_TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];

const PACKET_BROADCAST: u8 = 1;
const PACKET_MULTICAST: u8 = 2;
const PACKET_OUTGOING: u8 = 4;

pub struct LinkHeader {
    /// Where the IP packet starts.
    pub length: usize,
    pub direction: Option<EventKind>,
    /// The kernel's index of the device.
    pub ifindex: Option<u32>,
}

pub fn is_supported(link_type: u32) -> bool {
    matches!(link_type, NULL | ETHERNET | LOOP) || RAW.contains(&link_type) || is_cooked(link_type)
}

pub fn is_cooked(link_type: u32) -> bool {
    matches!(link_type, LINUX_SLL | LINUX_SLL2)
}

/// None for a frame that is not IP, or is not for one host.
pub fn parse(link_type: u32, frame: &[u8]) -> Option<LinkHeader> {
    let half = |at: usize| Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?));
    let (mut protocol, mut length, packet_type, ifindex) = match link_type {
        ETHERNET if frame.first()? & 1 != 0 => return None,
        ETHERNET => (half(12)?, 14, None, None),
        LINUX_SLL => (half(14)?, 16, Some(frame[1]), None),
        LINUX_SLL2 => {
            let ifindex = u32::from_be_bytes(*frame.get(4..)?.first_chunk()?);
            (half(0)?, 20, Some(*frame.get(10)?), Some(ifindex))
        }
        NULL | LOOP => return Some(LinkHeader { length: 4, direction: None, ifindex: None }),
        _ => return Some(LinkHeader { length: 0, direction: None, ifindex: None }),
    };
    while VLAN_TAGS.contains(&protocol) {
        (protocol, length) = (half(length + 2)?, length + 4);
    }
    let direction = match packet_type {
        Some(PACKET_BROADCAST | PACKET_MULTICAST) => return None,
        Some(PACKET_OUTGOING) => Some(EventKind::Transmit),
        other => other.map(|_| EventKind::Receive),
    };
    matches!(protocol, IPV4 | IPV6).then_some(LinkHeader { length, direction, ifindex })
}
