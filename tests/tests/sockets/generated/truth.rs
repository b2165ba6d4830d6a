//! Each flow's truth, from what its two sockets logged and nothing else. The scripts say only what each end wanted.
//!
//! - **Failed:** an end did not get what it still wanted. The client could not connect, got an error or an early
//!   end of the stream, or gave up waiting; or it finished, and the server never got all that it sent.
//! - **Healthy:** the client got all that it wanted, and the server got all that the client sent, unless the client
//!   cancelled. Retransmissions, slowness and what becomes of the closing packets do not matter.
//! - **Partly lost:** of several one-way datagrams, some arrived. That is a failure or `degraded`, but not fine.
//! - **Ambiguous:** a healthy and a failed conversation would have put the same packets on the wire at the same
//!   times. Any verdict passes. Each such case has its reason below, and the test limits their share.
//!
//! A failure lasts from the first send of the exchange that failed, to when the socket reported it.
//! It is *within the recordings* if both nodes recorded all of that time.

use serde::Serialize;

use super::conversation::Step;
use super::endpoint::{Entry, Status};
use super::network::{DNS_PORT, LARGE_REPLY_DROP_PORT};
use super::round::Flow;

/// So many seconds without progress look like waiting, and fewer like leaving at once.
const WAITING: f64 = 0.8;
/// A reset so soon after the server's data cuts that data off.
const AT_ONCE: f64 = 0.2;

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Truth {
    Healthy,
    Failed { why: &'static str, from: f64, to: f64 },
    PartlyLost { from: f64, to: f64 },
    Ambiguous(&'static str),
}

impl Truth {
    /// `cut_at` is when the wire stopped passing packets.
    pub fn of(flow: &Flow, cut_at: Option<f64>) -> Self {
        let (client, server) = (Log(&flow.client), Log(&flow.server));
        let ends =
            Ends { flow, client, server, was_cut: cut_at.is_some_and(|at| at < flow.settled() + WAITING) };
        match client.failure() {
            Some(failure) => ends.client_failed(failure),
            None if flow.conversation.kind.is_udp() => ends.datagrams_sent(),
            None => ends.client_finished(),
        }
    }
}

impl Flow {
    pub fn began(&self) -> f64 {
        self.client.first().map_or(0.0, |entry| entry.began)
    }

    /// When the client had closed, and the server had got its last data.
    pub fn settled(&self) -> f64 {
        Log(&self.client).closed().max(Log(&self.server).last_received().unwrap_or(0.0))
    }
}

#[derive(Clone, Copy)]
struct Log<'a>(&'a [Entry]);

impl<'a> Log<'a> {
    /// The step that did not give this end what it needed.
    fn failure(self) -> Option<&'a Entry> {
        let matters = |step| !matches!(step, Step::AwaitClose | Step::Close | Step::Abort);
        self.0.iter().find(|entry| entry.status != Status::Done && matters(entry.step))
    }

    fn sends(self) -> impl DoubleEndedIterator<Item = &'a Entry> {
        self.0.iter().filter(|entry| entry.step.amount_to_send() > 0)
    }

    fn receives(self) -> impl DoubleEndedIterator<Item = &'a Entry> {
        self.0.iter().filter(|entry| matches!(entry.step, Step::Receive(_) | Step::AwaitClose))
    }

    fn sent(self) -> usize {
        self.sends().map(|entry| entry.amount).sum()
    }

    fn sent_before(self, moment: f64) -> usize {
        self.sends().filter(|entry| entry.began < moment).map(|entry| entry.amount).sum()
    }

    fn received(self) -> usize {
        self.receives().map(|entry| entry.amount).sum()
    }

    fn last_sent(self) -> Option<f64> {
        self.sends().rev().find_map(|entry| entry.moved)
    }

    fn last_received(self) -> Option<f64> {
        self.receives().rev().find_map(|entry| entry.moved)
    }

    /// It has sent something, and nothing has come back since.
    fn spoke_last(self) -> bool {
        self.last_sent() > self.last_received()
    }

    fn did(self, step: Step) -> Option<&'a Entry> {
        self.0.iter().find(|entry| entry.step == step)
    }

    fn close(self) -> Option<&'a Entry> {
        self.did(Step::Close).or(self.did(Step::Abort))
    }

    fn closed(self) -> f64 {
        self.0.last().map_or(0.0, |entry| entry.ended)
    }

    /// It learnt of the other end's close long after that end's last data.
    fn waited_for_close(self) -> bool {
        let times = self.last_received().zip(self.receives().next_back());
        times.is_some_and(|(data, last_read)| last_read.ended - data > WAITING)
    }

    fn never_accepted(self) -> bool {
        self.failure().is_some_and(|failure| failure.step == Step::Accept)
    }

    fn left_unread(self) -> bool {
        self.close().is_some_and(|close| close.amount > 0)
    }

    /// When it began to send its latest request: the first send after an answer, or else its first step.
    fn exchange_began(self) -> f64 {
        let (mut began, mut answered) = (self.0.first().map_or(0.0, |entry| entry.began), false);
        for entry in self.0 {
            if matches!(entry.step, Step::Receive(_)) {
                answered = true;
            } else if answered && entry.step.amount_to_send() > 0 {
                (began, answered) = (entry.began, false);
            }
        }
        began
    }
}

struct Ends<'a> {
    flow: &'a Flow,
    client: Log<'a>,
    server: Log<'a>,
    was_cut: bool,
}

impl Ends<'_> {
    fn client_failed(&self, failure: &Entry) -> Truth {
        let (why, doubt) = match (&failure.status, failure.step) {
            (Status::TimedOut, Step::Connect) => ("the connect timed out", None),
            (_, Step::Connect) => ("the connect was refused", None),
            (Status::TimedOut, _) if self.flow.conversation.kind.is_udp() => {
                ("the client got no whole answer", self.doubt_about_datagrams(failure))
            }
            (Status::TimedOut, _) => ("the client gave up", self.doubt_about_giving_up(failure)),
            (Status::EndOfStream, _) => ("the stream ended early", self.doubt_about_early_end()),
            _ => ("the client got an error", self.doubt_about_error()),
        };
        let failed = Truth::Failed { why, from: self.client.exchange_began(), to: self.client.closed() };
        doubt.map_or(failed, Truth::Ambiguous)
    }

    fn doubt_about_datagrams(&self, failure: &Entry) -> Option<&'static str> {
        let request_arrived = self.server.received() == self.client.sent() || self.server.left_unread();
        let answer_missing = self.server.sent_before(failure.ended - WAITING) > self.client.received();
        if self.client.left_unread() {
            Some("the answer came as the client gave up")
        } else if request_arrived && !answer_missing && self.flow.conversation.server_port != DNS_PORT {
            Some("a UDP server that does not answer is like a one-way receiver")
        } else {
            None
        }
    }

    fn doubt_about_giving_up(&self, failure: &Entry) -> Option<&'static str> {
        let lately = failure.ended - WAITING;
        let answer_missing = self.server.sent_before(lately) > self.client.received();
        if self.client.left_unread() {
            Some("the answer came as the client gave up")
        } else if self.server.last_received() > Some(lately) {
            Some("the request was still moving when the client gave up, which is like cancelling it")
        } else if self.client.did(Step::ShutdownWrite).is_some() && !self.was_cut {
            Some("after a half-close, giving up sends nothing")
        } else if !self.client.spoke_last() && !answer_missing {
            Some("a server that stalls when no request is open is like one that has finished")
        } else {
            None
        }
    }

    fn doubt_about_early_end(&self) -> Option<&'static str> {
        let nothing_missing = self.server.sent() == self.client.received() && !self.server.left_unread();
        let in_peace = self.server.did(Step::Close).is_some() && self.server.received() == self.client.sent();
        (nothing_missing && (in_peace || self.server.never_accepted()))
            .then_some("a server that closes in peace is like one that has finished")
    }

    fn doubt_about_error(&self) -> Option<&'static str> {
        let abort = self.server.did(Step::Abort)?;
        let quiet = abort.began - self.server.last_sent()?;
        let all_arrived = self.server.sent() == self.client.received();
        (!self.client.spoke_last() && all_arrived && quiet > AT_ONCE)
            .then_some("a late reset after part of an answer is like one after all of it")
    }

    /// The UDP client had all the answers that it wanted.
    fn datagrams_sent(&self) -> Truth {
        let from = self.flow.began();
        let to = self.server.failure().map_or(self.client.closed(), |failure| failure.ended);
        match self.server.received() {
            arrived if arrived == self.client.sent() => Truth::Healthy,
            _ if self.server.left_unread() => Truth::Ambiguous("a datagram came after the server gave up"),
            0 => Truth::Failed { why: "no datagram arrived", from, to },
            _ => Truth::PartlyLost { from, to },
        }
    }

    /// The TCP client did all that it meant to.
    fn client_finished(&self) -> Truth {
        let cancelled = self.flow.conversation.kind.is_cancelled();
        if !cancelled && self.server.received() < self.client.sent() {
            let to = self.server.failure().map_or(0.0, |failure| failure.ended).max(self.client.closed());
            return Truth::Failed {
                why: "the server did not get all",
                from: self.client.exchange_began(),
                to,
            };
        }
        self.doubt_about_health(cancelled).map_or(Truth::Healthy, Truth::Ambiguous)
    }

    fn doubt_about_health(&self, cancelled: bool) -> Option<&'static str> {
        let closed = self.client.closed();
        let last_moved =
            self.client.last_sent().into_iter().chain(self.client.last_received()).reduce(f64::max);
        let lingered = last_moved.is_some_and(|moved| closed - moved > WAITING);
        let is_open = self.client.spoke_last() || cancelled;
        let client_had_error = self.client.close().is_some_and(|close| close.status != Status::Done);
        let server_failed_first = self.server.failure().is_some_and(|failure| failure.ended < closed - 0.001);
        let is_early_error =
            |wait: &Entry| matches!(wait.status, Status::Error(_)) && wait.ended < closed - 0.001;
        let server_was_reset = self.server.did(Step::AwaitClose).is_some_and(is_early_error);
        let request_missing = self.server.received() < self.client.sent();
        let early_reset = self.server.did(Step::Abort).is_some_and(|abort| {
            let after_fin = self.server.did(Step::AwaitClose).is_some_and(|wait| wait.status == Status::Done);
            !after_fin && self.client.last_received().is_some_and(|at| abort.began - at < WAITING)
        });
        if is_open && lingered {
            Some("a client that waits before it leaves is like one that gave up")
        } else if is_open && self.server.waited_for_close() {
            Some("to the server's node, a close that comes late is like giving up")
        } else if is_open && (client_had_error || server_failed_first) {
            Some("the connection broke just as the client left")
        } else if (client_had_error || server_was_reset) && self.server.did(Step::Abort).is_none() {
            Some("a socket reported a reset that neither end sent, though the client did not use it again")
        } else if self.client.spoke_last() && self.was_cut {
            Some("the wire was cut before the client could learn that its last data had arrived")
        } else if cancelled && request_missing && self.client.did(Step::Close).is_some() {
            Some("a cancelled request that never arrives is like one-way data that never does")
        } else if cancelled && self.flow.conversation.server_port == LARGE_REPLY_DROP_PORT {
            Some("a close that no answer gets through to is like a half-close")
        } else if self.server.never_accepted() {
            Some("the client wanted nothing of a connection that the server never got")
        } else if early_reset {
            Some("a reset soon after a whole answer is like one after part of it")
        } else {
            None
        }
    }
}
