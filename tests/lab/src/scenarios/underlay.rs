//! The network between the nodes: it drops packets, or large ones, or corrupts them. No node sees it happen.

use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, C, CLIENT, Flow, Scenario, WEB, from};
use crate::wiring::{self, Encapsulation};
use crate::{Client, FABRIC, Pod, Seen, Serve, Wiring};

/// A veth passes a large segment on whole, which would hide any MTU.
const NO_OFFLOAD: &str = "ip link set eth0 gso_max_segs 1";

const OFFLOAD_ON: &str = "ethtool -K <tunnel> tx-checksum-ip-generic on";

fn blocks_tunnel_to(node: &str) -> String {
    format!("<iptables> -A FORWARD -d <{node}> -p udp --dport <tunnel.port> -j DROP")
}

pub(super) fn blocks_tunnel() -> Scenario {
    Scenario::new("underlay-eats-tunnel", "a security group drops the tunnel's port")
        .run(FABRIC, "<iptables> -A FORWARD -p udp --dport <tunnel.port> -j DROP")
        .flow(from(CLIENT).lost("underlay", A).summary_says("<tunnel.port>").summary_says(B).says("offload*"))
}

fn blocked() -> Vec<Scenario> {
    vec![
        Scenario::new("underlay-eats-replies", "it drops the tunnel's port one way only")
            .run(FABRIC, blocks_tunnel_to(A))
            .flow(from(CLIENT).lost("underlay", B).on_reply().summary_says("4789").summary_says(A)),
        Scenario::new("underlay-eats-kubelet-port", "it drops a port between the nodes themselves")
            .serve(B, Serve::Tcp, 10250)
            .run(FABRIC, "<iptables> -A FORWARD -p tcp --dport 10250 -j DROP")
            .flow(from(CLIENT).to(B, 10250).lost("underlay", A).summary_says(B)),
        Scenario::new("one-backend-cut-off", "a Service has two backends, and the path to one is blocked")
            .third_node()
            .edit(|cluster| cluster.pod(Pod::new("shop/web-2", C).label("app", "web")))
            .serve("web-2", Serve::Tcp, 8080)
            .behind_service()
            .run(FABRIC, blocks_tunnel_to(C))
            .flow(from(CLIENT).times(24).sometimes().lost("underlay", A).summary_says(C))
            .prints("of 24"),
        Scenario::new("far-node-not-recorded", "with the trail ending there, nothing is called lost")
            .unrecorded(B)
            .run(FABRIC, blocks_tunnel_to(B))
            .flow(from(CLIENT).unknown(A).summary_says("<node-b>"))
            .core(),
        Scenario::new("far-node-drops-unrecorded", "the fault is on the node that is not recorded")
            .unrecorded(B)
            .run(B, "<iptables> -I FORWARD -j DROP")
            .flow(from(CLIENT).unknown(A).summary_says("<node-b>")),
        Scenario::new("far-node-not-needed", "the answer shows that the request arrived")
            .unrecorded(B)
            .flow(from(CLIENT).delivered(&format!("{B}|"))),
    ]
}

/// No node has a tunnel or another's routes: the fabric knows the pods' ranges, as a cloud's routers may.
fn routed_by_fabric() -> Vec<Scenario> {
    let routed = |name, about| {
        Scenario::new(name, about)
            .wiring(Wiring {
                encapsulation: Encapsulation::None,
                mtu: 1500,
                overlay: |cluster, node, netns| netns.ip(&wiring::own_block(cluster, node)),
                ..Wiring::FLANNEL
            })
            .run(
                FABRIC,
                "ip route add <node-a.block> via <node-a> && ip route add <node-b.block> via <node-b>",
            )
    };
    vec![
        routed("fabric-routes-pods", "the default route is the right one").flow(from(CLIENT).delivered(B)),
        routed("fabric-drops-pods", "it drops the request")
            .run(FABRIC, "<iptables> -A FORWARD -d <web> -j DROP")
            .flow(from(CLIENT).lost("underlay", A).summary_says(B)),
        routed("fabric-drops-pods-replies", "it drops the reply")
            .run(FABRIC, "<iptables> -A FORWARD -s <web> -j DROP")
            .flow(from(CLIENT).lost("underlay", B).on_reply()),
        Scenario::new("far-node-unplugged", "the server's node has no carrier")
            .run(FABRIC, "ip link set <node-b.port> down")
            .flow(from(CLIENT).lost("underlay", A).summary_says("carrier").summary_says("<node-b.nic>")),
    ]
}

/// A small exchange, and then one that needs full-sized packets.
fn small_then_large(flow: Flow) -> Flow {
    flow.talk(|_, client, netns| client.talk(netns, |it| Ok(it.echo(1000).and_then(|()| it.echo(4000))?)))
}

fn mtu() -> Vec<Scenario> {
    let unsegmented = |name, about| Scenario::new(name, about).run(CLIENT, NO_OFFLOAD).run(WEB, NO_OFFLOAD);
    let black_hole = |name, about, node: &str| {
        unsegmented(name, about)
            .run(FABRIC, format!("<iptables> -A FORWARD -d <{node}> -m length --length 1301: -j DROP"))
    };
    // The 1000 bytes that passed: as payload, as a packet and in the tunnel, over IPv4 and IPv6.
    let too_large = |node| {
        small_then_large(from(CLIENT))
            .lost("mtu", node)
            .seeing(Seen::Silence)
            .says("1000|1052|1102|1072|1142")
    };
    let narrow = |name, about| {
        Scenario::new(name, about)
            .run(FABRIC, "ip link set <node-b.port> mtu 1300")
            .run(B, "ip link set <node-b.nic> mtu 1300")
    };
    let others = vec![
        black_hole("mtu-black-hole-for-replies", "large packets pass one way only", A)
            .flow(too_large(B).on_reply()),
        black_hole("mtu-not-reached", "the same network, and only small packets", B)
            .flow(from(CLIENT).delivered(B)),
        narrow(
            "mtu-discovered",
            "a router says that the packet is too large, and the client sends smaller ones",
        )
        .run(B, "ip route replace default via <node-b.gateway> advmss 1460")
        .run(A, "ip link set <node-a.nic> gso_max_segs 1")
        .serve(B, Serve::Tcp, 10250)
        .flow(small_then_large(from(A).to(B, 10250)).delivered(B)),
        narrow("tunnel-packet-fragmented", "a router splits the tunnel's packet, and the far node joins it")
            .run(CLIENT, NO_OFFLOAD)
            .run(WEB, NO_OFFLOAD)
            .flow(small_then_large(from(CLIENT)).delivered(B)),
        Scenario::new("large-datagram", "the client's own kernel fragments it")
            .over_udp()
            .flow(from(CLIENT).client(|to| Client::udp(to).payload([7; 4000])).delivered(B)),
    ];
    let request =
        black_hole("mtu-black-hole", "handshakes pass, and large packets vanish", B).flow(too_large(A));
    [request.core().and(&[Ipv6]), others].concat()
}

fn checksums() -> Vec<Scenario> {
    // Without the wire, a veth trusts any packet whose checksum is left to the hardware, so the fabric finishes them itself.
    let corrupted = |name, about, rule: &str| {
        Scenario::new(name, about)
            .run(FABRIC, "ethtool -K <node-b.port> tx off")
            .run(
                FABRIC,
                "nft 'add table inet nic; add chain inet nic corrupt { type filter hook forward priority 0; }'",
            )
            .run(FABRIC, format!("nft add rule inet nic corrupt oifname <node-b.port> {rule}"))
            .skip_fix()
    };
    let outer = corrupted(
        "bad-tunnel-checksum",
        "the outer UDP checksum is wrong",
        "udp dport 4789 udp checksum set 1",
    )
    .behind_service()
    .run(A, OFFLOAD_ON)
    .flow(from(A).dropped("checksum", B).says("offload*").says(A));
    vec![
        outer.also("ipv6").over_ipv6(),
        outer,
        Scenario::new(
            "tunnel-packet-masqueraded",
            "kube-proxy's mark stays on the VXLAN packet, and NAT breaks its checksum",
        )
        .over_udp()
        .behind_service()
        .wire(|_, usual| Ok(usual))
        .run(A, OFFLOAD_ON)
        .flow(from(A).dropped("checksum", B).says("offload*").says(A))
        .skip_fix(),
        corrupted(
            "bad-tcp-checksum",
            "a segment's own checksum is wrong",
            "tcp dport 10250 tcp checksum set 1",
        )
        .serve(B, Serve::Tcp, 10250)
        .flow(from(A).to(B, 10250).dropped("checksum", B)),
        corrupted(
            "no-tunnel-checksum",
            "the outer checksum is left out, as VXLAN allows",
            "udp dport 4789 udp checksum set 0",
        )
        .flow(from(A).delivered(B)),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [blocks_tunnel().core().and(&[Udp, Ipv6, Service]), blocked(), routed_by_fabric(), mtu(), checksums()]
        .concat()
}
