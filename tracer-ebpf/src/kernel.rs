//! Reads kernel memory, and the settings that userspace wrote into the object.

use core::arch::asm;
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use podpath_common::{ABSENT, Layout, Prefilter, Settings, Tables};

#[unsafe(no_mangle)]
static SETTINGS: Settings = Settings::UNSET;

#[unsafe(no_mangle)]
static FILTER: Tables = Tables::EMPTY;

/// Userspace finds the prefilter by this name.
#[unsafe(no_mangle)]
static SIEVE: Prefilter = Prefilter::EMPTY;

#[inline(always)]
pub fn settings() -> &'static Settings {
    set_by_loader(&SETTINGS)
}

#[inline(always)]
pub fn layout() -> &'static Layout {
    &settings().layout
}

#[inline(always)]
pub fn filter() -> &'static Tables {
    set_by_loader(&FILTER)
}

#[inline(always)]
pub fn prefilter() -> &'static Prefilter {
    set_by_loader(&SIEVE)
}

/// Keeps the compiler from using the value that a static has in the source.
#[inline(always)]
fn set_by_loader<T>(value: &'static T) -> &'static T {
    let pointer = opaque(core::ptr::from_ref(value) as usize);
    // SAFETY: the address is unchanged, and the loader wrote a `T` there before the probe first ran.
    unsafe { &*(pointer as *const T) }
}

/// Hides where a value came from, so that the compiler keeps the check or mask that the verifier needs.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack)) };
    value
}

/// Hides a value from the verifier, which would otherwise check the code that follows once for each possible state.
#[inline(always)]
pub fn hide_from_verifier(value: u64) -> u64 {
    #[unsafe(no_mangle)]
    static mut ZERO: u64 = 0;
    // SAFETY: nothing writes to it.
    value ^ unsafe { (&raw const ZERO).read_volatile() }
}

/// Ends the probe if `value` is zero. The compiler gives a function one exit, at its end, and a jump there costs
/// a taken branch and another line of code to fetch. Only for code that is inlined into the probe itself.
#[inline(always)]
pub fn exit_if_zero(value: u64) {
    // SAFETY: a probe has no destructors to run, and the verifier refuses an exit that leaks anything.
    unsafe { asm!("if {0} != 0 goto +2", "r0 = 0", "exit", in(reg) value, options(nostack)) };
}

/// Adds to a counter that other CPUs, or an interrupt, may be adding to.
#[inline(always)]
pub fn add(counter: *mut u64, amount: u64) {
    // SAFETY: the verifier checks that this points into a map's value.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) amount, options(nostack)) };
}

/// Types for which any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for usize {}
impl Plain for podpath_common::Tuple {}
impl<const N: usize> Plain for [u64; N] {}

/// Reads from any address. What can't be read is zero.
#[inline(always)]
pub fn peek<T: Plain>(address: usize) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the helper survives a bad address, and then fills the value with zeros.
    unsafe {
        bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, address as *const _);
        value.assume_init()
    }
}

/// Copies from any address, and says whether that worked.
#[inline(always)]
pub fn copy(to: *mut u8, length: usize, from: usize) -> bool {
    // SAFETY: the verifier checks that `to` has room, and the helper survives a bad address.
    unsafe { bpf_probe_read_kernel(to.cast(), length as u32, from as *const _) == 0 }
}

/// A field behind a pointer that may be null or stale. Zero where the kernel lacks the field.
#[inline(always)]
pub fn peek_field<T: Plain + Default>(base: usize, offset: u32) -> T {
    if offset == ABSENT || base == 0 { T::default() } else { peek(base + offset as usize) }
}

#[inline(always)]
pub fn load<T: Plain>(address: usize) -> T {
    // SAFETY: the verifier allows the load only if it can make a fault yield zero. BPF needs no alignment.
    unsafe { (address as *const T).read_volatile() }
}
