//! `no_route` by policy routing: a routing rule took the packet off the route that leads to its destination, or the
//! rule that would put it on that route is gone.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Suspects, edits};
use crate::diagnose::steering::list::is_before_routing;
use crate::diagnose::steering::owner::RuleOwner;
use crate::diagnose::steering::passage::Passage;
use crate::diagnose::steering::peers::{Peer, peer};
use crate::diagnose::steering::routing::{RouteChoice, has_policy_routing, rule_text};
use crate::diagnose::{Cause, Evidence, words};
use crate::{Finding, Fix, prose};
use podpath_recording::{
    Link, Mark, Route, RouteKind, RouteQuery, Routed, RoutingAction, RoutingRule, Snapshot, TABLE_LOCAL,
    TABLE_MAIN,
};

/// What a packet on the wrong route may die of.
const SYMPTOMS: [Cause; 5] = [Cause::Underlay, Cause::NoRoute, Cause::RpFilter, Cause::Neighbour, Cause::Ttl];
/// Right before the kernel's rule for the main table.
pub const BEFORE_MAIN: u32 = 32765;
pub const FOREIGN_RULES: &str = "systemd-networkd deletes other programs' routing rules unless \
                                 ManageForeignRoutingPolicyRules=no is set.";

pub fn by_routing_rule(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    let is_kept_here = suspects.symptom.is_none() && suspects.case.dropped_for_no_socket().is_some();
    if !suspects.is_one_of_or_unexplained(&SYMPTOMS) && !is_kept_here {
        return None;
    }
    let mut passages = last_hop(suspects).filter(|passage| has_policy_routing(passage));
    passages.find_map(|passage| diversion(suspects, passage))
}

/// The passages on the node where the packet died, and on the one that sent it there.
fn last_hop<'c, 'a>(suspects: &Suspects<'c, 'a>) -> impl Iterator<Item = &'c Passage<'a>> + use<'c, 'a> {
    let nodes = [Some(suspects.case.last.node), suspects.case.sender().map(|sender| sender.id)];
    suspects.passages.iter().filter(move |it| it.exit().is_some() && nodes.contains(&Some(it.first.node)))
}

fn diversion(suspects: &Suspects<'_, '_>, passage: &Passage<'_>) -> Option<Finding> {
    let taken = RouteChoice::of(passage)?;
    let (rule, mark) = (taken.rule?, taken.selecting_mark());
    // Several rules may go by one mark, and the packet should match none of them.
    let others: Vec<RoutingRule> =
        taken.state.routing_rules.iter().filter(|it| *it != rule).cloned().collect();
    let unmarked = RouteQuery { mark: Mark(taken.query.mark.0 & !mark.unwrap_or_default().0), ..taken.query };
    let Routed::By(proper) = taken.state.route_with(&others, &unmarked) else { return None };
    let reason = why_better(suspects, &taken, proper)?;

    let packet = if passage.first.packet.tunnel.is_some() { "the tunnel packet" } else { "it" };
    let did = match (taken.device(), taken.route().map(|route| route.kind)) {
        (Some(device), _) => format!("sends {packet} out of {}", device.name),
        (None, Some(RouteKind::Local)) => format!("delivers {packet} locally"),
        (None, _) => format!("discards {packet}"),
    };
    let by_mark = mark.map(|mark| format!("the mark {mark} selects ")).unwrap_or_default();
    let which = if mark.is_some() { ", which" } else { "" };
    let what = format!(
        "{}, {by_mark}routing rule {}{which} {did} instead of using {}",
        passage.in_or_on(),
        rule.priority,
        device_of(taken.state, proper)?.name
    );
    let setter =
        mark.and_then(|mark| suspects.setter(passage, mark, |write| is_before_routing(&write.by.rule)));
    let lasting = match setter.as_ref().map(|setter| RuleOwner::of(&setter.write.by.rule)) {
        Some(Some(RuleOwner::Calico)) => {
            "To keep Calico's marks out of that rule, take its bits out of Felix's iptablesMarkMask or nftablesMarkMask."
        }
        _ if mark.is_some() => "Two programs may be using the same mark bits: give one of them other bits.",
        _ => {
            "For good, make the program that added the rule or its routes, such as a VPN, leave the cluster's ranges out."
        }
    };
    let finding = Finding::new(Cause::NoRoute, evidence(suspects), what)
        .noting(mark.map(|mark| suspects.origin_of(mark, setter.as_ref())))
        .because(prose::sentence(&taken.in_words()))
        .because(format!("Without that rule, the route is {}. {reason}", words::route(taken.state, proper)));
    Some(finding.fix(overrule(passage, &taken, proper, rule, lasting)))
}

/// A rule ahead of the wrong one, for the destinations of the right route only.
fn overrule(
    passage: &Passage<'_>,
    taken: &RouteChoice<'_>,
    proper: &Route,
    wrong: &RoutingRule,
    lasting: &str,
) -> Fix {
    let (from, to) = match proper.destination.prefix_len() {
        0 if taken.device().is_some() => (taken.query.src.map(IpNet::from), Some(taken.query.dst.into())),
        0 => (None, Some(taken.query.dst.into())),
        _ => (None, Some(proper.destination)),
    };
    // The kernel's rule for local addresses has priority 0, and must stay first.
    let priority = wrong.priority.checked_sub(1).filter(|&priority| priority > 0);
    let edit = priority.map(|priority| edits::add_routing_rule(priority, from, to, proper.table));
    match edits::fix(passage.location(), edit) {
        Some(fix) => {
            fix.with_note(format!("That rule covers only this destination, until a reboot. {lasting}"))
        }
        None => Fix::advice(format!(
            "Keep this traffic out of the routing rule \"{}\". {lasting}",
            rule_text(wrong)
        )),
    }
}

/// A table has the right route, and no rule looks in it.
pub fn by_missing_rule(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    if !suspects.is_one_of_or_unexplained(&SYMPTOMS) {
        return None;
    }
    last_hop(suspects).filter(|passage| unused_routes(passage).next().is_some()).find_map(|passage| {
        let taken = RouteChoice::of(passage).filter(|taken| taken.rule.is_none())?;
        let with_reason = |route| Some((route, why_better(suspects, &taken, route)?));
        let (proper, reason) = unused_routes(passage).find_map(with_reason)?;
        let what = format!(
            "{}, no routing rule selects table {}, which has the route to {}",
            passage.in_or_on(),
            proper.table,
            taken.query.dst
        );
        let (from, to) = match proper.destination.prefix_len() {
            0 => (taken.query.src.map(IpNet::from), None),
            _ => (None, Some(proper.destination)),
        };
        let fix =
            edits::fix(passage.location(), [edits::add_routing_rule(BEFORE_MAIN, from, to, proper.table)])?;
        let finding = Finding::new(Cause::NoRoute, Evidence::Inferred, what)
            .because(prose::sentence(&taken.in_words()))
            .because(format!("The unused route is {}. {reason}", words::route(taken.state, proper)));
        Some(finding.fix(fix.with_note(format!("Restart the program that owns the table. {FOREIGN_RULES}"))))
    })
}

/// The routes to the packet's destination in the tables that no routing rule names.
pub fn unused_routes<'a>(passage: &Passage<'a>) -> impl Iterator<Item = &'a Route> + use<'a> {
    let dst = passage.after.dst;
    passage.state().into_iter().flat_map(move |state| {
        let is_used = move |table: u32| {
            let names =
                |rule: &RoutingRule| rule.ipv6 == dst.is_ipv6() && rule.action == RoutingAction::Table(table);
            [TABLE_MAIN, TABLE_LOCAL].contains(&table)
                || state.routing_rules.is_empty()
                || state.routing_rules.iter().any(names)
        };
        state.routes.iter().filter(move |route| route.destination.contains(&dst) && !is_used(route.table))
    })
}

/// Policy routing is mostly meant. So the other route is the right one only where something proves it.
fn why_better(suspects: &Suspects<'_, '_>, taken: &RouteChoice<'_>, other: &Route) -> Option<String> {
    let (state, case, RouteQuery { src, dst, .. }) = (taken.state, suspects.case, taken.query);
    let device = device_of(state, other)?;
    let (Some(route), Some(wrong)) = (taken.route(), taken.device()) else {
        // A route that discards, in a table of its own, is told best as that route.
        let is_by_rule =
            taken.selecting_mark().is_some() || taken.route().is_some_and(|it| it.kind == RouteKind::Local);
        return is_by_rule.then(|| "It would send the packet on.".to_owned());
    };
    let is_node = |address| peer(&case.context, address, case.moment()) == Peer::Node;
    let mut encrypted_to = wrong.tunnel.iter().flat_map(|tunnel| &tunnel.peers);
    let reaches_a_node = encrypted_to.any(|peer| {
        peer.allowed.iter().any(|net| net.contains(&dst))
            && peer.endpoint.is_some_and(|end| is_node(end.ip()))
    });
    if route.next_hops == other.next_hops || reaches_a_node {
        return None;
    }
    let [ours, theirs] = [other, route].map(|route| route.destination.prefix_len());
    let has_source = |link: &Link| {
        state.addresses.iter().any(|own| own.device == link.index && Some(own.net.addr()) == src)
    };
    let is_overlay =
        device.tunnel.is_some() || device.kind.as_deref() == Some("tun") || device.leads_to_pods(state);
    let is_by_source = taken.rule.is_some_and(|rule| rule.from.is_some_and(|net| net.prefix_len() > 0));
    let gateway = other.next_hops.first()?.gateway;
    if ours >= theirs && has_source(device) && !has_source(wrong) {
        Some(format!(
            "The packet's source, {}, is the address of {}, not of {}.",
            src?, device.name, wrong.name
        ))
    } else if ours > theirs && (is_overlay || gateway.is_some_and(is_node)) {
        Some(format!("It is the more specific route, and leads to {}.", case.label(dst)))
    } else if ours >= theirs
        && gateway.is_none()
        && !is_by_source
        && is_node(dst)
        && !is_on_link(state, wrong, dst)
    {
        Some(format!("{} is on that device's own link.", case.label(dst)))
    } else {
        None
    }
}

fn is_on_link(state: &Snapshot, link: &Link, address: IpAddr) -> bool {
    state.addresses.iter().any(|own| own.device == link.index && own.net.contains(&address))
}

pub fn device_of<'a>(state: &'a Snapshot, route: &'a Route) -> Option<&'a Link> {
    state.link(Routed::By(route).next_hops().first()?.device)
}

fn evidence(suspects: &Suspects<'_, '_>) -> Evidence {
    suspects.symptom.filter(|it| it.cause == Cause::NoRoute).map_or(Evidence::Inferred, |it| it.evidence)
}
