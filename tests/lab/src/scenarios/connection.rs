//! Connections that start well and then break, and answers that arrive only in part or very late.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;

use super::terms::{IDLE, KEEP_ALIVE};
use crate::scenario::Variant::{Ipv6, Service};
use crate::scenario::{A, B, C, CLIENT, Flow, Scenario, Stage, WEB, from};
use crate::timeouts::short_timeout;
use crate::wire::{Conditions, Middlebox, Toward};
use crate::{Client, FABRIC, Seen, Serve};

/// Longer than the middlebox remembers a connection.
fn idle_time() -> Duration {
    2 * short_timeout()
}

/// One request that must be answered, then `between`, and then another request.
fn two_requests(flow: Flow, between: fn(&Stage) -> Result<()>) -> Flow {
    flow.talk(move |stage, client, netns| {
        client.talk(netns, |connection| {
            // Not as an `io::Error`, which would count as what the client saw.
            connection.echo(100).map_err(|error| anyhow::anyhow!("the first request failed: {error}"))?;
            between(stage)?;
            Ok(connection.echo(100)?)
        })
    })
}

fn stay_idle(_: &Stage) -> Result<()> {
    std::thread::sleep(idle_time());
    Ok(())
}

fn behind(name: &str, about: &str, middlebox: Middlebox) -> Scenario {
    Scenario::new(name, about).step(move |stage| {
        stage.lab.wire()?.set_middlebox(Some(middlebox));
        Ok(())
    })
}

fn reset(flow: Flow, cause: &'static str) -> Flow {
    flow.failed(cause).has("/verdict/outcome", "refused").seeing(Seen::Reset).says("reset*")
}

fn reset_after_idling(flow: Flow) -> Flow {
    reset(flow, "middlebox").says(IDLE).says(B).fix_says(KEEP_ALIVE)
}

pub(super) fn middlebox_resets_idle() -> Scenario {
    behind(
        "middlebox-resets-an-idle-connection",
        "a firewall between the nodes forgets a connection, and resets its next request",
        Middlebox::ResetsIdle(short_timeout(), Toward::Client),
    )
    .flow(reset_after_idling(two_requests(from(CLIENT), stay_idle)))
}

pub(super) fn middlebox_forgets() -> Scenario {
    let request = two_requests(from(CLIENT), stay_idle).lost("middlebox", A).seeing(Seen::Silence);
    behind(
        "middlebox-forgets-in-silence",
        "it forgets the connection, and drops its next request",
        Middlebox::ForgetsIdle(short_timeout()),
    )
    .flow(request.says(IDLE).fix_says(KEEP_ALIVE).fix_never_says("<tunnel.port>"))
}

pub(super) fn middlebox_resets_first() -> Scenario {
    behind(
        "middlebox-resets-the-first-request",
        "it lets the handshake pass, and resets the first data",
        Middlebox::ResetsFirstData(Toward::Client),
    )
    .flow(reset(from(CLIENT), "middlebox").says(B))
}

fn middleboxes() -> Vec<Scenario> {
    let forget = |stage: &Stage| stay_idle(stage).and_then(|()| stage.run(FABRIC, "conntrack -F").map(drop));
    let others = vec![
        Scenario::new(
            "balancer-forgets-an-idle-connection",
            "a load balancer forgets its translation, and its own address resets the next request",
        )
        .without_wire()
        .serve(B, Serve::Tcp, 443)
        .run(FABRIC, "ip address add 192.168.9.9/32 dev lo")
        .run(FABRIC, "<iptables> -t nat -A PREROUTING -d 192.168.9.9 -p tcp --syn -j DNAT --to <node-b>")
        .flow(reset_after_idling(two_requests(from(A).to("192.168.9.9", 443), forget))),
        behind(
            "middlebox-resets-both-ends",
            "each end gets a reset that the other did not send",
            Middlebox::ResetsFirstData(Toward::Both),
        )
        .serve(B, Serve::Tcp, 443)
        .flow(reset(from(CLIENT), "middlebox"))
        .flow(reset(from(A).to(B, 443), "middlebox")),
        behind(
            "middlebox-remembers",
            "the connection is idle for less time than the firewall allows",
            Middlebox::ResetsIdle(20 * idle_time(), Toward::Both),
        )
        .flow(two_requests(from(CLIENT), stay_idle).delivered(B)),
    ];
    [
        middlebox_resets_idle().and(&[Service]),
        middlebox_forgets().and(&[Ipv6]),
        middlebox_resets_first().core().and(&[Ipv6, Service]),
        others,
    ]
    .concat()
}

pub(super) fn server_resets_first() -> Scenario {
    // The kernel resets a connection that is closed with data unread.
    Scenario::new("server-resets-the-first-request", "the server accepts, and closes without reading")
        .web(None)
        .serve_streams(WEB, None, |stream| stream.peek(&mut [0]).map(drop))
        .flow(reset(from(CLIENT), "application").on(B))
}

fn virtual_address() -> Vec<Scenario> {
    let held_by = |name, about, nodes: &[&'static str]| {
        let hold = |scenario: Scenario, &node: &&'static str| {
            scenario
                .serve(node, Serve::Tcp, 6443)
                .run(node, format!("ip address add 192.168.9.9/32 dev <{node}.nic>"))
        };
        let scenario = Scenario::new(name, about).third_node();
        nodes.iter().fold(scenario, hold).run(FABRIC, "ip route add 192.168.9.9 via <node-b>")
    };
    let client = || from(A).to("192.168.9.9", 6443);
    let move_to_c = |stage: &Stage| stage.run(FABRIC, "ip route replace 192.168.9.9 via <node-c>").map(drop);
    vec![
        held_by("two-nodes-hold-the-virtual-address", "an open connection moves to the second one", &[B, C])
            .flow(reset(two_requests(client(), move_to_c), "duplicate_address").says(B).says(C))
            .skip_fix(),
        held_by("one-node-holds-the-virtual-address", "the connection stays there", &[B])
            .flow(two_requests(client(), |_| Ok(())).delivered(B)),
    ]
}

/// The query with the bit of a response, and 3000 bytes more.
fn large_answer(query: &[u8]) -> Option<Vec<u8>> {
    let mut answer = [query, &[0; 3000]].concat();
    answer[2] |= 0x80;
    Some(answer)
}

fn large_answers(name: &str, about: &str, server: &'static str) -> Scenario {
    Scenario::new(name, about).over_udp().ports(53, 53).web(None).serve_datagrams(server, large_answer)
}

fn fragments_lost(name: &str, about: &str, server: &'static str, query: Flow) -> Scenario {
    large_answers(name, about, server)
        .wire(|_, usual: Conditions| Ok(usual.drop_if(|packet| packet.inner.later_fragment)))
        .flow(query.client(Client::dns).lost("underlay", B).on_reply().says("fragment*"))
}

pub(super) fn later_fragments_lost() -> Scenario {
    fragments_lost(
        "later-fragments-are-lost",
        "only a DNS answer's first fragment arrives",
        WEB,
        from(CLIENT),
    )
}

fn fragments() -> Vec<Scenario> {
    let between_hosts = fragments_lost(
        "later-fragments-are-lost-between-hosts",
        "the same, with no tunnel",
        B,
        from(A).to(B, 53),
    );
    let healthy = large_answers("all-fragments-arrive", "a DNS answer in three fragments", WEB)
        .flow(from(CLIENT).client(Client::dns).delivered(B));
    [later_fragments_lost().and(&[Ipv6, Service]), between_hosts.and(&[]), healthy.and(&[Ipv6])].concat()
}

/// The fabric's rule sees a packet as the sender's NIC would get it, before the wire segments it.
fn offload() -> Scenario {
    let upload = from(CLIENT).talk(|stage, client, netns| {
        let attempt = client.talk(netns, |connection| Ok(connection.echo(60_000)?))?;
        let rule = stage.run(FABRIC, "<iptables> -S FORWARD -v")?;
        anyhow::ensure!(!rule.contains("-c 0 0 -j DROP"), "the client's node sent no unsegmented packet");
        Ok(attempt)
    });
    Scenario::new("tunnel-offload-makes-it-crawl", "every packet that is left to the NIC to segment is lost")
        .run(FABRIC, "<iptables> -A FORWARD -i <node-a.port> -m length --length 1501: -j DROP")
        .flow(upload.delivered(B).degraded_says("offload*").at_least("/timing/retransmissions", 2.0))
}

/// The sizes of a TLS handshake: the client's hello, the server's answer with its certificate, and an alert.
const CLIENT_HELLO: usize = 517;
const SERVER_HELLO: usize = 1412;
const ALERT: usize = 7;

fn tls_server(mut stream: TcpStream) -> io::Result<()> {
    stream.read_exact(&mut [0; CLIENT_HELLO])?;
    stream.write_all(&[0x16; SERVER_HELLO])?;
    stream.read_to_end(&mut Vec::new()).map(drop)
}

fn tls_hang_up() -> Scenario {
    let client = from(CLIENT).to(B, 10250).talk(|_, client, netns| {
        client.talk(netns, |connection| {
            let mut socket = &connection.socket;
            socket.write_all(&[0x16; CLIENT_HELLO])?;
            socket.read_exact(&mut [0; SERVER_HELLO])?;
            Ok(socket.write_all(&[0x15; ALERT])?)
        })
    });
    Scenario::new("kubelet-certificate-lacks-its-address", "the client hangs up in the TLS handshake")
        .serve_streams(B, Some(10250), tls_server)
        .flow(client.delivered(B).says("TLS"))
        .drain_wire()
}

fn client_aborts() -> Scenario {
    let impatient = from(CLIENT).talk(|_, client, netns| {
        client.talk(netns, |connection| {
            connection.socket.set_linger(Some(Duration::ZERO))?;
            Ok(connection.echo(100)?)
        })
    });
    Scenario::new("client-gives-up-with-a-reset", "the server never answers, and the client aborts")
        .web(Some(Serve::Mute))
        .flow(impatient.unanswered(B))
}

pub(super) fn all() -> Vec<Scenario> {
    [
        middleboxes(),
        server_resets_first().and(&[Ipv6, Service]),
        virtual_address(),
        fragments(),
        vec![offload(), tls_hang_up(), client_aborts()],
    ]
    .concat()
}
