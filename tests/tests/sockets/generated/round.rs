//! Plays one round: builds its network, and runs its conversations while each node is traced for a while.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use podpath_lab::{Family, Lab, in_parallel};
use podpath_tests::pair::plain;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use super::conversation::{Conversation, Step};
use super::endpoint::{Endpoint, Entry, Status};
use super::network::{self, CLOSED_PORT, NODES, WIRINGS, WireKind, WirePlan};
use super::truth::Truth;

pub const TRUTH_FILE: &str = "truth.json";
/// How long an end waits without progress, beyond the other end's longest pause.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(2200);
const SERVER_TIMEOUT: Duration = Duration::from_millis(3000);
/// A trace that is not ended early runs so long after the last conversation.
const AFTERMATH: Duration = Duration::from_millis(400);

/// What happened. Times are seconds since `began`.
#[derive(Serialize, Deserialize)]
pub struct Round {
    pub seed: u64,
    pub wiring: String,
    pub wire: String,
    pub began: jiff::Timestamp,
    pub cut_at: Option<f64>,
    /// The longest that the wire held a packet.
    pub max_delay: f64,
    /// By node: from when its trace had said that it was ready, to when it was not yet told to end.
    pub recorded: BTreeMap<String, (f64, f64)>,
    pub flows: Vec<Flow>,
}

/// A conversation, and what its two sockets saw.
#[derive(Serialize, Deserialize)]
pub struct Flow {
    pub conversation: Conversation,
    pub client: Vec<Entry>,
    pub server: Vec<Entry>,
}

pub fn recording(folder: &Path, node: &str) -> PathBuf {
    folder.join(format!("{node}.podpath"))
}

impl Round {
    /// Leaves the round in `folder`. Also returns what each node's trace printed.
    pub fn play(seed: u64, size: usize, folder: &Path) -> Result<(Self, Vec<Value>)> {
        let mut rng = StdRng::seed_from_u64(seed);
        let (wiring_name, wiring) = WIRINGS[rng.random_range(0..WIRINGS.len())];
        let wire = WirePlan::draw(WireKind::ALL[seed as usize % WireKind::ALL.len()], &mut rng);
        let mut schedules = NODES.map(|node| Schedule::draw(node, &mut rng));
        // Two rounds in five are recorded throughout, so that any run has enough whole flows.
        if seed % 5 < 2 {
            schedules = NODES.map(|node| Schedule { node, start: None, end: None });
        }
        let conversations: Vec<_> =
            (0..size as u16).map(|number| Conversation::draw(number, &mut rng)).collect();

        fs::create_dir_all(folder)?;
        let lab = network::build(wiring)?;
        crate::add_wire(&lab)?.seed(seed);
        wire.apply(lab.wire()?);
        let (began, epoch) = (jiff::Timestamp::now(), Instant::now());
        let run = Run { lab, epoch, gate: Gate::default(), over: AtomicBool::new(false) };
        let (traces, traffic) = thread::scope(|scope| {
            let traces = scope.spawn(|| in_parallel(&schedules, |schedule| run.trace(schedule, folder)));
            let traffic = run.traffic(&conversations, &wire);
            run.over.store(true, Ordering::Relaxed);
            (traces.join().expect("the traces"), traffic)
        });
        let (recorded, live): (Vec<_>, Vec<_>) = traces?;
        let (flows, cut_at) = traffic?;
        let recorded = NODES.map(String::from).into_iter().zip(recorded).collect();
        let [a, b] = NODES;
        let counts = (run.lab.wire()?.counts(a, b)?, run.lab.wire()?.counts(b, a)?);
        let max_delay = counts.0.max_delay.max(counts.1.max_delay).as_secs_f64();
        let round = Self {
            seed,
            wiring: wiring_name.into(),
            wire: wire.description,
            began,
            cut_at,
            max_delay,
            recorded,
            flows,
        };
        round.save(folder)?;
        Ok((round, live))
    }

    /// Each flow's truth is there for a reader. It is derived again when the round is loaded.
    fn save(&self, folder: &Path) -> Result<()> {
        let mut saved = serde_json::to_value(self)?;
        for (index, flow) in self.flows.iter().enumerate() {
            saved["flows"][index]["truth"] = serde_json::to_value(Truth::of(flow, self.cut_at))?;
        }
        Ok(fs::write(folder.join(TRUTH_FILE), saved.to_string())?)
    }

    pub fn load(folder: &Path) -> Result<Self> {
        let file = folder.join(TRUTH_FILE);
        serde_json::from_slice(&fs::read(&file)?).with_context(|| format!("cannot read {}", file.display()))
    }
}

/// When a node is traced, counted from the first conversation. `None` is before the first, or after the last.
struct Schedule {
    node: &'static str,
    start: Option<Duration>,
    end: Option<Duration>,
}

impl Schedule {
    fn draw(node: &'static str, rng: &mut StdRng) -> Self {
        let start = Duration::from_millis(rng.random_range(0..1000));
        let end = Duration::from_millis(rng.random_range(1500..6000));
        Self { node, start: rng.random_bool(0.35).then_some(start), end: rng.random_bool(0.5).then_some(end) }
    }
}

/// Opens when every node has passed it, which a node does once it is ready for the traffic or has failed.
#[derive(Default)]
struct Gate(Mutex<Vec<Instant>>);

impl Gate {
    fn pass(&self) {
        self.0.lock().expect("the gate").push(Instant::now());
    }

    /// Returns when it opened.
    fn wait(&self) -> Instant {
        loop {
            if let Some(&opened) = self.0.lock().expect("the gate").get(NODES.len() - 1) {
                return opened;
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}

struct Run {
    lab: Lab,
    epoch: Instant,
    gate: Gate,
    over: AtomicBool,
}

impl Run {
    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    fn trace(&self, schedule: &Schedule, folder: &Path) -> Result<((f64, f64), Value)> {
        if let Some(start) = schedule.start {
            self.gate.pass();
            sleep_until(self.gate.wait() + start);
        }
        let file = recording(folder, schedule.node).display().to_string();
        let args = ["--node-name", schedule.node, "-o", "json", "--force", "-w", &file];
        let trace = self.lab.at(schedule.node).and_then(|node| plain().trace(node, &args));
        let ready = self.now();
        if schedule.start.is_none() {
            self.gate.pass();
        }
        let (trace, first_conversation) = (trace?, self.gate.wait());
        while !self.is_over() && schedule.end.is_none_or(|end| first_conversation.elapsed() < end) {
            thread::sleep(Duration::from_millis(10));
        }
        let stopped = self.now();
        Ok(((ready, stopped), trace.stop()?.with_verdicts()?.json()?))
    }

    /// Also returns when the wire was cut.
    fn traffic(&self, conversations: &[Conversation], wire: &WirePlan) -> Result<(Vec<Flow>, Option<f64>)> {
        let listeners = self.listen(conversations)?;
        let (mut doors, mut parties) = (BTreeMap::new(), Vec::new());
        for conversation in conversations {
            let (door, accepted) = channel();
            doors.insert(conversation.client_port, door);
            parties.push(self.prepare(conversation, accepted)?);
        }
        let start = self.gate.wait();
        thread::scope(|scope| {
            for listener in &listeners {
                scope.spawn(|| self.accept(listener, &doors));
            }
            let cut = scope.spawn(|| {
                let Some((after, from)) = &wire.cut else { return anyhow::Ok(None) };
                sleep_until(start + *after);
                let cut_at = self.now();
                network::cut(self.lab.wire()?, from).map(|()| Some(cut_at))
            });
            let talked: Result<Vec<_>> = in_parallel(parties, |party| party.talk(start, self.epoch));
            thread::sleep(AFTERMATH);
            self.over.store(true, Ordering::Relaxed);
            let close = |(mut flow, udp_server): (Flow, Option<Endpoint>)| {
                flow.server.extend(udp_server.map(|mut server| server.log(Step::Close)));
                flow
            };
            Ok((talked?.into_iter().map(close).collect(), cut.join().expect("the cut")?))
        })
    }

    fn listen(&self, conversations: &[Conversation]) -> Result<Vec<Socket>> {
        let served = conversations.iter().filter(|it| !it.kind.is_udp() && it.server_port != CLOSED_PORT);
        let places: BTreeSet<_> = served.map(|it| (&it.server_node, it.server_port)).collect();
        let listen = |(node, port)| {
            let everywhere = SocketAddr::new(Family::V6.unspecified(), port);
            let listener = self.bound(&format!("web-{node}"), Type::STREAM, everywhere)?;
            listener.listen(1024)?;
            listener.set_read_timeout(Some(Duration::from_millis(200)))?;
            Ok(listener)
        };
        places.into_iter().map(listen).collect()
    }

    /// Hands each connection to the conversation that has its client's port.
    fn accept(&self, listener: &Socket, doors: &BTreeMap<u16, Sender<Socket>>) {
        while !self.is_over() {
            let Ok((socket, peer)) = listener.accept() else { continue };
            if let Some(door) = peer.as_socket().and_then(|peer| doors.get(&peer.port())) {
                door.send(socket).ok();
            }
        }
    }

    fn bound(&self, place: &str, kind: Type, address: SocketAddr) -> Result<Socket> {
        self.lab.at(place)?.enter(|| {
            let socket = Socket::new(Domain::for_address(address), kind, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            Ok(socket)
        })
    }

    fn prepare<'a>(&self, conversation: &'a Conversation, accepted: Receiver<Socket>) -> Result<Party<'a>> {
        let Conversation { client_node, server_node, client_port, server_port, .. } = conversation;
        let family = if conversation.ipv6 { Family::V6 } else { Family::V4 };
        let address =
            |name: &str, port| anyhow::Ok(SocketAddr::new(self.lab.cluster.ip(name, family)?, port));
        let web = format!("web-{server_node}");
        let client = if conversation.host_network_client {
            client_node.clone()
        } else {
            format!("client-{client_node}")
        };
        let target = if conversation.through_service {
            let service = network::service_name(server_node, *server_port);
            address(&format!("svc/{service}"), network::service_port(*server_port))?
        } else {
            address(&web, *server_port)?
        };
        let kind = if conversation.kind.is_udp() { Type::DGRAM } else { Type::STREAM };
        let client_socket = self.bound(&client, kind, SocketAddr::new(family.unspecified(), *client_port))?;
        let server = match kind {
            _ if *server_port == CLOSED_PORT => Server::Absent,
            Type::STREAM => Server::Tcp(accepted),
            _ => {
                let socket = self.bound(&web, kind, address(&web, *server_port)?)?;
                socket.connect(&address(&client, *client_port)?.into())?;
                Server::Udp(socket)
            }
        };
        if kind == Type::DGRAM {
            client_socket.connect(&target.into())?;
        }
        Ok(Party { conversation, target, client: client_socket, server })
    }
}

/// A conversation with its sockets.
struct Party<'a> {
    conversation: &'a Conversation,
    target: SocketAddr,
    client: Socket,
    server: Server,
}

enum Server {
    Absent,
    Tcp(Receiver<Socket>),
    Udp(Socket),
}

impl Party<'_> {
    /// A UDP server's socket is returned, because it stays open to the round's end as a real one does.
    fn talk(self, start: Instant, epoch: Instant) -> Result<(Flow, Option<Endpoint>)> {
        let Self { conversation, target, client, server } = self;
        sleep_until(start + Duration::from_millis(conversation.start_ms));
        thread::scope(|scope| {
            let server = scope.spawn(|| server.serve(conversation, target, epoch));
            let timeout = CLIENT_TIMEOUT + longest_pause(&conversation.server);
            let client = Endpoint::new(client, target, timeout, epoch)?.follow(&conversation.client);
            let (server, udp_server) = server.join().expect("a server")?;
            Ok((Flow { conversation: conversation.clone(), client, server }, udp_server))
        })
    }
}

impl Server {
    fn serve(
        self,
        conversation: &Conversation,
        address: SocketAddr,
        epoch: Instant,
    ) -> Result<(Vec<Entry>, Option<Endpoint>)> {
        let timeout = SERVER_TIMEOUT + longest_pause(&conversation.client);
        let began = epoch.elapsed().as_secs_f64();
        let socket = match self {
            Self::Absent => return Ok((Vec::new(), None)),
            Self::Udp(socket) => socket,
            Self::Tcp(accepted) => match accepted.recv_timeout(timeout) {
                Ok(socket) => socket,
                Err(_) => {
                    let (ended, status) = (epoch.elapsed().as_secs_f64(), Status::TimedOut);
                    return Ok((
                        vec![Entry { step: Step::Accept, began, ended, amount: 0, moved: None, status }],
                        None,
                    ));
                }
            },
        };
        let mut endpoint = Endpoint::new(socket, address, timeout, epoch)?;
        let log = endpoint.follow(&conversation.server);
        Ok((log, conversation.kind.is_udp().then_some(endpoint)))
    }
}

fn longest_pause(script: &[Step]) -> Duration {
    let pauses = script.iter().map(|step| if let Step::Pause(ms) = step { *ms } else { 0 });
    Duration::from_millis(pauses.max().unwrap_or(0))
}
