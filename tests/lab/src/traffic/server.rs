//! Servers, well and badly behaved.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::Netns;

/// How soon a connection's thread notices that its server has stopped.
const TICK: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Serve {
    /// TCP: sends back all that it gets.
    Tcp,
    /// TCP: the same, but each time only after a second and a half.
    Slow,
    /// TCP: reads, and never says anything.
    Mute,
    /// TCP: answers the first message of a connection and no other, like a server that hangs after TLS.
    MuteAfterGreeting,
    /// TCP: never accepts, and its queue is already full.
    Overflowing,
    /// UDP: sends back each datagram.
    Udp,
    /// UDP: answers each query, with no records.
    Dns,
    /// UDP: reads, and never says anything.
    Sink,
}

#[derive(Default)]
struct State {
    stopped: AtomicBool,
    received: AtomicUsize,
}

/// It serves until it is dropped.
pub struct Server {
    socket: Socket,
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
    _queued: Option<TcpStream>,
}

impl Server {
    /// The unspecified IPv6 address serves both families.
    pub fn start(netns: &Netns, serve: Serve, address: SocketAddr) -> Result<Self> {
        let datagrams = matches!(serve, Serve::Udp | Serve::Dns | Serve::Sink);
        let listen = || {
            let socket = Socket::new(
                Domain::for_address(address),
                if datagrams { Type::DGRAM } else { Type::STREAM },
                None,
            )?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            if !datagrams {
                socket.listen(if serve == Serve::Overflowing { 0 } else { 1024 })?;
            }
            // A backlog of none still has room for one.
            let queued = (serve == Serve::Overflowing).then(|| TcpStream::connect(address)).transpose()?;
            Ok((socket, queued))
        };
        let (socket, queued) = netns.enter(listen).with_context(|| format!("cannot listen on {address}"))?;
        let state = Arc::new(State::default());
        let (own, shared) = (socket.try_clone()?, Arc::clone(&state));
        let thread = match serve {
            Serve::Overflowing => None,
            _ if datagrams => Some(std::thread::spawn(move || answer_datagrams(&own.into(), serve, &shared))),
            _ => Some(std::thread::spawn(move || accept(&own, serve, &shared))),
        };
        Ok(Self { socket, state, thread, _queued: queued })
    }

    /// How many bytes it has read.
    pub fn received(&self) -> usize {
        self.state.received.load(Ordering::Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::Relaxed);
        // This wakes the thread. On a UDP socket it does so and then reports an error.
        self.socket.shutdown(Shutdown::Read).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

fn accept(listener: &Socket, serve: Serve, state: &Arc<State>) {
    while !state.stopped.load(Ordering::Relaxed) {
        if let Ok((connection, _)) = listener.accept() {
            let state = Arc::clone(state);
            // A broken connection is the client's to report.
            std::thread::spawn(move || converse(connection.into(), serve, &state).ok());
        }
    }
}

fn converse(mut stream: TcpStream, serve: Serve, state: &State) -> io::Result<()> {
    stream.set_read_timeout(Some(TICK))?;
    stream.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    let sound = matches!(serve, Serve::Tcp | Serve::Slow);
    let mut answers = serve != Serve::Mute;
    while !state.stopped.load(Ordering::Relaxed) {
        match stream.read(&mut buffer) {
            Ok(0) if sound => break,
            // A server that hangs does not close either.
            Ok(0) => std::thread::sleep(TICK),
            Ok(length) => {
                state.received.fetch_add(length, Ordering::Relaxed);
                if serve == Serve::Slow {
                    std::thread::sleep(Duration::from_millis(1500));
                }
                if answers {
                    stream.write_all(&buffer[..length])?;
                }
                answers &= sound;
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn answer_datagrams(socket: &UdpSocket, serve: Serve, state: &State) {
    const IS_RESPONSE: u8 = 0x80;
    let (mut buffer, socket) = (vec![0; 1 << 16], socket2::SockRef::from(socket));
    // After a shutdown there is no sender, which only socket2's own `peek_sender` takes calmly.
    while let Ok(client) = socket.peek_sender() {
        let (false, Ok(length)) = (state.stopped.load(Ordering::Relaxed), (&*socket).read(&mut buffer))
        else {
            break;
        };
        state.received.fetch_add(length, Ordering::Relaxed);
        if serve == Serve::Dns {
            buffer[2] |= IS_RESPONSE;
        }
        if serve != Serve::Sink {
            socket.send_to(&buffer[..length], &client).ok();
        }
    }
}
