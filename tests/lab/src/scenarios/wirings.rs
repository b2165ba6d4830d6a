//! Healthy traffic and common faults again, on networks that are built otherwise.

use anyhow::Result;

use super::{firewall, healthy, policy, routing, server, tunnel, underlay};
use crate::scenario::{A, B, CLIENT, Scenario, WEB, from};
use crate::{Cluster, Dual, FABRIC, Netns, Node, Pod, Serve, Wiring, wiring};

/// Calico over an active-backup bond.
const BOND: Wiring = Wiring { links: &["veth", "vxlan", "bond"], uplink: bond, ..Wiring::CALICO };
/// Calico over a tagged VLAN.
const VLAN: Wiring = Wiring { links: &["veth", "vxlan", "vlan"], uplink: vlan, ..Wiring::CALICO };
/// Calico over a bridge that holds the NIC, as on a hypervisor.
const BRIDGED: Wiring = Wiring { links: &["veth", "vxlan", "bridge"], uplink: bridged, ..Wiring::CALICO };
/// A tunnel whose name, port and VNI are nobody's default.
const UNUSUAL: Wiring = Wiring {
    tunnel: Dual { v4: "eth7", v6: "eth8" },
    encapsulation: wiring::Encapsulation::Vxlan { port: 14789, vni: 900_001 },
    ..Wiring::CALICO
};

/// A veth pair whose ends, `wire` on the node and `PORT-wire` in the fabric, carry the devices that `stack` makes.
fn stacked(
    (cluster, node): (&Cluster, &Node),
    (netns, fabric): (&Netns, &Netns),
    stack: fn(upper: &str, lower: &str) -> String,
) -> Result<()> {
    let port = wiring::fabric_port(cluster, node);
    let (lower, far) = (format!("{port}-wire"), netns.path());
    fabric.ip(&format!("link add {lower} type veth peer name wire netns {}\n", far.display()))?;
    fabric.ip(&format!("{}link set {lower} up\n", stack(&port, &lower)))?;
    netns.ip(&format!("{}link set wire up\n", stack(&node.nic, "wire")))?;
    wiring::address_uplink(cluster, node, netns, fabric)
}

fn bond(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> Result<()> {
    stacked((cluster, node), (netns, fabric), |upper, lower| {
        format!("link add {upper} type bond mode active-backup\nlink set {lower} master {upper}\n")
    })
}

fn vlan(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> Result<()> {
    stacked((cluster, node), (netns, fabric), |upper, lower| {
        format!("link add link {lower} name {upper} type vlan id 42\n")
    })
}

fn bridged(cluster: &Cluster, node: &Node, netns: &Netns, fabric: &Netns) -> Result<()> {
    stacked((cluster, node), (netns, fabric), |upper, lower| {
        format!("link add {upper} type bridge\nlink set {lower} master {upper}\n")
    })
}

pub(super) fn on(name: &str, wiring: Wiring, scenarios: impl IntoIterator<Item = Scenario>) -> Vec<Scenario> {
    let rewire = |mut scenario: Scenario| {
        scenario.name = format!("{name}-{}", scenario.name);
        scenario.wiring(wiring)
    };
    scenarios.into_iter().map(rewire).collect()
}

pub(super) fn all() -> Vec<Scenario> {
    let (healthy, blocked) = (|| healthy::pod_to_pod().behind_service(), underlay::blocks_tunnel);
    let on_one_bridge = Scenario::new("one-bridge", "two pods on one node, and no routing between them")
        .edit(|cluster| cluster.pod(Pod::new("shop/neighbour", B)))
        .flow(from("neighbour").delivered(B));
    let to_local_backend =
        Scenario::new("node-port", "masqueraded onto the bridge, which undoes half of that")
            .node_port(30080)
            .flow(from(A).to(B, 30080).delivered(B))
            .flow(from(B).to("svc/web", 80).delivered(B));
    let switch_drops = Scenario::new("switch-eats", "the switch does not pass the frame on")
        // On a port that is not traced, because the cut may come before the last FIN.
        .serve(WEB, Serve::Tcp, 7)
        .warm_up(from(CLIENT).to(WEB, 7))
        .run(FABRIC, "ip link set <node-b.port> nomaster")
        .flow(from(CLIENT).lost("underlay", A).summary_says(B));
    let second_nic =
        Scenario::new("second-nic", "the tunnel's packets come by one NIC, and go back by another")
            .step(routing::second_nic)
            .run(
                A,
                format!(
                    "bridge fdb replace <node-b.mac> dev <tunnel> dst {} self permanent",
                    routing::SECOND_ADDRESS
                ),
            )
            .flow(from(CLIENT).delivered(B).via(&[A, B]));
    [
        on("canal", Wiring::CANAL, [healthy(), blocked(), tunnel::no_fdb_entry()]),
        on(
            "flannel",
            Wiring::FLANNEL,
            [healthy().core(), on_one_bridge, server::no_listener(), routing::forwarding_off()],
        ),
        on("flannel", Wiring::FLANNEL, [firewall::reply_dropped().over_ipv6(), to_local_backend]),
        on("direct", Wiring::DIRECT, [healthy(), policy::ingress_denied(), switch_drops]),
        on("unusual-tunnel", UNUSUAL, [healthy(), blocked()]),
        on("bridged", BRIDGED, [healthy(), blocked()]),
        on("bond", BOND, [healthy(), blocked()]),
        on("vlan", VLAN, [healthy(), blocked()]),
        vec![second_nic],
    ]
    .concat()
}
