//! One host's outputs as a snapshot. An output that is only an error message counts as missing.

mod certificates;
mod devices;
mod identity;
mod links;
mod rules;
mod tables;

use std::collections::BTreeSet;

use ipnet::IpNet;
use podpath_netfilter::{parse_routes, parse_routes_of};
use podpath_recording::{
    Address, Link, Names, NextHop, RTPROT_KERNEL, Route, RouteKind, Section, Snapshot, TABLE_LOCAL,
};

pub(crate) use self::identity::Identity;
use crate::output::{Family, Output, Outputs};

pub struct Node {
    /// Its hostname, or else the name of its folder.
    pub name: String,
    pub has_hostname: bool,
    pub kernel: Option<String>,
    pub snapshot: Snapshot,
    /// Only with the kubelet's certificates.
    pub names: Option<Names>,
    /// The devices' kinds and a tunnel's port are inferred from their names, because no output shows them.
    pub has_inferred_devices: bool,
    /// What was assumed in reading it, each as a sentence.
    pub premises: Vec<String>,
}

impl Node {
    /// `None` if the outputs show nothing of its network.
    pub(crate) fn read(identity: Identity, mut outputs: Outputs) -> Option<Self> {
        outputs.retain(|output, text| Self::can_use(output, text));
        let (mut snapshot, mut premises) = (topology(&outputs), Vec::new());
        tables::add_all(&outputs, &mut snapshot);
        if let Some(firewall) = rules::firewall(&outputs, &snapshot, &mut premises) {
            snapshot.set_firewall(firewall);
        }
        let has_inferred_devices =
            !outputs.keys().any(|it| matches!(it, Output::Links { is_detailed: true, .. }));
        if has_inferred_devices {
            devices::infer_kinds(&mut snapshot, &outputs, &mut premises);
        }
        devices::mark_pods(&mut snapshot);
        (snapshot.has(Section::Links) || snapshot.has(Section::Firewall)).then(|| Self {
            kernel: outputs.get(&Output::Uname).and_then(|text| Some(text.split(' ').nth(2)?.to_owned())),
            names: certificates::names(&outputs, &identity),
            has_hostname: identity.hostname.is_some(),
            name: identity.hostname.unwrap_or(identity.folder),
            snapshot,
            has_inferred_devices,
            premises,
        })
    }

    /// Whether the text is that command's output, and not its error.
    pub(crate) fn can_use(output: &Output, text: &str) -> bool {
        let is_empty = text.trim().is_empty();
        match output {
            Output::Hostname => text.split_whitespace().count() == 1,
            Output::Uname => text.starts_with("Linux "),
            Output::Modules => text.lines().any(|line| line.starts_with("Module ")),
            Output::Links { .. } => text.lines().any(links::starts_link),
            Output::Routes { .. } => is_empty || parse_routes(text).is_ok(),
            Output::RoutingRules(_) => text.contains(" lookup "),
            Output::NoLegacyTable { .. } | Output::Certificate(_) => true,
            Output::Iptables(_) | Output::Nftables { .. } | Output::NftTableNames | Output::Ipsets => {
                is_empty || rules::can_use(output, text)
            }
            _ => tables::can_use(output, text),
        }
    }
}

/// The links, addresses, routes and routing rules.
fn topology(outputs: &Outputs) -> Snapshot {
    let mut snapshot = links::read(outputs);
    let mut text = String::new();
    for (output, printed) in outputs {
        match output {
            // A route of a table that the command named does not repeat that name.
            Output::Routes { table: Some(table), .. } => text.extend(printed.lines().map(|line| {
                let is_route =
                    !line.is_empty() && !line.starts_with([' ', '\t']) && !line.contains(" table ");
                if is_route { format!("{line} table {table}\n") } else { format!("{line}\n") }
            })),
            Output::Routes { .. } | Output::RoutingRules(_) => text.extend([printed, "\n"]),
            _ => {}
        }
    }
    let has_main_table = outputs.keys().any(|output| match output {
        Output::Routes { family, table } => {
            *family != Family::V6 && table.as_deref().is_none_or(|table| table == "main")
        }
        _ => false,
    });
    let Some(routed) = parse_routes_of(&text, &snapshot.links).ok().filter(|_| has_main_table) else {
        return snapshot;
    };
    // A device that is down has no routes.
    let named = routed.links.into_iter().skip(snapshot.links.len());
    snapshot.links.extend(named.map(|link| Link {
        up: true,
        carrier: true,
        loopback: link.name == "lo",
        ..link
    }));
    (snapshot.routes, snapshot.routing_rules) = (routed.routes, routed.routing_rules);
    snapshot.sections.extend([Section::Links, Section::Routes]);
    let has_rules = outputs.keys().any(|output| matches!(output, Output::RoutingRules(_)));
    snapshot.sections.extend(has_rules.then_some(Section::RoutingRules));
    complete_addresses(&mut snapshot);
    snapshot
}

/// The kernel keeps a local route for each address, so either list gives the other.
fn complete_addresses(snapshot: &mut Snapshot) {
    let local = || snapshot.routes.iter().filter(|it| it.table == TABLE_LOCAL && it.kind == RouteKind::Local);
    let listed: BTreeSet<bool> = local().map(|route| route.destination.addr().is_ipv6()).collect();
    if !snapshot.has(Section::Addresses) && !listed.is_empty() {
        let address = |route: &Route| {
            let (own, device) =
                (route.source.unwrap_or(route.destination.addr()), route.next_hops.first()?.device);
            let is_subnet = |it: &&Route| {
                (it.kind, it.protocol) == (RouteKind::Unicast, RTPROT_KERNEL)
                    && it.covers(own)
                    && it.next_hops.iter().any(|hop| hop.device == device)
            };
            let subnet = snapshot.routes.iter().find(is_subnet).unwrap_or(route);
            Some(Address { device, net: IpNet::new(own, subnet.destination.prefix_len()).ok()? })
        };
        snapshot.addresses = local().filter_map(address).collect();
        snapshot.sections.insert(Section::Addresses);
    }
    let unlisted = snapshot.addresses.iter().filter(|own| !listed.contains(&own.net.addr().is_ipv6()));
    snapshot.routes.extend(unlisted.map(|own| Route {
        table: TABLE_LOCAL,
        destination: own.net.addr().into(),
        kind: RouteKind::Local,
        next_hops: vec![NextHop { device: own.device, gateway: None }],
        protocol: RTPROT_KERNEL,
        ..Route::default()
    }));
}
