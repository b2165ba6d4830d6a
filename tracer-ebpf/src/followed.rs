//! Flows that match the filter only before or after NAT. NAT hides a flow from the filter wherever its packets
//! carry no conntrack entry of their own: on receive, and inside a tunnel. So its other tuple is kept here.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use podpath_common::{Tuple, proto};

use crate::kernel::opaque;

#[map]
static FOLLOWED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(16 << 10, 0);

const PAIR_BITS: u32 = 15;

/// Marks pairs of addresses that have had a followed flow, so that other traffic pays one load and no look-up.
#[unsafe(no_mangle)]
static mut FOLLOWED_PAIRS: [u8; 1 << PAIR_BITS] = [0; 1 << PAIR_BITS];

/// `pair` is the XOR of the two addresses' last words.
#[inline(always)]
fn mark(pair: u32) -> *mut u8 {
    let index = opaque((u64::from(pair) * 0x1e37_79b1) as usize >> (32 - PAIR_BITS));
    (&raw mut FOLLOWED_PAIRS).cast::<u8>().wrapping_add(index % (1 << PAIR_BITS))
}

#[inline(always)]
fn pair(tuple: &Tuple) -> u32 {
    if tuple.family == Tuple::IPV4 { tuple.src[0] ^ tuple.dst[0] } else { tuple.src[3] ^ tuple.dst[3] }
}

/// Zero if the pair has had no followed flow.
#[inline(always)]
pub fn by_pair(pair: u32) -> u64 {
    // SAFETY: the index is within the array, and a byte can't be torn.
    unsafe { mark(pair).read_volatile().into() }
}

#[inline(always)]
pub fn may_contain(pair: u32) -> bool {
    by_pair(pair) != 0
}

/// A packet without ports, such as a later fragment, is matched by its addresses only.
#[inline(always)]
pub fn contains(tuple: &Tuple, has_ports: bool) -> bool {
    may_contain(pair(tuple)) && contains_key(if has_ports { tuple.flow_key() } else { tuple.pair_key() })
}

#[inline(always)]
fn contains_key(key: u64) -> bool {
    FOLLOWED.get_ptr(key).is_some()
}

#[inline(always)]
pub fn add(tuple: &Tuple) {
    let remember = |key| {
        if !contains_key(key) {
            // The flow's next packet tries again.
            let _ = FOLLOWED.insert(key, 1, 0);
        }
    };
    remember(tuple.flow_key());
    if tuple.proto != proto::TCP {
        remember(tuple.pair_key());
    }
    // SAFETY: as in `by_pair`.
    unsafe { mark(pair(tuple)).write_volatile(1) }
}
