//! A snapshot's dumps as one ruleset. What could not be read or parsed becomes a gap, which makes replay unsure.

use super::model::Gap;
use super::{Family, Ruleset};
use crate::recording::Firewall;

impl Ruleset {
    pub fn from_firewall(firewall: &Firewall) -> Self {
        let unparsed =
            firewall.dumps.iter().map(|dump| format!("the {:?} rules are not parsed", dump.source));
        let unread = firewall.unread.iter().map(|(_, why)| why.clone());
        Self {
            gaps: unparsed.chain(unread).map(|why| Gap::new(Family::Inet, why)).collect(),
            ..Self::default()
        }
    }
}
