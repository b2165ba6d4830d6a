//! Manifests for the test cluster.

use serde_json::{Value, json};

pub fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items.into_iter().collect::<Vec<_>>()})
}

pub fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

/// `command` is the image's name, and then the arguments. The pod meets Pod Security `restricted`.
pub fn pod(name: &str, node: &str, labels: &Value, command: &str, ports: Value) -> Value {
    let mut words = command.split(' ');
    let container = json!({
        "name": "main",
        "image": format!("lab.test/{}:1", words.next().unwrap_or_default()),
        "args": words.collect::<Vec<_>>(),
        "ports": ports,
        "env": [{"name": "PASSWORD", "value": "not-for-a-ticket"}],
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let spec = json!({
        "nodeSelector": {"kubernetes.io/hostname": node},
        "tolerations": [{"key": "CriticalAddonsOnly", "operator": "Exists"}],
        "automountServiceAccountToken": false,
        "terminationGracePeriodSeconds": 0,
        "securityContext": {
            "runAsNonRoot": true,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
            "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
        },
        "containers": [container],
    });
    let mut pod = object("v1", "Pod", name, spec);
    pod["metadata"]["labels"] = labels.clone();
    pod
}

pub fn service(name: &str, labels: &Value, ports: Value) -> Value {
    let mut service = object("v1", "Service", name, json!({"selector": labels, "ports": ports}));
    service["metadata"]["labels"] = labels.clone();
    service
}

/// A pod that runs one of conda-forge's programs from its node, with the node's C library and the cluster's files.
/// Pod Security allows that only in kube-system.
pub fn host_program(name: &str, node: &str, labels: &Value, command: &str, ports: Value) -> Value {
    let mut pod = pod(name, node, labels, &format!("busybox /opt/kubernetes/bin/{command}"), ports);
    let folders = ["/opt/kubernetes", "/run/cluster", "/lib", "/lib64"].into_iter().enumerate();
    let (volumes, mounts): (Vec<_>, Vec<_>) = folders
        .map(|(place, path)| {
            let name = format!("host-{place}");
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": path, "readOnly": true}),
            )
        })
        .unzip();
    pod["spec"]["volumes"] = volumes.into();
    pod["spec"]["containers"][0]["volumeMounts"] = mounts.into();
    pod
}
