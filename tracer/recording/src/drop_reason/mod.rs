//! What each of the kernel's drop reasons means, and whether it is a fault.

mod table;

use std::collections::HashMap;
use std::sync::LazyLock;

/// One value of the kernel's `enum skb_drop_reason` or `enum qdisc_drop_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DropReason {
    /// Without `SKB_DROP_REASON_`.
    pub name: &'static str,
    /// A clause about the packet, as in `its IP header is malformed`.
    pub meaning: &'static str,
    pub severity: Severity,
    /// What to check or change.
    pub advice: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Nothing is lost that anyone waits for.
    Harmless,
    /// TCP ignores such a segment now and then in healthy traffic. It is a fault if no retransmission fares better.
    Ignored,
    Fault,
}

impl DropReason {
    pub fn named(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<&str, &DropReason>> =
            LazyLock::new(|| table::REASONS.iter().map(|reason| (reason.name, reason)).collect());
        BY_NAME.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_has_one_entry_that_fits_in_a_sentence() {
        for reason in table::REASONS {
            assert_eq!(DropReason::named(reason.name), Some(reason));
            assert!(
                !reason.meaning.ends_with('.') && reason.advice.is_none_or(|it| it.ends_with('.')),
                "{reason:?}"
            );
        }
    }
}
