//! A connection whose client never got past its SYN.

use std::time::Duration;

use super::connection::GIVE_UP;
use crate::diagnose::progress::{ANSWER_TIMEOUT, Delivery, Doubt, Failure, Observed, Persistence, Progress};
use crate::diagnose::transit::LOSS_MARGIN;
use crate::path::Direction::{Reply, Request};
use crate::path::{Fate, Flow, Step, TcpFlags, Trail};

/// Linux sends a SYN again after a second, and later after twice the time before.
const FIRST_TIMEOUT: Duration = Duration::from_secs(1);
/// The kernel's timers may be this late.
const TIMER_SLACK: Duration = Duration::from_millis(300);

pub fn unfinished<'a>(observed: Observed<'a, '_>) -> Option<Progress<'a>> {
    let flow = observed.flow;
    let server_went_on = || {
        flow.sent(Reply).any(|step| step.packet.ack().is_some() && !step.packet.flags().has(TcpFlags::SYN))
    };
    if flow.sent(Request).any(|step| step.packet.ack().is_some()) || server_went_on() {
        return None;
    }
    let syn = Trail::of(flow, Request, |step| step.packet.is_syn())?;
    let persistence = persistence(flow, &syn);
    let failed =
        |direction, trail| Progress::Failed(Failure { persistence, ..observed.failure(direction, trail) });
    let Some(answer) = Trail::of(flow, Reply, |step| step.packet.flags().has(TcpFlags::SYN)) else {
        return Some(failed(Request, syn));
    };
    // The kernel resets a SYN-ACK for a socket that is closed: a scan's at once, or that of a client that gave up.
    // A socket that sends its SYN again after that is still open, and has rejected the SYN-ACK.
    let reset = flow.on_leg(Request, syn.first().leg).find(|step| step.packet.is_reset());
    let answered = flow.on_leg(Reply, syn.first().leg).find(|step| step.packet.flags().has(TcpFlags::SYN));
    let is_rejection = |reset: &&Step| {
        answered.is_some_and(|it| it.event.time < reset.event.time)
            && syn.attempts.last().is_some_and(|&time| time > reset.event.time)
    };
    if let Some(reset) = reset.filter(|reset| !is_rejection(reset)) {
        let waited = reset.event.time.since(syn.attempts.first().copied().unwrap_or(reset.event.time));
        return Some(if waited < GIVE_UP {
            Progress::Delivered(Delivery::default())
        } else {
            too_late(observed, waited)
        });
    }
    let end = answer.last();
    let asked_again =
        end.leg == syn.first().leg && syn.attempts.iter().any(|&time| time > answer.last_hop().since);
    if answer.fate == Fate::Arrived && !asked_again && !end.is_drop() {
        return Some(Progress::Delivered(Delivery::default()));
    }
    Some(failed(Reply, answer))
}

/// The answer came after the client had given up, so the first packet that was lost is the one that failed.
pub fn too_late<'a>(observed: Observed<'a, '_>, waited: Duration) -> Progress<'a> {
    let lost = [Request, Reply].into_iter().flat_map(|direction| observed.transits.lost(direction));
    let first = lost.map(|packet| packet.sent).find(|sent| sent.packet.content().is_some());
    match first.and_then(|sent| Some((sent.direction, Trail::up_to(observed.flow, sent)?))) {
        Some((direction, trail)) => {
            Progress::Failed(Failure { refusal: None, ..observed.failure(direction, trail) })
        }
        None => super::setback(observed)
            .map_or(Progress::Unclear(Doubt::SlowThenClosed(waited)), Progress::Failed),
    }
}

/// A client that gives up on a connect sends nothing. It shows only in the SYN that was due and did not come.
fn persistence(flow: &Flow<'_>, syn: &Trail<'_>) -> Persistence {
    let node = flow.node(syn.first().node);
    let (Some(&first), Some(&last)) = (syn.attempts.first(), syn.attempts.last()) else {
        return Persistence::Brief;
    };
    let pause = syn.attempts.iter().rev().nth(1).map_or(Duration::ZERO, |&before| last.since(before));
    let due = last.plus(FIRST_TIMEOUT.max(2 * pause) + TIMER_SLACK);
    if due < node.until && !flow.enters(syn.first()) && !node.lost_during(last, due, LOSS_MARGIN) {
        Persistence::Final
    } else if syn.attempts.len() > 1 && node.until.since(first) >= ANSWER_TIMEOUT {
        Persistence::Repeated
    } else {
        Persistence::Brief
    }
}
