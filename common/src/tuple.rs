//! Addresses, ports and protocol, laid out as the kernel's `nf_conntrack_tuple` so that one read fills it.

/// IP protocol numbers.
pub mod proto {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IPIP: u8 = 4;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const IPV6: u8 = 41;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const AUTHENTICATION: u8 = 51;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
    pub const SCTP: u8 = 132;

    /// Whether this is one of IPv6's extension headers.
    #[inline(always)]
    pub fn is_extension(number: u8) -> bool {
        matches!(number, HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS)
    }

    #[inline(always)]
    pub fn is_icmp(number: u8) -> bool {
        matches!(number, ICMP | ICMPV6)
    }
}

/// Addresses and ports are in network order. An IPv4 address is the first word, and the rest is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuple {
    pub src: [u32; 4],
    /// For ICMP, an echo's id.
    pub sport: u16,
    pub family: u16,
    pub dst: [u32; 4],
    /// Conntrack keeps an ICMP message's type and code here.
    pub dport: u16,
    pub proto: u8,
    pub direction: u8,
}

impl Tuple {
    pub const IPV4: u16 = 2;
    pub const IPV6: u16 = 10;

    /// A hash of the two addresses, in either order.
    #[inline(always)]
    pub fn pair_key(&self) -> u64 {
        address_key(&self.src).wrapping_add(address_key(&self.dst))
    }

    /// A hash of the flow, in either direction.
    #[inline(always)]
    pub fn flow_key(&self) -> u64 {
        let (source, destination) = self.ends();
        source.wrapping_add(destination)
    }

    /// A hash of the flow in this direction.
    #[inline(always)]
    pub fn directed_key(&self) -> u64 {
        let (source, destination) = self.ends();
        mix(source.rotate_left(1), destination)
    }

    #[inline(always)]
    fn ends(&self) -> (u64, u64) {
        let dport = if proto::is_icmp(self.proto) { self.sport } else { self.dport };
        let end = |address, port| mix(address_key(address), u64::from(port) << 8 | u64::from(self.proto));
        (end(&self.src, self.sport), end(&self.dst, dport))
    }
}

#[inline(always)]
fn address_key(address: &[u32; 4]) -> u64 {
    let half = |low, high| u64::from(low) | u64::from(high) << 32;
    mix(mix(1, half(address[0], address[1])), half(address[2], address[3]))
}

/// Folds a value into a 64-bit key. The probes' maps use keys, which are cheaper to look up than tuples.
#[inline(always)]
pub fn mix(key: u64, value: u64) -> u64 {
    let product = (key ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}
