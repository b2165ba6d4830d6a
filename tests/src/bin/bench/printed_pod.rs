//! What the API server, the kubelet and Calico add to a pod. podpath needs little of it, but has to read it all.

use serde_json::{Value, json};

const TIME: &str = "2026-01-05T09:30:12Z";
const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Fills in a pod that has one container. `number` makes its ids its own.
pub fn fill_in(pod: &mut Value, number: usize) {
    let uid = format!("{number:08x}-6f1c-4b7e-9a52-3d8e0c41b7aa");
    let (hash, volume) = (format!("{number:08x}").repeat(8), format!("kube-api-access-{number:05x}"));
    let image = pod["spec"]["containers"][0]["image"].clone();
    let metadata = json!({"creationTimestamp": TIME, "resourceVersion": number.to_string(), "uid": uid});
    extend(&mut pod["metadata"], metadata);
    extend(&mut pod["metadata"]["annotations"], json!({"cni.projectcalico.org/containerID": hash}));
    extend(&mut pod["metadata"]["ownerReferences"][0], json!({"blockOwnerDeletion": true, "uid": uid}));
    extend(&mut pod["spec"]["containers"][0], container(&volume));
    extend(&mut pod["spec"], spec(&volume));
    extend(&mut pod["status"], status(&image, &hash));
}

fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(fields), Value::Object(more)) = (object, more) {
        fields.extend(more);
    }
}

fn container(volume: &str) -> Value {
    json!({
        "env": [
            {"name": "LOG_LEVEL", "value": "info"},
            {"name": "POD_NAME", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}},
        ],
        "imagePullPolicy": "IfNotPresent",
        "readinessProbe": {
            "failureThreshold": 3, "httpGet": {"path": "/healthz", "port": "http", "scheme": "HTTP"},
            "periodSeconds": 10, "successThreshold": 1, "timeoutSeconds": 1,
        },
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        "volumeMounts": [{"mountPath": TOKEN_PATH, "name": volume, "readOnly": true}],
    })
}

fn spec(volume: &str) -> Value {
    let tolerations = ["not-ready", "unreachable"].map(|taint| {
        let key = format!("node.kubernetes.io/{taint}");
        json!({"effect": "NoExecute", "key": key, "operator": "Exists", "tolerationSeconds": 300})
    });
    let namespace = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
    let sources = json!([
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"items": [{"key": "ca.crt", "path": "ca.crt"}], "name": "kube-root-ca.crt"}},
        {"downwardAPI": {"items": [{"fieldRef": namespace, "path": "namespace"}]}},
    ]);
    json!({
        "dnsPolicy": "ClusterFirst", "enableServiceLinks": true, "preemptionPolicy": "PreemptLowerPriority",
        "priority": 0, "restartPolicy": "Always", "schedulerName": "default-scheduler", "securityContext": {},
        "serviceAccount": "default", "terminationGracePeriodSeconds": 30, "tolerations": tolerations,
        "volumes": [{"name": volume, "projected": {"defaultMode": 420, "sources": sources}}],
    })
}

fn status(image: &Value, hash: &str) -> Value {
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(
            |kind| json!({"lastProbeTime": null, "lastTransitionTime": TIME, "status": "True", "type": kind}),
        );
    let container = json!({
        "containerID": format!("containerd://{hash}"), "image": image, "imageID": format!("example@sha256:{hash}"),
        "lastState": {}, "name": "main", "ready": true, "restartCount": 0, "started": true,
        "state": {"running": {"startedAt": TIME}},
    });
    json!({"conditions": conditions, "containerStatuses": [container], "qosClass": "Burstable", "startTime": TIME})
}
