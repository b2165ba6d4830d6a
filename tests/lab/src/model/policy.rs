//! NetworkPolicy objects: a short way to write one, and those of RKE2's CIS profile.

use serde_json::{Value, json};

use super::workload::split_name;

/// The NetworkPolicy `namespace/name` with this `spec`.
pub fn new(name: &str, spec: Value) -> Value {
    let (namespace, name) = split_name(name);
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

/// What `profile: cis` adds: a namespace's pods admit only each other, and DNS admits anyone.
pub fn cis() -> Vec<Value> {
    let own_namespace =
        json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"from": [{"podSelector": {}}]}]});
    let dns = json!({
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
        "policyTypes": ["Ingress"],
        "ingress": [{"ports": [{"protocol": "TCP", "port": 53}, {"protocol": "UDP", "port": 53}]}],
    });
    let isolated = ["kube-system", "kube-public", "default"]
        .map(|namespace| new(&format!("{namespace}/default-network-policy"), own_namespace.clone()));
    isolated.into_iter().chain([new("kube-system/default-network-dns-policy", dns)]).collect()
}

/// The policy with which later RKE2 releases open metrics-server.
pub fn cis_metrics_server() -> Value {
    new(
        "kube-system/default-network-metrics-server-policy",
        json!({
            "podSelector": {"matchLabels": {"app": "rke2-metrics-server"}},
            "policyTypes": ["Ingress"],
            "ingress": [{"ports": [{"protocol": "TCP", "port": "https"}]}],
        }),
    )
}
