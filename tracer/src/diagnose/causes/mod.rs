//! The causes, one a file. Each looks at a failed packet and says whether, and why, it is the reason.

mod bypass;
mod checksum;
mod conntrack_clash;
mod conntrack_invalid;
mod conntrack_stale;
mod ipvs;
mod listen_overflow;
mod mtu;
mod neighbour;
mod no_listener;
mod no_route;
mod queue;
mod rule;
mod ttl;
mod tunnel;
mod underlay;
mod wireguard;

pub mod application;
pub mod conntrack_full;
pub mod forwarding;
pub mod other;
pub mod rp_filter;

use super::case::Case;
use super::finding::Finding;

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
    tunnel::find,
    wireguard::find,
    rp_filter::find,
    forwarding::find,
    no_route::find,
    neighbour::find,
    no_listener::find,
    listen_overflow::find,
    queue::find,
    rule::find_unnamed,
    bypass::find,
    underlay::find,
];

pub fn find(case: &Case<'_>) -> Option<Finding> {
    CAUSES.iter().find_map(|find| find(case))
}
