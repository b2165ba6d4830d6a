//! What holds the probes on their tracepoints. Any thread can let go of it, whatever the ring's reader is doing.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use crate::Clock;
use podpath_recording::Time;

/// One of aya's links, which detaches its probe when it is dropped.
pub(super) type Link = Box<dyn Send>;

#[derive(Clone, Default)]
pub struct Links {
    held: Arc<Mutex<Vec<Link>>>,
    detached_at: Arc<OnceLock<Time>>,
}

impl Links {
    pub(super) fn hold(&self, links: Vec<Link>) {
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        if self.detached_at().is_none() {
            held.extend(links);
        }
    }

    /// Gives the time of the first call. What is in the ring can still be drained.
    pub fn detach(&self, clock: Clock) -> Time {
        let time = *self.detached_at.get_or_init(|| clock.now());
        self.held.lock().unwrap_or_else(PoisonError::into_inner).clear();
        time
    }

    pub fn detached_at(&self) -> Option<Time> {
        self.detached_at.get().copied()
    }
}
