//! What Linux tells of a socket.

use std::io;
use std::net::SocketAddr;

use rustix::net::sockopt::{ip_mtu, ipv6_mtu};
use socket2::Socket;

use super::TcpState;
use super::unix::tcp_option;

const TCP_CLOSE: u8 = 7;

pub fn tcp_state(socket: &Socket) -> io::Result<TcpState> {
    // SAFETY: the structure is all integers.
    let info: libc::tcp_info = unsafe { tcp_option(socket, libc::TCP_INFO) }?;
    Ok(TcpState {
        segment: info.tcpi_snd_mss as usize,
        is_acknowledged: info.tcpi_unacked == 0 && info.tcpi_state != TCP_CLOSE,
        got_full_segment: info.tcpi_rcv_mss >= info.tcpi_snd_mss.min(info.tcpi_advmss),
    })
}

/// Of the path to the socket's peer, `to`.
pub fn mtu(socket: &Socket, to: SocketAddr) -> io::Result<usize> {
    Ok(if to.is_ipv4() { ip_mtu(socket) } else { ipv6_mtu(socket) }? as usize)
}
