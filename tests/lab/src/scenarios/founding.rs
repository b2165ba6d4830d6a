//! The five incidents for which podpath was written.

use super::terms::{NO_ANSWER, TUNNEL_ADDRESS};
use crate::scenario::{A, B, Plan, STRANGER, Scenario, from};
use crate::{Cluster, Pod, Protocol, Role, Seen, Serve, Server, Service, policy};

pub const SERVERS: [&str; 3] = ["server-1", "server-2", "server-3"];
/// The pod, on the first server.
pub const METRICS: &str = "rke2-metrics-server";
/// Both the kubelet's and metrics-server's.
pub const PORT: u16 = 10250;

/// Three RKE2 servers with the CIS profile's policies.
pub fn rke2(cluster: Cluster) -> Cluster {
    let name = format!("kube-system/{METRICS}");
    let pod = Pod::new(&name, SERVERS[0]).port("https", Protocol::Tcp, PORT);
    let cluster = SERVERS.into_iter().fold(cluster, Cluster::node).pod(pod);
    cluster.service(Service::new(&name, Protocol::Tcp, 443, PORT)).policies(policy::cis())
}

fn on_rke2(name: &str, about: &str) -> Scenario {
    let with_stranger = |cluster, _: &Plan| rke2(cluster).pod(Pod::new("other/stranger", SERVERS[1]));
    Scenario::new(name, about).cluster(with_stranger).serve(METRICS, Serve::Tcp, PORT)
}

fn metrics_server(name: &str, about: &str, target: &'static str, port: u16) -> Scenario {
    let [own, others @ ..] = SERVERS;
    let blocked = |server| {
        from(server)
            .to(target, port)
            .dropped("network_policy", own)
            .policies(&["kube-system/default-network-policy"])
            .rule("<backend>", "filter", "cali-tw-<rke2-metrics-server.veth>")
            .rule_says("Drop if no policies passed packet")
            .rule_in_place()
            .says(&format!("<{server}.tunnel>"))
            .says(TUNNEL_ADDRESS)
            .says("CIS")
    };
    on_rke2(name, about)
        .flow(blocked(others[0]).via(&["server-2", "server-1"]))
        .flow(blocked(others[1]).via(&["server-3", "server-1"]))
        .flow(from(own).to(target, port).delivered(own))
        .still_drops(from(STRANGER).to(METRICS, PORT).seeing(Seen::Timeout))
}

fn api_server(name: &str, about: &str, serve: Serve) -> Scenario {
    Scenario::new(name, about).serve(B, serve, 6443)
}

pub(super) fn all() -> Vec<Scenario> {
    let after_tls = |place, target| {
        from(place)
            .to(target, 6443)
            .talk(|_, client, netns| client.talk(netns, |it| Ok(it.echo(500).and_then(|()| it.echo(90))?)))
            .unanswered(B)
            .seeing(Seen::Silence)
            .says(NO_ANSWER)
    };
    vec![
        metrics_server("metrics-server", "under the CIS profile it answers only its own node", METRICS, PORT)
            .trace("--to <rke2-metrics-server>:10250")
            .core(),
        metrics_server(
            "metrics-server-service",
            "the same, called by its Service",
            "svc/rke2-metrics-server",
            443,
        )
        .trace(""),
        SERVERS.into_iter().fold(
            on_rke2("metrics-server-fixed", "with RKE2's own fix it answers every node")
                .edit(|cluster| cluster.policies([policy::cis_metrics_server()])),
            |scenario, server| scenario.flow(from(server).to(METRICS, PORT).delivered(SERVERS[0])),
        ),
        SERVERS.into_iter().fold(
            on_rke2("metrics-from-kubelets", "metrics-server scrapes every kubelet").trace(""),
            |scenario, server| {
                scenario
                    .serve(server, Serve::Tcp, PORT)
                    .flow(from(METRICS).to(server, PORT).delivered(server))
            },
        ),
        Scenario::new(
            "etcd-wrong-address",
            "the second etcd has the first one's address in its config and probes",
        )
        .serve(A, Serve::Tcp, 2381)
        .step(|stage| {
            stage.hold(Server::start(stage.lab.at(B)?, Serve::Tcp, ([127, 0, 0, 1], 2381).into())?);
            Ok(())
        })
        .flow(from(A).to(B, 2381).refused("no_listener", B).says("127.0.0.1"))
        .flow(from(B).to(A, 2381).delivered(A).summary_says(A).via(&[B, A]))
        .core(),
        api_server("api-server-hangs", "it accepts and never replies, also over loopback", Serve::Mute)
            .flow(from(A).to(B, 6443).unanswered(B))
            .flow(from(B).to("127.0.0.1", 6443).unanswered(B))
            .core(),
        api_server(
            "api-server-hangs-after-tls",
            "it goes silent after its greeting",
            Serve::MuteAfterGreeting,
        )
        .flow(after_tls(A, B))
        .flow(after_tls(B, "127.0.0.1")),
        Scenario::new("node-never-set-up", "hostname and node name differ, so Calico gives a node no tunnel")
            .cluster(|cluster, _| cluster.machine(A, Role::NotSetUp).node(B).pod(Pod::new("shop/web", B)))
            .web(Some(Serve::Tcp))
            .flow(from(A).lost("no_route", A).summary_says(A)),
        Scenario::new(
            "kubelet-cannot-register",
            "its certificate is wrong, and its path to the API server is healthy",
        )
        .cluster(|cluster, _| cluster.machine(A, Role::Outsider).node(B))
        .serve(B, Serve::Tcp, 6443)
        .flow(from(A).to(B, 6443).delivered(B).via(&[A, B])),
    ]
}
