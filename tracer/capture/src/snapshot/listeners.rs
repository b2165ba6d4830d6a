//! The sockets that wait for connections or datagrams, and the UDP sockets that drop some.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use super::modules::Module;
use super::netlink::{Netlink, attribute, bytes_at};
use podpath_recording::{Listener, Proto, UdpSocket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_CLOSE: u8 = 7;
const TCP_LISTEN: u8 = 10;
/// The sizes of `inet_diag_req_v2` and `inet_diag_msg`.
const REQUEST: usize = 56;
const ANSWER: usize = 72;
const INET_DIAG_SKV6ONLY: u16 = 11;
const INET_DIAG_SKMEMINFO: u16 = 7;
/// Places in that attribute's array.
const MEMINFO_QUEUED: usize = 0;
const MEMINFO_LIMIT: usize = 1;
const MEMINFO_DROPS: usize = 8;

/// Each family, and how its files in /proc end.
const FAMILIES: [(i32, &str); 2] = [(libc::AF_INET, ""), (libc::AF_INET6, "6")];

/// Only sock_diag tells a queue's limit, but asking loads its modules; /proc is always there.
pub fn read() -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (proto, module, file) in [(Proto::TCP, Module::TcpDiag, "tcp"), (Proto::UDP, Module::UdpDiag, "udp")]
    {
        for (family, suffix) in FAMILIES {
            match module.is_present().then(|| sock_diag(proto, family, 1 << waiting_state(proto), 0)) {
                Some(Ok(bodies)) => listeners.extend(bodies.iter().filter_map(|body| listener(proto, body))),
                _ => listeners.extend(from_proc(proto, &format!("/proc/thread-self/net/{file}{suffix}"))?),
            }
        }
    }
    Ok(listeners)
}

/// Connected or not.
pub fn dropping_udp_sockets() -> io::Result<Vec<UdpSocket>> {
    let mut sockets = Vec::new();
    for (family, suffix) in FAMILIES {
        let with_memory = 1 << (INET_DIAG_SKMEMINFO - 1);
        match Module::UdpDiag.is_present().then(|| sock_diag(Proto::UDP, family, u32::MAX, with_memory)) {
            Some(Ok(bodies)) => sockets.extend(bodies.iter().filter_map(|body| udp_socket(body))),
            _ => {
                for line in proc_lines(&format!("/proc/thread-self/net/udp{suffix}"))? {
                    sockets.extend(parse_udp_socket(&line?));
                }
            }
        }
    }
    sockets.retain(|socket| socket.drops > 0);
    Ok(sockets)
}

fn waiting_state(proto: Proto) -> u8 {
    if proto == Proto::TCP { TCP_LISTEN } else { TCP_CLOSE }
}

/// `states` and `extensions` have a bit for each that is wanted.
fn sock_diag(proto: Proto, family: i32, states: u32, extensions: u8) -> io::Result<Vec<Vec<u8>>> {
    let mut request = vec![family as u8, proto.0, extensions, 0];
    request.extend(states.to_ne_bytes());
    request.resize(REQUEST, 0);
    Netlink::open(NETLINK_SOCK_DIAG)?.dump(SOCK_DIAG_BY_FAMILY, &request)
}

fn local_address(body: &[u8]) -> Option<SocketAddr> {
    let address = match i32::from(*body.first()?) {
        libc::AF_INET => IpAddr::from(bytes_at::<4>(body, 8)?),
        _ => IpAddr::from(bytes_at::<16>(body, 8)?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(bytes_at(body, 4)?)))
}

fn listener(proto: Proto, body: &[u8]) -> Option<Listener> {
    let queue = |offset| bytes_at(body, offset).map(u32::from_ne_bytes).filter(|_| proto == Proto::TCP);
    let local = local_address(body)?;
    Some(Listener {
        proto,
        address: local.ip(),
        port: local.port(),
        queued: queue(56).unwrap_or_default(),
        backlog: queue(60),
        ipv6_only: attribute(body, ANSWER, INET_DIAG_SKV6ONLY) == Some(&[1]),
    })
}

fn udp_socket(body: &[u8]) -> Option<UdpSocket> {
    let memory = attribute(body, ANSWER, INET_DIAG_SKMEMINFO)?;
    let field = |place: usize| bytes_at(memory, 4 * place).map(u32::from_ne_bytes);
    Some(UdpSocket {
        address: local_address(body)?,
        drops: field(MEMINFO_DROPS)?,
        queued: field(MEMINFO_QUEUED)?,
        receive_buffer: field(MEMINFO_LIMIT),
    })
}

/// One for each socket. A kernel without IPv6 lacks that family's files.
fn proc_lines(path: &str) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        file => Some(file?),
    };
    Ok(file.into_iter().flat_map(|file| BufReader::new(file).lines().skip(1)))
}

fn from_proc(proto: Proto, path: &str) -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for line in proc_lines(path)? {
        match parse_listener(proto, &line?) {
            Some(listener) => listeners.push(listener),
            // TCP's listeners come first, and a busy node has a great many connections after them.
            None if proto == Proto::TCP => break,
            None => {}
        }
    }
    Ok(listeners)
}

/// A socket's own address, its state, and the length of its receive queue.
fn parse_line(line: &str) -> Option<(SocketAddr, u8, u32)> {
    let mut fields = line.split_whitespace().skip(1);
    let (address, port) = fields.next()?.split_once(':')?;
    let state = u8::from_str_radix(fields.nth(1)?, 16).ok()?;
    let (_, queued) = fields.next()?.split_once(':')?;
    // The address is printed as 32-bit words in the machine's byte order.
    let words = hex::decode(address).ok()?;
    let words = words.as_chunks().0.iter().flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes());
    let address = super::netlink::address(&words.collect::<Vec<u8>>())?.to_canonical();
    let local = SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?);
    Some((local, state, u32::from_str_radix(queued, 16).ok()?))
}

fn parse_listener(proto: Proto, line: &str) -> Option<Listener> {
    let (local, _, queued) = parse_line(line).filter(|&(_, state, _)| state == waiting_state(proto))?;
    Some(Listener {
        proto,
        address: local.ip(),
        port: local.port(),
        queued: if proto == Proto::TCP { queued } else { 0 },
        backlog: None,
        ipv6_only: false,
    })
}

fn parse_udp_socket(line: &str) -> Option<UdpSocket> {
    let (address, _, queued) = parse_line(line)?;
    let drops = line.split_whitespace().next_back()?.parse().ok()?;
    Some(UdpSocket { address, drops, queued, receive_buffer: None })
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

    #[test]
    fn proc_and_sock_diag_agree_on_a_full_udp_socket() {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 4096).unwrap();
        (0..40).for_each(|_| _ = socket.send_to(&[0; 500], address).unwrap());
        let lines = proc_lines("/proc/thread-self/net/udp").unwrap();
        let mut all = lines.filter_map(|line| parse_udp_socket(&line.unwrap()));
        let from_proc = all.find(|it| it.address == address).unwrap();
        assert!(from_proc.drops > 0 && from_proc.queued > 4096, "{from_proc:?}");
        let found = dropping_udp_sockets().unwrap().into_iter().find(|it| it.address == address).unwrap();
        assert!(found.drops >= from_proc.drops && found.queued == from_proc.queued, "{found:?}");
        assert_eq!(found.receive_buffer, Module::UdpDiag.is_present().then_some(8192));
    }
}
