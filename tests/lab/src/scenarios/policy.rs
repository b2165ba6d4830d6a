//! NetworkPolicies, in each shape in which Calico writes them. After `-o fix` each failed flow must get through.

use serde_json::{Value, json};

use super::terms::{STALE, TUNNEL_ADDRESS};
use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, C, CLIENT, Flow, STRANGER, Scenario, WEB, from};
use crate::{Backend, Calico, Family, Pod, Proxy, Seen, Serve, Wiring};

const NAME: &str = "shop/guard";

fn ingress(rules: Value) -> Value {
    json!({"podSelector": {"matchLabels": {"app": "web"}}, "ingress": rules})
}

fn egress(rules: Value) -> Value {
    json!({"podSelector": {"matchLabels": {"app": "client"}}, "policyTypes": ["Egress"], "egress": rules})
}

fn peers(peer: Value) -> Value {
    ingress(json!([{"from": [peer]}]))
}

fn ports(ports: Value) -> Value {
    ingress(json!([{"ports": ports}]))
}

fn guarded(name: &str, about: &str, spec: Value) -> Scenario {
    Scenario::new(name, about).edit(|cluster| cluster.pod(Pod::new("other/stranger", A))).policy(NAME, spec)
}

fn denied(flow: Flow, node: &str) -> Flow {
    flow.dropped("network_policy", node).policies(&[NAME])
}

fn stranger() -> Flow {
    from(STRANGER).seeing(Seen::Timeout)
}

fn for_frontends(name: &str, about: &str) -> Scenario {
    guarded(name, about, peers(json!({"podSelector": {"matchLabels": {"app": "frontend"}}})))
        .still_drops(stranger())
}

pub(super) fn ingress_denied() -> Scenario {
    let flow = denied(from(CLIENT), B).rule("<backend>", "filter", "cali-tw-<web.veth>").rule_in_place();
    for_frontends("ingress-denied", "the server's policy allows other pods").flow(flow.via(&[A, B]))
}

pub(super) fn egress_denied() -> Scenario {
    let only_dns = egress(json!([{"ports": [{"protocol": "UDP", "port": 53}]}]));
    guarded("egress-denied", "the client's policy allows egress only for DNS", only_dns)
        .flow(denied(from(CLIENT), A).rule("<backend>", "filter", "cali-fw-<client.veth>").rule_in_place())
}

/// Two policies with one selector, which Calico puts in a group from 3.28 on.
fn release(name: &str, about: &str, release: Calico, backend: Backend) -> Scenario {
    let flow = from(CLIENT)
        .dropped("network_policy", B)
        .policies(&[NAME, "shop/metrics-from-the-monitoring-namespace"]);
    let (flow, proxy) = match backend {
        Backend::Nftables => (flow.rule("nftables", "calico", "filter-cali-tw-<web.veth>"), Proxy::Nftables),
        _ => (flow.rule("<backend>", "filter", "cali-tw-<web.veth>").rule_in_place(), Proxy::Iptables),
    };
    for_frontends(name, about)
        .policy("shop/metrics-from-the-monitoring-namespace", ports(json!([{"port": 9090}])))
        .calico(release)
        .backend(backend)
        .proxy(proxy)
        .behind_service()
        .flow(flow)
}

fn releases() -> Vec<Scenario> {
    vec![
        release("calico-3.27-legacy", "two policies, in iptables-legacy", Calico::V3_27, Backend::Legacy)
            .core(),
        release("calico-3.28", "two policies in a group", Calico::V3_28, Backend::Nft),
        release("calico-3.29", "two policies in a tier", Calico::V3_29, Backend::Nft),
        release("calico-3.30", "two policies, with other mark bits", Calico::V3_30, Backend::Legacy),
        release("calico-3.32", "two policies, with the newest chain names", Calico::V3_32, Backend::Nft),
        release(
            "calico-3.29-nftables",
            "Calico and kube-proxy in nftables mode",
            Calico::V3_29,
            Backend::Nftables,
        ),
        release("calico-3.32-nftables", "the same, with verdict maps", Calico::V3_32, Backend::Nftables)
            .core(),
        release("calico-3.32-nftables-ipv6", "the same, over IPv6", Calico::V3_32, Backend::Nftables)
            .over_ipv6(),
        release("canal-policy", "two policies, over flannel's tunnel", Calico::V3_28, Backend::Nft)
            .wiring(Wiring::CANAL),
    ]
}

fn reports() -> Vec<Scenario> {
    let node_address = peers(json!({"ipBlock": {"cidr": "<node-a>/<bits>"}}));
    let tunnel_address = peers(json!({"ipBlock": {"cidr": "<node-a.tunnel>/<bits>"}}));
    let one_kubelet =
        egress(json!([{"to": [{"ipBlock": {"cidr": "<node-b>/32"}}], "ports": [{"port": 10250}]}]));
    vec![
        guarded(
            "webhook-port-closed",
            "443 leads to 8443, which no rule opens",
            ports(json!([{"port": 80}, {"port": 443}])),
        )
        .ports(443, 8443)
        .behind_service()
        .flow(denied(from(A), B).says("8443"))
        .still_drops(stranger()),
        guarded(
            "policy-lists-service-port",
            "policies see the port after DNAT",
            ports(json!([{"port": 443}])),
        )
        .ports(443, 10250)
        .behind_service()
        .flow(denied(from(CLIENT), B).says("10250").says("443").says("Service|DNAT")),
        guarded("policy-lists-node-address", "a host client arrives from its tunnel address", node_address)
            .flow(denied(from(A), B).says("<node-a.tunnel>").says(TUNNEL_ADDRESS))
            .still_drops(stranger()),
        guarded("policy-lists-only-ipv4", "dual stack, and only IPv6 fails", tunnel_address)
            .dual_stack()
            .flow(from(A).delivered(B))
            .flow(denied(from(A).over(Family::V6), B)),
        [A, B, C]
            .into_iter()
            .fold(
                guarded("egress-to-some-kubelets", "a scraper may reach only one node", one_kubelet),
                |it, node| it.serve(node, Serve::Tcp, 10250),
            )
            .third_node()
            .flow(from(CLIENT).to(B, 10250).delivered(B))
            .flow(denied(from(CLIENT).to(C, 10250), A))
            .flow(denied(from(CLIENT).to(A, 10250), A)),
    ]
}

fn semantics() -> Vec<Scenario> {
    let except = peers(json!({"ipBlock": {"cidr": "<pods>", "except": ["<client>/<bits>"]}}));
    let namespace = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["shop"]});
    let elsewhere = peers(json!({"namespaceSelector": {"matchExpressions": [namespace]}}));
    let range = ports(json!([{"port": "main"}, {"port": 9000, "endPort": 9009}]));
    let closed = json!({"podSelector": {}});
    vec![
        guarded("policy-excepts-client", "an ipBlock leaves one address out", except)
            .flow(denied(from(CLIENT), B))
            .flow(from(STRANGER).delivered(B)),
        guarded("policy-selects-namespaces", "an expression allows other namespaces only", elsewhere)
            .flow(denied(from(CLIENT), B))
            .flow(from(STRANGER).delivered(B)),
        guarded("policy-port-range", "a named port and a range are open, and the next port is not", range)
            .serve(WEB, Serve::Tcp, 9009)
            .serve(WEB, Serve::Tcp, 9010)
            .flow(from(CLIENT).delivered(B))
            .flow(from(CLIENT).to(WEB, 9009).delivered(B))
            .flow(denied(from(CLIENT).to(WEB, 9010), B)),
        guarded("policy-on-one-node", "both pods are on the same node", closed.clone())
            .edit(|cluster| cluster.pod(Pod::new("shop/neighbour", B)))
            .flow(denied(from("neighbour"), B).via(&[B])),
        guarded("policy-seen-from-one-node", "only the server's node is recorded", closed.clone())
            .unrecorded(A)
            .flow(denied(from(CLIENT), B)),
        guarded(
            "policy-rules-stale",
            "the policy is deleted, and the node's rules still have it",
            closed.clone(),
        )
        .policy("other/unrelated", closed.clone())
        .step(|stage| {
            stage.lab.cluster.policies.retain(|policy| policy["metadata"]["namespace"] != "shop");
            Ok(())
        })
        .flow(denied(from(CLIENT), B).says(STALE))
        .skip_fix(),
        guarded("short-lived-pod", "a pod comes and goes within the trace", closed)
            .start_traces()
            .step(|stage| stage.lab.add_pod(Pod::new("shop/job", B)).and_then(|()| stage.lab.sync()))
            .flow(denied(from(CLIENT).to("job", 8080), B).rule("<backend>", "filter", "cali-tw-<job.veth>"))
            .step(|stage| stage.wait_until_recorded("cali-tw-<job.veth>"))
            .step(|stage| stage.lab.remove_pod("job").and_then(|()| stage.lab.sync()))
            .skip_fix(),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    let for_client = peers(json!({"podSelector": {"matchLabels": {"app": "client"}}}));
    let allowed = guarded("ingress-admitted", "the server's policy allows the client", for_client);
    [
        ingress_denied().and(&[Udp, Ipv6, Service]),
        vec![ingress_denied().also("hooks").trace("--port <port> --hooks")],
        egress_denied().and(&[Udp, Service]),
        vec![allowed.flow(from(CLIENT).delivered(B))],
        reports(),
        semantics(),
        releases(),
    ]
    .concat()
}
