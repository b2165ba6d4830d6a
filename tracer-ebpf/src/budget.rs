//! The buckets that keep bulk flows and floods from filling the ring.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use podpath_common::Rate;

use crate::kernel::add;

#[repr(C)]
struct Bucket {
    full_at: u64,
    skipped: u64,
}

/// A bucket that is evicted starts full again, which only records more.
#[map]
static BUCKETS: LruHashMap<u64, Bucket> = LruHashMap::with_max_entries(32 << 10, 0);

/// Whether a point's bucket exists and is empty. If so, the packet is counted as skipped.
#[inline(always)]
pub fn skip_if_empty(key: u64) -> bool {
    let Some(bucket) = BUCKETS.get_ptr_mut(key) else { return false };
    // SAFETY: a map's value stays readable while the probe runs, and the helper has no arguments.
    unsafe {
        let is_empty = Rate::POINT.take((*bucket).full_at, bpf_ktime_get_ns()).is_none();
        if is_empty {
            add(&raw mut (*bucket).skipped, 1);
        }
        is_empty
    }
}

/// If the bucket has a token: how many packets were skipped since it last had one.
#[inline(always)]
pub fn take(key: u64, rate: Rate, now: u64) -> Option<u32> {
    let Some(bucket) = BUCKETS.get_ptr_mut(key) else {
        let _ = BUCKETS.insert(key, Bucket { full_at: rate.take(0, now)?, skipped: 0 }, 0);
        return Some(0);
    };
    // SAFETY: a map's value stays readable while the probe runs. Only `full_at` can lose a race.
    unsafe {
        let Some(full_at) = rate.take((*bucket).full_at, now) else {
            add(&raw mut (*bucket).skipped, 1);
            return None;
        };
        (*bucket).full_at = full_at;
        // Two CPUs that both took the same count leave it below zero for a while.
        let skipped = ((*bucket).skipped as i64).max(0) as u64;
        if skipped != 0 {
            add(&raw mut (*bucket).skipped, skipped.wrapping_neg());
        }
        Some(skipped as u32)
    }
}
