//! The lab's policy rules against those that real Felix and kube-router wrote for the same objects.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use podpath_lab::rules::Dataplane;
use podpath_lab::{
    Backend, Calico, Cluster, Family, Netns, Pod, Protocol, Proxy, Tools, Wiring, in_parallel,
};
use podpath_tests::pair::{list, records};
use regex::{Captures, Regex};
use serde_json::Value;

/// Golden cases with default settings, whose rules were up to date with their objects.
const CASES: &[&str] = &[
    "felix-3.27-legacy-gnp-late-deny",
    "felix-3.27-legacy-hep-donottrack-reply",
    "felix-3.27-nft-incident",
    "felix-3.30-nft-anp-deny",
    "felix-3.30-nft-egress-and-ingress",
    "felix-3.30-nft-hep-forward",
    "felix-3.30-nft-long-names",
    "felix-3.30-nft-staged-and-knp",
    "felix-3.30-nftables-many-policies",
    "felix-3.32-legacy-hep-prednat",
    "felix-3.32-nft-incident-rke2-fix",
    "felix-3.32-nftables-egress-deny",
    "k3s-egress-deny-dns",
    "k3s-incident",
];

/// The nodes that have policies on them.
const NODES: [&str; 2] = ["server-1", "server-2"];

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn pod_of(object: &Value) -> Result<Pod> {
    let (metadata, spec) = (&object["metadata"], &object["spec"]);
    let name = format!("{}/{}", text(&metadata["namespace"]), text(&metadata["name"]));
    let mut pod = Pod::new(&name, text(&spec["nodeName"]));
    pod.labels = serde_json::from_value(metadata["labels"].clone())?;
    pod.address.v4 = text(&object["status"]["podIP"]).parse()?;
    for port in list(&spec["containers"]).iter().flat_map(|container| list(&container["ports"])) {
        let number = serde_json::from_value(port["containerPort"].clone())?;
        pod = pod.port(text(&port["name"]), Protocol::from_field(port["protocol"].as_str()), number);
    }
    Ok(pod.service_account(text(&spec["serviceAccountName"])))
}

fn cluster_of(folder: &Path, name: &str) -> Result<Cluster> {
    let mut cluster = match name.split('-').collect::<Vec<_>>()[..] {
        ["felix", release, backend, ..] => Cluster {
            calico: match release {
                "3.27" => Calico::V3_27,
                "3.30" => Calico::V3_30,
                _ => Calico::V3_32,
            },
            backend: match backend {
                "legacy" => Backend::Legacy,
                "nft" => Backend::Nft,
                _ => Backend::Nftables,
            },
            ..Cluster::new(Wiring::CALICO)
        },
        _ => Cluster::new(Wiring::FLANNEL).kube_router(),
    };
    cluster.proxy = Proxy::None;
    let objects: Value = serde_saphyr::from_str(&fs::read_to_string(folder.join("objects.yaml"))?)?;
    for object in list(&objects["items"]) {
        let (name, labels) = (text(&object["metadata"]["name"]), &object["metadata"]["labels"]);
        match text(&object["kind"]) {
            "Node" => cluster = cluster.node(name),
            "Pod" => cluster.pods.push(pod_of(object)?),
            "Namespace" => {
                drop(cluster.namespace_labels.insert(name.into(), serde_json::from_value(labels.clone())?))
            }
            _ => cluster.policies.push(object.clone()),
        }
    }
    Ok(cluster)
}

fn lab_dump(cluster: &Cluster, node: &str) -> Result<String> {
    let netns = Netns::new(&Tools::default())?;
    Dataplane::default().sync(cluster, cluster.find_node(node)?, &netns)?;
    netns.run(&format!("{}-save\nipset save\nnft list ruleset", cluster.backend.iptables(Family::V4)))
}

fn real_dump(recording: &Path) -> Result<String> {
    let records = records(recording)?;
    let dumps =
        records.iter().find_map(|record| record["firewall"]["dumps"].as_array()).context("no rules")?;
    let of_ipv4 = dumps.iter().filter(|dump| !text(&dump["source"]).starts_with("ip6"));
    Ok(of_ipv4.map(|dump| text(&dump["text"])).collect())
}

/// Reads the enforcers' chains out of a dump, without what is opaque or changes by itself.
struct Reader {
    noise: Regex,
    ipset_member: Regex,
    nft_set: Regex,
    set_name: Regex,
    hashed_name: Regex,
    enforcers_chain: Regex,
}

impl Reader {
    fn new() -> Result<Self> {
        Ok(Self {
            noise: Regex::new(r#"(?m)^\[\d+:\d+\] | packets \d+ bytes \d+|cali:[\w-]{16}|\\""#)?,
            ipset_member: Regex::new(r"(?m)^add (\S+) (\S+)")?,
            nft_set: Regex::new(r"set (\S+) \{[^{}]*elements = \{([^}]*)\}")?,
            set_name: Regex::new(r"(cali40[sn][:-]|KUBE-SRC-|KUBE-DST-)[\w-]+")?,
            hashed_name: Regex::new(r"(cali-g[io]-)[\w-]{20}|(KUBE-POD-FW-|KUBE-NWPLCY-| - )[A-Z2-7]{16}")?,
            enforcers_chain: Regex::new("cali-|KUBE-(POD|NWPLCY|ROUTER)|^(ip|arp) calico")?,
        })
    }

    fn members<'a>(&self, dump: &'a str) -> BTreeMap<&'a str, BTreeSet<&'a str>> {
        let mut sets: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for found in self.ipset_member.captures_iter(dump).chain(self.nft_set.captures_iter(dump)) {
            let (_, [set, members]) = found.extract();
            let members = if members.starts_with(' ') { members.split(',').collect() } else { vec![members] };
            sets.entry(set).or_default().extend(members.into_iter().map(str::trim));
        }
        sets
    }

    /// Each chain as its name and its rules. A selector's set stands there as its members.
    fn chains(&self, dump: &str) -> BTreeSet<String> {
        let sets = self.members(dump);
        let members = |name: &Captures| format!("{:?}", sets.get(&name[0]).cloned().unwrap_or_default());
        let dump = self.noise.replace_all(dump, "");
        let (mut table, mut chain, mut chains) = ("", "", BTreeMap::<String, Vec<String>>::new());
        for line in dump.lines().map(str::trim) {
            let name = line.split(' ').nth(1).unwrap_or_default();
            match line.split(' ').next().unwrap_or_default() {
                "table" => table = line.trim_start_matches("table "),
                word if word.starts_with('*') => table = word,
                "chain" | "-A" => chain = name,
                _ => {}
            }
            let is_native = table.contains("calico") && line.contains(" comment \"");
            if is_native || line.starts_with("-A ") {
                let rule = self.set_name.replace_all(line, members);
                chains.entry(format!("{table} {chain}")).or_default().push(self.masked(&rule));
            }
        }
        chains.retain(|name, _| self.enforcers_chain.is_match(name));
        let whole = |(name, mut rules): (String, Vec<String>)| {
            // kube-router takes pods and policies in no fixed order.
            if name.contains("KUBE-ROUTER") || name.contains("KUBE-POD") {
                rules.sort();
            }
            format!("{}\n  {}\n", self.masked(&name), rules.join("\n  "))
        };
        chains.into_iter().map(whole).collect()
    }

    fn masked(&self, text: &str) -> String {
        self.hashed_name.replace_all(text, "$1$2*").into()
    }
}

#[test]
fn the_lab_writes_the_chains_that_felix_and_kube_router_write() -> Result<()> {
    let (golden, reader) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/golden"), Reader::new()?);
    let differences: Vec<String> = in_parallel(CASES, |name| {
        let (folder, mut differences) = (golden.join(name), String::new());
        let cluster = cluster_of(&folder, name)?;
        for node in NODES {
            let real = reader.chains(&real_dump(&folder.join(format!("{node}.podpath")))?);
            let lab = reader.chains(&lab_dump(&cluster, node)?);
            ensure!(real.len() > 5, "{name}: {node} has only the chains {real:?}");
            differences.extend(real.difference(&lab).map(|chain| format!("{name}, real {node}: {chain}")));
            differences
                .extend(lab.difference(&real).map(|chain| format!("{name}, the lab's {node}: {chain}")));
        }
        Ok(differences)
    })?;
    ensure!(differences.concat().is_empty(), "{}", differences.concat());
    Ok(())
}
