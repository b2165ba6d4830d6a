//! One end of a conversation: it follows its script on a real socket, and logs what the socket said.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use nix::sys::socket::{setsockopt, sockopt};
use serde::{Deserialize, Serialize};
use socket2::{Socket, TcpKeepalive, Type};

use super::conversation::Step;

const CHUNK: usize = 65_536;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Done,
    /// Nothing moved for as long as this end would wait.
    TimedOut,
    EndOfStream,
    Error(String),
}

/// Times are seconds since the round began.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub step: Step,
    pub began: f64,
    pub ended: f64,
    /// What was sent or received. For a close, what was left unread.
    pub amount: usize,
    /// When the last of that moved.
    pub moved: Option<f64>,
    /// For a close, an error that the socket had not yet reported.
    pub status: Status,
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.3}-{:.3} {:?}", self.began, self.ended, self.step)?;
        match (&self.status, self.amount) {
            (Status::Done, 1..) if matches!(self.step, Step::Close | Step::Abort) => {
                write!(out, " with unread data")
            }
            (Status::Done, _) => Ok(()),
            (status, amount) => write!(out, " {status:?} after {amount}"),
        }
    }
}

pub struct Endpoint {
    socket: Socket,
    peer: SocketAddr,
    timeout: Duration,
    epoch: Instant,
    /// Datagrams carry a number, so that a duplicate does not count.
    datagrams_sent: u8,
    datagrams_seen: BTreeSet<u8>,
    /// Of the step that is under way.
    amount: usize,
    moved: Option<f64>,
}

impl Endpoint {
    pub fn new(socket: Socket, peer: SocketAddr, timeout: Duration, epoch: Instant) -> io::Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let datagrams_seen = BTreeSet::new();
        Ok(Self { socket, peer, timeout, epoch, datagrams_sent: 0, datagrams_seen, amount: 0, moved: None })
    }

    /// Follows the script until a step fails, and then goes on to its `Close` or `Abort`.
    pub fn follow(&mut self, script: &[Step]) -> Vec<Entry> {
        let mut log: Vec<Entry> = Vec::new();
        for &step in script {
            let failed = log.last().is_some_and(|entry| entry.status != Status::Done);
            if !failed || matches!(step, Step::Close | Step::Abort) {
                log.push(self.log(step));
            }
        }
        log
    }

    pub fn log(&mut self, step: Step) -> Entry {
        let began = self.now();
        (self.amount, self.moved) = (0, None);
        let status = match self.take(step) {
            Ok(()) => Status::Done,
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut => Status::TimedOut,
                ErrorKind::UnexpectedEof => Status::EndOfStream,
                _ => Status::Error(error.to_string()),
            },
        };
        Entry { step, began, ended: self.now(), amount: self.amount, moved: self.moved, status }
    }

    fn take(&mut self, step: Step) -> io::Result<()> {
        match step {
            Step::Connect => self.socket.connect_timeout(&self.peer.into(), self.timeout),
            Step::Accept => Ok(()),
            Step::Send(size) => self.send(size),
            Step::Datagram { size } => self.send_datagrams(1, size),
            Step::Segments { count, size } => self.send_datagrams(count, size),
            Step::Receive(amount) => self.receive(amount),
            Step::Pause(ms) | Step::Hang(ms) => {
                thread::sleep(Duration::from_millis(ms));
                Ok(())
            }
            Step::KeepAlive => {
                let second = Duration::from_secs(1);
                self.socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(second).with_interval(second))
            }
            Step::ShutdownWrite => self.socket.shutdown(Shutdown::Write),
            Step::AwaitClose => match self.receive(usize::MAX) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(()),
                other => other,
            },
            Step::Close | Step::Abort => {
                let pending = self.look_back();
                self.leave(step == Step::Abort || self.amount > 0);
                pending
            }
        }
    }

    /// Sends the reset or the FIN of a close. The close itself may come later than the log says, because a child
    /// between fork and exec holds a copy of the socket.
    fn leave(&self, with_reset: bool) {
        // Either call fails where the connection is already over.
        match self.socket.r#type() {
            Ok(Type::STREAM) if with_reset => rustix::net::connect_unspec(&self.socket).unwrap_or(()),
            Ok(Type::STREAM) => self.socket.shutdown(Shutdown::Both).unwrap_or(()),
            _ => {}
        }
    }

    fn send(&mut self, size: usize) -> io::Result<()> {
        static FILLER: [u8; CHUNK] = [b'x'; CHUNK];
        while self.amount < size {
            let sent = self.socket.send(&FILLER[..CHUNK.min(size - self.amount)])?;
            self.count(sent);
        }
        Ok(())
    }

    fn send_datagrams(&mut self, count: usize, size: usize) -> io::Result<()> {
        let segment = if count > 1 { size as i32 } else { 0 };
        setsockopt(&self.socket, sockopt::UdpGsoSegment, &segment)?;
        let mut payload = Vec::new();
        for _ in 0..count {
            self.datagrams_sent += 1;
            payload.resize(payload.len() + size, self.datagrams_sent);
        }
        self.socket.send(&payload)?;
        self.count(count);
        Ok(())
    }

    fn receive(&mut self, amount: usize) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK];
        let is_stream = self.socket.r#type()? == Type::STREAM;
        while self.amount < amount {
            let room = if is_stream { CHUNK.min(amount - self.amount) } else { CHUNK };
            match self.socket.read(&mut buffer[..room]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(size) if is_stream => self.count(size),
                Ok(_) if self.datagrams_seen.insert(buffer[0]) => self.count(1),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Notes what came since the last step: an error, or data.
    fn look_back(&mut self) -> io::Result<()> {
        let pending = self.socket.take_error()?;
        self.socket.set_nonblocking(true)?;
        let mut byte = [0];
        if self.socket.r#type()? == Type::STREAM {
            // Only a peek, because a close with unread data has to send its reset.
            let stream = std::net::TcpStream::from(self.socket.try_clone()?);
            self.amount = stream.peek(&mut byte).unwrap_or(0);
        } else {
            while self.socket.read(&mut byte).is_ok() {
                self.amount += usize::from(self.datagrams_seen.insert(byte[0]));
            }
        }
        pending.map_or(Ok(()), Err)
    }

    fn count(&mut self, amount: usize) {
        self.amount += amount;
        self.moved = Some(self.now());
    }

    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }
}
