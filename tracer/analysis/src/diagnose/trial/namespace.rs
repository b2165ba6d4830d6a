//! The model of one network namespace, with a fix's changes applied.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::{End, Stop, may_open};
use crate::diagnose::{Cause, Evidence};
use crate::kubernetes::Objects;
use crate::path::Direction;
use crate::policy::{self, DropContext, NodeAddress};
use crate::{Change, Finding, Location};
use podpath_netfilter::{Decision, Ending, Query, Ruleset, Tracking};
use podpath_recording::{CtState, Route, Snapshot, Tuple};

/// Addresses that are reserved for documentation, so no real rule is meant for them.
const STRANGER_V4: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 77);
const STRANGER_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 0x77);

pub struct Namespace<'a> {
    pub location: Location,
    /// Saved rules may come without it.
    pub state: Option<Cow<'a, Snapshot>>,
    original: &'a Ruleset,
    edited: Option<Ruleset>,
    may_open: bool,
    /// The changes decide anew where connections are translated to.
    pub edits_nat: bool,
}

/// What a finding about a rule draws on, besides the rules.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub objects: &'a Objects,
    pub owner: &'a dyn Fn(IpAddr) -> Option<NodeAddress>,
    pub client: Tuple,
    pub direction: Direction,
    pub is_tunnel: bool,
}

impl<'a> Namespace<'a> {
    /// None if a change does not fit the rules, or needs a state that is not known.
    pub fn new(
        location: Location,
        rules: &'a Ruleset,
        state: Option<&'a Snapshot>,
        changes: &[&Change],
    ) -> Option<Self> {
        let (mut edits, mut changed) = (Vec::new(), None);
        for change in changes {
            match change {
                Change::Rule(edit) => edits.push(edit),
                _ => {
                    let state = state?;
                    apply(changed.get_or_insert_with(|| without_dumps(state)), change);
                }
            }
        }
        Some(Self {
            location,
            state: changed.map(Cow::Owned).or(state.map(Cow::Borrowed)),
            original: rules,
            may_open: changes.iter().any(|change| may_open(change)),
            edits_nat: edits.iter().any(|edit| edit.table.contains("nat") || edit.chain.contains("nat")),
            edited: if edits.is_empty() { None } else { Some(rules.edited(edits)?) },
        })
    }

    pub fn rules(&self) -> &Ruleset {
        self.edited.as_ref().unwrap_or(self.original)
    }

    /// The ending with which the rules accept the packet.
    pub fn filter(&self, query: &Query<'_>, around: Surroundings<'_>) -> Result<Ending, End> {
        let replay = self.rules().replay(&Query { host: self.state.as_deref(), ..*query });
        let may_discard = replay.endings.iter().filter(|ending| ending.result.discards());
        let unsure = End::Unsure(may_discard.filter_map(|ending| ending.rule.clone()).collect());
        let is_sure = replay.result != Decision::Unknown || replay.endings.len() == 1;
        let Some(ending) = replay.endings.into_iter().next().filter(|_| is_sure) else { return Err(unsure) };
        if ending.result == Decision::Accept {
            return Ok(ending);
        }
        let finding = match (&ending.rule, ending.note_and_conditions().0) {
            (Some(_), _) => self.explain(&ending, query.tracking, around),
            (None, Some(note)) if ending.result.discards() || self.lacks_route(&ending) => {
                let advice = format!("Add a route to {}.", ending.packet.tuple.dst);
                Some(Finding::new(Cause::NoRoute, Evidence::Replayed, note).fix_advice(advice))
            }
            (None, _) => None,
        };
        Err(finding.map_or(unsure, |finding| self.blocked(around.direction, ending.packet.tuple, finding)))
    }

    pub fn blocked(&self, direction: Direction, tuple: Tuple, finding: Finding) -> End {
        End::Blocked(Box::new(Stop { location: self.location.clone(), direction, tuple, finding }))
    }

    /// Whether the same packet from an unrelated address gets through only because of the changes.
    pub fn admits_stranger(&self, query: &Query<'_>) -> bool {
        if !self.may_open {
            return false;
        }
        let src = if query.tuple.src.is_ipv6() { STRANGER_V6.into() } else { STRANGER_V4.into() };
        let (tuple, tracking) = (Tuple { src, ..query.tuple }, Tracking::State(CtState::New));
        let stranger = Query { tuple, tracking, host: self.state.as_deref(), ..*query };
        let is_filtered = |ending: &Ending| {
            ending
                .rule
                .as_ref()
                .is_some_and(|rule| ending.result.discards() && !self.was_steered(ending, rule))
        };
        self.original.replay(&stranger).endings.iter().all(is_filtered)
            && self.rules().replay(&stranger).result == Decision::Accept
    }

    /// A packet that a wrong mark or translation led to its drop was never meant to be blocked.
    fn was_steered(&self, ending: &Ending, dropping: &podpath_netfilter::RuleRef) -> bool {
        use podpath_netfilter::Action::{Dnat, Mark, Notrack, Snat};
        let steering =
            ending.steps.iter().filter(|step| matches!(step.action, Mark(_) | Dnat(_) | Snat(_) | Notrack));
        self.rules().has(dropping) && steering.into_iter().any(|step| !self.rules().has(&step.rule))
    }

    fn lacks_route(&self, ending: &Ending) -> bool {
        let query = podpath_recording::RouteQuery::to(ending.packet.tuple.dst);
        self.state.as_ref().is_some_and(|state| state.route(&query) == podpath_recording::Routed::NoRoute)
    }

    fn explain(&self, ending: &Ending, tracking: Tracking, around: Surroundings<'_>) -> Option<Finding> {
        let mut finding = policy::explain_drop(&DropContext {
            node: self.location.node_name(),
            host: self.state.as_deref(),
            in_pod: if let Location::Pod { address, .. } = self.location { Some(address) } else { None },
            client: Some(around.client),
            is_tunnel: around.is_tunnel,
            is_reply: around.direction == Direction::Reply,
            tracking,
            owner: around.owner,
            ..DropContext::new(self.rules(), ending, around.objects)
        })?;
        finding.rules.culprit = Some(ending.clone());
        Some(finding)
    }
}

/// The dumps may take megabytes, and the model has them parsed.
fn without_dumps(state: &Snapshot) -> Snapshot {
    Snapshot {
        netns: state.netns,
        host_device: state.host_device,
        sections: state.sections.clone(),
        links: state.links.clone(),
        addresses: state.addresses.clone(),
        routes: state.routes.clone(),
        routing_rules: state.routing_rules.clone(),
        sysctls: state.sysctls.clone(),
        neighbours: state.neighbours.clone(),
        fdb: state.fdb.clone(),
        virtual_servers: state.virtual_servers.clone(),
        ..Snapshot::default()
    }
}

fn apply(state: &mut Snapshot, change: &Change) {
    match change {
        Change::Rule(_) => {}
        Change::SetSysctl { name, value } => {
            // The kernel copies this one to every device.
            if name == "net.ipv4.ip_forward" {
                let is_copy = |key: &str| key.starts_with("net.ipv4.conf.") && key.ends_with(".forwarding");
                let copies = state.sysctls.iter_mut().filter(|(key, _)| is_copy(key));
                copies.for_each(|(_, old)| *old = value.to_string());
            }
            state.sysctls.insert(name.clone(), value.to_string());
        }
        Change::AddRoute(route) => {
            let key = |route: &Route| (route.table, route.destination, route.metric);
            state.routes.retain(|old| key(old) != key(route));
            state.routes.push(route.clone());
        }
        Change::DeleteRoute(route) => state.routes.retain(|old| old != route),
        Change::AddRoutingRule(rule) => state.routing_rules.push(rule.clone()),
        Change::DeleteRoutingRule(rule) => state.routing_rules.retain(|old| old != rule),
        Change::SetMtu { device, mtu } => {
            state.links.iter_mut().filter(|link| link.name == *device).for_each(|link| link.mtu = *mtu);
        }
        Change::SetNeighbour(entry) => {
            state.neighbours.retain(|old| (old.device, old.address) != (entry.device, entry.address));
            state.neighbours.push(entry.clone());
        }
        Change::SetFdbEntry(entry) => {
            state.fdb.retain(|old| (old.device, &old.mac) != (entry.device, &entry.mac));
            state.fdb.push(entry.clone());
        }
    }
}
