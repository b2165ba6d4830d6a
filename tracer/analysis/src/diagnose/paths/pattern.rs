//! What sets a lost packet apart from those that arrived, as far as the table supports it.

use std::time::Duration;

use podpath_recording::Time;

use super::{Carrier, CarrierTable, Feature, MIN_IDLE, PathTable, Tally, Traffic};
use crate::diagnose::transit::FlowPath;
use crate::path::{Flow, NodeId, Step};

/// Losses that are less likely than this to be chance have a reason. A report judges thousands of flows.
const UNLIKELY: f64 = 1e-4;
/// A shorter gap in the arrivals is a burst of loss, not an outage.
const MIN_OUTAGE: Duration = Duration::from_millis(500);

/// The packets that a flow has lost since its last one that arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct LossRun {
    pub packets: u64,
    /// By the sender's clock.
    pub since: Option<Time>,
    pub worked_before: bool,
    /// The flow worked, and was then quiet for this long.
    pub idle: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossPattern {
    /// Nothing in this tunnel, or nothing at all, arrived.
    Blocked,
    /// No packet with this feature arrived. `others` is how many without it did.
    Only { feature: Feature, lost: u64, others: u64 },
    /// With how long the connection was idle, and whether other packets passed afterwards.
    AfterIdle { idle: Duration, others_pass: bool },
    /// Nothing arrived that was sent between these times, or from the first on.
    Outage { from: Time, until: Option<Time> },
    /// Some flows lose all their packets, and the others hardly any.
    SomeFlows { dead: u64, all: u64 },
    /// Packets like this one arrive too.
    Chance,
}

impl LossRun {
    pub fn of(flow: &Flow<'_>, flow_path: &FlowPath<'_>) -> Self {
        let run = flow_path.since_last_arrival();
        let mut lost = run.iter().filter(|packet| packet.is_lost());
        let Some(first) = lost.next().map(|packet| packet.sent) else { return Self::default() };
        let heard_back = || {
            let mut back = flow.on_leg(first.direction.opposite(), first.leg);
            back.any(|step| step.event.time.plus(MIN_IDLE / 2) < first.event.time)
        };
        let idle =
            flow.idle_before(first.leg, first.event.time).filter(|&idle| idle >= MIN_IDLE && heard_back());
        let worked_before = run.len() < flow_path.packets.len();
        let is_new = |_: &Duration| worked_before && !is_retransmission(flow, first);
        Self {
            packets: 1 + lost.count() as u64,
            since: Some(first.event.time),
            worked_before,
            idle: idle.filter(is_new),
        }
    }
}

/// The pause before a retransmission is its timer's, and no idle time.
fn is_retransmission(flow: &Flow<'_>, sent: &Step) -> bool {
    sent.packet.content().is_some_and(|(seq, _)| {
        let mut own = flow.on_leg(sent.direction, sent.leg);
        own.any(|step| step.packet.carries(seq) && step.event.time.plus(MIN_IDLE / 2) < sent.event.time)
    })
}

impl PathTable {
    fn carrier(&self, sent: &Step, to: NodeId, carrier: Carrier) -> Option<&CarrierTable> {
        self.paths.get(&(sent.node, to))?.carriers.get(&carrier)
    }

    /// `sent` is the lost packet as it left for the node `to`.
    pub fn pattern(&self, flow: &Flow<'_>, sent: &Step, to: NodeId, run: LossRun) -> LossPattern {
        let traffic = Traffic::of(flow, sent);
        let Some(table) = self.carrier(sent, to, traffic.carrier).filter(|table| table.all.arrived > 0)
        else {
            return LossPattern::Blocked;
        };
        let fragment = sent.packet.is_later_fragment().then_some(Feature::LaterFragment);
        let mut features = fragment.into_iter().chain(traffic.features());
        let since = run.since.unwrap_or(sent.event.time);
        (features.find_map(|feature| table.only(feature, traffic.carrier)))
            .or_else(|| table.after_idle(run, since))
            .or_else(|| table.outage(since))
            .or_else(|| table.some_flows(run))
            .unwrap_or(LossPattern::Chance)
    }

    /// Whether a packet in the same kind of tunnel arrived that was sent after this time.
    pub fn passes_after(&self, flow: &Flow<'_>, sent: &Step, to: NodeId, time: Time) -> bool {
        let table = self.carrier(sent, to, Traffic::of(flow, sent).carrier);
        table.is_some_and(|table| table.arrivals.last().is_some_and(|&last| last > time))
    }

    /// Whether the path loses so many packets of any size that it could have lost this one so often.
    pub fn loses_by_chance(&self, flow: &Flow<'_>, sent: &Step, to: NodeId, times: u64) -> bool {
        self.carrier(sent, to, Traffic::of(flow, sent).carrier).is_some_and(|table| {
            let smaller = table
                .lost_sizes
                .partition_point(|&size| size < sent.wire_size() && size <= table.largest_arrived)
                as u64;
            let share = Tally { lost: smaller.max(table.lost_by_chance), ..table.all }.share_lost();
            !is_unlikely(share, times)
        })
    }
}

fn is_unlikely(share_lost: f64, in_a_row: u64) -> bool {
    share_lost.powf(in_a_row as f64) < UNLIKELY
}

impl CarrierTable {
    fn share_lost_by_chance(&self) -> f64 {
        Tally { lost: self.lost_by_chance, ..self.all }.share_lost()
    }

    /// One lost packet supports little.
    fn is_no_chance(&self, in_a_row: u64) -> bool {
        in_a_row > 1 && is_unlikely(self.share_lost_by_chance(), in_a_row)
    }

    fn only(&self, feature: Feature, carrier: Carrier) -> Option<LossPattern> {
        let tally = self.by_feature.get(&feature).filter(|tally| tally.arrived == 0 && tally.lost > 0)?;
        let of_others = match feature {
            Feature::LaterFragment => Tally { lost: self.all.lost - tally.lost, ..self.all },
            _ => self.partial_loss.get(&std::mem::discriminant(&feature)).copied().unwrap_or_default(),
        };
        let is_supported = match (feature, carrier) {
            (Feature::PodSource(false), _) => false,
            (Feature::LaterFragment, _) | (_, Carrier::Plain) => true,
            // Few networks look into a tunnel, and one flow differs from the others in its outer port too.
            _ => tally.flows > 1 && self.all.dead_flows <= tally.dead_flows.max(tally.flows),
        };
        let share = of_others.share_lost().max(self.share_lost_by_chance());
        (is_supported && is_unlikely(share, tally.lost)).then_some(LossPattern::Only {
            feature,
            lost: tally.lost,
            others: self.all.arrived,
        })
    }

    fn after_idle(&self, run: LossRun, since: Time) -> Option<LossPattern> {
        let idle = run.idle.filter(|_| self.is_no_chance(run.packets))?;
        let others_pass = self.arrivals.last().is_some_and(|&last| last > since.plus(MIN_OUTAGE / 5));
        let others_fail = self.losses.last().is_some_and(|&last| last.plus(idle) > since);
        (others_pass || !others_fail).then_some(LossPattern::AfterIdle { idle, others_pass })
    }

    fn outage(&self, time: Time) -> Option<LossPattern> {
        let next = self.arrivals.partition_point(|&arrival| arrival <= time);
        let (from, until) =
            (next.checked_sub(1).map(|last| self.arrivals[last]), self.arrivals.get(next).copied());
        let first = self.losses.partition_point(|&loss| Some(loss) <= from);
        let losses = &self.losses
            [first..self.losses.partition_point(|&loss| until.is_none_or(|until| loss < until)).max(first)];
        let (&from, &last) = losses.first().zip(losses.last())?;
        let is_long = until.is_none() || last.since(from) >= MIN_OUTAGE;
        // Flows that never pass may simply be the last ones, or the only ones at that time.
        let is_all = self.all.dead_flows < 2
            || losses.len() * 2 > self.losses.len()
            || until.is_none() && losses.len() > 20;
        (is_long && is_all && self.is_no_chance(losses.len() as u64))
            .then_some(LossPattern::Outage { from, until })
    }

    fn some_flows(&self, run: LossRun) -> Option<LossPattern> {
        let dead = self.all.dead_flows + u64::from(run.worked_before);
        self.is_no_chance(run.packets)
            .then_some(LossPattern::SomeFlows { dead: dead.max(1), all: self.all.flows })
    }
}
