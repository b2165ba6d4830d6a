//! Routing rules, as VPNs and cloud network plugins write them.

use anyhow::Result;

use crate::scenario::{A, B, CLIENT, Scenario, Stage, from};
use crate::scenarios::routing::{SECOND_ADDRESS, second_nic};
use crate::{FABRIC, Serve};

/// Gives A the device `wan0`, and this table a default route through it that leads nowhere.
fn dead_end(stage: &Stage, table: &str) -> Result<()> {
    let (fabric, node) = (stage.lab.at(FABRIC)?, stage.lab.at(A)?);
    let far = node.path();
    fabric
        .ip(&format!("link add dead-end index 9100 up type veth peer name wan0 netns {}\n", far.display()))?;
    let gateway = stage.plan.family.pick("192.0.2.1", "2001:db8::1");
    node.ip(&format!(
        "link set wan0 up
         neighbour add {gateway} lladdr 02:00:00:00:09:01 dev wan0 nud permanent
         route replace default via {gateway} dev wan0 onlink table {table}\n"
    ))?;
    fabric.settle().and_then(|()| node.settle())
}

/// `ip` for the scenario's IP version.
fn ip(stage: &Stage, commands: &[&str]) -> Result<()> {
    let version = stage.plan.family.pick("-4", "-6");
    commands.iter().try_for_each(|command| stage.run(A, &format!("ip {version} {command}")).map(drop))
}

/// As under Tailscale: A's NIC stands for the VPN, whose routes are in table 52, and packets with a mark go around it.
fn behind_vpn(name: &str, about: &str, bypassing_mark: &'static str) -> Scenario {
    // A tunnel that is bound to a device ignores the routes through other devices.
    let unbound_tunnel = "ip link delete <tunnel>
        ip link add <tunnel> address <node-a.mac> mtu 1400 up type vxlan id <tunnel.vni> dstport <tunnel.port> local <node-a> nolearning
        ip address add <node-a.tunnel>/<bits> dev <tunnel>
        ip neighbour add <node-b.tunnel> lladdr <node-b.mac> dev <tunnel> nud permanent
        ip route add <node-b.block> via <node-b.tunnel> dev <tunnel> onlink
        bridge fdb add <node-b.mac> dev <tunnel> dst <node-b> self permanent";
    Scenario::new(name, about).run(A, unbound_tunnel).step(move |stage| {
        dead_end(stage, "main")?;
        let bypass = format!("rule add pref 5210 fwmark {bypassing_mark} lookup main");
        let to_peer = "route add <node-b> via <node-a.gateway> dev <node-a.nic> table 52";
        ip(stage, &[to_peer, &bypass, "rule add pref 5270 lookup 52"])
    })
}

fn marking(scenario: Scenario, mark: &str) -> Scenario {
    scenario.run(A, format!("<iptables> -t mangle -I PREROUTING -s <client> -j MARK --or-mark {mark}"))
}

pub(in crate::scenarios) fn mark_bypasses_vpn() -> Scenario {
    let about = "the tunnel packet inherits a mark, which selects a routing rule that bypasses the VPN";
    let flow = from(CLIENT).lost("no_route", A).says("0x400").says("5210").says("PREROUTING").fix_on(A);
    marking(behind_vpn("mark-steers-the-tunnel-past-the-vpn", about, "0x400/0xf00"), "0x400")
        .flow(flow.steered("mark", A, "PREROUTING").steered("route", A, "wan0"))
}

/// A's own packets to B's kubelet get the mark 0x33, and are then routed again.
fn kill_switch(name: &str, about: &str, mark: &'static str) -> Scenario {
    Scenario::new(name, about)
        .serve(B, Serve::Tcp, 10250)
        .run(A, "<iptables> -t mangle -I OUTPUT -p tcp --dport 10250 -j MARK --set-mark 0x33")
        .step(move |stage| {
            ip(
                stage,
                &[
                    "route add blackhole default table 77",
                    &format!("rule add pref 100 fwmark {mark} lookup 77"),
                ],
            )
        })
}

fn marks() -> Vec<Scenario> {
    let unselected = |name, about| marking(behind_vpn(name, about, "0x400/0xf00"), "0x200");
    vec![
        mark_bypasses_vpn(),
        unselected(
            "mark-leaves-the-tunnel-in-the-vpn",
            "the mark is another, and table 52 routes the tunnel packet",
        )
        .flow(from(CLIENT).delivered(B).steered("route", A, "lookup 52")),
        unselected("vpn-path-is-blocked", "the routing rules are right, and the network drops the tunnel")
            .run(FABRIC, "<iptables> -A FORWARD -p udp --dport <tunnel.port> -j DROP")
            .flow(from(CLIENT).lost("underlay", A)),
        behind_vpn(
            "calico-mark-bypasses-the-vpn",
            "the VPN's mark is one that Calico sets too",
            "0x10000/0x10000",
        )
        .flow(from(CLIENT).lost("no_route", A).says("Calico").steered("mark", A, "cali*").fix_on(A)),
        kill_switch(
            "mark-selects-a-blackhole",
            "a VPN's kill switch takes the node's own marked packets",
            "0x33",
        )
        .flow(
            from(A)
                .to(B, 10250)
                .dropped("no_route", A)
                .says("blackhole")
                .steered("mark", A, "OUTPUT")
                .fix_on(A),
        ),
        kill_switch("mark-misses-the-blackhole", "the kill switch is for another mark", "0x44")
            .flow(from(A).to(B, 10250).delivered(B)),
    ]
}

pub(in crate::scenarios) fn vpn_takes_pod_traffic() -> Scenario {
    Scenario::new(
        "vpn-takes-pod-traffic",
        "a VPN's table has a default route, and comes before the main table",
    )
    .step(|stage| {
        dead_end(stage, "51820")?;
        ip(stage, &["rule add pref 100 from <client> lookup 51820"])
    })
    .flow(from(CLIENT).lost("no_route", A).says("51820").steered("route", A, "wan0").fix_on(A))
}

/// B's second NIC has a table of its own, and the network drops what has its address and comes from the first.
fn second_table() -> Vec<Scenario> {
    let two_nics = |name, about| {
        Scenario::new(name, about)
            .step(second_nic)
            .serve(B, Serve::Tcp, 10250)
            .run(B, "ip route add default via 192.168.77.1 dev eth1 table 2")
            .without_wire()
            .run(FABRIC, format!("<iptables> -A FORWARD -i <node-b.port> -s {SECOND_ADDRESS} -j DROP"))
    };
    let to_second = || from(A).to(SECOND_ADDRESS, 10250);
    vec![
        two_nics("routing-rule-is-gone", "so the reply leaves by the first NIC")
            .flow(to_second().lost("no_route", B).on_reply().says("eth1").says("table 2").fix_on(B)),
        two_nics("routing-rule-is-there", "the reply leaves by the NIC that has its address")
            .run(B, format!("ip rule add from {SECOND_ADDRESS} lookup 2"))
            .flow(to_second().delivered(B).steered("route", B, "lookup 2")),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [marks(), vec![vpn_takes_pod_traffic()], second_table()].concat()
}
