//! All that touches the running kernel: the probes, their ring, and the snapshots.

pub mod snapshot;
