//! Holds podpath's verdicts against the truth.
//!
//! - A flow that is called failed did fail. That also holds for the report on each node's recording alone.
//! - A flow that failed within the recordings is never `delivered`.
//! - Of the flows that both nodes recorded whole, under 2% are `unknown` or missing.
//! - A conversation is one flow, with its client and its server on the right nodes, and there is no other flow.
//! - A node's live verdicts are those of the report on its recording.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use podpath_tests::pair::list;
use serde_json::Value;

use super::conversation::FIRST_CLIENT_PORT;
use super::endpoint::Entry;
use super::network::{NODES, RANDOM_DROP_PORT};
use super::round::{Flow, Round, recording};
use super::truth::Truth;
use crate::{describe, is_called_failed, outcome, report};

/// Seconds for the last packets to be sent, beyond their time on the wire.
const MARGIN: f64 = 0.15;
/// A packet that is under way for so many seconds when a recording ends is like one that was lost.
const STALLED: f64 = 0.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mistake {
    FalseAlarm,
    MissedFailure,
    FalseAlarmOnOneNode,
    SeveralFlows,
    WrongEnds,
    StrayFlow,
    LiveDiffers,
    /// The round could not be played or reported on.
    NoVerdicts,
    /// A mistake only in quantity.
    Unknown,
}

#[derive(Default)]
pub struct Tally {
    counts: BTreeMap<&'static str, usize>,
    ambiguous: BTreeMap<&'static str, usize>,
    /// By mistake, and then by what like cases share.
    mistakes: BTreeMap<Mistake, BTreeMap<String, Vec<String>>>,
}

const FLOWS: &str = "flows";
const HEALTHY: &str = "healthy";
const WHOLE: &str = "recorded whole";
const FAILED_WITHIN: &str = "failed within the recordings";

/// `live` has what each node's trace printed, or is empty.
pub fn round(round: &Round, folder: &Path, live: &[Value]) -> Result<Tally> {
    let files = NODES.map(|node| recording(folder, node));
    let mut check = Check { round, tally: Tally::default() };
    let joined = report(&files)?;
    for (flow, reported) in round.flows.iter().zip(check.assign(&joined, "both nodes")) {
        check.joined(flow, &reported);
    }
    for (index, node) in NODES.into_iter().enumerate() {
        let alone = report(&files[index..=index])?;
        let alone = check.assign(&alone, &format!("{node} alone"));
        round.flows.iter().zip(&alone).for_each(|(flow, reported)| check.alone(flow, node, reported));
        if let Some(live) = live.get(index) {
            let live = check.assign(live, &format!("{node} live"));
            for ((flow, live), later) in round.flows.iter().zip(live).zip(alone) {
                check.live(flow, node, &live, &later);
            }
        }
    }
    Ok(check.tally)
}

struct Check<'a> {
    round: &'a Round,
    tally: Tally,
}

impl Check<'_> {
    /// The reported flows of each conversation, which its client's port tells.
    fn assign<'r>(&mut self, report: &'r Value, source: &str) -> Vec<Vec<&'r Value>> {
        let mut assigned = vec![Vec::new(); self.round.flows.len()];
        for flow in list(&report["flows"]) {
            let port = flow["sport"].as_u64().max(flow["dport"].as_u64());
            let number = port.and_then(|port| port.checked_sub(FIRST_CLIENT_PORT.into()));
            match number.and_then(|number| assigned.get_mut(number as usize)) {
                Some(flows) => flows.push(flow),
                None => {
                    let tuple =
                        ["src", "sport", "dst", "dport"].map(|field| flow[field].to_string()).join(" ");
                    let example = format!("{}\n{source}: {tuple}: {}", self.heading(), describe(flow));
                    self.tally.note(
                        Mistake::StrayFlow,
                        format!("{} {}", flow["proto"], outcome(flow)),
                        example,
                    );
                }
            }
        }
        assigned
    }

    fn joined(&mut self, flow: &Flow, reported: &[&Value]) {
        let truth = Truth::of(flow, self.round.cut_at);
        let mut end = flow.settled();
        self.tally.count(FLOWS);
        match truth {
            Truth::Healthy => {
                self.tally.count(HEALTHY);
                if self.raises_alarm(flow, reported) {
                    self.note(Mistake::FalseAlarm, flow, "both nodes", reported);
                }
            }
            Truth::Failed { from, to, .. } | Truth::PartlyLost { from, to } => {
                end = end.max(to);
                let within = self.recorded(flow, from, to);
                self.tally.count(if within { FAILED_WITHIN } else { "failed outside them" });
                let may_be_degraded = matches!(truth, Truth::PartlyLost { .. });
                let is_called_fine = |flow: &&Value| {
                    outcome(flow) == "delivered"
                        && !(may_be_degraded && flow["verdict"]["degraded"].is_object())
                };
                if within && reported.iter().any(is_called_fine) {
                    self.note(Mistake::MissedFailure, flow, "both nodes", reported);
                }
            }
            Truth::Ambiguous(why) => *self.tally.ambiguous.entry(why).or_default() += 1,
        }
        let whole = self.recorded(flow, flow.began(), end);
        if whole && !matches!(truth, Truth::Ambiguous(_)) {
            self.tally.count(WHOLE);
            if reported.iter().all(|flow| outcome(flow) == "unknown") {
                self.note(Mistake::Unknown, flow, "both nodes", reported);
            }
        }
        self.identity(flow, "both nodes", reported, whole && matches!(truth, Truth::Healthy));
    }

    fn alone(&mut self, flow: &Flow, node: &str, reported: &[&Value]) {
        let source = format!("{node} alone");
        let is_healthy = matches!(Truth::of(flow, self.round.cut_at), Truth::Healthy);
        if is_healthy && self.raises_alarm(flow, reported) {
            self.note(Mistake::FalseAlarmOnOneNode, flow, &source, reported);
        }
        self.identity(flow, &source, reported, false);
    }

    /// A rule's drop, or a stall of the wire, is like a failure until the recordings also have the recovery.
    fn raises_alarm(&self, flow: &Flow, reported: &[&Value]) -> bool {
        let recovery_unseen = !self.recorded(flow, flow.began(), flow.settled());
        let is_excused = |called: &str| match called {
            "dropped" => recovery_unseen && flow.conversation.server_port == RANDOM_DROP_PORT,
            "lost" => recovery_unseen && self.round.max_delay > STALLED,
            _ => false,
        };
        reported.iter().any(|flow| is_called_failed(flow) && !is_excused(outcome(flow)))
    }

    fn live(&mut self, flow: &Flow, node: &str, live: &[&Value], later: &[&Value]) {
        if !live.iter().map(|flow| outcome(flow)).eq(later.iter().map(|flow| outcome(flow))) {
            let source = format!("{node}, {} live and then {} later", live.len(), later.len());
            self.note(Mistake::LiveDiffers, flow, &source, &[live, later].concat());
        }
    }

    /// A node that is named is the right one. With `must_name`, both are named.
    fn identity(&mut self, flow: &Flow, source: &str, reported: &[&Value], must_name: bool) {
        let conversation = &flow.conversation;
        let is_on = |end: &Value, node: &str| end["node"].as_str().map_or(!must_name, |named| named == node);
        match reported {
            [] => {}
            [one] => {
                let is_right = one["sport"] == conversation.client_port
                    && is_on(&one["client"], &conversation.client_node)
                    && is_on(&one["server"], &conversation.server_node);
                if !is_right {
                    let source = format!("{source}, client {} and server {}", one["client"], one["server"]);
                    self.note(Mistake::WrongEnds, flow, &source, reported);
                }
            }
            _ => self.note(Mistake::SeveralFlows, flow, source, reported),
        }
    }

    fn recorded(&self, flow: &Flow, from: f64, to: f64) -> bool {
        let nodes = [&flow.conversation.client_node, &flow.conversation.server_node];
        nodes
            .map(|node| self.round.recorded[node])
            .iter()
            .all(|&(start, end)| start < from && to + MARGIN + self.round.max_delay < end)
    }

    fn heading(&self) -> String {
        let Round { seed, wiring, wire, cut_at, max_delay, recorded, .. } = self.round;
        let cut = cut_at.map(|at| format!(" at {at:.3}")).unwrap_or_default();
        format!("seed {seed}, {wiring}, {wire}{cut}, at most {max_delay:.3} s; recorded {recorded:.3?}")
    }

    fn note(&mut self, mistake: Mistake, flow: &Flow, source: &str, reported: &[&Value]) {
        let it = &flow.conversation;
        let truth = Truth::of(flow, self.round.cut_at);
        let log = |entries: &[Entry]| entries.iter().map(Entry::to_string).collect::<Vec<_>>().join(", ");
        let mut example = format!(
            "{}\n{}:{} to {}:{}, IPv6 {}, Service {}, host network {}\nclient: {}\nserver: {}\ntruth: {truth:.3?}",
            self.heading(),
            it.client_node,
            it.client_port,
            it.server_node,
            it.server_port,
            it.ipv6,
            it.through_service,
            it.host_network_client,
            log(&flow.client),
            log(&flow.server),
        );
        example.extend(reported.iter().map(|flow| format!("\n{source}: {}", describe(flow))));
        let outcomes: Vec<_> = reported.iter().map(|flow| outcome(flow)).collect();
        let why = if let Truth::Failed { why, .. } = truth { format!(" ({why})") } else { String::new() };
        self.tally.note(mistake, format!("{:?}{why} is {outcomes:?}", it.kind), example);
    }
}

impl Tally {
    /// Of a round that ended in an error, so that a long run goes on.
    pub fn broken(error: &anyhow::Error) -> Self {
        let mut tally = Self::default();
        tally.note(Mistake::NoVerdicts, format!("{error:#}"), String::new());
        tally
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn counted(&self, what: &str) -> usize {
        self.counts.get(what).copied().unwrap_or(0)
    }

    fn note(&mut self, mistake: Mistake, group: String, example: String) {
        self.mistakes.entry(mistake).or_default().entry(group).or_default().push(example);
    }

    pub fn add(&mut self, other: Self) {
        other.counts.into_iter().for_each(|(what, count)| *self.counts.entry(what).or_default() += count);
        other.ambiguous.into_iter().for_each(|(why, count)| *self.ambiguous.entry(why).or_default() += count);
        for (mistake, groups) in other.mistakes {
            for (group, examples) in groups {
                self.mistakes.entry(mistake).or_default().entry(group).or_default().extend(examples);
            }
        }
    }

    fn totals(&self) -> BTreeMap<Mistake, usize> {
        self.mistakes
            .iter()
            .map(|(&mistake, groups)| (mistake, groups.values().map(Vec::len).sum()))
            .collect()
    }

    pub fn show(&self, examples: usize) -> String {
        let mut text = String::new();
        for (mistake, groups) in &self.mistakes {
            for (group, cases) in groups {
                writeln!(text, "== {mistake:?}: {} × {group}", cases.len()).ok();
                for case in cases.iter().take(examples) {
                    writeln!(text, "   {}", case.replace('\n', "\n      ")).ok();
                }
            }
        }
        text + &format!("ambiguous: {:#?}\n{:?}\nmistakes: {:?}", self.ambiguous, self.counts, self.totals())
    }

    /// The test must not get by on flows that it does not judge, or that all meet one fate.
    pub fn assert_varied(&self) -> Result<()> {
        let flows = self.counted(FLOWS);
        let ambiguous: usize = self.ambiguous.values().sum();
        let enough = self.counted(HEALTHY) * 3 > flows
            && self.counted(WHOLE) * 5 > flows
            && self.counted(FAILED_WITHIN) * 25 > flows;
        ensure!(
            enough && ambiguous * 20 < flows,
            "too few flows were judged: {:?}, {:?}",
            self.counts,
            self.ambiguous
        );
        Ok(())
    }

    pub fn assert_no_mistake(&self) -> Result<()> {
        let mut totals = self.totals();
        let unknown = totals.remove(&Mistake::Unknown).unwrap_or(0);
        ensure!(totals.is_empty(), "the verdicts contradict the sockets: {totals:?}");
        let whole = self.counted(WHOLE);
        ensure!(
            unknown == 0 || unknown * 50 < whole,
            "{unknown} of {whole} whole flows are unknown or missing"
        );
        Ok(())
    }
}
