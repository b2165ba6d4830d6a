//! A tunnel whose largest packet, once encapsulated, doesn't fit the device that it runs over.

use super::tunnels::{self, PeerPath};
use super::{CheckResult, Facts, fault};
use crate::consistency::Cluster;
use crate::diagnose::Cause;
use crate::{Finding, Fix};
use podpath_recording::{Link, RouteQuery, Routed, Snapshot, Tunnel};

/// The path under a tunnel.
struct Underlay<'a> {
    device: &'a Link,
    mtu: u32,
    ipv6: bool,
}

pub fn check(facts: &Facts, cluster: &Cluster<'_>) -> CheckResult {
    let node = &facts.snapshot;
    let (mut fitting, mut findings) = (Vec::new(), Vec::new());
    for (link, tunnel) in tunnels::working(node) {
        let Some(underlay) = narrowest_underlay(node, link, tunnel, cluster) else { continue };
        let overhead = overhead(link, underlay.ipv6);
        let (name, mtu, below, room) = (&link.name, link.mtu, &underlay.device.name, underlay.mtu);
        if mtu + overhead <= room {
            fitting.push(format!("{name} ({mtu} + {overhead}) fits {below} ({room})"));
            continue;
        }
        let largest = room.saturating_sub(overhead);
        let what = format!("the MTU of {name}, {mtu}, is too large for {below}, which carries {room}");
        let fix = Fix::on_node(&facts.node, ["ip", "link", "set", "dev", name, "mtu", &largest.to_string()])
            .with_note(format!(
                "Set the network plugin's MTU to {largest} too, because it sets the MTU of this device and of the pods."
            ));
        let finding = fault(Cause::Mtu, what).because(format!(
            "The tunnel adds {overhead} bytes, so only {largest} fit: handshakes succeed, but full-size packets are \
             fragmented or lost."
        ));
        findings.push(Finding { mtu: Some(room), ..finding.fix(fix) });
    }
    match fitting.is_empty() {
        true => CheckResult::Skipped("The node has no tunnel in use.".into()),
        false => CheckResult::Passed(format!("{}.", fitting.join("; "))),
    }
    .found_or(findings)
}

fn narrowest_underlay<'a>(
    node: &'a Snapshot,
    link: &Link,
    tunnel: &Tunnel,
    cluster: &Cluster<'_>,
) -> Option<Underlay<'a>> {
    let of_path = |path: PeerPath<'a>| {
        let by_route = match node.route(&RouteQuery { src: Some(path.local), ..RouteQuery::to(path.peer) }) {
            Routed::By(route) => route.mtu.filter(|&mtu| mtu > 0),
            _ => None,
        };
        Underlay {
            device: path.device,
            mtu: by_route.unwrap_or(u32::MAX).min(path.device.mtu),
            ipv6: path.peer.is_ipv6(),
        }
    };
    // The IPIP device that the kernel makes by itself is up on some nodes, and carries nothing.
    let is_set_up = link.has_vni() || tunnel.local.is_some();
    let uplinks = tunnels::likely_uplinks(node, Some(tunnel)).into_iter().map(|(_, device)| device);
    let likely = || uplinks.max_by_key(|device| device.mtu).filter(|_| is_set_up);
    let bound = tunnel.underlay.and_then(|index| node.link(index)).or_else(likely);
    let ipv6 = tunnel.local.is_some_and(|local| local.is_ipv6());
    let without_peers = bound.map(|device| Underlay { device, mtu: device.mtu, ipv6 });
    tunnels::peer_paths(node, link, tunnel, cluster)
        .into_iter()
        .map(of_path)
        .min_by_key(|underlay| underlay.mtu)
        .or(without_peers)
}

fn overhead(link: &Link, ipv6: bool) -> u32 {
    let outer_ip = if ipv6 { 40 } else { 20 };
    outer_ip
        + match link.kind.as_deref() {
            Some("vxlan" | "geneve") => 30,
            Some("wireguard") => 40,
            _ => 0,
        }
}
