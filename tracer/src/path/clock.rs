//! How the nodes' clocks stand to each other, learned from packets that two of them saw.

use foldhash::HashMap;

use super::leg::Fingerprint;
use super::{Flow, Leg, NodeId};
use crate::recording::Time;

const SAMPLES: usize = 9;

/// For each pair, lower id first: the second's time less the first's, once for each flow looked at.
#[derive(Default)]
pub struct Clocks(HashMap<(NodeId, NodeId), Vec<i128>>);

impl Clocks {
    /// Whether these legs could teach anything.
    pub fn wants(&self, legs: &[(NodeId, &Leg)]) -> bool {
        let wanted =
            |a: NodeId, b: NodeId| a < b && self.0.get(&(a, b)).is_none_or(|known| known.len() < SAMPLES);
        legs.iter().any(|a| legs.iter().any(|b| wanted(a.0, b.0)))
    }

    pub fn learn(&mut self, flow: &Flow<'_>) {
        // For each packet and node: when it was first seen, and whether a twin came later.
        let mut seen: HashMap<(Fingerprint, NodeId), (Time, bool)> = HashMap::default();
        for step in flow.steps.iter().filter(|step| step.packet.error().is_none()) {
            let (first, repeated) =
                seen.entry((Fingerprint::of(&step.packet), step.node)).or_insert((step.event.time, false));
            *repeated |= step.event.time.since(*first).as_millis() > 100;
        }
        let nodes = flow.nodes();
        for (&a, &b) in nodes.iter().flat_map(|a| nodes.iter().filter(move |b| a < *b).map(move |b| (a, b))) {
            let mut offsets: Vec<(bool, i128)> = seen
                .iter()
                .filter(|((_, node), _)| *node == a)
                .filter_map(|(&(packet, _), &(here, twin_here))| {
                    let &(there, twin_there) = seen.get(&(packet, b))?;
                    Some((twin_here || twin_there, i128::from(there.0) - i128::from(here.0)))
                })
                .collect();
            if offsets.iter().any(|&(has_twin, _)| !has_twin) {
                offsets.retain(|&(has_twin, _)| !has_twin);
            }
            offsets.sort_unstable();
            if let Some(&(_, median)) = offsets.get(offsets.len() / 2) {
                let samples = self.0.entry((a, b)).or_default();
                samples.insert(samples.partition_point(|&sample| sample < median), median);
            }
        }
    }

    /// Whether the two recordings have a packet in common.
    pub fn are_linked(&self, a: NodeId, b: NodeId) -> bool {
        self.0.contains_key(&(a.min(b), a.max(b)))
    }

    /// What `to`'s clock read at this time of `from`'s, to within the network's delay. It is negative where
    /// `to` had not begun. None where the two recordings have no packet in common.
    pub fn translate(&self, time: Time, from: NodeId, to: NodeId) -> Option<i128> {
        if from == to {
            return Some(time.0.into());
        }
        let samples = self.0.get(&(from.min(to), from.max(to)))?;
        let offset = samples.get(samples.len() / 2)?;
        Some(i128::from(time.0) + if from < to { *offset } else { -offset })
    }
}
