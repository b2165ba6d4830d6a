//! Makes a check's connections, from the network namespace of the calling thread. Each sends a request in its port's
//! own protocol, in a packet of the path's full size, and carries no credentials.

mod certificate;
mod datagram;
mod dns;
mod http;
pub mod resolver;
mod socket;
mod stream;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

pub use self::certificate::{Authorities, CLUSTER_BUNDLE};
use self::socket::OrOutcome;
use self::stream::Stream;
use super::protocol::ConnectRequest;
use podpath_analysis::diagnose::check::{AppProtocol, Client, ClientResult, ConnectOutcome, Destination};

/// For each client.
const MAX_PARALLEL: usize = 64;
/// The most timeouts that one connection or lookup can take.
const MAX_STEPS: u32 = 5;

/// What a client's connections need to know of its machine.
#[derive(Default)]
pub struct Surroundings {
    pub authorities: Authorities,
    /// The smallest MTU of the node's tunnels.
    pub tunnel_mtu: Option<usize>,
}

/// The longest that these requests can take.
pub fn max_duration(requests: &[ConnectRequest]) -> Duration {
    let mut by_client: BTreeMap<&Client, usize> = BTreeMap::new();
    requests.iter().for_each(|request| *by_client.entry(&request.client).or_default() += 1);
    let rounds = by_client.values().max().map_or(0, |count| count.div_ceil(MAX_PARALLEL) as u32);
    requests
        .iter()
        .map(|request| request.delay + MAX_STEPS * rounds * request.timeout)
        .max()
        .unwrap_or_default()
}

/// The results are in the requests' order. A thread starts in the network namespace of the one that made it.
pub fn all(requests: &[&ConnectRequest], surroundings: &Surroundings) -> Vec<ClientResult> {
    let (began, waiting) = (Instant::now(), Mutex::new(requests.iter().enumerate()));
    let make = |(place, request): (usize, &&ConnectRequest)| {
        thread::sleep(request.delay.saturating_sub(began.elapsed()));
        (place, one(request, surroundings))
    };
    let work = || std::iter::from_fn(|| waiting.lock().ok()?.next()).map(make).collect::<Vec<_>>();
    let mut seen = thread::scope(|scope| {
        let others =
            (1..requests.len().min(MAX_PARALLEL)).map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let others: Vec<_> = others.flatten().collect();
        let mut seen = BTreeMap::from_iter(work());
        seen.extend(others.into_iter().filter_map(|other| other.join().ok()).flatten());
        seen
    });
    let lost = || ClientResult::only(ConnectOutcome::NotTried("its thread failed".to_owned()));
    (0..requests.len()).map(|place| seen.remove(&place).unwrap_or_else(lost)).collect()
}

fn one(request: &ConnectRequest, surroundings: &Surroundings) -> ClientResult {
    let (destination, timeout) = (&request.destination, request.timeout);
    let mut seen = ClientResult::only(ConnectOutcome::TimedOut);
    let ending = match destination.app_protocol {
        AppProtocol::Dns => dns::over_udp(destination, timeout, &mut seen),
        // The route to a Service's address says nothing about the path to its backend.
        AppProtocol::Udp => datagram::udp(
            destination,
            surroundings.tunnel_mtu.filter(|_| destination.node.is_none()),
            &mut seen,
        ),
        AppProtocol::Echo => datagram::echo(destination, timeout, &mut seen),
        _ => over_tcp(request, surroundings, &mut seen),
    };
    seen.ending = ending.unwrap_or_else(|early| early);
    seen
}

fn over_tcp(
    request: &ConnectRequest,
    surroundings: &Surroundings,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let destination: &Destination = &request.destination;
    let stream = &mut Stream::connect(destination.address, request.connect_timeout, request.timeout, seen)?;
    let ending = match destination.app_protocol {
        AppProtocol::Handshake => return Ok(ConnectOutcome::Answered),
        AppProtocol::DnsOverTcp => dns::over_tcp(stream, destination, seen),
        AppProtocol::Tls | AppProtocol::Https => {
            tls::exchange(stream, destination, &surroundings.authorities, seen)
        }
        _ => http::exchange(stream, destination, seen),
    };
    (seen.full_request, seen.full_reply) = (stream.full_request, stream.full_reply);
    ending
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn random_id() -> u16 {
    RandomState::new().hash_one(0) as u16
}
