//! The fast path: every packet that the machine receives or sends comes through here. Plain IPv4, with or
//! without a tunnel, costs a few loads if it is unrelated, or belongs to a traced flow that is over its budget.

use podpath_common::{Kind, mix, proto};

use crate::kernel::{hide_from_verifier, opaque, prefilter};
use crate::record::{ProbeArgs, is_in_scope, record};
use crate::skb::{ETH_IPV4, IPV4, PLAIN_IPV4, Skb, Span, UDP, VXLAN_AND_ETHERNET, high};
use crate::{budget, exact_filter, followed};

const TCP: usize = 20;
const SYN_FIN_OR_RESET: u64 = 0x07 << 8;

const UNRELATED_BITS: u32 = 12;

/// Conntrack entries that were read and found not to match. Reading one costs more than all the rest.
#[unsafe(no_mangle)]
static mut UNRELATED: [u64; 1 << UNRELATED_BITS] = [0; 1 << UNRELATED_BITS];

/// One layer of a packet, with no IP option and no fragment offset.
#[derive(Clone, Copy)]
struct Layer {
    span: Span,
    /// The TTL, the protocol, the checksum and the source.
    second: u64,
    /// The destination and the ports.
    third: u64,
}

impl Layer {
    #[inline(always)]
    fn read(span: Span) -> Option<Self> {
        if span.linear < (IPV4 + UDP) as isize {
            return None;
        }
        let [first, second, third] = span.words(0);
        (first & PLAIN_IPV4 == 0x45).then_some(Self { span, second, third })
    }

    #[inline(always)]
    fn protocol(self) -> u8 {
        (self.second >> 8) as u8
    }

    #[inline(always)]
    fn dport(self) -> u16 {
        (self.third >> 48) as u16
    }

    #[inline(always)]
    fn may_match(self) -> bool {
        let (src, dst) = (high(self.second), self.third as u32);
        prefilter().passes(src, dst, high(self.third) as u16, self.dport())
            || followed::may_contain(src ^ dst)
    }

    /// Whether it is TCP or UDP, and carries no other packet.
    #[inline(always)]
    fn is_innermost(self) -> bool {
        self.protocol() == proto::TCP || self.protocol() == proto::UDP && !prefilter().is_vxlan(self.dport())
    }

    /// The packet inside a layer that is not the innermost, if that layer is a tunnel.
    #[inline(always)]
    fn inner(self) -> Option<Self> {
        let offset = match self.protocol() {
            proto::UDP => IPV4 + UDP + VXLAN_AND_ETHERNET,
            proto::IPIP => IPV4,
            _ => return None,
        };
        Self::read(self.span.after(offset)).filter(|inner| inner.is_innermost())
    }

    /// Whether it counts against its flow's budget for ordinary packets.
    #[inline(always)]
    fn is_ordinary(self) -> bool {
        self.protocol() == proto::UDP
            || self.span.linear >= (IPV4 + TCP) as isize
                && self.span.words::<1>(IPV4 + 12)[0] & SYN_FIN_OR_RESET == 0
    }

    /// A hash of the tuple and `seed`.
    #[inline(always)]
    fn key(self, seed: u64) -> u64 {
        const PROTOCOL_AND_SOURCE: u64 = 0xffff_ffff_0000_ff00;
        mix(mix(seed, self.third), self.second & PROTOCOL_AND_SOURCE)
    }
}

#[inline(always)]
pub fn observe(skb: Skb, kind: Kind) {
    let mut bucket = 0;
    if skb.protocol() == ETH_IPV4
        && let Some(outer) = Layer::read(skb.span(kind))
    {
        let outer_may_match = outer.may_match();
        let mut packet = Some(outer);
        let is_tunnel = !outer.is_innermost();
        if is_tunnel {
            packet = outer.inner();
        }
        if let Some(packet) = packet {
            if !(outer_may_match || is_tunnel && packet.may_match()) {
                if kind == Kind::Receive || !entry_matches(skb, packet, is_tunnel) {
                    return;
                }
            } else if packet.is_ordinary() {
                let (netns, device) = skb.netns_and_device();
                let point = u64::from(netns) << 32 | u64::from(device) << 2;
                bucket = packet.key(mix(0, point | (kind as u64) << 1 | u64::from(is_tunnel)));
                if budget::skip_if_empty(bucket) || !is_in_scope(netns) {
                    return;
                }
            }
        }
    }
    filter_and_record(skb, kind, bucket);
}

#[inline(always)]
fn filter_and_record(skb: Skb, kind: Kind, bucket: u64) {
    if exact_filter::may_match(skb, kind) {
        record(skb, &ProbeArgs { key: hide_from_verifier(bucket), ..ProbeArgs::of(kind) });
    }
}

/// A connection's first packet is always checked, because its entry may have the address of an older one with the
/// same tuple. A tunnel's packets are never answered, so conntrack marks them all as new.
#[inline(always)]
fn entry_matches(skb: Skb, packet: Layer, is_tunnel: bool) -> bool {
    let conntrack = skb.conntrack();
    let Some(entry) = conntrack.entry() else { return false };
    let key = packet.key(entry as u64);
    let index = opaque(key as usize) % (1 << UNRELATED_BITS);
    let slot = (&raw mut UNRELATED).cast::<u64>().wrapping_add(index);
    // SAFETY: the index is within the array, and a word can't be torn.
    if unsafe { slot.read_volatile() } == key && (is_tunnel || !conntrack.is_new()) {
        return false;
    }
    let matches = exact_filter::entry_matches(skb, Kind::Transmit);
    // SAFETY: as above.
    unsafe { slot.write_volatile(if matches { 0 } else { key }) };
    matches
}
