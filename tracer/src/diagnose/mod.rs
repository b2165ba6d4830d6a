//! From flows to verdicts: what happened to each flow, why, and what to change.

mod report;
mod verdict;

pub use report::{FlowReport, HopEvent, HopReport, HopTunnel, NodeReport, Party, Report};
pub use verdict::{Cause, Evidence, KernelWords, Outcome, Verdict};
