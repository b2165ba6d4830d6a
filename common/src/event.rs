//! What the probes hand to userspace.

use crate::Tuple;

/// Room for a TCP header with options inside two IPv6 tunnels.
pub const MAX_HEADERS: usize = 256;

/// A kernel function's name, terminated by a zero.
pub type SiteName = [u8; 64];

/// One record of the ring. The packet's headers follow it, and end where the record does.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RawEvent {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The caller of `kfree_skb`. A kernel address, which must not reach a recording.
    pub location: u64,
    pub reason: u32,
    pub netns: u32,
    pub device: u32,
    pub input_device: u32,
    pub route_device: u32,
    pub mark: u32,
    pub length: u32,
    pub skipped: u32,
    pub ct_status: u32,
    pub gso_size: u16,
    /// The low bits of `skb->_nfct`: the kernel's `ip_conntrack_info`.
    pub ct_info: u8,
    /// Not zero if `ct_status` and `ct_tuples` hold an entry.
    pub has_ct: u8,
    /// A [`Kind`].
    pub kind: u32,
    /// The kernel's `NF_INET_*` number.
    pub hook: u16,
    /// A [`Verdict`].
    pub verdict: u16,
    /// The original direction, then the reply's.
    pub ct_tuples: [Tuple; 2],
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Receive,
    Transmit,
    Drop,
    HookEntry,
    HookVerdict,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Receive, Self::Transmit, Self::Drop, Self::HookEntry, Self::HookVerdict];
}

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept,
    Drop,
    Stolen,
}

impl Verdict {
    pub const ALL: [Self; 3] = [Self::Accept, Self::Drop, Self::Stolen];
}

/// Why an event was lost: an index into the probes' counters.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    RingFull,
    Recursion,
    Unreadable,
    Flood,
}

impl Lost {
    pub const ALL: [Self; 4] = [Self::RingFull, Self::Recursion, Self::Unreadable, Self::Flood];
}
