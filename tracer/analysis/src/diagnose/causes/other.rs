//! `other`: a drop that fits no cause. It says what the kernel's reason means, and is never forced into the nearest
//! cause.

use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Fate, Packet, TcpFlags};
use crate::{Finding, Fix};
use podpath_recording::{DropReason, DropSite, Link, Severity, Snapshot};

pub fn explain(case: &Case<'_>) -> Finding {
    let device = case.node.device(&case.last.event);
    if let Some(finding) = device.and_then(|link| no_carrier(case, link)) {
        return finding;
    }
    match case.site.and_then(DropSite::explained) {
        Some(reason) => by_reason(Cause::Other, Evidence::Observed, reason),
        None => unexplained(case.site),
    }
    .noting(device.map(|link| format!("The packet was at {}.", link.name)))
}

/// The kernel reports such a drop as its queue's.
fn no_carrier(case: &Case<'_>, link: &Link) -> Option<Finding> {
    let has_carrier = |state: &Snapshot| state.link(link.index).is_some_and(|link| link.carrier);
    if case.entered().is_some() || case.states().any(has_carrier) {
        return None;
    }
    let name = &link.name;
    let advice = match link.kind.as_deref() {
        Some("tun") => format!(
            "Start the program that should have {name} open, such as a VPN client, or delete the routes that use it."
        ),
        Some("veth") => format!("Bring up the other end of {name}."),
        Some("bridge" | "bond") => format!("Bring up a port of {name}, or delete the routes that use it."),
        _ => format!("Check the cable, the switch port or the hypervisor's link for {name}."),
    };
    let what = format!("it was sent to {name}, which has no carrier");
    Some(Finding::new(Cause::Other, Evidence::Observed, what).fix_advice(advice))
}

/// What the table of reasons says.
pub fn by_reason(cause: Cause, evidence: Evidence, reason: &DropReason) -> Finding {
    Finding { fix: reason.advice.map(Fix::advice), ..Finding::new(cause, evidence, reason.meaning) }
}

fn unexplained(site: Option<&DropSite>) -> Finding {
    let what = match (site.and_then(|site| site.function.as_deref()), site.and_then(DropSite::reason)) {
        (Some(function), Some(reason)) => {
            format!("the kernel dropped it in {function}, with reason {reason}")
        }
        (Some(function), None) => format!("the kernel dropped it in {function}"),
        (None, Some(reason)) => format!("the kernel dropped it with reason {reason}"),
        (None, None) => "the kernel dropped it, and reports neither the function nor the reason".to_owned(),
    };
    Finding::new(Cause::Other, Evidence::Observed, what)
        .because("This drop matches none of the causes that podpath knows.")
}

/// A segment reached its socket again and again, and TCP took none of them.
pub fn find_ignored(case: &Case<'_>) -> Option<Finding> {
    let reason = always_ignored(case)?;
    Some(
        by_reason(Cause::Other, Evidence::Observed, reason)
            .dropped()
            .because(format!("It reached its socket, and TCP ignored it each time ({}).", reason.name)),
    )
}

/// The reason, if TCP gave one for every transmission that arrived. Trails leave such drops out.
pub fn always_ignored(case: &Case<'_>) -> Option<&'static DropReason> {
    let (seq, _) = case.last.packet.content().filter(|_| case.trail.fate == Fate::Arrived)?;
    // A server that is reset in its handshake answers the next SYN with a new sequence number.
    let opens = |packet: &Packet| packet.flags().has(TcpFlags::SYN);
    let is_it = |packet: &Packet| packet.carries(seq) || (opens(packet) && opens(&case.last.packet));
    let same = case.flow.on_leg(case.direction, case.last.leg).filter(|step| is_it(&step.packet));
    let reasons = same.filter_map(|step| case.node.site(&step.event)?.explained());
    let ignored: Vec<_> = reasons.filter(|reason| reason.severity == Severity::Ignored).collect();
    // The first of several copies of data may have been taken, and the rest ignored as duplicates.
    let needed = if opens(&case.last.packet) { 2 } else { case.trail.last_hop().count.max(2) };
    ignored.last().copied().filter(|_| ignored.len() >= needed as usize)
}
