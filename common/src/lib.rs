//! The event and the filter, as podpath's probes and its userspace both see them.
//!
//! This code also runs in the kernel, so it must pass the verifier of 5.10: no panic, no call to `memcpy`,
//! and every index masked where it is used.

#![no_std]

mod budget;
mod event;
mod filter;
mod headers;
mod prefilter;
mod released;
mod relocation;
mod scope;
mod settings;
mod tuple;

pub use budget::{BURST, REFILL_MS, Rate};
pub use event::{Kind, Lost, MAX_HEADERS, RawEvent, SiteName, Verdict};
pub use filter::{Column, Tables};
pub use headers::{Class, Walk, Window};
pub use prefilter::{Prefilter, Role};
pub use released::Sieve;
pub use relocation::SkbField;
pub use scope::NetnsBit;
pub use settings::{ABSENT, Access, Layout, Settings};
pub use tuple::{Tuple, mix, proto};
