//! What `ip route` and `ip rule` print, as a snapshot with the routes, their devices and the addresses that they show.

use std::net::IpAddr;

use anyhow::ensure;
use foldhash::{HashMap, HashSet};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::routing_rules;
use podpath_recording::{
    Address, IfIndex, Link, NextHop, RTPROT_KERNEL, Route, RouteKind, RoutingAction, RoutingRule, Section,
    Snapshot, TABLE_LOCAL, TABLE_MAIN,
};

/// `ip` prints no protocol for this one, which its own `route add` sets.
const RTPROT_BOOT: u8 = 3;
const TABLE_DEFAULT: u32 = 253;
/// Tables that are printed by name get numbers from here down.
const NAMED_TABLES: u32 = u32::MAX;

#[derive(Default)]
struct Reader<'a> {
    host: Snapshot,
    devices: HashMap<&'a str, IfIndex>,
    last_index: u32,
    tables: HashMap<&'a str, u32>,
    /// The last route was an IPv6 one, which is all that says so of some default routes.
    ipv6: bool,
}

/// Lines that are not routes are skipped.
pub fn parse_routes(text: &str) -> anyhow::Result<Snapshot> {
    parse_routes_of(text, &[])
}

/// The same, for a host that has these links. Those that only the routes name follow them.
pub fn parse_routes_of(text: &str, links: &[Link]) -> anyhow::Result<Snapshot> {
    let mut reader = Reader {
        host: Snapshot { links: links.to_vec(), ..Snapshot::default() },
        devices: links.iter().map(|link| (link.name.as_str(), link.index)).collect(),
        last_index: links.iter().map(|link| link.index.0).max().unwrap_or(0),
        ..Reader::default()
    };
    // `ip -o` joins a route's lines with backslashes.
    for line in text.split(['\n', '\\']) {
        let words: Vec<&str> = line.split_whitespace().skip_while(|&word| word == ">").collect();
        match routing_rules::rule(&words, |name| reader.table(name)) {
            Some(rule) => reader.host.routing_rules.push(rule),
            None => drop(reader.line(&words)),
        }
    }
    // The routes show only some of the addresses, and of a link only its name.
    let mut host = Snapshot { sections: [Section::Links, Section::Routes].into(), ..reader.host };
    ensure!(
        !host.routes.is_empty(),
        "there is no route in it; save the output of `ip route` (`ip -6 route` for IPv6)"
    );
    // Several commands may have listed one route.
    let mut seen = HashSet::default();
    host.routes.retain(|route| {
        let hops: Vec<_> = route.next_hops.iter().map(|hop| (hop.device, hop.gateway)).collect();
        seen.insert((route.table, route.destination, route.metric, route.kind as u8, hops))
    });
    host.routing_rules = routing_rules::with_families(&host.routing_rules);
    doubt_unlisted_tables(&mut host);
    // Which packets another table is for is in `ip rule`. Without that, where one has a route, the answer is not known.
    let mut others: Vec<(bool, u32)> =
        host.routes.iter().map(|route| (route.destination.addr().is_ipv6(), route.table)).collect();
    let has_rules = |ipv6: bool| host.routing_rules.iter().any(|rule| rule.ipv6 == ipv6);
    others.retain(|&(ipv6, table)| table != TABLE_LOCAL && table != TABLE_MAIN && !has_rules(ipv6));
    others.sort_unstable();
    others.dedup();
    for (ipv6, other) in others {
        let rule = |(priority, table)| RoutingRule {
            ipv6,
            priority,
            partial: table == other,
            action: RoutingAction::Table(table),
            ..RoutingRule::default()
        };
        host.routing_rules.extend([(0, TABLE_LOCAL), (1, other), (2, TABLE_MAIN)].map(rule));
    }
    Ok(host)
}

/// Plain `ip route` lists only the main table. A rule that looks in another then leads to routes that are not known.
fn doubt_unlisted_tables(host: &mut Snapshot) {
    if host.routes.iter().any(|route| route.table == TABLE_LOCAL) {
        return;
    }
    let mut listed: Vec<u32> = host.routes.iter().map(|route| route.table).collect();
    listed.extend([TABLE_LOCAL, TABLE_MAIN, TABLE_DEFAULT]);
    listed.sort_unstable();
    for rule in &mut host.routing_rules {
        if matches!(rule.action, RoutingAction::Table(table) if listed.binary_search(&table).is_err()) {
            (rule.partial, rule.action) = (true, RoutingAction::Goto(rule.priority));
        }
    }
}

impl<'a> Reader<'a> {
    fn table(&mut self, name: &'a str) -> u32 {
        let unused = NAMED_TABLES - self.tables.len() as u32;
        match name {
            "local" => TABLE_LOCAL,
            "main" => TABLE_MAIN,
            "default" => TABLE_DEFAULT,
            _ => name.parse().unwrap_or_else(|_| *self.tables.entry(name).or_insert(unused)),
        }
    }

    fn line(&mut self, words: &[&'a str]) -> Option<()> {
        let after = |key: &str| words.iter().skip_while(|word| **word != key).nth(1).copied();
        let (&first, rest) = words.split_first()?;
        if first == "nexthop" {
            let hop = NextHop {
                device: self.device(after("dev")?),
                gateway: after("via").and_then(|word| word.parse().ok()),
            };
            self.host.routes.last_mut()?.next_hops.push(hop);
            return Some(());
        }
        let (kind, destination) = match kind(first) {
            Some(kind) => (kind, *rest.first()?),
            None if ["dev", "via", "proto", "metric", "nhid"].iter().any(|key| words.contains(key))
                || rest.is_empty() =>
            {
                (RouteKind::Unicast, first)
            }
            None => return None,
        };
        let gateway: Option<IpAddr> = after("via").and_then(|word| word.parse().ok());
        let source: Option<IpAddr> = after("src").and_then(|word| word.parse().ok());
        let destination = match destination {
            "default"
                if gateway
                    .or(source)
                    .map_or(self.ipv6 || words.contains(&"pref"), |address| address.is_ipv6()) =>
            {
                Ipv6Net::default().into()
            }
            "default" => Ipv4Net::default().into(),
            word => prefix(word)?.trunc(),
        };
        self.ipv6 = destination.addr().is_ipv6();
        let device = after("dev").map(|name| self.device(name));
        let table = match after("table") {
            Some(name) => self.table(name),
            None if matches!(kind, RouteKind::Local | RouteKind::Broadcast) => TABLE_LOCAL,
            None => TABLE_MAIN,
        };
        let own = if kind == RouteKind::Local { Some(destination.addr()) } else { source };
        if let Some(own) = own {
            // Only the kernel's own routes are sure to be on the device that has the address.
            let device = device.filter(|_| after("proto") == Some("kernel")).unwrap_or_default();
            let address = Address { device, net: own.into() };
            if !self.host.addresses.iter().rev().take(64).any(|known| *known == address) {
                self.host.addresses.push(address);
            }
        }
        let next_hops = device.map(|device| NextHop { device, gateway }).into_iter().collect();
        let metric = after("metric").and_then(|word| word.parse().ok()).unwrap_or(0);
        self.host.routes.push(Route {
            table,
            destination,
            kind,
            next_hops,
            source,
            metric,
            protocol: after("proto").map_or(RTPROT_BOOT, protocol),
            mtu: words.iter().skip_while(|word| **word != "mtu").take(3).find_map(|word| word.parse().ok()),
        });
        Some(())
    }

    fn device(&mut self, name: &'a str) -> IfIndex {
        *self.devices.entry(name).or_insert_with(|| {
            self.last_index = self.last_index.wrapping_add(1);
            let index = IfIndex(self.last_index);
            self.host.links.push(Link { index, name: name.to_owned(), ..Link::default() });
            index
        })
    }
}

/// `ip` prints a single address without its length.
pub(super) fn prefix(word: &str) -> Option<IpNet> {
    word.parse().ok().or_else(|| word.parse::<IpAddr>().ok().map(IpNet::from))
}

/// By iproute2's names. One that a node defines for itself counts as `static`.
fn protocol(word: &str) -> u8 {
    match word {
        "kernel" => RTPROT_KERNEL,
        "boot" => RTPROT_BOOT,
        "ra" => 9,
        "zebra" => 11,
        "bird" => 12,
        "dhcp" => 16,
        "bgp" => 186,
        _ => word.parse().unwrap_or(4),
    }
}

fn kind(word: &str) -> Option<RouteKind> {
    Some(match word {
        "unicast" => RouteKind::Unicast,
        "local" => RouteKind::Local,
        "broadcast" => RouteKind::Broadcast,
        "anycast" => RouteKind::Anycast,
        "multicast" => RouteKind::Multicast,
        "blackhole" => RouteKind::Blackhole,
        "unreachable" => RouteKind::Unreachable,
        "prohibit" => RouteKind::Prohibit,
        "throw" => RouteKind::Throw,
        _ => return None,
    })
}
