//! A client that makes one attempt and says what it saw.

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use socket2::{Domain, Protocol, Socket, Type};

use super::connection::{Connection, exchange};
use crate::timeouts::{long_timeout, short_timeout};
use crate::{Family, Netns};

/// A query for the address of `kubernetes.default`.
const DNS_QUERY: &[u8] =
    b"\x70\x70\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x0akubernetes\x07default\x00\x00\x01\x00\x01";

/// What a client can tell by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Answered,
    /// It sent a datagram that needs no answer.
    Sent,
    /// Nothing came back at all.
    Timeout,
    /// It connected, and then got no whole answer.
    Silence,
    /// A reset to its SYN, or "port unreachable".
    Refused,
    /// "No route to host", and the like.
    Unreachable,
    /// The connection broke midway.
    Reset,
    /// Its own node's firewall failed the call.
    Denied,
}

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub seen: Seen,
    /// The client's own address and port.
    pub from: SocketAddr,
    pub to: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Tcp,
    Udp,
    OneWay,
    Ping,
}

#[derive(Clone, Debug)]
pub struct Client {
    kind: Kind,
    to: SocketAddr,
    source: IpAddr,
    source_port: u16,
    payload: Vec<u8>,
    ttl: Option<u32>,
    expected: Seen,
}

impl Client {
    /// Connects, sends a request and reads its echo.
    pub fn tcp(to: impl Into<SocketAddr>) -> Self {
        let to = to.into();
        let (source, payload) = (Family::of(to.ip()).unspecified(), b"GET /healthz\n".to_vec());
        Self { kind: Kind::Tcp, to, source, source_port: 0, payload, ttl: None, expected: Seen::Answered }
    }

    pub fn udp(to: impl Into<SocketAddr>) -> Self {
        Self { kind: Kind::Udp, ..Self::tcp(to) }
    }

    pub fn dns(to: impl Into<SocketAddr>) -> Self {
        Self::udp(to).payload(DNS_QUERY)
    }

    /// Sends a datagram, and waits for nothing.
    pub fn one_way(to: impl Into<SocketAddr>) -> Self {
        Self { kind: Kind::OneWay, ..Self::tcp(to) }
    }

    pub fn ping(to: IpAddr) -> Self {
        Self { kind: Kind::Ping, ..Self::tcp((to, 0)) }
    }

    pub fn payload(self, payload: impl Into<Vec<u8>>) -> Self {
        Self { payload: payload.into(), ..self }
    }

    pub fn source(self, source: IpAddr) -> Self {
        Self { source, ..self }
    }

    pub fn source_port(self, source_port: u16) -> Self {
        Self { source_port, ..self }
    }

    pub fn ttl(self, ttl: u32) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// With `Timeout` or `Silence`, it gives up on that step after some 1.4 s. Any other wait is long.
    pub fn awaiting(self, expected: Seen) -> Self {
        Self { expected, ..self }
    }

    pub fn target(&self) -> SocketAddr {
        self.to
    }

    pub fn run(&self, netns: &Netns) -> Result<Attempt> {
        let socket = self.socket(netns)?;
        let mut from = socket.local_addr()?;
        let mut attempt = || {
            let connected = match self.kind {
                Kind::Tcp => socket.connect_timeout(&self.to.into(), self.wait(Seen::Timeout)),
                _ => socket.connect(&self.to.into()),
            };
            // A refused socket forgets its address, but keeps a port that it was bound to.
            from = socket.local_addr()?;
            connected?;
            match self.kind {
                Kind::Tcp => exchange(&socket, &self.payload, self.wait(Seen::Silence)),
                Kind::Udp => self.ask(&socket, &self.payload, |_| true),
                Kind::OneWay => socket.send(&self.payload).map(|_| Seen::Sent),
                Kind::Ping => self.echo(&socket),
            }
        };
        let seen =
            attempt().or_else(interpret).with_context(|| format!("the client of {} failed", self.to))?;
        hang_up(&socket, seen);
        Ok(Attempt { seen, from: from.as_socket().context("the client has no address")?, to: self.to })
    }

    /// Only connects, and leaves the conversation to the caller.
    pub fn connect(&self, netns: &Netns) -> Result<TcpStream> {
        let socket = self.socket(netns)?;
        socket
            .connect_timeout(&self.to.into(), long_timeout())
            .with_context(|| format!("cannot connect to {}", self.to))?;
        socket.set_read_timeout(Some(long_timeout()))?;
        socket.set_write_timeout(Some(long_timeout()))?;
        socket.set_tcp_nodelay(true)?;
        Ok(socket.into())
    }

    /// Connects, and holds a conversation that fails or not as a [`Connection`]'s calls do.
    pub fn talk(&self, netns: &Netns, talk: impl FnOnce(&Connection) -> Result<()>) -> Result<Attempt> {
        let connection = Connection::new(self.connect(netns)?, self.wait(Seen::Silence))?;
        connection.talk(talk).inspect(|attempt| hang_up(&connection.socket, attempt.seen))
    }

    fn wait(&self, giving_up_as: Seen) -> Duration {
        if self.expected == giving_up_as { short_timeout() } else { long_timeout() }
    }

    fn socket(&self, netns: &Netns) -> Result<Socket> {
        let family = Family::of(self.to.ip());
        let (kind, protocol) = match self.kind {
            Kind::Tcp => (Type::STREAM, None),
            Kind::Udp | Kind::OneWay => (Type::DGRAM, None),
            Kind::Ping => (Type::RAW, Some(family.pick(Protocol::ICMPV4, Protocol::ICMPV6))),
        };
        let socket = netns.enter(|| Ok(Socket::new(Domain::for_address(self.to), kind, protocol)?))?;
        // Without this, a datagram socket hears only of the ICMP errors that the kernel takes for final.
        if self.kind != Kind::Tcp {
            match family {
                Family::V4 => {
                    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Ipv4RecvErr, &true)?
                }
                Family::V6 => {
                    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Ipv6RecvErr, &true)?
                }
            }
        }
        socket.set_reuse_address(self.source_port != 0)?;
        let source = SocketAddr::new(self.source, self.source_port);
        socket.bind(&source.into()).with_context(|| format!("cannot bind a client to {source}"))?;
        match (self.ttl, family) {
            (Some(ttl), Family::V4) => socket.set_ttl_v4(ttl)?,
            (Some(ttl), Family::V6) => socket.set_unicast_hops_v6(ttl)?,
            (None, _) => {}
        }
        Ok(socket)
    }

    fn ask(
        &self,
        mut socket: &Socket,
        request: &[u8],
        is_answer: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Seen> {
        let (deadline, mut buffer) = (Instant::now() + self.wait(Seen::Timeout), vec![0; 1 << 16]);
        socket.send(request)?;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            let length = socket.read(&mut buffer)?;
            if is_answer(&buffer[..length]) {
                return Ok(Seen::Answered);
            }
        }
    }

    fn echo(&self, socket: &Socket) -> io::Result<Seen> {
        // An IPv4 raw socket gets the IP header too. The kernel sums ICMPv6 itself.
        let (request, reply, offset) = Family::of(self.to.ip()).pick((8, 0, 20), (128, 129, 0));
        let id = rand::random::<u16>().to_be_bytes();
        let mut packet = [&[request, 0, 0, 0, id[0], id[1], 0, 1], &self.payload[..]].concat();
        let sum = pnet::util::checksum(&packet, 1);
        packet[2..4].copy_from_slice(&sum.to_be_bytes());
        self.ask(socket, &packet, |got| {
            got.get(offset) == Some(&reply) && got.get(offset + 4..offset + 6) == Some(&id)
        })
    }
}

pub(super) fn interpret(error: io::Error) -> io::Result<Seen> {
    Ok(match error.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => Seen::Timeout,
        ErrorKind::ConnectionRefused => Seen::Refused,
        ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Seen::Unreachable,
        // This is how IPv6 reports "administratively prohibited".
        _ if error.raw_os_error() == Some(libc::EACCES) => Seen::Unreachable,
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => Seen::Reset,
        ErrorKind::PermissionDenied => Seen::Denied,
        _ => return Err(error),
    })
}

/// A client that gives up must be seen to. Closing is not enough, as a child between fork and exec may hold the socket.
fn hang_up(socket: &Socket, seen: Seen) {
    if seen == Seen::Silence {
        socket.shutdown(Shutdown::Write).ok();
    }
}
