//! Support bundles of the lab's nodes: each collector's network commands, run with the real tools, and saved under
//! its names for them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use podpath_lab::{Backend, Lab};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collector {
    Rancher,
    Supportconfig,
    CalicoNode,
    CalicoCluster,
    Sos,
}

const TABLES: [&str; 4] = ["filter", "nat", "mangle", "raw"];

impl Collector {
    pub const ALL: [Self; 5] =
        [Self::Rancher, Self::Supportconfig, Self::CalicoNode, Self::CalicoCluster, Self::Sos];

    /// Writes the node's files below `folder`, and returns the bundle's own folder. `host` is the backend of the
    /// host's `iptables`.
    pub fn collect(self, lab: &Lab, node: &str, host: Backend, folder: &Path) -> Result<PathBuf> {
        let shell = Shell { lab, node, host };
        let bundle = folder.join(match self {
            Self::Rancher => format!("{node}-2026-01-31_08_15_00"),
            Self::Supportconfig => format!("scc_{node}_260131_0815"),
            Self::CalicoNode => format!("diags-{node}/diagnostics"),
            Self::CalicoCluster => "calico-diagnostics-20260131_081500".into(),
            Self::Sos => format!("sosreport-{node}-2026-01-31-abcdefg"),
        });
        for (name, script) in self.files(&shell)? {
            let path = bundle.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&bundle))?;
            fs::write(path, shell.run(&script)?)?;
        }
        Ok(bundle)
    }

    /// Each with the script that prints it.
    fn files(self, shell: &Shell<'_>) -> Result<Vec<(String, String)>> {
        let named = |folder: &str, files: &[(&str, &str)]| -> Vec<(String, String)> {
            files.iter().map(|(name, script)| (format!("{folder}{name}"), script.to_string())).collect()
        };
        let by_command = |folder: &str, commands: &[&str]| -> Vec<(String, String)> {
            commands
                .iter()
                .map(|it| (format!("sos_commands/{folder}/{}", it.replace(' ', "_")), it.to_string()))
                .collect()
        };
        Ok(match self {
            Self::Rancher => [
                named(
                    "systeminfo/",
                    &[("hostname", "hostname"), ("uname", "uname -a"), ("sysctla", "sysctl -a")],
                ),
                named(
                    "networking/",
                    &[
                        ("iptablessave", "iptables-save"),
                        ("ip6tablessave", "ip6tables-save"),
                        ("iptablesmangle", "iptables -nvL -t mangle"),
                        ("iptablesnat", "iptables -nvL -t nat"),
                        ("iptables", "iptables -nvL"),
                        ("nft_ruleset", "nft list ruleset"),
                        ("ipaddrshow", "ip addr show"),
                        ("iproute", "ip route show table all"),
                        ("ipneighbour", "ip neighbour"),
                        ("iprule", "ip rule show"),
                        ("iplinkshow", "ip -s link show"),
                        ("ipv6rule", "ip -6 rule show"),
                        ("ipv6route", "ip -6 route show"),
                        ("ipvsadm", "no-such-ipvsadm -ln"),
                        ("sstunlp4", "ss -tunlp4"),
                        ("sstunlp6", "ss -tunlp6"),
                    ],
                ),
            ]
            .concat(),
            Self::Supportconfig => {
                let heading = |command: &str| format!("echo '#==[ Command ]======#'; echo '# {command}'");
                let section = |command: &str| format!("{}; {command}; echo\n", heading(command));
                let commands = [
                    "ip addr",
                    "ip route",
                    "ip -6 route",
                    "ip -stats link",
                    "ip -stats neighbor",
                    "hostname",
                ];
                let more =
                    ["ip route show table local", "ip rule show", "ss -nap", "ipset list", "nft list tables"];
                let mut network: String = commands.iter().chain(&more).map(|it| section(it)).collect();
                let loaded = shell.run("cat /proc/net/ip_tables_names")?;
                for table in TABLES {
                    network += &match loaded.lines().any(|line| line == table) {
                        true => {
                            section(&format!("iptables -t {table} -nvL"))
                                + &section(&format!("iptables-save -t {table}"))
                        }
                        false => format!(
                            "{}; echo; echo '# NOTE: The iptable_{table} module is not loaded, skipping check'; echo\n",
                            heading("iptables")
                        ),
                    };
                }
                network.extend(
                    shell.run("nft list tables")?.lines().map(|table| section(&format!("nft list {table}"))),
                );
                named("", &[("network.txt", &network), ("env.txt", &section("sysctl -a"))])
            }
            Self::CalicoNode => named(
                "",
                &[
                    ("hostname", "hostname"),
                    ("ipv4_route", "ip -4 route"),
                    ("ipv6_route", "ip -6 route"),
                    ("ipv4_addr", "ip -4 addr"),
                    ("ipv6_addr", "ip -6 addr"),
                    ("ipv4_tables", "iptables-save -c"),
                    ("ipv6_tables", "ip6tables-save -c"),
                    ("nft_ruleset", "nft -n -a list ruleset"),
                    ("ipsets", "ipset list"),
                ],
            ),
            Self::CalicoCluster => named(
                &format!("nodes/{}/", shell.node),
                &[
                    ("iptables-legacy-save.txt", "iptables-legacy-save -c"),
                    ("iptables-nft-save.txt", "iptables-nft-save -c"),
                    ("nft-ruleset.txt", "nft -n -a list ruleset"),
                    ("ipset-list.txt", "ipset list"),
                    ("ip-route.txt", "ip route show table all"),
                    ("ip-route-v6.txt", "ip -6 route show table all"),
                    ("ip-rule.txt", "ip rule"),
                    ("ip-addr.txt", "ip addr"),
                    ("ip-link.txt", "ip link"),
                    ("ip-neigh.txt", "ip neigh"),
                ],
            ),
            Self::Sos => [
                by_command("host", &["hostname"]),
                by_command("kernel", &["sysctl -a"]),
                by_command(
                    "firewall_tables",
                    &["nft -a list ruleset", "iptables -vnxL", "iptables -t nat -nvL"],
                ),
                by_command(
                    "networking",
                    &[
                        "ip route show table all",
                        "ip -4 rule list",
                        "ip -d address",
                        "ip -s -d link",
                        "ip -s -s neigh show",
                        "bridge -s -s -d -t fdb show",
                        "ss -peaonmi",
                    ],
                ),
            ]
            .concat(),
        })
    }
}

/// A root shell on a node.
pub struct Shell<'a> {
    pub lab: &'a Lab,
    pub node: &'a str,
    pub host: Backend,
}

impl Shell<'_> {
    /// With standard error merged in, whatever the exit status.
    pub fn run(&self, script: &str) -> Result<String> {
        let backend = if self.host == Backend::Legacy { "legacy" } else { "nft" };
        let mut start = format!("exec 2>&1\nhostname {}\n", self.node);
        for tool in ["iptables", "ip6tables"] {
            start += &format!(
                "{tool}() {{ {tool}-{backend} \"$@\"; }}\n{tool}-save() {{ {tool}-{backend}-save \"$@\"; }}\n"
            );
        }
        self.lab.at(self.node)?.feed("unshare", &["--uts", "bash"], &format!("{start}{script}\ntrue\n"))
    }
}
