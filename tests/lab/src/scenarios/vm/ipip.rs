//! Calico's IP-in-IP mode. Its tunnel has no port, and no table of peers: a route's gateway is the far node.

use crate::scenario::{A, B, CLIENT, Scenario, from};
use crate::scenarios::{firewall, healthy, policy, wirings};
use crate::{FABRIC, Wiring};

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        healthy::pod_to_pod().behind_service(),
        Scenario::new("host-to-pod", "the node sends from its tunnel address")
            .flow(from(A).delivered(B).via(&[A, B])),
        policy::ingress_denied().core(),
        firewall::reply_dropped(),
        Scenario::new("underlay-eats-tunnel", "a security group passes only TCP, UDP and ICMP")
            .run(FABRIC, "<iptables> -A FORWARD -p 4 -j DROP")
            .flow(from(CLIENT).lost("underlay", A).summary_says("protocol 4").summary_says(B)),
        Scenario::new("tunnel-packet-dropped", "the server's node drops the outer tunnel packet")
            .run(B, "<iptables> -I INPUT -p 4 -j DROP")
            .flow(
                from(CLIENT).dropped("firewall", B).rule("<backend>", "filter", "INPUT").index(1).fix_on(B),
            ),
        Scenario::new("tunnel-down", "the tunnel is down, and the default route remains")
            .run(A, "ip link set <tunnel> down")
            .flow(from(CLIENT).lost("no_route", A).says("<tunnel>")),
        Scenario::new("far-tunnel-down", "the server's node no longer decapsulates")
            .run(B, "ip link set <tunnel> down")
            .flow(from(CLIENT).dropped("tunnel", B).summary_says("<tunnel>")),
    ];
    wirings::on("ipip", Wiring::IPIP, scenarios)
}
