//! An open TCP connection to an echo server, for conversations of more than one request.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use socket2::Socket;

use super::client::interpret;
use super::{Attempt, Seen};

pub struct Connection {
    pub socket: Socket,
    /// Taken at the start, because a broken connection has no peer.
    ends: Attempt,
    wait: Duration,
}

impl Connection {
    /// It gives up on an answer after `wait`.
    pub fn new(stream: TcpStream, wait: Duration) -> Result<Self> {
        let ends = Attempt { seen: Seen::Answered, from: stream.local_addr()?, to: stream.peer_addr()? };
        Ok(Self { socket: stream.into(), ends, wait })
    }

    /// The attempt, if all goes well.
    pub fn answered(&self) -> Attempt {
        self.ends
    }

    /// Sends so many bytes, and reads their echo.
    pub fn echo(&self, length: usize) -> io::Result<()> {
        let request = b"0123456789abcdefghijklmnopqrstuvwxyz".repeat(length.div_ceil(36));
        match exchange(&self.socket, &request[..length], self.wait)? {
            Seen::Answered => Ok(()),
            _ => Err(ErrorKind::WouldBlock.into()),
        }
    }

    /// Holds a conversation. An error of the socket becomes what the client saw.
    pub fn talk(&self, talk: impl FnOnce(&Self) -> Result<()>) -> Result<Attempt> {
        let seen = match talk(self) {
            Ok(()) => Seen::Answered,
            Err(error) => match interpret(error.downcast()?)? {
                Seen::Timeout => Seen::Silence,
                seen => seen,
            },
        };
        Ok(Attempt { seen, ..self.ends })
    }
}

pub(super) fn exchange(mut socket: &Socket, request: &[u8], wait: Duration) -> io::Result<Seen> {
    socket.set_read_timeout(Some(wait))?;
    socket.set_write_timeout(Some(wait))?;
    let mut echo = vec![0; request.len()];
    // The echo of a large request comes while that is still being sent.
    let (written, read) = std::thread::scope(|scope| {
        let mut writer = socket;
        let writing = scope.spawn(move || writer.write_all(request));
        let read = socket.read_exact(&mut echo);
        (writing.join().unwrap_or(Ok(())), read)
    });
    match read.and(written) {
        Ok(()) if echo == request => Ok(Seen::Answered),
        Ok(()) => Err(io::Error::other("the echo differs from the request")),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Seen::Silence),
        Err(error) => Err(error),
    }
}
