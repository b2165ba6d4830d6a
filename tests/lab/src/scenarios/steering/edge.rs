//! Traffic that leaves the cluster, or never enters the path that was traced.

use crate::scenario::{A, B, C, CLIENT, Flow, Scenario, WEB, from};
use crate::{Role, Serve, Wiring};

/// C is a host beside the cluster. It has no route to the pods, and nobody can trace it.
fn with_outside_host(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).edit(|cluster| cluster.machine(C, Role::Outsider)).unrecorded(C).serve(
        C,
        Serve::Tcp,
        5432,
    )
}

fn to_outside() -> Flow {
    from(CLIENT).to(C, 5432)
}

fn unmasqueraded() -> Flow {
    let flow = to_outside().unknown(A).suspecting("not_masqueraded").fix_on(A);
    flow.has("/verdict/edge/src", "<client>").has("/verdict/edge/masqueraded", "false")
}

pub(in crate::scenarios) fn pool_not_masqueraded() -> Scenario {
    with_outside_host("pool-is-not-masqueraded", "a pod's address leaves the cluster")
        .run(A, "<iptables> -t nat -F cali-nat-outgoing")
        .flow(unmasqueraded().says("natOutgoing"))
}

fn outside() -> Vec<Scenario> {
    let exemption = "<iptables> -t nat -N IP-MASQ-AGENT
        <iptables> -t nat -F cali-nat-outgoing
        <iptables> -t nat -A POSTROUTING -m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT
        <iptables> -t nat -A IP-MASQ-AGENT -d <pods> -j RETURN
        <iptables> -t nat -A IP-MASQ-AGENT -d <node-c> -j RETURN
        <iptables> -t nat -A IP-MASQ-AGENT -j MASQUERADE";
    let masqueraded = |flow: Flow| {
        flow.has("/verdict/edge/src", "<node-a>")
            .has("/verdict/edge/device", "<node-a.nic>")
            .has("/verdict/edge/gateway", "<node-a.gateway>")
            .has("/verdict/edge/masqueraded", "true")
            .fix_says("5432|5433")
    };
    let refused = from(CLIENT).to(C, 5433).refused_outside();
    vec![
        pool_not_masqueraded(),
        with_outside_host(
            "destination-is-exempt-from-masquerade",
            "ip-masq-agent takes the host for a part of the cluster",
        )
        .run(A, exemption)
        .flow(unmasqueraded().says("IP-MASQ-AGENT").says("nonMasqueradeCIDRs")),
        with_outside_host("outside-host-answers", "the request is masqueraded")
            .flow(to_outside().delivered("").steered("snat", A, "cali-nat-outgoing")),
        with_outside_host(
            "outside-host-fails",
            "it is masqueraded, and the host ignores one port and refuses another",
        )
        .run(C, "<iptables> -A INPUT -p tcp --dport 5432 -j DROP")
        .flow(masqueraded(to_outside().unknown(A).lacks("/verdict/cause")))
        .flow(masqueraded(refused)),
    ]
}

fn checking_sources(scenario: Scenario) -> Scenario {
    scenario.wire(|stage, usual| {
        let pods = stage.lab.cluster.pod_range[stage.plan.family];
        Ok(usual.drop_if(move |packet| pods.contains(&packet.outer.source)))
    })
}

pub(in crate::scenarios) fn cloud_checks_sources() -> Scenario {
    checking_sources(Scenario::new(
        "cloud-checks-source-addresses",
        "with no tunnel, it drops what a pod sends",
    ))
    .wiring(Wiring::DIRECT)
    .flow(from(CLIENT).lost("underlay", A).fix_says("source/destination check").fix_says("encapsulat*"))
}

/// The client asks a proxy on B for the pod, so nothing that it sends has the pod's address.
pub(in crate::scenarios) fn proxy_swallows_traffic() -> Scenario {
    Scenario::new("proxy-swallows-cluster-traffic", "NO_PROXY lacks the pod range")
        .serve(B, Serve::Tcp, 3128)
        .trace(&format!("--to <{WEB}>"))
        .start_traces()
        .warm_up(from(CLIENT).to(B, 3128))
        .prints("NO_PROXY")
}

pub(super) fn all() -> Vec<Scenario> {
    let others = vec![
        cloud_checks_sources(),
        checking_sources(Scenario::new(
            "cloud-sees-only-the-tunnel",
            "the same network, and VXLAN between the nodes",
        ))
        .flow(from(CLIENT).delivered(B)),
        proxy_swallows_traffic(),
    ];
    [outside(), others].concat()
}
