//! The network is healthy, and the fault is at the far end; and drops that fit no cause.

use crate::scenario::Variant::{Ipv6, Service as Behind, Udp};
use crate::scenario::{A, B, CLIENT, Scenario, WEB, from};
use crate::{Backend, Client, Proxy, Seen, Serve, Server, Service};

/// A classic BPF program that returns TC_ACT_SHOT.
const SHOOT: &str = "protocol ip bpf da bytecode '1,6 0 0 2'";

pub(super) fn no_listener() -> Scenario {
    Scenario::new("no-listener", "nothing listens on the port")
        .web(None)
        .flow(from(CLIENT).refused("no_listener", B))
}

fn without_endpoints(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).behind_service().node_port(30080).edit(|mut cluster| {
        cluster.services = cluster.services.into_iter().map(|it| it.selecting("app", "typo")).collect();
        cluster
    })
}

pub(super) fn no_endpoints() -> Scenario {
    without_endpoints("no-endpoints", "the Service's selector matches no pod")
        .flow(from(CLIENT).refused("no_endpoints", A).summary_says("shop/web"))
}

fn endpoints() -> Vec<Scenario> {
    vec![
        no_endpoints().also("nftables").backend(Backend::Nftables).proxy(Proxy::Nftables),
        without_endpoints("no-endpoints-from-host", "the client is on the host network")
            .flow(from(A).refused("no_endpoints", A).summary_says("shop/web"))
            .flow(from(A).to(B, 30080).refused("no_endpoints", B).summary_says("shop/web")),
        without_endpoints("no-endpoints-from-host-udp", "the refusal is recorded before the drop")
            .over_udp()
            .flow(from(A).refused("no_endpoints", A).seeing(Seen::Denied)),
        Scenario::new("no-endpoints-next-door", "another Service has none")
            .edit(|cluster| cluster.service(Service::new("shop/empty", crate::Protocol::Tcp, 80, 80)))
            .behind_service()
            .flow(from(CLIENT).delivered(B)),
    ]
}

fn listeners() -> Vec<Scenario> {
    let overflow =
        Scenario::new("accept-queue-full", "the server does not accept, and the kernel ignores the SYN")
            .web(Some(Serve::Overflowing))
            .flow(from(CLIENT).dropped("listen_overflow", B));
    let mute = Scenario::new("mute-server", "the pod takes the request and never answers")
        .web(Some(Serve::Mute))
        .flow(from(CLIENT).unanswered(B));
    let dns = |name, about, serve| {
        Scenario::new(name, about).over_udp().ports(53, 53).behind_service().web(Some(serve))
    };
    let others = vec![
        Scenario::new("listens-on-loopback", "the pod's server is bound to 127.0.0.1")
            .web(None)
            .step(|stage| {
                stage.hold(Server::start(
                    stage.lab.at(WEB)?,
                    Serve::Tcp,
                    ([127, 0, 0, 1], stage.plan.port).into(),
                )?);
                Ok(())
            })
            .flow(from(CLIENT).refused("no_listener", B).says("127.0.0.1")),
        Scenario::new("listens-on-udp", "the client and the server differ in their protocol")
            .serve(WEB, Serve::Udp, 5353)
            .flow(from(CLIENT).to(WEB, 5353).refused("no_listener", B).says("UDP")),
        Scenario::new("burst-of-connections", "many at once, and the queue has room")
            .flow(from(CLIENT).times(32).delivered(B)),
        Scenario::new("slow-server", "the answer takes more than a second")
            .web(Some(Serve::Slow))
            .flow(from(CLIENT).delivered(B).at_least("/timing/server_ms", 1400.0)),
        dns("dns-unanswered", "the query arrives, and no answer leaves", Serve::Sink)
            .flow(from(CLIENT).client(Client::dns).unanswered(B).seeing(Seen::Timeout)),
        dns("dns-answered", "a query and its answer", Serve::Dns)
            .flow(from(CLIENT).client(Client::dns).delivered(B)),
    ];
    [overflow.core().and(&[Ipv6, Behind]), mute.and(&[Behind]), others].concat()
}

fn other() -> Vec<Scenario> {
    let filtered = |name, about, node, filter: &str| {
        Scenario::new(name, about)
            .needs(
                "tc's BPF classifier",
                &format!("tc qdisc add dev lo clsact && tc filter add dev lo ingress {SHOOT}"),
            )
            .run(node, format!("tc qdisc add dev <tunnel> clsact && tc filter add dev <tunnel> {filter}"))
    };
    let by_tc = |node| from(CLIENT).dropped("other", node).says("tc").lacks("/verdict/rule");
    vec![
        filtered(
            "tc-ingress-drop",
            "a program on a device drops the packet, as an eBPF dataplane does",
            B,
            &format!("ingress {SHOOT}"),
        )
        .flow(by_tc(B)),
        filtered("tc-egress-drop", "the same on the way out", A, &format!("egress {SHOOT}")).flow(by_tc(A)),
        filtered(
            "tc-passes",
            "the program lets it through",
            B,
            "ingress protocol ip bpf da bytecode '1,6 0 0 0'",
        )
        .flow(from(CLIENT).delivered(B)),
    ]
}

pub(super) fn all() -> Vec<Scenario> {
    [
        no_listener().and(&[Udp, Ipv6, Behind]),
        no_endpoints().core().and(&[Udp, Ipv6]),
        endpoints(),
        listeners(),
        other(),
    ]
    .concat()
}
