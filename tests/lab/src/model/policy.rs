//! Policy objects: a short way to write one, and those of RKE2's CIS profile.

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

/// One of Calico's objects, as its API server takes it. A namespaced one is named `namespace/name`.
pub fn calico(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    json!({"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": metadata, "spec": spec})
}

/// What `profile: cis` adds: a namespace's pods allow only each other, and DNS allows anyone.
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
