//! Opens a socket, asks the kernel about it, and turns its errors into a connection's outcome.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use socket2::{Domain, Protocol, Socket, Type};

use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome};

/// An `Err` ends the connection with that outcome.
pub type OrOutcome<T> = Result<T, ConnectOutcome>;

/// A TCP socket is still connecting afterwards.
pub fn open(
    to: SocketAddr,
    kind: Type,
    protocol: Option<Protocol>,
    seen: &mut ClientResult,
) -> OrOutcome<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind, protocol).map_err(not_tried)?;
    socket.set_nonblocking(true).map_err(not_tried)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
            return Err(ConnectOutcome::NoRoute(describe(&error)));
        }
        _ => socket.set_nonblocking(false).map_err(not_tried)?,
    }
    seen.source = socket.local_addr().ok().and_then(|address| address.as_socket());
    Ok(socket)
}

pub fn not_tried(error: io::Error) -> ConnectOutcome {
    ConnectOutcome::NotTried(format!("cannot use a socket there ({})", describe(&error)))
}

pub fn refused(error: io::Error) -> ConnectOutcome {
    ConnectOutcome::Refused(describe(&error))
}

pub fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn describe(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |code| Errno::from_raw(code).desc().to_lowercase())
}

/// Neither rustix nor nix wraps `TCP_INFO`. An older kernel fills only the start of the structure.
pub fn tcp_info(socket: &Socket) -> OrOutcome<libc::tcp_info> {
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    let mut size = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes, over zeros, and the structure is all integers.
    unsafe {
        let status = libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &mut size,
        );
        Errno::result(status).map_err(|error| not_tried(error.into()))?;
        Ok(info.assume_init())
    }
}

/// How much a packet to the socket's peer can hold after its IP header, and after 8 bytes of UDP or ICMP.
pub fn max_payload(socket: &Socket, to: SocketAddr, mtu_at_most: usize) -> OrOutcome<usize> {
    let (mtu, headers) = if to.is_ipv4() { (ip_mtu(socket), 28) } else { (ipv6_mtu(socket), 48) };
    let mtu = mtu.map_err(|error| not_tried(error.into()))?;
    Ok((mtu as usize).min(mtu_at_most).saturating_sub(headers))
}
