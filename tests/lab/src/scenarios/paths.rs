//! A path between two nodes that passes some packets and loses others. The cause is what sets them apart.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::scenario::Variant::{Ipv6, Service, Udp};
use crate::scenario::{A, B, CLIENT, Flow, Scenario, Stage, WEB, from};
use crate::timeouts::short_timeout;
use crate::{Attempt, Client, Connection, FABRIC, Family, Netns, Seen, Serve, Wiring, long_timeout};

fn path<'a>(report: &'a Value, (from, to): (&str, &str)) -> Result<&'a Value> {
    let mut paths = report["paths"].as_array().into_iter().flatten();
    paths
        .find(|path| path["from"] == from && path["to"] == to)
        .with_context(|| format!("no path from {from} to {to}"))
}

/// The reported loss is within a fifth of what the wire counted.
pub(super) fn loss_is_the_wires(report: &Value, stage: &Stage, (from, to): (&str, &str)) -> Result<()> {
    let (path, real) = (path(report, (from, to))?, stage.lab.wire()?.counts(from, to)?.loss());
    let count = |field| path[field].as_f64().with_context(|| format!("{path} lacks `{field}`"));
    let reported = 1.0 - count("arrived")? / count("sent")?;
    ensure!(
        (reported - real).abs() <= real / 5.0,
        "the wire lost a share of {real:.3}, but podpath says {path}"
    );
    Ok(())
}

/// Other packets for the tunnel's port got through, so it is not blocked.
fn lost_by_chance(node: &str) -> Flow {
    from(CLIENT).times(60).sometimes().lost("packet_loss", node).fix_never_says("<tunnel.port>")
}

pub(super) fn lossy_path() -> Scenario {
    Scenario::new("lossy-path", "a tenth of the requests is lost, at random")
        .over_udp()
        .wire_from_to(A, B, |_, usual| Ok(usual.loss(0.1)))
        .flow(lost_by_chance(A))
        .reports(|report, stage| loss_is_the_wires(report, stage, (A, B)))
}

fn lossy() -> Vec<Scenario> {
    let transfer = from(CLIENT).talk(|_, client, netns| {
        client.talk(netns, |it| {
            it.echo(600_000)?;
            // The first packet that the budget has room for again carries the count of those that it left out.
            std::thread::sleep(Duration::from_millis(200));
            Ok(it.echo(100)?)
        })
    });
    let others = vec![
        Scenario::new("lossy-path-for-replies", "a tenth of the replies is lost")
            .over_udp()
            .wire_from_to(B, A, |_, usual| Ok(usual.loss(0.1)))
            .flow(lost_by_chance(B).on_reply())
            .reports(|report, stage| loss_is_the_wires(report, stage, (B, A)))
            .reports(|report, stage| loss_is_the_wires(report, stage, (A, B))),
        Scenario::new("lossy-transfer", "TCP makes up for a loss of 5%")
            // A timeout gives a tunnel a new source port, and the count of what the budget left out stays with the old.
            .wiring(Wiring::DIRECT)
            .wire_from_to(A, B, |_, usual| Ok(usual.loss(0.05)))
            .flow(
                transfer
                    .delivered(B)
                    .has("/verdict/degraded/cause", "packet_loss")
                    .has("/verdict/degraded/direction", "request")
                    .at_least("/timing/retransmissions", 5.0),
            )
            .drain_wire()
            .reports(|report, stage| loss_is_the_wires(report, stage, (A, B))),
    ];
    [lossy_path().core().and(&[Ipv6, Service]), others].concat()
}

const LONG_DELAY: Duration = Duration::from_millis(25);

/// The longest that the client waited for any one answer.
struct LongestWait(Duration);

fn timed_requests(stage: &Stage, client: &Client, netns: &Netns) -> Result<Attempt> {
    let started = Instant::now();
    let connection = Connection::new(client.connect(netns)?, long_timeout())?;
    let mut longest = started.elapsed();
    for _ in 0..5 {
        let started = Instant::now();
        connection.echo(100)?;
        longest = longest.max(started.elapsed());
    }
    stage.hold(LongestWait(longest));
    Ok(connection.answered())
}

/// It is at least the wire's delay both ways and at most what the client waited, give or take a tenth.
fn round_trip_is_the_wires(report: &Value, stage: &Stage) -> Result<()> {
    let LongestWait(longest) = stage.take().context("the client measured nothing")?;
    let possible = 0.9 * 2000.0 * LONG_DELAY.as_secs_f64()..=1.1 * 1000.0 * longest.as_secs_f64();
    for reported in [&path(report, (A, B))?["round_trip_ms"], &report["flows"][0]["timing"]["round_trip_ms"]]
    {
        let fits = reported.as_f64().is_some_and(|it| possible.contains(&it));
        ensure!(fits, "round_trip_ms is {reported}, not within {possible:.1?}");
    }
    Ok(())
}

fn long_path() -> Scenario {
    Scenario::new("long-path", "the nodes are 25 ms apart, and nothing is lost")
        .wire(|_, usual| Ok(usual.delay(LONG_DELAY)))
        .flow(from(CLIENT).talk(timed_requests).delivered(B))
        .reports(round_trip_is_the_wires)
        .reports(|report, stage| loss_is_the_wires(report, stage, (A, B)))
}

fn by_size() -> Scenario {
    let large = from(CLIENT).client(|to| Client::udp(to).payload([7; 1350])).times(4);
    Scenario::new("path-loses-large-datagrams", "other flows' small datagrams pass")
        .over_udp()
        .wire(|_, usual| Ok(usual.drop_if(|packet| packet.length > 1300)))
        .flow(from(CLIENT).times(8).delivered(B))
        .flow(large.lost("mtu", A).fix_never_says("<tunnel.port>"))
        .skip_fix()
}

fn by_source() -> Scenario {
    Scenario::new(
        "path-loses-pod-sources",
        "with no tunnel, the network passes only the nodes' own addresses",
    )
    .wiring(Wiring::DIRECT)
    .step(|stage| stage.serve(B, Serve::Tcp, stage.plan.port))
    .wire(|stage, usual| {
        let pods = stage.lab.cluster.pod_range[stage.plan.family];
        Ok(usual.drop_if(move |packet| pods.contains(&packet.outer.source)))
    })
    .flow(from(A).to(B, 8080).times(4).delivered(B))
    .flow(from(CLIENT).times(4).lost("underlay", A).says("source*").fix_never_says("<port>"))
}

fn by_port() -> Vec<Scenario> {
    let one_port = |name, about, client, server| {
        Scenario::new(name, about)
            .serve(server, Serve::Tcp, 9090)
            .serve(server, Serve::Tcp, 9091)
            .wire(|_, usual| Ok(usual.drop_if(|packet| packet.inner.destination_port == 9090)))
            .flow(from(client).to(server, 9091).times(4).delivered(B))
    };
    let lost = |client, server| from(client).to(server, 9090).times(4).lost("underlay", A).says("9090");
    let plain = one_port("path-loses-one-port", "the next port between the same nodes passes", A, B)
        .flow(lost(A, B).fix_says("9090"));
    let tunnelled =
        one_port("path-loses-one-port-in-the-tunnel", "a firewall looks inside VXLAN", CLIENT, WEB)
            .flow(lost(CLIENT, WEB).fix_never_says("<tunnel.port>"));
    [plain.and(&[Udp]), vec![tunnelled]].concat()
}

/// Several datagrams from one socket, which all have the same source port in the tunnel.
fn all_or_none_answered(_: &Stage, client: &Client, netns: &Netns) -> Result<Attempt> {
    const DATAGRAMS: usize = 5;
    let to = client.target();
    let socket = netns.enter(|| Ok(UdpSocket::bind((Family::of(to.ip()).unspecified(), 0))?))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(short_timeout()))?;
    for _ in 0..DATAGRAMS {
        socket.send(b"ping")?;
    }
    let seen = match (0..DATAGRAMS).take_while(|_| socket.recv(&mut [0; 4]).is_ok()).count() {
        0 => Seen::Timeout,
        DATAGRAMS => Seen::Answered,
        answers => bail!("{answers} of a socket's {DATAGRAMS} datagrams were answered"),
    };
    Ok(Attempt { seen, from: socket.local_addr()?, to })
}

fn by_outer_source_port() -> Scenario {
    let flows = from(CLIENT).talk(all_or_none_answered).times(40).sometimes().lost("underlay", A);
    Scenario::new(
        "one-ecmp-path-is-broken",
        "the tunnel's source port picks one of three paths, and one is down",
    )
    .over_udp()
    .wire_from_to(A, B, |_, usual| Ok(usual.drop_if(|packet| packet.outer.source_port % 3 == 0)))
    .flow(
        flows
            .has("/verdict/cause", "underlay|packet_loss")
            .says("source port*|ECMP")
            .fix_never_says("<tunnel.port>"),
    )
}

fn far_trace_ended() -> Scenario {
    Scenario::new("far-trace-ended-early", "the server's node stopped recording 3 s before the request")
        .run(FABRIC, "<iptables> -A FORWARD -p udp --dport <tunnel.port> -j DROP")
        .start_traces()
        .step(|stage| {
            stage.end_trace(B)?;
            std::thread::sleep(Duration::from_secs(3));
            Ok(())
        })
        .flow(from(CLIENT).unknown(A).says(&format!("{B}|<{B}>")))
}

pub(super) fn all() -> Vec<Scenario> {
    [
        lossy(),
        long_path().and(&[]),
        by_size().and(&[]),
        by_source().and(&[Udp, Ipv6]),
        by_port(),
        by_outer_source_port().and(&[]),
        far_trace_ended().and(&[Udp]),
    ]
    .concat()
}
