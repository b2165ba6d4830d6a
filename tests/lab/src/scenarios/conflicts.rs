//! Nodes that share what must be unique, routes that overlap the cluster's networks, and a network plugin that does
//! not run or does not suit the network.

use anyhow::Result;
use ipnet::IpNet;

use super::terms::OVERLAPS;
use crate::model::nth;
use crate::scenario::Variant::Ipv6;
use crate::scenario::{A, B, C, CLIENT, Scenario, Stage, WEB, from};
use crate::wiring::{self, Encapsulation};
use crate::{Cluster, FABRIC, Family, Pod, Seen, Serve, Wiring};

/// What VirtualBox gives every machine.
const NAT_ADDRESS: &str = "10.0.2.15";

/// Recreates every node's tunnel, as the network plugin would for this cluster.
fn set_up_tunnels(stage: &Stage, cluster: &Cluster) -> Result<()> {
    for node in &cluster.nodes {
        let netns = stage.lab.at(&node.name)?;
        for &family in cluster.families() {
            // It may be gone already.
            netns.ip(&format!("link delete {}\n", cluster.wiring.tunnel[family])).ok();
        }
        wiring::vxlan_tunnel(cluster, node, netns)?;
        netns.settle()?;
    }
    Ok(())
}

fn restart_plugin(stage: &mut Stage) -> Result<()> {
    set_up_tunnels(stage, &stage.lab.cluster)
}

fn with_nat_adapters(name: &str, about: &str) -> Scenario {
    let adapter = format!(
        "ip link add nat0 type veth peer name nat1\nip link set nat1 up\nip link set nat0 up\n\
         ip address add {NAT_ADDRESS}/24 dev nat0"
    );
    Scenario::new(name, about).run(A, &adapter).run(B, &adapter)
}

pub(super) fn nat_adapter_chosen() -> Scenario {
    with_nat_adapters("tunnels-on-the-nat-adapter", "every node's tunnel endpoint is the same address")
        .wiring(Wiring::FLANNEL)
        .step(|stage| {
            let mut cluster = stage.lab.cluster.clone();
            for node in &mut cluster.nodes {
                (node.nic, node.address.v4) = ("nat0".into(), format!("{NAT_ADDRESS}/24").parse()?);
            }
            set_up_tunnels(stage, &cluster)
        })
        .flow(
            from(CLIENT)
                .failed("tunnel")
                .seeing(Seen::Unreachable)
                .on(A)
                .says(NAT_ADDRESS)
                .says("nat0")
                .fix_says("<node-a.nic>"),
        )
        .doctor_fails(&["unique"])
        .remedy(restart_plugin)
}

pub(super) fn cloned_tunnel_mac() -> Scenario {
    Scenario::new("cloned-tunnel-mac", "two cloned machines have one MAC address on their tunnels")
        .run(B, "ip link set <tunnel> address <node-a.mac>")
        .run(B, "ip neighbour replace <node-a.tunnel> lladdr <node-a.mac> dev <tunnel> nud permanent")
        .run(A, "bridge fdb add <node-a.mac> dev <tunnel> dst <node-b> self permanent")
        .run(A, "ip neighbour replace <node-b.tunnel> lladdr <node-a.mac> dev <tunnel> nud permanent")
        .flow(from(CLIENT).dropped("tunnel", B).summary_says("<node-a.mac>").says("machine-id"))
        .doctor_fails(&["unique"])
        .remedy(restart_plugin)
}

pub(super) fn shared_pod_range() -> Scenario {
    Scenario::new("shared-pod-range", "a third node has the server's pod range too, and gets its traffic")
        .third_node()
        .run(C, "ip route delete <node-b.block>\nip route add blackhole <node-b.block> proto 80")
        .run(A, "ip route replace <node-b.block> via <node-c.tunnel> dev <tunnel> onlink")
        .flow(from(CLIENT).dropped("duplicate_address", C).summary_says("<node-b.block>").summary_says(B))
        .doctor_fails(&["unique"])
        .remedy(|stage| stage.run(C, "ip route delete <node-b.block>").and_then(|_| restart_plugin(stage)))
}

/// The server's node was built with another range than its podCIDR, and only its tunnel has moved since.
fn stale_bridge() -> Scenario {
    let range = |cluster: &Cluster, index: u32| IpNet::new_assert(nth(cluster.pod_range.v4, index << 8), 24);
    Scenario::new(
        "stale-bridge-address",
        "the server's node joined again, and its bridge kept the old pod range",
    )
    .wiring(Wiring::FLANNEL)
    .edit(move |mut cluster| {
        let old = range(&cluster, 77);
        cluster.nodes[1].block.v4 = old;
        cluster.pods.iter_mut().filter(|pod| pod.node == B).for_each(|pod| pod.address.v4 = nth(old, 8));
        cluster
    })
    .step(move |stage| {
        stage.lab.cluster.nodes[1].block.v4 = range(&stage.lab.cluster, 1);
        stage.lab.sync()?;
        restart_plugin(stage)
    })
    .flow(from(CLIENT).lost("no_route", A).summary_says("cni0").summary_says("<node-b.block>"))
    .doctor_fails(&["unique"])
    .remedy(|stage| {
        // This fails unless the printed command has deleted the old bridge.
        let cluster = &stage.lab.cluster;
        stage.lab.at(B)?.ip(&wiring::own_block(cluster, cluster.find_node(B)?))?;
        stage.lab.remove_pod(WEB)?;
        stage.lab.add_pod(Pod::new("shop/web", B))?;
        stage.serve(WEB, Serve::Tcp, stage.plan.port)
    })
}

/// Docker's bridge on the client's node has the subnet of the server's node.
fn docker_on_the_node_network() -> Scenario {
    Scenario::new("docker-overlaps-the-nodes", "a bridge on one node has the subnet of another node")
        .run(A, "ip link add docker0 up type bridge\nip address add <node-b.gateway>/24 dev docker0")
        .serve(A, Serve::Tcp, 10250)
        .flow(from(B).to(A, 10250).dropped("overlap", A).on_reply().summary_says("docker0").says(OVERLAPS))
        .doctor_fails(&["overlap"])
        .remedy(|_| Ok(()))
}

/// A device that leads into the fabric, which discards what it gets there.
fn add_vpn(stage: &Stage, range: IpNet) -> Result<()> {
    let fabric = stage.lab.at(FABRIC)?;
    stage.run(
        A,
        &format!("ip link add vpn0 arp off up type veth peer name vpn1 netns {}", fabric.path().display()),
    )?;
    stage.run(FABRIC, "ip link set vpn1 up")?;
    stage.run(A, &format!("ip route add {range} dev vpn0"))?;
    stage.lab.at(A)?.settle()
}

pub(super) fn vpn_takes_pods() -> Scenario {
    Scenario::new(
        "vpn-overlaps-the-pods",
        "a VPN's route on the client's node is narrower than the pod range's",
    )
    .step(|stage| {
        let web = IpNet::from(stage.lab.cluster.ip(WEB, stage.plan.family)?);
        add_vpn(stage, IpNet::new(web.addr(), web.prefix_len() - 3)?.trunc())
    })
    .flow(from(CLIENT).lost("overlap", A).summary_says("vpn0").summary_says("<node-b.block>"))
    .doctor_fails(&["overlap"])
    .remedy(|_| Ok(()))
}

fn without_flannel(name: &str, about: &str, nodes: &[&'static str]) -> Scenario {
    let scenario = Scenario::new(name, about)
        .wiring(Wiring::FLANNEL)
        .doctor_fails(&["pod_routes"])
        .remedy(restart_plugin);
    let without = nodes.iter().fold(scenario, |scenario, node| scenario.run(node, "ip link delete <tunnel>"));
    without.flow(from(CLIENT).lost("no_route", A).summary_says("flannel").fix_never_says("Calico|port"))
}

/// flannel can add no route, because the other node is behind a router.
fn host_gw_across_a_router() -> Scenario {
    Scenario::new("host-gw-across-a-router", "flannel has no tunnel, and the nodes are on different subnets")
        .wiring(Wiring { encapsulation: Encapsulation::None, overlay: |_, _, _| Ok(()), ..Wiring::CANAL })
        .flow(
            from(CLIENT)
                .lost("no_route", A)
                .summary_says("host-gw")
                .fix_says("vxlan")
                .fix_never_says("restart"),
        )
        .needs_objects()
        .doctor_fails(&["pod_routes"])
        .remedy(|stage| {
            set_up_tunnels(stage, &Cluster { wiring: Wiring::CANAL, ..stage.lab.cluster.clone() })
        })
}

fn look_alikes() -> Vec<Scenario> {
    let docker = "ip link add docker0 address 02:42:00:00:00:01 up type bridge\nip address add 172.17.0.1/16 dev docker0";
    let healthy = |scenario: Scenario| scenario.flow(from(CLIENT).delivered(B)).doctor_fails(&[]);
    vec![
        healthy(
            with_nat_adapters(
                "same-unused-addresses",
                "every node has the same NAT adapter and Docker bridge",
            )
            .wiring(Wiring::FLANNEL)
            .run(A, docker)
            .run(B, docker),
        ),
        healthy(
            Scenario::new(
                "vpn-around-the-pods",
                "a VPN's route is wider than the pod network, so it takes none of it",
            )
            .step(|stage| {
                add_vpn(stage, IpNet::new(stage.lab.cluster.pod_range[Family::V4].addr(), 8)?.trunc())
            }),
        ),
        Scenario::new(
            "unequal-tunnel-mtu",
            "one node's tunnel has a smaller MTU, which a small request does not notice",
        )
        .run(B, "ip link set <tunnel> mtu 1400")
        .flow(from(CLIENT).delivered(B))
        .doctor_fails(&["pod_routes"]),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    let others = vec![
        nat_adapter_chosen(),
        cloned_tunnel_mac(),
        shared_pod_range(),
        stale_bridge(),
        docker_on_the_node_network(),
        without_flannel(
            "flannel-device-gone",
            "flannel has stopped on the client's node, and its tunnel is gone",
            &[A],
        ),
        without_flannel("flannel-down-everywhere", "no node has flannel's tunnel", &[A, B]),
        host_gw_across_a_router(),
    ];
    [others, vpn_takes_pods().and(&[Ipv6]), look_alikes()].concat()
}
