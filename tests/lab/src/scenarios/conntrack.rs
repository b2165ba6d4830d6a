//! Connection tracking that is out of sync with the connection or with the cluster.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, bail};
use pnet::Packet;
use pnet::ipv4::Ipv4Packet;
use pnet::tcp::{self, MutableTcpPacket, TcpFlags, TcpPacket};
use socket2::{Domain, Protocol, Socket, Type};

use crate::scenario::{A, B, CLIENT, Flow, Scenario, Stage, Variant, WEB, from};
use crate::timeouts::short_timeout;
use crate::{Attempt, Client, Netns, Pod, Seen, Serve, Wiring, long_timeout};

/// A resolver that keeps its source port, or not, while the Service's one backend is replaced.
fn backend_replaced(name: &str, about: &str) -> Scenario {
    Scenario::new(name, about)
        .over_udp()
        .ports(53, 53)
        .behind_service()
        .web(Some(Serve::Dns))
        .warm_up(query(5353))
        .step(|stage| {
            stage.lab.add_pod(Pod::new("shop/web-2", B).label("app", "web"))?;
            stage.lab.remove_pod(WEB)?;
            stage.lab.sync()
        })
        .serve("web-2", Serve::Dns, 53)
}

fn query(source_port: u16) -> Flow {
    from(CLIENT).client(Client::dns).source_port(source_port)
}

/// Between two exchanges the server sends a segment far beyond the window, as a late retransmission would be.
fn with_stray_segment(stage: &Stage, client: &Client, netns: &Netns) -> Result<Attempt> {
    let raw = stage.lab.at(WEB)?.enter(|| Ok(Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::TCP))?))?;
    raw.set_read_timeout(Some(long_timeout()))?;
    client.talk(netns, |connection| {
        connection.echo(100)?;
        let (IpAddr::V4(server), SocketAddr::V4(client)) = (stage.lab.ip(WEB)?, connection.answered().from)
        else {
            bail!("the stray segment is written for IPv4");
        };
        let mut buffer = [0; 2048];
        let (sequence, acknowledged) = loop {
            let length = (&raw).read(&mut buffer)?;
            let packet = Ipv4Packet::new(&buffer[..length]).context("a packet is too short")?;
            let segment = TcpPacket::new(packet.payload()).context("a segment is too short")?;
            if segment.get_source() == client.port() && segment.payload().len() == 100 {
                break (segment.get_acknowledgement(), segment.get_sequence().wrapping_add(100));
            }
        };
        let mut stray = MutableTcpPacket::new(&mut buffer[..40]).context("a segment is too short")?;
        stray.set_source(stage.plan.port);
        stray.set_destination(client.port());
        stray.set_sequence(sequence.wrapping_add(1 << 28));
        stray.set_acknowledgement(acknowledged);
        stray.set_data_offset(5);
        stray.set_reserved(0);
        stray.set_flags(TcpFlags::ACK);
        stray.set_window(500);
        stray.set_checksum(tcp::ipv4_checksum(&stray.to_immutable(), &server, client.ip()));
        raw.send_to(stray.packet(), &SocketAddr::from((*client.ip(), 0)).into())?;
        // On a slow machine the next request could overtake the reset that the client may answer this with.
        raw.set_read_timeout(Some(short_timeout()))?;
        while let Ok(length) = (&raw).read(&mut buffer) {
            let packet = Ipv4Packet::new(&buffer[..length]).context("a packet is too short")?;
            if TcpPacket::new(packet.payload()).is_some_and(|it| it.get_flags() & TcpFlags::RST != 0) {
                break;
            }
        }
        Ok(connection.echo(100)?)
    })
}

fn out_of_window() -> Vec<Scenario> {
    // Before kube-proxy dropped what is INVALID, and with no Calico to do it.
    let unguarded = |name, about| {
        Scenario::new(name, about)
            .wiring(Wiring::FLANNEL)
            .behind_service()
            .run(A, "<iptables> -D KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP")
            .run(B, "<iptables> -D KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP")
    };
    let stray = || from(CLIENT).talk(with_stray_segment);
    vec![
        unguarded(
            "invalid-reply-resets",
            "a reply out of the window misses reverse NAT, and the client resets it",
        )
        .flow(stray().failed("conntrack_invalid").seeing(Seen::Reset).on(A)),
        unguarded("invalid-reply-tolerated", "conntrack is liberal, and translates it")
            .run(A, "sysctl net.netfilter.nf_conntrack_tcp_be_liberal=1")
            .flow(stray().delivered(B)),
        Scenario::new("invalid-reply-dropped", "a rule drops that one segment, and the connection goes on")
            .behind_service()
            .flow(stray().delivered(B)),
    ]
}

fn forgotten(name: &str, about: &str, loose: u8, verdict: impl Fn(Flow) -> Flow) -> Scenario {
    let flushed = from(CLIENT).talk(|stage, client, netns| {
        client.talk(netns, |connection| {
            connection.echo(100)?;
            stage.run(B, "conntrack -F")?;
            Ok(connection.echo(100)?)
        })
    });
    Scenario::new(name, about)
        .run(B, format!("sysctl net.netfilter.nf_conntrack_tcp_loose={loose}"))
        .flow(verdict(flushed))
}

/// A Service's client and its backend share a bridge.
fn bridged() -> Vec<Scenario> {
    let calling = |name, about, setting| {
        Scenario::new(name, about)
            .wiring(Wiring::FLANNEL)
            .needs("br_netfilter", "test -e /proc/sys/net/bridge/bridge-nf-call-iptables")
            .edit(|cluster| cluster.pod(Pod::new("shop/beside", B)))
            .behind_service()
            .run(B, format!("sysctl net.bridge.bridge-nf-call-iptables={setting}"))
    };
    let bypassed = calling("bridge-bypasses-nat", "the bridge does not pass the reply to netfilter", 0).flow(
        from("beside").dropped("conntrack_invalid", B).on_reply().says("bridge-nf-call-iptables").fix_on(B),
    );
    let healthy = calling("bridge-calls-nat", "it does", 1).flow(from("beside").delivered(B));
    [bypassed.and(&[Variant::Udp]), vec![healthy]].concat()
}

pub(super) fn all() -> Vec<Scenario> {
    let stale = backend_replaced("stale-entry", "UDP from one source port still goes to a deleted pod")
        .flow(query(5353).failed("conntrack_stale").on(A).fix_says("conntrack").fix_on(A));
    let entries = vec![
        stale.also("ipv6").over_ipv6(),
        stale.core(),
        backend_replaced("fresh-entry", "a new source port reaches the new pod")
            .flow(query(5354).delivered(B)),
        forgotten("entry-flushed", "a node forgets a connection, and marks its packets INVALID", 0, |flow| {
            flow.dropped("conntrack_invalid", B).seeing(Seen::Silence)
        }),
        forgotten("entry-picked-up", "it forgets the connection, and picks it up again", 1, |flow| {
            flow.delivered(B)
        }),
    ];
    [entries, out_of_window(), bridged()].concat()
}
