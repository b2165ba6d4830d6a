//! What sent a packet where it went: the rules that translated, marked or untracked it, and the routing that chose
//! its device. [`annotate`] lists them in a verdict, and [`blame`] finds the failures that one of them caused.

mod blame;
mod edge;
mod list;
mod owner;
mod passage;
mod peers;
mod routing;

use std::net::IpAddr;

use serde::Serialize;

pub(super) use self::blame::blame;
pub use self::edge::Edge;
pub(super) use self::list::{SteeringCache, annotate};
pub use self::owner::RuleOwner;
pub(super) use self::peers::{Peer, next_node, peer};
pub(super) use self::routing::rule_text as routing_rule_text;
use crate::path::Direction;
use podpath_netfilter::RuleRef;
use podpath_recording::Mark;

/// One thing that steered a packet. Serialises as the JSON that scripts read.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Steering {
    pub what: SteeringKind,
    pub node: String,
    /// Where it happened inside a pod: that pod's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<IpAddr>,
    pub direction: Direction,
    /// One sentence that stands alone.
    pub summary: String,
    /// Absent for a route, and where no rule is known to have done it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<RuleRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<RuleOwner>,
    /// The address that NAT gave the packet, and for a destination the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// The bits that were set, or those that selected the routing rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mark: Option<Mark>,
    /// As `ip rule` prints it. Absent for one of the kernel's own three.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing_rule: Option<String>,
    /// As `ip route` prints it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub route: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SteeringKind {
    Dnat,
    Snat,
    Mark,
    Notrack,
    Route,
}

impl Steering {
    /// Whether it is what every cluster does: a Service's translation, a pod's masquerade, a route of the main table.
    pub fn is_routine(&self) -> bool {
        match (self.what, self.owner) {
            (SteeringKind::Route, _) => self.routing_rule.is_none(),
            (SteeringKind::Snat, Some(RuleOwner::Calico | RuleOwner::Flannel)) => true,
            (_, owner) => owner == Some(RuleOwner::KubeProxy),
        }
    }
}
