//! The full check of a packet that may match: its scope, every layer of its headers, its conntrack entry and
//! its budget. A packet that passes all of them becomes an event.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use aya_log_ebpf::debug;
use podpath_common::{Kind, Lost, MAX_HEADERS, Rate, RawEvent, Tuple, Walk, mix};

use crate::kernel::{copy, filter, layout, opaque, peek, settings};
use crate::ring::{self, Entry};
use crate::skb::Skb;
use crate::{budget, followed, hooks, scope};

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

/// The values that come from a probe's own arguments.
pub struct ProbeArgs {
    pub kind: Kind,
    pub reason: u32,
    pub location: u64,
    pub hook: u16,
    /// A hook's namespace.
    pub netns: u32,
    /// Identifies one call of a hook. Otherwise the key of the packet's bucket, if `fast_path` knows it, or 0.
    pub key: u64,
}

impl ProbeArgs {
    #[inline(always)]
    pub fn of(kind: Kind) -> Self {
        Self { kind, reason: 0, location: 0, hook: 0, netns: 0, key: 0 }
    }
}

#[inline(never)]
pub fn record(skb: Skb, args: &ProbeArgs) {
    let (netns, device) = match args.kind {
        Kind::Receive | Kind::Transmit => skb.netns_and_device(),
        Kind::Drop => skb.netns_and_device_at_drop(),
        Kind::HookEntry | Kind::HookVerdict => (args.netns, skb.device_index()),
    };
    if !scope::contains(netns) {
        return;
    }
    let Some((slot, claimed)) = claim(args.kind) else { return ring::count(Lost::Recursion) };
    // SAFETY: the slot is this call's alone.
    let scratch = unsafe { &mut *claimed };
    let event = &mut scratch.entry.event;
    (event.netns, event.device) = (netns, device);
    (event.kind, event.hook, event.verdict) = (args.kind as u32, args.hook, 0);
    (event.location, event.reason) = (args.location, args.reason);
    let is_copied = copy_headers(skb, args.kind, scratch);
    if is_copied {
        for _ in 0..Walk::MAX_LAYERS {
            if podpath_next_layer(slot) == 0 {
                break;
            }
        }
    }
    // SAFETY: as above. The walk has made a reference of its own since.
    let scratch = unsafe { &mut *claimed };
    if is_copied && is_wanted(skb, args.kind, scratch) && is_within_budget(args, scratch) {
        fill_event(skb, args.kind, scratch);
        if args.kind == Kind::Drop && settings().names_sites != 0 {
            ring::name_site(args.location);
        }
        ring::submit(&scratch.entry);
        if args.kind == Kind::HookEntry {
            hooks::save_entry(args.key, &scratch.entry);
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
/// again at each call, which for this one would take most of the start-up time. Before 5.12 a global function takes
/// only scalars.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn podpath_next_layer(slot: u32) -> u32 {
    let Some(scratch) = SCRATCH.get_ptr_mut(slot) else { return 0 };
    // SAFETY: the caller has claimed the slot, and holds no reference into it.
    let scratch = unsafe { &mut *scratch };
    if step(scratch) && !scratch.matched {
        let Walk { tuple, has_ports, .. } = &scratch.walk;
        scratch.matched = matches(tuple, *has_ports) || followed::contains(tuple, *has_ports);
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
    /// Marks a placeholder entry, which a packet has until conntrack has seen it. It has no tuples.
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
fn is_within_budget(args: &ProbeArgs, scratch: &mut Scratch) -> bool {
    let event = &mut scratch.entry.event;
    // SAFETY: the helper has no arguments.
    event.time = unsafe { bpf_ktime_get_ns() };
    let key = match args.kind {
        Kind::Receive | Kind::Transmit if args.key != 0 => args.key,
        _ => mix(mix(ring::point(event), scratch.walk.key), scratch.walk.class as u64),
    };
    budget::take(key, Rate::POINT, event.time).map(|skipped| event.skipped = skipped).is_some()
}

#[inline(never)]
fn fill_event(skb: Skb, kind: Kind, scratch: &mut Scratch) {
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
