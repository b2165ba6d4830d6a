//! The network namespaces that are recorded: the node's own, and its pods'. Userspace keeps both maps up to date.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use podpath_common::NetnsBit;

use crate::kernel::settings;

#[map]
static PODS: HashMap<u32, u8> = HashMap::with_max_entries(8 << 10, 0);

/// Has the bit of each namespace in `PODS`. The kernel turns a look-up in an array into a load, with no call.
#[map]
static POD_BITS: Array<u64> = Array::with_max_entries(NetnsBit::WORDS, 0);

#[inline(always)]
pub fn contains(netns: u32) -> bool {
    netns == settings().netns || PODS.get_ptr(netns).is_some()
}

#[inline(always)]
pub fn may_contain(netns: u32) -> bool {
    let NetnsBit { word, mask } = NetnsBit::of(netns);
    netns == settings().netns || POD_BITS.get(word).is_some_and(|bits| bits & mask != 0)
}
