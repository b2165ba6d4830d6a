//! Verdicts while a trace runs. It judges as a report does, and retires settled flows, so that memory stays flat.

mod wishes;

use std::net::IpAddr;
use std::time::Duration;

use foldhash::HashMap;

use self::wishes::Wishes;
use super::scene::{Rulesets, Scene};
use super::{Cause, FlowReport, Outcome, Report, describe};
use crate::path::{Clocks, Direction, Flow, Leg, LegId, Node, NodeId, Tracker};
use crate::policy::Objects;
use crate::recording::{Event, Header, NetnsId, Proto, Record, Time, Tuple};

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
const DNS_PORT: u16 = 53;
const MOST_BYTES: usize = 16 << 20;
/// Roughly the memory that a flow's report takes.
const REPORT_BYTES: usize = 4 << 10;
/// Old snapshots are given up after so many new ones of the node, or after so long.
const FORGET_AFTER_SNAPSHOTS: usize = 4;
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// A flow that has been idle for this long has had the snapshot that it asked for, and its answer if one comes.
const RIPE: Duration = Duration::from_secs(6);

/// A flow with a verdict. Unless the report is final, the flow will come again.
pub struct Settled {
    pub report: FlowReport,
    /// With `keep_events`, and once the flow has failed or is in doubt: its events that were not handed over yet.
    pub events: Vec<Event>,
    /// Its verdict is `unknown` only as a healthy flow's is, whose last packet leaves for a node that is not recorded.
    pub is_routine: bool,
}

struct Watch {
    next_look: Time,
    /// How long to wait after the next look. It doubles.
    pause: Duration,
    told: Option<(Outcome, Option<Cause>)>,
    /// The time of the last event that was handed over.
    handed: Option<Time>,
    /// The verdict by snapshots that have since been given up. It stands unless the flow goes on.
    sealed: Option<Box<FlowReport>>,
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
    /// When old snapshots were last given up, and how many of the node have come since.
    forgot: (Time, usize),
    settled: Vec<Settled>,
    wishes: Wishes,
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
            forgot: (Time(0), 0),
            settled: Vec::new(),
            wishes: Wishes::default(),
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
                sealed: None,
            });
            watch.sealed = None;
            if packet.error().is_some() && watch.told.is_none() {
                watch.next_look = watch.next_look.min(event.time.plus(CLOSING));
            }
            if discarded {
                watch.next_look = watch.next_look.min(first_look);
                self.wishes.note(event.netns, Some(event.kind), packet.tuple, event.time);
            }
        }
        if matches!(record, Record::Snapshot(snapshot) if snapshot.host_device.is_none()) {
            self.forgot.1 += 1;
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

    /// The namespaces whose full snapshot would help with a fault.
    pub fn take_wanted_snapshots(&mut self) -> Vec<NetnsId> {
        self.wishes.take(self.now())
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
        let (mut over, mut due, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (&id, watch) in &self.watches {
            let Some(leg) = self.tracker.leg(id) else { continue };
            let idle = now.since(leg.last);
            let is_tcp = leg.aliases.first().is_some_and(|alias| alias.tuple.proto == Proto::TCP);
            let ended = match () {
                // A refusal waits a moment for the snapshot that it has asked for.
                () if leg.is_closed() => idle > if leg.troubled { FIRST_LOOK } else { CLOSING },
                () if is_tcp => idle > RETRIES_OVER && leg.may_be_failing(),
                () => idle > DATAGRAMS_OVER,
            };
            if ended {
                over.push(id);
                continue;
            }
            bytes += watch.bytes(leg);
            if watch.next_look <= now && watch.sealed.is_none() && leg.may_be_failing() && !leg.is_closed() {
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
        if self.forgot.1 > FORGET_AFTER_SNAPSHOTS || now.since(self.forgot.0) > FORGET_EVERY {
            self.forget();
        }
        self.swept = (now, self.watches.len());
    }

    /// Gives up old snapshots. The flows that they explain are judged first, so that a rule or a pod that has
    /// gone since is still named.
    fn forget(&mut self) {
        let horizon = Time(self.now().0.saturating_sub(Time(0).plus(RIPE).0));
        for id in self.ids() {
            let is_open = self.watches.get(&id).is_some_and(|watch| watch.sealed.is_none());
            let leg =
                self.tracker.leg(id).filter(|leg| is_open && leg.last < horizon && leg.may_be_failing());
            let Some(report) = leg.and_then(|leg| self.judge(leg)) else { continue };
            self.tell(id, &report);
            self.watches.entry(id).and_modify(|watch| watch.sealed = Some(Box::new(report)));
        }
        self.node[0].forget(horizon);
        self.rulesets = Rulesets::default();
        self.forgot = (self.now(), 0);
    }

    /// Retires idle sound flows first, then those of a source that has very many, and of each sort the oldest.
    /// So a flood or a scan cuts no other client's flow short.
    fn make_room(&mut self, mut bytes: usize) {
        let source = |leg: &Leg| leg.aliases.first().map(|alias| alias.tuple.src);
        let legs = self.watches.iter().filter_map(|(&id, watch)| Some((id, watch, self.tracker.leg(id)?)));
        let mut shares: HashMap<Option<IpAddr>, usize> = HashMap::default();
        legs.clone().for_each(|(.., leg)| *shares.entry(source(leg)).or_default() += 1);
        let rank = |(id, watch, leg): (LegId, &Watch, &Leg)| {
            let is_done = !leg.may_be_failing() && self.now().since(leg.last) > CLOSING;
            let is_of_many = shares.get(&source(leg)).is_some_and(|&share| share > self.watches.len() / 4);
            (!is_done, !is_of_many, leg.last, id, watch.bytes(leg))
        };
        let mut ranked: Vec<_> = legs.map(rank).collect();
        ranked.sort_unstable();
        for (.., id, size) in ranked {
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

    /// Judges a flow that goes on.
    fn look(&mut self, id: LegId) {
        let now = self.now();
        if let Some(watch) = self.watches.get_mut(&id) {
            watch.next_look = now.plus(watch.pause);
            watch.pause = (watch.pause * 2).min(SLOWEST_LOOK);
        }
        if let Some(report) = self.tracker.leg(id).and_then(|leg| self.judge(leg)) {
            self.tell(id, &report);
        }
    }

    /// Tells of a flow that goes on, if it is failing in a new way.
    fn tell(&mut self, id: LegId, report: &FlowReport) {
        let now = self.now();
        let (Some(leg), Some(watch)) = (self.tracker.leg(id), self.watches.get_mut(&id)) else { return };
        let outcome = report.verdict.outcome;
        let verdict = Some((outcome, report.verdict.cause));
        if outcome == Outcome::Delivered
            || outcome == Outcome::Unanswered && now.since(leg.last) < MUTE
            || std::mem::replace(&mut watch.told, verdict) == verdict
        {
            return;
        }
        let is_routine = is_routine(report);
        let events = if self.keep_events && !is_routine { watch.hand_over(leg) } else { Vec::new() };
        let mut namespaces: Vec<NetnsId> = leg.events().map(|event| event.netns).collect();
        namespaces.dedup();
        if let Some(&tuple) = report.tuples.first().filter(|_| !is_routine) {
            namespaces.into_iter().for_each(|netns| self.wishes.note(netns, None, tuple, now));
        }
        self.settled.push(Settled {
            report: FlowReport { is_final: false, ..report.clone() },
            events,
            is_routine,
        });
    }

    fn retire(&mut self, id: LegId) {
        let (Some(leg), Some(mut watch)) = (self.tracker.retire(id, self.now()), self.watches.remove(&id))
        else {
            return;
        };
        let sealed = watch.sealed.take().map(|report| *report);
        let Some(report) = sealed.or_else(|| self.judge(&leg)) else { return };
        // A flow that recovers must not stay in the recording as a failed one.
        let is_routine = is_routine(&report);
        let wanted = report.verdict.outcome != Outcome::Delivered && !is_routine || watch.handed.is_some();
        let events = if self.keep_events && wanted { watch.hand_over(&leg) } else { Vec::new() };
        self.settled.push(Settled { report, events, is_routine });
    }
}

/// Only TCP, a DNS query and a ping are sure to expect an answer.
fn is_routine(flow: &FlowReport) -> bool {
    let verdict = &flow.verdict;
    let is_question = |tuple: &Tuple| tuple.proto.is_icmp() || tuple.dport == DNS_PORT;
    let awaits_answer = flow.tuples.iter().any(|tuple| {
        tuple.proto == Proto::TCP || is_question(tuple) && verdict.direction != Some(Direction::Reply)
    });
    verdict.outcome == Outcome::Unknown && verdict.cause.is_none() && !awaits_answer
}

impl Watch {
    fn bytes(&self, leg: &Leg) -> usize {
        size_of::<Self>() + leg.bytes() + self.sealed.as_ref().map_or(0, |_| REPORT_BYTES)
    }

    fn hand_over(&mut self, leg: &Leg) -> Vec<Event> {
        let handed = self.handed.replace(leg.last);
        leg.events().filter(|event| Some(event.time) > handed).collect()
    }
}
