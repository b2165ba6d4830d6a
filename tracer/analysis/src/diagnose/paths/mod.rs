//! For each ordered pair of nodes: what was sent and what arrived, over all flows.

mod pattern;
mod summary;
mod traffic;

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use podpath_recording::Time;

pub use self::pattern::{LossPattern, LossRun};
pub use self::summary::{PathReport, PathSlice};
pub use self::traffic::{Carrier, Feature, Traffic};
use super::transit::{Count, FlowPath, Transit, Transits};
use crate::path::{Flow, NodeId};

/// A connection that was quiet for less than this was not forgotten by anything.
pub const MIN_IDLE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PathTable {
    paths: BTreeMap<(NodeId, NodeId), Path>,
}

#[derive(Default)]
struct Path {
    total: Count,
    /// By the sender's clock, in tenths of a second.
    slices: BTreeMap<u64, Count>,
    /// For each packet that arrived: when it was sent, and the far node's time less the near one's.
    delays: Vec<(Time, i64)>,
    /// The most that one flow's packets differed in their delay.
    queueing: Duration,
    carriers: HashMap<Carrier, CarrierTable>,
}

/// A network that passes one kind of tunnel may block another, so each is judged apart.
#[derive(Default)]
struct CarrierTable {
    all: Tally,
    by_feature: HashMap<Feature, Tally>,
    /// Lost packets after which one like them got through: the sign of loss by chance.
    lost_by_chance: u64,
    /// When each packet was sent that arrived, sorted.
    arrivals: Vec<Time>,
    /// The same for lost packets, but for those of connections that had been idle.
    losses: Vec<Time>,
    /// Sorted.
    lost_sizes: Vec<u32>,
    largest_arrived: u32,
    /// For each kind of feature: the share that was lost of those values of it that pass at all.
    partial_loss: HashMap<std::mem::Discriminant<Feature>, Tally>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Also those whose absence would have proved nothing.
    pub arrived: u64,
    pub lost: u64,
    pub flows: u64,
    /// Flows that lost several packets, and got none through.
    pub dead_flows: u64,
}

const SLICE_NANOS: u64 = 100_000_000;

impl Tally {
    fn add(&mut self, other: Self) {
        self.arrived += other.arrived;
        self.lost += other.lost;
        self.flows += other.flows;
        self.dead_flows += other.dead_flows;
    }

    fn of<'a>(packets: impl Iterator<Item = &'a Transit<'a>> + Clone) -> Self {
        let arrived = packets.clone().filter(|packet| packet.has_arrived()).count() as u64;
        let lost = packets.filter(|packet| packet.is_lost()).count() as u64;
        Self {
            arrived,
            lost,
            flows: u64::from(arrived + lost > 0),
            dead_flows: u64::from(arrived == 0 && lost > 1),
        }
    }

    pub fn share_lost(self) -> f64 {
        self.lost as f64 / (self.lost + self.arrived).max(1) as f64
    }
}

impl PathTable {
    pub fn add(&mut self, flow: &Flow<'_>, transits: &Transits<'_>) {
        for flow_path in &transits.0 {
            let path = self.paths.entry((flow_path.from, flow_path.to)).or_default();
            path.add(flow_path);
            let traffic = Traffic::of(flow, flow_path.packets[0].sent);
            path.carriers.entry(traffic.carrier).or_default().add(flow, flow_path, &traffic);
        }
    }

    /// Call it after the last flow.
    pub fn settle(&mut self) {
        for path in self.paths.values_mut() {
            path.delays.sort_unstable();
            path.carriers.values_mut().for_each(CarrierTable::settle);
        }
    }

    /// How much longer than usual a packet may have taken on this path.
    pub fn queueing(&self, from: NodeId, to: NodeId) -> Duration {
        self.paths.get(&(from, to)).map_or(Duration::ZERO, |path| path.queueing)
    }

    /// Of all packets whose arrival the far recording would have shown.
    pub fn total(&self, from: NodeId, to: NodeId) -> Count {
        self.paths.get(&(from, to)).map(|path| path.total).unwrap_or_default()
    }
}

impl Path {
    fn add(&mut self, flow_path: &FlowPath<'_>) {
        self.total += flow_path.count();
        self.queueing = self.queueing.max(flow_path.queueing());
        let packets = || flow_path.packets.iter().map(|packet| (packet.sent.event.time, packet));
        self.delays.extend(packets().filter_map(|(time, packet)| Some((time, packet.nanos()?))));
        for (time, packet) in packets().filter(|(_, packet)| packet.is_counted) {
            let count = Count { sent: 1, arrived: packet.has_arrived().into() };
            *self.slices.entry(time.0 / SLICE_NANOS).or_default() += count;
        }
    }
}

impl CarrierTable {
    fn add(&mut self, flow: &Flow<'_>, flow_path: &FlowPath<'_>, traffic: &Traffic) {
        let packets = &flow_path.packets;
        let tally = Tally::of(packets.iter());
        self.all.add(tally);
        for feature in traffic.features() {
            self.by_feature.entry(feature).or_default().add(tally);
        }
        if !flow.fragments.is_empty() {
            let fragments = Tally::of(packets.iter().filter(|packet| packet.sent.packet.is_later_fragment()));
            self.by_feature.entry(Feature::LaterFragment).or_default().add(fragments);
        }
        let time = |packet: &Transit<'_>| packet.sent.event.time;
        self.arrivals.extend(packets.iter().filter(|packet| packet.has_arrived()).map(time));
        self.lost_by_chance +=
            flow_path.by_ip_ids.map_or_else(|| lost_by_chance(packets), |count| count.lost().min(1));
        let sizes = packets.iter().filter(|packet| packet.has_arrived()).map(|packet| packet.size);
        self.largest_arrived = sizes.fold(self.largest_arrived, u32::max);
        if tally.lost == 0 {
            return;
        }
        self.lost_sizes.extend(packets.iter().filter(|packet| packet.is_lost()).map(|packet| packet.size));
        let after_idle =
            LossRun::of(flow, flow_path).idle.map_or(0, |_| flow_path.since_last_arrival().len());
        self.losses
            .extend(packets[..packets.len() - after_idle].iter().filter(|packet| packet.is_lost()).map(time));
    }

    fn settle(&mut self) {
        self.arrivals.sort_unstable();
        self.losses.sort_unstable();
        self.lost_sizes.sort_unstable();
        for (feature, &tally) in self.by_feature.iter().filter(|(_, tally)| tally.arrived > 0) {
            self.partial_loss.entry(std::mem::discriminant(feature)).or_default().add(tally);
        }
    }
}

/// A packet's loss is explained by its size, its being a later fragment, its tunnel source port or its time, unless
/// packets of its flow got through that were the same in each of those.
fn lost_by_chance(packets: &[Transit<'_>]) -> u64 {
    let source_port = |packet: &Transit<'_>| packet.sent.outermost().sport;
    let port_passes = |lost: &Transit<'_>| {
        packets.iter().any(|it| it.has_arrived() && source_port(it) == source_port(lost))
    };
    let (mut largest_later, mut count) = ([0; 2], 0);
    for packet in packets.iter().rev() {
        let largest = &mut largest_later[usize::from(packet.sent.packet.is_later_fragment())];
        if packet.has_arrived() {
            *largest = packet.size.max(*largest);
        } else if packet.is_lost() && packet.size <= *largest && port_passes(packet) {
            count += 1;
        }
    }
    count
}
