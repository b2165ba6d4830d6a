//! What the probes read from a socket buffer.

use core::arch::asm;

use podpath_common::{ABSENT, Access, Kind, SkbField, Tuple};

use crate::kernel::{Plain, layout, load, opaque, peek, peek_field, settings};

pub const ETH_IPV4: u16 = 0x0800_u16.to_be();
pub const ETH_IPV6: u16 = 0x86dd_u16.to_be();
const ETH_VLANS: [u16; 2] = [0x8100_u16.to_be(), 0x88a8_u16.to_be()];
const ETHERNET: usize = 14;
const VLAN_TAG: usize = 4;
pub const IPV4: usize = 20;
pub const UDP: usize = 8;
pub const VXLAN_AND_ETHERNET: usize = 8 + ETHERNET;
/// Leaves 0x45 of a header's first word if it is IPv4's, with no option and no fragment offset.
pub const PLAIN_IPV4: u64 = 0xff1f_0000_0000_00ff;

#[derive(Clone, Copy)]
pub struct Skb {
    address: usize,
    access: Access,
}

/// Where a packet's first IP header is.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    /// Bytes from there to the end of the linear area. The rest is in pages, which a probe can't find.
    pub linear: isize,
    pub access: Access,
}

impl Span {
    #[inline(always)]
    pub fn after(self, offset: usize) -> Self {
        Self { start: self.start + offset, linear: self.linear - offset as isize, ..self }
    }

    /// The packet's bytes from this offset on, as a little-endian machine loads them.
    #[inline(always)]
    pub fn words<const N: usize>(self, offset: usize) -> [u64; N] {
        if self.access == Access::Packet {
            core::array::from_fn(|index| load::<usize>(self.start + offset + 8 * index) as u64)
        } else {
            peek(self.start + offset)
        }
    }
}

#[inline(always)]
pub fn high(word: u64) -> u32 {
    (word >> 32) as u32
}

/// Reads a [`SkbField`] of this type, by a load whose offset userspace fills in.
macro_rules! relocated {
    ($skb:expr, $field:ident: $type:ident) => {
        if $skb.access >= Access::Fields {
            let value: u64;
            // SAFETY: the verifier checks that the load is within the skb.
            unsafe {
                asm!(
                    ".quad {marker}",
                    concat!("{value} = *(", stringify!($type), " *)({skb} + 0)"),
                    marker = const SkbField::$field.marker(),
                    value = lateout(reg) value,
                    skb = in(reg) $skb.address,
                    options(readonly, nostack),
                );
            }
            value as usize
        } else {
            peek_field::<$type>($skb.address, SkbField::$field.offset(layout())) as usize
        }
    };
}

impl Skb {
    #[inline(always)]
    pub fn new(address: usize) -> Self {
        Self::with_access(address, settings().access)
    }

    /// Where `access` is a constant, the code for the other kinds of read is not compiled.
    #[inline(always)]
    pub fn with_access(address: usize, access: Access) -> Self {
        Self { address, access }
    }

    /// A field that userspace knows to exist, behind a valid pointer whose type the verifier knows.
    #[inline(always)]
    fn follow<T: Plain>(self, base: usize, offset: u32) -> T {
        let address = base + offset as usize;
        if self.access >= Access::Fields { load(address) } else { peek(address) }
    }

    #[inline(always)]
    fn field<T: Plain>(self, offset: u32) -> T {
        self.follow(self.address, offset)
    }

    #[inline(always)]
    fn optional_field<T: Plain + Default>(self, offset: u32) -> T {
        if offset == ABSENT { T::default() } else { self.field(offset) }
    }

    #[inline(always)]
    pub fn protocol(self) -> u16 {
        relocated!(self, Protocol: u16) as u16
    }

    #[inline(always)]
    pub fn is_tagged(protocol: u16) -> bool {
        protocol == ETH_VLANS[0] || protocol == ETH_VLANS[1]
    }

    #[inline(always)]
    pub fn paged_bytes(self) -> u32 {
        relocated!(self, DataLen: u32) as u32
    }

    /// On receive, `network_header` is not set yet, and `data` is at the IP header.
    #[inline(always)]
    pub fn span(self, kind: Kind) -> Span {
        if kind == Kind::Receive {
            Span { start: relocated!(self, Data: u64), linear: self.linear_from_data(), access: self.access }
        } else {
            self.span_at(relocated!(self, NetworkHeader: u16))
        }
    }

    #[inline(always)]
    fn linear_from_data(self) -> isize {
        relocated!(self, Len: u32) as isize - relocated!(self, DataLen: u32) as isize
    }

    #[inline(always)]
    fn span_at(self, offset: usize) -> Span {
        let head = relocated!(self, Head: u64);
        // Newer verifiers take both for pointers, and allow only their difference to be computed with.
        let headroom = opaque(relocated!(self, Data: u64) - head);
        Span {
            start: head + offset,
            linear: self.linear_from_data() + headroom as isize - offset as isize,
            access: self.access,
        }
    }

    /// The IP header and its version, behind up to two VLAN tags that are still in the packet.
    #[inline(always)]
    pub fn ip_span(self, kind: Kind) -> Option<(Span, u8)> {
        let mut protocol = self.protocol();
        let mut span = self.span(kind);
        if Self::is_tagged(protocol) && kind != Kind::Receive {
            span = self.span_at(usize::from(self.optional_field::<u16>(layout().skb_mac_header)) + ETHERNET);
        }
        for _ in 0..2 {
            if Self::is_tagged(protocol) && span.linear >= VLAN_TAG as isize {
                protocol = peek(span.start + 2);
                span = span.after(VLAN_TAG);
            }
        }
        match protocol {
            ETH_IPV4 => Some((span, 4)),
            ETH_IPV6 => Some((span, 6)),
            _ => None,
        }
    }

    /// The namespace and the device of a packet that is being received or sent.
    #[inline(always)]
    pub fn netns_and_device(self) -> (u32, u32) {
        let layout = layout();
        let device: usize = self.optional_field(layout.skb_dev);
        if device == 0 {
            return (unscoped(), 0);
        }
        let index = if layout.dev_ifindex == ABSENT { 0 } else { self.follow(device, layout.dev_ifindex) };
        if layout.net_inum == ABSENT {
            return (settings().netns, index);
        }
        let net: usize = self.follow(device, layout.dev_net);
        (if net == 0 { 0 } else { self.follow(net, layout.net_inum) }, index)
    }

    /// The same for a packet that is being freed. A socket's queues reuse `dev` for other things, and on
    /// some kernels a plain load through such a value is an oops.
    #[inline(always)]
    pub fn netns_and_device_at_drop(self) -> (u32, u32) {
        let layout = layout();
        let device: usize = peek_field(self.address, layout.skb_dev);
        let owner = if device != 0 { device } else { self.route_device() };
        // The socket comes last: a pod's ICMP error carries a socket of the machine's own namespace.
        let net = if owner != 0 {
            peek_field(owner, layout.dev_net)
        } else {
            peek_field(peek_field(self.address, layout.skb_sk), layout.sock_net)
        };
        (netns_of(net), peek_field(device, layout.dev_ifindex))
    }

    #[inline(always)]
    pub fn device_index(self) -> u32 {
        peek_field(peek_field(self.address, layout().skb_dev), layout().dev_ifindex)
    }

    #[inline(always)]
    fn route_device(self) -> usize {
        const NO_REFERENCE: usize = 1;
        peek_field(self.optional_field::<usize>(layout().skb_dst) & !NO_REFERENCE, layout().dst_dev)
    }

    #[inline(always)]
    pub fn route_device_index(self) -> u32 {
        peek_field(self.route_device(), layout().dev_ifindex)
    }

    #[inline(always)]
    pub fn input_device_index(self) -> u32 {
        self.optional_field(layout().skb_iif)
    }

    #[inline(always)]
    pub fn mark(self) -> u32 {
        self.optional_field(layout().skb_mark)
    }

    #[inline(always)]
    pub fn gso_size(self) -> u16 {
        let layout = layout();
        if layout.shared_gso_size == ABSENT {
            return 0;
        }
        let end = self.field::<u32>(layout.skb_end) as usize;
        peek(relocated!(self, Head: u64) + end + layout.shared_gso_size as usize)
    }

    #[inline(always)]
    pub fn conntrack(self) -> Conntrack {
        Conntrack(relocated!(self, Nfct: u64))
    }
}

#[inline(always)]
pub fn netns_of(net: usize) -> u32 {
    if net == 0 {
        unscoped()
    } else if layout().net_inum == ABSENT {
        settings().netns
    } else {
        peek_field(net, layout().net_inum)
    }
}

/// Where namespaces can't be told apart, every packet counts as the node's own.
#[inline(always)]
fn unscoped() -> u32 {
    if layout().net_inum == ABSENT { settings().netns } else { 0 }
}

/// `skb->_nfct`: an entry's address, with the packet's state in the low bits.
#[derive(Clone, Copy)]
pub struct Conntrack(usize);

impl Conntrack {
    const INFO: usize = 7;
    const NEW: u8 = 2;
    const FIRST_REPLY_STATE: u8 = 3;

    #[inline(always)]
    pub fn info(self) -> u8 {
        (self.0 & Self::INFO) as u8
    }

    #[inline(always)]
    pub fn is_new(self) -> bool {
        self.info() == Self::NEW
    }

    #[inline(always)]
    pub fn entry(self) -> Option<usize> {
        Some(self.0 & !Self::INFO).filter(|&entry| entry != 0)
    }

    /// Where the entry keeps the tuple that this packet had before any NAT, and where the other one.
    #[inline(always)]
    pub fn tuple_offsets(self) -> (usize, usize) {
        let (original, reply) = (layout().ct_original as usize, layout().ct_reply as usize);
        if self.info() < Self::FIRST_REPLY_STATE { (original, reply) } else { (reply, original) }
    }
}

const _: () = assert!(size_of::<Tuple>() == 40);
