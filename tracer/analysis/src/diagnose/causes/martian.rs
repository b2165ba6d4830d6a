//! `martian`: routing refuses an address that no packet from outside may have, such as the host's own as the source.
//! Only IPv4 has these checks.

use std::net::IpAddr;

use super::other;
use crate::diagnose::case::Case;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Step, leaves};
use crate::{Change, Command, Finding, Fix};
use podpath_recording::{Link, Proto, RouteKind, Snapshot, TABLE_LOCAL, device_sysctl};

const REASONS: [&str; 4] = ["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE", "IP_INVALID_DEST", "IP_LOCALNET"];
/// Where a received packet is routed.
pub const ROUTING: &[&str] =
    &["ip_rcv_finish", "ip_rcv", "ip_sublist_rcv", "ip_list_rcv", "br_nf_pre_routing_finish"];
/// In IPVS mode, kube-proxy and kube-router put the Services' addresses on these.
const IPVS_DEVICES: [&str; 2] = ["kube-ipvs0", "kube-dummy-if"];

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let Some(evidence) = case.dropped_by(&REASONS, ROUTING) else { return broadcast_destination(case) };
    let is_unrouted = case.last.outermost().src.is_ipv4() && case.last.event.route_device.is_none();
    let by_state = case.input().filter(|input| is_unrouted && !input.loopback).and_then(|input| {
        (loopback_address(case, input, evidence))
            .or_else(|| own_source(case, input, evidence))
            .or_else(|| broadcast(case, "source", case.last.outermost().src, evidence))
    });
    by_state.or_else(|| Some(other::by_reason(Cause::Martian, evidence, case.site?.explained()?)))
}

/// Either the device's setting or that of `all` turns these on.
fn is_on(case: &Case<'_>, input: &Link, setting: &str) -> bool {
    let on = |state: &Snapshot, device| state.sysctl(&device_sysctl(false, device, setting)) > Some(0);
    case.full_states().next().is_some_and(|state| on(state, "all") || on(state, &input.name))
}

fn loopback_address(case: &Case<'_>, input: &Link, evidence: Evidence) -> Option<Finding> {
    let tuple = case.last.outermost();
    let address = [tuple.dst, tuple.src].into_iter().find(IpAddr::is_loopback)?;
    if is_on(case, input, "route_localnet") {
        return None;
    }
    let what = format!("it has the loopback address {address}, and arrived on {}", input.name);
    let finding = Finding::new(Cause::Martian, evidence, what);
    let arrived_for = case.entered()?.outermost().dst;
    if address != tuple.dst || arrived_for == address {
        return Some(finding.fix_advice(format!(
            "Make the sender use another address than {address}, or masquerade its packets."
        )));
    }
    let sysctl = device_sysctl(false, &input.name, "route_localnet");
    let allow = case.fix_here(["sysctl", "-w", &format!("{sysctl}=1")]).making(Change::sysctl(&sysctl, 1));
    Some(finding.because(format!("A NAT rule changed its destination from {arrived_for} to {address}, and {sysctl} is 0.")).fix(
        allow.with_note(format!(
            "Hosts on {} can then reach every port on {address}, unless a rule stops them. It is safer to translate to another address, and to listen there.",
            input.name
        )),
    ))
}

fn own_source(case: &Case<'_>, input: &Link, evidence: Evidence) -> Option<Finding> {
    let source = case.last.outermost().src;
    let state = case.states().find(|state| state.is_local(source))?;
    if is_on(case, input, "accept_local") {
        return None;
    }
    let host = if case.in_pod() { "the pod" } else { &case.node.name };
    if let Some(left) = own_departure(case) {
        return Some(came_back(case, left, evidence));
    }
    let first = case.trail.first();
    if case.in_pod() && (first.node, first.event.netns) == (case.last.node, case.last.event.netns) {
        return Some(calls_itself(case, evidence));
    }
    let what = format!("its source, {source}, is also an address of {host}");
    let finding = Finding::new(Cause::Martian, evidence, what);
    let refusal = format!("and the kernel accepts no packet on {} from an address of its own.", input.name);
    Some(match state.device_of(source) {
        Some(link) if input.leads_to_pods(state) => {
            let sysctl = device_sysctl(false, &input.name, "accept_local");
            let advice = "If the pod is meant to send from that address, as with direct server return, accept local sources from it.";
            finding.because(format!("A pod sent it. {} has that address too, {refusal}", link.name)).fix(
                Fix::advice(advice).with_command(case.location(), Command::new(["sysctl", "-w", &format!("{sysctl}=1")])),
            )
        }
        Some(link) if IPVS_DEVICES.contains(&link.name.as_str()) => finding
            .because(format!("For IPVS, that Service address is on {}, {refusal}", link.name))
            .fix_advice("If it is a load balancer's address, have its controller publish it with ipMode: Proxy, or as a hostname. If it is a host's, take it out of the Service's externalIPs."),
        Some(link) => finding.because(format!("{} has that address, {refusal}", link.name)).fix_advice(format!(
            "If another host has {source} too, give it or {} another address. If not, find what sends {host}'s own packets back to it, such as a load balancer.",
            link.name
        )),
        None => {
            let route = state.best_route(TABLE_LOCAL, source)?;
            finding.because(format!("The route {} makes it local, {refusal}", words::route(state, route))).fix(
                Fix::advice("Delete that route if the address is another host's. A cloud's guest agent adds such routes for load balancers.")
                    .with_command(case.location(), Command::new(words::route_deletion(state, route))),
            )
        }
    })
}

fn calls_itself(case: &Case<'_>, evidence: Evidence) -> Finding {
    let (address, node) = (case.last.outermost().src, &case.node.name);
    Finding::new(Cause::Martian, evidence, "the pod calls itself, and gets the packet with its own address as the source")
        .because(format!(
            "NAT sent the packet for {} back to the pod, and nothing masqueraded it.",
            words::destination(case.flow.tuple())
        ))
        .fix_advice(format!(
            "Masquerade packets from {address} to {address} on {node}. kube-proxy does so for a Service, and portmap for a hostPort unless its \"snat\" is false: look for a rule ahead of theirs in the nat table's POSTROUTING."
        ))
}

/// Where this very packet left the node that now drops it.
fn own_departure<'a>(case: &Case<'a>) -> Option<&'a Step> {
    let source = case.last.outermost().src;
    let mut steps = case.trail.steps().filter(|_| !case.in_pod());
    steps
        .find(|step| step.node == case.last.node && leaves(case.flow, step) && step.outermost().src == source)
}

fn came_back(case: &Case<'_>, left: &Step, evidence: Evidence) -> Finding {
    let (sent, got, node) = (left.outermost(), case.last.outermost(), &case.node.name);
    let what = format!("it came back with the node's own address, {}, as its source", got.src);
    let finding = Finding::new(Cause::Martian, evidence, what);
    let returned = case.entered().map_or(got, Step::outermost);
    if sent.destination() == returned.destination() {
        return finding
            .because(format!("It left {node} for {}, and the network routed it back.", sent.dst))
            .fix_advice(format!(
                "Find out why the network sends {} to {node}, which does not have that address.",
                sent.dst
            ));
    }
    finding
        .because(format!(
            "It left {node} for {}, and came back for {}. So a load balancer or NAT there keeps the client's address, and picked the client's own node.",
            words::destination(sent),
            words::destination(returned)
        ))
        .because("The kernel drops such a packet as a martian. Calls that are sent to another node can work.")
        .fix_advice("Turn off client address preservation on the load balancer (on an AWS NLB, preserve_client_ip.enabled=false), and use the PROXY protocol if the server needs the address. Or call the Service by its cluster name from inside the cluster.")
}

/// Without the reverse-path filter, a packet from a broadcast address gets in, and TCP's answer is broadcast.
fn broadcast_destination(case: &Case<'_>) -> Option<Finding> {
    let tuple = Some(case.last.outermost()).filter(|tuple| tuple.proto == Proto::TCP)?;
    case.dropped_by(&[], &["tcp_v4_rcv"])?;
    broadcast(case, "destination", tuple.dst, Evidence::Inferred)
}

/// A wrong prefix length makes another host's address the network's broadcast address.
fn broadcast(case: &Case<'_>, end: &str, address: IpAddr, evidence: Evidence) -> Option<Finding> {
    let state = case.states().next()?;
    let route = state.best_route(TABLE_LOCAL, address).filter(|route| route.kind == RouteKind::Broadcast)?;
    let link = state.link(route.next_hops.first()?.device)?;
    let own = state.addresses.iter().find(|own| own.device == link.index && own.net.contains(&address))?;
    let what = format!("its {end}, {address}, is the broadcast address of {} on {}", own.net, link.name);
    let advice = format!(
        "Correct the prefix length of {} on {}, or give that host another address.",
        own.net, link.name
    );
    Some(Finding::new(Cause::Martian, evidence, what).fix_advice(advice))
}
