//! The names of earlier releases, which programs outside this repository may use.

pub use crate::scenario::TrialResult as Finding;
use crate::scenario::{Flow, Scenario};
pub use crate::timeouts::long_timeout as patience;

impl Flow {
    /// The same as [`fix_on`](Self::fix_on).
    pub fn mended_on(self, node: &str) -> Self {
        self.fix_on(node)
    }
}

impl Scenario {
    /// The same as [`skip_fix`](Self::skip_fix).
    pub fn unmendable(self) -> Self {
        self.skip_fix()
    }
}
