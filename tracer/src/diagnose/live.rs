//! Verdicts while a trace runs. It judges as a report does, and retires settled flows, so that memory stays flat.

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;

use super::scene::{Rulesets, Scene};
use super::{Cause, FlowReport, Outcome, Report, describe};
use crate::path::{Clocks, Flow, Leg, LegId, Node, NodeId, Tracker};
use crate::policy::Objects;
use crate::recording::{Event, EventKind, Header, NetnsId, Proto, Record, Time};

const SWEEP_EVERY: Duration = Duration::from_millis(100);
const SWEEP_AFTER_LEGS: usize = 2048;
/// A closed connection's last ACK, and the answer to a refused packet, come well within this.
const CLOSING: Duration = Duration::from_millis(200);
/// Just past TCP's first retransmission of a SYN, so that one lost packet raises no alarm.
const FIRST_LOOK: Duration = Duration::from_millis(1200);
const SLOWEST_LOOK: Duration = Duration::from_secs(8);
/// A slow server is not yet a mute one.
const MUTE: Duration = Duration::from_secs(5);
const DATAGRAMS_OVER: Duration = Duration::from_secs(31);
/// TCP retransmits at least every two minutes.
const RETRIES_OVER: Duration = Duration::from_secs(130);
const MOST_BYTES: usize = 16 << 20;
const MOST_SNAPSHOTS: usize = 4;
/// A kind of fault asks for a snapshot again after this long.
const SNAPSHOT_AGAIN: Duration = Duration::from_secs(60);
const MOST_FAULT_KINDS: usize = 4096;

/// A flow with a verdict. Unless the report is final, the flow will come again.
pub struct Settled {
    pub report: FlowReport,
    /// With `keep_events`, and once the flow has failed or is in doubt: its events that were not handed over yet.
    pub events: Vec<Event>,
}

struct Watch {
    next_look: Time,
    /// How long to wait after the next look. It doubles.
    pause: Duration,
    told: Option<(Outcome, Option<Cause>)>,
    /// The time of the last event that was handed over.
    handed: Option<Time>,
}

pub struct Live {
    node: [Node; 1],
    tracker: Tracker,
    watches: HashMap<LegId, Watch>,
    rulesets: Rulesets,
    clocks: Clocks,
    objects: Objects,
    keep_events: bool,
    /// When the last sweep was, and how many legs it left.
    swept: (Time, usize),
    settled: Vec<Settled>,
    /// When each kind of fault last asked for a snapshot: by namespace, drop site and destination.
    fault_kinds: HashMap<(NetnsId, Option<EventKind>, IpAddr), Time>,
    wanted: Vec<NetnsId>,
}

impl Live {
    pub fn new(header: &Header, keep_events: bool) -> Self {
        Self {
            node: [Node::new(header.clone())],
            tracker: Tracker::default(),
            watches: HashMap::default(),
            rulesets: Rulesets::default(),
            clocks: Clocks::default(),
            objects: Objects::default(),
            keep_events,
            swept: (Time(0), 0),
            settled: Vec::new(),
            fault_kinds: HashMap::default(),
            wanted: Vec::new(),
        }
    }

    /// Time moves with the records, ticks included. [`Record::End`] settles every flow for good.
    pub fn push(&mut self, record: &Record) {
        if let (Some((packet, discarded)), Record::Event(event)) = (self.node[0].push(record), record)
            && let Some(id) = self.tracker.push(event, &packet, discarded)
        {
            let first_look = event.time.plus(FIRST_LOOK);
            let watch = self.watches.entry(id).or_insert(Watch {
                next_look: first_look,
                pause: FIRST_LOOK,
                told: None,
                handed: None,
            });
            if packet.error().is_some() && watch.told.is_none() {
                watch.next_look = watch.next_look.min(event.time.plus(CLOSING));
            }
            if discarded {
                watch.next_look = watch.next_look.min(first_look);
                self.want(event.netns, Some(event.kind), packet.tuple.dst);
            }
        }
        let (then, legs) = self.swept;
        if matches!(record, Record::End(_)) {
            self.ids().into_iter().for_each(|id| self.retire(id));
        } else if self.now().since(then) >= SWEEP_EVERY || self.watches.len() > legs + SWEEP_AFTER_LEGS {
            self.sweep();
        }
    }

    pub fn take_settled(&mut self) -> Vec<Settled> {
        std::mem::take(&mut self.settled)
    }

    /// The namespaces whose full snapshot would help with a new kind of fault.
    pub fn take_wanted_snapshots(&mut self) -> Vec<NetnsId> {
        std::mem::take(&mut self.wanted)
    }

    /// The flows that were not taken as final yet.
    pub fn finish(mut self) -> Report {
        self.ids().into_iter().for_each(|id| self.retire(id));
        let flows =
            self.settled.into_iter().map(|settled| settled.report).filter(|report| report.is_final).collect();
        Report { nodes: vec![describe::node(&self.node[0])], flows, warnings: Vec::new() }
    }

    fn now(&self) -> Time {
        self.node[0].until
    }

    /// The oldest first.
    fn ids(&self) -> Vec<LegId> {
        let mut ids: Vec<LegId> = self.watches.keys().copied().collect();
        ids.sort_unstable();
        ids
    }

    fn sweep(&mut self) {
        let now = self.now();
        // A failed flow is judged for good before the snapshots that explain it are given up.
        let crowded_out = self.node[0]
            .nth_newest_full(MOST_SNAPSHOTS - 2)
            .filter(|_| self.node[0].nth_newest_full(MOST_SNAPSHOTS).is_some());
        let (mut over, mut due, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (&id, watch) in &self.watches {
            let Some(leg) = self.tracker.leg(id) else { continue };
            let (idle, failed) = (now.since(leg.last), watch.told.is_some());
            let is_tcp = leg.aliases.first().is_some_and(|alias| alias.tuple.proto == Proto::TCP);
            let ended = match () {
                () if failed && idle > FIRST_LOOK && crowded_out.is_some_and(|time| leg.last < time) => true,
                // A refusal waits a moment for the snapshot that it has asked for.
                () if leg.is_closed() => idle > if leg.troubled { FIRST_LOOK } else { CLOSING },
                () if is_tcp => idle > RETRIES_OVER && leg.may_be_failing(),
                () => idle > DATAGRAMS_OVER,
            };
            if ended {
                over.push(id);
                continue;
            }
            bytes += leg.bytes();
            if watch.next_look <= now && leg.may_be_failing() && !leg.is_closed() {
                due.push(id);
            }
        }
        over.sort_unstable();
        over.into_iter().for_each(|id| self.retire(id));
        due.sort_unstable();
        due.into_iter().for_each(|id| self.look(id));
        if bytes > MOST_BYTES {
            self.make_room(bytes - MOST_BYTES * 7 / 8);
        }
        let horizon = Time(now.0.saturating_sub(Time(0).plus(RETRIES_OVER * 2).0));
        self.node[0].forget(horizon, MOST_SNAPSHOTS);
        self.fault_kinds.retain(|_, asked| now.since(*asked) < SNAPSHOT_AGAIN);
        self.swept = (now, self.watches.len());
    }

    /// Retires the sound flows first, and of each sort those that have been idle longest.
    fn make_room(&mut self, mut bytes: usize) {
        let legs = self
            .watches
            .keys()
            .filter_map(|&id| self.tracker.leg(id).map(|leg| (leg.troubled, leg.last, id, leg.bytes())));
        let mut legs: Vec<_> = legs.collect();
        legs.sort_unstable();
        for (.., id, size) in legs {
            if bytes == 0 {
                break;
            }
            bytes = bytes.saturating_sub(size);
            self.retire(id);
        }
    }

    fn judge(&self, leg: &Leg) -> Option<FlowReport> {
        let scene = Scene {
            nodes: &self.node,
            clocks: &self.clocks,
            objects: &self.objects,
            rulesets: &self.rulesets,
        };
        describe::flow(scene, &Flow::new(&self.node, &[(NodeId(0), leg)])?)
    }

    /// Judges a flow that goes on, and tells of it if it is failing in a new way.
    fn look(&mut self, id: LegId) {
        let now = self.now();
        let Some(leg) = self.tracker.leg(id) else { return };
        let report = self.judge(leg).filter(|report| match report.verdict.outcome {
            Outcome::Delivered => false,
            Outcome::Unanswered => now.since(leg.last) >= MUTE,
            _ => true,
        });
        let Some(watch) = self.watches.get_mut(&id) else { return };
        watch.next_look = now.plus(watch.pause);
        watch.pause = (watch.pause * 2).min(SLOWEST_LOOK);
        let Some(report) = report else { return };
        let verdict = Some((report.verdict.outcome, report.verdict.cause));
        if std::mem::replace(&mut watch.told, verdict) == verdict {
            return;
        }
        let events = if self.keep_events { hand_over(leg, watch) } else { Vec::new() };
        let mut namespaces: Vec<NetnsId> = leg.events().map(|event| event.netns).collect();
        namespaces.dedup();
        // One-way datagrams to an unrecorded node are in doubt all day.
        if report.verdict.outcome.is_failure() || report.proto == "tcp" {
            namespaces.into_iter().for_each(|netns| self.want(netns, None, report.dst));
        }
        self.settled.push(Settled { report: FlowReport { is_final: false, ..report }, events });
    }

    fn retire(&mut self, id: LegId) {
        let (Some(leg), Some(mut watch)) = (self.tracker.retire(id, self.now()), self.watches.remove(&id))
        else {
            return;
        };
        let Some(report) = self.judge(&leg) else { return };
        // A flow that recovers must not stay in the recording as a failed one.
        let wanted = report.verdict.outcome != Outcome::Delivered || watch.handed.is_some();
        let events = if self.keep_events && wanted { hand_over(&leg, &mut watch) } else { Vec::new() };
        self.settled.push(Settled { report, events });
    }

    fn want(&mut self, netns: NetnsId, site: Option<EventKind>, destination: IpAddr) {
        let (kind, now) = ((netns, site, destination), self.now());
        if self.fault_kinds.len() < MOST_FAULT_KINDS && !self.fault_kinds.contains_key(&kind) {
            self.fault_kinds.insert(kind, now);
            if !self.wanted.contains(&netns) {
                self.wanted.push(netns);
            }
        }
    }
}

fn hand_over(leg: &Leg, watch: &mut Watch) -> Vec<Event> {
    let handed = watch.handed.replace(leg.last);
    leg.events().filter(|event| Some(event.time) > handed).collect()
}
