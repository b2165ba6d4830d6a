//! What a support bundle lacks for the checks, and the commands that would supply it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Check, Facts, Status};
use crate::Command;
use crate::consistency::Cluster;
use podpath_recording::{DumpSource, Link, Section, Snapshot};

const COMPARISONS: [&str; 5] = ["unique", "overlap", "pod_routes", "services", "backends"];
const DEVICES: &str = "ip -d address";
const ROUTES: &str = "ip route show table all";
/// By these, the file that they go to is joined with the same node's bundle.
const IDENTITY: [&str; 3] = ["hostname", DEVICES, ROUTES];

#[derive(Debug, Serialize)]
pub struct Missing {
    /// As in `the FDB`.
    pub what: String,
    pub command: String,
    /// Where to run the command. Empty for one that runs wherever kubectl does.
    pub nodes: Vec<String>,
    /// The checks that would say more with it.
    pub checks: Vec<&'static str>,
    /// Whether [`Self::script`] has the command.
    #[serde(skip)]
    pub is_in_script: bool,
}

impl Missing {
    /// One line for a node's shell. It writes a file that `doctor` takes beside the bundles.
    pub fn script(all: &[Self]) -> Option<String> {
        let mut commands = Vec::from(IDENTITY);
        let wanted: Vec<&str> =
            all.iter().filter(|it| it.is_in_script).map(|it| it.command.as_str()).collect();
        commands.extend(wanted.iter().filter(|command| !IDENTITY.contains(command)));
        (!wanted.is_empty())
            .then(|| format!("sudo sh -xc '{}' > podpath-$(hostname).txt 2>&1", commands.join("; ")))
    }
}

/// One thing that one node's bundle lacks.
pub(super) struct Lack {
    pub what: String,
    command: &'static str,
    checks: Vec<&'static str>,
    /// Without it, a check that found nothing has not passed. A check says by itself when it needs a set.
    is_needed: bool,
}

impl Lack {
    pub fn keeps_open(&self, check: &str) -> bool {
        self.is_needed && self.checks.contains(&check)
    }

    pub fn of(facts: &Facts, cluster: &Cluster<'_>) -> Vec<Self> {
        let Some(bundle) = &facts.bundle else { return Vec::new() };
        let node = &*facts.snapshot;
        let lacks = |section| !node.has(section);
        let tunnels =
            || node.links.iter().filter(|link| link.up).filter_map(|it| Some((it, it.tunnel.as_ref()?)));
        let has_tunnel = |is_it: fn(&Link) -> bool| tunnels().any(|(link, _)| is_it(link));
        let has_vxlan = has_tunnel(Link::has_vni);
        let lacks_port = tunnels().any(|(link, tunnel)| link.has_vni() && tunnel.port.is_none());
        let lacks_peers = tunnels().any(|(link, it)| {
            link.has_vni() && super::tunnels::peer_paths(node, link, it, cluster).is_empty()
        });
        let with_firewall =
            |is_too: bool| ["pod_routes"].into_iter().chain(is_too.then_some("firewall")).collect();
        let and_comparisons = |checks: &[&'static str]| [checks, &COMPARISONS].concat();
        let by_routes = and_comparisons(&["forwarding", "reverse_path", "tunnel_mtu", "firewall"]);

        let mut all = Vec::new();
        let mut add = |is_lacking: bool, what: &str, command, checks| {
            all.extend(is_lacking.then(|| Self { what: what.to_owned(), command, checks, is_needed: true }));
        };
        match (lacks(Section::Addresses), lacks(Section::LinkDetails)) {
            (true, _) => {
                add(true, "the devices and addresses", DEVICES, [&by_routes[..], &["tunnel_up"]].concat())
            }
            (_, true) => {
                add(true, "the devices' settings", DEVICES, and_comparisons(&["tunnel_up", "tunnel_mtu"]))
            }
            _ => add(
                bundle.has_inferred_devices && has_vxlan,
                "the tunnel's settings",
                DEVICES,
                with_firewall(lacks_port),
            ),
        }
        add(lacks(Section::Routes), "the routes", ROUTES, by_routes);
        add(
            lacks(Section::RoutingRules),
            "the routing rules",
            "ip rule",
            vec!["reverse_path", "overlap", "pod_routes"],
        );
        add(
            lacks(Section::Sysctls),
            "the sysctls",
            "sysctl -a",
            vec!["forwarding", "reverse_path", "conntrack"],
        );
        add(lacks(Section::Neighbours) && has_vxlan, "the neighbours", "ip neighbour", vec!["pod_routes"]);
        add(lacks(Section::Fdb) && has_vxlan, "the FDB", "bridge fdb", with_firewall(lacks_peers));
        add(lacks(Section::Listeners), "the listening sockets", "ss -tunlp", vec!["firewall"]);
        let has_ipvs = node.link_named("kube-ipvs0").is_some();
        add(
            lacks(Section::VirtualServers) && has_ipvs,
            "IPVS's servers",
            "ipvsadm -Ln",
            vec!["services", "backends"],
        );
        let has_wireguard = has_tunnel(|link| link.kind.as_deref() == Some("wireguard"));
        add(has_wireguard, "WireGuard's peers", RECORDING, vec!["tunnel_mtu", "firewall", "pod_routes"]);
        let has_services = cluster.member(&facts.node).is_some_and(|member| member.has_service_rules());
        for source in unread_sources(node) {
            let checks = ["firewall", "backends"].into_iter().chain((!has_services).then_some("services"));
            let tool = source.command().trim_end_matches("-save").replace("nft list ruleset", "nftables");
            add(true, &format!("the rules of {tool}"), source.command(), checks.collect());
        }
        all.extend(lacks_sets(node).then(|| Self {
            what: "the ipsets".into(),
            command: DumpSource::Ipset.command(),
            checks: vec!["firewall"],
            is_needed: false,
        }));
        all
    }
}

/// `wg` would print keys too.
const RECORDING: &str = "podpath trace --duration 5s -w node.podpath";

fn unread_sources(node: &Snapshot) -> Vec<DumpSource> {
    match &node.firewall {
        Some(firewall) => firewall.unread.iter().map(|&(source, _)| source).collect(),
        None => vec![DumpSource::IptablesLegacy, DumpSource::IptablesNft, DumpSource::Nftables],
    }
}

fn lacks_sets(node: &Snapshot) -> bool {
    node.firewall.as_ref().is_none_or(|firewall| {
        let signs = ["match-set ", "xt match set", "xt match \"set\""];
        let mut dumps = firewall.dumps.iter();
        firewall.text_of(DumpSource::Ipset).is_none()
            && dumps.any(|it| signs.iter().any(|sign| it.text.contains(sign)))
    })
}

/// All nodes' lacks, each once, and only where it bears on a check that did not pass.
pub(super) fn list(lacks: &[(&Facts, Vec<Lack>)], checks: &[Check], cluster: &Cluster<'_>) -> Vec<Missing> {
    let with_status = |names: &[&str], wanted: &[Status]| -> Vec<&'static str> {
        checks
            .iter()
            .filter(|it| names.contains(&it.name) && wanted.contains(&it.status))
            .map(|it| it.name)
            .collect()
    };
    let mut by_what: BTreeMap<&str, Missing> = BTreeMap::new();
    for (facts, lack) in lacks.iter().flat_map(|(facts, all)| all.iter().map(move |lack| (facts, lack))) {
        let missing = by_what.entry(&lack.what).or_insert_with(|| Missing {
            what: lack.what.clone(),
            command: lack.command.to_owned(),
            nodes: Vec::new(),
            checks: Vec::new(),
            is_in_script: lack.command != RECORDING,
        });
        missing.nodes.push(facts.node.clone());
        missing.checks =
            with_status(&[&missing.checks[..], &lack.checks].concat(), &[Status::Failed, Status::Unknown]);
    }
    let mut all: Vec<Missing> = by_what.into_values().collect();
    if lacks.iter().any(|(facts, _)| facts.bundle.is_some()) && cluster.objects.pods().next().is_none() {
        let mut checks = with_status(&["firewall"], &[Status::Failed, Status::Unknown]);
        checks.extend(with_status(&["unique", "pod_routes", "services"], &[Status::Skipped]));
        all.push(Missing {
            what: "the cluster's pods, Services and policies".into(),
            command: Command::save_objects().to_string(),
            nodes: Vec::new(),
            checks,
            is_in_script: false,
        });
    }
    all.retain(|missing| !missing.checks.is_empty());
    all
}
