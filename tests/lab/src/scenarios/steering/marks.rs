//! Rules that only label a packet, with a mark or as untracked, and another rule that then fails it.

use serde_json::json;

use crate::scenario::{A, B, CLIENT, STRANGER, Scenario, WEB, from};
use crate::{Client, Pod, Seen, Serve};

pub(in crate::scenarios) fn dropped_by_mark() -> Scenario {
    let flow = from(CLIENT).dropped("firewall", B).rule("<backend>", "filter", "FORWARD");
    Scenario::new("dropped-by-a-mark", "a rule in mangle marks the packet, and one in filter drops that mark")
        .edit(|cluster| cluster.pod(Pod::new("other/stranger", A)))
        .run(B, "<iptables> -t mangle -I PREROUTING -d <web> -j MARK --or-mark 0x8")
        .run(B, "<iptables> -I FORWARD -m mark --mark 0x8/0x8 -j DROP")
        .flow(
            flow.summary_says("mangle PREROUTING")
                .steered("mark", B, "PREROUTING")
                .fix_says("mangle")
                .fix_on(B),
        )
        .still_drops(from(STRANGER).seeing(Seen::Timeout))
}

/// As kube-proxy and the kubelet wrote it up to Kubernetes 1.24.
fn marked_by_kube_proxy() -> Scenario {
    let rules = "<iptables> -t nat -N KUBE-MARK-DROP
        <iptables> -t nat -A KUBE-MARK-DROP -j MARK --or-mark 0x8000
        <iptables> -t nat -I PREROUTING -p tcp --dport 30080 -m comment --comment 'shop/web:tcp has no local endpoints' -j KUBE-MARK-DROP
        <iptables> -N KUBE-DROP-MARKED
        <iptables> -A KUBE-DROP-MARKED -m mark --mark 0x8000/0x8000 -j DROP
        <iptables> -I INPUT -j KUBE-DROP-MARKED";
    Scenario::new(
        "marked-for-lack-of-endpoints",
        "an old kube-proxy marks what the kubelet's chain then drops",
    )
    .run(A, rules)
    .flow(from(B).to(A, 30080).dropped("no_endpoints", A).says("shop/web").steered(
        "mark",
        A,
        "KUBE-MARK-DROP",
    ))
}

/// No connection to the client is allowed, which leaves the replies to its own.
fn isolated_client(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).policy(
        "shop/no-ingress",
        json!({"podSelector": {"matchLabels": {"app": "client"}}, "policyTypes": ["Ingress"]}),
    )
}

const NOTRACK: &str = "<iptables> -t raw -I PREROUTING -p <proto> --dport <port> -j NOTRACK
                       <iptables> -t raw -I PREROUTING -p <proto> --sport <port> -j NOTRACK";

pub(in crate::scenarios) fn untracked_answer() -> Scenario {
    let flow = from(CLIENT).dropped("network_policy", A).on_reply().summary_says("NOTRACK");
    isolated_client("untracked-answer-meets-a-policy", "NOTRACK makes the answer a new flow")
        .run(A, NOTRACK)
        .flow(flow.steered("notrack", A, "raw").fix_on(A))
        .serve(CLIENT, Serve::Tcp, 7000)
        .still_drops(from(WEB).to(CLIENT, 7000).seeing(Seen::Timeout))
}

fn untracked() -> Vec<Scenario> {
    let query = || from(CLIENT).client(Client::dns);
    let dns = |scenario: Scenario| scenario.over_udp().ports(53, 53).web(Some(Serve::Dns));
    let denied = query().dropped("network_policy", A).on_reply().summary_says("NOTRACK");
    vec![
        dns(isolated_client("untracked-dns-answer-meets-a-policy", "NOTRACK makes the answer a new flow"))
            .run(A, NOTRACK)
            .flow(denied.steered("notrack", A, "--dport").steered("notrack", A, "--sport").fix_on(A)),
        dns(Scenario::new("untracked-dns-answer-passes", "no policy isolates the client"))
            .run(A, NOTRACK)
            .flow(query().delivered(B).steered("notrack", A, "raw")),
        dns(Scenario::new(
            "untracked-service-address",
            "a DNS cache is gone, and its NOTRACK rule keeps NAT away",
        ))
        .behind_service()
        .run(A, "<iptables> -t raw -I PREROUTING -d <svc/web> -p udp --dport 53 -j NOTRACK")
        .flow(query().unknown(A).suspecting("untracked").steered("notrack", A, "raw").fix_on(A)),
        Scenario::new(
            "untracked-reply-misses-nat",
            "only the reply is untracked, so it keeps the backend's address",
        )
        .behind_service()
        .run(A, "<iptables> -t raw -I PREROUTING -p <proto> --sport <port> -j NOTRACK")
        .flow(from(CLIENT).failed("untracked").on(A).on_reply().steered("notrack", A, "raw").fix_on(A)),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    let unmarked = Scenario::new("mark-that-nothing-drops", "the dropping rule looks for another bit")
        .run(B, "<iptables> -t mangle -I PREROUTING -d <web> -j MARK --or-mark 0x4")
        .run(B, "<iptables> -I FORWARD -m mark --mark 0x8/0x8 -j DROP")
        .flow(from(CLIENT).delivered(B));
    [vec![dropped_by_mark(), unmarked, marked_by_kube_proxy()], untracked()].concat()
}
