//! The packet reaches its socket, which has no room for it or does not accept it.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockAddr, SockFilter, Socket, Type};

use super::{BURST, commands_cure, in_a_burst, run_commands};
use crate::scenario::{B, CLIENT, Flow, Scenario, Stage, WEB, from};
use crate::{Client, Family, Seen};

/// The port of a second socket in [`WEB`], which has the same kind of setting and still takes the packet.
const OTHER_PORT: u16 = 7070;

fn bound(stage: &Stage, kind: Type, port: u16) -> Result<Socket> {
    let address = SocketAddr::new(stage.plan.family.unspecified(), port);
    let socket = stage.lab.at(WEB)?.enter(|| Ok(Socket::new(Domain::for_address(address), kind, None)?))?;
    socket.bind(&address.into())?;
    Ok(socket)
}

/// For the options that no crate wraps.
fn set_option(socket: &Socket, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads at most `value.len()` bytes from `value`, which outlives the call.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The server reads nothing until the burst is over, and then finds all of it or not.
fn unread_burst(name: &str, about: &str, buffer: usize, fits: bool) -> Scenario {
    let burst = if fits {
        from(CLIENT).delivered(B)
    } else {
        from(CLIENT).dropped("socket_buffer", B).says("receive buffer").says("dropped")
    };
    Scenario::new(name, about)
        .over_udp()
        .web(None)
        .step(move |stage| {
            let socket = bound(stage, Type::DGRAM, stage.plan.port)?;
            socket.set_recv_buffer_size(buffer)?;
            socket.set_nonblocking(true)?;
            stage.hold(socket);
            Ok(())
        })
        .flow(in_a_burst(burst))
        .step(move |stage| {
            let mut socket: Socket = stage.take().context("the server has no socket")?;
            let received = std::iter::from_fn(|| socket.read(&mut [0; 2048]).ok()).count();
            ensure!(
                received > 0 && (fits || received < BURST),
                "the server got {received} of {BURST} datagrams"
            );
            stage.hold(socket);
            Ok(())
        })
}

pub(in crate::scenarios) fn slow_reader() -> Scenario {
    unread_burst("udp-receiver-too-slow", "a burst overflows the socket's receive buffer", 4096, false)
        .reports(run_commands)
        .skip_fix()
}

/// A listener that never accepts. The kernel completes handshakes for it.
fn listen(stage: &Stage, port: u16, prepare: impl Fn(&Socket) -> io::Result<()>) -> Result<()> {
    let socket = bound(stage, Type::STREAM, port)?;
    prepare(&socket)?;
    socket.listen(8)?;
    stage.hold(socket);
    Ok(())
}

fn handshake_with_other_port() -> Flow {
    from(CLIENT).to(WEB, OTHER_PORT).talk(|_, client, netns| client.talk(netns, |_| Ok(()))).delivered(B)
}

pub(in crate::scenarios) fn minimum_ttl() -> Scenario {
    Scenario::new("socket-wants-higher-ttl", "the server takes only packets from its own link, as BGP can")
        .web(None)
        .step(|stage| {
            let (level, name) = stage
                .plan
                .family
                .pick((libc::IPPROTO_IP, libc::IP_MINTTL), (libc::IPPROTO_IPV6, libc::IPV6_MINHOPCOUNT));
            listen(stage, stage.plan.port, |socket| set_option(socket, level, name, &255_i32.to_ne_bytes()))?;
            listen(stage, OTHER_PORT, |socket| set_option(socket, level, name, &32_i32.to_ne_bytes()))
        })
        .flow(from(CLIENT).dropped("socket_filter", B).summary_says("TTL"))
        .flow(handshake_with_other_port())
}

/// A `tcp_md5sig`: the peer's address in 128 bytes, 2 of flags, the key's length, 4 of a device, and 80 for the key.
fn md5_key(peer: IpAddr) -> Vec<u8> {
    const KEY: &[u8] = b"lab";
    let address = SockAddr::from(SocketAddr::new(peer, 0));
    let mut option = [&address.family().to_ne_bytes()[..], &[0; 2]].concat();
    match peer {
        IpAddr::V4(peer) => option.extend(peer.octets()),
        IpAddr::V6(peer) => option.extend([0; 4].into_iter().chain(peer.octets())),
    }
    option.resize(130, 0);
    option.extend([&(KEY.len() as u16).to_ne_bytes()[..], &[0; 4], KEY].concat());
    option.resize(216, 0);
    option
}

fn md5_required() -> Scenario {
    Scenario::new("socket-wants-md5", "the server has a TCP MD5 key for the client, which signs nothing")
        .web(None)
        .step(|stage| {
            [(stage.plan.port, CLIENT), (OTHER_PORT, B)].into_iter().try_for_each(|(port, peer)| {
                let key = md5_key(stage.lab.cluster.ip(peer, Family::V4)?);
                listen(stage, port, |socket| set_option(socket, libc::IPPROTO_TCP, libc::TCP_MD5SIG, &key))
            })
        })
        .flow(from(CLIENT).dropped("socket_filter", B).summary_says("MD5").says("<client>"))
        .flow(handshake_with_other_port())
}

fn bpf_filter() -> Scenario {
    const RETURN: u16 = 6;
    Scenario::new("socket-filter-rejects", "a BPF filter on the server's socket takes nothing")
        .over_udp()
        .web(None)
        .step(|stage| {
            for (port, kept_bytes) in [(stage.plan.port, 0), (OTHER_PORT, u32::MAX)] {
                let socket = bound(stage, Type::DGRAM, port)?;
                socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, kept_bytes)])?;
                stage.hold(socket);
            }
            Ok(())
        })
        .flow(from(CLIENT).dropped("socket_filter", B).summary_says("filter"))
        .flow(from(CLIENT).to(WEB, OTHER_PORT).client(Client::one_way).delivered(B).seeing(Seen::Sent))
        .reports(run_commands)
        .skip_fix()
}

/// The server's node stands in for a middlebox that gives the client's packets timestamps of its own.
fn timestamps_rewritten(name: &str, about: &str, of_data: u32) -> Scenario {
    let table =
        "nft 'add table inet box; add chain inet box pass { type filter hook prerouting priority -400; }'";
    let set = |packets: &str, option: &str| {
        format!("\nnft add rule inet box pass {packets} tcp option timestamp {option}")
    };
    let rules = [
        set("tcp dport <port>", "tsval set 1000000"),
        set("tcp dport <port> 'tcp flags & psh == psh'", &format!("tsval set {of_data}")),
        set("tcp sport <port>", "tsecr set 0"),
    ];
    Scenario::new(name, about)
        .needs("nftables in the kernel", table)
        .run(B, format!("{table}{}", rules.concat()))
}

pub(in crate::scenarios) fn old_timestamps() -> Scenario {
    timestamps_rewritten(
        "timestamps-go-back",
        "the data carries older TCP timestamps than the handshake",
        1000,
    )
    .flow(from(CLIENT).dropped("tcp_timestamp", B).seeing(Seen::Silence).summary_says("PAWS"))
    .reports(commands_cure)
    .skip_fix()
}

pub(super) fn all() -> Vec<Scenario> {
    vec![
        slow_reader(),
        unread_burst("udp-burst-fits", "the same burst, and the buffer has room", 100_000, true),
        minimum_ttl(),
        md5_required(),
        bpf_filter(),
        old_timestamps(),
        timestamps_rewritten("timestamps-stand-still", "rewritten too, but never older", 1_000_000)
            .flow(from(CLIENT).delivered(B)),
    ]
}
