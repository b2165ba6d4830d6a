//! `tunnel`: the two ends of a tunnel disagree, or the sender does not know where the other end is. The node that
//! drops the packet is often not the one to mend, so this compares the nodes' snapshots.

use std::net::IpAddr;

use crate::diagnose::case::Case;
use crate::diagnose::finding::Finding;
use crate::diagnose::scene::Located;
use crate::diagnose::{Cause, Evidence};
use crate::path::{Complaint, Encapsulation, Fate};
use crate::recording::{EventKind, IfIndex, Link, Routed, Snapshot, Tunnel};

const DEFAULT_MAC: &str = "00:00:00:00:00:00";

/// Reads the VNI or the port.
type Setting = fn(&Tunnel) -> Option<u32>;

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
    full.take(1).find_map(|full| {
        let mac = mac_of(full, device, next_hop)?;
        let entry = |mac: &str| full.fdb.iter().find(|entry| entry.device == device && entry.mac == mac);
        entry(mac).or(entry(DEFAULT_MAC)).map(|entry| entry.remote).or(fixed)
    })
}

fn mac_of(state: &Snapshot, device: IfIndex, address: IpAddr) -> Option<&str> {
    state.neighbours.iter().find(|entry| (entry.device, entry.address) == (device, address))?.mac.as_deref()
}

/// How the sender put the packet into its tunnel.
struct Entrance<'a> {
    at: Located<'a>,
    device: &'a Link,
    next_hop: Option<IpAddr>,
    mac: Option<&'a str>,
}

fn entrance<'a>(case: &Case<'a>) -> Option<Entrance<'a>> {
    case.trail.steps().rev().filter(|step| step.event.kind == EventKind::Transmit).find_map(|step| {
        let node = case.flow.node(step.node);
        let device = node.device(&step.event).filter(|link| link.tunnel.is_some())?;
        let at = Located { id: step.node, node, time: step.event.time };
        let dst = step.packet.own_tuple().dst;
        let hops = at.state()?.route(&crate::recording::RouteQuery::to(dst)).next_hops();
        let next_hop =
            hops.iter().find(|hop| hop.device == device.index).map(|hop| hop.gateway.unwrap_or(dst));
        let full = node.full_near(node.netns, at.time);
        Some(Entrance {
            at,
            device,
            next_hop,
            mac: next_hop.and_then(|hop| mac_of(full?, device.index, hop)),
        })
    })
}

/// The node's tunnel devices of one kind, for one IP version of the underlay.
fn ends<'a>(at: &Located<'a>, kind: &str, underlay: IpAddr) -> Vec<(&'a Link, &'a Tunnel)> {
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
fn endpoint(at: &Located<'_>, like: IpAddr) -> Option<IpAddr> {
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
fn repoint(finding: Finding, entrance: &Entrance<'_>, far: Option<Located<'_>>, like: IpAddr) -> Finding {
    let sender = entrance.at.name();
    match entrance.mac.zip(far.and_then(|far| endpoint(&far, like))) {
        Some((mac, peer)) => finding
            .but("The network plugin owns this entry: if it goes wrong again, correct the node's address there.")
            .mended_by(sender, ["bridge", "fdb", "replace", mac, "dev", &entrance.device.name, "dst", &peer.to_string(), "self", "permanent"]),
        None => finding.advising(format!("Restart the network plugin's pod on {sender}, and check the address that it has for the other node.")),
    }
}

fn no_peer(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["NO_TX_TARGET", "VXLAN_NO_REMOTE"], &["vxlan_xmit", "wg_xmit"])?;
    let entrance = entrance(case)
        .filter(|entrance| entrance.at.id == case.last.node && case.last.packet.tunnel.is_none())?;
    let (device, dst) = (entrance.device, case.last.packet.own_tuple().dst);
    let settings = device.tunnel.as_ref().filter(|_| case.entered().is_none())?;
    if device.kind.as_deref() == Some("wireguard") {
        let peer = settings.peers.iter().find(|peer| peer.allowed.iter().any(|net| net.contains(&dst)));
        return peer.is_none_or(|peer| peer.endpoint.is_none()).then(|| {
            Finding::new(
                Cause::Tunnel,
                evidence,
                format!("{} has no WireGuard peer with an endpoint for {dst}", device.name),
            )
            .advising("See `wg show`, and whether the other node has published its key.")
        });
    }
    let known = peer_by(case.states().next()?, case.full_states(), device.index, entrance.next_hop?);
    if known.is_some() && case.site?.reason().is_none() {
        return None;
    }
    let mac = entrance.mac.unwrap_or("its next hop");
    let finding =
        Finding::new(Cause::Tunnel, evidence, format!("{} has no FDB entry for {mac}", device.name)).because(
            format!(
                "The next hop to {dst} is {}, and the tunnel does not know which node has it.",
                entrance.next_hop?
            ),
        );
    Some(repoint(finding, &entrance, case.owner(dst).map(|(at, _)| at), settings.local.unwrap_or(dst)))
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
    let entrance = entrance(case)?;
    let (sender, far) = (entrance.at.name(), intended.name());
    let holder = case.scene.node_name(peer, case.moment());
    let what = match &holder {
        Some(holder) => {
            format!("{sender} sends {far}'s traffic to the wrong node, for {peer} belongs to {holder}")
        }
        None => format!("{sender} sends {far}'s traffic to {peer}, which is not an address of {far}"),
    };
    let evidence = if holder.is_some() { Evidence::Observed } else { Evidence::Inferred };
    let moved = ends(&intended, "vxlan", peer).iter().any(|(_, tunnel)| tunnel.local == Some(peer));
    let finding = Finding::new(Cause::Tunnel, evidence, what).noting(moved.then(|| {
        format!("{far}'s tunnel was set up on {peer}, which has since left it, as a virtual IP does.")
    }));
    Some(match moved {
        true => finding.advising(format!(
            "Have the network plugin use {far}'s own address and never a virtual one (Calico: IP_AUTODETECTION_METHOD=kubernetes-internal-ip), and restart it on {far}."
        )),
        false => repoint(finding, &entrance, Some(intended), peer),
    })
}

/// The far node has no tunnel that takes this packet.
fn far_end(case: &Case<'_>) -> Option<Finding> {
    let sent: Encapsulation = case.last.packet.tunnel?;
    let (far, evidence) = match case.departure() {
        Some(crossing) => {
            let closed =
                case.complaint().is_some_and(|error| error.complaint() == Complaint::PortUnreachable);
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
                Located { id: case.last.node, node: case.node, time: case.last.event.time },
                dropped.or(vanished)?,
            )
        }
    };
    let sender = case.sender().map_or_else(|| case.label(sent.outer.src), |at| at.name().to_owned());
    let kind = if sent.vni.is_some() { "vxlan" } else { "ipip" };
    let (name, port, theirs) = (far.name(), sent.outer.dport, ends(&far, kind, sent.outer.dst));
    let on_port: Vec<_> =
        theirs.iter().filter(|(_, tunnel)| sent.vni.is_none() || tunnel.port == Some(port)).collect();
    let matching = on_port.iter().find(|(_, tunnel)| sent.vni.is_none() || tunnel.vni == sent.vni);
    let (what, setting): (String, Option<Setting>) = match (matching, on_port.first(), theirs.first()) {
        (Some((link, _)), ..) if link.up => return None,
        (Some((link, _)), ..) => (format!("{name}'s tunnel device {} is down", link.name), None),
        (None, Some((link, tunnel)), _) => (
            format!("{sender} sends VNI {}, and {name}'s {} has VNI {}", sent.vni?, link.name, tunnel.vni?),
            Some(|tunnel| tunnel.vni.map(|vni| vni.0)),
        ),
        (None, None, Some((link, tunnel))) => (
            format!(
                "{sender} sends VXLAN to UDP port {port}, and {name}'s {} listens on {}",
                link.name, tunnel.port?
            ),
            Some(|tunnel| tunnel.port.map(u32::from)),
        ),
        (None, None, None) => (format!("{name} has no {} device", kind.to_uppercase()), None),
    };
    let finding = Finding::new(Cause::Tunnel, evidence, what).dropped();
    let Some(setting) = setting else {
        return Some(finding.advising(format!(
            "Restart the network plugin's pod on {name} and read its log; keep NetworkManager away from its devices."
        )));
    };
    // Whichever of the two differs from the other recorded nodes is the one to mend.
    let far_value = theirs.first().and_then(|(_, tunnel)| setting(tunnel));
    let sent_value = setting(&Tunnel { vni: sent.vni, port: Some(port), ..Tunnel::default() });
    let others = case.scene.all(case.moment()).filter(|at| at.name() != name && at.name() != sender);
    let values: Vec<_> =
        others.flat_map(|at| ends(&at, kind, sent.outer.dst)).map(|(_, tunnel)| setting(tunnel)).collect();
    let odd = match (values.contains(&sent_value), values.contains(&far_value)) {
        (true, false) => Some((name, sender.as_str())),
        (false, true) => Some((sender.as_str(), name)),
        _ => None,
    };
    Some(match odd {
        Some((odd, usual)) => finding
            .because(format!("The other recorded nodes agree with {usual}, so {odd} is the one that is wrong."))
            .advising(format!("Give {odd} the cluster's setting, delete its tunnel device, and restart the network plugin's pod there.")),
        None => finding.advising("Give both nodes the same setting in the network plugin. A third node's recording would show which is wrong."),
    })
}

/// The frame inside is addressed to a MAC that the far device no longer has, as after it was made anew.
fn wrong_mac(case: &Case<'_>) -> Option<Finding> {
    let evidence = case.dropped_by(&["OTHERHOST"], &["ip_rcv", "ip6_rcv", "ipv6_rcv"])?;
    let far = case.input().filter(|link| link.kind.as_deref() == Some("vxlan"))?;
    let (actual, name) = (far.mac.as_deref()?, &case.node.name);
    let Some((entrance, stale)) = entrance(case).and_then(|entrance| entrance.mac.map(|mac| (entrance, mac)))
    else {
        return case.site?.reason().map(|_| {
            Finding::new(Cause::Tunnel, evidence, format!("the frame in the tunnel is not addressed to {}'s MAC, {actual}", far.name))
                .advising("Trace the sending node too: its neighbour entry for this node is stale, or it has the wrong peer.")
        });
    };
    let sender = entrance.at.name();
    let routed = case.states().any(|state| matches!(state.route(&case.route_query()), Routed::By(_)));
    if stale == actual || !routed {
        return None;
    }
    let what = format!("{sender} addresses {name}'s tunnel as {stale}, and {} has {actual}", far.name);
    let finding = Finding::new(Cause::Tunnel, evidence, what)
        .because("A tunnel device gets a new MAC when it is made anew, or when systemd-udevd sets one.");
    let (next_hop, peer) = (entrance.next_hop?, case.crossing.as_ref()?.peer?);
    let others = case.scene.all(case.moment()).filter(|at| at.name() != name && at.name() != sender);
    let states = others.filter_map(|at| at.node.full_before(at.node.netns, at.time));
    let known: Vec<&str> = states
        .flat_map(|state| &state.neighbours)
        .filter(|it| it.address == next_hop)
        .filter_map(|it| it.mac.as_deref())
        .collect();
    if known.contains(&stale) && !known.contains(&actual) {
        let finding = finding
            .because(format!("The other recorded nodes have {stale} too, so {name} is the one to mend."));
        return Some(finding.advising(format!(
            "Restart the network plugin's pod on {name}, so that it tells all nodes its MAC."
        )));
    }
    // Changing the far device's MAC instead would flush its own neighbours.
    let (device, next_hop, peer) = (&entrance.device.name, next_hop.to_string(), peer.to_string());
    Some(
        finding
            .but(format!("The network plugin owns {sender}'s entries: restart its pod on {name}, so that it tells all nodes."))
            .mended_by(sender, ["bridge", "fdb", "replace", actual, "dev", device, "dst", &peer, "self", "permanent"])
            .and_then(["ip", "neighbour", "replace", &next_hop, "lladdr", actual, "dev", device, "nud", "permanent"]),
    )
}
