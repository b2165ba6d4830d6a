//! firewalld and ufw, which own their rules: the fix must be their command.

use crate::rules::{firewalld, ufw};
use crate::scenario::{A, B, C, CLIENT, STRANGER, Scenario, from};
use crate::{Backend, Pod, Seen, Serve, Wiring};

fn with_firewalld(name: &str, about: &str, open: &'static [&'static str]) -> Scenario {
    Scenario::new(name, about)
        .serve(B, Serve::Tcp, 10250)
        .step(move |stage| firewalld::start(stage.lab.at(B)?, open))
}

/// On flannel's bridge, where no rule of the CNI accepts first.
fn with_ufw(name: &str, about: &str, open: &'static [&'static str]) -> Scenario {
    Scenario::new(name, about)
        .wiring(Wiring::FLANNEL)
        .serve(B, Serve::Tcp, 10250)
        .run(B, "<iptables> -F FLANNEL-FWD")
        .step(move |stage| ufw::enable(stage.lab.at(B)?, stage.lab.cluster.backend, open))
}

pub(super) fn all() -> Vec<Scenario> {
    let rejected = |flow: crate::scenario::Flow, chain| {
        flow.refused("firewall", B)
            .seeing(Seen::Unreachable)
            .rule("nftables", "firewalld", chain)
            .rule_says("reject")
            .fix_on(B)
            .fix_tested()
    };
    let by_policy = |flow: crate::scenario::Flow, chain| {
        flow.dropped("firewall", B)
            .rule("<backend>", "filter", chain)
            .lacks("/verdict/rule/index")
            .fix_says("ufw")
            .fix_on(B)
            .fix_tested()
    };
    let zone =
        with_firewalld("firewalld-zone", "\"no route to host\" from the kubelet's node", &["4789/udp"])
            .third_node()
            .flow(rejected(from(A).to(B, 10250), "filter_IN_public").fix_says("firewall-cmd"))
            .still_drops(from(C).to(B, 10250).seeing(Seen::Unreachable));
    vec![
        zone.also("beside-legacy").backend(Backend::Legacy).core(),
        zone.also("ipv6").over_ipv6(),
        zone,
        with_firewalld("firewalld-forward", "Calico accepts, and a later table rejects", &["4789/udp"])
            .edit(|cluster| cluster.pod(Pod::new("other/stranger", A)))
            .flow(rejected(from(CLIENT), "filter_FWD_public"))
            .still_drops(from(STRANGER).seeing(Seen::Unreachable))
            .still_drops(from(CLIENT).to("<node-b.tunnel>", 10250).seeing(Seen::Unreachable)),
        with_firewalld("firewalld-tunnel", "the tunnel's port is closed, and the client is not told", &[])
            .run(B, "nft add rule inet firewalld filter_FWD_public_allow accept")
            .flow(rejected(from(CLIENT), "filter_IN_public").dropped("firewall", B).summary_says("4789")),
        with_firewalld("firewalld-open", "the zone allows the port", &["10250/tcp"])
            .flow(from(A).to(B, 10250).delivered(B)),
        with_ufw("ufw-forward", "ufw's chains all return, and FORWARD's policy is DROP", &["8472/udp"])
            .edit(|cluster| cluster.pod(Pod::new("other/stranger", A)))
            .flow(by_policy(from(CLIENT), "FORWARD"))
            .still_drops(from(STRANGER).seeing(Seen::Timeout)),
        with_ufw("ufw-input", "the kubelet's port was never allowed", &["8472/udp"])
            .flow(by_policy(from(A).to(B, 10250), "INPUT")),
        with_ufw("ufw-open", "the port is allowed", &["10250/tcp"]).flow(from(A).to(B, 10250).delivered(B)),
    ]
}
