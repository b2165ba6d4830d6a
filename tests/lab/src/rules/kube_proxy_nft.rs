//! kube-proxy's nftables mode: verdict maps in place of long chains.

use std::net::SocketAddr;

use super::kube_proxy::{hash, port_name};
use super::ruleset::Ruleset;
use crate::{Cluster, Family, Node, Service};

/// The elements of the table's sets and maps, and the chains of its Services.
#[derive(Default)]
struct Services {
    cluster_ips: Vec<String>,
    service_ips: Vec<String>,
    node_ports: Vec<String>,
    no_endpoints: Vec<String>,
    no_endpoint_node_ports: Vec<String>,
    chains: String,
}

pub(super) fn render(cluster: &Cluster, node: &Node, family: Family, ruleset: &mut Ruleset) {
    let mut services = Services::default();
    for service in &cluster.services {
        services.add(cluster, service, family);
    }
    let (ip, address) = family.pick(("ip", "ipv4_addr"), ("ip6", "ipv6_addr"));
    let by_address = format!("{address} . inet_proto . inet_service : verdict");
    let by_port = "inet_proto . inet_service : verdict";
    let mut body = [
        collection("set cluster-ips", address, &services.cluster_ips),
        collection("set nodeport-ips", address, &[node.ip(family).to_string()]),
        collection("map no-endpoint-services", &by_address, &services.no_endpoints),
        collection("map no-endpoint-nodeports", by_port, &services.no_endpoint_node_ports),
        collection("map firewall-ips", &by_address, &[]),
        collection("map service-ips", &by_address, &services.service_ips),
        collection("map service-nodeports", by_port, &services.node_ports),
    ]
    .concat();

    let new = |chain| format!("ct state new jump {chain}");
    for (name, hook, priority, rules) in [
        ("filter-prerouting", "prerouting", -110, vec![new("firewall-check")]),
        (
            "filter-input",
            "input",
            -110,
            vec![new("nodeport-endpoints-check"), new("service-endpoints-check")],
        ),
        ("filter-forward", "forward", -110, vec![new("service-endpoints-check"), new("cluster-ips-check")]),
        ("filter-output", "output", -110, vec![new("service-endpoints-check"), new("firewall-check")]),
        ("filter-output-post-dnat", "output", -90, vec![new("cluster-ips-check")]),
        ("nat-prerouting", "prerouting", -100, vec!["jump services".into()]),
        ("nat-output", "output", -100, vec!["jump services".into()]),
        ("nat-postrouting", "postrouting", 100, vec!["jump masquerading".into()]),
    ] {
        let kind = if name.starts_with("nat") { "nat" } else { "filter" };
        body += &format!(
            "chain {name} {{\ntype {kind} hook {hook} priority {priority};\n{}\n}}\n",
            rules.join("\n")
        );
    }

    let (key, range) = (format!("{ip} daddr . meta l4proto . th dport"), cluster.service_range[family]);
    body += &format!(
        r#"chain firewall-check {{
            {key} vmap @firewall-ips
        }}
        chain service-endpoints-check {{
            {key} vmap @no-endpoint-services
        }}
        chain nodeport-endpoints-check {{
            {ip} daddr @nodeport-ips meta l4proto . th dport vmap @no-endpoint-nodeports
        }}
        chain cluster-ips-check {{
            {ip} daddr @cluster-ips reject comment "Reject traffic to invalid ports of ClusterIPs"
            {ip} daddr {range} drop comment "Drop traffic to unallocated ClusterIPs"
        }}
        chain reject-chain {{
            reject
        }}
        chain services {{
            {key} vmap @service-ips
            {ip} daddr @nodeport-ips meta l4proto . th dport vmap @service-nodeports
        }}
        chain mark-for-masquerade {{
            meta mark set meta mark | 0x4000
        }}
        chain masquerading {{
            meta mark & 0x4000 == 0 return
            meta mark set meta mark ^ 0x4000
            masquerade fully-random
        }}
        "#
    );
    ruleset.nftables.insert(format!("{ip} kube-proxy"), body + &services.chains);
}

/// A named set or map.
pub(super) fn collection(head: &str, kind: &str, elements: &[String]) -> String {
    let elements = if elements.is_empty() {
        String::new()
    } else {
        format!("elements = {{ {} }}\n", elements.join(", "))
    };
    format!("{head} {{\ntype {kind}\n{elements}}}\n")
}

impl Services {
    fn add(&mut self, cluster: &Cluster, service: &Service, family: Family) {
        let (name, protocol, ip) =
            (port_name(service), service.port.protocol.name(), family.pick("ip", "ip6"));
        let (address, port) = (service.address[family], service.port.number);
        let key = format!("{address} . {protocol} . {port}");
        self.cluster_ips.push(address.to_string());

        let endpoints: Vec<_> = cluster
            .endpoints(service)
            .map(|(pod, port)| SocketAddr::new(pod.address[family], port))
            .collect();
        if endpoints.is_empty() {
            let reject = format!("comment \"{name}\" : goto reject-chain");
            self.no_endpoints.push(format!("{key} {reject}"));
            self.no_endpoint_node_ports
                .extend(service.node_port.map(|port| format!("{protocol} . {port} {reject}")));
            return;
        }

        let path = format!("{}/{}/{protocol}/{}", service.namespace, service.name, service.port.name);
        let id = format!("{}-{path}", hash(&path, 8));
        self.service_ips.push(format!("{key} : goto service-{id}"));
        if let Some(port) = service.node_port {
            self.node_ports.push(format!("{protocol} . {port} : goto external-{id}"));
            self.chains +=
                &format!("chain external-{id} {{\njump mark-for-masquerade\ngoto service-{id}\n}}\n");
        }

        let mut choices = Vec::new();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let path = format!("{path}__{}/{}", endpoint.ip().to_string().replace(':', "."), endpoint.port());
            let chain = format!("endpoint-{}-{path}", hash(&path, 8));
            choices.push(format!("{index} : goto {chain}"));
            self.chains += &format!(
                "chain {chain} {{\n{ip} saddr {} jump mark-for-masquerade\nmeta l4proto {protocol} dnat to {endpoint}\n}}\n",
                endpoint.ip()
            );
        }
        self.chains += &format!(
            "chain service-{id} {{
                {ip} daddr {address} {protocol} dport {port} {ip} saddr != {} jump mark-for-masquerade
                numgen random mod {} vmap {{ {} }}
            }}\n",
            cluster.pod_range[family],
            choices.len(),
            choices.join(", ")
        );
    }
}
