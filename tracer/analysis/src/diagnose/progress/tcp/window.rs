//! A sender that waits for a closed window has no data in flight. If the path breaks then, only ACKs are lost.

use super::connection::{Connection, GIVE_UP};
use crate::diagnose::progress::{Failure, Persistence, Progress};
use crate::path::{Direction, Fate, Step, Trail};

/// The receiver of this direction's data opened its window, and the sender never learnt of it.
pub fn lost_update<'a>(connection: &Connection<'a, '_>, direction: Direction) -> Option<Progress<'a>> {
    let (flow, back) = (connection.flow, direction.opposite());
    let (leg, received) = (flow.first_leg(back)?, connection.received(direction)?);
    let last_acks = || flow.on_leg(back, leg).filter(|step| step.packet.ack() == Some(received));
    let closed = last_acks().find(|step| step.packet.window == 0)?;
    let update = last_acks().find(|step| step.packet.window > 0 && step.event.time > closed.event.time)?;
    // A window probe has the number of the last byte that was acknowledged.
    let is_probe =
        |step: &Step| step.packet.payload == 0 && step.packet.seq() == Some(received.wrapping_sub(1));
    let has_resumed = flow.sent(direction).any(|step| step.packet.carries(received));
    if has_resumed || !flow.sent(direction).any(is_probe) {
        return None;
    }
    let left = connection.closed.map(|closed| connection.time_on(update.node, closed));
    let waited = left.unwrap_or(flow.node(update.node).until).since(update.event.time);
    let is_update = |step: &Step| {
        let packet = &step.packet;
        (packet.body, packet.window, packet.timestamp)
            == (update.packet.body, update.packet.window, update.packet.timestamp)
    };
    let trail =
        Trail::of(flow, back, is_update).filter(|trail| trail.fate != Fate::Arrived && waited >= GIVE_UP)?;
    let persistence = if left.is_some() { Persistence::Final } else { Persistence::Repeated };
    Some(Progress::Failed(Failure { persistence, refusal: None, ..connection.observed.failure(back, trail) }))
}
