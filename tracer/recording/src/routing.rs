//! Where the kernel would route a packet, according to a snapshot.

use std::net::IpAddr;

use crate::{Address, Mark, NextHop, Route, RouteKind, RoutingAction, RoutingRule, Section, Snapshot};

/// The protocol of a route that the kernel added for an address.
pub const RTPROT_KERNEL: u8 = 2;
const TABLE_DEFAULT: u32 = 253;
pub const TABLE_MAIN: u32 = 254;
pub const TABLE_LOCAL: u32 = 255;
/// What the kernel's own three rules look in.
const DEFAULT_TABLES: [u32; 3] = [TABLE_LOCAL, TABLE_MAIN, TABLE_DEFAULT];

#[derive(Clone, Copy, Debug)]
pub struct RouteQuery<'a> {
    pub dst: IpAddr,
    pub src: Option<IpAddr>,
    /// Absent for a packet of the namespace's own.
    pub input: Option<&'a str>,
    pub mark: Mark,
}

impl RouteQuery<'_> {
    pub fn to(dst: IpAddr) -> Self {
        Self { dst, src: None, input: None, mark: Mark(0) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routed<'a> {
    /// The best route, which may be a blackhole or a local one.
    By(&'a Route),
    /// A routing rule discards the packet.
    Denied(&'a RoutingRule),
    NoRoute,
    /// The answer depends on what the snapshot lacks: a section, or a selector of a routing rule.
    Unsure,
}

impl<'a> Routed<'a> {
    /// Empty unless the packet is sent on.
    pub fn next_hops(self) -> &'a [NextHop] {
        match self {
            Self::By(route) if route.kind == RouteKind::Unicast => &route.next_hops,
            _ => &[],
        }
    }
}

impl Snapshot {
    /// The routing as it would be without one route.
    pub fn without_route(&self, route: &Route) -> Self {
        let routes = self.routes.iter().filter(|other| *other != route).cloned().collect();
        let sections =
            [Section::Routes, Section::RoutingRules].into_iter().filter(|&it| self.has(it)).collect();
        Self { sections, routes, routing_rules: self.routing_rules.clone(), ..Self::default() }
    }

    /// The longest match in one table.
    pub fn best_route(&self, table: u32, dst: IpAddr) -> Option<&Route> {
        self.routing_tables().best_route(table, dst)
    }

    /// Where the kernel would send the packet. `Unsure` if a missing section could change the answer.
    pub fn route(&self, query: &RouteQuery<'_>) -> Routed<'_> {
        let is_in_custom_table =
            |route: &Route| !DEFAULT_TABLES.contains(&route.table) && route.destination.contains(&query.dst);
        let lacks_rules = !self.has(Section::RoutingRules) && self.routing_rules.is_empty();
        if !self.has(Section::Routes) || (lacks_rules && self.routes.iter().any(is_in_custom_table)) {
            return Routed::Unsure;
        }
        self.routing_tables().route(query)
    }

    /// The routing rule that decides [`Self::route`], unless it is one that every namespace has.
    pub fn deciding_rule(&self, query: &RouteQuery<'_>) -> Option<&RoutingRule> {
        self.routing_tables().route_and_rule(query).1.filter(|rule| !rule.is_default())
    }

    /// Where the packet would go if these were the routing rules.
    pub fn route_with<'a>(&'a self, rules: &'a [RoutingRule], query: &RouteQuery<'_>) -> Routed<'a> {
        RoutingTables { routes: &self.routes, rules }.route(query)
    }
}

impl Route {
    /// As `IpNet::contains`, in a few instructions: a look-up asks each of a node's thousands of routes.
    #[inline]
    pub fn covers(&self, address: IpAddr) -> bool {
        let shared_bits = match (self.destination.addr(), address) {
            (IpAddr::V4(own), IpAddr::V4(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.destination.prefix_len().into()
    }
}

impl RoutingRule {
    /// Whether it is one of the kernel's own three, at whatever priority.
    pub fn is_default(&self) -> bool {
        let plain = Self { ipv6: self.ipv6, priority: self.priority, action: self.action, ..Self::default() };
        *self == plain
            && matches!(self.action, RoutingAction::Table(table) if DEFAULT_TABLES.contains(&table))
    }
}

/// A namespace's routes and routing rules, taken as complete.
#[derive(Clone, Copy)]
pub(crate) struct RoutingTables<'a> {
    pub routes: &'a [Route],
    pub rules: &'a [RoutingRule],
}

impl<'a> RoutingTables<'a> {
    pub fn is_local(self, addresses: &[Address], address: IpAddr) -> bool {
        address.is_loopback()
            || addresses.iter().any(|own| own.net.addr() == address)
            || self.routes.iter().any(|route| {
                route.table == TABLE_LOCAL && route.kind == RouteKind::Local && route.covers(address)
            })
    }

    pub fn best_route(self, table: u32, dst: IpAddr) -> Option<&'a Route> {
        self.routes
            .iter()
            .filter(|route| route.table == table && route.covers(dst))
            .min_by_key(|route| (std::cmp::Reverse(route.destination.prefix_len()), route.metric))
    }

    /// Walks the routing rules as the kernel does. If there are none, the kernel's default three apply.
    pub fn route(self, query: &RouteQuery<'_>) -> Routed<'a> {
        self.route_and_rule(query).0
    }

    fn route_and_rule(self, query: &RouteQuery<'_>) -> (Routed<'a>, Option<&'a RoutingRule>) {
        let mut rules: Vec<&RoutingRule> =
            self.rules.iter().filter(|rule| rule.ipv6 == query.dst.is_ipv6()).collect();
        if rules.is_empty() {
            let mut tables = DEFAULT_TABLES.into_iter();
            let route = tables.find_map(|table| self.deciding_route(table, query.dst));
            return (route.map_or(Routed::NoRoute, Routed::By), None);
        }
        rules.sort_by_key(|rule| rule.priority);
        let mut resume_at = 0;
        for rule in rules {
            let selected = selects(rule, query);
            let unsure = selected && rule.partial;
            if rule.priority < resume_at || (selected == rule.invert && !unsure) {
                continue;
            }
            let answer = match rule.action {
                RoutingAction::Table(table) => self
                    .deciding_route(table, query.dst)
                    .filter(|route| {
                        rule.suppress_prefix_length.is_none_or(|most| route.destination.prefix_len() > most)
                    })
                    .map(Routed::By),
                RoutingAction::Goto(_) if unsure => Some(Routed::Unsure),
                RoutingAction::Goto(priority) => {
                    resume_at = priority;
                    None
                }
                RoutingAction::Blackhole | RoutingAction::Unreachable | RoutingAction::Prohibit => {
                    Some(Routed::Denied(rule))
                }
                RoutingAction::Other => None,
            };
            if let Some(answer) = answer {
                return if unsure { (Routed::Unsure, None) } else { (answer, Some(rule)) };
            }
        }
        (Routed::NoRoute, None)
    }

    fn deciding_route(self, table: u32, dst: IpAddr) -> Option<&'a Route> {
        self.best_route(table, dst).filter(|route| route.kind != RouteKind::Throw)
    }
}

fn selects(rule: &RoutingRule, query: &RouteQuery<'_>) -> bool {
    rule.from.is_none_or(|net| net.prefix_len() == 0 || query.src.is_some_and(|src| net.contains(&src)))
        && rule.to.is_none_or(|net| net.contains(&query.dst))
        && rule.input.as_deref().is_none_or(|name| name == query.input.unwrap_or("lo"))
        // Only a socket that is bound to a device has an output device before routing.
        && rule.output.is_none()
        && rule.mark.is_none_or(|(value, mask)| (query.mark.0 ^ value.0) & mask.0 == 0)
}

/// The name of a device's own sysctl, as in `net.ipv4.conf.eth0.rp_filter`.
pub fn device_sysctl(ipv6: bool, device: &str, setting: &str) -> String {
    format!("net.{}.conf.{}.{setting}", if ipv6 { "ipv6" } else { "ipv4" }, device.replace('.', "/"))
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::IfIndex;

    fn with_routing() -> Snapshot {
        Snapshot { sections: [Section::Routes, Section::RoutingRules].into(), ..Snapshot::default() }
    }

    fn route(table: u32, destination: &str, device: u32) -> Route {
        let next_hops = vec![NextHop { device: IfIndex(device), gateway: None }];
        Route { table, destination: destination.parse().unwrap(), next_hops, ..Route::default() }
    }

    fn rule(priority: u32, table: u32) -> RoutingRule {
        RoutingRule { priority, action: RoutingAction::Table(table), ..RoutingRule::default() }
    }

    fn device(snapshot: &Snapshot, dst: &str, mark: u32) -> Option<u32> {
        let query = RouteQuery { mark: Mark(mark), ..RouteQuery::to(dst.parse().unwrap()) };
        snapshot.route(&query).next_hops().first().map(|hop| hop.device.0)
    }

    #[test]
    fn the_longest_prefix_wins_and_rules_choose_the_table() {
        let mut snapshot = Snapshot {
            routes: vec![route(254, "0.0.0.0/0", 2), route(254, "10.1.0.0/16", 3), route(7, "10.0.0.0/8", 4)],
            ..with_routing()
        };
        assert_eq!(device(&snapshot, "10.1.2.3", 0), Some(3));
        assert_eq!(device(&snapshot, "10.2.2.3", 0), Some(2));
        assert_eq!(device(&snapshot, "fd00::1", 0), None);

        let unmarked = RoutingRule { invert: true, mark: Some((Mark(8), Mark(8))), ..rule(99, 7) };
        snapshot.routing_rules = vec![rule(32766, 254), unmarked];
        assert_eq!(device(&snapshot, "10.1.2.3", 0), Some(4));
        assert_eq!(device(&snapshot, "10.1.2.3", 8), Some(3));
        assert_eq!(device(&snapshot, "192.0.2.1", 0), Some(2));
    }

    #[test]
    fn a_missing_section_is_not_an_empty_one() {
        let query = RouteQuery::to("10.0.0.1".parse().unwrap());
        assert_eq!(with_routing().route(&query), Routed::NoRoute);
        assert_eq!(Snapshot::default().route(&query), Routed::Unsure);

        let routes = vec![route(254, "0.0.0.0/0", 2), route(7, "10.0.0.0/8", 4)];
        let without_rules = Snapshot { sections: [Section::Routes].into(), routes, ..Snapshot::default() };
        assert_eq!(without_rules.route(&query), Routed::Unsure);
        assert_eq!(device(&without_rules, "192.0.2.1", 0), Some(2));
    }

    #[test]
    fn a_selector_that_is_not_kept_is_never_guessed() {
        let snapshot = Snapshot {
            routes: vec![route(254, "0.0.0.0/0", 2), route(7, "10.0.0.0/8", 4)],
            routing_rules: vec![RoutingRule { partial: true, ..rule(1, 7) }, rule(2, 254)],
            ..with_routing()
        };
        assert_eq!(snapshot.route(&RouteQuery::to("10.0.0.1".parse().unwrap())), Routed::Unsure);
        assert_eq!(device(&snapshot, "192.0.2.1", 0), Some(2));
    }
}
