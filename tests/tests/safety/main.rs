//! podpath as a guest on a production node: what it leaves, what it records, which rights it needs, and how it
//! ends when something goes wrong around it.

mod bad_input;
mod capabilities;
mod ending;
mod failures;
mod hosts;
mod privacy;
mod slow_tools;
mod untouched;

use anyhow::Result;
use podpath_lab::{Podpath, Trace};
use podpath_tests::pair::Pair;

/// Traces the pod ranges on `b`, with verdicts as JSON.
fn trace_b(podpath: &Podpath, pair: &Pair, args: &[&str]) -> Result<Trace> {
    podpath.trace(pair.lab.at("b")?, &[&["--node-name", "b", "-o", "json"], args].concat())
}
