//! What the sizes and the order of a connection's first messages say about TLS. No payload is recorded.

use std::ops::RangeInclusive;

use super::connection::Connection;
use crate::diagnose::progress::ANSWER_TIMEOUT;
use crate::path::Direction::{Reply, Request};
use crate::path::{Step, seq_after};

const MIN_CLIENT_HELLO: u32 = 150;
/// The server's messages up to its Finished, with a certificate.
const SERVER_FLIGHT: RangeInclusive<u32> = 500..=16_384;
/// An alert, in the clear or encrypted, alone or after a ChangeCipherSpec.
const ALERT_SIZES: [u32; 4] = [7, 13, 24, 30];
/// TLS 1.3's Finished with either hash, alone or after a ChangeCipherSpec.
const FINISHED_SIZES: [u32; 4] = [58, 64, 74, 80];
const CLOSE_NOTIFY: u32 = 24;
const SESSION_TICKET: RangeInclusive<u32> = 70..=600;
const PORTS: [u16; 8] = [443, 2379, 4443, 6443, 8443, 9345, 9443, 10250];

/// The client's sequence number after its hello, if the server answered that with enough for a certificate.
/// A HelloRetryRequest and the second hello count as part of it.
fn end_of_hello(connection: &Connection<'_, '_>) -> Option<u32> {
    let (client_start, server_start) = (connection.first_byte(Request)?, connection.first_byte(Reply)?);
    let has_certificate = |step: &&Step| {
        step.packet.content().is_some_and(|(_, end)| SERVER_FLIGHT.contains(&end.wrapping_sub(server_start)))
    };
    let end = connection.flow.sent(Reply).find(has_certificate)?.packet.ack()?;
    (end.wrapping_sub(client_start) >= MIN_CLIENT_HELLO).then_some(end)
}

/// The client left as soon as it had the certificate. Some send an alert, and some check the name only after their
/// Finished, and then close in good order.
pub fn client_hung_up(connection: &Connection<'_, '_>, server_closed_first: bool) -> Option<bool> {
    let last = connection.last_data(Request)?;
    let after_hello = last.packet.content()?.1.wrapping_sub(end_of_hello(connection)?);
    let is_last_word = match after_hello {
        0 => !server_closed_first && connection.flow.tuples.iter().any(|tuple| PORTS.contains(&tuple.dport)),
        size if ALERT_SIZES.contains(&size) => {
            connection.received(Reply)?.wrapping_sub(last.packet.ack()?) < *SESSION_TICKET.start()
        }
        size => {
            last.packet.payload == CLOSE_NOTIFY && FINISHED_SIZES.contains(&(size - CLOSE_NOTIFY.min(size)))
        }
    };
    let waited = connection.closed?.event.time.since(connection.last_data(Reply)?.event.time);
    Some(is_last_word && waited < ANSWER_TIMEOUT && SERVER_FLIGHT.contains(&connection.bytes_sent(Reply)?))
}

/// A TLS 1.3 server sends session tickets when it gets the Finished, which the first request follows at once.
/// They are no answer. Returns the server's sequence number after them.
pub fn end_of_tickets(connection: &Connection<'_, '_>, request: &Step) -> Option<u32> {
    let (start, end) = request.packet.content()?;
    let hello = end_of_hello(connection)?;
    let follows_finished = FINISHED_SIZES.contains(&start.wrapping_sub(hello));
    let known = request.packet.ack().filter(|_| follows_finished)?;
    let from = |seq: u32| {
        let starts_there = |step: &&Step| step.packet.content().is_some_and(|(start, _)| start == seq);
        let step = connection.flow.sent(Reply).find(starts_there)?;
        SESSION_TICKET.contains(&step.packet.payload).then_some(step.packet)
    };
    let first = from(known)?;
    let after_first = known.wrapping_add(first.payload);
    // OpenSSL sends two of one size. A single one is certain only if the server did not have the request yet.
    match from(after_first).filter(|second| second.payload == first.payload) {
        Some(second) => Some(after_first.wrapping_add(second.payload)),
        None => seq_after(end, first.ack()?).then_some(after_first),
    }
}
