//! Makes a check's connections, from the node or from inside a pod's network namespace. Each says something in
//! its port's own protocol, in a packet of the path's full size, and carries no credentials.

mod datagram;
mod socket;
mod speech;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use super::survey;
use crate::capture::snapshot::{Depth, Node};
use crate::cluster::protocol::Errand;
use crate::diagnose::check::{Aim, Ending, Seen, Speech};
use crate::recording::Time;

const AT_ONCE: usize = 64;
/// For each step of a connection. It outlasts two retransmissions, and the kernel's 3 s search for a neighbour.
const PATIENCE: Duration = Duration::from_millis(3300);

/// The longest that these errands can take.
pub fn longest(errands: &[Errand]) -> Duration {
    let mut by_client: BTreeMap<&[IpAddr], usize> = BTreeMap::new();
    errands.iter().for_each(|errand| *by_client.entry(&errand.from).or_default() += 1);
    let rounds: usize = by_client.values().map(|count| count.div_ceil(AT_ONCE)).sum();
    2 * PATIENCE * rounds as u32
}

pub(super) fn all(node: &Node, errands: &[Errand]) -> Vec<Seen> {
    let links = node.snapshot(Depth::Light, Time::default()).links;
    let tunnel_mtu = links.iter().filter(|it| it.up && it.tunnel.is_some()).map(|it| it.mtu as usize).min();
    let pods = if errands.iter().all(|it| it.from.is_empty()) { Vec::new() } else { survey::pods(node) };

    let mut by_client: BTreeMap<&[IpAddr], Vec<(usize, &Aim)>> = BTreeMap::new();
    for (place, errand) in errands.iter().enumerate() {
        by_client.entry(&errand.from).or_default().push((place, &errand.aim));
    }
    let mut seen = BTreeMap::new();
    for (from, aims) in by_client {
        let pod = pods.iter().find(|(_, own)| own.iter().any(|address| from.contains(address)));
        let made = match from.is_empty() {
            true => Some(Ok(several(&aims, tunnel_mtu))),
            false => pod.and_then(|(pod, _)| node.in_pod(pod, || several(&aims, tunnel_mtu))),
        };
        let why = match made {
            Some(Ok(made)) => {
                seen.extend(made);
                continue;
            }
            Some(Err(error)) => format!("cannot enter the pod's network namespace: {error}"),
            None => "no network namespace behind a veth of its node has the pod's address".to_owned(),
        };
        seen.extend(aims.iter().map(|&(place, _)| (place, Seen::only(Ending::NotTried(why.clone())))));
    }
    seen.into_values().collect()
}

/// A thread starts in the network namespace of the one that made it.
fn several(aims: &[(usize, &Aim)], tunnel_mtu: Option<usize>) -> Vec<(usize, Seen)> {
    let waiting = Mutex::new(aims.iter());
    let next = || waiting.lock().ok()?.next();
    let work =
        || std::iter::from_fn(next).map(|&(place, aim)| (place, one(aim, tunnel_mtu))).collect::<Vec<_>>();
    thread::scope(|scope| {
        let others = (1..aims.len().min(AT_ONCE)).map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let others: Vec<_> = others.flatten().collect();
        let mut seen = work();
        seen.extend(others.into_iter().filter_map(|other| other.join().ok()).flatten());
        seen
    })
}

fn one(aim: &Aim, tunnel_mtu: Option<usize>) -> Seen {
    let mut seen = Seen::only(Ending::TimedOut);
    let ending = match aim.speech {
        Speech::Dns => datagram::dns(aim, &mut seen),
        // The route to a Service's address says nothing of the way to its backend.
        Speech::Udp => datagram::udp(aim, tunnel_mtu.filter(|_| aim.node.is_none()), &mut seen),
        Speech::Echo => datagram::echo(aim, &mut seen),
        _ => stream::converse(aim, &mut seen),
    };
    seen.ending = ending.unwrap_or_else(|early| early);
    seen
}
