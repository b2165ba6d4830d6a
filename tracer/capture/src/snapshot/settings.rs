//! The sysctls and counters that a diagnosis needs. Both follow the reading thread's network namespace.

use std::collections::BTreeMap;
use std::{fs, io};

use super::netlink::{self, Netlink, attribute};
use podpath_recording::{Link, Snapshot};

const SYSCTLS: &[&str] = &[
    "bridge/bridge-nf-call-ip6tables",
    "bridge/bridge-nf-call-iptables",
    "core/netdev_max_backlog",
    "core/rmem_default",
    "core/rmem_max",
    "core/somaxconn",
    "ipv4/icmp_echo_ignore_all",
    "ipv4/ip_default_ttl",
    "ipv4/ip_forward",
    "ipv4/ip_local_port_range",
    "ipv4/ip_no_pmtu_disc",
    "ipv4/tcp_abort_on_overflow",
    "ipv4/tcp_max_syn_backlog",
    "ipv4/tcp_mem",
    "ipv4/tcp_mtu_probing",
    "ipv4/tcp_syncookies",
    "ipv4/tcp_timestamps",
    "ipv4/udp_mem",
    "ipv6/bindv6only",
    "netfilter/nf_conntrack_checksum",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
    "netfilter/nf_conntrack_tcp_be_liberal",
    "netfilter/nf_conntrack_tcp_loose",
    "netfilter/nf_conntrack_udp_timeout",
    "netfilter/nf_conntrack_udp_timeout_stream",
];

const DEVICE_SYSCTLS: &[(&str, &[&str])] = &[
    ("ipv4", &["accept_local", "forwarding", "proxy_arp", "route_localnet", "rp_filter", "src_valid_mark"]),
    ("ipv6", &["disable_ipv6", "force_forwarding", "forwarding"]),
];

/// Those that this kernel lacks are left out.
pub fn sysctls(links: &[Link]) -> BTreeMap<String, String> {
    let devices = ["all", "default"].into_iter().chain(links.iter().map(|link| link.name.as_str()));
    let per_device = devices.flat_map(|device| {
        DEVICE_SYSCTLS.iter().flat_map(move |(family, names)| {
            names.iter().map(move |name| format!("{family}/conf/{device}/{name}"))
        })
    });
    let read = |path: String| {
        let value = fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?;
        let swap = |c| match c {
            '/' => '.',
            '.' => '/',
            other => other,
        };
        Some((format!("net.{}", path.chars().map(swap).collect::<String>()), value.trim().to_owned()))
    };
    SYSCTLS.iter().map(|&path| path.to_owned()).chain(per_device).filter_map(read).collect()
}

/// Adds the `gc_thresh` sysctls, and how often they were hit. They bind every namespace, but only the first has
/// their files.
pub fn add_neighbour_tables(netlink: &mut Netlink, snapshot: &mut Snapshot) -> io::Result<()> {
    const HEADER: usize = 4;
    const NDTA_NAME: u16 = 1;
    const NDTA_STATS: u16 = 7;
    /// Its place in `ndt_stats`.
    const TABLE_FULLS: usize = 80;
    for body in netlink.dump(libc::RTM_GETNEIGHTBL, &[0; HEADER])? {
        let table = attribute(&body, HEADER, NDTA_NAME).map(netlink::text).unwrap_or_default();
        let family = match table.as_str() {
            "arp_cache" => "ipv4",
            "ndisc_cache" => "ipv6",
            _ => continue,
        };
        for level in 1..=3 {
            let limit = attribute(&body, HEADER, NDTA_NAME + level).and_then(netlink::number);
            let name = format!("net.{family}.neigh.default.gc_thresh{level}");
            snapshot.sysctls.extend(limit.map(|limit| (name, limit.to_string())));
        }
        let fulls =
            attribute(&body, HEADER, NDTA_STATS).and_then(|stats| netlink::bytes_at(stats, TABLE_FULLS));
        let fulls = fulls.map(u64::from_ne_bytes).filter(|&count| count != 0);
        snapshot.counters.extend(fulls.map(|count| (format!("{table}.table_fulls"), count)));
    }
    Ok(())
}

/// Every kernel has `snmp`. The other files depend on its configuration and modules.
pub fn counters() -> io::Result<BTreeMap<String, u64>> {
    let required = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    let read = |name| required(name).unwrap_or_default();
    let mut counters = BTreeMap::new();
    counters.extend(in_line_pairs(&required("snmp")?));
    counters.extend(in_line_pairs(&read("netstat")));
    counters.extend(one_a_line(&read("snmp6")));
    counters.extend(one_a_line(&read("xfrm_stat")));
    counters.extend(per_cpu("conntrack", &read("stat/nf_conntrack")));
    counters.retain(|_, count| *count != 0);
    Ok(counters)
}

/// Those that are the same in every namespace: the drops of the CPUs' input queues, and the sockets' memory.
pub fn machine_counters() -> impl Iterator<Item = (String, u64)> {
    let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    // This file has no line of names.
    let mut counters = per_cpu("softnet", &format!("processed dropped\n{}", read("softnet_stat")));
    counters.remove("softnet.processed");
    counters.extend(socket_memory(&read("sockstat")));
    counters.into_iter().filter(|&(_, count)| count != 0)
}

/// From lines such as `UDP: inuse 3 mem 12`.
fn socket_memory(text: &str) -> impl Iterator<Item = (String, u64)> {
    text.lines().filter_map(|line| {
        let (proto, fields) = line.split_once(':')?;
        let pages = fields.split_whitespace().skip_while(|&word| word != "mem").nth(1)?;
        Some((format!("sockstat.{proto}.mem"), pages.parse().ok()?))
    })
}

/// A line of names, then a line of values, each after the group's name.
fn in_line_pairs(text: &str) -> Vec<(String, u64)> {
    let mut counters = Vec::new();
    let mut lines = text.lines().filter_map(|line| line.split_once(':'));
    while let (Some((group, names)), Some((_, values))) = (lines.next(), lines.next()) {
        let pairs = names.split_whitespace().zip(values.split_whitespace());
        counters
            .extend(pairs.filter_map(|(name, value)| Some((format!("{group}{name}"), value.parse().ok()?))));
    }
    counters
}

fn one_a_line(text: &str) -> impl Iterator<Item = (String, u64)> {
    text.lines().filter_map(|line| {
        let (name, value) = line.split_once(char::is_whitespace)?;
        Some((name.to_owned(), value.trim().parse().ok()?))
    })
}

/// A line of names, then a line of hexadecimal values for each CPU.
fn per_cpu(group: &str, text: &str) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::new();
    let mut lines = text.lines();
    let names = lines.next().unwrap_or_default();
    for (name, value) in lines.flat_map(|line| names.split_whitespace().zip(line.split_whitespace())) {
        let value = u64::from_str_radix(value, 16).unwrap_or_default();
        let sum: &mut u64 = sums.entry(format!("{group}.{name}")).or_default();
        // Every line repeats the table's size.
        *sum = if name == "entries" { value } else { sum.saturating_add(value) };
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_get_nstats_names() {
        let snmp = "Tcp: MaxConn InErrs\nTcp: -1 7\nTcpExt: ListenOverflows\nTcpExt: 3\n";
        assert_eq!(in_line_pairs(snmp), [("TcpInErrs".into(), 7), ("TcpExtListenOverflows".into(), 3)]);
    }

    #[test]
    fn only_the_memory_is_taken_from_sockstat() {
        let text = "TCP: inuse 1 orphan 0 tw 1 alloc 1 mem 146\nUDP: inuse 3 mem 2\nFRAG: inuse 0 memory 9\n";
        let pages: Vec<_> = socket_memory(text).collect();
        assert_eq!(pages, [("sockstat.TCP.mem".into(), 146), ("sockstat.UDP.mem".into(), 2)]);
    }

    #[test]
    fn cpus_are_summed_but_for_the_size() {
        let sums = per_cpu("conntrack", "entries drop\n00000010 0000000a\n00000010 00000001\n");
        assert_eq!(sums, [("conntrack.entries".into(), 16), ("conntrack.drop".into(), 11)].into());
    }
}
