//! Faults that lie before the place where the packet dies: in a rule that marks, translates or untracks it, or in policy
//! routing. And the edge of the cluster, where no trace can follow.

pub(super) mod edge;
pub(super) mod marks;
pub(super) mod policy_routing;
pub(super) mod translation;

use crate::scenario::Scenario;

pub(super) fn all() -> Vec<Scenario> {
    [policy_routing::all(), marks::all(), translation::all(), edge::all()].concat()
}
