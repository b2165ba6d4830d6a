//! A flow that both a trace and a capture have. A cause that the trace found stands, and the capture adds its hops.

use crate::diagnose::{Cause, FlowReport, HopReport, Outcome, Remark};
use crate::path::RecordedNode;

/// `traced` is what the traces alone show, and `joint` what all legs show without the nodes' drops and rules.
pub fn into(traced: &mut FlowReport, mut joint: FlowReport, nodes: &[RecordedNode]) {
    let is_captured = |hop: &HopReport| nodes.iter().all(|node| node.name != hop.node || node.is_capture());
    let direction = joint.verdict.direction.or(joint.hops.last().map(|hop| hop.direction));
    let last = joint.hops.iter().rfind(|hop| Some(hop.direction) == direction);
    let ends_in_capture = last.filter(|hop| is_captured(hop)).map(|hop| hop.node.clone());
    if says_more(&joint, traced, ends_in_capture.is_some()) {
        joint.verdict.steering = traced.verdict.steering.clone();
        *traced = joint;
        return;
    }
    // Both must have followed the same packets.
    let key = |hop: &HopReport| {
        (hop.direction, hop.node.clone(), hop.device.clone(), hop.event, hop.packet.clone())
    };
    let has_direction = |hop: &HopReport| traced.hops.iter().any(|own| own.direction == hop.direction);
    joint.hops.retain(has_direction);
    if !joint.hops.iter().filter(|hop| !is_captured(hop)).map(key).eq(traced.hops.iter().map(key)) {
        return;
    }
    traced.hops = joint.hops;
    let verdict = &mut traced.verdict;
    let is_unfinished =
        matches!(verdict.outcome, Outcome::Lost | Outcome::Unknown) && verdict.direction == direction;
    if let Some(capture) = ends_in_capture.filter(|_| is_unfinished) {
        verdict.why.push(format!("The capture of {capture} has the packet, so it got at least that far."));
        // Another cause's node is where the fault is.
        if matches!(verdict.cause, None | Some(Cause::Underlay | Cause::PacketLoss | Cause::Middlebox)) {
            verdict.node = Some(capture);
        }
    }
}

fn says_more(joint: &FlowReport, traced: &FlowReport, ends_in_capture: bool) -> bool {
    let (joint, traced) = (&joint.verdict, &traced.verdict);
    if traced.cause.is_some() || traced.remarks.contains(&Remark::RecoveredLoss) {
        return false;
    }
    match (traced.outcome, joint.outcome) {
        (Outcome::Unknown, outcome) => outcome.is_failure() || ends_in_capture,
        (Outcome::Refused, _) => joint.cause == Some(Cause::Middlebox),
        (Outcome::Delivered, Outcome::Delivered) => traced
            .degraded
            .as_ref()
            .is_none_or(|it| it.cause == Cause::PacketLoss && joint.degraded.is_some()),
        (Outcome::Delivered, outcome) => outcome.is_failure(),
        _ => false,
    }
}
