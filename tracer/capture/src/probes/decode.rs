//! From the ring's records to the recording's events.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytes::Bytes;
use podpath_common::{Kind, RawEvent, Verdict};

use podpath_recording::{
    Conntrack, CtState, Event, EventKind, Hook, HookVerdict, IfIndex, Mark, NetnsId, Proto, SiteId, Time,
    Tuple,
};

/// The kernel's `ip_conntrack_info` for a packet that is exempt from tracking.
const UNTRACKED: u8 = 7;

/// A record's fixed part, and the packet's headers.
pub fn split(record: &[u8]) -> Option<(RawEvent, &[u8])> {
    let (fixed, headers) = record.split_at_checked(size_of::<RawEvent>())?;
    // SAFETY: there are enough bytes, and a `RawEvent` is all integers.
    Some((unsafe { fixed.as_ptr().cast::<RawEvent>().read_unaligned() }, headers))
}

pub fn event(raw: &RawEvent, headers: &[u8], time: Time, site: impl FnOnce() -> SiteId) -> Option<Event> {
    let hook = || {
        use Hook::{Forward, Input, Output, Postrouting, Prerouting};
        [Prerouting, Input, Forward, Output, Postrouting].get(usize::from(raw.hook)).copied()
    };
    let kind = match Kind::ALL.get(raw.kind as usize)? {
        Kind::Receive => EventKind::Receive,
        Kind::Transmit => EventKind::Transmit,
        Kind::Drop => EventKind::Drop(site()),
        Kind::HookEntry => EventKind::HookEntry(hook()?),
        Kind::HookVerdict => EventKind::HookVerdict(hook()?, verdict(raw)?),
    };
    let device = |index| (index != 0).then_some(IfIndex(index));
    Some(Event {
        time,
        kind,
        netns: NetnsId(raw.netns),
        device: device(raw.device),
        input_device: device(raw.input_device),
        route_device: device(raw.route_device),
        mark: Mark(raw.mark),
        length: unpadded_length(raw, headers),
        gso_size: raw.gso_size,
        conntrack: conntrack(raw),
        untracked: raw.ct_info == UNTRACKED,
        skipped: raw.skipped,
        headers: Bytes::copy_from_slice(headers),
    })
}

fn verdict(raw: &RawEvent) -> Option<HookVerdict> {
    Some(match Verdict::ALL.get(usize::from(raw.verdict))? {
        Verdict::Accept => HookVerdict::Accept,
        Verdict::Drop => HookVerdict::Drop,
        Verdict::Stolen => HookVerdict::Stolen,
    })
}

/// A short packet still has Ethernet's padding when it is received. One of over 64 KiB states no length.
fn unpadded_length(raw: &RawEvent, headers: &[u8]) -> u32 {
    let stated = match *headers {
        [first, _, high, low, ..] if first >> 4 == 4 => u32::from(u16::from_be_bytes([high, low])),
        [_, _, _, _, high, low, ..] => 40 + u32::from(u16::from_be_bytes([high, low])),
        _ => 0,
    };
    if raw.gso_size == 0 && stated as usize >= headers.len() { raw.length.min(stated) } else { raw.length }
}

fn conntrack(raw: &RawEvent) -> Option<Conntrack> {
    use CtState::{Established, New, Related};
    if raw.has_ct == 0 {
        return None;
    }
    let states = [(Established, false), (Related, false), (New, false), (Established, true), (Related, true)];
    let &(state, is_reply) = states.get(usize::from(raw.ct_info))?;
    let [original, reply] = raw.ct_tuples.map(tuple);
    Some(Conntrack { state, is_reply, status: raw.ct_status, original, reply })
}

fn tuple(raw: podpath_common::Tuple) -> Tuple {
    let address = |words: [u32; 4]| -> IpAddr {
        if raw.family == podpath_common::Tuple::IPV4 {
            Ipv4Addr::from_bits(u32::from_be(words[0])).into()
        } else {
            let bits = words.into_iter().fold(0, |bits, word| bits << 32 | u128::from(u32::from_be(word)));
            Ipv6Addr::from_bits(bits).into()
        }
    };
    let proto = Proto(raw.proto);
    let (sport, dport) = match (u16::from_be(raw.sport), u16::from_be(raw.dport)) {
        ports if proto.has_ports() => ports,
        (id, _) if proto.is_icmp() => (id, id),
        _ => (0, 0),
    };
    Tuple { proto, src: address(raw.src), sport, dst: address(raw.dst), dport }
}
