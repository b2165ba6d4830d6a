//! Clients outside the cluster: these tests run on the network between the nodes. A route there is the load balancer.

use podpath_tests::objects::{host_program, object, service};
use serde_json::json;

use crate::shell::{Change, applied, change, policy, quick_check, running, sh, until};

const BALANCER: &str = "198.51.100.7";

fn address(node: &str) -> String {
    sh(&format!("kubectl get node {node} -o jsonpath={{.status.addresses[0].address}}")).exits(0).out
}

fn curl(arguments: &str) -> String {
    format!("curl -fsm1 -o /dev/null {arguments}")
}

fn balance_to(node: &str) -> Change {
    change(&format!("ip route add {BALANCER} via {}", address(node)), &format!("ip route delete {BALANCER}"))
}

#[test]
fn a_load_balancer_is_tested_from_outside_under_both_traffic_policies() {
    let mut front = service(
        "shop/front",
        &json!({"app": "web"}),
        json!([{"name": "http", "port": 80, "targetPort": 8080}]),
    );
    front["spec"]["type"] = "LoadBalancer".into();
    let _service = running([front]);
    let patch = |more: &str, patch: serde_json::Value| {
        sh(&format!("kubectl -n shop patch service front {more} -p '{patch}'")).exits(0)
    };
    patch("--subresource=status", json!({"status": {"loadBalancer": {"ingress": [{"ip": BALANCER}]}}}));
    let (request, target) =
        (curl(&format!("http://{BALANCER}/")), "svc/shop/front --from here --timeout 1500ms -o json");

    assert_ne!(sh(&request).code, Some(0));
    until(&format!(
        "for node in server-1 agent-1 agent-2; do on $node iptables-nft-save | grep {BALANCER}; done"
    ));
    assert_eq!(quick_check(target).exits(1).faults(), ["here svc/shop/front lost load_balancer -"]);
    let to_idle_node = balance_to("server-1");
    until(&request);
    assert_eq!(quick_check(target).exits(0).json()["check"]["trials"].as_array().unwrap().len(), 6);

    patch("", json!({"spec": {"externalTrafficPolicy": "Local"}}));
    until(&format!("! {request}"));
    assert_eq!(quick_check(target).exits(1).faults(), ["here svc/shop/front dropped no_endpoints server-1"]);
    drop(to_idle_node);
    let _to_backend = balance_to("agent-1");
    until(&request);
    quick_check(target)
        .exits(0)
        .says(&["The load balancer's health checks", "nodes without a backend (server-1)"]);
}

/// Traefik behind portmap's hostPorts, as RKE2 runs it.
#[test]
fn an_ingress_is_followed_through_its_controller_to_each_backend() {
    let command = "traefik --global.checkNewVersion=false --entryPoints.web.address=:8000 \
                   --providers.kubernetesIngress.namespaces=shop --providers.providersThrottleDuration=100ms";
    let ports = json!([{"name": "web", "containerPort": 8000, "hostPort": 80}]);
    let mut traefik = host_program(
        "kube-system/traefik",
        "agent-1",
        &json!({"app.kubernetes.io/name": "rke2-traefik"}),
        command,
        ports,
    );
    traefik["spec"]["automountServiceAccountToken"] = true.into();
    let backend = json!({"service": {"name": "web", "port": {"name": "http"}}});
    let rule = json!({"host": "shop.test", "http": {"paths": [{"path": "/", "pathType": "Prefix", "backend": backend}]}});
    let networking = |kind, name, spec| object("networking.k8s.io/v1", kind, name, spec);
    let _rights = change(
        "kubectl create clusterrolebinding traefik --clusterrole cluster-admin --serviceaccount kube-system:default",
        "kubectl delete clusterrolebinding traefik",
    );
    let _objects = running([
        traefik,
        networking("IngressClass", "traefik", json!({"controller": "traefik.io/ingress-controller"})),
        networking("Ingress", "shop/shop", json!({"ingressClassName": "traefik", "rules": [rule]})),
    ]);
    let request = curl(&format!("-H 'Host: shop.test' http://{}/", address("agent-1")));
    until("on agent-1 iptables-nft-save | grep CNI-DN");

    // The CIS policy of kube-system keeps everyone from the controller.
    assert_ne!(sh(&request).code, Some(0));
    let by_host_port = quick_check("pod/kube-system/traefik --from here --timeout 1500ms -o json").exits(1);
    assert_eq!(by_host_port.faults(), ["here pod/kube-system/traefik dropped network_policy agent-1"]);
    let _open = applied(
        "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {namespace: kube-system, name: open-traefik}\n\
         spec: {podSelector: {matchLabels: {app.kubernetes.io/name: rke2-traefik}}, ingress: [{ports: [{port: web}]}]}",
    );
    until(&request);
    quick_check("ingress/shop/shop")
        .exits(0)
        .says(&["all 3 connections worked", "→ the backends of shop.test/"]);

    let _closed = policy("web", "ingress: [{from: [{podSelector: {}}]}]");
    until("on agent-2 iptables-nft-save | grep only-web");
    let faults = quick_check("ingress/shop/shop --timeout 1500ms -o json").exits(1).faults();
    for (pod, node) in [("web-1", "agent-1"), ("web-2", "agent-2")] {
        let fault = format!("kube-system/traefik pod/shop/{pod} dropped network_policy {node}");
        assert!(faults.contains(&fault), "{faults:?}");
    }
}
