//! A flow that both a trace and a capture have. A cause that the trace found stands, and the capture adds its hops.

use crate::diagnose::{Cause, FlowReport, HopEvent, HopReport, Outcome, Remark};
use crate::path::RecordedNode;

/// `traced` is what the traces alone show, and `joint` what all legs show without the nodes' drops and rules.
pub fn into(traced: &mut FlowReport, mut joint: FlowReport, nodes: &[RecordedNode]) {
    let is_captured = |hop: &HopReport| nodes.iter().all(|node| node.name != hop.node || node.is_capture());
    let direction = joint.verdict.direction.or(joint.hops.last().map(|hop| hop.direction));
    let last = joint.hops.iter().rfind(|hop| Some(hop.direction) == direction);
    let ends_in_capture = last.filter(|hop| is_captured(hop)).map(|hop| hop.node.clone());
    if says_more(&joint, traced, ends_in_capture.is_some()) {
        return replace(traced, joint);
    }
    let (own, other) = (&mut traced.verdict, &joint.verdict);
    if own.outcome == other.outcome && own.node.is_none() && own.edge.is_none() && other.node.is_some() {
        (own.node, own.capture) = (other.node.clone(), other.capture.clone());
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

/// Whether the traces lost sight of a packet as it left a node, and suspect nothing.
pub fn is_open(flow: &FlowReport) -> bool {
    let last = flow.hops.iter().rfind(|hop| Some(hop.direction) == flow.verdict.direction);
    (flow.verdict.outcome, flow.verdict.cause) == (Outcome::Unknown, None)
        && last.is_some_and(|hop| hop.event == HopEvent::Out)
}

/// For an [open](is_open) flow that no capture has.
pub fn absence(traced: &mut FlowReport, joint: Option<FlowReport>) {
    match joint.filter(|it| it.verdict.outcome == Outcome::Lost && it.verdict.capture.is_some()) {
        Some(joint) => replace(traced, joint),
        None => traced.verdict.why.push(
            "No capture has this flow. That proves nothing, because a filter may have left it out."
                .to_owned(),
        ),
    }
}

fn replace(traced: &mut FlowReport, mut joint: FlowReport) {
    joint.verdict.steering = traced.verdict.steering.clone();
    *traced = joint;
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
