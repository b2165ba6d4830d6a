//! Servers, well and badly behaved.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};

use crate::{Netns, long_timeout};

/// How soon a connection's thread notices that its server has stopped.
const TICK: Duration = Duration::from_millis(200);
const BACKLOG: i32 = 1024;

type Answer = fn(&[u8]) -> Option<Vec<u8>>;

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
        match serve {
            Serve::Udp => Self::for_datagrams(netns, address, |request| Some(request.to_vec())),
            Serve::Dns => Self::for_datagrams(netns, address, dns_response),
            Serve::Sink => Self::for_datagrams(netns, address, |_| None),
            Serve::Overflowing => {
                let socket = listen(netns, address, Some(0))?;
                // A backlog of none still has room for one.
                let queued = netns.enter(|| Ok(TcpStream::connect(address)?))?;
                Ok(Self { socket, state: Arc::default(), thread: None, _queued: Some(queued) })
            }
            _ => Self::spawn(listen(netns, address, Some(BACKLOG))?, move |socket, state| {
                accept(&socket, state, move |stream, state| converse(stream, serve, state));
            }),
        }
    }

    /// TCP: calls `handle` for each connection, on a thread of its own. It does not count what it receives.
    pub fn for_streams(
        netns: &Netns,
        address: SocketAddr,
        handle: fn(TcpStream) -> io::Result<()>,
    ) -> Result<Self> {
        Self::spawn(listen(netns, address, Some(BACKLOG))?, move |socket, state| {
            accept(&socket, state, move |stream, _| {
                stream.set_nodelay(true)?;
                stream.set_read_timeout(Some(long_timeout()))?;
                stream.set_write_timeout(Some(long_timeout()))?;
                handle(stream)
            });
        })
    }

    /// UDP: sends back what `answer` returns for each datagram.
    pub fn for_datagrams(netns: &Netns, address: SocketAddr, answer: Answer) -> Result<Self> {
        Self::spawn(listen(netns, address, None)?, move |socket, state| {
            answer_datagrams(&socket, answer, state)
        })
    }

    fn spawn(socket: Socket, serve: impl FnOnce(Socket, &Arc<State>) + Send + 'static) -> Result<Self> {
        let state = Arc::new(State::default());
        let (own, shared) = (socket.try_clone()?, Arc::clone(&state));
        Ok(Self {
            socket,
            state,
            thread: Some(std::thread::spawn(move || serve(own, &shared))),
            _queued: None,
        })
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

/// A TCP socket with this backlog, or with none a UDP socket.
fn listen(netns: &Netns, address: SocketAddr, backlog: Option<i32>) -> Result<Socket> {
    let open = || {
        let kind = if backlog.is_some() { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&address.into())?;
        if let Some(backlog) = backlog {
            socket.listen(backlog)?;
        }
        Ok(socket)
    };
    netns.enter(open).with_context(|| format!("cannot listen on {address}"))
}

fn accept(
    listener: &Socket,
    state: &Arc<State>,
    handle: impl Fn(TcpStream, &State) -> io::Result<()> + Copy + Send + 'static,
) {
    while !state.stopped.load(Ordering::Relaxed) {
        if let Ok((connection, _)) = listener.accept() {
            let state = Arc::clone(state);
            // A broken connection is the client's to report.
            std::thread::spawn(move || handle(connection.into(), &state).ok());
        }
    }
}

fn converse(mut stream: TcpStream, serve: Serve, state: &State) -> io::Result<()> {
    stream.set_read_timeout(Some(TICK))?;
    stream.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    let healthy = matches!(serve, Serve::Tcp | Serve::Slow);
    let mut answers = serve != Serve::Mute;
    while !state.stopped.load(Ordering::Relaxed) {
        match stream.read(&mut buffer) {
            Ok(0) if healthy => break,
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
                answers &= healthy;
            }
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn dns_response(query: &[u8]) -> Option<Vec<u8>> {
    const IS_RESPONSE: u8 = 0x80;
    let mut response = query.to_vec();
    if let Some(flags) = response.get_mut(2) {
        *flags |= IS_RESPONSE;
    }
    Some(response)
}

fn answer_datagrams(mut socket: &Socket, answer: Answer, state: &State) {
    let mut buffer = vec![0; 1 << 16];
    // After a shutdown there is no sender, which only socket2's own `peek_sender` accepts.
    while let Ok(client) = socket.peek_sender() {
        let (false, Ok(length)) = (state.stopped.load(Ordering::Relaxed), socket.read(&mut buffer)) else {
            break;
        };
        state.received.fetch_add(length, Ordering::Relaxed);
        if let Some(answer) = answer(&buffer[..length]) {
            socket.send_to(&answer, &client).ok();
        }
    }
}
