//! `conntrack_full`: there was no room for a new connection's entry. No rule is to blame.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::{Finding, Fix};
use podpath_recording::Snapshot;

const MAX: &str = "net.netfilter.nf_conntrack_max";
const COUNT: &str = "net.netfilter.nf_conntrack_count";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    case.dropped_by_netfilter()?;
    let event = &case.last.event;
    // Conntrack runs before routing, and it is not nf_tables that drops the packet.
    let too_late = case.entered().is_some()
        && event.route_device.is_some()
        && case.input().is_some_and(|link| !link.loopback);
    if event.conntrack.is_some() || event.untracked || too_late || case.site?.function_in(&["nft_"]) {
        return None;
    }
    if case.rise(&["conntrack.drop"]) == 0
        || case.rise(&["conntrack.drop"]) <= case.rise(&["conntrack.insert_failed"])
    {
        return None;
    }
    let (count, max) = case.full_states().filter_map(fill).max()?;
    let what = format!("the conntrack table is full ({count} entries, and {MAX} is {max})");
    Some(
        Finding::new(Cause::ConntrackFull, Evidence::Inferred, what)
            .because(
                "Conntrack's drop counter increased: it had no room for a new entry. No rule is involved.",
            )
            .fix(raise_limit(&case.node.name, max)),
    )
}

/// The table's entries, and its limit.
pub fn fill(state: &Snapshot) -> Option<(i64, i64)> {
    state.sysctl(COUNT).zip(state.sysctl(MAX))
}

pub fn raise_limit(node: &str, max: i64) -> Fix {
    Fix::on_node(node, ["sysctl", "-w", &format!("{MAX}={}", max.saturating_mul(2).max(262_144))])
        .with_note("kube-proxy sets this limit when it starts: raise its conntrack.maxPerCore too.")
}
