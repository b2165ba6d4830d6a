//! Strict `rp_filter` on a device that some packets arrive on, while the return route to their sender uses another.

use std::net::IpAddr;

use ipnet::IpNet;

use super::tunnels::{self, PeerPath, address_of};
use super::{CheckResult, Facts, fault};
use crate::consistency::Cluster;
use crate::diagnose::rp_filter::mode;
use crate::diagnose::{Cause, words};
use crate::{Finding, Fix};
use podpath_recording::{
    Link, RTPROT_KERNEL, RouteKind, RouteQuery, Routed, Snapshot, TABLE_MAIN, device_sysctl,
};

const STRICT: i64 = 1;

/// Stands for any host beyond a default route. It is reserved for documentation, so no route singles it out.
const ANYONE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 77));

/// Packets that the node's own setup expects on a device.
struct Arrival<'a> {
    device: &'a Link,
    from: IpAddr,
    to: Option<IpAddr>,
    /// Who sends them, in a few words.
    sender: String,
}

pub fn check(facts: &Facts, cluster: &Cluster<'_>) -> CheckResult {
    let node = &facts.snapshot;
    let strict: Vec<&Link> = node
        .links
        .iter()
        .filter(|link| link.up && !link.loopback && mode(node, link) == Some(STRICT))
        .collect();
    if strict.is_empty() {
        return CheckResult::Passed("No device has strict rp_filter.".into());
    }
    let paths = |(link, tunnel)| {
        tunnels::peer_paths(node, link, tunnel, cluster).into_iter().map(move |path| (link, path))
    };
    let paths: Vec<(&Link, PeerPath)> = tunnels::working(node).flat_map(paths).collect();
    let finding =
        |device: &&Link| arrivals(node, device, &paths).iter().find_map(|arrival| asymmetry(facts, arrival));
    CheckResult::Passed(
        "Where rp_filter is strict, the return routes use the device that packets arrive on.".into(),
    )
    .found_or(strict.iter().filter_map(finding).collect())
}

/// `paths` has each tunnel's paths to its peers.
fn arrivals<'a>(node: &'a Snapshot, device: &'a Link, paths: &[(&Link, PeerPath)]) -> Vec<Arrival<'a>> {
    let own = address_of(node, device, ANYONE);
    let mut arrivals = Vec::new();
    let mut expect = |from, to, sender| arrivals.push(Arrival { device, from, to, sender });
    for (tunnel, path) in paths.iter().filter(|(_, path)| path.device.index == device.index) {
        expect(path.peer, Some(path.local), format!("{}, a peer of {},", path.peer, tunnel.name));
    }
    // A route by this device says that those addresses are behind it, even where a better route hides it.
    let main =
        || node.routes.iter().filter(|route| route.table == TABLE_MAIN && route.kind == RouteKind::Unicast);
    for route in main().filter(|route| route.next_hops.iter().any(|hop| hop.device == device.index)) {
        let range = route.destination;
        if range.prefix_len() == 0 {
            expect(ANYONE, own.filter(|_| range.contains(&ANYONE)), "beyond its gateway".to_owned());
            continue;
        }
        let own = route.source.or(own);
        // A narrower route inside the device's own subnet or a tunnel's range is a stray one. Inside a range that is
        // only routed, it is a choice.
        let direct = device.tunnel.is_some() || route.next_hops.iter().all(|hop| hop.gateway.is_none());
        let inner = node
            .routes
            .iter()
            .filter(|inner| direct && inner.kind == RouteKind::Unicast && range.contains(&inner.destination));
        for part in std::iter::once(range).chain(inner.map(|inner| inner.destination)) {
            if let Some(host) = host_in(node, part) {
                expect(host, own, part.to_string());
            }
        }
    }
    if device.tunnel.is_some() {
        for neighbour in node.neighbours.iter().filter(|neighbour| neighbour.device == device.index) {
            expect(neighbour.address, own, neighbour.address.to_string());
        }
    }
    arrivals.retain(|arrival| arrival.from.is_ipv4() && (arrival.from != ANYONE || arrival.to.is_some()));
    arrivals
}

fn host_in(node: &Snapshot, range: IpNet) -> Option<IpAddr> {
    range.hosts().take(8).find(|&host| !node.is_local(host))
}

fn asymmetry(facts: &Facts, arrival: &Arrival) -> Option<Finding> {
    let node = &facts.snapshot;
    let return_route = RouteQuery { src: arrival.to, ..RouteQuery::to(arrival.from) };
    let is_symmetric =
        |routed: Routed| routed.next_hops().iter().any(|hop| hop.device == arrival.device.index);
    let routed @ Routed::By(route) = node.route(&return_route) else { return None };
    let back = node.link(routed.next_hops().first()?.device)?;
    // Then the sender is a local pod, or WireGuard has taken over from another tunnel in both directions.
    let comes_by_it_too =
        back.leads_to_pods(node) || back.kind.as_deref() == Some("wireguard") || !back.carrier;
    if comes_by_it_too || is_symmetric(routed) {
        return None;
    }
    let (device, sender) = (&arrival.device.name, &arrival.sender);
    // No packet shows which of the two paths the sender really takes, so deleting the route is only advice.
    let is_stray = route.destination.prefix_len() > 0
        && route.protocol != RTPROT_KERNEL
        && is_symmetric(node.without_route(route).route(&return_route));
    let fix = match is_stray {
        true => Fix::advice("If that route is not needed, delete it.")
            .with_node_command(&facts.node, words::route_deletion(node, route)),
        false => Fix::advice(format!(
            "Add a routing rule that sends the replies out of {device}, or make the sender use {}.",
            back.name
        )),
    };
    let what = format!(
        "strict rp_filter drops packets from {sender} that arrive on {device}: the return route uses {}",
        back.name
    );
    let (route, setting) = (words::route(node, route), device_sysctl(false, device, "rp_filter"));
    let finding = fault(Cause::RpFilter, what)
        .because(format!("The return route is {route}, and the effective value of {setting} is 1."))
        .because("Setting rp_filter to 2 (loose) would let the packets in, but the replies would still use that route.");
    Some(finding.fix(fix))
}
