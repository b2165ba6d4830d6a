//! Calico with WireGuard. No probe sees into its packets, so a fault between the two devices is found by their settings.

use anyhow::Result;

use crate::scenario::{A, B, CLIENT, Scenario, Stage, from};
use crate::scenarios::{firewall, healthy, policy, wirings};
use crate::wiring::wireguard::public_key;
use crate::{FABRIC, Seen, Wiring};

/// Runs `wg set` on one node, for its entry of another.
fn set_peer(stage: &Stage, node: &str, peer: &str, settings: &str) -> Result<()> {
    let key = public_key(stage.lab.cluster.find_node(peer)?, stage.lab.at(node)?)?;
    stage.run(node, &format!("wg set <tunnel> peer {key} {settings}")).map(drop)
}

pub fn all() -> Vec<Scenario> {
    let scenarios = [
        healthy::pod_to_pod().behind_service(),
        policy::ingress_denied(),
        firewall::reply_dropped(),
        Scenario::new("underlay-eats-tunnel", "a security group drops WireGuard's port")
            .run(FABRIC, "<iptables> -A FORWARD -p udp --dport 51820 -j DROP")
            .flow(from(CLIENT).lost("underlay", A).summary_says("51820").has("/verdict/evidence", "inferred"))
            .core(),
        Scenario::new("no-peer", "the client's node lacks the other's key")
            .step(|stage| set_peer(stage, A, B, "remove"))
            .flow(from(CLIENT).refused("tunnel", A).seeing(Seen::Unreachable).summary_says("peer")),
        Scenario::new("source-not-allowed", "the server's node allows only the peer's node address")
            .step(|stage| set_peer(stage, B, A, "allowed-ips <node-a>/32"))
            .flow(from(CLIENT).lost("tunnel", A).summary_says("<client>").fix_says(B)),
        Scenario::new("wrong-port", "the server's node listens on another port")
            .run(B, "wg set <tunnel> listen-port 51821")
            .flow(from(CLIENT).lost("tunnel", A).summary_says("51820").summary_says("51821")),
    ];
    wirings::on("wireguard", Wiring::WIREGUARD, scenarios)
}
