//! Traffic in quantity. One thread plays both ends, for the lab's links deliver a packet before `send` returns:
//! so no wake-up blurs a timing, and no thread is started for a connection.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use podpath_lab::{Netns, patience};
use socket2::{Domain, SockRef, Socket, Type};

const MESSAGE: [u8; 64] = [b'x'; 64];

/// Small datagrams there and back.
pub struct PingPong {
    client: UdpSocket,
    server: UdpSocket,
}

impl PingPong {
    pub fn new(client: &Netns, server: &Netns, to: SocketAddr) -> Result<Self> {
        let client = client.enter(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
        let server = server.enter(|| Ok(UdpSocket::bind(to)?))?;
        client.connect(to)?;
        server.connect(client.local_addr()?)?;
        [&client, &server].into_iter().try_for_each(|socket| socket.set_read_timeout(Some(patience())))?;
        Ok(Self { client, server })
    }

    pub fn round_trip(&self) -> Result<()> {
        let mut buffer = MESSAGE;
        self.client.send(&MESSAGE)?;
        self.server.recv(&mut buffer).context("a datagram did not arrive")?;
        self.server.send(&MESSAGE)?;
        self.client.recv(&mut buffer).context("an answer did not arrive")?;
        Ok(())
    }
}

/// A server for short connections. Call its methods inside the client's namespace.
pub struct ShortCalls {
    listener: TcpListener,
    to: SocketAddr,
}

impl ShortCalls {
    pub fn new(server: &Netns, to: SocketAddr) -> Result<Self> {
        let listener = server.enter(|| Ok(TcpListener::bind(to)?))?;
        SockRef::from(&listener).set_tcp_quickack(false)?;
        Ok(Self { listener, to })
    }

    /// A handshake, a request, its answer, and a close by both ends, with each ACK riding on data where it can.
    /// Port 0 leaves the choice to the kernel.
    pub fn call(&self, source_port: u16) -> Result<()> {
        let socket = bound(source_port)?;
        socket.set_tcp_quickack(false)?;
        let connected = socket.connect_timeout(&self.to.into(), patience());
        connected.with_context(|| format!("cannot connect to {}", self.to))?;
        let (mut client, mut buffer) = (TcpStream::from(socket), MESSAGE);
        client.write_all(&MESSAGE)?;
        let (mut server, _) = self.listener.accept()?;
        server.read_exact(&mut buffer)?;
        server.write_all(&MESSAGE)?;
        client.read_exact(&mut buffer)?;
        drop(server);
        Ok(())
    }
}

/// Sends a SYN from the calling thread's namespace. It is sent again for as long as the socket lives.
pub fn knock(source_port: u16, to: impl Into<SocketAddr>) -> Result<Socket> {
    let socket = bound(source_port)?;
    socket.set_nonblocking(true)?;
    // It is "in progress", or refused already.
    let _ = socket.connect(&to.into().into());
    Ok(socket)
}

/// Sends a datagram to each of these places, from the calling thread's namespace.
pub fn spray(to: impl IntoIterator<Item = (IpAddr, u16)>) -> Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.set_multicast_loop_v4(false)?;
    Ok(to.into_iter().try_for_each(|to| socket.send_to(&MESSAGE, to).map(drop))?)
}

fn bound(port: u16) -> Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(IpAddr::from(Ipv4Addr::UNSPECIFIED), port).into())?;
    Ok(socket)
}

/// Does the work `count` times, at most `rate` times a second, and gives the rate that it reached.
pub fn paced(count: u32, rate: u32, mut work: impl FnMut(u32) -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    for index in 0..count {
        std::thread::sleep((Duration::from_secs(index.into()) / rate).saturating_sub(began.elapsed()));
        work(index)?;
    }
    Ok(f64::from(count) / began.elapsed().as_secs_f64())
}
