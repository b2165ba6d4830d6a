//! `listen_overflow`: the server does not accept connections as fast as they come, and the kernel ignores the
//! next ones. That raises no drop event on most kernels.

use super::no_listener::takes;
use crate::Finding;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Direction, Fate};
use crate::prose;
use podpath_recording::Proto;

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let tuple = case.last.packet.tuple;
    let named = case.site.is_some_and(|site| site.reason() == Some("TCP_LISTEN_OVERFLOW"));
    let ignored = case.trail.fate == Fate::Arrived && case.refusal.is_none();
    if tuple.proto != Proto::TCP || case.direction != Direction::Request || !(named || ignored) {
        return None;
    }
    let listeners =
        case.full_states().flat_map(|state| &state.listeners).filter(|listener| takes(listener, tuple));
    let listener = listeners.max_by_key(|listener| listener.queued);
    let overflowing =
        listener.filter(|listener| listener.backlog.is_some_and(|backlog| listener.queued > backlog));
    let rise = case.rise(&["TcpExtListenOverflows"]);
    if !named && overflowing.is_none() && (rise == 0 || listener.is_none()) {
        return None;
    }
    let evidence =
        if named || (overflowing.is_some() && rise > 0) { Evidence::Observed } else { Evidence::Inferred };
    let queue = listener.filter(|listener| listener.queued > 0).map(|listener| {
        let backlog = listener.backlog.map_or_else(String::new, |it| format!(", with a backlog of {it}"));
        format!("The queue holds {}{backlog}.", prose::counted(listener.queued.into(), "connection"))
    });
    Some(
        Finding::new(Cause::ListenOverflow, evidence, format!("the accept queue of {} is full", tuple.destination()))
            .dropped()
            .noting(queue)
            .noting((rise > 0).then(|| "The counter TcpExtListenOverflows increased there.".to_owned()))
            .because("The packet arrived, so the network is not at fault.")
            .fix_advice("Find out why the server does not accept connections: it is stuck or overloaded. A larger backlog (and net.core.somaxconn) helps only with bursts."),
    )
}
