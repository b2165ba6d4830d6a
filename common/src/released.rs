//! The names that release 0.1.0 made public, and that have changed since.

use crate::Tables;
pub use crate::prefilter::Prefilter as Sieve;

impl Tables {
    /// The earlier name of [`Tables::allows`].
    #[inline(always)]
    pub fn admits(&self, src: u64, dst: u64, proto: u8, ports: Option<(u16, u16)>) -> bool {
        self.allows(src, dst, proto, ports)
    }
}
