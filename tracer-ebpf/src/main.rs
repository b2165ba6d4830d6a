//! The probes. Each reads a few header fields, and returns at once unless the filter may match the packet.
//!
//! The object is not specific to any architecture or kernel: userspace supplies every offset.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod budget;
mod exact_filter;
mod fast_path;
mod followed;
mod hooks;
mod kernel;
mod record;
mod ring;
mod scope;
mod skb;

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use podpath_common::Kind;

use crate::kernel::settings;
use crate::record::{ProbeArgs, record};
use crate::skb::Skb;

/// Without this probe, nothing is seen to arrive. Every kernel with BTF has the tracepoint.
#[btf_tracepoint(function = "netif_receive_skb")]
fn podpath_receive(context: BtfTracePointContext) -> i32 {
    fast_path::observe(context.arg(0), Kind::Receive);
    0
}

/// Without this probe, nothing is seen to leave. Every kernel with BTF has the tracepoint.
#[btf_tracepoint(function = "net_dev_queue")]
fn podpath_send(context: BtfTracePointContext) -> i32 {
    fast_path::observe(context.arg(0), Kind::Transmit);
    0
}

/// Without this probe, a drop can only be inferred. Every kernel with BTF has the tracepoint, and since 5.17
/// it gives a reason.
#[btf_tracepoint(function = "kfree_skb")]
fn podpath_drop(context: BtfTracePointContext) -> i32 {
    let skb = Skb::new(context.arg(0));
    if exact_filter::may_match(skb, Kind::Drop) {
        let reason = if settings().drop_reasons != 0 { context.arg(2) } else { 0 };
        record(skb, &ProbeArgs { location: context.arg(1), reason, ..ProbeArgs::of(Kind::Drop) });
    }
    0
}

/// Does nothing. The benchmark attaches it to the same tracepoints, as the least that any tracer can cost.
#[btf_tracepoint]
fn podpath_floor(_: BtfTracePointContext) -> i32 {
    0
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never reached: the verifier refuses a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
