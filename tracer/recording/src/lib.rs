//! The records that the analysis works on, and the versioned file that holds them. `docs/recording.md` gives the
//! format.
//!
//! [`Record`], [`Header`], [`Event`], [`Snapshot`], [`Link`] and [`Firewall`] are free to change: [`Reader`] and
//! [`Writer`] convert them from and to the frozen types of [`v1`], which version 2 stores too.
//! The smaller values inside them are still version 1's own. To change
//! one of those, define it anew beside its user, and convert it in `v1/convert.rs`.

mod certificate;
mod counts;
mod drop_reason;
mod drop_site;
mod dump_text;
mod event;
mod firewall;
mod format;
mod ids;
mod json;
mod memory_bound;
mod names;
mod pod_network;
mod reader;
mod record;
mod released;
mod routing;
mod snapshot;
pub mod v1;
mod v2;
mod writer;

pub use certificate::Certificate;
pub use drop_reason::{DropReason, Severity};
pub use drop_site::DropClass;
pub use dump_text::DumpText;
pub use event::Event;
pub use firewall::{Dump, Firewall};
pub use ids::{IfIndex, Mark, NetnsId, SiteId, Time, Vni};
pub use names::{CertificateFile, Names, NodeName};
pub use pod_network::is_pool_set;
pub use reader::{ReadError, Reader, SkippedRecords};
pub use record::{Header, Record};
pub use routing::{RTPROT_KERNEL, RouteQuery, Routed, TABLE_LOCAL, TABLE_MAIN, device_sysctl, is_link_local};
pub use snapshot::{Link, Section, Snapshot};
pub use v1::{
    Address, Budget, Conntrack, CtState, DropSite, DumpSource, End, EventKind, FdbEntry, Features, Filter,
    Hook, HookVerdict, Listener, Loss, LossKind, Neighbour, NextHop, Program, Proto, Route, RouteKind,
    RoutingAction, RoutingRule, Target, Tunnel, TunnelPeer, Tuple, VirtualServer,
};
pub use v1::{BridgePort, IpsecAssociation, IpsecDirection, IpsecPolicy, PortState, Queue, UdpSocket};
pub use writer::Writer;
