//! A port of flannel's bridge that does not pass the frame.

use crate::scenario::{B, CLIENT, Scenario, WEB, from};
use crate::{Pod, Wiring};

const BESIDE: &str = "beside";

fn bridged(name: &str, about: &str, port_setting: &str) -> Scenario {
    Scenario::new(name, about)
        .wiring(Wiring::FLANNEL)
        .edit(|cluster| cluster.pod(Pod::new("shop/beside", B)))
        .run(B, format!("bridge link set dev <web.veth> {port_setting}"))
}

fn calling_itself(name: &str, about: &str, hairpin: &str) -> Scenario {
    bridged(name, about, &format!("hairpin {hairpin}"))
        .needs("br_netfilter", "test -e /proc/sys/net/bridge/bridge-nf-call-iptables")
        .run(B, "sysctl net.bridge.bridge-nf-call-iptables=1 net.bridge.bridge-nf-call-ip6tables=1")
        .behind_service()
}

pub(in crate::scenarios) fn no_hairpin() -> Scenario {
    calling_itself("hairpin-off", "a pod calls its own Service, and its port has no hairpin mode", "off")
        .flow(from(WEB).dropped("bridge", B).summary_says("hairpin").fix_says("<web.veth>").fix_on(B))
}

pub(super) fn all() -> Vec<Scenario> {
    vec![
        no_hairpin(),
        bridged("bridge-port-learning", "the spanning tree protocol holds a port back", "hairpin on")
            .warm_up(from(CLIENT))
            .run(B, "ip neighbour change <web> dev cni0 nud permanent")
            .run(B, "ip link set cni0 type bridge forward_delay 3000 stp_state 1")
            .run(B, "ip link set <web.veth> nomaster && ip link set <web.veth> master cni0")
            .flow(from(CLIENT).dropped("bridge", B).says("spanning tree"))
            .reports(super::commands_cure)
            .skip_fix(),
        calling_itself("hairpin-on", "the same with hairpin mode", "on").flow(from(WEB).delivered(B)),
        bridged(
            "bridge-ports-isolated",
            "two pods' ports are isolated, and other traffic passes",
            "isolated on",
        )
        .warm_up(from(BESIDE))
        .run(BESIDE, "ip neighbour change <web> dev eth0 nud permanent")
        .run(B, "bridge link set dev <beside.veth> isolated on")
        .flow(from(BESIDE).dropped("bridge", B).summary_says("isolated").fix_on(B))
        .flow(from(CLIENT).delivered(B)),
    ]
}
