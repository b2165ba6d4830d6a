//! Routes, and the kernel's checks around them: forwarding, the reverse path, the TTL and neighbours.

use anyhow::Result;

use super::terms::{GONE, OVERLAPS, UNENCAPSULATED};
use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, C, CLIENT, Scenario, Stage, from};
use crate::{Client, FABRIC, Pod, Role, Seen, Serve, Wiring};

/// B's address on its second NIC.
pub(super) const SECOND_ADDRESS: &str = "192.168.77.10";

/// Gives B a second link to the fabric. Its default route stays on the first.
pub(super) fn second_nic(stage: &mut Stage) -> Result<()> {
    let (fabric, node) = (stage.lab.at(FABRIC)?, stage.lab.at(B)?);
    let far = node.path();
    fabric.ip(&format!(
        "link add second index 9000 type veth peer name eth1 netns {}
        address add 192.168.77.1/24 dev second\nlink set second up\n",
        far.display()
    ))?;
    node.ip(&format!("address add {SECOND_ADDRESS}/24 dev eth1\nlink set eth1 up\n"))?;
    fabric.settle().and_then(|()| node.settle())
}

/// The kernel gives up on a neighbour after three tries, which would take three seconds.
fn quick_to_give_up(scenario: Scenario) -> Scenario {
    scenario.step(|stage| {
        let family = stage.plan.family.pick("ipv4", "ipv6");
        stage.run(A, &format!("sysctl net.{family}.neigh.<node-a.nic>.retrans_time_ms=100")).map(drop)
    })
}

pub(super) fn forwarding_off() -> Scenario {
    Scenario::new("forwarding-off", "a network manager has reset the sysctl on the server's node")
        .run(B, "sysctl <forwarding>=0")
        .flow(from(CLIENT).dropped("forwarding_disabled", B).fix_says("forward*").fix_on(B))
}

pub(super) fn blackhole() -> Scenario {
    Scenario::new("blackhole-route", "a stray blackhole route on the client's node covers the server")
        .run(A, "ip route add blackhole <web>")
        .flow(from(CLIENT).dropped("no_route", A).says("blackhole"))
}

fn routes() -> Vec<Scenario> {
    let vanished =
        Scenario::new("pod-route-missing", "the pod's own route is gone, and its block's blackhole remains")
            .run(B, "ip route delete <web>")
            .flow(from(CLIENT).dropped("no_route", B));
    let tunnel_down = Scenario::new("tunnel-down", "the tunnel is down, and the default route remains")
        .run(A, "ip link set <tunnel> down")
        .flow(from(CLIENT).lost("no_route", A).says("default route"));
    let no_way_back =
        Scenario::new("no-route-back", "the server's node lacks the route to the client's block")
            .run(B, "ip route delete <node-a.block>")
            .flow(from(CLIENT).lost("no_route", B).on_reply().fix_on(B));
    let beside = |name, about| {
        Scenario::new(name, about)
            .cluster(|cluster, _| {
                cluster.node(A).node(B).machine(C, Role::Outsider).pod(Pod::new("shop/client", A))
            })
            .serve(C, Serve::Tcp, 5432)
    };
    let mut overlap =
        beside("pool-contains-nodes", "so a pod's packet to a host beside them is not masqueraded")
            .flow(from(CLIENT).to(C, 5432).failed("no_route").on_reply().says(OVERLAPS));
    overlap.plan.empty.node_range = overlap.plan.empty.pod_range;
    let others = vec![
        Scenario::new("unreachable-route", "an unreachable route rejects the packet")
            .run(A, "ip route add unreachable <web>")
            .flow(from(CLIENT).refused("no_route", A).seeing(Seen::Unreachable)),
        Scenario::new("no-route-at-all", "the client's node has no route to the block, and no default")
            .run(A, "ip route delete <node-b.block> && ip route delete default && ip route add 169.254.1.1 dev <node-a.nic>")
            .flow(from(CLIENT).refused("no_route", A).seeing(Seen::Unreachable)),
        Scenario::new("policy-routing-blackhole", "a routing rule sends the client's packets to another table")
            .run(A, "ip route add blackhole <web> table 100 && ip rule add from <client> lookup 100")
            .flow(from(CLIENT).dropped("no_route", A).says("100")),
        Scenario::new("pod-routed-away", "neither the pod's route nor its block's blackhole is left")
            .run(B, "ip route delete <web> && ip route delete <node-b.block>")
            .flow(from(CLIENT).lost("no_route", B).says("default").fix_on(B)),
        Scenario::new("pod-gone-and-routed-away", "its node has no blackhole for the block, as under Canal")
            .run(B, "ip link delete <web.veth> && ip route delete <node-b.block>")
            .flow(from(CLIENT).lost("no_route", B).says(GONE)),
        Scenario::new("no-route-after-dnat", "a node's own packet is routed again once it has its backend's address")
            .behind_service()
            .run(A, "ip route add blackhole <web>")
            .flow(from(A).dropped("no_route", A).says("blackhole").fix_on(A)),
        Scenario::new("route-by-wrong-node", "with no tunnel, the block is routed to a node that is not recorded")
            .wiring(Wiring::DIRECT)
            .third_node()
            .unrecorded(C)
            .run(C, "sysctl <forwarding>=0")
            .run(A, "ip route replace <node-b.block> via <node-c>")
            .flow(from(CLIENT).lost("no_route", A).says("<node-c>").fix_on(A)),
        Scenario::new("no-pod-routes-on-any-node", "with no tunnel, neither node has learned the other's block")
            .wiring(Wiring::DIRECT)
            .run(A, "ip route delete <node-b.block>")
            .run(B, "ip route delete <node-a.block>")
            .flow(from(CLIENT).lost("no_route", A)),
        overlap,
        beside("pool-apart-from-nodes", "the packet is masqueraded, and the reply comes back")
            .flow(from(CLIENT).to(C, 5432).delivered(C).via(&[A, C])),
    ];
    [
        blackhole().and(&[Service]),
        vanished.and(&[Ipv6]),
        tunnel_down.core().and(&[Udp, Ipv6]),
        no_way_back.and(&[Service]),
        others,
    ]
    .concat()
}

fn reverse_path() -> Vec<Scenario> {
    let two_nics = |name, about, mode| {
        Scenario::new(name, about)
            .step(second_nic)
            .serve(B, Serve::Tcp, 10250)
            .run(B, format!("sysctl net.ipv4.conf.all.rp_filter={mode}"))
    };
    let to_second = || from(A).to(SECOND_ADDRESS, 10250);
    let stray =
        Scenario::new("rp-filter-stray-route", "a stray return route: a looser check would not fix it")
            .run(B, "sysctl net.ipv4.conf.all.rp_filter=1 && ip route add <client> via <node-b.gateway>")
            .flow(
                from(CLIENT)
                    .dropped("rp_filter", B)
                    .says("<tunnel>")
                    .says("<node-b.nic>")
                    .fix_says("route")
                    .fix_on(B),
            );
    let others = vec![
        two_nics("rp-filter", "strict, and the return route uses the other NIC", 1)
            .flow(
                to_second()
                    .dropped("rp_filter", B)
                    .says("eth1")
                    .says("<node-b.nic>")
                    .says("default")
                    .fix_on(B),
            )
            .core(),
        Scenario::new(
            "rp-filter-bare-pod",
            "the other node leaves the tunnel out, and this one's route is right",
        )
        .run(A, "sysctl net.ipv4.conf.all.rp_filter=1")
        .run(B, "ip route replace <node-a.block> via <node-b.gateway>")
        .run(FABRIC, "ip route add <node-a.block> via <node-a>")
        .flow(
            from(CLIENT).dropped("rp_filter", A).on_reply().says(UNENCAPSULATED).lacks("/verdict/fix_node"),
        ),
        two_nics("rp-filter-loose", "the same path passes the loose check", 2).flow(to_second().delivered(B)),
    ];
    [others, stray.and(&[Udp])].concat()
}

fn ttl() -> Vec<Scenario> {
    let expired =
        Scenario::new("ttl-expires", "the packet may pass one router, and the second node is the second")
            .flow(
                from(CLIENT).client(|to| Client::tcp(to).ttl(2)).refused("ttl", B).seeing(Seen::Unreachable),
            );
    let others = vec![
        Scenario::new("ttl-just-enough", "it arrives with a TTL of 1")
            .flow(from(CLIENT).client(|to| Client::tcp(to).ttl(3)).delivered(B)),
        Scenario::new("routing-loop", "each node routes the pod's address to the other")
            .run(B, "ip route replace <web> via <node-a.tunnel> dev <tunnel> onlink")
            .flow(
                from(CLIENT).client(|to| Client::udp(to).ttl(7)).refused("ttl", A).seeing(Seen::Unreachable),
            ),
    ];
    [expired.and(&[Ipv6]), others].concat()
}

fn neighbours() -> Vec<Scenario> {
    let peer = |name, about| quick_to_give_up(Scenario::new(name, about).wiring(Wiring::DIRECT));
    let unresolved = || from(CLIENT).refused("neighbour", A).seeing(Seen::Unreachable).says("<node-b>");
    vec![
        Scenario::new("stale-neighbour", "the node has another MAC address for the pod than the pod has")
            .run(B, "ip neighbour replace <web> lladdr 02:00:00:00:09:09 dev <web.veth>")
            .flow(from(CLIENT).dropped("neighbour", B).says("02:00:00:00:09:09").fix_on(B)),
        peer("peer-ignores-arp", "the next hop never answers")
            .run(B, "ip link set <node-b.nic> arp off")
            .flow(unresolved()),
        peer("peer-ignores-ndp", "the same over IPv6")
            .over_ipv6()
            .run(B, "ip -6 address flush dev <node-b.nic> scope global")
            .flow(unresolved()),
        quick_to_give_up(Scenario::new("gateway-ignores-arp", "the tunnel's packet has no next hop"))
            .run(FABRIC, "ip link set <node-a.port> arp off")
            .flow(from(CLIENT).dropped("neighbour", A).says("<node-a.gateway>")),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    let midway = |name, about, node| {
        Scenario::new(name, about)
            .flow(from(CLIENT).delivered(B))
            .run(node, "sysctl <forwarding>=0")
            .flow(from(CLIENT).dropped("forwarding_disabled", node).says("ip_forward").fix_on(node))
    };
    let forwarding = vec![
        midway("forwarding-off-midway", "it is reset while the trace runs", B),
        midway("forwarding-off-at-client", "it is reset on the client's node", A),
        Scenario::new("forwarding-off-on-device", "it is off for the tunnel alone")
            .run(B, "sysctl net/ipv4/conf/<tunnel>/forwarding=0")
            .flow(from(CLIENT).dropped("forwarding_disabled", B).says("<tunnel>").fix_on(B)),
        Scenario::new("forwarding-not-needed", "it is off, and the flow is for the node itself")
            .serve(B, Serve::Tcp, 10250)
            .run(B, "sysctl <forwarding>=0")
            .flow(from(CLIENT).to(B, 10250).delivered(B)),
    ];
    [routes(), forwarding_off().core().and(&[Udp, Ipv6]), forwarding, reverse_path(), ttl(), neighbours()]
        .concat()
}
