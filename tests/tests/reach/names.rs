//! What the names of clients and targets stand for.

use serde_json::json;

use crate::{CIS, CLUSTER, calico, cluster_with, network_policy, objects, text};

const WEB_TO_LEADER: &str =
    "podSelector: {matchLabels: {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]";

#[test]
fn an_answer_names_the_pair_as_asked_and_the_rule() {
    let files = cluster_with(network_policy("shop", WEB_TO_LEADER));
    let answer = files.answer("deployments.apps/shop/web", "service/shop/db");
    let decided_by = json!({
        "kind": "NetworkPolicy", "api_group": "networking.k8s.io", "namespace": "shop", "name": "own",
        "tier": "default", "rule": 1, "action": "allow",
    });
    let expected = json!({
        "from": "deployments.apps/shop/web", "to": "service/shop/db", "proto": "tcp", "port": 5432,
        "result": "allowed", "side": "ingress", "decided_by": decided_by,
        "source": "10.42.1.10", "destination": "10.42.0.20",
    });
    assert_eq!(answer, expected);

    let (_, all) =
        files.json("--from ns/shop --from ds/kube-system/exporter --to sts/shop/db --to 10.43.0.10:53");
    let results: Vec<_> = all["answers"].as_array().unwrap().iter().map(|it| text(&it["result"])).collect();
    assert_eq!(results, ["denied", "allowed", "denied", "allowed"]);
    podpath_tests::hold_to_schema("can_reach", &[all]).unwrap();
}

#[test]
fn a_service_is_its_ready_endpoints_on_their_own_port() {
    let followers = cluster_with(network_policy("shop", "podSelector: {matchLabels: {role: follower}}"));
    assert_eq!(followers.result("deploy/shop/web", "svc/shop/db"), "allowed");
    let answer = followers.answer("deploy/shop/web", "sts/shop/db:sql");
    assert_eq!((text(&answer["result"]), &answer["partly_allowed"]), ("denied", &json!(true)));

    for (port, result) in [(8080, "allowed"), (80, "denied")] {
        let files = cluster_with(network_policy(
            "shop",
            &format!("podSelector: {{}}, ingress: [{{ports: [{{port: {port}}}]}}]"),
        ));
        for target in ["svc/shop/web:http", "10.43.0.30:80", "node/server-1:30080"] {
            assert_eq!(files.result("pod/shop/db-0", target), result, "{target}");
        }
    }
}

#[test]
fn a_node_calls_another_nodes_pod_from_its_tunnel_address() {
    let answer = cluster_with(CIS).answer("apiserver", "svc/kube-system/metrics-server");
    assert_eq!((text(&answer["result"]), text(&answer["source"])), ("denied", "10.42.1.0"));
    assert_eq!(answer["decided_by"], json!({"tier": "default", "action": "default_deny"}));
    assert_eq!(cluster_with(CIS).result("node/server-1", "svc/kube-system/metrics-server"), "allowed");

    let by_node_address =
        network_policy("shop", "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 172.31.0.0/16}}]}]");
    let pool = |mode| calico("IPPool", "name: pods", &format!("cidr: 10.42.0.0/16, vxlanMode: {mode}"));
    for (mode, near, far) in [
        ("Always", "denied", "denied"),
        ("CrossSubnet", "allowed", "denied"),
        ("Never", "allowed", "allowed"),
    ] {
        let files = cluster_with(by_node_address.clone() + &pool(mode));
        assert_eq!(
            ["node/agent-1", "node/server-2"].map(|node| files.result(node, "pod/shop/db-0")),
            [near, far],
            "{mode}"
        );
    }
}

#[test]
fn through_rke2s_tunnel_the_api_server_calls_from_the_pods_own_node() {
    let args = r#"annotations: {rke2.io/node-args: '["--egress-selector-mode","cluster"]', "#;
    let files = objects(CLUSTER.replacen("annotations: {", args, 1)).and("--objects", CIS);
    assert_eq!(files.result("apiserver", "svc/kube-system/metrics-server"), "allowed");
}

#[test]
fn a_node_port_hides_an_outside_client_unless_the_policy_is_local() {
    let policy =
        network_policy("shop", "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 192.0.2.0/24}}]}]");
    assert_eq!(cluster_with(policy.as_str()).result("192.0.2.9", "svc/shop/web"), "denied");
    let local =
        objects(CLUSTER.replace("type: NodePort", "externalTrafficPolicy: Local")).and("--objects", policy);
    assert_eq!(local.result("192.0.2.9", "svc/shop/web"), "allowed");
    assert_eq!(local.result("192.0.2.9", "node/server-1:30080"), "unknown");
}

#[test]
fn a_fix_allows_what_was_asked_and_nothing_else() {
    let guard = calico(
        "GlobalNetworkPolicy",
        "name: guard",
        "order: 10, selector: has(role), ingress: [{action: Deny}]",
    );
    for (policies, from, to, stranger) in [
        (CIS, "apiserver", "svc/kube-system/metrics-server", "node/agent-1"),
        (guard.as_str(), "deploy/shop/web", "sts/shop/db", "deploy/kube-system/coredns"),
    ] {
        let fix = cluster_with(policies).run(&format!("can-reach --from {from} --to {to} -o fix"));
        assert_eq!(fix.exit, 0, "{fix:?}");
        let fixed = cluster_with(policies).and("--apply", fix.out);
        assert_eq!([from, stranger].map(|client| fixed.result(client, to)), ["allowed", "denied"]);
    }
}

#[test]
fn a_name_that_is_not_found_gets_the_nearest() {
    for (question, words) in [
        ("--from deploy/shop/wbe --to svc/shop/db", "did you mean deploy/shop/web?"),
        ("--from deploy/shop/db --to svc/shop/db", "did you mean sts/shop/db?"),
        ("--from ns/shop --to svc/default/db", "did you mean svc/shop/db?"),
        ("--from node/agent1 --to svc/shop/db", "did you mean node/agent-1?"),
        ("--from ns/shop --to svc/shop/db:80", "it has TCP 5432"),
        ("--from ns/shop --to 192.0.2.9", "as in 192.0.2.9:443"),
        ("--from pod/web --to svc/shop/db", "name the namespace too"),
        ("--from svc/shop/web --to svc/shop/db", "a Service sends nothing"),
    ] {
        let (exit, json) = objects(CLUSTER).json(question);
        assert!(exit == 2 && text(&json["error"]).contains(words), "{question}: {json}");
    }
}
