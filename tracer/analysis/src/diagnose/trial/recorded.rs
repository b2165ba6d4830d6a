//! The trial on recordings: which snapshots make up the model, and where in it the flow starts.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::walk::{Packet, Site, Walk};
use super::{Changes, End, Model, Run, is_same_rule, try_fix};
use crate::diagnose::Cause;
use crate::diagnose::case::Case;
use crate::path::{Direction, Fate, NodeId, Step};
use crate::{Finding, Fix, Location};
use podpath_netfilter::{RuleRef, Ruleset};
use podpath_recording::{EventKind, Snapshot, Time, Tuple};

/// A port scan gives each of its flows another fix. Beyond so many for one snapshot, they stay untested.
const MAX_TRIALS: usize = 256;
/// Snapshots whose trials are remembered.
const MAX_SNAPSHOTS: usize = 16;

/// Flows that differ only in their source port share one trial.
#[derive(Default)]
pub struct Trials(RefCell<HashMap<(NodeId, Time), Vec<Trial>>>);

struct Trial {
    /// The flow as its client sent it and as it failed, both without the client's port, and the fix.
    subject: ([Tuple; 2], Fix),
    fix: Fix,
    why: Vec<String>,
}

pub fn try_on_recordings(case: &Case<'_>, finding: &mut Finding) {
    let is_policy = finding.cause == Cause::NetworkPolicy;
    let Some(fix) = finding.fix.clone().filter(|fix| is_policy || !fix.changes.is_empty()) else { return };
    let failed = if case.direction == Direction::Reply {
        case.last.packet.tuple.reversed()
    } else {
        case.last.packet.tuple
    };
    let subject = ([case.flow.tuple(), failed].map(|tuple| Tuple { sport: 0, ..tuple }), fix);
    let snapshot = (case.last.node, case.full_states().next().map_or(Time(0), |state| state.time));

    let mut all = case.context.trials.0.borrow_mut();
    if all.len() >= MAX_SNAPSHOTS && !all.contains_key(&snapshot) {
        all.clear();
    }
    let trials = all.entry(snapshot).or_default();
    if let Some(trial) = trials.iter().find(|trial| trial.subject == subject) {
        finding.fix = Some(trial.fix.clone());
        finding.why.extend(trial.why.iter().cloned());
    } else if trials.len() < MAX_TRIALS {
        let said = finding.why.len();
        if let Some(model) = Recorded::showing(case, finding) {
            try_fix(&model, finding);
        }
        let (fix, why) = (finding.fix.clone().unwrap_or_default(), finding.why[said..].to_vec());
        trials.push(Trial { subject, fix, why });
    }
}

pub struct Recorded<'a> {
    pub case: &'a Case<'a>,
    culprit: Option<RuleRef>,
    cause: Cause,
    /// The MTU of the path between the nodes, where the finding knows it.
    pub path_mtu: Option<u32>,
    /// Where the fault may show: the failed packet's last namespace, and those that the fix changes.
    suspects: Vec<Location>,
    start: &'a Step,
}

impl<'a> Recorded<'a> {
    /// Starts at the client. If the model does not get from there to the fault, it starts on the failed node.
    fn showing(case: &'a Case<'a>, finding: &Finding) -> Option<Self> {
        let requests = || case.flow.sent(Direction::Request).filter(|step| !step.packet.is_later_fragment());
        let first_leg = case.flow.first_leg(Direction::Request)?;
        let starts = [
            requests().find(|step| step.leg == first_leg),
            requests().find(|step| step.node == case.last.node),
            requests().find(|step| (step.node, step.event.netns) == (case.last.node, case.last.event.netns)),
        ];
        let changed = finding.fix.iter().flat_map(|fix| &fix.changes).map(|(location, _)| location.clone());
        let suspects: Vec<Location> = changed.chain([case.location()]).collect();
        let culprit = finding.rules.culprit.as_ref().and_then(|ending| ending.rule.clone());
        starts.into_iter().flatten().find_map(|start| {
            let (culprit, suspects) = (culprit.clone(), suspects.clone());
            let model = Self { case, culprit, cause: finding.cause, path_mtu: finding.mtu, suspects, start };
            model.send(&[]).end.is_err_and(|end| model.shows_fault(&end)).then_some(model)
        })
    }

    /// The namespace's state and rules. Of a pod that dropped nothing, only the devices and routes may be known.
    pub fn snapshot(&self, site: Site) -> Option<(&'a Snapshot, Rc<Ruleset>)> {
        let case = self.case;
        let at = case.context.at(site.node, case.moment());
        let rules =
            |snapshot: &'a Arc<Snapshot>| Some((snapshot.as_ref(), case.context.rulesets.of(snapshot)?));
        if site != Site::of(case.last) {
            let light = || Some((at.node.at(site.netns, at.time)?, Rc::default()));
            let full = at.node.full_near(site.netns, at.time).and_then(rules);
            return full.or_else(|| light().filter(|_| site.netns != at.node.netns));
        }
        // A rule that came and went is in only some of the snapshots.
        let prompt = case.node.full_after(site.netns, case.trail.last_hop().since);
        let mut around =
            [case.before_and_after().1, prompt, case.latest()].into_iter().flatten().filter_map(rules);
        around.find(|(_, rules)| self.culprit.as_ref().is_none_or(|rule| rules.has(rule)))
    }

    /// The backend that NAT really chose for the flow in this namespace.
    pub fn backend(&self, site: Site, tuple: Tuple) -> Option<SocketAddr> {
        let steps = self.case.flow.steps.iter().filter(|step| Site::of(step) == site);
        let mut entries = steps.filter_map(|step| step.event.conntrack);
        let entry = entries.find(|entry| {
            entry.original.destination() == tuple.destination() && entry.reply.source() != tuple.destination()
        });
        entry.map(|entry| entry.reply.source())
    }

    /// The transmission after which the failed packet was never seen again.
    pub fn loss(&self) -> Option<&'a Step> {
        let is_lost = self.case.trail.fate == Fate::Left && matches!(self.case.never_arrived(), Some(Ok(_)));
        self.case.departure().map(|crossing| crossing.step).filter(|_| is_lost)
    }

    /// The flow's first packet, as it was before the namespace where the model starts.
    fn first_packet(&self) -> Option<Packet> {
        let (step, node) = (self.start, self.case.flow.node(self.start.node));
        if step.event.kind == EventKind::Receive {
            let packet = Packet::opening(step.packet.tuple);
            let packet =
                step.packet.tunnel.map_or(packet.clone(), |tunnel| packet.inside(tunnel.outer, tunnel.vni));
            let device = node.device(&step.event)?;
            let device = device
                .master
                .and_then(|master| node.link(step.event.netns, master, step.event.time))
                .unwrap_or(device);
            return Some(Packet { input: Some(device.name.clone()), mark: step.event.mark, ..packet });
        }
        let is_own =
            |entry: &podpath_recording::Conntrack| entry.direction_of(step.packet.tuple) == Some(true);
        Some(Packet::opening(
            step.event.conntrack.filter(is_own).map_or(step.packet.tuple, |entry| entry.original),
        ))
    }

    fn exchange(&self, walk: &mut Walk<'_>) -> Result<(), End> {
        let (client, request) = (Site::of(self.start), self.first_packet().ok_or(End::Unsure(Vec::new()))?);
        let server = walk.carry(client, request.clone())?;
        let reply = server.answer();
        let back = walk.carry(server.site, reply.clone());
        if let Ok(back) = &back {
            walk.check_reply(back, &request)?;
        }
        // A rule may spare the handshake, and drop the data.
        let failed = &self.case.trail.first();
        match (back, self.case.direction) {
            (Err(end), _) if !matches!(end, End::Left) => Err(end),
            (back, _) if failed.packet.flags().has(crate::path::TcpFlags::SYN) => back.map(drop),
            (_, Direction::Request) => walk.carry(client, request.like(failed)).map(drop),
            (_, Direction::Reply) => walk.carry(server.site, reply.like(failed)).map(drop),
        }
    }
}

impl Model for Recorded<'_> {
    fn send(&self, changes: &Changes) -> Run {
        let mut walk = Walk::new(self, changes);
        let end = self.exchange(&mut walk);
        Run { end, admits_stranger: walk.admits_stranger }
    }

    fn shows_fault(&self, end: &End) -> bool {
        let is_culprit =
            |rule: &RuleRef| self.culprit.as_ref().is_some_and(|culprit| is_same_rule(culprit, rule));
        match end {
            End::Blocked(stop) if stop.rule().is_some_and(is_culprit) => {
                self.suspects.contains(&stop.location)
            }
            End::Blocked(stop) if stop.rule().is_some() => {
                self.suspects.contains(&stop.location) && self.case.dropped_by_netfilter().is_some()
            }
            End::Blocked(stop) => self.suspects.contains(&stop.location) || stop.finding.cause == self.cause,
            End::Unsure(rules) => rules.iter().any(is_culprit),
            End::Astray => self.case.trail.fate == Fate::Left,
            End::Left => false,
        }
    }
}
