//! All that touches the running kernel: the probes, their ring, and the snapshots. Linux only.

mod clock;
pub mod heap;
pub mod probes;
pub mod scheduler;
pub mod snapshot;

pub use clock::Clock;
