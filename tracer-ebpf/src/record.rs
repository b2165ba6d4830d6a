//! The full look at a packet that may match: its scope, every layer of its headers, its conntrack entry and
//! its budget. What passes all of them becomes an event.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, PerCpuArray};
use aya_log_ebpf::debug;
use podpath_common::{Kind, Lost, MAX_HEADERS, Rate, RawEvent, Tuple, Walk, mix};

use crate::kernel::{copy, filter, layout, opaque, peek, settings};
use crate::ring::{self, Entry};
use crate::skb::Skb;
use crate::{budget, followed, hooks};

/// The pods' network namespaces. Userspace keeps it up to date.
#[map]
static PODS: HashMap<u32, u8> = HashMap::with_max_entries(8 << 10, 0);

/// Older kernels let a probe interrupt itself, so each has two of these on every CPU.
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(2 * Kind::ALL.len() as u32, 0);

/// State that is kept here and not on the stack is opaque to the verifier, which then has few paths to try.
#[repr(C)]
struct Scratch {
    entry: Entry,
    walk: Walk,
    start: usize,
    linear: isize,
    matched: bool,
    busy: bool,
}

/// What a probe's own arguments say.
pub struct Sighting {
    pub kind: Kind,
    pub reason: u32,
    pub location: u64,
    pub hook: u16,
    /// A hook's namespace.
    pub netns: u32,
    /// Stands for one call of a hook. Otherwise it is the key of the packet's bucket, if `sift` knows that, or 0.
    pub key: u64,
}

impl Sighting {
    #[inline(always)]
    pub fn of(kind: Kind) -> Self {
        Self { kind, reason: 0, location: 0, hook: 0, netns: 0, key: 0 }
    }
}

#[inline(always)]
pub fn is_in_scope(netns: u32) -> bool {
    netns == settings().netns || PODS.get_ptr(netns).is_some()
}

#[inline(never)]
pub fn record(skb: Skb, sighting: &Sighting) {
    let (netns, device) = match sighting.kind {
        Kind::Receive | Kind::Transmit => skb.place(),
        Kind::Drop => skb.last_place(),
        Kind::HookEntry | Kind::HookVerdict => (sighting.netns, skb.device_index()),
    };
    if !is_in_scope(netns) {
        return;
    }
    let Some((slot, claimed)) = claim(sighting.kind) else { return ring::count(Lost::Recursion) };
    // SAFETY: the slot is this call's alone.
    let scratch = unsafe { &mut *claimed };
    let event = &mut scratch.entry.event;
    (event.netns, event.device) = (netns, device);
    (event.kind, event.hook, event.verdict) = (sighting.kind as u32, sighting.hook, 0);
    (event.location, event.reason) = (sighting.location, sighting.reason);
    let is_copied = copy_headers(skb, sighting.kind, scratch);
    if is_copied {
        for _ in 0..Walk::MAX_LAYERS {
            if podpath_next_layer(slot) == 0 {
                break;
            }
        }
    }
    // SAFETY: as above. The walk has made a reference of its own since.
    let scratch = unsafe { &mut *claimed };
    if is_copied && is_wanted(skb, sighting.kind, scratch) && is_within_budget(sighting, scratch) {
        describe(skb, sighting.kind, scratch);
        if sighting.kind == Kind::Drop && settings().names_sites != 0 {
            ring::name_site(sighting.location);
        }
        ring::submit(&scratch.entry);
        if sighting.kind == Kind::HookEntry {
            hooks::keep(sighting.key, &scratch.entry);
        }
    }
    // SAFETY: it is a reference.
    unsafe { (&raw mut scratch.busy).write_volatile(false) };
}

#[inline(always)]
fn claim(kind: Kind) -> Option<(u32, *mut Scratch)> {
    let claim = |index| {
        let scratch = SCRATCH.get_ptr_mut(index)?;
        // SAFETY: only this probe on this CPU uses the slot. If it interrupts itself before the write, it
        // has finished by the time of the write.
        unsafe {
            let busy = &raw mut (*scratch).busy;
            if busy.read_volatile() {
                return None;
            }
            busy.write_volatile(true);
            Some((index, scratch))
        }
    };
    claim(kind as u32 * 2).or_else(|| claim(kind as u32 * 2 + 1))
}

#[inline(always)]
fn copy_headers(skb: Skb, kind: Kind, scratch: &mut Scratch) -> bool {
    if !find_headers(skb, kind, scratch) {
        return false;
    }
    let available = opaque(scratch.linear as usize).min(MAX_HEADERS);
    if !copy(scratch.entry.window.0.as_mut_ptr(), available, scratch.start) {
        ring::count(Lost::Unreadable);
        return false;
    }
    scratch.matched = false;
    true
}

#[inline(always)]
fn is_wanted(skb: Skb, kind: Kind, scratch: &mut Scratch) -> bool {
    if scratch.walk.cut_short && scratch.linear < MAX_HEADERS as isize && skb.paged_bytes() != 0 {
        report_unreadable(scratch);
        return false;
    }
    if scratch.walk.end == 0 {
        return false;
    }
    scratch.matched
        || scratch.walk.blind
        || kind != Kind::Receive && follow_entry(skb, &mut scratch.entry.event)
}

#[inline(never)]
fn find_headers(skb: Skb, kind: Kind, scratch: &mut Scratch) -> bool {
    let Some((span, version)) = skb.ip_span(kind) else { return false };
    (scratch.start, scratch.linear) = (span.start, span.linear);
    scratch.walk.start(version, (span.linear as usize).min(MAX_HEADERS));
    span.linear >= 0
}

#[inline(never)]
fn report_unreadable(scratch: &Scratch) {
    ring::count(Lost::Unreadable);
    let (device, linear) = (scratch.entry.event.device, scratch.linear);
    debug!(&(), "on device {}, a packet's headers reach beyond its {} linear bytes", device, linear);
}

/// Walks one more layer, and says whether another follows. The verifier checks a global function once, and any other
/// anew at each call, which for this one was most of a trace's start. Before 5.12 such a function takes only numbers.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn podpath_next_layer(slot: u32) -> u32 {
    let Some(scratch) = SCRATCH.get_ptr_mut(slot) else { return 0 };
    // SAFETY: the caller has claimed the slot, and holds no reference into it.
    let scratch = unsafe { &mut *scratch };
    if step(scratch) && !scratch.matched {
        let Walk { tuple, has_ports, .. } = &scratch.walk;
        scratch.matched = matches(tuple, *has_ports) || followed::has(tuple, *has_ports);
    }
    scratch.walk.has_more().into()
}

#[inline(never)]
fn step(scratch: &mut Scratch) -> bool {
    scratch.walk.step(&scratch.entry.window, filter())
}

#[inline(never)]
fn matches(tuple: &Tuple, has_ports: bool) -> bool {
    filter().matches(tuple, has_ports)
}

/// Reads the packet's conntrack entry into the event, and says whether it matches. If only one of its tuples
/// does, the other is followed from now on.
#[inline(never)]
fn follow_entry(skb: Skb, event: &mut RawEvent) -> bool {
    /// Stands in for an entry until conntrack has seen the packet, and has no tuples.
    const TEMPLATE: u32 = 1 << 11;
    let conntrack = skb.conntrack();
    (event.has_ct, event.ct_info) = (0, conntrack.info());
    let Some(entry) = conntrack.entry() else { return false };
    let layout = layout();
    event.ct_status = peek(entry + layout.ct_status as usize);
    if event.ct_status & TEMPLATE != 0 {
        return false;
    }
    event.has_ct = 1;
    let [original, reply] = &mut event.ct_tuples;
    copy((&raw mut *original).cast(), size_of::<Tuple>(), entry + layout.ct_original as usize);
    copy((&raw mut *reply).cast(), size_of::<Tuple>(), entry + layout.ct_reply as usize);
    let hidden = match (matches(original, true), matches(reply, true)) {
        (true, false) => reply,
        (false, true) => original,
        (both, _) => return both,
    };
    followed::add(hidden);
    true
}

#[inline(never)]
fn is_within_budget(sighting: &Sighting, scratch: &mut Scratch) -> bool {
    let event = &mut scratch.entry.event;
    // SAFETY: the helper has no arguments.
    event.time = unsafe { bpf_ktime_get_ns() };
    let key = match sighting.kind {
        Kind::Receive | Kind::Transmit if sighting.key != 0 => sighting.key,
        _ => mix(mix(ring::point(event), scratch.walk.key), scratch.walk.class as u64),
    };
    budget::take(key, Rate::POINT, event.time).map(|skipped| event.skipped = skipped).is_some()
}

#[inline(never)]
fn describe(skb: Skb, kind: Kind, scratch: &mut Scratch) {
    scratch.entry.header_bytes = scratch.walk.end;
    scratch.entry.pair = scratch.walk.tuple.pair_key();
    let event = &mut scratch.entry.event;
    event.length = scratch.linear as u32 + skb.paged_bytes();
    event.gso_size = skb.gso_size();
    event.mark = skb.mark();
    event.input_device = skb.input_device_index();
    event.route_device =
        if matches!(kind, Kind::Receive | Kind::Transmit) { 0 } else { skb.route_device_index() };
    if kind == Kind::Receive {
        (event.has_ct, event.ct_info) = (0, 0);
    } else {
        follow_entry(skb, event);
    }
}
