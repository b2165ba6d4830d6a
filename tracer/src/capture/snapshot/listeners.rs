//! The sockets that wait for connections or datagrams.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::IpAddr;

use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::modules::Module;
use super::netlink::{Netlink, attribute, bytes_at};
use crate::recording::{Listener, Proto};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;
/// The sizes of `inet_diag_req_v2` and `inet_diag_msg`.
const REQUEST: usize = 56;
const ANSWER: usize = 72;
const INET_DIAG_SKV6ONLY: u16 = 11;

/// Only sock_diag tells a queue's limit, but asking loads its modules; /proc is always there.
pub fn read() -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (proto, module, file) in [(Proto::TCP, Module::TcpDiag, "tcp"), (Proto::UDP, Module::UdpDiag, "udp")]
    {
        for (family, suffix) in [(libc::AF_INET, ""), (libc::AF_INET6, "6")] {
            match module.is_present().then(|| from_sock_diag(proto, family)) {
                Some(Ok(found)) => listeners.extend(found),
                _ => listeners.extend(from_proc(proto, &format!("/proc/thread-self/net/{file}{suffix}"))?),
            }
        }
    }
    Ok(listeners)
}

fn waiting_state(proto: Proto) -> u8 {
    if proto == Proto::TCP { TCP_LISTEN } else { TCP_CLOSE }
}

fn from_sock_diag(proto: Proto, family: i32) -> io::Result<Vec<Listener>> {
    let mut request = vec![family as u8, proto.0, 0, 0];
    request.extend((1u32 << waiting_state(proto)).to_ne_bytes());
    request.resize(REQUEST, 0);
    let listener = |body: &Vec<u8>| {
        let queue = |offset| bytes_at(body, offset).map(u32::from_ne_bytes).filter(|_| proto == Proto::TCP);
        Some(Listener {
            proto,
            address: match family {
                libc::AF_INET => IpAddr::from(bytes_at::<4>(body, 8)?),
                _ => IpAddr::from(bytes_at::<16>(body, 8)?).to_canonical(),
            },
            port: u16::from_be_bytes(bytes_at(body, 4)?),
            queued: queue(56).unwrap_or_default(),
            backlog: queue(60),
            ipv6_only: attribute(body, ANSWER, INET_DIAG_SKV6ONLY) == Some(&[1]),
        })
    };
    Ok(Netlink::open(NETLINK_SOCK_DIAG)?
        .dump(SOCK_DIAG_BY_FAMILY, &request)?
        .iter()
        .filter_map(listener)
        .collect())
}

fn from_proc(proto: Proto, path: &str) -> io::Result<Vec<Listener>> {
    let lines = match File::open(path) {
        // A kernel without IPv6.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        file => BufReader::new(file?).lines().skip(1),
    };
    let mut listeners = Vec::new();
    for line in lines {
        match parse_line(proto, &line?) {
            Some(listener) => listeners.push(listener),
            // TCP's listeners come first, and a busy node has a great many connections after them.
            None if proto == Proto::TCP => break,
            None => {}
        }
    }
    Ok(listeners)
}

fn parse_line(proto: Proto, line: &str) -> Option<Listener> {
    let mut fields = line.split_whitespace().skip(1);
    let (address, port) = fields.next()?.split_once(':')?;
    if u8::from_str_radix(fields.nth(1)?, 16).ok()? != waiting_state(proto) {
        return None;
    }
    let (_, queued) = fields.next()?.split_once(':')?;
    // The address is printed as 32-bit words in the machine's byte order.
    let words = hex::decode(address).ok()?;
    let words = words.as_chunks().0.iter().flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes());
    Some(Listener {
        proto,
        address: super::netlink::address(&words.collect::<Vec<u8>>())?.to_canonical(),
        port: u16::from_str_radix(port, 16).ok()?,
        queued: if proto == Proto::TCP { u32::from_str_radix(queued, 16).ok()? } else { 0 },
        backlog: None,
        ipv6_only: false,
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn proc_shows_a_listener_and_its_queue() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let _waiting = TcpStream::connect(address).unwrap();
        let listeners = from_proc(Proto::TCP, "/proc/thread-self/net/tcp").unwrap();
        let found = listeners.iter().find(|listener| listener.port == address.port()).unwrap();
        assert_eq!((found.address, found.queued), (address.ip(), 1));
    }
}
