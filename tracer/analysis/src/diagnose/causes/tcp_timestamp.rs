//! `tcp_timestamp`: TCP takes a segment for a stray from an earlier connection, because of its timestamps (PAWS).

use super::other;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Fate, Step};
use crate::{Command, Finding, Fix};
use podpath_recording::DropReason;

const REASONS: [&str; 3] = ["TCP_RFC7323_PAWS", "TCP_RFC7323_TW_PAWS", "TCP_RFC7323_TSECR"];
const COUNTERS: [&str; 2] = ["TcpExtPAWSEstab", "TcpExtPAWSActive"];
const TIMESTAMPS: &str = "net.ipv4.tcp_timestamps";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let (evidence, reason) = match other::always_ignored(case) {
        Some(reason) => REASONS.contains(&reason.name).then_some((Evidence::Observed, reason))?,
        None => (is_counted(case).then_some(Evidence::Inferred)?, DropReason::named(REASONS[0])?),
    };
    let finding = other::by_reason(Cause::TcpTimestamp, evidence, reason)
        .dropped()
        .because("It reached its socket, and TCP ignored it each time as an old duplicate.")
        .noting(rewritten(case))
        .noting(case.risen_counters(&COUNTERS));
    if case.full_states().next().and_then(|state| state.sysctl(TIMESTAMPS)) == Some(0) {
        return Some(finding);
    }
    let advice = format!("{} Until then, turn off TCP timestamps for new connections.", reason.advice?);
    let turn_off = Command::new(["sysctl", "-w", &format!("{TIMESTAMPS}=0")]);
    Some(finding.fix(Fix::advice(advice).with_command(case.location(), turn_off)))
}

/// An older kernel reports no such drop. Then each arrival must be in the counters, and none acknowledged.
fn is_counted(case: &Case<'_>) -> bool {
    let arrivals = case.trail.last_hop().count;
    let Some((_, end)) = case.last.packet.content() else { return false };
    let mut answers = case.flow.on_leg(case.direction.opposite(), case.last.leg);
    case.trail.fate == Fate::Arrived
        && arrivals >= 2
        && !case.node.header.features.drop_reasons
        && case.rise(&COUNTERS) >= arrivals.into()
        && !answers.any(|step| step.packet.ack() == Some(end))
}

fn rewritten(case: &Case<'_>) -> Option<String> {
    let sent = case.crossing.as_ref()?.step;
    let has_its_timestamp = |step: &Step| step.packet.timestamp == case.last.packet.timestamp;
    let is_changed = case.last.packet.timestamp != 0
        && !case.flow.is_thinned(sent.node, case.direction)
        && !case.flow.on_leg(case.direction, sent.leg).any(has_its_timestamp);
    is_changed.then(|| {
        let sender = &case.flow.node(sent.node).name;
        format!(
            "It left {sender} with another timestamp, so something on the way to {} rewrites it.",
            case.node.name
        )
    })
}
