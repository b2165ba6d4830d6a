//! One direction between two nodes: when each packet is due, if at all, and the count of it.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Conditions, Packet};

/// Packets that went one way, after segmentation. Those that are neither delivered nor lost are still on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    pub taken: u64,
    /// Without the duplicates and the middlebox's resets.
    pub delivered: u64,
    /// By chance, by a filter, by a full queue or by the middlebox.
    pub lost: u64,
    pub duplicated: u64,
    /// Delivered after a packet that was taken later.
    pub reordered: u64,
    /// Sent this way by the middlebox.
    pub resets: u64,
    /// The time that the delivered packets really spent on the wire, added up.
    pub delay: Duration,
    pub max_delay: Duration,
}

impl Counts {
    pub fn mean_delay(&self) -> Duration {
        self.delay.div_f64(self.delivered.max(1) as f64)
    }

    /// The share of the packets that was lost.
    pub fn loss(&self) -> f64 {
        self.lost as f64 / self.taken.max(1) as f64
    }
}

pub(super) struct Lane {
    pub counts: Counts,
    conditions: Conditions,
    rng: StdRng,
    /// Packets since the conditions were set.
    packets: u64,
    /// When the rate limit's queue will be empty.
    busy_until: Instant,
    last_due: Instant,
    latest_delivered: u64,
}

impl Lane {
    pub fn new() -> Self {
        Self {
            counts: Counts::default(),
            conditions: Conditions::default(),
            rng: StdRng::seed_from_u64(0),
            packets: 0,
            busy_until: Instant::now(),
            last_due: Instant::now(),
            latest_delivered: 0,
        }
    }

    pub fn seed(&mut self, seed: u64, lane: u64) {
        self.rng = StdRng::seed_from_u64(seed ^ lane.rotate_right(16));
    }

    pub fn set(&mut self, conditions: Conditions) {
        (self.conditions, self.packets) = (conditions, 0);
    }

    /// Counts and numbers a packet, and says whether it gets past the filters and the random loss.
    pub fn take(&mut self, packet: &mut Packet) -> bool {
        self.counts.taken += 1;
        self.packets += 1;
        packet.number = self.packets;
        !self.happens(self.conditions.loss) && !self.conditions.filters.iter().any(|drops| drops(packet))
    }

    /// When a packet that came `now` arrives, or `None` if the queue is full.
    pub fn schedule(&mut self, length: usize, now: Instant) -> Option<Instant> {
        let mut sent = now;
        if let Some(rate) = self.conditions.rate {
            if self.busy_until > now + rate.time_to_send(rate.queue_bytes) {
                return None;
            }
            self.busy_until = self.busy_until.max(now) + rate.time_to_send(length);
            sent = self.busy_until;
        }
        let mut due = self.arrival(sent);
        if !self.conditions.jitter.is_zero() {
            due += self.conditions.jitter.mul_f64(self.rng.random());
        }
        self.last_due = self.last_due.max(due);
        let held_back = self.happens(self.conditions.reorder);
        Some(if held_back { self.last_due + self.conditions.reorder_delay } else { self.last_due })
    }

    pub fn arrival(&self, sent: Instant) -> Instant {
        sent + self.conditions.delay
    }

    pub fn duplicates(&mut self) -> bool {
        self.happens(self.conditions.duplicate)
    }

    /// `order` grows with each packet that the wire takes.
    pub fn delivered(&mut self, order: u64, delay: Duration) {
        self.counts.delivered += 1;
        self.counts.delay += delay;
        self.counts.max_delay = self.counts.max_delay.max(delay);
        self.counts.reordered += u64::from(order < self.latest_delivered);
        self.latest_delivered = self.latest_delivered.max(order);
    }

    fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.random::<f64>() < probability
    }
}
