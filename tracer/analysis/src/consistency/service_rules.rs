//! The Services as kube-proxy last wrote them on a node, read back from its iptables, nftables or IPVS rules.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use foldhash::HashMap;

use podpath_netfilter::Backend;
use podpath_recording::{DumpSource, DumpText, Proto, Snapshot};

/// In IPVS mode, kube-proxy puts every Service's address on this device.
const IPVS_DEVICE: &str = "kube-ipvs0";

/// One port of a Service at one of its addresses. A node port has the unspecified address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub address: SocketAddr,
    pub proto: Proto,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ProxiedPort {
    /// `namespace/name`, and `:port` if the port has a name. IPVS keeps none.
    pub label: Option<String>,
    pub backends: BTreeSet<SocketAddr>,
    /// False for a node port, and for an external or load-balancer address that has backends.
    pub is_internal: bool,
    /// Its traffic policy is Local, and this node has none of its pods.
    pub lacks_local_backend: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Rules(Backend),
    Ipvs,
}

type Ports = BTreeMap<Frontend, ProxiedPort>;

/// More than one mode means that an earlier kube-proxy left its rules behind.
#[derive(Debug, Default)]
pub struct ServiceRules(pub BTreeMap<Mode, Ports>);

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rules(backend) => backend.fmt(f),
            Self::Ipvs => f.write_str("IPVS"),
        }
    }
}

impl Frontend {
    pub(super) fn node_port(ipv6: bool, port: u16, proto: Proto) -> Self {
        let any: IpAddr = if ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        Self { address: SocketAddr::new(any, port), proto }
    }

    pub fn is_node_port(self) -> bool {
        self.address.ip().is_unspecified()
    }
}

impl ServiceRules {
    pub fn read(node: &Snapshot) -> Self {
        let mut rules = Self::default();
        for dump in node.firewall.iter().flat_map(|firewall| &firewall.dumps) {
            let (backend, ports) = match dump.source {
                DumpSource::IptablesLegacy => (Backend::IptablesLegacy, from_iptables(&dump.text, false)),
                DumpSource::Ip6tablesLegacy => (Backend::IptablesLegacy, from_iptables(&dump.text, true)),
                DumpSource::IptablesNft => (Backend::IptablesNft, from_iptables(&dump.text, false)),
                DumpSource::Ip6tablesNft => (Backend::IptablesNft, from_iptables(&dump.text, true)),
                DumpSource::Nftables => (Backend::Nftables, from_nftables(&dump.text.printed())),
                DumpSource::Ipset => continue,
            };
            rules.0.entry(Mode::Rules(backend)).or_default().extend(ports);
        }
        rules.0.insert(Mode::Ipvs, from_ipvs(node));
        rules.0.retain(|_, ports| !ports.is_empty());
        rules
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ports(&self) -> impl Iterator<Item = (Frontend, &ProxiedPort)> {
        self.0.values().flatten().map(|(&frontend, port)| (frontend, port))
    }

    /// One for each mode that has it.
    pub fn of(&self, frontend: Frontend) -> impl Iterator<Item = (Mode, &ProxiedPort)> + Clone {
        self.0.iter().filter_map(move |(&mode, ports)| Some((mode, ports.get(&frontend)?)))
    }
}

/// Each chain's rules, as text.
#[derive(Default)]
struct Chains<'t>(HashMap<&'t str, Vec<&'t str>>);

impl<'t> Chains<'t> {
    fn rules(&self, chain: &str) -> impl Iterator<Item = &'t str> {
        self.0.get(chain).into_iter().flatten().copied()
    }

    /// Where the chain, and those that it leads to, translate packets to.
    fn backends(&self, chain: &'t str) -> BTreeSet<SocketAddr> {
        let (mut backends, mut seen, mut open) = (BTreeSet::new(), BTreeSet::from([chain]), vec![chain]);
        while let Some(chain) = open.pop() {
            for rule in self.rules(chain) {
                let words = words(rule);
                let jumps = words.windows(2).filter(|pair| matches!(pair[0], "-j" | "goto" | "jump"));
                open.extend(jumps.map(|pair| pair[1]).filter(|target| seen.insert(target)));
                let translation = words.iter().position(|word| matches!(*word, "--to-destination" | "dnat"));
                backends.extend(translation.into_iter().flat_map(|start| destinations(&words[start..])));
            }
        }
        backends
    }
}

fn words(rule: &str) -> Vec<&str> {
    rule.split([' ', '\t', ',']).filter(|word| !word.is_empty()).collect()
}

/// Written as `10.0.0.1:80`, or in a map as `10.0.0.1 . 80`.
fn destinations(words: &[&str]) -> Vec<SocketAddr> {
    let joined = words.windows(3).filter(|it| it[1] == ".");
    let joined = joined.filter_map(|it| Some(SocketAddr::new(it[0].parse().ok()?, it[2].parse().ok()?)));
    words.iter().filter_map(|word| word.parse().ok()).chain(joined).collect()
}

fn after<'t>(rule: &'t str, key: &str) -> Option<&'t str> {
    rule.split(' ').skip_while(|word| *word != key).nth(1)
}

fn transport(name: &str) -> Option<Proto> {
    [Proto::TCP, Proto::UDP, Proto::SCTP].into_iter().find(|proto| proto.to_string() == name)
}

fn from_iptables(dump: &DumpText, ipv6: bool) -> Ports {
    let (mut nat, mut filter, mut table) = (Chains::default(), Chains::default(), "");
    for line in dump.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        match (table, after(line, "-A")) {
            ("nat", Some(chain)) => nat.0.entry(chain).or_default().push(line),
            ("filter", Some(chain)) if chain.ends_with("-SERVICES") => {
                filter.0.entry(chain).or_default().push(line)
            }
            _ => {}
        }
    }
    let mut ports = Ports::new();
    if !nat.rules("PREROUTING").any(|rule| after(rule, "-j") == Some("KUBE-SERVICES")) {
        return ports;
    }
    let frontend = |rule: &str| {
        let (port, proto) = (after(rule, "--dport")?.parse().ok()?, transport(after(rule, "-p")?)?);
        let address = after(rule, "-d").and_then(|net| net.split('/').next()?.parse::<IpAddr>().ok());
        Some(match address.filter(|address| !address.is_loopback() && !rule.contains(" -d 127.")) {
            Some(address) => Frontend { address: SocketAddr::new(address, port), proto },
            None => Frontend::node_port(ipv6, port, proto),
        })
    };
    let translations = nat.rules("KUBE-SERVICES").chain(nat.rules("KUBE-NODEPORTS"));
    let rejections = filter.rules("KUBE-SERVICES").chain(filter.rules("KUBE-EXTERNAL-SERVICES"));
    for rule in translations.chain(rejections) {
        let Some((frontend, target)) = frontend(rule).zip(after(rule, "-j")) else { continue };
        let port = ports.entry(frontend).or_default();
        port.label = after(rule, "--comment").map(|label| label.trim_matches('"').to_owned());
        port.backends.extend(nat.backends(target));
        port.is_internal |= rule.contains(" cluster IP\"")
            || (rule.contains("-A KUBE-SERVICES") && rule.contains(" has no "));
        port.lacks_local_backend |= rule.contains(" has no local endpoints");
    }
    ports
}

fn from_nftables(dump: &str) -> Ports {
    let tables = dump.split("\ntable ").map(|table| table.trim_start_matches("table "));
    let mut ports = Ports::new();
    for (family, table) in tables.filter_map(|table| table.split_once(" kube-proxy {")) {
        let (mut chains, mut maps) = (Chains::default(), Vec::new());
        for block in table.split("\n\t}") {
            let Some((head, body)) = block.split_once(" {\n") else { continue };
            match head.rsplit('\t').next().and_then(|head| head.split_once(' ')) {
                Some(("chain", name)) => drop(chains.0.insert(name, body.lines().collect())),
                Some(("map", name)) if name.contains("service-") || name.starts_with("no-endpoint-") => {
                    maps.push(body)
                }
                _ => {}
            }
        }
        let elements = maps.iter().flat_map(|map| map.split(['\n', ',', '{', '}']));
        ports.extend(elements.filter_map(|element| map_element(element, family == "ip6", &chains)));
    }
    ports
}

/// `[ADDRESS .] PROTO . PORT [comment "LABEL"] : VERDICT`
fn map_element<'t>(element: &'t str, ipv6: bool, chains: &Chains<'t>) -> Option<(Frontend, ProxiedPort)> {
    let (key, verdict) = element.split_once(" : ")?;
    let frontend = match words(key)[..] {
        [address, ".", proto, ".", port, ..] => Frontend {
            address: SocketAddr::new(address.parse().ok()?, port.parse().ok()?),
            proto: transport(proto)?,
        },
        [proto, ".", port, ..] => Frontend::node_port(ipv6, port.parse().ok()?, transport(proto)?),
        _ => return None,
    };
    let chain = after(verdict, "goto").unwrap_or_default();
    // A chain is named KIND-HASH-NAMESPACE/NAME/PROTO/PORT.
    let from_chain = || {
        let (service, port) = chain.splitn(3, '-').nth(2)?.rsplit_once(&format!("/{}/", frontend.proto))?;
        Some(if port.is_empty() { service.to_owned() } else { format!("{service}:{port}") })
    };
    let port = ProxiedPort {
        label: key.split('"').nth(1).map(str::to_owned).or_else(from_chain),
        backends: chains.backends(chain),
        is_internal: !frontend.is_node_port() && !chain.starts_with("external-"),
        lacks_local_backend: verdict.trim() == "drop",
    };
    Some((frontend, port))
}

/// A virtual server gets packets only if its address is one of the node's.
fn from_ipvs(node: &Snapshot) -> Ports {
    let Some(device) = node.link_named(IPVS_DEVICE) else { return Ports::new() };
    let devices: HashMap<IpAddr, _> = node.addresses.iter().map(|own| (own.net.addr(), own.device)).collect();
    let servers = node.virtual_servers.iter().filter_map(|server| {
        let (address, proto) = (server.address, server.proto);
        let is_internal = *devices.get(&address.ip())? == device.index;
        let frontend = if is_internal {
            Frontend { address, proto }
        } else {
            Frontend::node_port(address.is_ipv6(), address.port(), proto)
        };
        let backends = server.backends.iter().copied().collect();
        Some((frontend, ProxiedPort { backends, is_internal, ..ProxiedPort::default() }))
    });
    servers.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(ports: Ports) -> Vec<String> {
        let line = |(Frontend { address, proto }, port): (Frontend, ProxiedPort)| {
            format!(
                "{} {address}/{proto} {:?}",
                port.label.unwrap_or_default(),
                Vec::from_iter(port.backends)
            )
        };
        ports.into_iter().map(line).collect()
    }

    const IPTABLES: &str = r#"*filter
[0:0] -A KUBE-SERVICES -d 10.43.0.9/32 -p tcp -m comment --comment "shop/cart has no endpoints" -m tcp --dport 80 -j REJECT
*nat
[0:0] -A PREROUTING -j KUBE-SERVICES
[0:0] -A KUBE-SERVICES -d 10.43.0.10/32 -p udp -m comment --comment "kube-system/kube-dns:dns cluster IP" -m udp --dport 53 -j KUBE-SVC-A
[0:0] -A KUBE-NODEPORTS -p udp -m comment --comment "kube-system/kube-dns:dns" -m udp --dport 30053 -j KUBE-EXT-A
[0:0] -A KUBE-EXT-A -j KUBE-SVC-A
[0:0] -A KUBE-SVC-A ! -s 10.42.0.0/16 -j KUBE-MARK-MASQ
[0:0] -A KUBE-SVC-A -j KUBE-SEP-B
[0:0] -A KUBE-SEP-B -p udp -m udp -j DNAT --to-destination 10.42.1.5:5353"#;

    #[test]
    fn iptables_rules_give_services_with_and_without_endpoints() {
        assert_eq!(
            summary(from_iptables(&IPTABLES.into(), false)),
            [
                "kube-system/kube-dns:dns 0.0.0.0:30053/udp [10.42.1.5:5353]",
                "shop/cart 10.43.0.9:80/tcp []",
                "kube-system/kube-dns:dns 10.43.0.10:53/udp [10.42.1.5:5353]",
            ]
        );
    }

    #[test]
    fn rules_that_no_packet_reaches_do_not_count() {
        assert_eq!(
            from_iptables(&IPTABLES.replace("-A PREROUTING", "-A UNUSED").into(), false),
            Ports::new()
        );
    }

    #[test]
    fn nftables_backends_are_those_that_a_rule_leads_to() {
        let dump = "table ip kube-proxy {
\tmap service-ips {
\t\telements = { 10.43.0.7 . tcp . 80 : goto service-ABCD1234-my-shop/web/tcp/http,
\t\t\t     10.43.0.8 . tcp . 80 : goto service-EFGH5678-my-shop/new/tcp/ }
\t}

\tchain service-ABCD1234-my-shop/web/tcp/http {
\t\tnumgen random mod 1 vmap { 0 : goto endpoint-A-my-shop/web/tcp/http__10.42.2.8/8080 }
\t}

\tchain endpoint-A-my-shop/web/tcp/http__10.42.2.8/8080 {
\t\tmeta l4proto tcp dnat to 10.42.2.8:8080
\t}

\tchain endpoint-B-my-shop/web/tcp/http__10.42.2.9/8080 {
\t}

\tchain service-EFGH5678-my-shop/new/tcp/ {
\t\tmeta l4proto tcp dnat ip to numgen random mod 2 map { 0 : 10.42.0.3 . 81, 1 : 10.42.0.4 . 81 }
\t}
}
";
        assert_eq!(
            summary(from_nftables(dump)),
            [
                "my-shop/web:http 10.43.0.7:80/tcp [10.42.2.8:8080]",
                "my-shop/new 10.43.0.8:80/tcp [10.42.0.3:81, 10.42.0.4:81]"
            ]
        );
    }
}
