//! The cluster is too broken for the default transport to its nodes.

use crate::shell::{IMAGE, NODES, change, check, import_image, leftovers, rule, sh, until};

#[test]
fn a_firewalled_kubelet_costs_exec_one_node_and_the_image_none() {
    let _firewall = rule("on agent-2", "INPUT -p tcp --dport 10250 --syn -j DROP");
    let target = "node/agent-2:10250 --from apiserver";
    let by_exec = check(&format!("{target} --node-timeout 30s")).exits(1);
    by_exec.says(&["1 of 1 connection failed", "agent-2: exec into its pod hung", "--image"]);

    import_image(&NODES);
    let by_image = check(&format!("{target} --image {IMAGE} -o json")).exits(1);
    assert_eq!(by_image.faults(), ["server-1 node/agent-2 dropped firewall agent-2"]);
    assert_eq!(by_image.json()["flows"][0]["verdict"]["rule"]["chain"], "INPUT");
}

#[test]
fn doctor_reads_every_node_and_names_the_one_with_a_closed_port() {
    let _firewall = rule("on agent-2", "PREROUTING -t raw -p udp --dport 4789 -j DROP");
    let checkup = sh("podpath doctor --cluster -o json").exits(1).json();
    assert_eq!(checkup["nodes"].as_array().unwrap().len(), NODES.len(), "{checkup:#}");
    let findings = checkup["findings"].as_array().unwrap();
    let is_closed_port = |it: &&serde_json::Value| it["summary"].as_str().unwrap().contains("UDP 4789");
    assert_eq!(
        findings.iter().find(is_closed_port).map(|it| &it["node"]),
        Some(&"agent-2".into()),
        "{checkup:#}"
    );
    assert_eq!(leftovers(), "");
}

#[test]
fn a_node_that_is_not_ready_times_out_alone() {
    let ready = "kubectl wait --timeout=60s node/agent-1 --for=condition=Ready";
    let pods = "kubectl wait --timeout=60s pods --all --all-namespaces --for=condition=Ready";
    let restart = format!("on agent-1 service start kubelet; {ready}; {pods}");
    let _stopped = change("on agent-1 service stop kubelet", &restart);
    until(&format!("{ready}=Unknown"));
    let checked = check("pod/shop/web-2 --node-timeout 30s -o json").exits(3).says(&["it is NotReady"]);
    assert_eq!(checked.faults(), ["agent-1 pod/shop/web-2 - - -"]);
    assert_eq!(checked.json()["nodes"].as_array().unwrap().len(), 2);
}

#[test]
fn without_the_api_server_ssh_still_works() {
    let hosts = "--ssh server-1 --ssh agent-2";
    check(&format!("svc/shop/gate {hosts}")).exits(0).says(&["pod/shop/gate"]);

    let stopped =
        change("on server-1 service stop kube-apiserver", "on server-1 service start kube-apiserver");
    sh("podpath check dns").exits(2).says(&["the API server does not answer", "--ssh"]);
    sh(&format!("podpath check dns {hosts}"))
        .exits(0)
        .says(&["svc/kube-system/kube-dns", "all 8 connections"]);
    let faults = sh(&format!("podpath check node/server-1:6443 {hosts} -o json")).exits(1).faults();
    assert_eq!(
        faults,
        ["agent-2", "server-1"].map(|it| format!("{it} node/server-1 refused no_listener server-1"))
    );
    for node in ["server-1", "agent-2"] {
        sh(&format!(
            "on {node} sh -c 'ls -d /run/podpath.* /tmp/podpath.* /var/*/podpath.* /dev/podpath.*' | grep ."
        ))
        .exits(1);
    }
    drop(stopped);
    until("kubectl get --raw /readyz");
}

#[test]
fn a_login_that_may_not_sudo_is_told_so() {
    let allow = |user| format!("on agent-2 sh -c 'echo \"{user} ALL=(ALL) NOPASSWD: ALL\" > /etc/sudoers'");
    let _sudoers = change(&allow("root"), &allow("oncall"));
    check("svc/shop/gate --ssh agent-2").exits(2).says(&["agent-2", "whose sudo needs no password"]);
}
