//! `other`: a drop that fits no cause. It carries the kernel's own words, and is never forced into the nearest one.

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence};

pub fn explain(case: &Case<'_>) -> Finding {
    let function = case.site.and_then(|site| site.function.as_deref());
    let reason = case.site.and_then(|site| site.reason.as_deref());
    let what = match (function, reason) {
        (Some(function), Some(reason)) => format!("the kernel freed it in {function}, with reason {reason}"),
        (Some(function), None) => format!("the kernel freed it in {function}"),
        (None, Some(reason)) => format!("the kernel freed it with reason {reason}"),
        (None, None) => "the kernel freed it, and names neither the function nor the reason".to_owned(),
    };
    let device = case.node.device(&case.last.event).map(|link| format!("The packet was at {}.", link.name));
    Finding::new(Cause::Other, Evidence::Observed, what)
        .because("podpath knows no cause that fits this drop.")
        .noting(device)
}
