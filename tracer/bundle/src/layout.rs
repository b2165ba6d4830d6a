//! What a file in a bundle is, by its name and its folder.

use crate::output::Output;

/// Which collector names a file so.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collector {
    Rancher,
    Supportconfig,
    CalicoNode,
    CalicoCluster,
    Sos,
    /// The commands that `doctor` asks for.
    Shell,
}

pub enum Content {
    Output(Output),
    /// Several commands, each above its output.
    Transcript,
    Objects,
    /// kubectl's table, for the names of addresses.
    PodTable,
    ServiceTable,
}

pub struct Member<'a> {
    pub content: Content,
    /// `None` for a name that several collectors use.
    pub collector: Option<Collector>,
    /// The folder that holds all of this host's files.
    pub root: &'a str,
}

const RANCHER: [(&str, &str); 25] = [
    ("iptablessave", "iptables-save"),
    ("ip6tablessave", "ip6tables-save"),
    ("iptablesnat", "iptables -t nat -nvL"),
    ("iptablesmangle", "iptables -t mangle -nvL"),
    ("ip6tablesnat", "ip6tables -t nat -nvL"),
    ("ip6tablesmangle", "ip6tables -t mangle -nvL"),
    ("networking/iptables", "iptables -nvL"),
    ("networking/ip6tables", "ip6tables -nvL"),
    ("iproute", "ip route show table all"),
    ("ipv6route", "ip -6 route"),
    ("iprule", "ip rule"),
    ("ipv6rule", "ip -6 rule"),
    ("ipaddrshow", "ip addr"),
    ("ipv6addrshow", "ip -6 addr"),
    ("iplinkshow", "ip link"),
    ("ipneighbour", "ip neighbour"),
    ("ipv6neighbour", "ip -6 neighbour"),
    ("networking/ipvsadm", "ipvsadm -ln"),
    ("sstunlp4", "ss -tunlp4"),
    ("sstunlp6", "ss -tunlp6"),
    ("sysctla", "sysctl -a"),
    ("systeminfo/uname", "uname -a"),
    ("systeminfo/lsmod", "lsmod"),
    ("systeminfo/hostname", "hostname"),
    ("networking/nft_ruleset", "nft list ruleset"),
];

const CALICO_NODE: [(&str, &str); 9] = [
    ("ipv4_tables", "iptables-save"),
    ("ipv6_tables", "ip6tables-save"),
    ("nft_ruleset", "nft list ruleset"),
    ("ipsets", "ipset list"),
    ("ipv4_route", "ip -4 route"),
    ("ipv6_route", "ip -6 route"),
    ("ipv4_addr", "ip -4 addr"),
    ("ipv6_addr", "ip -6 addr"),
    ("diagnostics/hostname", "hostname"),
];

const CALICO_CLUSTER: [(&str, &str); 10] = [
    ("iptables-legacy-save.txt", "iptables-legacy-save"),
    ("iptables-nft-save.txt", "iptables-nft-save"),
    ("nft-ruleset.txt", "nft list ruleset"),
    ("ipset-list.txt", "ipset list"),
    ("ip-route.txt", "ip route show table all"),
    ("ip-route-v6.txt", "ip -6 route show table all"),
    ("ip-rule.txt", "ip rule"),
    ("ip-addr.txt", "ip addr"),
    ("ip-link.txt", "ip link"),
    ("ip-neigh.txt", "ip neigh"),
];

const SUPPORTCONFIG: [&str; 4] = ["network.txt", "env.txt", "basic-environment.txt", "modules.txt"];

/// Of the kinds in `cluster diags`, those that podpath uses. Calico's own are known by their group.
const KINDS: [&str; 10] = [
    "nodes",
    "namespaces",
    "serviceaccounts",
    "pods",
    "services",
    "endpointslices",
    "networkpolicies",
    "adminnetworkpolicies",
    "baselineadminnetworkpolicies",
    "clusternetworkpolicies",
];

/// A host's files are in these, below its root.
const SUBFOLDERS: [&str; 2] = ["networking", "systeminfo"];

impl<'a> Member<'a> {
    pub fn of(path: &'a str) -> Option<Self> {
        let (folder, name) = path.rsplit_once('/')?;
        let (above, parent) = folder.rsplit_once('/').unwrap_or(("", folder));
        let root = if SUBFOLDERS.contains(&parent) { above } else { folder };
        let member = |content, collector, root| Some(Self { content, collector, root });
        let tables = [
            (Collector::Rancher, &RANCHER[..]),
            (Collector::CalicoNode, &CALICO_NODE),
            (Collector::CalicoCluster, &CALICO_CLUSTER),
        ];
        for (collector, files) in tables {
            let is_it =
                |(file, _): &&(&str, &str)| *file == name || file.split_once('/') == Some((parent, name));
            if let Some((_, command)) = files.iter().find(is_it) {
                return member(Content::Output(Output::of(command)?), Some(collector), root);
            }
        }
        let sos_root = above.strip_suffix("/sos_commands");
        let is_command = name.contains('_') || sos_root.is_some() || name == "hostname";
        // sos names a file after its command, with `_` for each space.
        if let Some(output) = is_command.then(|| Output::of(&name.replace('_', " "))).flatten() {
            let collector = (name != "hostname").then_some(Collector::Sos);
            return member(Content::Output(output), collector, sos_root.unwrap_or(root));
        }
        let kind = name.strip_suffix(".yaml").or(name.strip_suffix(".json")).unwrap_or_default();
        let is_used = KINDS.iter().any(|known| kind.split('.').next() == Some(known))
            || kind.ends_with(".projectcalico.org");
        match (parent, name) {
            _ if SUPPORTCONFIG.contains(&name) => {
                member(Content::Transcript, Some(Collector::Supportconfig), root)
            }
            _ if name.starts_with("podpath-") && name.ends_with(".txt") => {
                member(Content::Transcript, Some(Collector::Shell), path)
            }
            ("kubectl", "nodes.json") => member(Content::Objects, None, root),
            ("kubectl", "pods") => member(Content::PodTable, None, root),
            ("kubectl", "services") => member(Content::ServiceTable, None, root),
            ("kubernetes" | "crd", _) if is_used && above.ends_with("/cluster") && !name.starts_with('.') => {
                member(Content::Objects, None, root)
            }
            ("agent", "serving-kubelet.crt" | "client-kubelet.crt") => {
                let (root, _distribution) = above.strip_suffix("/certs")?.rsplit_once('/')?;
                member(Content::Output(Output::Certificate(name.into())), None, root)
            }
            _ => None,
        }
    }
}
