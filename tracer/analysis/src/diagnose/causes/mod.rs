//! The causes, one a file. Each looks at a failed packet and says whether, and why, it is the reason.

mod bridge;
mod bypass;
mod checksum;
mod cluster;
mod conntrack_clash;
mod conntrack_invalid;
mod conntrack_stale;
mod ipsec;
mod ipvs;
mod listen_overflow;
mod martian;
mod mtu;
mod mtu_advice;
mod neighbour;
mod no_route;
mod queue;
mod rule;
mod service_rules;
mod socket_buffer;
mod socket_filter;
mod tcp_timestamp;
mod ttl;
mod tunnel;
mod wireguard;

pub mod application;
pub mod conntrack_full;
pub mod device_queue;
pub mod forwarding;
pub mod no_listener;
pub mod other;
pub mod path_loss;
pub mod reset;
pub mod rp_filter;
pub mod underlay;

pub use self::rule::{ReplayCache, owner};
use super::case::Case;
use super::steering;
use crate::Finding;

/// The first that finds something wins. Faults that lead to other faults come before those, and where the kernel
/// names no drop, the narrower proofs before the wider.
const CAUSES: &[fn(&Case<'_>) -> Option<Finding>] = &[
    conntrack_stale::find,
    conntrack_invalid::find,
    conntrack_full::find,
    ttl::find,
    mtu::find,
    checksum::find,
    rule::find,
    ipvs::find,
    conntrack_clash::find,
    martian::find,
    ipsec::find,
    bridge::find,
    tunnel::find,
    wireguard::find,
    rp_filter::find,
    forwarding::find,
    no_route::find,
    neighbour::find,
    no_listener::find,
    listen_overflow::find,
    socket_buffer::find,
    socket_filter::find,
    tcp_timestamp::find,
    other::find_ignored,
    queue::find,
    rule::find_unnamed,
    device_queue::find,
    bypass::find,
    underlay::find,
];

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let symptom = CAUSES.iter().find_map(|find| find(case));
    cluster::root_cause(case, symptom.as_ref()).or_else(|| steering::blame(case, symptom))
}
