//! Counts a busy flow's packets although the budget left most of them out.
//!
//! A connected IPv4 socket numbers its packets on the wire, offloaded or not. So between two recorded arrivals, the
//! IP ids say how many packets were sent, and the count of skipped events says how many arrived.

use podpath_recording::Proto;

use super::{Count, LOSS_MARGIN};
use crate::path::{Flow, Step, TcpFlags};

/// None where the ids do not count the packets, or the far node merges packets before the probe sees them.
pub fn count(flow: &Flow<'_>, exits: &[&Step], arrivals: &[&Step]) -> Option<Count> {
    let (first, last) = (arrivals.first()?, arrivals.last()?);
    let is_merged =
        |step: &&Step| step.event.gso_size != 0 || step.is_continuation || step.packet.fragment.is_some();
    let is_whole = first.leg == last.leg
        && !flow.node(first.node).lost_during(first.event.time, last.event.time, LOSS_MARGIN)
        && flow.home_leg(first.direction) == Some(exits.first()?.leg);
    if !is_whole || arrivals.iter().any(is_merged) || !ids_count_packets(exits) {
        return None;
    }
    let blind = flow.blind_spans(first.node, first.direction);
    let (mut sent, mut arrived) = (0_i64, 0_i64);
    for pair in arrivals.windows(2) {
        let (before, after) = (pair[0], pair[1]);
        // Each tunnel source port has a budget of its own, and so have SYN, FIN and RST.
        let same_budget =
            before.outermost() == after.outermost() && is_ordinary(before) && is_ordinary(after);
        let none_skipped = after.event.skipped == 0 && !blind.touch(before.event.time, after.event.time);
        if before.run == after.run && has_id(before) && has_id(after) && (same_budget || none_skipped) {
            let step = after.packet.ip_id.wrapping_sub(before.packet.ip_id);
            let here = 1 + i64::from(after.event.skipped);
            // The id wraps, and a packet that was overtaken takes it back a little.
            sent += here + i64::from(step.wrapping_sub(here as u16) as i16);
            arrived += here;
        }
    }
    let count = Count { sent: u64::try_from(sent).ok()?, arrived: u64::try_from(arrived.min(sent)).ok()? };
    // A flow that lost half its packets would not be busy.
    (count.arrived * 2 > count.sent).then_some(count)
}

fn is_ordinary(step: &Step) -> bool {
    !step.packet.flags().has(TcpFlags::SYN | TcpFlags::FIN | TcpFlags::RST)
}

/// What a listener or a closed socket sends is not numbered with the connection's packets.
fn has_id(step: &Step) -> bool {
    step.packet.tuple.dst.is_ipv4()
        && step.packet.ip_id != 0
        && !step.packet.flags().has(TcpFlags::SYN | TcpFlags::RST)
}

/// Checks that on the sender's own packets, where none between them was left out.
fn ids_count_packets(exits: &[&Step]) -> bool {
    let follows = |pair: &&[&Step]| {
        let is_next = pair[0].run == pair[1].run && pair[1].event.skipped == 0;
        is_next
            && pair[0].outermost() == pair[1].outermost()
            && pair.iter().all(|it| has_id(it) && is_ordinary(it))
    };
    let is_counted = |pair: &[&Step]| {
        let segments = pair[0].packet.segments(pair[0].event.gso_size).count();
        usize::from(pair[1].packet.ip_id.wrapping_sub(pair[0].packet.ip_id)) == segments
    };
    let mut pairs = exits.windows(2).filter(follows).peekable();
    // TCP always counts, though two CPUs may send its packets out of order.
    let is_tcp = exits.first().is_some_and(|step| step.packet.tuple.proto == Proto::TCP);
    pairs.peek().is_some() && (is_tcp || pairs.all(is_counted))
}
