//! Tells when the node's devices, addresses or routes change.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;

use super::netlink;

/// Readable while there are changes to [`drain`](Self::drain).
pub struct Watcher {
    socket: Socket,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub links: bool,
    pub addresses: bool,
    /// Routing rules count too.
    pub routes: bool,
}

impl Watcher {
    pub(super) fn open() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self { socket })
    }

    /// What changed since the last call. Never blocks.
    pub fn drain(&self) -> Changes {
        let mut changes = Changes::default();
        let mut datagram = Vec::with_capacity(32 << 10);
        loop {
            datagram.clear();
            match self.socket.recv(&mut datagram, 0) {
                Ok(_) => netlink::messages(&datagram).for_each(|message| match message.message_type() {
                    libc::RTM_NEWLINK | libc::RTM_DELLINK => changes.links = true,
                    libc::RTM_NEWADDR | libc::RTM_DELADDR => changes.addresses = true,
                    _ => changes.routes = true,
                }),
                // The kernel had to leave some out, so anything may have changed.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    changes = Changes { links: true, addresses: true, routes: true };
                }
                Err(_) => return changes,
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
