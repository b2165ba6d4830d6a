//! The cluster's Services as kube-proxy last wrote them, read back from its iptables or nftables rules.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use crate::cluster::inventory::{Endpoint, NamedPort, Service, ServicePort};
use crate::recording::Proto;

/// One port of a Service at one of its addresses.
struct Front<'a> {
    service: &'a str,
    port_name: &'a str,
    address: SocketAddr,
    proto: &'a str,
    backends: Vec<SocketAddr>,
}

pub fn read(dump: &str) -> BTreeMap<String, Service> {
    let mut services: BTreeMap<String, Service> = BTreeMap::new();
    for front in from_iptables(dump).into_iter().chain(from_nftables(dump)) {
        let proto = match front.proto {
            "tcp" => Proto::TCP,
            "udp" => Proto::UDP,
            _ => Proto::SCTP,
        };
        let service = services.entry(front.service.to_owned()).or_default();
        if !service.cluster_addresses.contains(&front.address.ip()) {
            service.cluster_addresses.push(front.address.ip());
        }
        let number = front.address.port();
        // Labels never reach a node.
        service.is_dns |=
            number == 53 && front.service.contains("dns") && !front.service.ends_with("upstream");
        let endpoint = |address| Endpoint { address, pod: None, node: None, ready: true };
        service.ports.push(ServicePort {
            port: NamedPort { name: front.port_name.to_owned(), number, proto, app_protocol: String::new() },
            node_port: None,
            endpoints: front.backends.into_iter().map(endpoint).collect(),
        });
    }
    services
}

/// The word after `key`.
fn after<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace().skip_while(|word| *word != key).nth(1)
}

fn from_iptables(dump: &str) -> Vec<Front<'_>> {
    let mut chains: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (chain, rule) in dump.lines().filter_map(|rule| Some((after(rule, "-A")?, rule))) {
        chains.entry(chain).or_default().push(rule);
    }
    let rules = |chain: &str| chains.get(chain).into_iter().flatten().copied();
    let is_front = |rule: &&str| rule.contains(" cluster IP\"") || rule.contains(" has no endpoints\"");
    let fronts = rules("KUBE-SERVICES").filter(is_front).filter_map(|rule| {
        let label = after(rule, "--comment")?.trim_start_matches('"');
        let (service, port_name) = label.split_once(':').unwrap_or((label, ""));
        let address: IpAddr = after(rule, "-d")?.split('/').next()?.parse().ok()?;
        let target = after(rule, "-j").filter(|target| *target != "KUBE-MARK-MASQ")?;
        let choices = rules(target).filter_map(|choice| after(choice, "-j")).flat_map(rules);
        Some(Front {
            service,
            port_name,
            address: SocketAddr::new(address, after(rule, "--dport")?.parse().ok()?),
            proto: after(rule, "-p")?,
            backends: choices.filter_map(|rule| after(rule, "--to-destination")?.parse().ok()).collect(),
        })
    });
    fronts.collect()
}

/// The names of the chains say it all: `service-HASH-NS/NAME/PROTO/PORT` and `endpoint-…__ADDR/PORT`.
fn from_nftables(dump: &str) -> Vec<Front<'_>> {
    let mut backends: BTreeMap<&str, Vec<SocketAddr>> = BTreeMap::new();
    let endpoints = dump.lines().filter_map(|line| {
        let (_, name) = after(line, "chain")?.strip_prefix("endpoint-")?.split_once('-')?;
        let (label, backend) = name.split_once("__")?;
        let (address, port) = backend.split_once('/')?;
        let address = address.parse().or_else(|_| address.replace('.', ":").parse()).ok()?;
        Some((label, SocketAddr::new(address, port.parse().ok()?)))
    });
    endpoints.for_each(|(label, backend)| backends.entry(label).or_default().push(backend));
    let fronts = dump.split(['\n', ',', '{', '}']).filter_map(|element| {
        let words: Vec<_> = element.split_whitespace().collect();
        let [address, ".", proto, ".", port, ":", "goto", chain] = words[..] else { return None };
        let (_, label) = chain.strip_prefix("service-")?.split_once('-')?;
        let (service, port_name) = label.rsplit_once(&format!("/{proto}/"))?;
        let address = SocketAddr::new(address.parse().ok()?, port.parse().ok()?);
        Some(Front {
            service,
            port_name,
            address,
            proto,
            backends: backends.get(label).cloned().unwrap_or_default(),
        })
    });
    fronts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(dump: &str) -> Vec<String> {
        let lines = |(name, service): (String, Service)| {
            let line = |it: &ServicePort| {
                let backends: Vec<_> = it.endpoints.iter().map(|endpoint| endpoint.address).collect();
                let NamedPort { number, proto, .. } = it.port;
                format!(
                    "{name} {:?} {number}/{proto} {backends:?} {}",
                    service.cluster_addresses, service.is_dns
                )
            };
            service.ports.iter().map(line).collect::<Vec<_>>()
        };
        read(dump).into_iter().flat_map(lines).collect()
    }

    #[test]
    fn iptables_rules_give_services_with_and_without_endpoints() {
        let dump = r#"
[0:0] -A KUBE-SERVICES -d 10.43.0.9/32 -p tcp -m comment --comment "shop/cart has no endpoints" -m tcp --dport 80 -j REJECT
[0:0] -A KUBE-SERVICES -d 10.43.0.10/32 -p udp -m comment --comment "kube-system/kube-dns:dns cluster IP" -m udp --dport 53 -j KUBE-SVC-A
[0:0] -A KUBE-SVC-A ! -s 10.42.0.0/16 -j KUBE-MARK-MASQ
[0:0] -A KUBE-SVC-A -j KUBE-SEP-B
[0:0] -A KUBE-SEP-B -p udp -m udp -j DNAT --to-destination 10.42.1.5:5353"#;
        let expected = [
            "kube-system/kube-dns [10.43.0.10] 53/udp [10.42.1.5:5353] true",
            "shop/cart [10.43.0.9] 80/tcp [] false",
        ];
        assert_eq!(summary(dump), expected);
    }

    #[test]
    fn nftables_chains_give_the_same() {
        let dump = "
            elements = { 10.43.0.7 . tcp . 80 : goto service-ABCD1234-my-shop/web/tcp/http,
                         10.43.0.1 . tcp . 443 : goto service-EFGH5678-default/kubernetes/tcp/https }
            chain endpoint-IJKL9012-my-shop/web/tcp/http__10.42.2.8/8080 {";
        assert_eq!(summary(dump)[1], "my-shop/web [10.43.0.7] 80/tcp [10.42.2.8:8080] false");
    }
}
