//! The exact filter, for drops, hooks, IPv6 and whatever passes `fast_path`. It rules out plain and tunnelled
//! packets without copying them, and leaves anything unusual to the full header walk in `record`.

use podpath_common::{Kind, Tuple, proto};

use crate::followed;
use crate::kernel::{filter, peek, settings};
use crate::skb::{ETH_IPV4, ETH_IPV6, IPV4, PLAIN_IPV4, Skb, Span, UDP, VXLAN_AND_ETHERNET, high};

const IPV6: usize = 40;

enum Relevance {
    Unrelated,
    /// The packet itself is unrelated, but may carry another packet at this offset.
    Tunnel(usize),
    MayMatch,
}

#[inline(always)]
pub fn may_match(skb: Skb, kind: Kind) -> bool {
    let protocol = skb.protocol();
    if protocol != ETH_IPV4 && protocol != ETH_IPV6 {
        return Skb::is_tagged(protocol);
    }
    let span = skb.span(kind);
    headers_may_match(span.start, span.linear) || kind != Kind::Receive && entry_matches(skb, kind)
}

/// A function of its own, so that its stack is free again for `record`: a chain of calls gets 512 bytes.
#[inline(never)]
fn headers_may_match(start: usize, linear: isize) -> bool {
    let span = Span { start, linear, access: settings().access };
    match classify(span) {
        Relevance::Unrelated => false,
        Relevance::MayMatch => true,
        Relevance::Tunnel(offset) => !matches!(classify(span.after(offset)), Relevance::Unrelated),
    }
}

#[inline(always)]
fn classify(span: Span) -> Relevance {
    let filter = filter();
    if span.linear < (IPV4 + UDP) as isize {
        return Relevance::MayMatch;
    }
    let [a, b, c] = span.words(0);
    let (length, protocol, src, dst, pair, transport);
    if a & PLAIN_IPV4 == 0x45 {
        (length, protocol, transport) = (IPV4, (b >> 8) as u8, high(c));
        (src, dst) = (filter.by_v4(high(b)), filter.by_v4(c as u32));
        pair = high(b) ^ c as u32;
    } else if a & 0xf0 == 0x60 && span.linear >= (IPV6 + UDP) as isize {
        let [d, e, f] = span.words(24);
        (length, protocol, transport) = (IPV6, (a >> 48) as u8, f as u32);
        src = filter.by_v6([b as u32, high(b), c as u32, high(c)]);
        dst = filter.by_v6([d as u32, high(d), e as u32, high(e)]);
        pair = high(c) ^ high(e);
    } else {
        return Relevance::MayMatch;
    }
    let (sport, dport) = (transport as u16, (transport >> 16) as u16);
    if filter.allows(src, dst, protocol, Some((sport, dport))) || followed::may_contain(pair) {
        return Relevance::MayMatch;
    }
    if protocol == proto::TCP {
        return Relevance::Unrelated;
    }
    if protocol == proto::UDP {
        let inner = length + UDP + VXLAN_AND_ETHERNET;
        return if filter.is_vxlan(dport) { Relevance::Tunnel(inner) } else { Relevance::Unrelated };
    }
    match (protocol, transport as u8) {
        (proto::IPIP | proto::IPV6, _) => Relevance::Tunnel(length),
        (proto::ICMP, 0 | 8) | (proto::ICMPV6, 128 | 129) => Relevance::Unrelated,
        _ if proto::is_icmp(protocol) || length == IPV6 && proto::is_extension(protocol) => {
            Relevance::MayMatch
        }
        _ => Relevance::Unrelated,
    }
}

/// The NAT bits of the entry's status would be quicker to read, but IPVS sets none.
#[inline(always)]
pub fn entry_matches(skb: Skb, kind: Kind) -> bool {
    let conntrack = skb.conntrack();
    let Some(entry) = conntrack.entry() else { return false };
    let (own, other) = conntrack.tuple_offsets();
    let matches = |offset| tuple_matches(entry + offset);
    // A packet that is being sent is past all NAT, so it is the other tuple's reverse, and was just ruled out.
    matches(own) || kind != Kind::Transmit && matches(other)
}

#[inline(never)]
fn tuple_matches(address: usize) -> bool {
    filter().matches(&peek::<Tuple>(address), true)
}
