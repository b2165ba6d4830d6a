//! `underlay`: the packet was sent correctly and never arrived. What lies between the nodes is not recorded.

use std::net::IpAddr;

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::scene::Located;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::Complaint;
use crate::prose;
use crate::recording::{EventKind, Link};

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
        (None, None) if sent.proto.has_ports() => {
            let port = case.flow.tuples.last().map_or(sent.dport, |tuple| tuple.dport);
            format!("{} port {port}", sent.proto.to_string().to_uppercase())
        }
        (None, None) => sent.proto.to_string().to_uppercase(),
    };
    let to = crossing.peer.unwrap_or(sent.dst);
    if let Some(finding) = dead_link(case, &far, to) {
        return Some(Finding { evidence, ..finding });
    }
    let mut finding =
        Finding::new(Cause::Underlay, evidence, format!("the network between them does not pass {traffic}"));
    if wireguard.is_some() {
        finding.evidence = Evidence::Inferred;
        finding = finding.because(
            "podpath does not see the encrypted packet, so a firewall on either node, or a wrong key, would look the same.",
        );
    } else if let Some(error) = case.complaint() {
        let rejected =
            if error.complaint() == Complaint::Prohibited { ", so a firewall there rejects it" } else { "" };
        finding = finding.because(format!("{} answered with {error}{rejected}.", error.from));
    } else if crossing.peer.is_none() && far.state().is_some_and(|state| !state.is_local(sent.dst)) {
        finding = finding.because(
            "It carries a pod's address with no tunnel around it, which clouds drop unless the source/destination \
             check is off, and routers unless they have the pod routes.",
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
            "An XDP program on {}'s {} could also drop it unseen.",
            far.name(),
            link.name
        ));
    }
    let from = if wireguard.is_some() { near.clone() } else { sent.src.to_string() };
    let advice = format!(
        "Allow {traffic} from {from} to {to} in the security groups, hypervisors and switches between the nodes."
    );
    Some(match offload_suspects(case).filter(|_| crossing.step.packet.tunnel.is_some()) {
        Some((sentence, otherwise)) => finding.because(sentence).advising(format!("{advice} {otherwise}")),
        None => finding.advising(advice),
    })
}

/// One of the two nodes is not connected.
fn dead_link(case: &Case<'_>, far: &Located<'_>, to: IpAddr) -> Option<Finding> {
    let (near, out) = (case.sender()?, case.departure()?.device?.index);
    let ours = near.node.around(near.node.netns, near.time).filter_map(|state| state.link(out));
    let theirs = far.node.around(far.node.netns, far.time).filter_map(|state| state.device_of(to));
    let mut links = ours.map(|link| (near.name(), link)).chain(theirs.map(|link| (far.name(), link)));
    let (node, link) = links.find(|(_, link)| !(link.up && link.carrier))?;
    let what = format!("{node}'s {} {}", link.name, if link.up { "has no carrier" } else { "is down" });
    Some(Finding::new(Cause::Underlay, Evidence::Observed, what).advising(match link.up {
        true => format!("Look at the cable, switch port or virtual NIC of {} on {node}.", link.name),
        false => {
            format!("Bring {} up on {node}, with its routes, and find out what took it down.", link.name)
        }
    }))
}

/// Where the sender leaves a tunnel's checksum or segmentation to its NIC: a sentence that says so, and advice.
pub fn offload_suspects(case: &Case<'_>) -> Option<(String, String)> {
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
            format!("`{}`", words::command(["ethtool", "-K", &link.name].into_iter().chain(switches)))
        })
        .collect();
    let driver = nic.driver.as_ref().map_or_else(String::new, |driver| format!(" (driver {driver})"));
    (!suspects.is_empty()).then(|| {
        (
            format!("{}'s offload on {}{driver} is a suspect too.", sender.name(), prose::list(&devices, 2)),
            format!("To rule the offload out, run on {}: {}.", sender.name(), commands.join(", then ")),
        )
    })
}
