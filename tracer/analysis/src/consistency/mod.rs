//! Compares the nodes with each other and with the objects: what must be unique, what must not overlap, and what must
//! be equal or present on each.
//!
//! Every comparison asks about one node, and one address that it sends to. A verdict asks about its failed packet,
//! and `doctor` about every pair of nodes and every Service.

mod backends;
mod controller;
mod leftovers;
mod member;
mod overlap;
mod pod_routes;
mod profile;
pub mod service_rules;
mod services;
mod tunnel_ends;
mod unique;

use std::net::IpAddr;
use std::sync::Arc;

pub use self::controller::Controller;
pub use self::leftovers::without_backend;
pub use self::member::Member;
pub use self::overlap::{Certainty, move_subnet};
pub use self::profile::{POD_BRIDGES, Profiles, calico_pools};
pub use self::services::{Lag, ServiceView};
pub use self::tunnel_ends::{Encapsulated, replace_fdb_entry};
use crate::Finding;
use crate::diagnose::{Cause, Evidence};
use crate::kubernetes::{Node, Objects};
use podpath_recording::Snapshot;

/// How many nodes or addresses a sentence names.
const MAX_NAMED: usize = 3;

pub struct Cluster<'a> {
    /// The nodes whose state was read, and then those that only the objects describe.
    pub members: Vec<Member<'a>>,
    pub objects: &'a Objects,
}

/// Something that the nodes or the objects disagree about.
pub struct Conflict {
    pub kind: Kind,
    /// The node to change, or one of them.
    pub node: String,
    pub finding: Finding,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    SharedName,
    SharedAddress,
    SharedMac,
    SharedPodRange,
    StaleBridge,
    Overlap,
    /// The nodes use different kinds of tunnel, or one that does not suit their network.
    Backend,
    PluginNotRunning,
    MissingRoute,
    /// A route, neighbour or FDB entry for another node is missing or wrong.
    PeerEntry,
    TunnelSetting,
    TunnelMtu,
    LeftoverRules,
}

impl Conflict {
    fn new(kind: Kind, node: &Member<'_>, finding: Finding) -> Self {
        Self { kind, node: node.name.to_owned(), finding }
    }
}

/// No packet shows it: it follows from the nodes' state.
fn inferred(cause: Cause, what: String) -> Finding {
    Finding::new(cause, Evidence::Inferred, what)
}

impl<'a> Cluster<'a> {
    /// Of the Node objects that belong to none of `states`, those that are `wanted` become members too.
    pub fn new(
        states: impl IntoIterator<Item = (&'a str, &'a Arc<Snapshot>)>,
        objects: &'a Objects,
        profiles: &Profiles,
        wanted: impl Fn(&Node) -> bool,
    ) -> Self {
        let read = |(name, state): (&'a str, &'a Arc<Snapshot>)| {
            Member::read(name, state, profiles.of(state), objects)
        };
        let mut members: Vec<Member<'a>> = states.into_iter().map(read).collect();
        let is_read =
            |node: &Node| members.iter().any(|it| it.object.is_some_and(|own| own.name == node.name));
        let listed: Vec<_> =
            objects.nodes().filter(|node| wanted(node) && !is_read(node)).map(Member::listed).collect();
        members.extend(listed);
        let has_own_ipam = members.iter().any(|member| !member.profile.blocks.is_empty());
        members.iter_mut().for_each(|member| member.assign_ranges(objects, has_own_ipam));
        Self { members, objects }
    }

    pub fn member(&self, name: &str) -> Option<&Member<'a>> {
        self.members.iter().find(|member| member.name == name)
    }

    pub fn others<'s>(&'s self, of: &'s Member<'_>) -> impl Iterator<Item = &'s Member<'a>> + Clone {
        self.members.iter().filter(move |member| member.name != of.name)
    }

    /// Where the tunnel's packets for this next hop should go.
    pub fn endpoint_behind(&self, next_hop: IpAddr) -> Option<IpAddr> {
        let listed = self.objects.tunnel_owner(next_hop);
        let is_owner = |member: &&Member<'_>| {
            member.state.device_of(next_hop).is_some()
                || member.object.is_some_and(|it| Some(&*it.name) == listed)
        };
        self.members.iter().find(is_owner)?.sure_endpoint(next_hop.is_ipv6())
    }

    /// The node that has a pod with this address, or else the range that it is in.
    pub fn pod_owner(&self, address: IpAddr) -> Option<&Member<'a>> {
        let listed = self.objects.pod_at(address).and_then(|pod| pod.node.as_deref());
        let by_pod = |member: &&Member<'_>| listed.is_some() && member.object.map(|it| &*it.name) == listed;
        let by_range = || self.members.iter().find(|member| member.pod_range_of(address).is_some());
        self.members.iter().find(by_pod).or_else(by_range)
    }
}
