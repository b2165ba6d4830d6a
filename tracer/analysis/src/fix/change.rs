//! What a fix does to a network namespace, as a value that can be applied to its model.

use std::net::IpAddr;

use ipnet::IpNet;

use podpath_netfilter::{RuleEdit, RuleRef};
use podpath_recording::{FdbEntry, IfIndex, Neighbour, NextHop, Route, RoutingRule, TABLE_MAIN};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// For firewalld and ufw: one of the rules that their command yields.
    Rule(RuleEdit),
    SetSysctl {
        name: String,
        value: i64,
    },
    /// It replaces a route with the same table, destination and metric.
    AddRoute(Route),
    DeleteRoute(Route),
    AddRoutingRule(RoutingRule),
    DeleteRoutingRule(RoutingRule),
    SetMtu {
        device: String,
        mtu: u32,
    },
    SetNeighbour(Neighbour),
    SetFdbEntry(FdbEntry),
}

impl Change {
    /// Before that rule, or at the end of the chain whose policy it is. `text` has the matches and the verdict in
    /// the words of that rule's backend, as in `-d 10.0.0.1 -j RETURN` or `ip daddr 10.0.0.1 return`.
    pub fn insert_rule(before: &RuleRef, text: impl Into<String>) -> Self {
        Self::Rule(RuleEdit::insert(before, text))
    }

    pub fn delete_rule(rule: &RuleRef) -> Self {
        Self::Rule(RuleEdit::delete(rule))
    }

    /// What `ip route replace` does in the main table.
    pub fn replace_route(destination: IpNet, device: IfIndex, gateway: Option<IpAddr>) -> Self {
        let metric = if destination.addr().is_ipv6() { 1024 } else { 0 };
        let next_hops = vec![NextHop { device, gateway }];
        Self::AddRoute(Route { table: TABLE_MAIN, destination, next_hops, metric, ..Route::default() })
    }

    pub fn sysctl(name: impl Into<String>, value: i64) -> Self {
        Self::SetSysctl { name: name.into(), value }
    }
}
