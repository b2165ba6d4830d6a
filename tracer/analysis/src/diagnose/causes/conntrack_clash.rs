//! `conntrack_clash`: two first packets raced for one conntrack entry or one NAT port, and the second lost.

use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};

pub fn find(case: &Case<'_>) -> Option<Finding> {
    case.dropped_by_netfilter()?;
    // Entries are confirmed in the last hook, after routing.
    let routed = case.last.event.route_device.is_some();
    if !routed || case.site?.function_in(&["nft_"]) || case.rise(&["conntrack.insert_failed"]) == 0 {
        return None;
    }
    let masqueraded =
        case.last.event.conntrack.filter(|entry| entry.original.source() != entry.reply.destination());
    let finding = Finding::new(Cause::ConntrackClash, Evidence::Inferred, "its conntrack entry clashed with another packet's")
        .because("The kernel's insert_failed counter increased, and no rule drops this packet.")
        .because("It happens when two packets of a new flow, or two flows that are given one NAT port, pass at the same moment.")
        .noting(masqueraded.map(|entry| format!("This packet was being masqueraded to {}.", entry.reply.dst)));
    Some(finding.fix_advice(match case.flow.tuple().dport {
        53 => "Use NodeLocal DNSCache, or give the pod the resolver option single-request-reopen.",
        _ => "Masquerade with the option --random-fully, and make sure that it has enough ports.",
    }))
}
