//! Ordinary traffic, which frees packets, resets and retransmits too. None of it is a fault.

use std::io::Read;
use std::net::Shutdown;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::TcpKeepalive;

use super::terms::RETRANSMITTED;
use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, C, CLIENT, Flow, Scenario, WEB, from};
use crate::{Client, Connection, FABRIC, Pod, Seen, Serve, long_timeout};

/// Longer than podpath waits for an answer, and than the first keep-alive takes.
const PAUSE: Duration = Duration::from_millis(1500);

type Talk = fn(&Connection) -> Result<()>;

const CONVERSATIONS: [(&str, &str, Talk); 6] = [
    ("bulk-transfer", "8 MiB each way, in offloaded segments", |it| Ok(it.echo(8 << 20)?)),
    ("keep-alives", "probes that repeat an old sequence number", |it| {
        it.socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(1)))?;
        idle(it)
    }),
    ("idle-connection", "nothing is sent for a while", idle),
    ("half-close", "the client closes its side, and reads on", |it| {
        it.socket.send(b"all there is")?;
        it.socket.shutdown(Shutdown::Write)?;
        ensure!((&it.socket).read_to_end(&mut Vec::new())? > 0, "no answer came after the close");
        Ok(())
    }),
    ("reset-at-the-end", "the client aborts once it has its answer", |it| {
        it.echo(100)?;
        Ok(it.socket.set_linger(Some(Duration::ZERO))?)
    }),
    ("connect-and-close", "a TCP health probe sends no data", |_| Ok(())),
];

fn idle(connection: &Connection) -> Result<()> {
    connection.echo(100)?;
    std::thread::sleep(PAUSE);
    Ok(connection.echo(100)?)
}

fn talking(flow: Flow, talk: Talk) -> Flow {
    flow.talk(move |_, client, netns| client.talk(netns, talk)).delivered(B)
}

/// With no selector, so that whatever else the pods and nodes send is judged too.
fn healthy(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about).trace("")
}

pub(super) fn pod_to_pod() -> Scenario {
    healthy("pod-to-pod", "a request and its answer, across two nodes")
        .flow(from(CLIENT).delivered(B).via(&[A, B]))
}

fn paths() -> Vec<Scenario> {
    let ping = healthy("ping", "an echo request and its reply")
        .flow(from(CLIENT).client(|to| Client::ping(to.ip())).to(WEB, 0).delivered(B));
    let from_host = healthy("host-to-service", "translated, masqueraded to a random port, and tunnelled")
        .behind_service()
        .flow(from(A).times(4).delivered(B).via(&[A, B]));
    let others = vec![
        Scenario::new(
            "nat-between-nodes",
            "a router masquerades, so the two nodes see no address pair in common",
        )
        .without_wire()
        .serve(B, Serve::Tcp, 10250)
        .run(FABRIC, "<iptables> -t nat -A POSTROUTING -p tcp -j MASQUERADE --random")
        .flow(from(A).to(B, 10250).delivered(B).via(&[A, B])),
        Scenario::new("node-port", "it enters at one node, and is served on another")
            .third_node()
            .node_port(30080)
            .flow(from(C).to(A, 30080).delivered(B).via(&[C, A, B])),
        healthy("one-node", "from a pod beside the server, from its host, and from itself by its Service")
            .edit(|cluster| cluster.pod(Pod::new("shop/neighbour", B)))
            .flow(from("neighbour").delivered(B).via(&[B]))
            .flow(from(B).delivered(B))
            .flow(from(WEB).to("svc/web", 80).delivered(B)),
    ];
    [
        pod_to_pod().core().and(&[Udp, Ipv6, Service]),
        from_host.core().and(&[Udp, Ipv6]),
        ping.and(&[Ipv6]),
        others,
    ]
    .concat()
}

fn edges_of_the_trace() -> Vec<Scenario> {
    let old = healthy("older-than-the-trace", "no handshake is recorded")
        .step(|stage| {
            let connection = Connection::new(
                from(CLIENT).build_client(stage)?.connect(stage.lab.at(CLIENT)?)?,
                long_timeout(),
            )?;
            connection.echo(100)?;
            stage.hold(connection);
            Ok(())
        })
        .flow(
            from(CLIENT)
                .talk(|stage, _, _| {
                    stage.take::<Connection>().context("no connection")?.talk(|it| Ok(it.echo(100)?))
                })
                .delivered(B),
        );
    let left_open = from(CLIENT).talk(|_, client, netns| {
        let connection = Connection::new(client.connect(netns)?, long_timeout())?;
        let attempt = connection.talk(|it| Ok(it.echo(100)?))?;
        // The stream goes on until the lab is taken down.
        std::thread::spawn(move || {
            while connection.echo(20_000).is_ok() {
                std::thread::sleep(Duration::from_millis(2))
            }
        });
        Ok(attempt)
    });
    let cut =
        healthy("cut-by-the-end", "the traces end in the middle of a stream").flow(left_open.delivered(B));
    [old.and(&[Service]), vec![cut]].concat()
}

fn one_packet_lost(name: &str, about: &str, towards: &str, nth: u32) -> Scenario {
    let once = format!("-m statistic --mode nth --every 1000000 --packet {nth}");
    healthy(name, about)
        .run(FABRIC, format!("<iptables> -A FORWARD -o <{towards}.port> -p udp {once} -j DROP"))
        .flow(from(CLIENT).delivered(B).says(RETRANSMITTED))
}

/// Every kind of conversation at once, round after round.
pub fn mixed(rounds: usize) -> Scenario {
    let round = |scenario: Scenario, _| {
        let talks = CONVERSATIONS
            .iter()
            .flat_map(|&(.., talk)| [talking(from(CLIENT), talk), talking(from(A).to("svc/web", 80), talk)]);
        let datagrams = [
            from(CLIENT).client(Client::dns).to(WEB, 53).delivered(B),
            from(CLIENT).client(Client::one_way).to(WEB, 8125).delivered(B).seeing(Seen::Sent),
        ];
        // A step between the rounds keeps them from running all at once.
        talks.chain(datagrams).fold(scenario, Scenario::flow).step(|_| Ok(()))
    };
    let scenario = healthy("mixed-traffic", "all of these at once").serve(WEB, Serve::Dns, 53).serve(
        WEB,
        Serve::Sink,
        8125,
    );
    (0..rounds).fold(scenario, round)
}

pub(super) fn all() -> Vec<Scenario> {
    let conversations =
        CONVERSATIONS.map(|(name, about, talk)| healthy(name, about).flow(talking(from(CLIENT), talk)));
    let others = vec![
        healthy("one-way-udp", "datagrams that need no answer")
            .over_udp()
            .web(Some(Serve::Sink))
            .flow(from(CLIENT).client(Client::one_way).delivered(B).seeing(Seen::Sent)),
        one_packet_lost("syn-retransmitted", "the first SYN is lost, and the second gets through", B, 0),
        one_packet_lost("syn-ack-retransmitted", "the first SYN-ACK is lost", A, 0),
        one_packet_lost("data-retransmitted", "the request is lost once", B, 2),
        mixed(1).core(),
    ];
    [paths(), conversations.into(), edges_of_the_trace(), others].concat()
}
