//! The checks that compare the nodes with each other and with the objects. `consistency` finds the conflicts; this
//! asks it about every pair of nodes and every Service, and tells each fault once.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use super::{CheckResult, Facts};
use crate::Finding;
use crate::consistency::service_rules::Frontend;
use crate::consistency::{Certainty, Cluster, Conflict, Controller, Kind, Member, ServiceView};
use crate::prose::{self, counted};

type CheckFn = fn(&Cluster<'_>, &[Facts]) -> CheckResult;

pub const CHECKS: [(&str, CheckFn); 5] = [
    ("unique", unique),
    ("overlap", overlap),
    ("pod_routes", pod_routes),
    ("services", services),
    ("backends", backends),
];

const NOTHING_TO_COMPARE: &str =
    "There is nothing to compare: give other nodes' recordings or bundles, --objects or --cluster.";

fn read<'c, 'a>(cluster: &'c Cluster<'a>) -> impl Iterator<Item = &'c Member<'a>> + Clone {
    cluster.members.iter().filter(|member| member.is_read())
}

fn pairs<'c, 'a>(cluster: &'c Cluster<'a>) -> impl Iterator<Item = (&'c Member<'a>, &'c Member<'a>)> {
    let to_others = move |from| cluster.others(from).filter(|to| to.is_node()).map(move |to| (from, to));
    read(cluster).flat_map(to_others)
}

/// `passed`, unless a node lacks what every comparison needs.
fn unless_unread(cluster: &Cluster<'_>, all: &[Facts], passed: String) -> CheckResult {
    let is_unread = |name: &&str| cluster.member(name).is_none_or(|member| !member.is_read());
    let unread: Vec<&str> = all.iter().map(|facts| facts.node.as_str()).filter(is_unread).collect();
    match unread.is_empty() {
        true => CheckResult::Passed(passed),
        false => CheckResult::Unknown(format!(
            "The devices, addresses or routes of {} were not read.",
            prose::list(&unread, 3)
        )),
    }
}

/// One finding for each kind of conflict and node to change. `more` words how many others like it there are.
fn once_each(conflicts: impl IntoIterator<Item = Conflict>, more: Option<&str>) -> Vec<Finding> {
    let mut groups: BTreeMap<(Kind, String), (Finding, BTreeSet<String>)> = BTreeMap::new();
    for Conflict { kind, node, finding } in conflicts {
        let what = finding.what.statement();
        groups.entry((kind, node)).or_insert((finding, BTreeSet::new())).1.insert(what);
    }
    let finding = |((_, node), (first, all)): ((Kind, String), (Finding, BTreeSet<String>))| {
        let others = more
            .filter(|_| all.len() > 1)
            .map(|more| format!("{more}: {}.", prose::number(all.len() as u64 - 1)));
        Finding { node: Some(node), ..first.noting(others) }
    };
    groups.into_iter().map(finding).collect()
}

fn unique(cluster: &Cluster<'_>, all: &[Facts]) -> CheckResult {
    let mut conflicts = Vec::new();
    for member in cluster.members.iter().filter(|member| member.is_node() || member.is_read()) {
        conflicts.extend(cluster.shared_identities(member));
        conflicts
            .extend(member.pod_ranges.iter().filter_map(|range| cluster.shared_pod_range(range.network())));
        conflicts.extend(cluster.stale_bridge(member, None));
    }
    match cluster.members.len() {
        ..2 => CheckResult::Skipped(NOTHING_TO_COMPARE.into()),
        count => unless_unread(
            cluster,
            all,
            format!("No two of {count} nodes share an address, a MAC address or a pod range."),
        ),
    }
    .found_or(once_each(conflicts, None))
}

fn overlap(cluster: &Cluster<'_>, all: &[Facts]) -> CheckResult {
    let listed = cluster.objects.services().flat_map(|service| &service.cluster_addresses).copied();
    let mut services: BTreeSet<IpAddr> = listed.collect();
    if services.is_empty() {
        // In IPVS mode, a load balancer's address looks like a cluster IP.
        let ports = read(cluster).flat_map(|member| member.service_rules().ports());
        services.extend(
            ports.filter(|(_, port)| port.is_internal && port.label.is_some()).map(|(it, _)| it.address.ip()),
        );
    }
    let services = Vec::from_iter(services);
    let mut conflicts = Vec::new();
    for (from, to) in pairs(cluster) {
        let shadowed =
            to.addresses().into_iter().filter_map(|address| cluster.shadowed_node(from, to, address));
        conflicts
            .extend(shadowed.filter(|(_, certainty)| *certainty == Certainty::Certain).map(|(it, _)| it));
        conflicts.extend(cluster.shadowed_ranges(from, to));
    }
    for member in read(cluster) {
        conflicts.extend(cluster.shadowed_ranges(member, member));
        conflicts.extend(cluster.overlapping_subnets(member, &services));
    }
    let passed = "No subnet or route overlaps the known networks of the nodes, pods or Services.";
    unless_unread(cluster, all, passed.into())
        .found_or(once_each(conflicts, Some("Further overlaps on that node")))
}

fn pod_routes(cluster: &Cluster<'_>, all: &[Facts]) -> CheckResult {
    let (mut conflicts, mut compared) =
        (Vec::from_iter(read(cluster).filter_map(|it| cluster.missing_tunnel(it))), 0);
    for (from, to) in pairs(cluster).filter(|(from, to)| from.is_node() && !to.pod_ranges.is_empty()) {
        compared += 1;
        conflicts.extend(cluster.obstacles(from, to));
    }
    // The other checks tell of these, and what follows from them is no fault of its own.
    let is_ambiguous = |member: &Member<'_>| {
        member.pod_ranges.iter().any(|it| cluster.shared_pod_range(it.network()).is_some())
    };
    let has_shared_range = cluster.members.iter().any(is_ambiguous);
    let has_shared_identity = cluster.members.iter().any(|it| !cluster.shared_identities(it).is_empty());
    let without_tunnel: BTreeSet<String> =
        conflicts.iter().filter(|it| it.kind == Kind::PluginNotRunning).map(|it| it.node.clone()).collect();
    let has_tunnel_down =
        |node: &str| cluster.member(node).is_some_and(|it| it.overlays().any(|(link, _)| !link.up));
    conflicts.retain(|conflict| match conflict.kind {
        _ if has_tunnel_down(&conflict.node) => false,
        Kind::SharedAddress | Kind::SharedMac => !has_shared_identity,
        Kind::Overlap => false,
        Kind::MissingRoute | Kind::PeerEntry => !has_shared_range && !without_tunnel.contains(&conflict.node),
        _ => true,
    });
    match compared {
        0 => CheckResult::Skipped(NOTHING_TO_COMPARE.into()),
        _ => unless_unread(
            cluster,
            all,
            format!("The routes and tunnels agree, for {} between nodes.", counted(compared, "path")),
        ),
    }
    .found_or(once_each(conflicts, Some("Further paths with such a fault")))
}

/// Whether an address is in a node's pod range, and none of that node's pods has it.
fn gone_addresses<'c>(cluster: &'c Cluster<'_>, all: &'c [Facts]) -> impl Fn(IpAddr) -> bool + 'c {
    let addresses =
        |facts: &'c Facts| facts.pods.iter().chain([&facts.snapshot]).flat_map(|it| &it.addresses);
    let taken: BTreeSet<IpAddr> = all.iter().flat_map(addresses).map(|own| own.net.addr()).collect();
    let has_all_pods = |facts: &&Facts| {
        let mut veths = facts.snapshot.links.iter().filter(|link| link.to_pod);
        veths.all(|veth| {
            facts.pods.iter().any(|pod| pod.host_device == Some(veth.index) && !pod.addresses.is_empty())
        })
    };
    let complete: Vec<&Member<'_>> =
        all.iter().filter(has_all_pods).filter_map(|it| cluster.member(&it.node)).collect();
    move |address| {
        let is_its = |member: &&Member<'_>| member.pod_range_of(address).is_some() && !member.lends(address);
        !taken.contains(&address) && complete.iter().any(is_its)
    }
}

fn frontends(cluster: &Cluster<'_>) -> BTreeSet<Frontend> {
    let written = read(cluster).flat_map(|member| member.service_rules().ports());
    let mut frontends: BTreeSet<_> =
        written.filter(|(_, port)| port.is_internal).map(|(frontend, _)| frontend).collect();
    for service in cluster.objects.services() {
        for (&address, port) in
            service.cluster_addresses.iter().flat_map(|it| service.ports.iter().map(move |port| (it, port)))
        {
            frontends
                .insert(Frontend { address: SocketAddr::new(address, port.port), proto: port.protocol.0 });
        }
    }
    frontends
}

fn services(cluster: &Cluster<'_>, all: &[Facts]) -> CheckResult {
    let (nodes, unread): (Vec<_>, Vec<_>) = read(cluster).partition(|member| member.has_service_rules());
    let unread: Vec<&str> = unread.iter().map(|member| member.name).collect();
    let unknown = format!("Not all rules of {} were read.", prose::list(&unread, 3));
    if all.len() < 2 && cluster.objects.services().next().is_none() {
        return CheckResult::Skipped(NOTHING_TO_COMPARE.into());
    }
    let runs_proxy = |it: &&Member<'_>| {
        !it.service_rules().is_empty() || cluster.pod_of(Controller::KubeProxy, it).is_some()
    };
    if unread.is_empty() && !nodes.iter().any(runs_proxy) {
        return CheckResult::Skipped(
            "No node has kube-proxy's rules. Another program may serve the Services.".into(),
        );
    }
    let (frontends, is_gone) = (frontends(cluster), gone_addresses(cluster, all));
    let mut behind: BTreeMap<&str, (Finding, u64)> = BTreeMap::new();
    let mut unlike_objects = BTreeSet::new();
    for &frontend in &frontends {
        let view = ServiceView::new(cluster, frontend, frontend.address.ip());
        // `backends` tells of a node that has two sets of rules.
        let lags = nodes
            .iter()
            .filter(|it| it.service_rules().0.len() < 2)
            .filter_map(|it| Some((it, view.lag(it, &is_gone)?)));
        for (member, lag) in lags {
            if view.is_unanimous(member, lag) {
                unlike_objects.insert(view.name());
                continue;
            }
            behind.entry(member.name).or_insert_with(|| (view.explain(member, lag), 0)).1 += 1;
        }
    }
    let total = counted(frontends.len() as u64, "Service port");
    let finding = |(node, (first, count)): (&str, (Finding, u64))| Finding {
        node: Some(node.to_owned()),
        ..first.because(format!(
            "On {node}, the rules are wrong or missing for {} of {total}.",
            prose::number(count)
        ))
    };
    match unread.is_empty() {
        true if !unlike_objects.is_empty() => CheckResult::Unknown(format!(
            "The nodes agree with each other, but not with the objects, about {}. Either the objects were saved at another \
             time, or every kube-proxy is behind.",
            prose::list(&Vec::from_iter(unlike_objects), 3)
        )),
        true => unless_unread(cluster, all, format!("kube-proxy's rules are up to date for {total}.")),
        false => CheckResult::Unknown(unknown),
    }
    .found_or(behind.into_iter().map(finding).collect())
}

fn backends(cluster: &Cluster<'_>, all: &[Facts]) -> CheckResult {
    let is_gone = gone_addresses(cluster, all);
    let of =
        |member| [cluster.leftover_calico_rules(member), cluster.leftover_service_rules(member, &is_gone)];
    let findings =
        read(cluster).flat_map(of).flatten().map(|it| Finding { node: Some(it.node), ..it.finding });
    let unread: Vec<&str> = read(cluster).filter(|it| !it.has_all_rules()).map(|it| it.name).collect();
    match unread.is_empty() {
        true => {
            unless_unread(cluster, all, "Neither Calico nor kube-proxy has rules in two backends.".into())
        }
        false => CheckResult::Unknown(format!("Not all rules of {} were read.", prose::list(&unread, 3))),
    }
    .found_or(findings.collect())
}
