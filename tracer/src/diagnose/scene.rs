//! All that a verdict may draw on besides its own flow: the recorded nodes, their clocks and rules, and the
//! cluster's objects.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use crate::netfilter::Ruleset;
use crate::path::{Clocks, Node, NodeId, Place};
use crate::policy::Objects;
use crate::recording::{Snapshot, Time};

/// Parsed rulesets that are kept at once. Flows are judged roughly in order of time, so few are needed.
const KEPT_RULESETS: usize = 8;

#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub nodes: &'a [Node],
    pub clocks: &'a Clocks,
    pub objects: &'a Objects,
    pub rulesets: &'a Rulesets,
}

/// A time by one node's clock.
#[derive(Clone, Copy, Debug)]
pub struct Moment(pub NodeId, pub Time);

/// A node as it was at some moment.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    pub id: NodeId,
    pub node: &'a Node,
    /// That moment by this node's clock.
    pub time: Time,
}

impl<'a> Located<'a> {
    pub fn name(&self) -> &'a str {
        &self.node.name
    }

    /// The node's own namespace.
    pub fn state(&self) -> Option<&'a Snapshot> {
        self.node.at(self.node.netns, self.time)
    }
}

impl<'a> Scene<'a> {
    /// Every recording at this moment; where clocks could not be compared, by wall time.
    pub fn all(&self, Moment(from, time): Moment) -> impl Iterator<Item = Located<'a>> + Clone + use<'a> {
        let Self { nodes, clocks, .. } = *self;
        nodes.iter().enumerate().map(move |(index, node)| {
            let id = NodeId(index);
            let by_wall = || nodes[from.0].wall(time).duration_since(node.header.started).as_nanos();
            let nanos = clocks.translate(time, from, id).unwrap_or_else(by_wall);
            Located { id, node, time: Time(u64::try_from(nanos.max(0)).unwrap_or(u64::MAX)) }
        })
    }

    /// The one recorded node that has this address, its own or a pod's. Of several recordings of that node, the
    /// one that covers the moment.
    pub fn owner(&self, address: IpAddr, moment: Moment) -> Option<(Located<'a>, Place)> {
        let claims = self.all(moment).filter_map(|at| Some((at, at.node.place(address, at.time)?)));
        let mut claims: Vec<_> = claims.collect();
        claims.sort_by_key(|(at, place)| (*place, at.time < at.node.header.ready || at.time > at.node.until));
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

/// Parses each snapshot's rules only when a verdict needs them, and once.
#[derive(Default)]
pub struct Rulesets(RefCell<Vec<(Arc<Snapshot>, Rc<Ruleset>)>>);

impl Rulesets {
    pub fn of(&self, snapshot: &Arc<Snapshot>) -> Option<Rc<Ruleset>> {
        let mut kept = self.0.borrow_mut();
        let entry = match kept.iter().position(|(known, _)| Arc::ptr_eq(known, snapshot)) {
            Some(position) => kept.remove(position),
            None => (snapshot.clone(), Rc::new(Ruleset::from_firewall(snapshot.firewall.as_ref()?))),
        };
        let ruleset = entry.1.clone();
        kept.insert(0, entry);
        kept.truncate(KEPT_RULESETS);
        Some(ruleset)
    }
}
