//! Verdicts while a trace runs. It judges as a report does, and retires settled flows, so that memory stays flat.

mod snapshot_requests;

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use self::snapshot_requests::SnapshotRequests;
pub use self::snapshot_requests::WantedSnapshots;
use super::context::Context;
use super::paths::PathTable;
use super::rulesets::Rulesets;
use super::transit::Transits;
use super::trial::Trials;
use super::{Cause, FlowReport, Outcome, Report, describe};
use crate::kubernetes::Objects;
use crate::path::DNS_PORT;
use crate::path::{Clocks, Direction, Flow, Leg, LegId, NodeId, RecordedNode, Tracker};
use podpath_recording::{Event, Firewall, Header, NetnsId, Proto, Record, Time, Tuple};

const SWEEP_EVERY: Duration = Duration::from_millis(100);
const SWEEP_AFTER_LEGS: usize = 2048;
/// A closed connection's last ACK, and the answer to a refused packet, come well within this.
const CLOSING: Duration = Duration::from_millis(200);
/// Just past TCP's first retransmission of a SYN, so that one lost packet raises no alarm.
const FIRST_LOOK: Duration = Duration::from_millis(1200);
const SLOWEST_LOOK: Duration = Duration::from_secs(8);
/// A slow server is not yet a silent one.
const SILENT_SERVER: Duration = Duration::from_secs(5);
const DATAGRAM_TIMEOUT: Duration = Duration::from_secs(31);
/// TCP retransmits at least every two minutes.
const RETRY_TIMEOUT: Duration = Duration::from_secs(130);
const MAX_BYTES: usize = 9 << 20;
/// Idle flows beyond so many are retired, not sealed, when their snapshots are given up.
const MAX_SEALED: usize = 1024;
/// Roughly the memory that a flow's report takes.
const REPORT_BYTES: usize = 4 << 10;
/// Old snapshots are given up after so many new ones of the node, or after so long.
const FORGET_AFTER_SNAPSHOTS: usize = 4;
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// A flow that has been idle for this long has had the snapshot that it asked for, and its answer if one comes.
const SETTLED_AFTER: Duration = Duration::from_secs(6);
/// A new kind of drop whose rule is not known waits this long for the rules to be read.
const RULES_TIMEOUT: Duration = Duration::from_secs(22);

/// A flow with a verdict. Unless the report is final, the flow will come again.
pub struct Settled {
    pub report: FlowReport,
    /// With `keep_events`, and once the flow has failed or is in reason: its events that were not handed over yet.
    pub events: Vec<Event>,
    /// Its verdict is `unknown` only as a healthy flow's is, whose last packet leaves for a node that is not recorded.
    pub is_routine: bool,
}

struct Watch {
    next_look: Time,
    /// How long to wait after the next look. It doubles.
    pause: Duration,
    told: Option<(Outcome, Option<Cause>)>,
    has_told_rule: bool,
    /// Its last event when a verdict last named a rule. Looking again tells nothing new unless it goes on.
    explained_up_to: Option<Time>,
    /// Where it was last dropped, and when that kind of drop began.
    dropped: Option<(NetnsId, Time)>,
    /// It is not judged before this time, or the next snapshot.
    held_until: Time,
    /// The time of the last event that was handed over.
    handed: Option<Time>,
    /// The verdict by snapshots that have since been given up. It stands unless the flow goes on.
    sealed: Option<Box<FlowReport>>,
}

/// Flows are judged only as their verdicts are taken, for a scan's reports would take many times its flows' memory.
enum Job {
    Look(LegId),
    Seal(LegId),
    /// Retires a flow that is over, unless its verdict waits for the rules.
    Close(LegId),
    Retire(LegId),
    /// Gives up the snapshots before this time.
    Forget(Time),
}

pub struct Live {
    node: [RecordedNode; 1],
    tracker: Tracker,
    watches: HashMap<LegId, Watch>,
    rulesets: Rulesets,
    trials: Trials,
    clocks: Clocks,
    objects: Arc<Objects>,
    keep_events: bool,
    /// When the last sweep was, and how many legs it left.
    swept: (Time, usize),
    /// When old snapshots were last given up, and how many of the node have come since.
    forgot: (Time, usize),
    jobs: VecDeque<Job>,
    snapshot_requests: SnapshotRequests,
    urgent_snapshots: BTreeSet<NetnsId>,
}

impl Live {
    pub fn new(header: &Header, objects: Arc<Objects>, keep_events: bool) -> Self {
        Self {
            node: [RecordedNode::new(header.clone())],
            tracker: Tracker::default(),
            watches: HashMap::default(),
            rulesets: Rulesets::default(),
            trials: Trials::default(),
            clocks: Clocks::default(),
            objects,
            keep_events,
            swept: (Time(0), 0),
            forgot: (Time(0), 0),
            jobs: VecDeque::new(),
            snapshot_requests: SnapshotRequests::default(),
            urgent_snapshots: BTreeSet::new(),
        }
    }

    /// Time moves with the records, ticks included. [`Record::End`] settles every flow for good.
    /// Take all that has settled before the next record.
    pub fn push(&mut self, record: &Record) {
        if let (Some((packet, discarded)), Record::Event(event)) = (self.node[0].push(record), record)
            && let Some(id) = self.tracker.push(event, &packet, discarded)
        {
            let first_look = event.time.plus(FIRST_LOOK);
            let watch = self.watches.entry(id).or_insert(Watch {
                next_look: first_look,
                pause: FIRST_LOOK,
                told: None,
                has_told_rule: false,
                explained_up_to: None,
                dropped: None,
                held_until: Time(0),
                handed: None,
                sealed: None,
            });
            watch.sealed = None;
            if packet.error().is_some() && watch.told.is_none() {
                watch.next_look = watch.next_look.min(event.time.plus(CLOSING));
            }
            if discarded {
                watch.next_look = watch.next_look.min(first_look);
                let began =
                    self.snapshot_requests.note(event.netns, Some(event.kind), packet.tuple, event.time);
                watch.dropped = Some((event.netns, began));
            }
        }
        if let Record::Snapshot(snapshot) = record {
            self.forgot.1 += usize::from(snapshot.host_device.is_none());
            if snapshot.firewall.is_some() {
                self.watches.values_mut().for_each(|watch| watch.held_until = Time(0));
            }
        }
        let (then, legs) = self.swept;
        if matches!(record, Record::End(_)) {
            self.jobs.extend(self.ids().into_iter().map(Job::Retire));
        } else if self.now().since(then) >= SWEEP_EVERY || self.watches.len() > legs + SWEEP_AFTER_LEGS {
            self.sweep();
        }
    }

    pub fn next_settled(&mut self) -> Option<Settled> {
        loop {
            let settled = match self.jobs.pop_front()? {
                Job::Look(id) => self.look(id),
                Job::Seal(id) => self.seal(id),
                Job::Close(id) => self.close(id),
                Job::Retire(id) => self.retire(id, None),
                Job::Forget(horizon) => {
                    self.node[0].forget(horizon);
                    self.rulesets.forget(self.node[0].netns);
                    None
                }
            };
            self.swept.1 = self.swept.1.min(self.watches.len());
            if settled.is_some() {
                return settled;
            }
        }
    }

    /// The namespaces whose full snapshot would help with a fault.
    pub fn take_wanted_snapshots(&mut self) -> WantedSnapshots {
        let routine = self.snapshot_requests.take(self.now());
        WantedSnapshots { routine, urgent: std::mem::take(&mut self.urgent_snapshots) }
    }

    /// All of the report but its flows.
    pub fn finish(self) -> Report {
        Report { nodes: vec![describe::node(&self.node[0])], ..Report::default() }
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
                () if is_tcp => idle > RETRY_TIMEOUT && leg.may_be_failing(),
                () => idle > DATAGRAM_TIMEOUT,
            };
            let is_held = watch.held_until > now;
            if ended && !is_held {
                over.push(id);
                continue;
            }
            bytes += watch.bytes(leg);
            if watch.next_look <= now
                && !is_held
                && watch.sealed.is_none()
                && leg.may_be_failing()
                && !leg.is_closed()
            {
                due.push(id);
            }
        }
        over.sort_unstable();
        self.jobs.extend(over.into_iter().map(Job::Close));
        if bytes > MAX_BYTES {
            self.make_room(bytes - MAX_BYTES * 7 / 8);
        }
        due.sort_unstable();
        self.jobs.extend(due.into_iter().map(Job::Look));
        if self.forgot.1 > FORGET_AFTER_SNAPSHOTS || now.since(self.forgot.0) > FORGET_EVERY {
            self.forget();
        }
        self.swept = (now, self.watches.len());
    }

    /// Gives up old snapshots. The flows that they explain are judged first, so that a rule or a pod that has
    /// gone since is still named.
    fn forget(&mut self) {
        let horizon = Time(self.now().0.saturating_sub(Time(0).plus(SETTLED_AFTER).0));
        let is_settled = |leg: &Leg| leg.last < horizon && leg.may_be_failing();
        let settled: Vec<LegId> =
            self.ids().into_iter().filter(|&id| self.tracker.leg(id).is_some_and(is_settled)).collect();
        let (oldest, newest) = settled.split_at(settled.len().saturating_sub(MAX_SEALED));
        self.jobs.extend(oldest.iter().copied().map(Job::Retire));
        self.jobs.extend(newest.iter().copied().map(Job::Seal));
        self.jobs.push_back(Job::Forget(horizon));
        self.forgot = (self.now(), 0);
    }

    fn seal(&mut self, id: LegId) -> Option<Settled> {
        if self.watches.get(&id)?.sealed.is_some() {
            return None;
        }
        let report = self.judge(self.tracker.leg(id)?)?;
        if self.hold(id, &report) {
            return None;
        }
        self.watches.get_mut(&id)?.sealed = Some(Box::new(report.clone()));
        self.tell(id, report)
    }

    fn close(&mut self, id: LegId) -> Option<Settled> {
        if self.watches.get(&id)?.sealed.is_none()
            && let Some(report) = self.judge(self.tracker.leg(id)?)
        {
            if self.hold(id, &report) {
                return None;
            }
            return self.retire(id, Some(report));
        }
        self.retire(id, None)
    }

    /// Holds a verdict back if it names no rule, and none have been read since its kind of drop began.
    fn hold(&mut self, id: LegId, report: &FlowReport) -> bool {
        let (now, node) = (self.now(), &self.node[0]);
        let Some(watch) = self.watches.get_mut(&id) else { return false };
        let Some((netns, began)) = watch.dropped else { return false };
        let last = node.full_before(netns, began).and_then(|last| last.firewall.as_ref());
        let is_unread_because = |why| last.is_some_and(|rules| rules.is_unread_because(why));
        if report.verdict.cause != Some(Cause::Firewall)
            || report.verdict.rule.is_some()
            || now.since(began) >= RULES_TIMEOUT
            || node.full_after(netns, began).is_some()
            || is_unread_because(Firewall::NO_MEMORY)
        {
            return false;
        }
        if !is_unread_because(Firewall::NOT_READ_YET) {
            self.urgent_snapshots.insert(netns);
        }
        (watch.held_until, watch.next_look) = (began.plus(RULES_TIMEOUT), now);
        true
    }

    /// Retires idle healthy flows first, then those of a source that has very many, and of each sort the oldest.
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
            self.jobs.push_back(Job::Retire(id));
        }
    }

    fn judge(&self, leg: &Leg) -> Option<FlowReport> {
        let context = Context {
            nodes: &self.node,
            clocks: &self.clocks,
            objects: &self.objects,
            rulesets: &self.rulesets,
            trials: &self.trials,
            paths: &PathTable::default(),
            needs_paths: &Cell::default(),
        };
        describe::flow(context, &Flow::new(&self.node, &[(NodeId(0), leg)])?, &Transits::default())
    }

    /// Judges a flow that goes on.
    fn look(&mut self, id: LegId) -> Option<Settled> {
        let (now, watch) = (self.now(), self.watches.get_mut(&id)?);
        watch.next_look = now.plus(watch.pause);
        watch.pause = (watch.pause * 2).min(SLOWEST_LOOK);
        let leg = self.tracker.leg(id)?;
        if watch.explained_up_to == Some(leg.last) {
            return None;
        }
        let report = self.judge(leg)?;
        self.watches.get_mut(&id)?.explained_up_to = report.verdict.rule.as_ref().map(|_| leg.last);
        if self.hold(id, &report) { None } else { self.tell(id, report) }
    }

    /// Tells of a flow that goes on, if it is failing in a new way.
    fn tell(&mut self, id: LegId, report: FlowReport) -> Option<Settled> {
        let now = self.now();
        let (leg, watch) = (self.tracker.leg(id)?, self.watches.get_mut(&id)?);
        let outcome = report.verdict.outcome;
        let verdict = Some((outcome, report.verdict.cause));
        let is_waiting = report.verdict.cause == Some(Cause::Application) && outcome != Outcome::Refused;
        if outcome == Outcome::Delivered
            || is_waiting && now.since(leg.last) < SILENT_SERVER
            || watch.told == verdict && (watch.has_told_rule || report.verdict.rule.is_none())
        {
            return None;
        }
        (watch.told, watch.has_told_rule) = (verdict, report.verdict.rule.is_some());
        let is_routine = is_routine(&report);
        let events = if self.keep_events && !is_routine { watch.hand_over(leg) } else { Vec::new() };
        let mut namespaces: Vec<NetnsId> = leg.events().map(|event| event.netns).collect();
        namespaces.dedup();
        if let Some(&tuple) = report.tuples.first().filter(|_| !is_routine) {
            namespaces.into_iter().for_each(|netns| _ = self.snapshot_requests.note(netns, None, tuple, now));
        }
        Some(Settled { report: FlowReport { is_final: false, ..report }, events, is_routine })
    }

    fn retire(&mut self, id: LegId, report: Option<FlowReport>) -> Option<Settled> {
        let (mut watch, leg) = (self.watches.remove(&id)?, self.tracker.retire(id, self.now())?);
        let report = report.or(watch.sealed.take().map(|report| *report)).or_else(|| self.judge(&leg))?;
        // The connection's start was counted, so the rest of it is news only if it failed.
        if leg.is_continuation && !report.verdict.outcome.is_failure() && watch.handed.is_none() {
            return None;
        }
        let is_routine = is_routine(&report);
        // A flow that recovers must not stay in the recording as a failed one.
        let wanted = report.verdict.outcome != Outcome::Delivered && !is_routine || watch.handed.is_some();
        let events = if self.keep_events && wanted { watch.hand_over(&leg) } else { Vec::new() };
        Some(Settled { report, events, is_routine })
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
