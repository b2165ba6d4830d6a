//! The fault behind a fault, where the nodes disagree with each other or with the objects: `service_rules`,
//! `leftover_rules`, `overlap`, and some of `duplicate_address`, `tunnel` and `no_route`.
//!
//! A conflict replaces what the other causes found only if it lies on this packet's way, and can end it like that.

use std::net::IpAddr;
use std::sync::Arc;

use super::service_rules;
use crate::Finding;
use crate::consistency::{Certainty, Cluster, Conflict, Kind, Member, without_backend};
use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::diagnose::{Cause, Outcome};
use crate::kubernetes::Node;
use crate::path::{Direction, Fate, Step};
use podpath_netfilter::{Decision, Ruleset};
use podpath_recording::{EventKind, RTPROT_KERNEL, Snapshot, TABLE_MAIN};

/// `symptom` is what the other causes found.
pub fn root_cause(case: &Case<'_>, symptom: Option<&Finding>) -> Option<Finding> {
    let cluster = members(case);
    let root = leftover_calico_rules(case, &cluster, symptom)
        .or_else(|| service_rules::find(case, &cluster, symptom))
        .or_else(|| misdirected(case, &cluster, symptom))?;
    Some(behind(case, root, symptom.cloned()))
}

/// The recorded nodes as they were when the packet failed, and the Node objects that it may have been for.
pub fn members<'a>(case: &Case<'a>) -> Cluster<'a> {
    let mut recordings: Vec<NodeAt<'a>> = case.context.all(case.moment()).collect();
    recordings.sort_by_key(|at| (at.name(), at.distance()));
    recordings.dedup_by_key(|at| at.name());
    let dst = case.last.packet.own_tuple().dst;
    let is_its =
        |node: &Node| node.addresses.contains(&dst) || node.pod_ranges.iter().any(|it| it.contains(&dst));
    let states = recordings.iter().filter_map(|at| Some((at.name(), full_state(at)?)));
    Cluster::new(states, case.context.objects, &case.context.rulesets.profiles, is_its)
}

/// Of the full snapshots around the moment, one that has the routes of that moment.
fn full_state<'a>(at: &NodeAt<'a>) -> Option<&'a Arc<Snapshot>> {
    let (node, then) = (at.node, at.state()?);
    let mut around =
        node.full_after(node.netns, at.time).into_iter().chain(node.full_before(node.netns, at.time));
    around.clone().find(|full| full.routes == then.routes).or_else(|| around.next())
}

/// The verdict keeps the place and the manner of the packet's end.
fn behind(case: &Case<'_>, mut root: Finding, symptom: Option<Finding>) -> Finding {
    let Some(symptom) = symptom else {
        let ended_here = (case.trail.fate != Fate::Left).then_some(Outcome::Dropped);
        return Finding { outcome: root.outcome.or(ended_here), ..root };
    };
    // These would name the wrong fault.
    if !matches!(symptom.cause, Cause::Underlay | Cause::PacketLoss | Cause::Firewall | Cause::NoEndpoints) {
        root.why.push(format!("On {}, as a result: {}.", case.node.name, symptom.what.statement()));
    }
    (root.rules.culprit, root.rules.policies) = (symptom.rules.culprit, symptom.rules.policies);
    Finding {
        node: symptom.node,
        outcome: root.outcome.or(symptom.outcome),
        direction: root.direction.or(symptom.direction),
        ..root
    }
}

/// One of Calico's rules dropped the packet, and its rules in another backend would not.
fn leftover_calico_rules(
    case: &Case<'_>,
    cluster: &Cluster<'_>,
    symptom: Option<&Finding>,
) -> Option<Finding> {
    let rule = symptom?.rules.culprit.as_ref()?.rule.as_ref()?;
    let member =
        cluster.member(&case.node.name).filter(|_| rule.chain.contains("cali-") && !case.in_pod())?;
    // The rules that are up to date may deny the flow on purpose.
    let stale = cluster.stale_calico_backend(member);
    let conflict =
        cluster.leftover_calico_rules(member).filter(|_| stale.is_none_or(|it| it == rule.backend))?;
    let others = Ruleset::from_firewall(&without_backend(member.state.firewall.as_ref()?, rule.backend));
    if others.replay(&super::rule::query(case)).result != Decision::Accept {
        return None;
    }
    let accepts = format!("Its rules in {} drop this packet, and the others accept it.", rule.backend);
    Some(Finding { evidence: symptom?.evidence, ..conflict.finding }.because(accepts))
}

/// The packet went the wrong way, or nowhere.
fn misdirected(case: &Case<'_>, cluster: &Cluster<'_>, symptom: Option<&Finding>) -> Option<Finding> {
    let tuple = case.last.packet.own_tuple();
    let here = cluster.member(&case.node.name)?;
    let conflict = match symptom.map(|symptom| symptom.cause) {
        None
        | Some(
            Cause::NoRoute
            | Cause::Neighbour
            | Cause::Ttl
            | Cause::Tunnel
            | Cause::Underlay
            | Cause::PacketLoss
            | Cause::Other,
        ) => {
            // The kernel raises no event for a reply that it can't route, or that waits for its neighbour.
            let is_answer = symptom
                .map_or(case.trail.fate == Fate::Arrived && here.state.is_local(tuple.dst), |it| {
                    it.direction.is_some_and(|its| its != case.direction)
                });
            if is_answer {
                let finding = swallowed(case, cluster, here, tuple.src)?.finding;
                return Some(Finding { direction: Some(case.direction.opposite()), ..finding });
            }
            let is_for_outsider = case.direction == Direction::Reply && request_entered(case);
            (cluster.contested_pod_address(tuple.dst))
                .or_else(|| on_the_way(case, cluster, tuple.dst))
                .or_else(|| cluster.shadowed_host(here, tuple.dst).filter(|_| is_for_outsider))
        }
        Some(Cause::NoListener) => {
            cluster.shared_pod_range(tuple.dst).or_else(|| cluster.shared_address(tuple.dst))
        }
        Some(Cause::RpFilter) => swallowed(case, cluster, here, case.last.outermost().src),
        Some(_) => None,
    }?;
    // The other causes see these in the packet itself.
    let is_seen =
        matches!(conflict.kind, Kind::MissingRoute | Kind::PeerEntry | Kind::TunnelSetting | Kind::TunnelMtu);
    (!is_seen).then_some(conflict.finding)
}

/// The packet came from another machine, and this node takes its sender's address for a local one.
fn swallowed(case: &Case<'_>, cluster: &Cluster<'_>, here: &Member<'_>, src: IpAddr) -> Option<Conflict> {
    case.input().filter(|input| !case.in_pod() && !input.loopback && !input.leads_to_pods(here.state))?;
    let of_node = || {
        let sender = cluster.others(here).find(|other| other.addresses().contains(&src))?;
        let (conflict, certainty) = cluster.shadowed_node(here, sender, src)?;
        (certainty == Certainty::Certain && here.specific_route(src)?.0.protocol == RTPROT_KERNEL)
            .then_some(conflict)
    };
    cluster.contested_pod_address(src).or_else(of_node).or_else(|| cluster.shadowed_host(here, src))
}

/// Whether the flow's request came to this node from another machine.
fn request_entered(case: &Case<'_>) -> bool {
    let mut here = case.flow.sent(Direction::Request).filter(|step| step.node == case.last.node);
    here.next().is_some_and(|step| case.flow.enters(step))
}

fn on_the_way(case: &Case<'_>, cluster: &Cluster<'_>, dst: IpAddr) -> Option<Conflict> {
    let name = |step: &Step| case.flow.node(step.node).name.as_str();
    let first = case.trail.steps().find(|step| step.event.netns == case.flow.node(step.node).netns)?;
    let from = cluster.member(name(first))?;
    let has_reached = |to: &Member<'_>| {
        let mut received = case.trail.steps().filter(|step| step.event.kind == EventKind::Receive);
        to.name != from.name && received.any(|step| name(step) == to.name && step.packet.tunnel.is_none())
    };
    // A routing rule or a bound socket may have chosen the route. That is no overlap.
    let took_plain_route = || {
        let left_by = case.crossing.as_ref().and_then(|crossing| crossing.route);
        from.specific_route(dst)
            .is_some_and(|(it, _)| it.table == TABLE_MAIN && left_by.is_none_or(|taken| it == taken))
    };
    if let Some(to) = cluster.others(from).find(|other| other.addresses().contains(&dst)) {
        if has_reached(to) {
            return None;
        }
        let is_lost = case.trail.fate != Fate::Left || case.never_arrived().is_some_and(|it| it.is_ok());
        let shadowed =
            cluster.shadowed_node(from, to, dst).filter(|(_, it)| *it == Certainty::Certain || is_lost);
        return shadowed
            .map(|(conflict, _)| conflict)
            .filter(|_| took_plain_route())
            .or_else(|| cluster.shared_address(dst))
            .or_else(|| cluster.shared_nic_mac(to));
    }
    let to = cluster.pod_owner(dst);
    if to.is_some_and(has_reached) || case.in_pod() {
        return None;
    }
    // A request that came without a tunnel shows that the nodes need none.
    let needs_no_tunnel = || {
        let mut request = case.flow.sent(Direction::Request);
        case.direction == Direction::Reply
            && request_entered(case)
            && request.all(|it| it.packet.tunnel.is_none())
    };
    let conflict = cluster.obstacle(from, to, dst).filter(|conflict| match conflict.kind {
        Kind::Overlap => took_plain_route(),
        Kind::PluginNotRunning => !needs_no_tunnel(),
        _ => true,
    });
    conflict.or_else(|| cluster.shared_nic_mac(to.filter(|to| to.name != from.name)?))
}
