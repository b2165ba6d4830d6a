//! Healthy traffic that looks like a fault: it gets no answer, is cut short, is reset, or loses packets.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, Socket, Type};

use crate::scenario::Variant::{Ipv6, Service};
use crate::scenario::{A, B, CLIENT, Scenario, Stage, WEB, from};
use crate::timeouts::{short_timeout, wait_until};
use crate::{Attempt, Client, Connection, Netns, Seen, Serve};

fn log_shipper() -> Scenario {
    let shipper = from(CLIENT).talk(|_, client, netns| {
        client.talk(netns, |connection| {
            for _ in 0..3 {
                std::thread::sleep(Duration::from_millis(600));
                (&connection.socket).write_all(b"a line of the log\n")?;
            }
            connection.socket.shutdown(Shutdown::Write)?;
            ensure!((&connection.socket).read_to_end(&mut Vec::new())? == 0, "the server answered");
            Ok(())
        })
    });
    Scenario::new("log-shipper", "the client only sends, the server only reads, and both close normally")
        .web(None)
        .serve_streams(WEB, None, |mut stream| io::copy(&mut stream, &mut io::sink()).map(drop))
        .flow(shipper.not_failed())
}

fn long_poll() -> Scenario {
    let waiting = from(CLIENT).talk(|stage, client, netns| {
        let connection = Connection::new(client.connect(netns)?, short_timeout())?;
        let attempt = connection.talk(|it| Ok(it.echo(100)?));
        stage.hold(connection);
        attempt
    });
    Scenario::new("long-poll", "the client is still waiting for its answer when the traces end")
        .web(Some(Serve::Mute))
        .flow(waiting.not_failed().seeing(Seen::Silence))
}

/// Returns as soon as the wire has lost the SYN. The kernel sends the next one a second later.
fn start_connecting(stage: &Stage, client: &Client, netns: &Netns) -> Result<Attempt> {
    let (to, wire) = (client.target(), stage.lab.wire()?);
    let socket =
        netns.enter(|| Ok(Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?))?;
    let pending =
        socket.connect(&to.into()).is_err_and(|error| error.raw_os_error() == Some(libc::EINPROGRESS));
    ensure!(pending, "the client did not start to connect");
    wait_until("the wire to lose the SYN", || Ok(wire.counts(A, B)?.lost > 0))?;
    // A flow that begins in a trace's last 100 ms has no verdict.
    std::thread::sleep(Duration::from_millis(150));
    let from = socket.local_addr()?.as_socket().context("the client has no address")?;
    stage.hold(socket);
    Ok(Attempt { seen: Seen::Sent, from, to })
}

fn first_syn_pending() -> Scenario {
    Scenario::new("first-syn-pending", "one SYN is lost, and the traces end before the next")
        .wire_from_to(A, B, |_, usual| Ok(usual.drop_if(|packet| packet.number == 1)))
        .flow(from(CLIENT).talk(start_connecting).not_failed().seeing(Seen::Sent))
}

fn shaped() -> Vec<Scenario> {
    const TBF: &str = "root tbf rate 8mbit burst 5k limit 15k";
    let transfer = || from(CLIENT).talk(|_, client, netns| client.talk(netns, |it| Ok(it.echo(400_000)?)));
    vec![
        Scenario::new("rate-limit-on-the-path", "a slow link's queue overflows, and TCP adapts")
            .wire_from_to(A, B, |_, usual| Ok(usual.rate(8_000_000, 10_000)))
            .flow(transfer().delivered(B))
            .step(|stage| {
                ensure!(stage.lab.wire()?.counts(A, B)?.lost > 0, "the queue did not overflow");
                Ok(())
            }),
        Scenario::new("rate-limit-on-the-pod", "the same with a pod's bandwidth limit, on its node")
            .needs("tc's token bucket filter", &format!("tc qdisc add dev lo {TBF}"))
            .run(B, format!("tc qdisc add dev <web.veth> {TBF}"))
            .flow(transfer().delivered(B))
            .step(|stage| {
                let statistics = stage.run(B, "tc -s qdisc show dev <web.veth>")?;
                ensure!(!statistics.contains("dropped 0,"), "the queue did not overflow");
                Ok(())
            }),
    ]
}

fn serve_large_file(mut stream: TcpStream) -> io::Result<()> {
    stream.read_exact(&mut [0; 4])?;
    io::copy(&mut io::repeat(7).take(1 << 20), &mut stream).map(drop)
}

pub(super) fn cancelled_downloads() -> Scenario {
    let download = from(CLIENT).times(6).talk(|_, client, netns| {
        client.talk(netns, |connection| {
            (&connection.socket).write_all(b"GET\n")?;
            Ok((&connection.socket).read_exact(&mut vec![0; 20_000])?)
        })
    });
    Scenario::new("cancelled-downloads", "each client reads the start of a large file and closes")
        .web(None)
        .serve_streams(WEB, None, serve_large_file)
        .wire(|_, usual| Ok(usual.delay(Duration::from_millis(5))))
        .flow(download.delivered(B))
        .drain_wire()
}

fn closed_before_the_reply() -> Scenario {
    // A socket that is closed with data unread is gone at once, so the body finds none.
    let hasty = |place| {
        from(place).times(3).talk(|_, client, netns| {
            client.talk(netns, |connection| {
                (&connection.socket).write_all(b"GET /healthz\n")?;
                Ok((&connection.socket).read_exact(&mut [0; 3])?)
            })
        })
    };
    let answer = |mut stream: TcpStream| {
        stream.read_exact(&mut [0; 13])?;
        stream.write_all(b"200 OK\n")?;
        std::thread::sleep(Duration::from_millis(25));
        stream.write_all(&[b'.'; 800])
    };
    Scenario::new(
        "check-false-alarm",
        "a healthy Service, and the client closes while the reply is under way",
    )
    .behind_service()
    .web(None)
    .serve_streams(WEB, None, answer)
    .wire(|_, usual| Ok(usual.delay(Duration::from_millis(40))))
    .flow(hasty(CLIENT).delivered(B))
    .flow(hasty(A).delivered(B))
    .drain_wire()
}

fn disorder() -> Scenario {
    let transfer = from(CLIENT).talk(|_, client, netns| client.talk(netns, |it| Ok(it.echo(200_000)?)));
    let millisecond = Duration::from_millis(1);
    Scenario::new("reordered-and-duplicated", "packets overtake each other or come twice, and none is lost")
        .wire(move |_, usual| Ok(usual.jitter(millisecond).reorder(0.1, 3 * millisecond).duplicate(0.1)))
        .flow(transfer.delivered(B))
        .drain_wire()
        // A packet counts only if the far trace went on for as long as the packet could have taken.
        .step(|_| {
            std::thread::sleep(Duration::from_millis(300));
            Ok(())
        })
        .reports(|report, stage| super::paths::loss_is_the_wires(report, stage, (A, B)))
}

pub(super) fn all() -> Vec<Scenario> {
    [
        log_shipper().and(&[Service]),
        long_poll().and(&[]),
        first_syn_pending().and(&[Service]),
        shaped(),
        cancelled_downloads().core().and(&[Ipv6, Service]),
        closed_before_the_reply().and(&[Ipv6]),
        vec![disorder()],
    ]
    .concat()
}
