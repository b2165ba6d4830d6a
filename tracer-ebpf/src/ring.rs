//! Output to userspace: the ring, the counts of lost events, and the names of drop sites.

use aya_ebpf::bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated::{bpf_ringbuf_output, bpf_snprintf};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray, RingBuf};
use podpath_common::{Kind, Lost, MAX_HEADERS, Rate, RawEvent, SiteName, Window, mix};

use crate::budget;
use crate::kernel::{add, opaque, settings};

/// Userspace sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(Lost::ALL.len() as u32, 0);

#[map]
static SITE_NAMES: HashMap<u64, SiteName> = HashMap::with_max_entries(1024, 0);

/// The reader polls. It is woken only each time that this much more is waiting for it.
const WAKE_BYTES: u64 = 512 << 10;

#[repr(C)]
pub struct Entry {
    pub event: RawEvent,
    pub window: Window,
    pub header_bytes: usize,
    /// A hash of the innermost packet's two addresses.
    pub pair: u64,
}

#[inline(always)]
pub fn count(why: Lost) {
    if let Some(counter) = LOST.get_ptr_mut(why as u32) {
        add(counter, 1);
    }
}

/// Where the event happened, as a key.
#[inline(always)]
pub fn point(event: &RawEvent) -> u64 {
    let place = u64::from(event.netns) << 32 | u64::from(event.device);
    let what = u64::from(event.reason) << 32 | u64::from(event.kind) << 16;
    mix(mix(event.location, place), what | u64::from(event.hook) << 8 | u64::from(event.verdict))
}

#[inline(never)]
pub fn submit(entry: &Entry) {
    let waiting = EVENTS.query(BPF_RB_AVAIL_DATA.into());
    if is_throttled(entry, waiting) {
        return count(Lost::Flood);
    }
    let size = size_of::<RawEvent>() + opaque(entry.header_bytes).min(MAX_HEADERS);
    let wakes = (waiting + size as u64 + 16) / WAKE_BYTES != waiting / WAKE_BYTES;
    let flags = if wakes { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let (ring, data) = (&raw const EVENTS, core::ptr::from_ref(entry));
    // SAFETY: the event and its window are adjacent, and `size` is within the two.
    if unsafe {
        bpf_ringbuf_output(ring.cast_mut().cast(), data.cast_mut().cast(), size as u64, flags.into())
    } != 0
    {
        count(Lost::RingFull);
    }
}

/// A scan or a flood keeps making new tuples, so the budgets of single flows don't limit it. When the reader
/// falls behind, the ring's last quarter is kept for pairs of addresses that send little, and its very end for
/// their drops.
#[inline(always)]
fn is_throttled(entry: &Entry, waiting: u64) -> bool {
    let size = u64::from(settings().ring_bytes);
    if waiting < size - size / 4 {
        return false;
    }
    let event = &entry.event;
    if waiting > size - size / 16 && event.kind != Kind::Drop as u32 {
        return true;
    }
    budget::take(mix(entry.pair, point(event)), Rate::CROWDED, event.time).is_none()
}

/// Asks the kernel for the name of the function at `location`. This works regardless of `kptr_restrict`.
#[inline(never)]
pub fn name_site(location: u64) {
    static FORMAT: [u8; 4] = *b"%ps\0";
    if SITE_NAMES.get_ptr(location).is_some() {
        return;
    }
    let mut name = [0_u64; size_of::<SiteName>() / 8];
    let mut arguments = [location];
    // SAFETY: the name has room for the size given, the format has one argument, and both types are 64 bytes.
    let name = unsafe {
        let size = size_of::<SiteName>() as u32;
        bpf_snprintf(name.as_mut_ptr().cast(), size, FORMAT.as_ptr().cast(), arguments.as_mut_ptr(), 8);
        &*name.as_ptr().cast::<SiteName>()
    };
    // Userspace falls back on kallsyms.
    let _ = SITE_NAMES.insert(location, name, 0);
}
