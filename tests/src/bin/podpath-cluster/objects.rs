//! What the cluster holds when it is handed over: RKE2's CIS policies, and so a metrics API that fails; DNS;
//! and a namespace `shop` with two backends, a client and a webhook's server.

use podpath_lab::{Cluster, Family, policy};
use podpath_tests::objects::{host_program, list, object, pod, service};
use serde_json::{Value, json};

use crate::{SERVER, STATE};

/// No name outside the cluster exists.
pub const COREFILE: &str = "\
cluster.local:53 {
    kubernetes {
        kubeconfig /run/cluster/admin.yaml lab
    }
}
.:53 {
    template ANY ANY {
        rcode NXDOMAIN
    }
}
";

/// A pod can't be made before its namespace's service account.
pub fn foundations() -> Value {
    let account = |namespace| object("v1", "ServiceAccount", &format!("{namespace}/default"), json!(null));
    let shop = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
    list([shop, account("shop"), account("kube-system")].into_iter().chain(policy::cis()))
}

pub fn workloads() -> Value {
    let https = |port: u16| json!([{"name": "https", "containerPort": port}]);
    let dns = json!([{"name": "dns", "containerPort": 53, "protocol": "UDP"}, {"name": "dns-tcp", "containerPort": 53}]);
    let http = json!([{"name": "http", "containerPort": 8080}]);
    let (metrics, resolver) = (json!({"app": "rke2-metrics-server"}), json!({"k8s-app": "kube-dns"}));
    let (web, gate, client) = (json!({"app": "web"}), json!({"app": "gate"}), json!({"app": "client"}));
    let front = json!([{"name": "https", "port": 443, "targetPort": "https"}]);
    let api = json!({
        "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "insecureSkipTLSVerify": true, "service": {"namespace": "kube-system", "name": "rke2-metrics-server"},
    });
    let dns_front = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53}]);
    let mut dns_service = service("kube-system/kube-dns", &resolver, dns_front);
    dns_service["spec"]["clusterIP"] = "10.43.0.10".into();
    list([
        pod("kube-system/rke2-metrics-server", "agent-1", &metrics, "server https 10250", https(10250)),
        service("kube-system/rke2-metrics-server", &metrics, front.clone()),
        object("apiregistration.k8s.io/v1", "APIService", "v1beta1.metrics.k8s.io", api),
        host_program(
            "kube-system/coredns",
            "agent-2",
            &resolver,
            &format!("coredns -conf {STATE}/Corefile"),
            dns,
        ),
        dns_service,
        pod("shop/web-1", "agent-1", &web, "busybox httpd -f -p 8080 -h /www", http.clone()),
        pod("shop/web-2", "agent-2", &web, "busybox httpd -f -p 8080 -h /www", http),
        service("shop/web", &web, json!([{"name": "http", "port": 80, "targetPort": 8080}])),
        pod("shop/gate", "agent-2", &gate, "server https 8443", https(8443)),
        service("shop/gate", &gate, front),
        pod("shop/client", SERVER, &client, "pause", json!([])),
    ])
}

/// What Calico and RKE2 publish of each node.
pub fn nodes(cluster: &Cluster) -> Value {
    list(cluster.nodes.iter().map(|node| {
        let mut object = object("v1", "Node", &node.name, json!(null));
        object["metadata"]["annotations"] = json!({
            "projectcalico.org/IPv4Address": node.address[Family::V4].to_string(),
            "projectcalico.org/IPv4VXLANTunnelAddr": node.tunnel_ip(Family::V4),
        });
        if node.name == SERVER {
            object["metadata"]["labels"] = json!({"node-role.kubernetes.io/control-plane": "true"});
            object["spec"] = json!({"taints": [{"key": "CriticalAddonsOnly", "effect": "NoSchedule"}]});
        }
        object
    }))
}
