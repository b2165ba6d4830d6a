//! One fix for all that a rule blocks: a few known nodes get a rule each, and a subnet, the pods or many nodes get one
//! for their range.

use ipnet::IpNet;

use super::Facts;
use super::firewall::{Blocked, Firewall};
use super::traffic::{KUBELET_PORT, Peers};
use crate::diagnose::{Cause, OneNode};
use crate::policy::Allowance;
use crate::{Command, Finding, Fix, Location};
use podpath_netfilter::Way;

/// With more nodes than these, nobody would read the commands before running them.
const MAX_NODES: usize = 4;

pub(super) fn allow(firewall: Firewall<'_>, group: &[Blocked<'_>]) -> Fix {
    let (first, here) = (&group[0], Location::node(&firewall.facts.node));
    if first.finding.cause == Cause::NetworkPolicy {
        let (tuple, port) = (first.packet.tuple, first.packet.tuple.dport);
        if let Some(bundle) = &firewall.facts.bundle {
            let (from, to) = (tuple.src.to_string(), tuple.destination().to_string());
            let ask = [
                "--proto",
                &tuple.proto.to_string(),
                "--from",
                &from,
                "--to",
                &to,
                "--fix-scope",
                "port",
                "-o",
                "fix",
            ];
            return Fix::next_step(
                "With the cluster's objects, this prints a policy that opens that one port to every client.",
            )
            .with_command(Location::Anywhere, bundle.explain.clone().args(ask));
        }
        let fix =
            Fix::next_step("Trace such a request. The option -o fix then prints the policy that allows it.");
        let fix = match port {
            KUBELET_PORT => {
                fix.with_command(Location::Anywhere, Command::new(["podpath", "check", "metrics"]))
            }
            _ => fix,
        };
        return fix.with_command(here, Command::new(["podpath", "trace", "--port", &port.to_string()]));
    }
    let Some(hosts) = hosts_to_allow(firewall.facts, first) else {
        return Fix::advice("Allow these packets before that rule, for the networks of all nodes and pods.");
    };
    let for_hosts = |blocked: &Blocked<'_>, hosts: IpNet| {
        let allowance = match blocked.packet.way {
            Way::Forwarded if blocked.traffic.peers == Peers::Pods => Allowance::Within(hosts),
            Way::FromNode => Allowance::To(hosts),
            _ => Allowance::From(hosts),
        };
        firewall.explain(blocked.traffic, blocked.packet, &blocked.ending, Some(allowance))?.fix
    };
    let mut fixes: Vec<Fix> = Vec::new();
    for fix in group.iter().flat_map(|blocked| hosts.iter().filter_map(|&net| for_hosts(blocked, net))) {
        if fixes.iter().all(|known| known.commands != fix.commands) {
            fixes.push(fix);
        }
    }
    let joined = fixes.into_iter().reduce(|mut all, next| {
        all.join(&next);
        all
    });
    let Some(mut fix) = joined else { return Fix::advice("Allow these packets before that rule.") };
    if let Some(range) =
        hosts.first().filter(|net| net.prefix_len() < net.max_prefix_len() && !fix.changes.is_empty())
    {
        fix.add_note(&match first.traffic.peers {
            Peers::Pods => format!(
                "{range} covers the pod ranges that this node knows today. The cluster's may be wider."
            ),
            _ => format!(
                "This allows every host of {range}. Narrow it if that network is not only the cluster's."
            ),
        });
    }
    fix
}

pub(super) fn try_fix(firewall: Firewall<'_>, group: &[Blocked<'_>], finding: &mut Finding) {
    // The model takes one kind of packet at a time, so a group of both kinds is tried without its tunnel packets.
    let is_tunnel = group.iter().all(|blocked| blocked.traffic.is_tunnel);
    let of_kind = group.iter().filter(|blocked| blocked.traffic.is_tunnel == is_tunnel);
    let packets: Vec<_> = of_kind.flat_map(|blocked| blocked.packets.iter().copied()).collect();
    let Firewall { facts, ruleset, objects } = firewall;
    OneNode { node: Some(&facts.node), ruleset, objects, packets: &packets, is_tunnel }.try_fix(finding);
}

fn hosts_to_allow(facts: &Facts, blocked: &Blocked<'_>) -> Option<Vec<IpNet>> {
    let singles = || blocked.far_ends().map(IpNet::from);
    let range = match blocked.traffic.peers {
        Peers::Subnet(subnet) => subnet,
        Peers::Pods => {
            let ipv6 = blocked.packet.tuple.src.is_ipv6();
            let of_pods = |range: &IpNet| range.addr().is_ipv6() == ipv6;
            covering(facts.pod_network().into_iter().filter(of_pods)).or_else(|| covering(singles()))?
        }
        Peers::Nodes | Peers::SomeNode if blocked.packets.len() <= MAX_NODES => {
            return Some(singles().collect());
        }
        Peers::Nodes | Peers::SomeNode => covering(singles())?,
    };
    Some(vec![range])
}

/// The narrowest range that contains them all, unless that is wider than any one site's network.
fn covering(mut nets: impl Iterator<Item = IpNet>) -> Option<IpNet> {
    let mut range = nets.next()?;
    for net in nets {
        while !range.contains(&net) {
            range = range.supernet()?;
        }
    }
    (range.prefix_len() >= if range.addr().is_ipv4() { 12 } else { 48 }).then_some(range)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_nodes_have_no_range() {
        let range =
            |nets: &[&str]| covering(nets.iter().map(|net| net.parse().unwrap())).map(|it| it.to_string());
        assert_eq!(range(&["10.0.4.9/32", "10.0.7.1/32", "10.0.5.0/24"]).as_deref(), Some("10.0.4.0/22"));
        assert_eq!(range(&["10.0.4.9/32", "198.51.100.1/32"]), None);
    }
}
