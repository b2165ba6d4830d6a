//! What a support bundle lacks for the checks, and the commands that would supply it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Bundled, Check, Facts, Status, tunnels};
use crate::Command;
use crate::consistency::Cluster;
use podpath_recording::{DumpSource, Section, Snapshot};

const COMPARISONS: [&str; 5] = ["unique", "overlap", "pod_routes", "services", "backends"];
const BY_ROUTES: [&str; 4] = ["forwarding", "reverse_path", "tunnel_mtu", "firewall"];
/// For WireGuard, whose own tool would print keys too.
const RECORDING: &str = "podpath trace --duration 5s -w node.podpath";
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

    fn new(what: &str, command: &'static str, checks: &[&'static str]) -> Self {
        Self { what: what.to_owned(), command, checks: checks.to_vec(), is_needed: true }
    }

    fn and(mut self, checks: impl IntoIterator<Item = &'static str>) -> Self {
        self.checks.extend(checks);
        self
    }

    pub fn of(facts: &Facts, cluster: &Cluster<'_>) -> Vec<Self> {
        let Some(bundle) = &facts.bundle else { return Vec::new() };
        let node = &*facts.snapshot;
        let has_services = cluster.member(&facts.node).is_some_and(|member| member.has_service_rules());
        let mut all = of_sections(node);
        all.extend(of_tunnels(node, bundle, cluster));
        all.extend(unread_sources(node).into_iter().map(|source| {
            let tool = source.command().strip_suffix("-save").unwrap_or("nftables");
            Self::new(&format!("the rules of {tool}"), source.command(), &["firewall", "backends"])
                .and((!has_services).then_some("services"))
        }));
        let sets = Self::new("the ipsets", DumpSource::Ipset.command(), &["firewall"]);
        all.extend(lacks_sets(node).then_some(Self { is_needed: false, ..sets }));
        all
    }
}

fn of_sections(node: &Snapshot) -> Vec<Lack> {
    let devices = match node.has(Section::Addresses) {
        true => (Section::LinkDetails, Lack::new("the devices' settings", DEVICES, &["tunnel_mtu"])),
        false => (Section::Addresses, Lack::new("the devices and addresses", DEVICES, &BY_ROUTES)),
    };
    let mut all = vec![
        (devices.0, devices.1.and(["tunnel_up"]).and(COMPARISONS)),
        (Section::Routes, Lack::new("the routes", ROUTES, &BY_ROUTES).and(COMPARISONS)),
        (
            Section::RoutingRules,
            Lack::new("the routing rules", "ip rule", &["reverse_path", "overlap", "pod_routes"]),
        ),
        (
            Section::Sysctls,
            Lack::new("the sysctls", "sysctl -a", &["forwarding", "reverse_path", "conntrack"]),
        ),
        (Section::Listeners, Lack::new("the listening sockets", "ss -tunlp", &["firewall"])),
    ];
    if node.link_named("kube-ipvs0").is_some() {
        all.push((
            Section::VirtualServers,
            Lack::new("IPVS's servers", "ipvsadm -Ln", &["services", "backends"]),
        ));
    }
    all.into_iter().filter(|(section, _)| !node.has(*section)).map(|(_, lack)| lack).collect()
}

fn of_tunnels(node: &Snapshot, bundle: &Bundled, cluster: &Cluster<'_>) -> Vec<Lack> {
    let mut all = Vec::new();
    if tunnels::working(node).any(|(link, _)| link.kind.as_deref() == Some("wireguard")) {
        all.push(Lack::new("WireGuard's peers", RECORDING, &["tunnel_mtu", "firewall", "pod_routes"]));
    }
    let vxlans: Vec<_> = tunnels::working(node).filter(|(link, _)| link.has_vni()).collect();
    if vxlans.is_empty() {
        return all;
    }
    if bundle.has_inferred_devices && node.has(Section::LinkDetails) && node.has(Section::Addresses) {
        let lacks_port = vxlans.iter().any(|(_, tunnel)| tunnel.port.is_none());
        all.push(
            Lack::new("the tunnel's settings", DEVICES, &["pod_routes"])
                .and(lacks_port.then_some("firewall")),
        );
    }
    if !node.has(Section::Neighbours) {
        all.push(Lack::new("the neighbours", "ip neighbour", &["pod_routes"]));
    }
    if !node.has(Section::Fdb) {
        let lacks_peers =
            vxlans.iter().any(|(link, it)| tunnels::peer_paths(node, link, it, cluster).is_empty());
        all.push(Lack::new("the FDB", "bridge fdb", &["pod_routes"]).and(lacks_peers.then_some("firewall")));
    }
    all
}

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
