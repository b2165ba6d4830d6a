//! One TCP connection, which also finds out whether full-size packets pass each way.

use std::io::Read;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Socket, Type};

use super::milliseconds;
use super::socket::{self, OrOutcome, is_timeout, not_tried, refused};
use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome};

/// No wire carries a larger segment, so the peer is on this very machine.
const MAX_SEGMENT: usize = 9200;
/// A small segment follows the full one, and shows that the path is there when the full one vanishes.
const TAIL: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const TCP_CLOSE: u8 = 7;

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
        let began = Instant::now();
        let socket = socket::open(to, Type::STREAM, None, seen)?;
        handshake(&socket, connect_timeout)?;
        seen.steps.connect_ms = Some(milliseconds(began.elapsed()));
        let segment = socket::tcp_info(&socket)?.tcpi_snd_mss as usize;
        socket.set_tcp_nodelay(true).and(socket.set_read_timeout(Some(POLL_INTERVAL))).map_err(not_tried)?;
        socket.set_write_timeout(Some(timeout)).map_err(not_tried)?;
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
            let _ = self.socket.send_with_flags(chunk, libc::MSG_NOSIGNAL);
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
        let read = (&self.socket).read(chunk);
        self.closed = read.as_ref().map_or_else(|error| !is_timeout(error), |&length| length == 0);
        let info = socket::tcp_info(&self.socket)?;
        // A reset empties the queue too.
        self.full_request |= info.tcpi_unacked == 0 && info.tcpi_state != TCP_CLOSE;
        self.full_reply |=
            self.segment > MAX_SEGMENT || info.tcpi_rcv_mss >= info.tcpi_snd_mss.min(info.tcpi_advmss);
        let length = read.unwrap_or(0);
        self.received += length;
        Ok(Some(length))
    }
}

fn handshake(socket: &Socket, timeout: Duration) -> OrOutcome<()> {
    let mut watched = [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)];
    let limit = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    if poll(&mut watched, limit).map_err(|error| not_tried(error.into()))? == 0 {
        return Err(ConnectOutcome::TimedOut);
    }
    match socket.take_error().map_err(not_tried)? {
        // The handshake was completed, and the server has closed the connection since.
        Some(error) if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) => Ok(()),
        Some(error) => Err(refused(error)),
        None => Ok(()),
    }
}
