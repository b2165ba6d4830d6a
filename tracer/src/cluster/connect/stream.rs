//! One TCP connection, which also finds out whether full-size packets pass each way.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::milliseconds;
use super::socket::{self, OrOutcome, is_timeout, not_tried, refused};
use crate::os::{self, Readiness};
use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome};

/// No wire carries a larger segment, so the peer is on this very machine.
const MAX_SEGMENT: usize = 9200;
/// A small segment follows the full one, and shows that the path is there when the full one vanishes.
const TAIL: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Stream {
    socket: Socket,
    segment: usize,
    timeout: Duration,
    /// When the last request was sent.
    sent_at: Instant,
    /// How much has come since.
    received: usize,
    closed: bool,
    pub full_request: bool,
    pub full_reply: bool,
}

impl Stream {
    /// `timeout` is for each answer.
    pub fn connect(
        to: SocketAddr,
        connect_timeout: Duration,
        timeout: Duration,
        seen: &mut ClientResult,
    ) -> OrOutcome<Self> {
        let socket = Socket::new(Domain::for_address(to), Type::STREAM, None).map_err(not_tried)?;
        // macOS takes no option once the server has reset the connection.
        socket.set_tcp_nodelay(true).and(socket.set_write_timeout(Some(timeout))).map_err(not_tried)?;
        let began = Instant::now();
        socket::connect(&socket, to, seen)?;
        handshake(&socket, connect_timeout)?;
        seen.steps.connect_ms = Some(milliseconds(began.elapsed()));
        let segment = os::tcp_state(&socket).map_err(not_tried)?.segment;
        let (received, closed, full_request, full_reply) = Default::default();
        Ok(Self { socket, segment, timeout, sent_at: began, received, closed, full_request, full_reply })
    }

    /// How large the first request must be to fill a segment.
    pub fn full_size(&self) -> usize {
        if self.segment > MAX_SEGMENT { 0 } else { self.segment + TAIL }
    }

    /// Enough of an answer to have held a full segment.
    pub fn enough(&self) -> usize {
        2 * self.segment.min(MAX_SEGMENT)
    }

    /// One segment a call, because a virtual link passes an offloaded bundle whole, whatever its MTU.
    pub fn send(&mut self, request: &[u8]) {
        if request.is_empty() {
            return;
        }
        (self.sent_at, self.received) = (Instant::now(), 0);
        for chunk in request.chunks(self.segment.max(1)) {
            // A server that has closed already is noticed by the read.
            let _ = self.socket.send(chunk);
        }
    }

    /// Hands on what arrives, until `take` has all that it wants. Returns the time since the request, or None if the
    /// server closed the connection or the time ran out first.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8]) -> bool) -> OrOutcome<Option<f64>> {
        let mut chunk = [0; 4096];
        while let Some(length) = self.read(&mut chunk)? {
            if length > 0 && take(&chunk[..length]) {
                return Ok(Some(self.waited_ms()));
            }
        }
        Ok(None)
    }

    pub fn waited_ms(&self) -> f64 {
        milliseconds(self.sent_at.elapsed())
    }

    /// After a greeting that the server sends anyway, only TCP's acknowledgement shows that the request arrived.
    pub fn await_acknowledgement(&mut self) -> OrOutcome<()> {
        while !self.full_request && self.read(&mut [0; 4096])?.is_some() {}
        if self.full_request || self.closed { Ok(()) } else { Err(ConnectOutcome::Stalled) }
    }

    /// What it means that [`receive`](Self::receive) did not get its answer.
    pub fn failure(&self) -> ConnectOutcome {
        match (self.closed, self.received) {
            (true, _) => ConnectOutcome::ServerFailure("by closing the connection".to_owned()),
            (false, 0) if self.full_request => ConnectOutcome::Silent,
            (false, 1..) if self.full_request && self.full_reply => ConnectOutcome::Silent,
            (false, _) => ConnectOutcome::Stalled,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Some(0) while nothing comes.
    fn read(&mut self, chunk: &mut [u8]) -> OrOutcome<Option<usize>> {
        if self.closed || self.sent_at.elapsed() > self.timeout {
            return Ok(None);
        }
        let read = socket::read(&self.socket, chunk, POLL_INTERVAL);
        self.closed = read.as_ref().map_or_else(|error| !is_timeout(error), |&length| length == 0);
        match os::tcp_state(&self.socket) {
            Ok(state) => {
                self.full_request |= state.is_acknowledged;
                self.full_reply |= self.segment > MAX_SEGMENT || state.got_full_segment;
            }
            // Only Linux is sure to keep the state of a connection that was reset.
            Err(_) if self.closed => {}
            Err(error) => return Err(not_tried(error)),
        }
        let length = read.unwrap_or(0);
        self.received += length;
        Ok(Some(length))
    }
}

fn handshake(socket: &Socket, timeout: Duration) -> OrOutcome<()> {
    if !os::wait(socket, Readiness::Writable, timeout).map_err(not_tried)? {
        return Err(ConnectOutcome::TimedOut);
    }
    match socket.take_error().map_err(not_tried)? {
        // The handshake was completed, and the server has closed the connection since.
        Some(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => Ok(()),
        Some(error) => Err(refused(error)),
        None => Ok(()),
    }
}
