//! Opens a socket, reads from it, and turns its errors into a connection's outcome.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Protocol, Socket, Type};

use crate::os::{self, Readiness};
use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome};

/// An `Err` ends the connection with that outcome.
pub type OrOutcome<T> = Result<T, ConnectOutcome>;

/// For datagrams.
pub fn open(
    to: SocketAddr,
    kind: Type,
    protocol: Option<Protocol>,
    seen: &mut ClientResult,
) -> OrOutcome<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind, protocol).map_err(not_tried)?;
    connect(&socket, to, seen).map(|()| socket)
}

/// A TCP socket is still connecting afterwards.
pub fn connect(socket: &Socket, to: SocketAddr, seen: &mut ClientResult) -> OrOutcome<()> {
    socket.set_nonblocking(true).map_err(not_tried)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(os::CONNECT_IN_PROGRESS) => {
            return Err(ConnectOutcome::NoRoute(os::describe(&error)));
        }
        _ => socket.set_nonblocking(false).map_err(not_tried)?,
    }
    seen.source = os::source(socket, to);
    Ok(())
}

/// A socket's own timeout would not do: on Windows, a read that runs into it may lose data.
pub fn read(mut socket: &Socket, buffer: &mut [u8], limit: Duration) -> io::Result<usize> {
    match os::wait(socket, Readiness::Readable, limit)? {
        true => socket.read(buffer),
        false => Err(io::ErrorKind::WouldBlock.into()),
    }
}

pub fn not_tried(error: io::Error) -> ConnectOutcome {
    ConnectOutcome::NotTried(format!("cannot use a socket there ({})", os::describe(&error)))
}

pub fn refused(error: io::Error) -> ConnectOutcome {
    ConnectOutcome::Refused(os::describe(&error))
}

pub fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// How much a packet to the socket's peer can hold after its IP header, and after 8 bytes of UDP or ICMP.
pub fn max_payload(socket: &Socket, to: SocketAddr, mtu_at_most: usize) -> OrOutcome<usize> {
    let headers = if to.is_ipv4() { 28 } else { 48 };
    Ok(os::mtu(socket, to).map_err(not_tried)?.min(mtu_at_most).saturating_sub(headers))
}
