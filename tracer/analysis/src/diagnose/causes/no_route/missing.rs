//! Why a node lacks the route to another's pods, and what restores it.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::diagnose::case::Case;
use crate::diagnose::context::NodeAt;
use crate::path::Place;
use crate::{Change, Finding, Fix};
use podpath_recording::{Link, RouteQuery, Snapshot, TABLE_MAIN};

pub fn missing_route(
    case: &Case<'_>,
    finding: Finding,
    here: &NodeAt<'_>,
    state: &Snapshot,
    dst: IpAddr,
) -> Finding {
    let name = here.name();
    let Some((far, _)) = case.owner(dst).filter(|(far, place)| is_pod_address(far, *place, dst)) else {
        return finding.fix_advice(format!("Give {name} a route to {dst}."));
    };
    let range = pod_range(&far, dst).unwrap_or(dst.into());
    let finding = finding.because(format!("{name} has no route for {range}, the pods of {}.", far.name()));
    let (ours, theirs) = (tunnels(Some(state)), tunnels(far.state()));
    let restart = format!("Restart the network plugin's pod on {name}, so that it writes its routes again.");

    let in_use = |link: &&Link| theirs.clone().any(|other| other.name == link.name && other.up);
    if let Some(Link { name: down, .. }) = ours.clone().filter(in_use).find(|link| !link.up) {
        return finding
            .because(format!("Its tunnel device {down} is down, so the kernel removed its routes."))
            .fix_advice(format!(
                "Make sure that NetworkManager does not manage {down} (unmanaged-devices in its configuration). {restart}"
            ));
    }
    let never_set_up = |finding: Finding, lacking: &str, other: &str| {
        finding
            .because(format!(
                "{lacking} has no tunnel device, and {other} has one: the network plugin has not set up {lacking}."
            ))
            .fix(Fix::advice(format!(
                "Read the network plugin's log on {lacking}. It sets up a node only if the name that it is \
                 given matches the Node object, so compare the names too."
            )).with_node_command(lacking, ["podpath", "doctor"]))
    };
    match (ours.clone().any(|link| link.up), theirs.clone().any(|link| link.up)) {
        (false, true) => never_set_up(finding, name, far.name()),
        (true, false) => never_set_up(finding, far.name(), name),
        _ => match tunnel_to(here, &far, dst) {
            Some((via, device)) if here.node.netns == state.netns => finding
                .because(format!(
                    "The network plugin owns this route. If it disappears again, read the plugin's log on {name}."
                ))
                .fix(Fix::on_node(name,
                    [
                        "ip",
                        "route",
                        "replace",
                        &range.to_string(),
                        "via",
                        &via.to_string(),
                        "dev",
                        &device.name,
                        "onlink",
                    ],).making(Change::replace_route(range, device.index, Some(via)))),
            _ => finding.fix_advice(restart),
        },
    }
}

pub fn who_still_uses(gone: IpAddr) -> String {
    format!("Find out what still uses {gone}: a stale endpoint, DNS cache or configuration.")
}

fn tunnels(state: Option<&Snapshot>) -> impl Iterator<Item = &Link> + Clone {
    state.into_iter().flat_map(|state| &state.links).filter(|link| link.tunnel.is_some())
}

/// The far node's tunnel address and this node's device, where all but the route is in place between them.
fn tunnel_to<'a>(here: &NodeAt<'a>, far: &NodeAt<'_>, like: IpAddr) -> Option<(IpAddr, &'a Link)> {
    let own = here.node.full_near(here.node.netns, here.time)?;
    own.neighbours.iter().filter(|entry| entry.address.is_ipv6() == like.is_ipv6()).find_map(|entry| {
        let (ours, theirs) = (own.link(entry.device)?, far.state()?.device_of(entry.address)?);
        let has_peer = own.fdb.iter().any(|fdb| {
            let reachable = || !own.route(&RouteQuery::to(fdb.remote)).next_hops().is_empty();
            fdb.device == entry.device && Some(&fdb.mac) == entry.mac.as_ref() && reachable()
        });
        (ours.up && has_peer && entry.mac == theirs.mac).then_some((entry.address, ours))
    })
}

/// A pod's address, or a tunnel device's, which comes from the same range.
pub fn is_pod_address(at: &NodeAt<'_>, place: Place, address: IpAddr) -> bool {
    place != Place::Host
        || at.state().and_then(|state| state.device_of(address)).is_some_and(|link| link.tunnel.is_some())
}

/// The range that a node keeps for its pods, by its own blackhole or bridge route.
fn pod_range(at: &NodeAt<'_>, address: IpAddr) -> Option<IpNet> {
    let routes = at
        .state()?
        .routes
        .iter()
        .filter(|route| route.table == TABLE_MAIN && route.destination.contains(&address));
    let ranges = routes
        .filter(|route| route.next_hops.iter().all(|hop| hop.gateway.is_none()))
        .map(|route| route.destination);
    ranges.filter(|range| range.prefix_len() < range.max_prefix_len()).max_by_key(IpNet::prefix_len)
}
