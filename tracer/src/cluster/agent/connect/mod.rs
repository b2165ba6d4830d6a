//! Makes a check's connections, from the node or from inside a pod's network namespace. Each sends a request in
//! its port's own protocol, in a packet of the path's full size, and carries no credentials.

mod datagram;
mod messages;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use super::node_info;
use crate::cluster::protocol::ConnectRequest;
use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};
use podpath_capture::snapshot::{Depth, LocalNode};
use podpath_recording::Time;

const MAX_PARALLEL: usize = 64;
/// For each step of a connection. It outlasts two retransmissions, and the kernel's 3 s of neighbour resolution.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(3300);

/// The longest that these requests can take.
pub fn max_duration(requests: &[ConnectRequest]) -> Duration {
    let mut by_client: BTreeMap<&[IpAddr], usize> = BTreeMap::new();
    requests.iter().for_each(|request| *by_client.entry(&request.from).or_default() += 1);
    let rounds: usize = by_client.values().map(|count| count.div_ceil(MAX_PARALLEL)).sum();
    2 * ANSWER_TIMEOUT * rounds as u32
}

pub(super) fn all(node: &LocalNode, requests: &[ConnectRequest]) -> Vec<ClientResult> {
    let links = node.snapshot(Depth::Light, Time::default()).links;
    let tunnel_mtu = links.iter().filter(|it| it.up && it.tunnel.is_some()).map(|it| it.mtu as usize).min();
    let pods = if requests.iter().all(|it| it.from.is_empty()) { Vec::new() } else { node_info::pods(node) };

    let mut by_client: BTreeMap<&[IpAddr], Vec<(usize, &Destination)>> = BTreeMap::new();
    for (place, request) in requests.iter().enumerate() {
        by_client.entry(&request.from).or_default().push((place, &request.destination));
    }
    let mut seen = BTreeMap::new();
    for (from, destinations) in by_client {
        let pod = pods.iter().find(|(_, own)| own.iter().any(|address| from.contains(address)));
        let made = match from.is_empty() {
            true => Some(Ok(in_parallel(&destinations, tunnel_mtu))),
            false => pod.and_then(|(pod, _)| node.in_pod(pod, || in_parallel(&destinations, tunnel_mtu))),
        };
        let why = match made {
            Some(Ok(made)) => {
                seen.extend(made);
                continue;
            }
            Some(Err(error)) => format!("cannot enter the pod's network namespace: {error}"),
            None => "no network namespace behind a veth of its node has the pod's address".to_owned(),
        };
        seen.extend(
            destinations
                .iter()
                .map(|&(place, _)| (place, ClientResult::only(ConnectOutcome::NotTried(why.clone())))),
        );
    }
    seen.into_values().collect()
}

/// A thread starts in the network namespace of the one that made it.
fn in_parallel(
    destinations: &[(usize, &Destination)],
    tunnel_mtu: Option<usize>,
) -> Vec<(usize, ClientResult)> {
    let waiting = Mutex::new(destinations.iter());
    let next = || waiting.lock().ok()?.next();
    let work = || {
        std::iter::from_fn(next)
            .map(|&(place, destination)| (place, one(destination, tunnel_mtu)))
            .collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let others = (1..destinations.len().min(MAX_PARALLEL))
            .map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let others: Vec<_> = others.flatten().collect();
        let mut seen = work();
        seen.extend(others.into_iter().filter_map(|other| other.join().ok()).flatten());
        seen
    })
}

fn one(destination: &Destination, tunnel_mtu: Option<usize>) -> ClientResult {
    let mut seen = ClientResult::only(ConnectOutcome::TimedOut);
    let ending = match destination.app_protocol {
        AppProtocol::Dns => datagram::dns(destination, &mut seen),
        // The route to a Service's address says nothing about the path to its backend.
        AppProtocol::Udp => {
            datagram::udp(destination, tunnel_mtu.filter(|_| destination.node.is_none()), &mut seen)
        }
        AppProtocol::Echo => datagram::echo(destination, &mut seen),
        _ => stream::exchange(destination, &mut seen),
    };
    seen.ending = ending.unwrap_or_else(|early| early);
    seen
}
