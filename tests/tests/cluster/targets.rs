//! The founding incident, and the other kinds of target.

use std::io::{Write, stderr};
use std::time::Instant;

use crate::shell::{change, check, sh, until};

const AVAILABLE: &str =
    "kubectl wait --timeout=5s apiservice/v1beta1.metrics.k8s.io --for=condition=Available";

#[test]
fn metrics_is_explained_fixed_and_then_the_whole_cluster_passes() {
    until(&format!("{AVAILABLE}=False"));
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("kept").display().to_string();
    let started = Instant::now();
    let checked = check(&format!("metrics -w {folder}")).exits(1);
    // The harness swallows `eprintln!`.
    write!(stderr(), "(check metrics took {:.1?}) ", started.elapsed()).unwrap();
    let policy = "kube-system/default-network-policy";
    let checked = checked.says(&["dropped on agent-1 by NetworkPolicy", policy, "cali-tw-", "Not tested"]);

    assert_eq!(sh(&format!("podpath report {folder}")).exits(1).out, checked.out);
    let report = sh(&format!("podpath report {folder} -o json")).exits(1);
    let fault =
        |kind| format!("server-1 {kind}/kube-system/rke2-metrics-server dropped network_policy agent-1");
    assert_eq!(report.faults(), [fault("svc"), fault("pod")]);
    assert_eq!(report.json()["check"]["trials"].as_array().unwrap().len(), 5);
    sh(&format!("podpath report {folder} -o html")).exits(1).says(&[policy]);
    sh(&format!("grep -r -e not-for-a-ticket -e managedFields {folder}")).exits(1);

    let readme: Vec<_> =
        podpath_tests::readme::commands().filter(|it| it.contains("check metrics")).collect();
    let [ask, fix] = readme[..] else { panic!("the README has {readme:?}") };
    let _fix = change(fix, &format!("podpath report {folder} -o fix | kubectl delete -f -"));
    until(AVAILABLE);
    sh(&format!("kubectl {ask}")).exits(0).says(&["all 5 connections worked"]);
    let gate = check("cluster -o junit").exits(0);
    let gate = gate.says(&[
        "Tunnel between nodes",
        "API server → kubelets",
        "DNS",
        "v1beta1.metrics.k8s.io",
        "Pod → pod",
        "Pod → Service",
        "doctor found no fault on 3 nodes",
    ]);
    assert!(!gate.out.contains("<failure") && !gate.out.contains("<error"), "{}", gate.out);
}

#[test]
fn a_policy_is_proved_from_inside_a_pod_that_has_no_shell() {
    let denied = "--from pod/shop/client --expect denied";
    let blocked = check(&format!("pod/kube-system/rke2-metrics-server {denied}")).exits(0);
    blocked.says(&["a rule denied 1 connection", "kube-system/default-network-policy"]);
    check(&format!("svc/shop/web:80 {denied}")).exits(1).says(&["3 of 3 connections got through"]);
}

#[test]
fn a_list_is_read_past_its_first_page() {
    let service = r#"{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s&"},
                      "spec": {"type": "ExternalName", "externalName": "lab.test"}}"#;
    let make = format!(
        "seq 1000 1500 | sed 's/.*/{}/' | kubectl -n kube-public create --validate=false -f -",
        service.replace('\n', "")
    );
    let _services = change(&make, "kubectl delete --raw /api/v1/namespaces/kube-public/services");
    // Lists are in order of namespace, and shop's come last.
    check("svc/shop/web --dry-run").exits(0).says(&["make 9 connections"]);
}
