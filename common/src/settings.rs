//! What userspace tells the probes before it loads them. The verifier knows these values, and removes the
//! branches that they rule out.

/// The offset of a field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub layout: Layout,
    pub access: Access,
    /// The node's own network namespace.
    pub netns: u32,
    pub ring_bytes: u32,
    /// Not zero if `kfree_skb` has a third argument.
    pub drop_reasons: u32,
    /// Not zero if the kernel has `bpf_snprintf`.
    pub names_sites: u32,
}

impl Settings {
    pub const UNSET: Self = Self {
        layout: Layout::UNKNOWN,
        access: Access::Helper,
        netns: 0,
        ring_bytes: 0,
        drop_reasons: 0,
        names_sites: 0,
    };
}

/// What the probes read by plain loads, which are cheaper than `bpf_probe_read_kernel`.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing. A kprobe's arguments are only scalars to the verifier.
    Helper,
    /// The fields of the skb and its device. Any kernel with BTF tracepoints allows that.
    Fields,
    /// The packet too, where the verifier follows `skb->data` (since 6.17).
    Packet,
}

macro_rules! layout {
    ($($(#[$doc:meta])* $field:ident,)*) => {
        /// Where the running kernel keeps each field, in bytes from the start of its struct.
        #[repr(C)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Layout {
            $($(#[$doc])* pub $field: u32,)*
        }

        impl Layout {
            pub const UNKNOWN: Self = Self { $($field: ABSENT,)* };
        }
    };
}

layout! {
    skb_protocol,
    skb_data,
    skb_len,
    skb_data_len,
    skb_head,
    skb_network_header,
    skb_nfct,
    skb_mac_header,
    skb_end,
    skb_dev,
    skb_sk,
    skb_dst,
    skb_iif,
    skb_mark,
    shared_gso_size,
    dev_ifindex,
    dev_net,
    net_inum,
    dst_dev,
    sock_net,
    ct_original,
    ct_reply,
    ct_status,
    hook_number,
    hook_family,
    hook_net,
    /// In `pt_regs`: a function's first argument, its second, and its result.
    regs_first,
    regs_second,
    regs_result,
}
