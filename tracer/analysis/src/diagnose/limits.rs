//! The user's limits on loss and latency. Only past them does a degraded flow fail a run.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Serialize;

use super::words::duration_ms;
use super::{Cause, Degraded, FlowReport, Outcome, Party, PathReport};
use crate::prose::{number, percent};

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub max_loss_percent: Option<f64>,
    pub max_latency_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    MaxLossPercent,
    MaxLatencyMs,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LimitResult {
    pub limit: Limit,
    pub max: f64,
    /// The worst value. Absent if the recordings allow no measurement.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<f64>,
    pub exceeded: bool,
    pub summary: String,
}

impl LimitResult {
    /// `worst` is the value, and a clause that says where it was measured.
    fn new(limit: Limit, max: f64, worst: Option<(f64, String)>) -> Self {
        let measured = worst.as_ref().map(|&(value, _)| value);
        let exceeded = measured.is_some_and(|value| value > max);
        let option = limit.with_value(max);
        let summary = match worst {
            Some((_, what)) if exceeded => format!("{what}, which exceeds {option}"),
            Some((_, what)) => format!("{option} holds. At worst, {what}"),
            None => format!("{option} was not tested, because no recorded flow allows that measurement"),
        };
        Self { limit, max, measured, exceeded, summary }
    }
}

impl Limit {
    pub fn with_value(self, max: f64) -> String {
        match self {
            Self::MaxLossPercent => format!("--max-loss {max}%"),
            Self::MaxLatencyMs => format!("--max-latency {max}ms"),
        }
    }
}

impl Limits {
    /// Marks a delivered flow as degraded if it is slower than the limit.
    pub fn apply<'a>(&self, flow: &'a FlowReport) -> Cow<'a, FlowReport> {
        let is_too_slow = |latency: &Latency| self.max_latency_ms.is_some_and(|max| latency.total() > max);
        let Some(latency) = Latency::of(flow).filter(is_too_slow).filter(|_| flow.verdict.degraded.is_none())
        else {
            return Cow::Borrowed(flow);
        };
        let is_server = latency.server_ms > latency.network_ms;
        let mut flow = flow.clone();
        flow.verdict.degraded = Some(Box::new(Degraded {
            decided_by: None,
            cause: if is_server { Cause::Application } else { Cause::Latency },
            node: flow.server.node.clone().filter(|_| is_server),
            direction: None,
            summary: format!("An answer took {}, which exceeds --max-latency.", latency.in_words()),
            fix: None,
        }));
        Cow::Owned(flow)
    }

    /// For a report that has all its flows.
    pub fn results(self, flows: &[FlowReport], paths: &[PathReport]) -> Vec<LimitResult> {
        let mut monitor = LimitMonitor::new(self);
        flows.iter().for_each(|flow| monitor.add(flow));
        monitor.results(paths)
    }
}

/// How long a client waits for an answer if no packet is lost.
struct Latency {
    network_ms: f64,
    server_ms: f64,
}

impl Latency {
    fn of(flow: &FlowReport) -> Option<Self> {
        let (network, server) = (flow.timing.round_trip_ms, flow.timing.server_ms);
        (flow.verdict.outcome == Outcome::Delivered && network.or(server).is_some())
            .then(|| Self { network_ms: network.unwrap_or_default(), server_ms: server.unwrap_or_default() })
    }

    fn total(&self) -> f64 {
        self.network_ms + self.server_ms
    }

    fn in_words(&self) -> String {
        let [total, network, server] = [self.total(), self.network_ms, self.server_ms].map(duration_ms);
        format!("{total} (round trip {network}, server {server})")
    }
}

/// The TCP segments of the flows between two ends.
#[derive(Default)]
struct Segments {
    sent: u64,
    /// Sent again because a node dropped them. The paths between nodes don't show that loss.
    dropped_on_a_node: u64,
    lost_elsewhere: u64,
}

/// Takes flows one at a time, so that a live trace can use it.
pub struct LimitMonitor {
    limits: Limits,
    slowest: Option<(f64, String)>,
    /// By the client's and the server's node.
    segments: BTreeMap<[Option<String>; 2], Segments>,
}

impl LimitMonitor {
    pub fn new(limits: Limits) -> Self {
        Self { limits, slowest: None, segments: BTreeMap::new() }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        if self.limits.max_latency_ms.is_some()
            && let Some(latency) = Latency::of(flow)
            && self.slowest.as_ref().is_none_or(|&(slowest, _)| latency.total() > slowest)
        {
            let (client, server) = (name(&flow.client), name(&flow.server));
            let what = format!("{client} waited {} for {server}", latency.in_words());
            self.slowest = Some((latency.total(), what));
        }
        if self.limits.max_loss_percent.is_some() && flow.verdict.outcome == Outcome::Delivered {
            let segments =
                self.segments.entry([flow.client.node.clone(), flow.server.node.clone()]).or_default();
            segments.sent += flow.timing.segments;
            // TCP also sends a segment again that was only late.
            match flow.verdict.degraded.as_ref().map(|degraded| degraded.cause) {
                None
                | Some(Cause::Application | Cause::HttpStatus | Cause::Latency | Cause::ReceiveWindow) => {}
                Some(Cause::PacketLoss) => segments.lost_elsewhere += flow.timing.retransmissions,
                Some(_) => segments.dropped_on_a_node += flow.timing.retransmissions,
            }
        }
    }

    pub fn results(&self, paths: &[PathReport]) -> Vec<LimitResult> {
        let Limits { max_loss_percent, max_latency_ms } = self.limits;
        let loss =
            max_loss_percent.map(|max| LimitResult::new(Limit::MaxLossPercent, max, self.worst_loss(paths)));
        let latency =
            max_latency_ms.map(|max| LimitResult::new(Limit::MaxLatencyMs, max, self.slowest.clone()));
        loss.into_iter().chain(latency).collect()
    }

    /// A path's count is exact. Retransmissions stand in for it where only one end was recorded.
    fn worst_loss(&self, paths: &[PathReport]) -> Option<(f64, String)> {
        let counted_paths = || paths.iter().filter(|path| path.sent > 0);
        let on_paths = counted_paths().map(|path| {
            let what = format!("packets from {} to {} were lost", path.from, path.to);
            loss(path.sent.saturating_sub(path.arrived), path.sent, &what)
        });
        let retransmitted = self.segments.iter().filter(|(_, it)| it.sent > 0).map(|(nodes, segments)| {
            let [client, server] = nodes.each_ref().map(|node| node.as_deref().unwrap_or("another host"));
            let has_path = counted_paths().any(|path| path.from == client && path.to == server);
            let count = segments.dropped_on_a_node + if has_path { 0 } else { segments.lost_elsewhere };
            let what = format!("TCP segments between {client} and {server} were sent again");
            loss(count.min(segments.sent), segments.sent, &what)
        });
        on_paths.chain(retransmitted).reduce(|worst, next| if next.0 > worst.0 { next } else { worst })
    }
}

fn loss(lost: u64, sent: u64, what: &str) -> (f64, String) {
    let share = percent(lost as f64 / sent as f64);
    (
        100.0 * lost as f64 / sent as f64,
        format!("{share} of the {what} ({} of {})", number(lost), number(sent)),
    )
}

fn name(party: &Party) -> String {
    let host = party.node.clone().filter(|_| party.host_network);
    party.pod.clone().or(host).unwrap_or_else(|| party.address.to_string())
}
