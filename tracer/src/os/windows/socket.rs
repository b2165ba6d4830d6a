//! What Winsock tells of a socket.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::windows::io::AsRawSocket;
use std::time::Duration;
use std::{io, ptr};

use socket2::Socket;
use windows_sys::Win32::Networking::WinSock as winsock;

use crate::os::{Readiness, TcpState};

pub const CONNECT_IN_PROGRESS: i32 = winsock::WSAEWOULDBLOCK;
pub const MESSAGE_TOO_BIG: i32 = winsock::WSAEMSGSIZE;

/// False if the time ran out first. Before Windows 10 2004, a refused connection does not end the wait.
pub fn wait(socket: &Socket, readiness: Readiness, limit: Duration) -> io::Result<bool> {
    let events = match readiness {
        Readiness::Readable => winsock::POLLRDNORM,
        Readiness::Writable => winsock::POLLWRNORM,
    };
    let mut watched = winsock::WSAPOLLFD { fd: handle(socket), events, revents: 0 };
    let limit = i32::try_from(limit.as_millis()).unwrap_or(i32::MAX);
    // SAFETY: it is given one entry, and told so.
    Ok(checked(unsafe { winsock::WSAPoll(&mut watched, 1, limit) })? > 0)
}

/// The socket's own address. While it is still connecting it may have only a port, and the route gives the rest.
pub fn source(socket: &Socket, to: SocketAddr) -> Option<SocketAddr> {
    let mut own = socket.local_addr().ok()?.as_socket()?;
    if own.ip().is_unspecified() {
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a UDP socket sends nothing.
        let routed = UdpSocket::bind((any, 0)).and_then(|udp| udp.connect(to).and(udp.local_addr()));
        own.set_ip(routed.ok()?.ip());
    }
    Some(own)
}

/// Windows' own messages are whole sentences, in the user's language.
pub fn describe(error: &io::Error) -> String {
    let kind = error.kind();
    error.raw_os_error().map_or_else(|| error.to_string(), |code| format!("{kind}, Windows error {code}"))
}

pub fn tcp_state(socket: &Socket) -> io::Result<TcpState> {
    let (version, mut info, mut written) = (0u32, winsock::TCP_INFO_v0::default(), 0);
    // SAFETY: each buffer comes with its size, and without an OVERLAPPED the call keeps neither.
    checked(unsafe {
        winsock::WSAIoctl(
            handle(socket),
            winsock::SIO_TCP_INFO,
            (&raw const version).cast(),
            size_of_val(&version) as u32,
            (&raw mut info).cast(),
            size_of_val(&info) as u32,
            &mut written,
            ptr::null_mut(),
            None,
        )
    })?;
    Ok(TcpState {
        segment: info.Mss as usize,
        is_acknowledged: info.BytesInFlight == 0 && info.State != winsock::TCPSTATE_CLOSED,
        got_full_segment: false,
    })
}

/// Of the path to the socket's peer, `to`.
pub fn mtu(socket: &Socket, to: SocketAddr) -> io::Result<usize> {
    let (level, option) = match to {
        SocketAddr::V4(_) => (winsock::IPPROTO_IP, winsock::IP_MTU),
        SocketAddr::V6(_) => (winsock::IPPROTO_IPV6, winsock::IPV6_MTU),
    };
    let (mut mtu, mut size) = (0u32, size_of::<u32>() as i32);
    // SAFETY: it writes at most `size` bytes.
    checked(unsafe { winsock::getsockopt(handle(socket), level, option, (&raw mut mtu).cast(), &mut size) })?;
    Ok(mtu as usize)
}

fn handle(socket: &Socket) -> winsock::SOCKET {
    socket.as_raw_socket() as winsock::SOCKET
}

fn checked(status: i32) -> io::Result<i32> {
    if status == winsock::SOCKET_ERROR { Err(io::Error::last_os_error()) } else { Ok(status) }
}
