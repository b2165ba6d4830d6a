//! Opens a socket, asks the kernel about it, and puts its errors into a client's words.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use socket2::{Domain, Protocol, Socket, Type};

use crate::diagnose::check::{Ending, Seen};

/// An `Err` is an ending that came early.
pub type Step<T> = Result<T, Ending>;

/// A TCP socket is still connecting afterwards.
pub fn open(to: SocketAddr, kind: Type, protocol: Option<Protocol>, seen: &mut Seen) -> Step<Socket> {
    let socket = Socket::new(Domain::for_address(to), kind, protocol).map_err(not_tried)?;
    socket.set_nonblocking(true).map_err(not_tried)?;
    match socket.connect(&to.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
            return Err(Ending::NoRoute(words(&error)));
        }
        _ => socket.set_nonblocking(false).map_err(not_tried)?,
    }
    seen.source = socket.local_addr().ok().and_then(|address| address.as_socket());
    Ok(socket)
}

pub fn not_tried(error: io::Error) -> Ending {
    Ending::NotTried(format!("the node gave no socket ({})", words(&error)))
}

pub fn refused(error: io::Error) -> Ending {
    Ending::Refused(words(&error))
}

pub fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

fn words(error: &io::Error) -> String {
    error.raw_os_error().map_or_else(|| error.to_string(), |code| Errno::from_raw(code).desc().to_lowercase())
}

pub fn tcp_info(socket: &Socket) -> Step<libc::tcp_info> {
    // SAFETY: the structure is all integers.
    unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }.map_err(not_tried)
}

/// How much a packet to the socket's peer can hold after its IP header, and after 8 bytes of UDP or ICMP.
pub fn room(socket: &Socket, to: SocketAddr, mtu_at_most: usize) -> Step<usize> {
    let (level, name, headers) = if to.is_ipv4() {
        (libc::IPPROTO_IP, libc::IP_MTU, 28)
    } else {
        (libc::IPPROTO_IPV6, libc::IPV6_MTU, 48)
    };
    // SAFETY: an integer.
    let mtu: u32 = unsafe { option(socket, level, name) }.map_err(not_tried)?;
    Ok((mtu as usize).min(mtu_at_most).saturating_sub(headers))
}

/// # Safety
/// Any bytes must be a valid `T`.
unsafe fn option<T>(socket: &Socket, level: i32, name: i32) -> io::Result<T> {
    let (mut value, mut size) = (MaybeUninit::<T>::zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes, over zeros.
    unsafe {
        Errno::result(libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            value.as_mut_ptr().cast(),
            &mut size,
        ))?;
        Ok(value.assume_init())
    }
}
