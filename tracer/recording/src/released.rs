//! Methods that release 0.1.0 had on the types that are now in `v1`, and old names. podpath itself uses none.

use std::net::IpAddr;

use crate::routing::RoutingTables;
use crate::v1::{DropSite, Link, Route, Snapshot, Tuple, VirtualServer};
use crate::{DropClass, IfIndex, RouteQuery, Routed};

#[doc(hidden)]
impl DropSite {
    pub fn harm(&self) -> DropClass {
        self.drop_class()
    }
}

#[doc(hidden)]
impl Link {
    pub fn leads_to_pods(&self, node: &Snapshot) -> bool {
        self.to_pod || node.links.iter().any(|port| port.to_pod && port.master == Some(self.index))
    }
}

#[doc(hidden)]
impl Snapshot {
    pub fn link(&self, index: IfIndex) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn device_of(&self, address: IpAddr) -> Option<&Link> {
        self.link(self.addresses.iter().find(|own| own.net.addr() == address)?.device)
    }

    pub fn sysctl(&self, name: &str) -> Option<i64> {
        self.sysctls.get(name)?.trim().parse().ok()
    }

    pub fn virtual_server(&self, tuple: Tuple) -> Option<&VirtualServer> {
        let wanted = (tuple.proto, tuple.destination());
        self.virtual_servers.iter().find(|server| (server.proto, server.address) == wanted)
    }

    pub fn without_route(&self, route: &Route) -> Self {
        let routes = self.routes.iter().filter(|other| *other != route).cloned().collect();
        Self { routes, routing_rules: self.routing_rules.clone(), ..Self::default() }
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        self.routing_tables().is_local(&self.addresses, address)
    }

    pub fn best_route(&self, table: u32, dst: IpAddr) -> Option<&Route> {
        self.routing_tables().best_route(table, dst)
    }

    pub fn route(&self, query: &RouteQuery<'_>) -> Routed<'_> {
        self.routing_tables().route(query)
    }

    fn routing_tables(&self) -> RoutingTables<'_> {
        RoutingTables { routes: &self.routes, rules: &self.routing_rules }
    }
}
