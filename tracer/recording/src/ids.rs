//! The small numbers that the kernel names things by, each with a type of its own.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id! {
    /// A device's index within its namespace. The kernel may reuse it.
    IfIndex(u32), "{}"
}
id! {
    /// A network namespace's inode number. The kernel reuses it soon after the namespace is gone.
    NetnsId(u32), "{}"
}
id! {
    /// A VXLAN network identifier.
    Vni(u32), "{}"
}
id! {
    /// A packet's firewall mark.
    Mark(u32), "{:#x}"
}
id! {
    /// Stands for a [`DropSite`](super::DropSite) within one recording, so that no kernel address is kept.
    SiteId(u32), "{}"
}
id! {
    /// Nanoseconds since [`Header::started`](super::Header::started), by a clock that never steps.
    Time(u64), "{}ns"
}

impl Time {
    /// Zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn plus(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)))
    }
}
