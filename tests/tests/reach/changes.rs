//! `--apply` and `--delete`.

use serde_json::Value;

use crate::{CIS, CLUSTER, Files, calico, cluster_with, network_policy, objects, text};

/// The exit code, and each change as in `apiserver deploy/a/b 80 denied`.
fn changes(files: &Files) -> (i32, Vec<String>) {
    let (exit, json) = files.json("");
    let line = |it: &Value| {
        format!("{} {} {} {}", text(&it["from"]), text(&it["to"]), it["port"], text(&it["result"]))
    };
    (exit, json["answers"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn the_cis_policy_is_seen_to_cut_the_api_server_off_from_metrics_server() {
    let files = objects(CLUSTER).and("--apply", CIS);
    let (exit, lines) = changes(&files);
    assert_eq!((exit, lines[0].as_str()), (1, "apiserver deploy/kube-system/metrics-server 10250 denied"));
    assert!(!lines.iter().any(|line| line.contains(" 53 ") && line.contains("coredns")), "{lines:?}");
    assert!(files.text("").contains("Calls to the APIService v1beta1.metrics.k8s.io: denied on ingress"));
    podpath_tests::hold_to_schema("can_reach", &[files.json("").1]).unwrap();

    let answer = files.answer("apiserver", "svc/kube-system/metrics-server");
    assert_eq!(["before", "result"].map(|it| text(&answer[it])), ["allowed", "denied"]);
    let (exit, undone) = changes(&cluster_with(CIS).and("--delete", CIS));
    assert!(
        exit == 0 && !undone.is_empty() && undone.iter().all(|line| line.ends_with("allowed")),
        "{undone:?}"
    );
    assert_eq!(changes(&cluster_with(CIS).and("--apply", CIS)), (0, Vec::new()));
}

#[test]
fn denying_egress_is_seen_to_cut_off_dns_the_api_server_and_the_kubelets() {
    let policy = network_policy("shop", "podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]");
    let (exit, lines) = changes(&objects(CLUSTER).and("--apply", policy));
    assert!(exit == 1 && lines.iter().all(|line| line.starts_with("deploy/shop/web ")), "{lines:?}");
    for target in [
        "deploy/kube-system/coredns 53",
        "svc/default/kubernetes 443",
        "node/server-1 10250",
        "deploy/shop/web 8080",
    ] {
        assert!(lines.contains(&format!("deploy/shop/web {target} denied")), "{target}: {lines:?}");
    }
}

#[test]
fn a_new_host_endpoint_is_seen_to_close_the_kubelet() {
    let host = calico("HostEndpoint", "name: agent", "node: agent-1, interfaceName: '*'");
    let (exit, lines) = changes(&objects(CLUSTER).and("--apply", host));
    assert!(exit == 1 && lines.contains(&"apiserver node/agent-1 10250 denied".to_owned()), "{lines:?}");
    assert!(
        !lines.iter().any(|line| line.contains("svc/default/kubernetes")),
        "6443 is a failsafe port: {lines:?}"
    );
}

#[test]
fn a_change_to_one_replica_or_to_a_label_is_seen() {
    let followers = network_policy("shop", "podSelector: {matchLabels: {role: follower}}");
    assert!(
        changes(&objects(CLUSTER).and("--apply", followers))
            .1
            .contains(&"deploy/shop/web sts/shop/db 5432 denied".to_owned())
    );

    let by_team = network_policy(
        "shop",
        "podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {team: ops}}}]}]",
    );
    let relabelled = "kind: Namespace\nmetadata: {name: kube-system, labels: {team: platform}}";
    let (exit, lines) = changes(&cluster_with(by_team).and("--apply", relabelled));
    assert!(exit == 1 && lines.iter().all(|line| line.starts_with("deploy/kube-system/")), "{lines:?}");
}

#[test]
fn a_manifest_replaces_the_crd_that_calico_stores_it_as() {
    let stored = calico("GlobalNetworkPolicy", "name: default.guard", "types: [Ingress]");
    let stored = cluster_with(stored.replace("projectcalico.org/v3", "crd.projectcalico.org/v1"));
    let manifest = |name: &str| {
        format!("apiVersion: projectcalico.org/v3\nkind: GlobalNetworkPolicy\nmetadata: {{name: {name}}}")
    };
    assert_eq!(
        stored.clone().and("--delete", manifest("guard")).result("deploy/shop/web", "svc/shop/db"),
        "allowed"
    );
    assert!(
        stored
            .and("--delete", manifest("other"))
            .text("")
            .contains("There is no GlobalNetworkPolicy other to delete")
    );
}

#[test]
fn report_says_which_recorded_flows_would_be_denied() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/golden/felix-3.32-nftables-healthy-service");
    let report = |policy: String, format: &str| {
        Files::default().and("--apply", policy).run(&format!("report {folder} -o {format}"))
    };
    let denying = calico("GlobalNetworkPolicy", "name: shut", "order: 1, ingress: [{action: Deny}]");
    let output = report(denying.clone(), "json");
    let json: Value = serde_json::from_str(&output.out).unwrap();
    let answer = &json["answers"][0];
    assert_eq!(
        (output.exit, text(&answer["before"]), text(&answer["decided_by"]["name"])),
        (1, "allowed", "shut"),
        "{answer}"
    );
    assert_eq!(json["flows"][0]["verdict"]["outcome"], "delivered");
    podpath_tests::hold_to_schema("report", &[json]).unwrap();
    assert!(report(denying, "text").out.contains("the change denies"));
    assert_eq!(report(network_policy("elsewhere", "podSelector: {}"), "json").exit, 0);
}
