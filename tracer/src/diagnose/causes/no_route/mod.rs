//! `no_route`: no route, a route that discards, or a pod's address sent bare to a network that does not know it.

mod bare;
mod discarded;
mod missing;
mod overlap;

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence};
use crate::path::Complaint;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let finding = discarded::discarded(case)
        .or_else(|| bare::sent_away(case))
        .or_else(|| bare::sent_bare(case))
        .or_else(|| discarded::no_way_back(case))
        .or_else(|| on_the_way(case));
    overlap::explain(case, finding)
}

/// A router that is not recorded says that it has no route.
fn on_the_way(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure()?;
    let error = case.complaint().filter(|error| error.complaint() == Complaint::NoRoute)?;
    let dst = crossing.step.outermost().dst;
    Some(
        Finding::new(
            Cause::NoRoute,
            Evidence::Observed,
            format!("{} answers that it has no route to {dst}", case.label(error.from)),
        )
        .advising(format!("Give that router a route to {dst}, or correct the address.")),
    )
}
