//! `no_route`: no route, a route that discards, or a pod's packet sent without encapsulation.

mod discarded;
mod missing;
mod overlap;
mod unencapsulated;

use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::IcmpErrorKind;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let finding = discarded::discarded(case)
        .or_else(|| unencapsulated::sent_away(case))
        .or_else(|| unencapsulated::sent_unencapsulated(case))
        .or_else(|| discarded::no_return_route(case))
        .or_else(|| reported_by_router(case));
    overlap::explain(case, finding)
}

/// A router that is not recorded says that it has no route.
fn reported_by_router(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure()?;
    let error = case.icmp_error().filter(|error| error.kind() == IcmpErrorKind::NoRoute)?;
    let dst = crossing.step.outermost().dst;
    Some(
        Finding::new(
            Cause::NoRoute,
            Evidence::Observed,
            format!("{} answers that it has no route to {dst}", case.label(error.from)),
        )
        .fix_advice(format!("Give that router a route to {dst}, or correct the address.")),
    )
}
