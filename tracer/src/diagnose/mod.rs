//! From flows to verdicts: what happened to each flow, why, and what to change.
//!
//! `progress` finds the packet that failed, `causes` say why, and `judge` makes a verdict of both. [`analyse`]
//! does that for whole recordings and [`Live`] for a running trace.

mod analysis;
mod case;
mod causes;
pub mod check;
mod crossing;
mod describe;
mod explain;
mod finding;
mod judge;
mod live;
mod progress;
mod report;
mod scene;
mod verdict;
pub mod words;

pub use crate::cause::Cause;
pub use analysis::analyse;
pub use causes::{conntrack_full, forwarding, rp_filter};
pub use explain::{Explanation, Question, explain};
pub use live::{Live, Settled};
pub use report::{FlowReport, HopEvent, HopReport, HopTunnel, NodeReport, Party, Report};
pub use verdict::{Evidence, KernelWords, Outcome, Verdict};
pub use words::command;
