//! From flows to verdicts: what happened to each flow, why, and what to change.
//!
//! `transit` pairs the packets between nodes, and `paths` counts them over all flows. `progress` finds the packet that failed, `causes` say why, and `judge` makes a verdict of both. [`analyse`]
//! does that for whole recordings and [`Live`] for a running trace.

mod analysis;
mod captured;
mod case;
mod causes;
pub mod check;
mod comparison;
mod context;
mod crossing;
mod describe;
mod explain;
mod judge;
mod limits;
mod live;
mod paths;
mod progress;
mod report;
mod rulesets;
mod steering;
mod timing;
mod transit;
mod trial;
mod verdict;
pub mod words;

pub use crate::cause::Cause;
pub use analysis::analyse;
pub(crate) use analysis::tell_namesakes_apart;
pub use causes::{conntrack_full, forwarding, rp_filter};
pub use comparison::{Comparison, FlowComparer, HeaderFields, VerdictKey};
pub use explain::{Explanation, Question, explain};
pub use limits::{LimitMonitor, LimitResult, Limits};
pub use live::{Live, Settled, WantedSnapshots};
pub use paths::{PathReport, PathSlice};
pub use report::{FlowReport, HopEvent, HopReport, HopTunnel, NodeReport, Party, Report};
pub use steering::{Edge, RuleOwner, Steering, SteeringKind};
pub use timing::{NodeTime, Timing};
pub use trial::OneNode;
pub use verdict::{Degraded, Evidence, KernelWords, Outcome, Remark, Verdict};
