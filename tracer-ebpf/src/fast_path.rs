//! The fast path: every packet that the machine receives or sends comes through here. Plain IPv4, with or
//! without a tunnel, costs a few loads if it is unrelated, or belongs to a traced flow that is over its budget.
//!
//! The kernel runs so much code between two packets that little of this is still in the processor's first cache. So
//! the cost is in taken branches and in cache lines, and some tests are arithmetic to save a branch.

use podpath_common::{Access, Kind, mix, proto};

use crate::kernel::{exit_if_zero, hide_from_verifier, opaque, prefilter, settings};
use crate::record::{ProbeArgs, record};
use crate::skb::{ETH_IPV4, IPV4, PLAIN_IPV4, Skb, Span, UDP, VXLAN_AND_ETHERNET, high};
use crate::{budget, exact_filter, followed, scope};

const TCP: usize = 20;
const SYN_FIN_OR_RESET: u64 = 0x07 << 8;

const UNRELATED_BITS: u32 = 12;

/// Conntrack entries that were read and found not to match. Reading one costs more than all the rest.
#[unsafe(no_mangle)]
static mut UNRELATED: [u64; 1 << UNRELATED_BITS] = [0; 1 << UNRELATED_BITS];

/// One layer of a packet, with no IP option and no fragment offset.
#[derive(Clone, Copy)]
struct Layer {
    /// From the packet's first IP header.
    offset: usize,
    /// The TTL, the protocol, the checksum and the source.
    second: u64,
    /// The destination and the ports.
    third: u64,
}

impl Layer {
    #[inline(always)]
    fn read(span: Span, offset: usize) -> Option<Self> {
        if span.linear < (offset + IPV4 + UDP) as isize {
            return None;
        }
        let [first, second, third] = span.words(offset);
        (first & PLAIN_IPV4 == 0x45).then_some(Self { offset, second, third })
    }

    #[inline(always)]
    fn protocol(self) -> u8 {
        (self.second >> 8) as u8
    }

    #[inline(always)]
    fn dport(self) -> u16 {
        (self.third >> 48) as u16
    }

    /// Zero if the ports alone rule the layer out, and its flow is not followed.
    #[inline(always)]
    fn hint(self) -> u64 {
        prefilter().by_ports(high(self.third) as u16, self.dport())
            | followed::by_pair(high(self.second) ^ self.third as u32)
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
        let protocol = usize::from(self.protocol());
        let not_tcp = protocol ^ usize::from(proto::TCP);
        let not_plain_udp =
            protocol ^ usize::from(proto::UDP) | usize::from(prefilter().is_vxlan(self.dport()));
        opaque(not_plain_udp) * not_tcp == 0
    }

    /// The packet inside a layer that is not the innermost, if that layer is a tunnel.
    #[inline(always)]
    fn inner(self, span: Span) -> Option<Self> {
        let offset = match self.protocol() {
            proto::UDP => IPV4 + UDP + VXLAN_AND_ETHERNET,
            proto::IPIP => IPV4,
            _ => return None,
        };
        Self::read(span, offset).filter(|inner| inner.is_innermost())
    }

    /// Whether it counts against its flow's budget for ordinary packets.
    #[inline(always)]
    fn is_ordinary(self, span: Span) -> bool {
        self.protocol() == proto::UDP
            || span.linear >= (self.offset + IPV4 + TCP) as isize
                && span.words::<1>(self.offset + IPV4 + 12)[0] & SYN_FIN_OR_RESET == 0
    }

    /// A hash of the tuple and `seed`.
    #[inline(always)]
    fn key(self, seed: u64) -> u64 {
        const PROTOCOL_AND_SOURCE: u64 = 0xffff_ffff_0000_ff00;
        mix(mix(seed, self.third), self.second & PROTOCOL_AND_SOURCE)
    }
}

/// What becomes of a packet.
enum Outcome {
    Ignore,
    /// It goes to the exact filter, with the key of its bucket, or 0 if that is not known.
    Examine(u64),
}

#[inline(always)]
pub fn observe(address: usize, kind: Kind) {
    // The fast path is compiled once for each kind of access, and the verifier removes all but one.
    let outcome = match settings().access {
        Access::Packet => triage(Skb::with_access(address, Access::Packet), kind),
        Access::Fields => triage(Skb::with_access(address, Access::Fields), kind),
        Access::Helper => triage(Skb::with_access(address, Access::Helper), kind),
    };
    if let Outcome::Examine(bucket) = outcome.unwrap_or(Outcome::Examine(0)) {
        let key = hide_from_verifier(bucket);
        if passes_exact_filter(address, kind) {
            record(Skb::new(address), &ProbeArgs { key, ..ProbeArgs::of(kind) });
        }
    }
}

/// A function of its own, so that it takes no registers from the fast path.
#[inline(never)]
fn passes_exact_filter(address: usize, kind: Kind) -> bool {
    exact_filter::may_match(Skb::new(address), kind)
}

/// None for a packet that the fast path can't judge.
#[inline(always)]
fn triage(skb: Skb, kind: Kind) -> Option<Outcome> {
    if skb.protocol() != ETH_IPV4 {
        return None;
    }
    let span = skb.span(kind);
    let mut packet = Layer::read(span, 0)?;
    let mut outer_may_match = 0;
    if !packet.is_innermost() {
        outer_may_match = u64::from(packet.hint() != 0 && packet.may_match());
        packet = packet.inner(span)?;
    }
    let is_tunnel = packet.offset != 0;
    let hint = packet.hint() | outer_may_match;
    if kind == Kind::Receive {
        exit_if_zero(hint);
    }
    if hint == 0 || outer_may_match == 0 && !packet.may_match() {
        let is_unrelated = kind == Kind::Receive || !entry_matches(skb, packet, is_tunnel);
        return is_unrelated.then_some(Outcome::Ignore);
    }
    if !packet.is_ordinary(span) {
        return None;
    }
    let (netns, device) = skb.netns_and_device();
    if !scope::may_contain(netns) {
        return Some(Outcome::Ignore);
    }
    let point = u64::from(netns) << 32 | u64::from(device) << 2;
    let bucket = packet.key(mix(0, point | (kind as u64) << 1 | u64::from(is_tunnel)));
    Some(if budget::skip_if_empty(bucket) { Outcome::Ignore } else { Outcome::Examine(bucket) })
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
