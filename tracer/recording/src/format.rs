//! The file's framing. Inside the zstd stream come `MAGIC`, the version, and then frames: a tag, a length and
//! that many bytes. Numbers are little-endian.

pub const MAGIC: &[u8; 8] = b"podpath\0";
/// The version that is written.
pub const VERSION: u32 = 2;

/// A snapshot with the largest ruleset that the parsers take still fits.
pub const MAX_FRAME: u32 = 300 << 20;
/// No event comes near this.
pub const MAX_EVENT: u32 = 4096;

/// 112 is never a tag, because it is the first byte of `MAGIC`.
pub mod tag {
    /// So that a run of zeros is damage, and not a run of empty records.
    pub const INVALID: u8 = 0;
    pub const HEADER: u8 = 1;
    pub const EVENT: u8 = 2;
    pub const DROP_SITE: u8 = 3;
    pub const SNAPSHOT: u8 = 4;
    pub const LOSS: u8 = 5;
    pub const TICK: u8 = 6;
    pub const END: u8 = 7;
    /// Since version 2.
    pub const DUMP: u8 = 8;
}
