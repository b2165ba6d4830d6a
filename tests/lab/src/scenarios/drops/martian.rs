//! Packets with an address that the node that gets them takes for impossible.

use anyhow::Result;
use serde_json::Value;

use super::{is_answered, run_commands};
use crate::scenario::{A, B, CLIENT, Flow, Scenario, Stage, WEB, from};
use crate::{FABRIC, Serve};

const BALANCER: &str = "203.0.113.40";
/// A balancer whose only backend is the other node.
const OTHER_BALANCER: &str = "203.0.113.41";
const PORT: u16 = 8443;

fn to_balancer() -> Flow {
    from(CLIENT).to(BALANCER, PORT)
}

pub(in crate::scenarios) fn own_packet_returns() -> Scenario {
    let balance =
        |address, node| format!("<iptables> -t nat -A PREROUTING -d {address} -j DNAT --to <{node}>");
    Scenario::new(
        "balancer-returns-own-packet",
        "a load balancer keeps the source, and picks the client's node",
    )
    .without_wire()
    .serve(A, Serve::Tcp, PORT)
    .serve(B, Serve::Tcp, PORT)
    .run(FABRIC, balance(BALANCER, A))
    .run(FABRIC, balance(OTHER_BALANCER, B))
    .flow(to_balancer().dropped("martian", A).summary_says("<node-a>").says(BALANCER).fix_says("preserv*"))
    .flow(from(CLIENT).to(OTHER_BALANCER, PORT).delivered(B))
    .reports(|_, stage| {
        stage.run(FABRIC, "<iptables> -t nat -A POSTROUTING -j MASQUERADE")?;
        is_answered(stage, &to_balancer().build_client(stage)?, CLIENT)
    })
}

fn from_node() -> Flow {
    from(A).to(B, PORT)
}

fn commands_cure_node(report: &Value, stage: &Stage) -> Result<()> {
    run_commands(report, stage)?;
    is_answered(stage, &from_node().build_client(stage)?, A)
}

pub(super) fn all() -> Vec<Scenario> {
    let to_loopback = |source| {
        format!("<iptables> -t nat -I PREROUTING -s <{source}> -p tcp --dport {PORT} -j DNAT --to 127.0.0.1")
    };
    vec![
        own_packet_returns(),
        Scenario::new(
            "self-call-not-masqueraded",
            "a pod calls its own Service, and a rule skips the masquerade",
        )
        .behind_service()
        .run(B, "<iptables> -t nat -I POSTROUTING -s <web> -j ACCEPT")
        .flow(from(WEB).dropped("martian", B).says("masquerade*"))
        .flow(from(CLIENT).delivered(B)),
        Scenario::new("source-is-local", "the server's node has a local route for the client's address")
            .serve(B, Serve::Tcp, PORT)
            .run(B, "ip route add local <node-a> dev lo")
            .flow(from_node().dropped("martian", B).summary_says("<node-a>"))
            .reports(commands_cure_node)
            .skip_fix(),
        Scenario::new(
            "translated-to-loopback",
            "DNAT to 127.0.0.1 works only on a device with route_localnet",
        )
        .serve(B, Serve::Tcp, PORT)
        .run(B, "sysctl net.ipv4.conf.all.route_localnet=0 net.ipv4.conf.<node-b.nic>.route_localnet=0")
        .run(B, to_loopback(A))
        .run(B, to_loopback(WEB))
        .flow(from_node().dropped("martian", B).says("route_localnet").fix_on(B))
        .flow(from(WEB).to(B, PORT).delivered(B)),
    ]
}
