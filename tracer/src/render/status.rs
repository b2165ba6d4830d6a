//! How good a result is, which decides its symbol and its colour in every format.

use podpath_analysis::diagnose::check::Grade;
use podpath_analysis::diagnose::{Outcome, Verdict};

use super::Tone;

/// Ordered from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Status {
    Failed,
    Unknown,
    /// Delivered, but with loss or delay.
    Degraded,
    Healthy,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Failed, Self::Unknown, Self::Degraded, Self::Healthy];

    pub fn of(verdict: &Verdict) -> Self {
        match verdict.outcome {
            Outcome::Delivered if verdict.degraded.is_some() => Self::Degraded,
            Outcome::Delivered => Self::Healthy,
            Outcome::Unknown => Self::Unknown,
            _ => Self::Failed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Unknown => "unknown",
            Self::Degraded => "degraded",
            Self::Healthy => "delivered",
        }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Failed => "✗",
            Self::Unknown => "?",
            Self::Degraded => "!",
            Self::Healthy => "✓",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            Self::Failed => Tone::Bad,
            Self::Unknown | Self::Degraded => Tone::Unsure,
            Self::Healthy => Tone::Good,
        }
    }
}

impl From<Grade> for Status {
    fn from(grade: Grade) -> Self {
        match grade {
            Grade::Failed => Self::Failed,
            Grade::Inconclusive => Self::Unknown,
            Grade::Passed => Self::Healthy,
        }
    }
}
