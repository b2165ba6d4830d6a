//! What a bare TCP connect would pass.

use crate::shell::{NODES, applied, check, rule, until};

#[test]
fn udp_is_dropped_while_tcp_works() {
    let _drop = rule("on agent-2", "PREROUTING -t raw -p udp --dport 53 -j DROP");
    let checked = check("dns --from node/agent-1 -o json").exits(1);
    let fault = |target| format!("agent-1 {target} dropped firewall agent-2");
    assert_eq!(checked.faults(), [fault("svc/kube-system/kube-dns"), fault("pod/kube-system/coredns")]);
    assert_eq!(checked.json()["check"]["trials"].as_array().unwrap().len(), 4);
}

#[test]
fn large_packets_vanish() {
    let _black_hole = rule("", "FORWARD -p udp --dport 4789 -m length --length 1301: -j DROP");
    let checked = check("pod/shop/gate --from node/agent-1 -o json").exits(1);
    assert_eq!(checked.faults(), ["agent-1 pod/shop/gate lost mtu agent-1"]);
}

#[test]
fn one_backend_is_down() {
    let _dead = applied(
        "---
        {apiVersion: v1, kind: Pod, metadata: {namespace: shop, name: web-3, labels: {app: web}}, spec: {
            nodeName: agent-1,
            securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}},
            containers: [{name: main, image: lab.test/pause:1,
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}}",
    );
    until(
        "kubectl -n shop get endpointslices -o jsonpath='{..endpoints[?(@.conditions.ready==true)]}' | grep web-3",
    );
    let faults = check("svc/shop/web -o json").exits(1).faults();
    for node in NODES {
        assert!(faults.contains(&format!("{node} pod/shop/web-3 refused no_listener agent-1")), "{faults:?}");
    }
    assert!(!faults.iter().any(|fault| fault.contains("web-1") || fault.contains("web-2")), "{faults:?}");
}
