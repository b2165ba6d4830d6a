//! A bitmap of network namespaces, which rules out most of those that are not recorded, and never one that is.

/// Where a namespace is in the bitmap. The kernel numbers namespaces from one counter, so few share a bit.
#[derive(Clone, Copy)]
pub struct NetnsBit {
    pub word: u32,
    pub mask: u64,
}

impl NetnsBit {
    pub const WORDS: u32 = 1024;

    #[inline(always)]
    pub fn of(netns: u32) -> Self {
        Self { word: netns / u64::BITS % Self::WORDS, mask: 1 << (netns % u64::BITS) }
    }
}
