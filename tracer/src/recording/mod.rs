//! The versioned file that a trace writes, and the records in it. `docs/recording.md` gives the format.

mod event;
mod filter;
mod format;
mod ids;
mod reader;
mod record;
mod routing;
mod snapshot;
mod writer;

pub use event::{Conntrack, CtState, Event, EventKind, Hook, HookVerdict, Proto, Tuple};
pub use filter::{Filter, Target};
pub use ids::{IfIndex, Mark, NetnsId, SiteId, Time, Vni};
pub use reader::{ReadError, Reader};
pub use record::{Budget, DropSite, End, Features, Header, Loss, LossKind, Record};
pub use routing::{RouteQuery, Routed, TABLE_LOCAL, TABLE_MAIN, device_sysctl, is_link_local};
pub use snapshot::*;
pub use writer::Writer;
