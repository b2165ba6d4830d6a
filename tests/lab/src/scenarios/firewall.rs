//! Single rules that stand for no NetworkPolicy: in each backend and hook, in the pod, and on the tunnel's packet.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use serde_json::json;

use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, CLIENT, Flow, STRANGER, Scenario, WEB, from};
use crate::{Backend, Pod, Seen, Serve};

const TO_WEB: &str = "-p <proto> --dport <port>";

/// A drop by the first rule of a built-in chain.
fn by_first_rule(flow: Flow, node: &str, table: &str, chain: &str) -> Flow {
    flow.dropped("firewall", node).rule("<backend>", table, chain).index(1).rule_says("DROP")
}

/// The rule drops another pod's packets too, and must still do so after the fix.
fn with_stranger(scenario: Scenario, stranger: Flow) -> Scenario {
    scenario
        .edit(|cluster| cluster.pod(Pod::new("other/stranger", A)))
        .still_drops(stranger.seeing(Seen::Timeout))
}

fn to_kubelet(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).serve(B, Serve::Tcp, 10250)
}

pub(super) fn forward_dropped() -> Scenario {
    Scenario::new("forward-dropped", "a rule ahead of the CNI's drops what the node forwards")
        .run(B, format!("<iptables> -I FORWARD {TO_WEB} -j DROP"))
        .flow(by_first_rule(from(CLIENT), B, "filter", "FORWARD").rule_in_place().fix_on(B).fix_tested())
}

pub(super) fn reply_dropped() -> Scenario {
    Scenario::new("reply-dropped", "the request arrives, and a rule on the client's node drops the reply")
        .run(A, "<iptables> -I FORWARD -s <web> -j DROP")
        .flow(
            by_first_rule(from(CLIENT), A, "filter", "FORWARD")
                .on_reply()
                .rule_in_place()
                .fix_on(A)
                .fix_tested(),
        )
}

pub(super) fn rule_in_pod() -> Scenario {
    Scenario::new("rule-in-pod", "a sidecar's rule inside the server's pod")
        .run(WEB, format!("<iptables> -A INPUT {TO_WEB} -j DROP"))
        .flow(by_first_rule(from(CLIENT), B, "filter", "INPUT").says("pod").fix_tested())
}

pub(super) fn tunnel_packet_dropped() -> Scenario {
    Scenario::new("tunnel-packet-dropped", "the server's node drops the outer tunnel packet")
        .run(B, "<iptables> -I INPUT -p udp --dport <tunnel.port> -j DROP")
        .flow(
            by_first_rule(from(CLIENT), B, "filter", "INPUT")
                .summary_says("<tunnel.port>")
                .fix_on(B)
                .fix_tested(),
        )
}

fn hooks() -> Vec<Scenario> {
    let input = to_kubelet("input-dropped", "a rule drops the kubelet's port")
        .run(B, "<iptables> -A INPUT -p <proto> --dport 10250 -j DROP")
        .flow(
            from(CLIENT)
                .to(B, 10250)
                .dropped("firewall", B)
                .rule("<backend>", "filter", "INPUT")
                .rule_in_place(),
        );
    vec![
        input.also("legacy").backend(Backend::Legacy),
        input.also("ipv6").over_ipv6(),
        input.core(),
        to_kubelet("input-reset", "a rule answers with a reset, although the kubelet listens")
            .run(B, "<iptables> -I INPUT -p tcp --dport 10250 -j REJECT --reject-with tcp-reset")
            .flow(from(A).to(B, 10250).refused("firewall", B).rule("<backend>", "filter", "INPUT").index(1)),
        to_kubelet("input-spares-client", "the same port is dropped, but only for others")
            .run(B, "<iptables> -I INPUT ! -s <node-a> -p tcp --dport 10250 -j DROP")
            .flow(from(A).to(B, 10250).delivered(B)),
        Scenario::new("output-dropped", "a host client's packet never reaches a device")
            .behind_service()
            .run(A, format!("<iptables> -I OUTPUT {TO_WEB} -j DROP"))
            .flow(by_first_rule(from(A), A, "filter", "OUTPUT").fix_on(A)),
        to_kubelet("output-reply-dropped", "the server's node drops its own reply")
            .run(B, "<iptables> -I OUTPUT -p tcp --sport 10250 -j DROP")
            .flow(by_first_rule(from(A).to(B, 10250), B, "filter", "OUTPUT").on_reply().fix_on(B)),
        Scenario::new("raw-dropped", "a rule ahead of conntrack")
            .run(B, format!("<iptables> -t raw -I PREROUTING {TO_WEB} -j DROP"))
            .flow(by_first_rule(from(CLIENT), B, "raw", "PREROUTING")),
        Scenario::new(
            "marked-then-dropped",
            "one table marks the packet, and a later hook drops by the mark",
        )
        .run(A, format!("<iptables> -t mangle -I FORWARD {TO_WEB} -j MARK --or-mark 0x20"))
        .run(A, "<iptables> -t mangle -I POSTROUTING -o <tunnel> -m mark --mark 0x20/0x20 -j DROP")
        .flow(by_first_rule(from(CLIENT), A, "mangle", "POSTROUTING")),
        Scenario::new("tunnel-packet-not-let-out", "the client's node drops the outer tunnel packet")
            .run(A, "<iptables> -I OUTPUT -p udp --dport <tunnel.port> -j DROP")
            .flow(by_first_rule(from(CLIENT), A, "filter", "OUTPUT").summary_says("<tunnel.port>").fix_on(A)),
    ]
}

fn backends() -> Vec<Scenario> {
    let in_other = |name, about, cluster, other: &str| {
        Scenario::new(name, about).backend(cluster).run(B, format!("{other} -P FORWARD DROP")).flow(
            from(CLIENT).dropped("firewall", B).rule(other, "filter", "FORWARD").lacks("/verdict/rule/index"),
        )
    };
    let native = "nft add table inet edge
        nft 'add set inet edge closed { type <address type> . inet_service; flags interval; elements = { <web> . 8000-8999 }; }'
        nft 'add chain inet edge to-pods; add rule inet edge to-pods meta l4proto icmp accept'
        nft add rule inet edge to-pods <ip> daddr . <proto> dport @closed counter drop
        nft 'add chain inet edge forward { type filter hook forward priority 5; }'
        nft 'add rule inet edge forward iifname vmap { <tunnel> : jump to-pods, lo : accept }'";
    let native = Scenario::new("nftables-dropped", "a native table, with a verdict map and a set of ranges")
        .run(B, native)
        .flow(
            from(CLIENT)
                .dropped("firewall", B)
                .rule("nftables", "edge", "to-pods")
                .index(2)
                .rule_says("closed"),
        );
    let in_pod = "nft 'add table inet mesh; add chain inet mesh out { type filter hook output priority 0; policy drop; }'";
    vec![
        in_other(
            "legacy-accepts-nft-drops",
            "the containers write one backend, the host the other",
            Backend::Legacy,
            "iptables-nft",
        ),
        in_other(
            "nft-accepts-legacy-drops",
            "the same, the other way round",
            Backend::Nft,
            "iptables-legacy",
        )
        .core(),
        native.also("ipv6").over_ipv6(),
        with_stranger(native, from(STRANGER)),
        Scenario::new("rejected-in-client-pod", "the pod has no conntrack, and refuses its own datagram")
            .over_udp()
            .over_ipv6()
            .run(CLIENT, format!("<iptables> -A OUTPUT {TO_WEB} -j REJECT"))
            .flow(from(CLIENT).refused("firewall", A).seeing(Seen::Denied)),
        rule_in_pod().also("legacy").backend(Backend::Legacy),
        Scenario::new("nftables-in-pod", "a chain's policy in the server's pod drops the reply")
            .run(WEB, in_pod)
            .flow(from(CLIENT).dropped("firewall", B).on_reply().rule("nftables", "mesh", "out")),
    ]
}

/// The first drop starts a snapshot, whose counters take in some of the drops that come after it began.
fn dropped_during_snapshot() -> Scenario {
    let started = AtomicU32::new(0);
    let in_turn = from(CLIENT).times(40).talk(move |_, client, netns| {
        std::thread::sleep(Duration::from_millis(4) * (started.fetch_add(1, Ordering::Relaxed) % 40));
        client.run(netns)
    });
    Scenario::new("dropped-during-snapshot", "single datagrams are dropped while the rules are being read")
        .over_udp()
        .run(B, format!("<iptables> -I FORWARD {TO_WEB} -j DROP"))
        .flow(by_first_rule(in_turn, B, "filter", "FORWARD"))
}

fn hard_to_name() -> Vec<Scenario> {
    let by_chance = |chance| {
        format!("<iptables> -I FORWARD {TO_WEB} -m statistic --mode random --probability {chance} -j DROP")
    };
    vec![
        dropped_during_snapshot(),
        Scenario::new("queue-without-reader", "a rule hands the packet to a program that does not run")
            .needs("NFQUEUE", "iptables-nft -A OUTPUT -j NFQUEUE")
            .run(B, format!("<iptables> -I FORWARD {TO_WEB} -j NFQUEUE --queue-num 5"))
            .flow(from(CLIENT).dropped("firewall", B).rule("<backend>", "filter", "FORWARD").index(1)),
        Scenario::new("unknown-interface", "Calico's dispatch chain lacks a new pod's veth")
            .step(|stage| stage.lab.add_pod(Pod::new("shop/new", B)))
            .serve("new", Serve::Tcp, 8080)
            .flow(from(CLIENT).delivered(B))
            .flow(
                from(CLIENT)
                    .to("new", 8080)
                    .dropped("firewall", B)
                    .rule_says("Unknown interface")
                    .policies(&[])
                    .says("<new.veth>"),
            ),
        Scenario::new("peer-not-allowed", "Calico does not list the client's node as a peer")
            .run(B, "ipset del cali40all-vxlan-net <node-a>")
            .flow(
                from(CLIENT)
                    .dropped("firewall", B)
                    .rule("<backend>", "filter", "cali-INPUT")
                    .rule_in_place()
                    .summary_says("4789"),
            ),
        Scenario::new("blocklist", "the client is in an IP set")
            .run(B, "ipset create banned hash:net && ipset add banned <node-a.block>")
            .run(B, "<iptables> -I FORWARD -m set --match-set banned src -j DROP")
            .flow(by_first_rule(from(CLIENT), B, "filter", "FORWARD").rule_says("banned")),
        Scenario::new("counters-choose", "two rules drop by chance, and only the second one's counter moves")
            .run(B, by_chance("1"))
            .run(B, by_chance("0"))
            .flow(by_first_rule(from(CLIENT), B, "filter", "FORWARD").index(2)),
        Scenario::new("quota-used-up", "a rule's text changes as its quota is used")
            .run(B, "nft 'table inet billing { chain forward { type filter hook forward priority -5; tcp dport <port> quota over 1 bytes drop; }; }'")
            .flow(from(CLIENT).dropped("firewall", B).rule("nftables", "billing", "forward").index(1)),
        Scenario::new("short-lived-rule", "the rule comes and goes within the trace")
            .start_traces()
            .run(B, format!("<iptables> -I FORWARD {TO_WEB} -m comment --comment nightly -j DROP"))
            .flow(by_first_rule(from(CLIENT), B, "filter", "FORWARD").rule_says("nightly"))
            .step(|stage| stage.wait_for_live_verdict("dropped"))
            .step(|stage| stage.wait_until_recorded("nightly"))
            .run(B, "<iptables> -D FORWARD 1")
            .flow(from(CLIENT).delivered(B))
            .skip_fix(),
        Scenario::new("dropped-midway", "the handshake passes, and a rule drops the data")
            .run(B, "<iptables> -I FORWARD -p tcp --dport <port> --tcp-flags PSH PSH -j DROP")
            .flow(by_first_rule(from(CLIENT), B, "filter", "FORWARD").seeing(Seen::Silence)),
    ]
}

/// One fault behind another. The fixes of both, together, must cure the flow.
fn obstacles() -> Vec<Scenario> {
    let drop_request = format!("<iptables> -I FORWARD {TO_WEB} -j DROP");
    let both_nodes = Scenario::new(
        "dropped-on-both-nodes",
        "the server's node drops the request, and the client's would drop the reply",
    )
    .behind_service()
    .run(B, &drop_request)
    .run(A, "<iptables> -I FORWARD -s <web> -j DROP")
    .flow(
        from(CLIENT)
            .dropped("firewall", B)
            .fix_on(B)
            .then_blocked("firewall", A)
            .has("/verdict/next_obstacles/0/direction", "reply"),
    )
    .prints("not enough");
    vec![
        with_stranger(both_nodes, from(STRANGER)),
        Scenario::new("dropped-twice-on-one-node", "forwarding is off, and behind that a rule waits")
            .run(B, &drop_request)
            .run(B, "sysctl <forwarding>=0")
            .flow(from(CLIENT).dropped("forwarding_disabled", B).fix_on(B).fix_says("FORWARD").fix_tested()),
        Scenario::new(
            "policy-before-firewall",
            "a NetworkPolicy denies the request, and a rule would drop the reply",
        )
        .policy("shop/deny", json!({"podSelector": {"matchLabels": {"app": "web"}}}))
        .run(A, "<iptables> -t mangle -I FORWARD -s <web> -j DROP")
        .flow(from(CLIENT).dropped("network_policy", B).then_blocked("firewall", A)),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [
        with_stranger(forward_dropped(), from(STRANGER)).and(&[Udp, Service]),
        reply_dropped().core().and(&[Udp, Ipv6, Service]),
        with_stranger(rule_in_pod(), from(STRANGER)).and(&[]),
        tunnel_packet_dropped().and(&[Ipv6]),
        hooks(),
        backends(),
        hard_to_name(),
        obstacles(),
    ]
    .concat()
}
