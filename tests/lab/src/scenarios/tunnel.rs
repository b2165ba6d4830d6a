//! Tunnels whose two ends disagree. The node that drops is often not the node to fix.

use anyhow::Result;

use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, C, CLIENT, Scenario, Stage, from};
use crate::wiring::{self, Encapsulation};
use crate::{FABRIC, Family};

/// Recreates a node's tunnel with another port or VNI.
fn retunnel(stage: &Stage, node: &str, change: impl Fn(u16, u32) -> (u16, u32)) -> Result<()> {
    let (mut cluster, netns) = (stage.lab.cluster.clone(), stage.lab.at(node)?);
    if let Encapsulation::Vxlan { port, vni } = &mut cluster.wiring.encapsulation {
        (*port, *vni) = change(*port, *vni);
    }
    let devices = cluster.families().iter().map(|&family: &Family| cluster.wiring.tunnel[family]);
    netns.ip(&devices.map(|device| format!("link delete {device}\n")).collect::<String>())?;
    wiring::vxlan_tunnel(&cluster, cluster.find_node(node)?, netns)?;
    netns.settle()
}

pub(super) fn no_fdb_entry() -> Scenario {
    Scenario::new("no-fdb-entry", "the client's node does not know where its peer's MAC is")
        .run(A, "bridge fdb delete <node-b.mac> dev <tunnel> dst <node-b> self")
        .flow(from(CLIENT).dropped("tunnel", A).says("FDB").fix_on(A))
}

pub(super) fn wrong_vni() -> Scenario {
    Scenario::new("wrong-vni", "one node of three has another VNI: the client's")
        .third_node()
        .step(|stage| retunnel(stage, A, |port, _| (port, 77)))
        .flow(from(CLIENT).dropped("tunnel", B).summary_says("77").summary_says("<tunnel.vni>").fix_says(A))
}

fn wrong_peer(name: &str, about: &str, address: &str) -> Scenario {
    Scenario::new(name, about)
        .third_node()
        .run(A, format!("bridge fdb replace <node-b.mac> dev <tunnel> dst {address} self permanent"))
}

pub(super) fn all() -> Vec<Scenario> {
    let misrouted = || from(CLIENT).failed("tunnel").says(C).says(B);
    let others = vec![
        Scenario::new("no-fdb-entry-for-reply", "the server's node has no FDB entry for the reply")
            .run(B, "bridge fdb delete <node-a.mac> dev <tunnel> dst <node-a> self")
            .flow(from(CLIENT).dropped("tunnel", B).on_reply().fix_on(B)),
        Scenario::new("wrong-tunnel-port", "one node of three listens on another port: the server's")
            .third_node()
            .step(|stage| retunnel(stage, B, |_, vni| (8472, vni)))
            .flow(from(CLIENT).dropped("tunnel", B).summary_says("4789").says("8472").fix_says(B)),
        Scenario::new(
            "stale-tunnel-mac",
            "the peer's tunnel has a new MAC, and the client's node the old one",
        )
        .run(A, "bridge fdb add 66:00:00:00:00:01 dev <tunnel> dst <node-b> self permanent")
        .run(A, "ip neighbour replace <node-b.tunnel> lladdr 66:00:00:00:00:01 dev <tunnel> nud permanent")
        .flow(from(CLIENT).dropped("tunnel", B).says("<node-b.mac>").fix_on(A)),
        Scenario::new("new-tunnel-mac", "the server's tunnel has a new MAC, and no other node was told")
            .third_node()
            .run(B, "ip link set <tunnel> address 66:00:00:00:00:01")
            .run(B, "ip neighbour replace <node-a.tunnel> lladdr <node-a.mac> dev <tunnel> nud permanent")
            .flow(from(CLIENT).dropped("tunnel", B).says("<node-b.mac>").fix_says(B)),
        wrong_peer("wrong-peer", "the FDB sends the packet to a third node", "<node-c>")
            .flow(misrouted().fix_on(A)),
        wrong_peer(
            "virtual-ip-moved",
            "the peer's endpoint is an address that a third node now has",
            "192.168.9.9",
        )
        .run(C, "ip address add 192.168.9.9/32 dev <node-c.nic>")
        .run(FABRIC, "ip route add 192.168.9.9 via <node-c>")
        .flow(misrouted().says("192.168.9.9")),
        wrong_peer(
            "virtual-ip-in-place",
            "the peer's endpoint is a second address of its own",
            "192.168.9.9",
        )
        .run(B, "ip address add 192.168.9.9/32 dev <node-b.nic>")
        .run(FABRIC, "ip route add 192.168.9.9 via <node-b>")
        .flow(from(CLIENT).delivered(B)),
    ];
    [no_fdb_entry().core().and(&[Ipv6, Service]), wrong_vni().core().and(&[Udp]), others].concat()
}
