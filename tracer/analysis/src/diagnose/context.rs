//! All that a verdict may draw on besides its own flow: the recorded nodes, their clocks and rules, and the
//! cluster's objects.

use std::cell::Cell;
use std::net::IpAddr;

use super::paths::PathTable;
use super::rulesets::Rulesets;
use super::trial::Trials;
use crate::kubernetes::Objects;
use crate::path::{Clocks, NodeId, Place, RecordedNode};
use podpath_recording::{Snapshot, Time};

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub nodes: &'a [RecordedNode],
    pub clocks: &'a Clocks,
    pub objects: &'a Objects,
    pub rulesets: &'a Rulesets,
    pub trials: &'a Trials,
    pub(super) paths: &'a PathTable,
    /// Set once a verdict has drawn on `paths`.
    pub(super) needs_paths: &'a Cell<bool>,
}

/// A time by one node's clock.
#[derive(Clone, Copy, Debug)]
pub struct Moment(pub NodeId, pub Time);

/// A node as it was at some moment.
#[derive(Clone, Copy)]
pub struct NodeAt<'a> {
    pub id: NodeId,
    pub node: &'a RecordedNode,
    /// That moment by this node's clock.
    pub time: Time,
}

impl<'a> NodeAt<'a> {
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// Of a node with several recordings, the one that ran nearest to the moment comes first.
    pub fn distance(&self) -> std::time::Duration {
        self.node.header.ready.since(self.time).max(self.time.since(self.node.until))
    }

    /// The node's own namespace.
    pub fn state(&self) -> Option<&'a Snapshot> {
        self.node.at(self.node.netns, self.time)
    }
}

impl<'a> Context<'a> {
    pub fn paths(&self) -> &'a PathTable {
        self.needs_paths.set(true);
        self.paths
    }

    /// A recording's time at this moment, going by the nodes' wall clocks. It is negative before its start.
    pub fn wall_offset(&self, Moment(from, time): Moment, to: NodeId) -> i128 {
        self.nodes[from.0].wall(time).duration_since(self.nodes[to.0].header.started).as_nanos()
    }

    /// One recording at this moment; where no packets link the clocks, by wall time.
    pub fn at(&self, id: NodeId, moment: Moment) -> NodeAt<'a> {
        let nanos =
            self.clocks.translate(moment.1, moment.0, id).unwrap_or_else(|| self.wall_offset(moment, id));
        NodeAt { id, node: &self.nodes[id.0], time: Time(u64::try_from(nanos.max(0)).unwrap_or(u64::MAX)) }
    }

    pub fn all(&self, moment: Moment) -> impl Iterator<Item = NodeAt<'a>> + Clone + use<'a> {
        let context = *self;
        (0..self.nodes.len()).map(move |index| context.at(NodeId(index), moment))
    }

    /// The one recorded node that has this address, its own or a pod's. Of several recordings of that node, the
    /// one that covers the moment.
    pub fn owner(&self, address: IpAddr, moment: Moment) -> Option<(NodeAt<'a>, Place)> {
        let claims = self.all(moment).filter_map(|at| Some((at, at.node.place(address, at.time)?)));
        let mut claims: Vec<_> = claims.collect();
        claims.sort_by_key(|(at, place)| (*place, at.distance()));
        let &(best, place) = claims.first()?;
        // An address that every node has, such as a Service's under IPVS, is nobody's.
        claims
            .iter()
            .all(|(other, theirs)| *theirs != place || other.name() == best.name())
            .then_some((best, place))
    }

    /// The name of the node that has this address, recorded or not.
    pub fn node_name(&self, address: IpAddr, moment: Moment) -> Option<String> {
        let recorded = self.owner(address, moment).map(|(at, _)| at.name().to_owned());
        let listed = || self.objects.node_at(address).or_else(|| self.objects.node_of_pod_address(address));
        recorded.or_else(|| listed().map(str::to_owned))
    }

    /// An address, with its node's name where that is known.
    pub fn label(&self, address: IpAddr, moment: Moment) -> String {
        match self.node_name(address, moment) {
            Some(name) => format!("{name} ({address})"),
            None => address.to_string(),
        }
    }
}
