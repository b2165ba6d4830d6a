//! What the measured sets lack: untracked policy, profiles, and flannel's tunnel. The expected results are read from
//! Felix's source.

use crate::{CLUSTER, calico, cluster_with, objects, text};

fn host_endpoint(profiles: &str) -> String {
    let spec =
        format!("node: agent-1, interfaceName: eth0, expectedIPs: [172.31.1.12], profiles: [{profiles}]");
    calico("HostEndpoint", "name: agent-1-eth0, labels: {host: 'yes'}", &spec)
}

#[test]
fn an_untracked_request_needs_an_untracked_reply() {
    let untracked = |egress: &str| {
        let ingress = "{action: Allow, protocol: TCP, destination: {ports: [9100]}}";
        let spec = format!(
            "selector: has(host), doNotTrack: true, applyOnForward: true, ingress: [{ingress}], egress: [{egress}]"
        );
        cluster_with(host_endpoint("") + &calico("GlobalNetworkPolicy", "name: fast", &spec))
    };
    let answer = untracked("").answer("192.0.2.9", "node/agent-1:9100");
    assert_eq!(["result", "packet", "stage"].map(|it| text(&answer[it])), ["denied", "reply", "untracked"]);
    let both = untracked("{action: Allow, protocol: TCP, source: {ports: [9100]}}");
    assert_eq!(both.result("192.0.2.9", "node/agent-1:9100"), "allowed");
    assert_eq!(both.answer("192.0.2.9", "node/agent-1")["decided_by"]["kind"], "Profile");
    assert_eq!(
        both.answer("192.0.2.9", "node/agent-1:22")["decided_by"]["setting"],
        "failsafeInboundHostPorts"
    );
}

#[test]
fn a_profile_decides_where_no_policy_does() {
    let profile = calico(
        "Profile",
        "name: metrics",
        "ingress: [{action: Allow, protocol: TCP, destination: {ports: [9100]}}]",
    );
    let files = cluster_with(host_endpoint("metrics") + &profile);
    assert_eq!(
        [9100, 9101].map(|port| files.result("192.0.2.9", &format!("node/agent-1:{port}"))),
        ["allowed", "denied"]
    );
}

#[test]
fn a_host_endpoint_lets_calicos_tunnel_in_and_not_flannels() {
    assert_eq!(cluster_with(host_endpoint("")).result("pod/shop/db-0", "pod/shop/db-1"), "allowed");
    let with_range = |(text, node): (String, u8)| {
        let tunnel = format!("projectcalico.org/IPv4VXLANTunnelAddr: 10.42.{node}.0}}");
        (
            text.replace(
                &tunnel,
                &format!(
                    "flannel.alpha.coreos.com/backend-type: vxlan}}\nspec: {{podCIDR: 10.42.{node}.0/24}}"
                ),
            ),
            node + 1,
        )
    };
    let canal = with_range(with_range(with_range((CLUSTER.to_owned(), 0)))).0;
    let answer = objects(canal).and("--objects", host_endpoint("")).answer("pod/shop/db-0", "pod/shop/db-1");
    assert_eq!(
        ["result", "packet", "host_endpoint"].map(|it| text(&answer[it])),
        ["denied", "tunnel", "agent-1-eth0"]
    );
}
