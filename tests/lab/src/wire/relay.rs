//! The wire's thread: it reads each packet, holds it until it is due, and writes it back.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll, ppoll};

use super::devices::Tap;
use super::lane::Lane;
use super::middlebox::{self, Blocked, Connections, Direction};
use super::packet::{self, ETHERNET_HEADER};
use super::{Packet, lock};
use crate::{Family, Node};

/// How many packets are read from one device before those that are due get their turn.
const BATCH: usize = 16;

pub(super) fn run(taps: &[Tap], network: &Mutex<Network>, stopped: &UnixStream) -> Result<()> {
    // By default a timer may fire 50 µs late.
    nix::sys::prctl::set_timerslack(1)?;
    // On a busy machine, waiting for a CPU would add to every delay. Without the right to this, the counts show it.
    // SAFETY: the call takes no pointer. On Linux it applies to the calling thread only.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -20) };
    let mut buffer = vec![0; 1 << 16];
    let mut waiting: Vec<_> = [readable(stopped)].into_iter().chain(devices(taps)).collect();
    loop {
        let next_due = lock(network).deliver_due(taps);
        let timeout = next_due.map(|due| due.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut waiting, timeout, None) {
            Err(Errno::EINTR) => continue,
            result => result.context("cannot wait for packets")?,
        };
        let ready = |index: usize| waiting[index].any().unwrap_or(true);
        if ready(0) {
            return Ok(());
        }
        let mut network = lock(network);
        for (node, tap) in taps.iter().enumerate() {
            if ready(1 + 2 * node) {
                read_batch(tap.input(), &mut buffer, |frame| network.take(node, tap, frame))?;
            }
            if let (Tap::Switched { near, far }, true) = (tap, ready(2 + 2 * node)) {
                // These have crossed the wire already, at the node that sent them.
                read_batch(far, &mut buffer, |frame| _ = write(near, frame))?;
            }
        }
    }
}

pub(super) fn has_unread(taps: &[Tap]) -> Result<bool> {
    Ok(poll(&mut devices(taps).collect::<Vec<_>>(), PollTimeout::ZERO)? > 0)
}

/// Each tap's input, and then its output.
fn devices(taps: &[Tap]) -> impl Iterator<Item = PollFd<'_>> {
    taps.iter().flat_map(|tap| [readable(tap.input()), readable(tap.output())])
}

fn readable(file: &impl AsFd) -> PollFd<'_> {
    PollFd::new(file.as_fd(), PollFlags::POLLIN)
}

fn read_batch(mut device: &File, buffer: &mut [u8], mut handle: impl FnMut(&mut [u8])) -> Result<()> {
    for _ in 0..BATCH {
        match device.read(buffer) {
            Ok(length) => handle(&mut buffer[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) => return Err(error).context("cannot read a packet"),
        }
    }
    Ok(())
}

/// It fails where a scenario has set the device down.
fn write(mut device: &File, frame: &[u8]) -> bool {
    device.write(frame).is_ok()
}

/// The node that sends, and the one that receives if the destination is any node's.
#[derive(Clone, Copy)]
struct Pair {
    from: usize,
    to: Option<usize>,
}

enum Origin {
    Taken(Instant),
    Duplicate,
    Middlebox,
}

struct Held {
    pair: Pair,
    frame: Vec<u8>,
    origin: Origin,
}

/// All that the thread shares with the wire's owner.
pub(super) struct Network {
    nodes: Vec<Node>,
    /// For each node, a lane to each node and one to all other addresses.
    pub lanes: Vec<Lane>,
    pub middlebox: Option<Connections>,
    pub failure: Option<String>,
    /// By the time that they are due, and then by the order in which they came.
    held: BTreeMap<(Instant, u64), Held>,
    last_order: u64,
}

impl Network {
    pub fn new(nodes: Vec<Node>) -> Self {
        let lanes = (0..nodes.len() * (nodes.len() + 1)).map(|_| Lane::new()).collect();
        let mut network =
            Self { nodes, lanes, middlebox: None, failure: None, held: BTreeMap::new(), last_order: 0 };
        network.seed(0);
        network
    }

    pub fn seed(&mut self, seed: u64) {
        self.lanes.iter_mut().zip(0..).for_each(|(lane, number)| lane.seed(seed, number));
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn lane_named(&mut self, from: &str, to: &str) -> Result<&mut Lane> {
        let index = |name| {
            let found = self.nodes.iter().position(|node| node.name == name);
            found.with_context(|| format!("the lab has no node {name}"))
        };
        Ok(self.lane(Pair { from: index(from)?, to: Some(index(to)?) }))
    }

    fn lane(&mut self, pair: Pair) -> &mut Lane {
        let nodes = self.nodes.len();
        &mut self.lanes[pair.from * (nodes + 1) + pair.to.unwrap_or(nodes)]
    }

    fn owner(&self, address: IpAddr) -> Option<usize> {
        let family = Family::of(address);
        let by_address = self.nodes.iter().position(|node| node.ip(family) == address);
        by_address.or_else(|| self.nodes.iter().position(|node| node.block[family].contains(&address)))
    }

    fn take(&mut self, from: usize, tap: &Tap, frame: &mut [u8]) {
        let (now, switched) = (Instant::now(), matches!(tap, Tap::Switched { .. }));
        let link = if switched { ETHERNET_HEADER } else { 0 };
        let is_ip = !switched || packet::carries_ip(frame);
        let parsed = is_ip.then(|| Packet::parse(&frame[link..])).flatten();
        let Some(mut packet) = parsed.filter(|packet| !packet.is_link_local(&frame[link..])) else {
            // A TUN device gets multicast only from the fabric itself.
            if switched || parsed.is_none() {
                write(tap.output(), frame);
            }
            return;
        };
        let pair = Pair { from, to: self.owner(packet.outer.destination) };
        let passes = self.lane(pair).take(&mut packet) && self.passes_middlebox(pair, &packet, frame, now);
        let Some(due) = passes.then(|| self.lane(pair).schedule(packet.length, now)).flatten() else {
            self.lane(pair).counts.lost += 1;
            return;
        };
        if !switched {
            packet::restore_ttl(frame, &packet.outer);
        }
        self.hold(due, Held { pair, frame: frame.to_vec(), origin: Origin::Taken(now) });
        if self.lane(pair).duplicates() {
            self.hold(due, Held { pair, frame: frame.to_vec(), origin: Origin::Duplicate });
        }
    }

    fn passes_middlebox(&mut self, pair: Pair, packet: &Packet, frame: &[u8], now: Instant) -> bool {
        let blocked = self.middlebox.as_mut().and_then(|middlebox| middlebox.inspect(&packet.inner, now));
        let Some(Blocked { reset_sender, reset_receiver }) = blocked else { return true };
        let (link, bytes) = frame.split_at(frame.len() - packet.length);
        // A switch must get a frame from the port that its source is on.
        let back = Pair { from: pair.to.unwrap_or(pair.from), to: Some(pair.from) };
        let resets = [(reset_sender, Direction::Back, back), (reset_receiver, Direction::Same, pair)];
        for (_, direction, pair) in resets.into_iter().filter(|(wanted, ..)| *wanted) {
            if let Some(frame) = middlebox::reset(link, bytes, packet, direction) {
                let due = self.lane(pair).arrival(now);
                self.hold(due, Held { pair, frame, origin: Origin::Middlebox });
            }
        }
        false
    }

    fn hold(&mut self, due: Instant, held: Held) {
        self.last_order += 1;
        self.held.insert((due, self.last_order), held);
    }

    /// Returns when the next packet is due.
    fn deliver_due(&mut self, taps: &[Tap]) -> Option<Instant> {
        loop {
            let (first, now) = (self.held.first_entry()?, Instant::now());
            let (due, order) = *first.key();
            if due > now {
                return Some(due);
            }
            let Held { pair, frame, origin } = first.remove();
            let written = write(taps[pair.from].output(), &frame);
            let lane = self.lane(pair);
            match origin {
                Origin::Taken(taken) if written => lane.delivered(order, now - taken),
                Origin::Taken(_) => lane.counts.lost += 1,
                Origin::Duplicate => lane.counts.duplicated += u64::from(written),
                Origin::Middlebox => lane.counts.resets += u64::from(written),
            }
        }
    }
}
