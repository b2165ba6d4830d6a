//! The commands whose output podpath reads. Every collector's files are known by the command that made them.

use std::collections::BTreeMap;

use podpath_netfilter::Backend;

/// One host's outputs.
pub type Outputs = BTreeMap<Output, String>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Hostname,
    Uname,
    Modules,
    Sysctls,
    /// Only `net.ipv4.ip_forward`.
    Forwarding,
    /// `ip link` or `ip address`. Later variants say more about a link.
    Links {
        is_detailed: bool,
        addresses: Option<Family>,
    },
    /// `None` is every table.
    Routes {
        family: Family,
        table: Option<String>,
    },
    RoutingRules(Family),
    Neighbours(Family),
    Fdb,
    Sockets(Family),
    VirtualServers,
    Iptables(IptablesCall),
    /// The kernel has not loaded this table of iptables-legacy.
    NoLegacyTable {
        ipv6: bool,
        table: String,
    },
    /// `None` is the whole ruleset.
    Nftables {
        table: Option<String>,
    },
    NftTableNames,
    Ipsets,
    /// By its file's name.
    Certificate(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Unnamed,
    V4,
    V6,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IptablesCall {
    /// It is `-L`, and so comes after every `iptables-save`.
    pub is_listing: bool,
    pub ipv6: bool,
    /// `None` for the host's own choice.
    pub backend: Option<Backend>,
    /// `None` is every table.
    pub table: Option<String>,
}

impl Output {
    /// `None` for a command whose output is not read, or is filtered.
    pub fn of(command: &str) -> Option<Self> {
        let mut words = command.split_whitespace().filter(|word| !word.starts_with("2>"));
        let program = words.next()?.rsplit('/').next()?;
        let (flags, operands): (Vec<&str>, Vec<&str>) = words.partition(|word| word.starts_with('-'));
        let has = |wanted: &[&str]| flags.iter().any(|flag| wanted.contains(flag));
        let has_letter =
            |letter: char| flags.iter().any(|flag| !flag.starts_with("--") && flag.contains(letter));
        let family = match (has_letter('4'), has_letter('6')) {
            (true, _) => Family::V4,
            (_, true) => Family::V6,
            _ => Family::Unnamed,
        };
        Some(match (program, operands.as_slice()) {
            ("hostname", []) if flags.is_empty() => Self::Hostname,
            ("uname", []) if has(&["-a"]) => Self::Uname,
            ("lsmod", [] | ["|", "sort"]) => Self::Modules,
            ("sysctl", []) if has(&["-a"]) => Self::Sysctls,
            ("ip", _) if !has(&["-o", "-j", "-br", "-n"]) => ip(&operands, family, has(&["-d", "-details"]))?,
            ("bridge", ["fdb"] | ["fdb", "show"]) => Self::Fdb,
            // With only one of -t and -u, a line does not name its protocol.
            ("ss", []) if has_letter('n') && has_letter('t') == has_letter('u') && !has_letter('x') => {
                (has_letter('l') || has_letter('a')).then_some(Self::Sockets(family))?
            }
            ("ipvsadm", []) if flags.len() == 1 && has(&["-Ln", "-ln"]) => Self::VirtualServers,
            ("ipset", ["list" | "save"]) if flags.is_empty() => Self::Ipsets,
            ("nft", _) if has(&["-t", "--terse"]) => return None,
            ("nft", ["list", "ruleset"]) => Self::Nftables { table: None },
            ("nft", ["list", "tables"]) => Self::NftTableNames,
            ("nft", ["list", "table", family, name]) => {
                Self::Nftables { table: Some(format!("{family} {name}")) }
            }
            (_, [] | [_]) if program.starts_with("iptables") || program.starts_with("ip6tables") => {
                let is_listing = !program.ends_with("-save");
                let table = operands.first().copied();
                if table.is_some() != has(&["-t"]) || (is_listing && !(has_letter('L') && has_letter('v'))) {
                    return None;
                }
                let backends = [("-legacy", Backend::IptablesLegacy), ("-nft", Backend::IptablesNft)];
                Self::Iptables(IptablesCall {
                    is_listing,
                    ipv6: program.starts_with("ip6"),
                    backend: backends.iter().find(|(name, _)| program.contains(name)).map(|&(_, it)| it),
                    table: table.or(is_listing.then_some("filter")).map(str::to_owned),
                })
            }
            _ => return None,
        })
    }
}

fn ip(operands: &[&str], family: Family, is_detailed: bool) -> Option<Output> {
    let (&object, rest) = operands.split_first()?;
    let rest = if let ["show" | "list", rest @ ..] = rest { rest } else { rest };
    Some(match (object, rest) {
        ("link", []) => Output::Links { is_detailed, addresses: None },
        ("addr" | "address", []) => Output::Links { is_detailed, addresses: Some(family) },
        ("route", []) => Output::Routes { family, table: Some("main".into()) },
        ("route", ["table", "all" | "unspec" | "0"]) => Output::Routes { family, table: None },
        ("route", ["table", table]) if *table != "cache" => {
            Output::Routes { family, table: Some((*table).into()) }
        }
        ("rule", []) => Output::RoutingRules(family),
        ("neigh" | "neighbor" | "neighbour", []) => Output::Neighbours(family),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_that_show_a_part_or_another_namespace_are_not_read() {
        for command in [
            "ip netns exec cni-1 ip addr",
            "ip -n cni-1 addr",
            "ip route show cache",
            "ip neigh show nud noarp",
            "sysctl -a 2>/dev/null | grep ^vm",
            "iptables -nL",
            "iptables -nvL INPUT",
            "nft -t list ruleset",
            "ss -s",
            "ss -itan",
            "hostname -f",
            "ipvsadm -Ln --stats",
        ] {
            assert_eq!(Output::of(command), None, "{command}");
        }
    }
}
