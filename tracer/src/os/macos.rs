//! What macOS tells of a socket.

use std::ffi::c_char;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use socket2::Socket;

use super::TcpState;
use super::unix::{source, tcp_option};

const TCPS_CLOSED: u8 = 0;

pub fn tcp_state(socket: &Socket) -> io::Result<TcpState> {
    // SAFETY: the structure is all integers.
    let info: libc::tcp_connection_info = unsafe { tcp_option(socket, libc::TCP_CONNECTION_INFO) }?;
    Ok(TcpState {
        segment: info.tcpi_maxseg as usize,
        // The send buffer keeps what is in flight.
        is_acknowledged: info.tcpi_snd_sbbytes == 0 && info.tcpi_state != TCPS_CLOSED,
        got_full_segment: false,
    })
}

/// macOS has no `IP_MTU`, so this is the MTU of the device that has the socket's address.
pub fn mtu(socket: &Socket, to: SocketAddr) -> io::Result<usize> {
    let own = source(socket, to).ok_or(io::ErrorKind::AddrNotAvailable)?.ip();
    let device = getifaddrs()?.find(|device| device.address.as_ref().and_then(ip) == Some(own));
    let name = device.ok_or(io::ErrorKind::AddrNotAvailable)?.interface_name;
    let mut request =
        libc::ifreq { ifr_name: [0; _], ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_mtu: 0 } };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as c_char);
    // SAFETY: the kernel reads the name, and writes the MTU into the same structure.
    unsafe {
        Errno::result(libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU, &raw mut request))?;
        Ok(request.ifr_ifru.ifru_mtu as usize)
    }
}

fn ip(address: &SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|address| address.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|address| address.ip().into()))
}
