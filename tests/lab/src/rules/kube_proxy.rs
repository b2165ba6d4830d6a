//! kube-proxy's iptables mode.

use std::net::SocketAddr;

use sha2::{Digest, Sha256};

use super::ruleset::{Ruleset, Table, comment};
use crate::{Cluster, Family, Service};

const NEW: &str = "-m conntrack --ctstate NEW";

pub(super) fn render(cluster: &Cluster, family: Family, ruleset: &mut Ruleset) {
    fixed_filter_rules(family, ruleset.table("filter"));
    fixed_nat_rules(ruleset.table("nat"));
    for service in &cluster.services {
        let endpoints: Vec<_> = cluster
            .endpoints(service)
            .map(|(pod, port)| SocketAddr::new(pod.address[family], port))
            .collect();
        if endpoints.is_empty() {
            reject(service, family, ruleset.table("filter"));
        } else {
            translate(cluster, service, family, &endpoints, ruleset.table("nat"));
        }
    }
    let note = comment("kubernetes service nodeports; NOTE: this must be the last rule in this chain");
    let loopback = family.pick("", "! -d ::1/128 ");
    let node_ports = format!("{loopback}{note} -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS");
    ruleset.table("nat").chain("KUBE-SERVICES").push(node_ports);
}

/// `namespace/name:port`, as kube-proxy names a Service's port.
pub(super) fn port_name(service: &Service) -> String {
    format!("{}/{}:{}", service.namespace, service.name, service.port.name)
}

/// The first characters of a text's SHA-256, in base32.
pub(super) fn hash(text: &str, length: usize) -> String {
    const ALPHABET: &[u8; 32] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
    let bits = Sha256::digest(text).iter().take(16).fold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
    (1..=length).map(|n| char::from(ALPHABET[(bits >> (128 - 5 * n)) as usize % 32])).collect()
}

pub(super) fn jump(note: &str, chain: &str) -> String {
    format!("{} -j {chain}", comment(note))
}

fn fixed_filter_rules(family: Family, filter: &mut Table) {
    let on_new = |note, chain| format!("{NEW} {}", jump(note, chain));
    let firewall = on_new("kubernetes load balancer firewall", "KUBE-PROXY-FIREWALL");
    let external = on_new("kubernetes externally-visible service portals", "KUBE-EXTERNAL-SERVICES");
    let services = on_new("kubernetes service portals", "KUBE-SERVICES");
    filter.first.extend([
        ("INPUT", firewall.clone()),
        ("INPUT", jump("kubernetes health check service ports", "KUBE-NODEPORTS")),
        ("INPUT", external.clone()),
        ("INPUT", "-j KUBE-FIREWALL".into()),
        ("FORWARD", firewall.clone()),
        ("FORWARD", jump("kubernetes forwarding rules", "KUBE-FORWARD")),
        ("FORWARD", services.clone()),
        ("FORWARD", external),
        ("OUTPUT", firewall),
        ("OUTPUT", services),
        ("OUTPUT", "-j KUBE-FIREWALL".into()),
    ]);
    for chain in ["PROXY-FIREWALL", "NODEPORTS", "EXTERNAL-SERVICES", "SERVICES", "FIREWALL", "PROXY-CANARY"]
    {
        filter.chain(&format!("KUBE-{chain}"));
    }
    if family == Family::V4 {
        let note = comment("block incoming localnet connections");
        let unrelated = "-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT";
        filter
            .chain("KUBE-FIREWALL")
            .push(format!("! -s 127.0.0.0/8 -d 127.0.0.0/8 {note} {unrelated} -j DROP"));
    }
    let forward = filter.chain("KUBE-FORWARD");
    forward.push("-m conntrack --ctstate INVALID -j DROP".into());
    forward.extend(forward_rules());
}

pub(super) fn forward_rules() -> [String; 2] {
    [
        format!("{} -m mark --mark 0x4000/0x4000 -j ACCEPT", comment("kubernetes forwarding rules")),
        format!(
            "{} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
            comment("kubernetes forwarding conntrack rule")
        ),
    ]
}

pub(super) fn fixed_nat_rules(nat: &mut Table) {
    nat.first.extend([
        ("PREROUTING", jump("kubernetes service portals", "KUBE-SERVICES")),
        ("OUTPUT", jump("kubernetes service portals", "KUBE-SERVICES")),
        ("POSTROUTING", jump("kubernetes postrouting rules", "KUBE-POSTROUTING")),
    ]);
    nat.chain("KUBE-NODEPORTS");
    nat.chain("KUBE-MARK-MASQ").push("-j MARK --or-mark 0x4000".into());
    *nat.chain("KUBE-POSTROUTING") = vec![
        "-m mark ! --mark 0x4000/0x4000 -j RETURN".into(),
        "-j MARK --xor-mark 0x4000".into(),
        jump("kubernetes service traffic requiring SNAT", "MASQUERADE --random-fully"),
    ];
}

fn reject(service: &Service, family: Family, filter: &mut Table) {
    let (protocol, note) =
        (service.port.protocol.name(), comment(&format!("{} has no endpoints", port_name(service))));
    let (address, port) = (service.address[family], service.port.number);
    filter.chain("KUBE-SERVICES").push(format!("{note} -p {protocol} -d {address} --dport {port} -j REJECT"));
    if let Some(port) = service.node_port {
        let rule = format!("{note} -m addrtype --dst-type LOCAL -p {protocol} --dport {port} -j REJECT");
        filter.chain("KUBE-EXTERNAL-SERVICES").push(rule);
    }
}

fn translate(
    cluster: &Cluster,
    service: &Service,
    family: Family,
    endpoints: &[SocketAddr],
    nat: &mut Table,
) {
    let (name, protocol) = (port_name(service), service.port.protocol.name());
    let id = hash(&format!("{name}{protocol}"), 16);
    let chain = format!("KUBE-SVC-{id}");
    let note = comment(&format!("{name} cluster IP"));
    let to_service =
        format!("{note} -p {protocol} -d {} --dport {}", service.address[family], service.port.number);
    nat.chain("KUBE-SERVICES").push(format!("{to_service} -j {chain}"));
    nat.chain(&chain).push(format!("{to_service} ! -s {} -j KUBE-MARK-MASQ", cluster.pod_range[family]));

    if let Some(port) = service.node_port {
        let external = format!("KUBE-EXT-{id}");
        nat.chain("KUBE-NODEPORTS")
            .push(format!("{} -p {protocol} --dport {port} -j {external}", comment(&name)));
        let masquerade =
            jump(&format!("masquerade traffic for {name} external destinations"), "KUBE-MARK-MASQ");
        *nat.chain(&external) = vec![masquerade, format!("-j {chain}")];
    }

    for (endpoint, left) in endpoints.iter().zip((1..=endpoints.len()).rev()) {
        let target = format!("KUBE-SEP-{}", hash(&format!("{name}{protocol}{endpoint}"), 16));
        let chance = match left {
            1 => String::new(),
            _ => format!(" -m statistic --mode random --probability {:.10}", 1.0 / left as f64),
        };
        nat.chain(&chain).push(format!("{}{chance} -j {target}", comment(&format!("{name} -> {endpoint}"))));
        *nat.chain(&target) = vec![
            format!("-s {} {}", endpoint.ip(), jump(&name, "KUBE-MARK-MASQ")),
            format!("{} -p {protocol} -m {protocol} -j DNAT --to-destination {endpoint}", comment(&name)),
        ];
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn chain_names_are_those_of_a_real_node() {
        assert_eq!(super::hash("default/kubernetes:httpstcp", 16), "NPX46M4PTMTKRN6Y");
    }
}
