//! `podpath trace` in a pod that the user starts.

use std::fs;

use crate::shell::{DEPLOY, IMAGE, applied, change, import_image, sh, until};

/// The API server keeps calling metrics-server, and the policy keeps dropping that.
const VERDICT: [&str; 2] = ["dropped on agent-1 by NetworkPolicy", "cali-tw-"];

fn logs_when_ended(pod: &str) -> String {
    format!(
        "kubectl -n kube-system wait --timeout=5s --for=jsonpath={{.status.phase}}=Failed {pod} && kubectl -n kube-system logs {pod}"
    )
}

#[test]
fn the_debug_pod_names_the_rule() {
    import_image(&["agent-1"]);
    let pod = fs::read_to_string(format!("{DEPLOY}/debug-pod.yaml")).unwrap();
    let _pod = applied(&pod.replace("NODE", "agent-1").replace("--duration=60s", "--stop-on-fault"));
    until(&logs_when_ended("pod/podpath-debug")).says(&VERDICT);
}

#[test]
fn kubectl_debug_names_the_rule() {
    import_image(&["agent-1"]);
    let debug = format!(
        "kubectl -n kube-system debug node/agent-1 --profile=sysadmin --image {IMAGE} -- podpath trace --stop-on-fault"
    );
    let find = "kubectl -n kube-system get pods -o name | grep node-debugger";
    let _pod = change(&debug, &format!("kubectl -n kube-system delete --force --grace-period=0 $({find})"));
    until(&logs_when_ended(sh(find).exits(0).out.trim())).says(&VERDICT);
}
