//! A connection tracking table that is about to refuse new connections.

use super::{Answer, Facts, Finding};
use crate::diagnose::conntrack_full::{TO_LAST, fill, raising};
use crate::diagnose::{Cause, words};

const NEARLY_FULL_PERCENT: i64 = 80;

pub fn check(facts: &Facts) -> Answer {
    let Some((count, limit @ 1..)) = fill(&facts.snapshot) else {
        return Answer::Skipped("Connection tracking is not loaded, or has no limit.".into());
    };
    let held = format!("holds {count} of {limit} entries");
    if count * 100 < limit * NEARLY_FULL_PERCENT {
        return Answer::Passed(format!("The table {held}."));
    }
    let nearly = if count < limit { "nearly " } else { "" };
    Answer::Found(vec![Finding {
        cause: Some(Cause::ConntrackFull),
        summary: format!("The conntrack table is {nearly}full: it {held}."),
        why: vec![
            "When it is full, the kernel drops the first packet of each new connection.".into(),
            TO_LAST.into(),
        ],
        fix: words::command(raising(limit.max(count))),
        fix_node: Some(facts.node.clone()),
        ..Finding::default()
    }])
}
