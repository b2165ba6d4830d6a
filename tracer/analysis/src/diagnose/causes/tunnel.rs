//! `tunnel`: the two ends of a tunnel disagree, or the sender does not know where the other end is. The node that
//! drops the packet is often not the one to fix, so this compares the nodes' snapshots.

use std::net::IpAddr;

use super::cluster;
use crate::consistency::{Controller, Encapsulated, replace_fdb_entry};
use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Encapsulation, Fate, IcmpErrorKind};
use crate::{Finding, Fix};
use podpath_recording::Section;
use podpath_recording::{EventKind, IfIndex, Link, Routed, Snapshot, Tunnel};

const DEFAULT_MAC: &str = "00:00:00:00:00:00";

pub fn find(case: &Case<'_>) -> Option<Finding> {
    no_peer(case).or_else(|| wrong_peer(case)).or_else(|| far_end(case)).or_else(|| wrong_mac(case))
}

/// The node at the other end of a tunnel device, for a next hop on that device.
pub fn peer_by<'a>(
    state: &Snapshot,
    full: impl Iterator<Item = &'a Snapshot>,
    device: IfIndex,
    next_hop: IpAddr,
) -> Option<IpAddr> {
    let link = state.link(device)?;
    let fixed = link.tunnel.as_ref()?.remote;
    if link.kind.as_deref() != Some("vxlan") {
        return fixed.or(Some(next_hop));
    }
    full.filter(|state| state.has(Section::Fdb)).take(1).find_map(|full| {
        let mac = mac_of(full, device, next_hop)?;
        let entry = |mac: &str| full.fdb.iter().find(|entry| entry.device == device && entry.mac == mac);
        entry(mac).or(entry(DEFAULT_MAC)).map(|entry| entry.remote).or(fixed)
    })
}

fn mac_of(state: &Snapshot, device: IfIndex, address: IpAddr) -> Option<&str> {
    state.neighbours.iter().find(|entry| (entry.device, entry.address) == (device, address))?.mac.as_deref()
}

/// How the sender put the packet into its tunnel.
struct TunnelEntry<'a> {
    at: NodeAt<'a>,
    device: &'a Link,
    next_hop: Option<IpAddr>,
    mac: Option<&'a str>,
}

fn tunnel_entry<'a>(case: &Case<'a>) -> Option<TunnelEntry<'a>> {
    case.trail.steps().rev().filter(|step| step.event.kind == EventKind::Transmit).find_map(|step| {
        let node = case.flow.node(step.node);
        let device = node.device(&step.event).filter(|link| link.tunnel.is_some())?;
        let at = NodeAt { id: step.node, node, time: step.event.time };
        let dst = step.packet.own_tuple().dst;
        let hops = at.state()?.route(&podpath_recording::RouteQuery::to(dst)).next_hops();
        let next_hop =
            hops.iter().find(|hop| hop.device == device.index).map(|hop| hop.gateway.unwrap_or(dst));
        let full = node.full_near(node.netns, at.time);
        Some(TunnelEntry {
            at,
            device,
            next_hop,
            mac: next_hop.and_then(|hop| mac_of(full?, device.index, hop)),
        })
    })
}

/// The node's tunnel devices of one kind, for one IP version of the underlay.
fn ends<'a>(at: &NodeAt<'a>, kind: &str, underlay: IpAddr) -> Vec<(&'a Link, &'a Tunnel)> {
    let links = at
        .state()
        .into_iter()
        .flat_map(|state| &state.links)
        .filter(|link| link.kind.as_deref() == Some(kind));
    let ends = links.filter_map(|link| Some((link, link.tunnel.as_ref()?)));
    ends.filter(|(_, tunnel)| tunnel.local.is_none_or(|local| local.is_ipv6() == underlay.is_ipv6()))
        .collect()
}

/// The address that a node's tunnel is reached at: the one that it sends from, if it still has it.
fn endpoint(at: &NodeAt<'_>, like: IpAddr) -> Option<IpAddr> {
    let state = at.state()?;
    let (_, tunnel) = ends(at, "vxlan", like).into_iter().next()?;
    let on_underlay = || {
        let own = state
            .addresses
            .iter()
            .filter(|own| Some(own.device) == tunnel.underlay)
            .map(|own| own.net.addr());
        own.into_iter().find(|own| {
            own.is_ipv6() == like.is_ipv6() && !matches!(own, IpAddr::V6(v6) if v6.is_unicast_link_local())
        })
    };
    tunnel.local.filter(|&local| state.is_local(local)).or_else(on_underlay)
}

/// Points the sender's forwarding entry at the node that the packet is for.
fn repoint(
    finding: Finding,
    tunnel_entry: &TunnelEntry<'_>,
    far: Option<NodeAt<'_>>,
    like: IpAddr,
) -> Finding {
    let sender = tunnel_entry.at.name();
    match tunnel_entry.mac.zip(far.and_then(|far| endpoint(&far, like))) {
        Some((mac, peer)) => finding.fix(
            replace_fdb_entry(sender, mac, tunnel_entry.device, peer)              .with_note("The network plugin owns this entry. If it becomes wrong again, correct the node's address in the plugin."),
        ),
        None => finding.fix_advice(format!("Restart the network plugin's pod on {sender}, and check the address that it has for the other node.")),
    }
}

fn no_peer(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["NO_TX_TARGET", "VXLAN_NO_REMOTE"], &["vxlan_xmit", "wg_xmit"])?;
    let tunnel_entry = tunnel_entry(case)
        .filter(|tunnel_entry| tunnel_entry.at.id == case.last.node && case.last.packet.tunnel.is_none())?;
    let (device, dst) = (tunnel_entry.device, case.last.packet.own_tuple().dst);
    let settings = device.tunnel.as_ref().filter(|_| case.entered().is_none())?;
    if device.kind.as_deref() == Some("wireguard") {
        let peer = settings.peers.iter().find(|peer| peer.allowed.iter().any(|net| net.contains(&dst)));
        return peer.is_none_or(|peer| peer.endpoint.is_none()).then(|| {
            Finding::new(
                Cause::Tunnel,
                evidence,
                format!("{} has no WireGuard peer with an endpoint for {dst}", device.name),
            )
            .fix(
                Fix::advice("Check the peers, and whether the other node has published its key.")
                    .with_node_command(&case.node.name, ["wg", "show"]),
            )
        });
    }
    let known = peer_by(case.states().next()?, case.full_states(), device.index, tunnel_entry.next_hop?);
    if known.is_some() && case.site?.reason().is_none() {
        return None;
    }
    let mac = tunnel_entry.mac.unwrap_or("its next hop");
    let finding =
        Finding::new(Cause::Tunnel, evidence, format!("{} has no FDB entry for {mac}", device.name)).because(
            format!(
                "The next hop to {dst} is {}, and the tunnel does not know which node has it.",
                tunnel_entry.next_hop?
            ),
        );
    Some(repoint(finding, &tunnel_entry, case.owner(dst).map(|(at, _)| at), settings.local.unwrap_or(dst)))
}

fn wrong_peer(case: &Case<'_>) -> Option<Finding> {
    let crossing = case.crossing.as_ref()?;
    let (peer, (intended, _)) = (crossing.peer?, crossing.intended?);
    let is_its = intended.node.around(intended.node.netns, intended.time).any(|state| state.is_local(peer));
    // A cloud's floating address is on no device, and the packet gets there all the same.
    let got_there = case.trail.steps().any(|step| case.flow.node(step.node).name == intended.name());
    if is_its || got_there {
        return None;
    }
    let tunnel_entry = tunnel_entry(case)?;
    let (sender, far) = (tunnel_entry.at.name(), intended.name());
    let owner = case.context.node_name(peer, case.moment());
    let what = match &owner {
        Some(owner) => {
            format!("{sender} sends {far}'s traffic to the wrong node, because {peer} belongs to {owner}")
        }
        None => format!("{sender} sends {far}'s traffic to {peer}, which is not an address of {far}"),
    };
    let evidence = if owner.is_some() { Evidence::Observed } else { Evidence::Inferred };
    let moved = ends(&intended, "vxlan", peer).iter().any(|(_, tunnel)| tunnel.local == Some(peer));
    let finding = Finding::new(Cause::Tunnel, evidence, what).noting(moved.then(|| {
        format!("{far}'s tunnel was set up on {peer}, which has since moved away, as a virtual IP does.")
    }));
    Some(match moved {
        true => {
            let plugin = cluster::members(case).plugin();
            let setting = match plugin {
                Controller::Calico => " (IP_AUTODETECTION_METHOD=kubernetes-internal-ip)",
                Controller::Flannel => " (the Node annotation flannel.alpha.coreos.com/node-public-ip)",
                _ => "",
            };
            finding.fix_advice(format!("Make {plugin} use {far}'s own address, never a virtual one{setting}, and restart it on {far}."))
        }
        false => repoint(finding, &tunnel_entry, Some(intended), peer),
    })
}

/// The far node has no tunnel that takes this packet.
fn far_end(case: &Case<'_>) -> Option<Finding> {
    let sent: Encapsulation = case.last.packet.tunnel?;
    let (far, evidence) = match case.departure() {
        Some(crossing) => {
            let closed =
                case.icmp_error().is_some_and(|error| error.kind() == IcmpErrorKind::PortUnreachable);
            (crossing.receiver?, if closed { Evidence::Observed } else { Evidence::Inferred })
        }
        None => {
            let reasons = ["VXLAN_VNI_NOT_FOUND", "NO_SOCKET", "IP_NOPROTO", "DEV_READY"];
            let dropped = case.dropped_by(
                &reasons,
                &[
                    "vxlan_",
                    "udp",
                    "__udp",
                    "ip_protocol_deliver",
                    "ip_local_deliver",
                    "tunnel4_rcv",
                    "gro_cells",
                ],
            );
            let vanished = (case.trail.fate == Fate::Vanished).then_some(Evidence::Inferred);
            case.entered().filter(|_| !case.is_in_transit())?;
            (
                NodeAt { id: case.last.node, node: case.node, time: case.last.event.time },
                dropped.or(vanished)?,
            )
        }
    };
    let sender = case.sender().map_or_else(|| case.label(sent.outer.src), |at| at.name().to_owned());
    let kind = if sent.vni.is_some() { "vxlan" } else { "ipip" };
    let sent =
        Encapsulated { kind, port: sent.vni.map(|_| sent.outer.dport), vni: sent.vni, to: sent.outer.dst };
    let cluster = cluster::members(case);
    let conflict = cluster.unmatched_end(&sender, sent, cluster.member(far.name())?)?;
    Some(Finding { cause: Cause::Tunnel, evidence, ..conflict.finding }.dropped())
}

/// The frame inside is addressed to a MAC that the far device no longer has, as after it was recreated.
fn wrong_mac(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_for_wrong_mac()?;
    let far = case.input().filter(|link| link.kind.as_deref() == Some("vxlan"))?;
    let (actual, name) = (far.mac.as_deref()?, &case.node.name);
    let Some(entry) = tunnel_entry(case).filter(|entry| entry.mac.is_some()) else {
        return case.site?.reason().map(|_| {
            Finding::new(Cause::Tunnel, evidence, format!("the frame in the tunnel is not addressed to {}'s MAC, {actual}", far.name))
                .fix_advice("Trace the sending node too: its neighbour entry for this node is stale, or it has the wrong peer.")
        });
    };
    case.states().find(|state| matches!(state.route(&case.route_query()), Routed::By(_)))?;
    let cluster = cluster::members(case);
    let (from, to) = (cluster.member(entry.at.name())?, cluster.member(name)?);
    let conflict =
        cluster.stale_mac(from, to, entry.device, entry.next_hop?, case.crossing.as_ref()?.peer?)?;
    Some(Finding { evidence, ..conflict.finding })
}
