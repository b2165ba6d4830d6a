//! A connection tracking table that is about to refuse new connections.

use super::{CheckResult, Facts, fault};
use crate::diagnose::Cause;
use crate::diagnose::conntrack_full::{fill, raise_limit};

const NEARLY_FULL_PERCENT: i64 = 80;

pub fn check(facts: &Facts) -> CheckResult {
    let Some((count, limit @ 1..)) = fill(&facts.snapshot) else {
        return CheckResult::Skipped("Connection tracking is not loaded, or has no limit.".into());
    };
    let held = format!("holds {count} of {limit} entries");
    if count * 100 < limit * NEARLY_FULL_PERCENT {
        return CheckResult::Passed(format!("The table {held}."));
    }
    let nearly = if count < limit { "nearly " } else { "" };
    let finding = fault(Cause::ConntrackFull, format!("the conntrack table is {nearly}full: it {held}"))
        .because("When it is full, the kernel drops the first packet of each new connection.")
        .fix(raise_limit(&facts.node, limit.max(count)));
    CheckResult::Found(vec![finding])
}
