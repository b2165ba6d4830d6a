//! What a client and a server set out to do: a script for each end, drawn at random.
//!
//! Some healthy and some failed conversations are the same on the wire. They are drawn as real programs differ:
//!
//! - A client that is done closes at once after its last data. One that gives up has waited over two seconds.
//! - A server that crashes resets at once after its last data. One that resets a finished connection has
//!   first seen the client's FIN, or more than a second of quiet.
//! - A UDP server stays silent only on the DNS port. On any other, that is what a one-way receiver does.
//!
//! A busy machine can blur these, so [`super::truth`] looks at the times that the sockets measured.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};

use super::network::{DNS_PORT, FAULTY_PORTS, NODES, TCP_PORTS, UDP_PORTS};
use Step::*;

/// The client of conversation `n` has this port plus `n`.
pub const FIRST_CLIENT_PORT: u16 = 40_000;
/// The conversations begin within so many milliseconds.
pub const STARTS_WITHIN_MS: u64 = 2500;

/// Amounts are bytes in TCP, and datagrams in UDP. Times are milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Connect,
    Accept,
    Send(usize),
    Datagram {
        size: usize,
    },
    /// One call with `UDP_SEGMENT`.
    Segments {
        count: usize,
        size: usize,
    },
    /// This end needs so much, and has failed without it.
    Receive(usize),
    /// The other end allows for this.
    Pause(u64),
    /// The other end does not allow for this.
    Hang(u64),
    KeepAlive,
    ShutdownWrite,
    /// Reads to the end of the stream, and needs none of it.
    AwaitClose,
    Close,
    /// Closes with a reset.
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Request,
    Download,
    Upload,
    Stream,
    ServerSpeaksFirst,
    ClientSaysGoodbye,
    HalfClose,
    PortProbe,
    LogShipper,
    CancelledDownload,
    CancelledUpload,
    CancelledRequest,
    SlowServer,
    LongPoll,
    SlowClientReader,
    SlowServerReader,
    IdleSpell,
    IdleThenClose,
    KeepAlives,
    ServerResetsWhenDone,
    ServerResetsRequest,
    ServerResetsUpload,
    ServerResetsAnswer,
    SilentServer,
    Dns,
    DnsFragmented,
    DnsSilent,
    UdpRequest,
    UdpFragmented,
    UdpOffloaded,
    UdpOneWay,
}

/// With how often each is drawn.
const TCP_KINDS: [(Kind, u32); 24] = [
    (Kind::Request, 8),
    (Kind::Download, 2),
    (Kind::Upload, 2),
    (Kind::Stream, 2),
    (Kind::ServerSpeaksFirst, 2),
    (Kind::ClientSaysGoodbye, 2),
    (Kind::HalfClose, 2),
    (Kind::PortProbe, 2),
    (Kind::LogShipper, 3),
    (Kind::CancelledDownload, 3),
    (Kind::CancelledUpload, 1),
    (Kind::CancelledRequest, 2),
    (Kind::SlowServer, 2),
    (Kind::LongPoll, 2),
    (Kind::SlowClientReader, 1),
    (Kind::SlowServerReader, 1),
    (Kind::IdleSpell, 3),
    (Kind::IdleThenClose, 2),
    (Kind::KeepAlives, 2),
    (Kind::ServerResetsWhenDone, 2),
    (Kind::ServerResetsRequest, 2),
    (Kind::ServerResetsUpload, 1),
    (Kind::ServerResetsAnswer, 1),
    (Kind::SilentServer, 3),
];
const UDP_KINDS: [(Kind, u32); 7] = [
    (Kind::Dns, 4),
    (Kind::DnsFragmented, 2),
    (Kind::DnsSilent, 1),
    (Kind::UdpRequest, 2),
    (Kind::UdpFragmented, 2),
    (Kind::UdpOffloaded, 2),
    (Kind::UdpOneWay, 4),
];

impl Kind {
    pub fn is_udp(self) -> bool {
        UDP_KINDS.iter().any(|(kind, _)| *kind == self)
    }

    /// The client leaves of its own will before the end, so the server cannot finish.
    pub fn is_cancelled(self) -> bool {
        matches!(self, Self::CancelledDownload | Self::CancelledUpload | Self::CancelledRequest)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Conversation {
    pub kind: Kind,
    pub client_node: String,
    pub server_node: String,
    pub host_network_client: bool,
    pub through_service: bool,
    pub ipv6: bool,
    pub client_port: u16,
    pub server_port: u16,
    pub start_ms: u64,
    /// Both scripts end in `Close` or `Abort`, which is also how that end leaves after an error.
    pub client: Vec<Step>,
    pub server: Vec<Step>,
}

impl Conversation {
    pub fn draw(number: u16, rng: &mut StdRng) -> Self {
        let udp = rng.random_bool(0.25);
        let kinds: &[_] = if udp { &UDP_KINDS } else { &TCP_KINDS };
        let kind = kinds.choose_weighted(rng, |(_, weight)| *weight).expect("some kinds").0;
        let faulty = kind != Kind::DnsSilent && rng.random_bool(0.12);
        let ports: &[u16] = match kind {
            _ if faulty => &FAULTY_PORTS,
            Kind::Dns | Kind::DnsFragmented | Kind::DnsSilent => &[DNS_PORT],
            _ if udp => &UDP_PORTS,
            _ => &TCP_PORTS,
        };
        let client_node = usize::from(rng.random_bool(0.3));
        let same_node = rng.random_bool(0.06);
        let through_service = !faulty && !same_node && rng.random_bool(0.35);
        let mut scripts = Scripts { client: Vec::new(), server: Vec::new(), rng };
        if udp {
            scripts.udp(kind);
        } else {
            scripts.tcp(kind);
        }
        let Scripts { client, server, .. } = scripts;
        Self {
            kind,
            client_node: NODES[client_node].into(),
            server_node: NODES[if same_node { client_node } else { 1 - client_node }].into(),
            // A server knows its client by the port, which a Service would change for a node.
            host_network_client: !udp && !through_service && rng.random_bool(0.12),
            through_service,
            ipv6: rng.random_bool(0.35),
            client_port: FIRST_CLIENT_PORT + number,
            server_port: *ports.choose(rng).expect("some ports"),
            start_ms: rng.random_range(0..STARTS_WITHIN_MS),
            client,
            server,
        }
    }
}

struct Scripts<'a> {
    client: Vec<Step>,
    server: Vec<Step>,
    rng: &'a mut StdRng,
}

const SMALL: Range<usize> = 20..1200;
const MEDIUM: Range<usize> = 20..9000;
const LARGE: Range<usize> = 30_000..200_000;
/// More than a receiver's buffer takes before its program reads.
const OVER_A_WINDOW: Range<usize> = 200_000..300_000;
const UNFRAGMENTED: Range<usize> = 30..900;
const FRAGMENTED: Range<usize> = 1600..7000;

impl Scripts<'_> {
    fn tcp(&mut self, kind: Kind) {
        self.client.push(Connect);
        self.server.push(Accept);
        match kind {
            Kind::Request | Kind::ClientSaysGoodbye => {
                for _ in 0..self.rng.random_range(1..4) {
                    self.exchange();
                }
                if kind == Kind::ClientSaysGoodbye {
                    self.request(5..40);
                }
            }
            Kind::Download => self.request(SMALL).answer(LARGE).end(),
            Kind::Upload => self.request(LARGE).answer(SMALL).end(),
            Kind::Stream => {
                self.request(SMALL);
                for _ in 0..self.rng.random_range(3..12) {
                    self.server_pauses(10..200).answer(MEDIUM);
                }
            }
            Kind::ServerSpeaksFirst => self.answer(SMALL).exchange().end(),
            Kind::HalfClose => {
                self.request(MEDIUM).client.push(ShutdownWrite);
                self.server.push(AwaitClose);
                self.server_pauses(0..1300).answer(MEDIUM);
            }
            Kind::PortProbe => {}
            Kind::LogShipper => {
                let gap = if self.rng.random() { 0..100 } else { 200..1300 };
                self.request(MEDIUM).client_pauses(gap).request(SMALL).client_pauses(0..200).request(SMALL);
            }
            Kind::SlowServer => self.request(SMALL).server_pauses(200..1600).answer(MEDIUM).end(),
            Kind::LongPoll => {
                self.perhaps_exchange().request(SMALL).server_pauses(2000..3200).answer(SMALL).end()
            }
            Kind::SlowClientReader => {
                self.request(SMALL).client_pauses(600..1800).answer(OVER_A_WINDOW).end()
            }
            Kind::SlowServerReader => {
                self.server_pauses(600..1800).request(OVER_A_WINDOW).answer(SMALL).end()
            }
            Kind::IdleSpell => self.exchange().client_pauses(900..1800).exchange().end(),
            Kind::IdleThenClose => self.exchange().client_pauses(900..2800).end(),
            Kind::KeepAlives => {
                let end = if self.rng.random() { &mut self.client } else { &mut self.server };
                end.push(KeepAlive);
                self.exchange().client_pauses(1200..2400).perhaps_exchange();
            }
            _ => return self.broken_off(kind),
        }
        self.client.push(Close);
        if self.server.last().is_some_and(|step| !matches!(step, Send(_))) || self.rng.random_bool(0.6) {
            self.server.push(AwaitClose);
        }
        self.server.push(Close);
        // Health checks and some proxies end with a reset once they have all that they want.
        if !matches!(kind, Kind::LogShipper | Kind::ClientSaysGoodbye) && self.rng.random_bool(0.15) {
            self.client.pop();
            self.client.push(Abort);
        }
    }

    /// One end leaves early, or rudely.
    fn broken_off(&mut self, kind: Kind) {
        let leave = if self.rng.random_bool(0.7) { Close } else { Abort };
        let (part, whole) = (self.rng.random_range(1..40_000), self.rng.random_range(OVER_A_WINDOW));
        let (client, server): (&[Step], &[Step]) = match kind {
            Kind::CancelledDownload => {
                self.request(SMALL);
                (&[Receive(part), leave], &[Send(whole), AwaitClose, Close])
            }
            Kind::CancelledUpload => (&[Send(part), Abort], &[Receive(whole), Close]),
            Kind::CancelledRequest => {
                self.perhaps_exchange().request(SMALL).client_pauses(0..100).server_pauses(0..300);
                (&[leave], &[Send(part), AwaitClose, Close])
            }
            Kind::ServerResetsWhenDone if self.rng.random() => {
                self.exchange();
                (&[Close], &[AwaitClose, Abort])
            }
            Kind::ServerResetsWhenDone => {
                self.exchange().server_pauses(1300..1800);
                (&[AwaitClose, Close], &[Abort])
            }
            Kind::ServerResetsRequest => {
                self.perhaps_exchange().request(SMALL).server_pauses(0..300);
                (&[Receive(part), Close], &[Abort])
            }
            Kind::ServerResetsUpload => (&[Send(whole), Receive(1), Close], &[Receive(part), leave]),
            Kind::ServerResetsAnswer => {
                self.request(SMALL);
                (&[Receive(whole), Close], &[Send(part), Abort])
            }
            Kind::SilentServer => {
                let wait = if self.rng.random() { AwaitClose } else { Hang(3000) };
                self.perhaps_exchange().request(MEDIUM);
                (&[Receive(part), leave], &[wait, Close])
            }
            _ => unreachable!("{kind:?} is not a TCP conversation that is broken off"),
        };
        self.client.extend(client);
        self.server.extend(server);
    }

    fn udp(&mut self, kind: Kind) {
        let (small, reply) = (self.datagram(UNFRAGMENTED), self.datagram(UNFRAGMENTED));
        let large = self.datagram(FRAGMENTED);
        let segments =
            Segments { count: self.rng.random_range(2..9), size: self.rng.random_range(500..1200) };
        let rounds = match kind {
            Kind::Dns | Kind::UdpRequest => vec![(small, Some(reply)); self.rng.random_range(1..3)],
            Kind::DnsFragmented => vec![(small, Some(large))],
            Kind::DnsSilent => vec![(small, None)],
            Kind::UdpFragmented | Kind::UdpOffloaded => {
                let big = if kind == Kind::UdpFragmented { large } else { segments };
                let shapes = [(big, Some(reply)), (small, Some(big)), (big, None)];
                vec![*shapes.choose(self.rng).expect("some shapes")]
            }
            Kind::UdpOneWay => vec![(small, None); self.rng.random_range(1..6)],
            _ => unreachable!("{kind:?} is not a UDP conversation"),
        };
        for (number, (request, answer)) in rounds.into_iter().enumerate() {
            if number > 0 {
                self.client_pauses(0..400);
            }
            self.client.push(request);
            self.server.push(Receive(request.amount_to_send()));
            if let Some(answer) = answer {
                let delay = if self.rng.random_bool(0.15) { 300..1400 } else { 0..5 };
                self.server_pauses(delay).server.push(answer);
                self.client.push(Receive(answer.amount_to_send()));
            }
        }
        if kind == Kind::DnsSilent {
            self.client.push(Receive(1));
        }
        self.client.push(Close);
    }

    fn datagram(&mut self, size: Range<usize>) -> Step {
        Datagram { size: self.rng.random_range(size) }
    }

    fn request(&mut self, size: Range<usize>) -> &mut Self {
        let size = self.rng.random_range(size);
        self.client.push(Send(size));
        self.server.push(Receive(size));
        self
    }

    fn answer(&mut self, size: Range<usize>) -> &mut Self {
        let size = self.rng.random_range(size);
        self.server.push(Send(size));
        self.client.push(Receive(size));
        self
    }

    fn exchange(&mut self) -> &mut Self {
        self.request(SMALL).answer(MEDIUM)
    }

    fn perhaps_exchange(&mut self) -> &mut Self {
        if self.rng.random_bool(0.4) { self.exchange() } else { self }
    }

    fn client_pauses(&mut self, ms: Range<u64>) -> &mut Self {
        self.client.push(Pause(self.rng.random_range(ms)));
        self
    }

    fn server_pauses(&mut self, ms: Range<u64>) -> &mut Self {
        self.server.push(Pause(self.rng.random_range(ms)));
        self
    }

    /// Ends a chain of the calls above.
    fn end(&mut self) {}
}

impl Step {
    pub fn amount_to_send(self) -> usize {
        match self {
            Send(count) | Segments { count, .. } => count,
            Datagram { .. } => 1,
            _ => 0,
        }
    }
}
