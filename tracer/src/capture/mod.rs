//! All that touches the running kernel: the probes, their ring, and the snapshots.

mod clock;
mod ending;
mod heap;
mod logger;
mod output;
pub mod probes;
mod selectors;
mod sink;
pub mod snapshot;
mod survey;
mod trace;

use clock::Clock;
pub use ending::Until;
pub use output::Destination;
pub use selectors::Selectors;
pub use trace::{Plan, trace};
