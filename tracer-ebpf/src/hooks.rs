//! `--hooks`: a packet's entry into each netfilter hook, and the verdict. Without these probes the hook is
//! replayed and not observed. They need fentry and fexit (x86-64 since 5.5, arm64 since 6.0), or kprobes.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::{bpf_get_current_task, bpf_ktime_get_ns};
use aya_ebpf::macros::{fentry, fexit, kprobe, kretprobe, map};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::{FEntryContext, FExitContext, ProbeContext, RetProbeContext};
use podpath_common::{Kind, Tuple, Verdict};

use crate::exact_filter;
use crate::kernel::{layout, peek_field};
use crate::record::{ProbeArgs, record};
use crate::ring::{self, Entry};
use crate::skb::{Skb, netns_of};

/// The entry event of each call that has not returned. A dropped packet is freed before the call returns, so
/// its verdict is reported from this copy. Userspace sets the size.
#[map]
static HOOK_CALLS: LruHashMap<u64, Entry> = LruHashMap::with_max_entries(0, 0);

#[fentry(function = "nf_hook_slow")]
fn podpath_fentry(context: FEntryContext) -> i32 {
    observe(Kind::HookEntry, Skb::new(context.arg(0)), context.arg(1));
    0
}

#[fexit(function = "nf_hook_slow")]
fn podpath_fexit(context: FExitContext) -> i32 {
    on_return(Skb::new(context.arg(0)), context.arg(1), context.arg(4));
    0
}

/// A return probe is not given the arguments, so the entry probe leaves them here. Userspace sets the size.
#[map]
static HOOK_ARGUMENTS: LruHashMap<u64, Arguments> = LruHashMap::with_max_entries(0, 0);

/// Calls nest: a hook may send a packet, and an interrupt may receive one.
#[repr(C)]
struct Arguments {
    depth: usize,
    calls: [[usize; 2]; NESTING],
}

const NESTING: usize = 8;

#[inline(always)]
fn task() -> u64 {
    // SAFETY: the helper has no arguments.
    unsafe { bpf_get_current_task() }
}

#[kprobe]
fn podpath_kprobe(context: ProbeContext) -> u32 {
    let registers = context.as_ptr() as usize;
    let call =
        [layout().regs_first, layout().regs_second].map(|offset| peek_field::<usize>(registers, offset));
    observe(Kind::HookEntry, Skb::new(call[0]), call[1]);
    push_arguments(call[0], call[1]);
    0
}

#[inline(never)]
fn push_arguments(skb: usize, state: usize) {
    static NONE: Arguments = Arguments { depth: 0, calls: [[0; 2]; NESTING] };
    let task = task();
    if HOOK_ARGUMENTS.get_ptr(task).is_none() {
        let _ = HOOK_ARGUMENTS.insert(task, &NONE, 0);
    }
    let Some(arguments) = HOOK_ARGUMENTS.get_ptr_mut(task) else { return };
    // SAFETY: only this task uses the value, and the kernel does not let kprobes' programs nest.
    let arguments = unsafe { &mut *arguments };
    arguments.depth += 1;
    arguments.calls[arguments.depth % NESTING] = [skb, state];
}

#[kretprobe]
fn podpath_kret(context: RetProbeContext) -> u32 {
    let Some(arguments) = HOOK_ARGUMENTS.get_ptr_mut(task()) else { return 0 };
    // SAFETY: as in `push_arguments`.
    let arguments = unsafe { &mut *arguments };
    if arguments.depth != 0 {
        let [skb, state] = arguments.calls[arguments.depth % NESTING];
        arguments.depth -= 1;
        on_return(
            Skb::new(skb),
            state,
            peek_field::<u32>(context.as_ptr() as usize, layout().regs_result) as i32,
        );
    }
    0
}

/// The hook's state is on the caller's stack, so its address identifies a call in progress.
#[inline(always)]
fn call_key(state: usize) -> u64 {
    state as u64
}

#[inline(always)]
fn observe(kind: Kind, skb: Skb, state: usize) {
    if !exact_filter::may_match(skb, kind) {
        return;
    }
    let layout = layout();
    // Bridges and devices have hooks too, under other numbers.
    if matches!(peek_field::<u8>(state, layout.hook_family).into(), Tuple::IPV4 | Tuple::IPV6) {
        let hook = peek_field::<u8>(state, layout.hook_number).into();
        let netns = netns_of(peek_field(state, layout.hook_net));
        record(skb, &ProbeArgs { hook, netns, key: call_key(state), ..ProbeArgs::of(kind) });
    }
}

#[inline(always)]
pub fn save_entry(call: u64, entry: &Entry) {
    // Without it the verdict is missing, but the drop event is not.
    let _ = HOOK_CALLS.insert(call, entry, 0);
}

#[inline(always)]
fn on_return(skb: Skb, state: usize, result: i32) {
    let call = call_key(state);
    if let Some(entry) = HOOK_CALLS.get_ptr_mut(call) {
        if result != 1 {
            // SAFETY: only this call uses the value, and the helper has no arguments.
            let (entry, now) = unsafe { (&mut *entry, bpf_ktime_get_ns()) };
            entry.event.time = now;
            entry.event.kind = Kind::HookVerdict as u32;
            entry.event.verdict = if result == 0 { Verdict::Stolen } else { Verdict::Drop } as u16;
            ring::submit(entry);
        }
        let _ = HOOK_CALLS.remove(call);
    }
    if result == 1 {
        observe(Kind::HookVerdict, skb, state);
    }
}
