//! The fields that the probes read from every packet's skb. Reading their offsets from the settings would delay
//! each of those loads by a cache miss, so userspace writes the offsets into the instructions.

use crate::Layout;

#[repr(u32)]
#[derive(Clone, Copy, Debug)]
pub enum SkbField {
    Protocol,
    Data,
    Len,
    DataLen,
    Head,
    NetworkHeader,
    Nfct,
}

impl SkbField {
    pub const ALL: [Self; 7] =
        [Self::Protocol, Self::Data, Self::Len, Self::DataLen, Self::Head, Self::NetworkHeader, Self::Nfct];

    /// The instruction that comes before each load of the field: `goto +0`, with a tag where it must have zeros.
    /// So the verifier refuses a load that userspace has missed.
    pub const fn marker(self) -> u64 {
        const GOTO: u64 = 0x05;
        (0x736b_6200 + self as u64) << 32 | GOTO
    }

    #[inline(always)]
    pub fn offset(self, layout: &Layout) -> u32 {
        match self {
            Self::Protocol => layout.skb_protocol,
            Self::Data => layout.skb_data,
            Self::Len => layout.skb_len,
            Self::DataLen => layout.skb_data_len,
            Self::Head => layout.skb_head,
            Self::NetworkHeader => layout.skb_network_header,
            Self::Nfct => layout.skb_nfct,
        }
    }
}
