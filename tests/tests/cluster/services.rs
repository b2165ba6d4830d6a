//! A Service's own faults, and one that is closed by design.

use podpath_tests::objects::{list, pod, service};
use serde_json::json;

use crate::shell::{applied, policy, quick_check, running, sh, until, wget};

fn until_backends(service: &str, count: usize) {
    let jsonpath = "{range ..endpoints[?(@.conditions.ready==true)]}x{end}";
    until(&format!(
        "[ \"$(kubectl -n shop get endpointslices -l kubernetes.io/service-name={service} -o jsonpath='{jsonpath}')\" = '{}' ]",
        "x".repeat(count)
    ));
}

#[test]
fn one_backend_in_three_answers_503() {
    let ports = json!([{"name": "http", "containerPort": 8080}]);
    let broken =
        running([pod("shop/web-3", "agent-1", &json!({"app": "web"}), "server http 8080 503", ports)]);
    until(&format!("{} 2>&1 | grep 503", wget("web-1", "http://web/")));
    quick_check("svc/shop/web --from node/agent-1")
        .exits(0)
        .says(&["! HTTP 503", "shop/web-3 answered HTTP 503"]);
    let faults =
        quick_check("svc/shop/web --from node/agent-1 --expect-status 200 -o json").exits(1).faults();
    assert!(faults.contains(&"agent-1 pod/shop/web-3 refused http_status agent-1".to_owned()), "{faults:?}");
    quick_check("http://web.shop/").exits(1).says(&["shop/web-3 answered HTTP 503 to GET /"]);
    drop(broken);
    until_backends("web", 2);
    until(&format!("for try in 1 2 3 4 5 6; do {}; done", wget("web-1", "http://web/")));
    quick_check("http://web.shop/").exits(0);
}

#[test]
fn a_wrong_target_port_is_named_and_its_command_fixes_it() {
    let _service =
        running([service("shop/typo", &json!({"app": "web"}), json!([{"port": 80, "targetPort": 8081}]))]);
    until(&format!("{} 2>&1 | grep refused", wget("web-1", "http://typo/")));
    until_backends("typo", 2);
    let checked = quick_check("svc/shop/typo --from node/agent-1 -o json").exits(1);
    let defect = checked.json()["check"]["defects"][0].take();
    assert_eq!((checked.faults().len(), &defect["kind"]), (3, &"target_port".into()), "{defect}");
    let words =
        defect["command"].as_array().unwrap().iter().map(|word| format!("'{}'", word.as_str().unwrap()));
    sh(&words.collect::<Vec<_>>().join(" ")).exits(0);
    until(&wget("web-1", "http://typo/"));
    until("on agent-1 iptables-nft-save | grep 'shop/typo ->.*:8080'");
    quick_check("svc/shop/typo --from node/agent-1").exits(0);
}

#[test]
fn pods_that_crash_or_fail_their_probe_are_named() {
    let labels = json!({"app": "sick"});
    let mut unready = pod("shop/sick-2", "agent-1", &labels, "server http 8080 500", json!([]));
    unready["spec"]["containers"][0]["readinessProbe"] = json!({"httpGet": {"port": 8080}});
    let crashing = pod("shop/sick-1", "agent-1", &labels, "busybox busybox false", json!([]));
    let _objects = applied(
        &list([crashing, unready, service("shop/sick", &labels, json!([{"port": 8080}]))]).to_string(),
    );
    until("kubectl -n shop get pods sick-1 sick-2 | tr -d '\\n' | grep 'CrashLoopBackOff.*Running'");
    quick_check("svc/shop/sick --from node/agent-1").exits(1).says(&[
        "None of the 2 pods of svc/shop/sick is ready",
        "shop/sick-1 crashes: its container main ended with exit code 1",
        "shop/sick-2 fails the readiness probe (HTTP, port 8080)",
    ]);
}

#[test]
fn a_service_that_is_closed_to_the_nodes_is_tested_from_its_own_clients() {
    let _policy = policy("gate", "ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]");
    until("on agent-2 iptables-nft-save | grep only-gate");
    quick_check("svc/shop/gate --from node/agent-1 --expect denied").exits(0);
    let checked =
        quick_check("svc/shop/gate").exits(0).says(&["open it to pod/shop/client", "closed to the rest"]);
    assert!(!checked.out.contains("Fix"), "{}", checked.out);
}
