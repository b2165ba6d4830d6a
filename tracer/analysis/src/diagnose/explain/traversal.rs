//! Which path the packet takes through the node: by the devices that the user named, or else by the routes.

use std::fmt;
use std::net::IpAddr;

use super::Question;
use crate::consistency::POD_BRIDGES;
use crate::kubernetes::Objects;
use podpath_netfilter::Way;
use podpath_recording::{RouteQuery, Snapshot, TABLE_LOCAL};

const NO_DEVICES: &str = "No device was named, so every path through the node was replayed. Choose one with --in, \
                          --out or --routes.";
const UNCLEAR_ROUTES: &str = "The routes do not decide the path, because the main table does not list all of \
                              the node's own addresses. Name the devices, or save the output of: \
                              ip route show table all";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traversal<'a> {
    pub way: Way,
    pub input: Option<&'a str>,
    pub output: Option<&'a str>,
}

/// Where the routes put an address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AddressLocation<'a> {
    Own,
    Behind(Option<&'a str>),
    /// It has no route, and may be an own address that the dump omits. Calico's tunnel address is one: it lies
    /// in a block that has a blackhole route.
    Unclear,
}

/// At least one, and with several a sentence that says why.
pub fn possible<'a>(
    question: &Question<'a>,
    objects: &Objects,
) -> (Vec<Traversal<'a>>, Option<&'static str>) {
    let (input, output) = (question.input, question.output);
    let by = |way, input| Traversal { way, input, output };
    let placed = |(address, _)| question.routes.map(|routes| locate(routes, address));
    let (source, destination) = (placed(question.from), placed(question.to));
    // Plain `ip route` omits some of the node's own addresses, but the node has only one among its pods'.
    let is_foreign = |(address, _), device: Option<&str>| {
        objects.pod_at(address).is_some()
            || question.routes.is_some_and(|routes| {
                lists_own_addresses(routes) || device.is_some_and(|device| POD_BRIDGES.contains(&device))
            })
    };
    let traversals = match (input, output, source) {
        (Some(_), Some(_), _) => vec![by(Way::Forwarded, input)],
        (Some(_), None, _) => match destination {
            Some(AddressLocation::Own) => vec![by(Way::ToNode, input)],
            Some(AddressLocation::Behind(device)) if device != input || is_foreign(question.to, device) => {
                vec![by(Way::Received, input)]
            }
            Some(AddressLocation::Behind(_)) => vec![by(Way::ToNode, input), by(Way::Forwarded, input)],
            _ if objects.pod_at(question.to.0).is_some() => vec![by(Way::Forwarded, input)],
            _ => vec![by(Way::ToNode, input)],
        },
        (None, Some(_), Some(AddressLocation::Behind(device))) => {
            match device != output || is_foreign(question.from, device) {
                true => vec![by(Way::Forwarded, device)],
                false => vec![by(Way::FromNode, None), by(Way::Forwarded, device)],
            }
        }
        (None, Some(_), None) if objects.pod_at(question.from.0).is_some() => vec![by(Way::Forwarded, None)],
        (None, Some(_), _) | (None, None, Some(AddressLocation::Own)) => vec![by(Way::FromNode, None)],
        (None, None, Some(AddressLocation::Behind(device))) => match destination {
            Some(AddressLocation::Unclear) => vec![by(Way::ToNode, device), by(Way::Forwarded, device)],
            Some(AddressLocation::Own) => vec![by(Way::ToNode, device)],
            _ => vec![by(Way::Received, device)],
        },
        (None, None, Some(AddressLocation::Unclear)) => {
            vec![by(Way::FromNode, None), by(Way::Received, None)]
        }
        (None, None, None) => [Way::ToNode, Way::Forwarded, Way::FromNode].map(|way| by(way, None)).into(),
    };
    let why = if question.routes.is_some() { UNCLEAR_ROUTES } else { NO_DEVICES };
    let premise = (traversals.len() > 1).then_some(why);
    (traversals, premise)
}

fn lists_own_addresses(routes: &Snapshot) -> bool {
    routes.routes.iter().any(|route| route.table == TABLE_LOCAL)
}

fn locate(routes: &Snapshot, address: IpAddr) -> AddressLocation<'_> {
    if routes.is_local(address) {
        return AddressLocation::Own;
    }
    let mut devices = routes.route(&RouteQuery::to(address)).next_hops().iter().map(|hop| hop.device);
    match devices.next() {
        Some(first) => {
            let only = routes.link(first).filter(|_| devices.all(|other| other == first));
            AddressLocation::Behind(only.map(|link| link.name.as_str()))
        }
        None if lists_own_addresses(routes) => AddressLocation::Behind(None),
        None => AddressLocation::Unclear,
    }
}

impl Traversal<'_> {
    /// Whether it is forwarded out of the device that it came in by.
    pub fn turns_back(&self, question: &Question<'_>) -> bool {
        let routed = || match locate(question.routes?, question.to.0) {
            AddressLocation::Behind(device) => device,
            _ => None,
        };
        self.input.is_some() && self.way != Way::ToNode && self.input == self.output.or_else(routed)
    }
}

impl fmt::Display for Traversal<'_> {
    /// As in `through the node, in by eth0, out by cali1`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.way {
            Way::ToNode => "to the node",
            Way::Forwarded | Way::Received => "through the node",
            Way::FromNode | Way::Loopback => "from the node",
        })?;
        for (direction, device) in [("in", self.input), ("out", self.output)] {
            if let Some(device) = device {
                write!(f, ", {direction} by {device}")?;
            }
        }
        Ok(())
    }
}
