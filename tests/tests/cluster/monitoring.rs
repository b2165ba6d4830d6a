//! Repeats, metrics, and the check as a gate and as a CronJob.

use std::fs;

use crate::shell::{DEPLOY, NODES, applied, change, import_image, quick_check, rule, sh, until, wget};

#[test]
fn repeats_count_the_loss_and_promtool_takes_the_metrics() {
    let _every_fourth = rule(
        "on agent-2",
        "INPUT -p tcp --dport 22 --syn -m statistic --mode nth --every 4 --packet 0 -j REJECT --reject-with tcp-reset",
    );
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().display();
    let checked =
        quick_check(&format!("node/agent-2:22 --from node/agent-1 --count 8 --quiet -w {folder} -o json"))
            .exits(1);
    assert_eq!((checked.faults().len(), checked.err.as_str()), (1, ""));
    let repeats = checked.json()["check"]["trials"][0]["repeats"].take();
    assert_eq!((&repeats["count"], &repeats["loss_percent"]), (&8.into(), &25.0.into()), "{repeats}");
    assert!(repeats["p50_ms"].as_f64().unwrap() <= repeats["max_ms"].as_f64().unwrap());
    sh(&format!("podpath report {folder} --max-loss 25%")).exits(0).says(&["! refused, 2 of 8"]);

    let metrics =
        sh(&format!("podpath report {folder} -o prometheus")).exits(1).says(&["podpath_up 1", "\"} 0.25"]);
    let could_not_run = sh("podpath check svc/shop/none -o prometheus").exits(2).says(&["podpath_up 0"]);
    for output in [metrics.out, could_not_run.out] {
        sh(&format!("promtool check metrics <<'END'\n{output}END")).exits(0);
    }
}

#[test]
fn the_gate_finds_a_node_whose_pods_are_cut_off_and_a_closed_etcd_port() {
    let _cut = rule("on agent-1", "FORWARD -t mangle -j DROP");
    let label = |end: &str| format!("kubectl label nodes agent-1 agent-2 node-role.kubernetes.io/etcd{end}");
    let _roles = change(&label("=true"), &label("-"));
    let _closed = rule("on agent-2", "INPUT -p tcp --dport 2380 -j DROP");
    assert_ne!(sh(&wget("web-1", "http://web/")).code, Some(0));
    let checked = quick_check("cluster --timeout 1500ms -o json").exits(1);
    let faults = checked.faults();
    for fault in [
        "shop/client pod/shop/web-1 dropped firewall agent-1",
        "agent-1 node/agent-2 dropped firewall agent-2",
    ] {
        assert!(faults.iter().any(|own| own == fault), "{fault} is not in {faults:?}");
    }
    let findings = checked.json()["check"]["findings"].take();
    assert!(findings.as_array().unwrap().iter().any(|it| it["rule"]["table"] == "mangle"), "{findings}");
}

#[test]
fn the_cron_job_runs_the_gate_and_logs_its_result() {
    import_image(&NODES);
    let files = ["rbac", "rbac-image", "cronjob"]
        .map(|name| fs::read_to_string(format!("{DEPLOY}/{name}.yaml")).unwrap());
    let _objects = applied(&files.join("\n---\n").replace("  schedule:", "  suspend: true\n  schedule:"));
    let _job = change(
        "kubectl -n kube-system create job now --from cronjob/podpath-check",
        "kubectl -n kube-system delete job now --cascade=background; kubectl -n kube-system delete pods -l job-name=now",
    );
    until("kubectl -n kube-system wait --timeout=5s --for=condition=Failed job/now");
    let faults = sh("kubectl -n kube-system logs job/now").exits(0).faults();
    assert_eq!(
        faults,
        ["svc", "pod"].map(|kind| format!(
            "server-1 {kind}/kube-system/rke2-metrics-server dropped network_policy agent-1"
        ))
    );
}
