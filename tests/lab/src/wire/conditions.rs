//! What the wire does to the packets that go one way.

use std::sync::Arc;
use std::time::Duration;

use super::Packet;

type Filter = Arc<dyn Fn(&Packet) -> bool + Send + Sync>;

/// By default every packet passes at once. A share is a probability from 0 to 1.
#[derive(Clone, Default)]
pub struct Conditions {
    pub(super) delay: Duration,
    pub(super) jitter: Duration,
    pub(super) loss: f64,
    pub(super) duplicate: f64,
    pub(super) reorder: f64,
    pub(super) reorder_delay: Duration,
    pub(super) rate: Option<Rate>,
    pub(super) filters: Vec<Filter>,
}

#[derive(Clone, Copy)]
pub(super) struct Rate {
    bits_per_second: u64,
    pub queue_bytes: usize,
}

impl Rate {
    pub fn time_to_send(self, bytes: usize) -> Duration {
        Duration::from_secs_f64(bytes as f64 * 8.0 / self.bits_per_second as f64)
    }
}

impl Conditions {
    /// One way.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Up to this much more delay. Packets keep their order.
    pub fn jitter(self, jitter: Duration) -> Self {
        Self { jitter, ..self }
    }

    pub fn loss(self, share: f64) -> Self {
        Self { loss: share, ..self }
    }

    pub fn duplicate(self, share: f64) -> Self {
        Self { duplicate: share, ..self }
    }

    /// This share is held for longer, so that later packets overtake it.
    pub fn reorder(self, share: f64, extra_delay: Duration) -> Self {
        Self { reorder: share, reorder_delay: extra_delay, ..self }
    }

    /// A packet that finds more than `queue_bytes` waiting is lost.
    pub fn rate(self, bits_per_second: u64, queue_bytes: usize) -> Self {
        Self { rate: Some(Rate { bits_per_second: bits_per_second.max(1), queue_bytes }), ..self }
    }

    /// Loses the packets that match, besides those that earlier calls name.
    pub fn drop_if(mut self, filter: impl Fn(&Packet) -> bool + Send + Sync + 'static) -> Self {
        self.filters.push(Arc::new(filter));
        self
    }
}
