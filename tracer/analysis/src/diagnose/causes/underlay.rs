//! `underlay`: the packet was sent correctly and never arrived. What lies between the nodes is not recorded.

use std::net::IpAddr;

use super::path_loss;
use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::diagnose::paths::LossPattern;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Direction, IcmpErrorKind};
use crate::prose;
use crate::{Command, Finding, Fix, FixCommand, Location};
use podpath_recording::{EventKind, Link};

pub const RULE_OUT_OFFLOAD: &str = "To rule out the offload, turn it off.";

/// The sender leaves a tunnel's checksum or segmentation to its NIC.
pub struct OffloadSuspects {
    pub reason: String,
    /// They turn those offloads off.
    pub commands: Vec<FixCommand>,
}

pub fn find(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.departure()?;
    let (far, evidence) = (crossing.far()?, case.never_arrived()?.ok()?);
    let (near, sent) = (&case.node.name, crossing.step.outermost());
    let wireguard = crossing.device.filter(|link| link.kind.as_deref() == Some("wireguard"));
    let traffic = match (crossing.step.packet.tunnel, wireguard) {
        (Some(tunnel), _) => words::tunnel(&tunnel),
        (None, Some(link)) => {
            let peers = link.tunnel.iter().flat_map(|tunnel| &tunnel.peers);
            let port =
                peers.filter_map(|peer| peer.endpoint).find(|endpoint| Some(endpoint.ip()) == crossing.peer);
            port.map_or("WireGuard".to_owned(), |endpoint| {
                format!("WireGuard on UDP port {}", endpoint.port())
            })
        }
        (None, None) => words::service(
            sent.proto,
            if case.direction == Direction::Request { sent.dport } else { sent.sport },
        ),
    };
    let to = crossing.peer.unwrap_or(sent.dst);
    if let Some(finding) = dead_link(case, &far, to) {
        return Some(Finding { evidence, ..finding });
    }
    let pattern = case.context.paths().pattern(case.flow, crossing.step, far.id, case.run);
    let rejected = case.icmp_error().map(|error| {
        let firewall =
            if error.kind() == IcmpErrorKind::Prohibited { ", so a firewall there rejects it" } else { "" };
        format!("{} answered with {error}{firewall}.", error.from)
    });
    if let Some(finding) = path_loss::explain(case, &far, pattern, evidence) {
        // What answers with an error does not lose packets by chance.
        let cause = if rejected.is_some() && finding.cause == Cause::PacketLoss {
            Cause::Underlay
        } else {
            finding.cause
        };
        return Some(Finding { cause, ..finding }.noting(rejected));
    }
    let is_from_pod = case.node.netns_of(sent.src).is_some_and(|netns| netns != case.node.netns);
    let is_unencapsulated_pod_traffic = pattern == LossPattern::Blocked
        && crossing.peer.is_none()
        && (is_from_pod || far.state().is_some_and(|state| !state.is_local(sent.dst)));
    let mut finding =
        Finding::new(Cause::Underlay, evidence, format!("the network between them does not pass {traffic}"));
    finding.names_tunnel = crossing.step.packet.tunnel.is_some();
    if wireguard.is_some() {
        finding.evidence = Evidence::Inferred;
        finding = finding.because(
            "podpath does not see the encrypted packet, so a firewall on either node, or a wrong key, would look the same.",
        );
    } else if let Some(rejected) = rejected {
        finding = finding.because(rejected);
    } else if is_unencapsulated_pod_traffic {
        let what =
            "the network between them does not pass a packet that has a pod's address and no encapsulation";
        let advice = format!(
            "{} If that does not help, check the security groups for {traffic}.",
            path_loss::POD_SOURCES
        );
        finding = Finding::new(Cause::Underlay, Evidence::Inferred, what).fix_advice(advice).because(
            "Clouds drop such packets unless the source/destination check is off, and routers drop them unless they have the pod routes.",
        );
    }
    if case.trail.steps().any(|step| step.packet.tunnel.is_some()) && case.node.heard_from(to, true).is_some()
    {
        finding = finding.because(format!("Packets from {} to {near} do get through.", far.name()));
    }
    let hidden = far
        .state()
        .into_iter()
        .flat_map(|state| &state.links)
        .filter(|link| link.programs.iter().any(|name| name.starts_with("xdp")));
    for link in hidden {
        finding.evidence = Evidence::Inferred;
        finding = finding.because(format!(
            "An XDP program on {}'s {} could also drop it, which podpath would not see.",
            far.name(),
            link.name
        ));
    }
    if finding.fix.is_some() {
        return Some(finding);
    }
    let from = if wireguard.is_some() { near.clone() } else { sent.src.to_string() };
    let advice = format!(
        "Allow {traffic} from {from} to {to} in the security groups, hypervisors and switches between the nodes."
    );
    Some(match offload_suspects(case).filter(|_| crossing.step.packet.tunnel.is_some()) {
        Some(OffloadSuspects { reason, commands }) => finding
            .because(reason)
            .fix(Fix { commands, ..Fix::advice(format!("{advice} {RULE_OUT_OFFLOAD}")) }),
        None => finding.fix_advice(advice),
    })
}

/// One of the two nodes is not connected.
fn dead_link(case: &Case<'_>, far: &NodeAt<'_>, to: IpAddr) -> Option<Finding> {
    let (near, out) = (case.sender()?, case.departure()?.device?.index);
    let ours = near.node.around(near.node.netns, near.time).filter_map(|state| state.link(out));
    let theirs = far.node.around(far.node.netns, far.time).filter_map(|state| state.device_of(to));
    let mut links = ours.map(|link| (near.name(), link)).chain(theirs.map(|link| (far.name(), link)));
    let (node, link) = links.find(|(_, link)| !(link.up && link.carrier))?;
    let what = format!("{node}'s {} {}", link.name, if link.up { "has no carrier" } else { "is down" });
    Some(Finding::new(Cause::Underlay, Evidence::Observed, what).fix_advice(match link.up {
        true => format!("Check the cable, switch port or virtual NIC of {} on {node}.", link.name),
        false => {
            format!("Bring {} up on {node}, with its routes, and find out what took it down.", link.name)
        }
    }))
}

pub fn offload_suspects(case: &Case<'_>) -> Option<OffloadSuspects> {
    let (crossing, sender) = (case.crossing.as_ref()?, case.sender()?);
    let nic = crossing.device?;
    let on = |link: &Link, prefix: &str| -> Vec<String> {
        link.offloads.iter().filter(|name| name.starts_with(prefix)).cloned().collect()
    };
    // Light snapshots leave the offloads out.
    let full = sender
        .node
        .full_before(sender.node.netns, sender.time)
        .or(sender.node.full_after(sender.node.netns, sender.time))?;
    let tunnel =
        case.trail.steps().filter(|step| step.node == sender.id && step.event.kind == EventKind::Transmit);
    let tunnel = tunnel.filter_map(|step| full.link(step.event.device?)).find(|link| link.tunnel.is_some());
    let nic = full.link(nic.index)?;
    let on_nic = match crossing.step.packet.tunnel {
        Some(tunnel) if tunnel.vni.is_some() => "tx-udp_tnl",
        Some(_) => "tx-ipxip",
        None => "tx-checksum-ip",
    };
    let suspects = [
        (nic, on(nic, on_nic)),
        (tunnel.unwrap_or(nic), tunnel.map_or_else(Vec::new, |link| on(link, "tx-checksum-ip"))),
    ];
    let suspects: Vec<_> = suspects.into_iter().filter(|(_, names)| !names.is_empty()).collect();
    let devices: Vec<&str> = suspects.iter().map(|(link, _)| link.name.as_str()).collect();
    let commands: Vec<_> = suspects
        .iter()
        .map(|(link, names)| {
            let switches = names.iter().flat_map(|name| [name.as_str(), "off"]);
            let command = Command::new(["ethtool", "-K", &link.name]).args(switches);
            FixCommand { command, location: Location::node(sender.name()) }
        })
        .collect();
    let driver = nic.driver.as_ref().map_or_else(String::new, |driver| format!(" (driver {driver})"));
    let reason =
        format!("{}'s offload on {}{driver} may also be the cause.", sender.name(), prose::list(&devices, 2));
    (!suspects.is_empty()).then_some(OffloadSuspects { reason, commands })
}
