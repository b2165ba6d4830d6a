//! When only some connections between a client and a target fail: what do those have that the others lack?

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;

use super::words;
use crate::diagnose::FlowReport;

/// Past this many, the delivered flows are too varied for an absence among them to mean much.
const MAX_TRAITS: usize = 64;
/// With fewer flows on either side, a pattern in ports or times is too likely to be chance.
const MIN_FOR_PATTERN: u64 = 5;

/// In the order of how much they explain: a backend implies its tunnel and its devices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Trait {
    Backend(SocketAddr),
    Tunnel(IpAddr, IpAddr),
    Device { node: String, device: String },
}

impl fmt::Display for Trait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend(backend) => write!(f, "went to the backend {backend}"),
            Self::Tunnel(from, to) => write!(f, "took the tunnel from {from} to {to}"),
            Self::Device { node, device } => write!(f, "passed {device} on {node}"),
        }
    }
}

fn traits(flow: &FlowReport) -> impl Iterator<Item = Trait> {
    let backend = (flow.server.address != flow.dst)
        .then(|| Trait::Backend(SocketAddr::new(flow.server.address, flow.server.port.unwrap_or_default())));
    let tunnels = flow.hops.iter().filter_map(|hop| hop.tunnel.as_ref());
    let devices = flow.hops.iter().filter(|hop| hop.pod.is_none()).filter_map(|hop| {
        hop.device.as_ref().map(|device| Trait::Device { node: hop.node.clone(), device: device.clone() })
    });
    backend.into_iter().chain(tunnels.map(|tunnel| Trait::Tunnel(tunnel.src, tunnel.dst))).chain(devices)
}

/// The extent of some flows in time and in source ports.
#[derive(Clone, Copy)]
struct Extent {
    count: u64,
    began: (Timestamp, Timestamp),
    ports: (Option<u16>, Option<u16>),
    odd_ports: u64,
}

impl Extent {
    fn of(flow: &FlowReport) -> Self {
        Self {
            count: 1,
            began: (flow.first_seen, flow.first_seen),
            ports: (flow.sport, flow.sport),
            odd_ports: flow.sport.map_or(0, |port| u64::from(port % 2)),
        }
    }

    fn with(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            began: (self.began.0.min(other.began.0), self.began.1.max(other.began.1)),
            ports: (self.ports.0.min(other.ports.0), self.ports.1.max(other.ports.1)),
            odd_ports: self.odd_ports + other.odd_ports,
        }
    }
}

/// What any of the delivered flows had.
#[derive(Default)]
pub struct Seen {
    traits: BTreeSet<Trait>,
    extent: Option<Extent>,
}

impl Seen {
    pub fn add(&mut self, flow: &FlowReport) {
        if self.traits.len() < MAX_TRAITS {
            self.traits.extend(traits(flow));
        }
        let extent = Extent::of(flow);
        self.extent = Some(self.extent.map_or(extent, |earlier| earlier.with(extent)));
    }
}

/// What all of the failed flows had.
pub struct Shared {
    traits: BTreeSet<Trait>,
    extent: Extent,
}

impl Shared {
    pub fn of(flow: &FlowReport) -> Self {
        Self { traits: traits(flow).collect(), extent: Extent::of(flow) }
    }

    pub fn add(&mut self, flow: &FlowReport) {
        self.traits = traits(flow).filter(|found| self.traits.contains(found)).collect();
        self.extent = self.extent.with(Extent::of(flow));
    }

    /// A sentence on what sets the failed flows apart, or none if no flow was delivered.
    pub fn against(&self, delivered: &Seen) -> Option<String> {
        let (bad, good) = (self.extent, delivered.extent?);
        let these = if bad.count == 1 { "The failed one" } else { "All the failed ones" };
        let own = self.traits.difference(&delivered.traits).next();
        let own = own.filter(|_| delivered.traits.len() < MAX_TRAITS).map(Trait::to_string);
        Some(match own.or_else(|| port_pattern(bad, good)) {
            Some(own) => format!("{these} {own}, and no delivered one did."),
            None => match time_pattern(bad, good) {
                Some(when) => format!("{these} began {when}."),
                None => format!("{these} took the same way as those that were delivered."),
            },
        })
    }
}

fn port_pattern(bad: Extent, good: Extent) -> Option<String> {
    let (low, high) = bad.ports.0.zip(bad.ports.1)?;
    let apart = Some(high) < good.ports.0 || good.ports.1 < Some(low);
    let enough = bad.count.min(good.count) >= MIN_FOR_PATTERN;
    // Ports that merely rise with time say nothing that the times don't.
    let interleaved = bad.began.0 <= good.began.1 && good.began.0 <= bad.began.1;
    if apart && low == high && bad.count > 1 {
        Some(format!("came from port {low}"))
    } else if enough && apart && interleaved {
        Some(format!("came from ports {low} to {high}"))
    } else if enough && bad.odd_ports == bad.count && good.odd_ports == 0 {
        Some("came from an odd port".to_owned())
    } else if enough && bad.odd_ports == 0 && good.odd_ports == good.count {
        Some("came from an even port".to_owned())
    } else {
        None
    }
}

fn time_pattern(bad: Extent, good: Extent) -> Option<String> {
    let span = |extent: Extent| extent.began.1.duration_since(extent.began.0).as_secs_f64();
    let (from, to) = (words::clock(bad.began.0), words::clock(bad.began.1));
    if bad.began.0 > good.began.1 {
        Some(format!("after the last delivered one, from {from} UTC on"))
    } else if bad.began.1 < good.began.0 {
        Some(format!("before the first delivered one, by {to} UTC"))
    } else if bad.count >= MIN_FOR_PATTERN && span(bad) * 4.0 < span(good) {
        Some(if from == to { format!("at {from} UTC") } else { format!("between {from} and {to} UTC") })
    } else {
        None
    }
}
