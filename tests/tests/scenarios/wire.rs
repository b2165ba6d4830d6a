//! The wire by itself: what it says that it did is what the sockets at its ends saw.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::Result;
use podpath_lab::wire::{Conditions, Counts, Middlebox, Toward};
use podpath_lab::{Client, Cluster, Family, Lab, Pod, Seen, Serve, Wiring, long_timeout};

const PORT: u16 = 8080;
const FAMILIES: [Family; 2] = [Family::V4, Family::V6];
/// In a tunnel over a router, and without one over a switch.
const WIRINGS: [Wiring; 2] = [Wiring::CALICO, Wiring::DIRECT];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn lab(wiring: Wiring) -> Result<Lab> {
    let cluster = Cluster { dual_stack: true, ..Cluster::new(wiring) }.node("a").node("b");
    let lab = Lab::up(cluster.pod(Pod::new("shop/client", "a")).pod(Pod::new("shop/web", "b")))?;
    lab.wire()?;
    // Until its neighbours are known, a node keeps only a few packets.
    for family in FAMILIES {
        assert_eq!(Client::ping(web(&lab, family)?.ip()).run(lab.at("client")?)?.seen, Seen::Answered);
    }
    Ok(lab)
}

fn web(lab: &Lab, family: Family) -> Result<SocketAddr> {
    Ok((lab.cluster.ip("web", family)?, PORT).into())
}

/// Sends numbered datagrams, and returns the numbers as they arrived.
fn send(
    lab: &Lab,
    family: Family,
    conditions: Conditions,
    count: u16,
    size: usize,
) -> Result<(Vec<u16>, Counts)> {
    let (wire, to) = (lab.wire()?, web(lab, family)?);
    let receiver = lab.at("web")?.enter(|| Ok(UdpSocket::bind(to)?))?;
    nix::sys::socket::setsockopt(&receiver, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20))?;
    let sender = lab.at("client")?.enter(|| Ok(UdpSocket::bind((family.unspecified(), 0))?))?;
    wire.set_from_to("a", "b", conditions)?;
    wire.reset_counts();
    for number in 0..count {
        sender.send_to(&number.to_be_bytes().repeat(size / 2), to)?;
    }
    let started = Instant::now();
    while wire.counts("a", "b")?.taken < count.into() {
        assert!(started.elapsed() < long_timeout(), "the wire took {:?}", wire.counts("a", "b")?);
        std::thread::sleep(ms(5));
    }
    wire.drain()?;
    receiver.set_read_timeout(Some(ms(300)))?;
    let (mut arrived, mut number) = (Vec::new(), [0; 2]);
    while receiver.recv(&mut number).is_ok() {
        arrived.push(u16::from_be_bytes(number));
    }
    Ok((arrived, wire.counts("a", "b")?))
}

#[test]
fn its_counts_are_what_the_receiver_saw_and_a_seed_repeats_them() -> Result<()> {
    for wiring in WIRINGS {
        let lab = lab(wiring)?;
        let run = |family, seed| {
            lab.wire()?.seed(seed);
            let bad = Conditions::default().jitter(ms(1)).loss(0.2).duplicate(0.1).reorder(0.1, ms(20));
            let (mut arrived, counts) = send(&lab, family, bad, 500, 100)?;
            let with_copies = arrived.len() as u64;
            arrived.dedup();
            let overtaken = (0..arrived.len()).filter(|&at| arrived[..at].iter().any(|it| *it > arrived[at]));
            assert_eq!((counts.taken, counts.delivered + counts.lost), (500, 500));
            assert_eq!(counts.delivered, arrived.len() as u64);
            assert_eq!(counts.duplicated, with_copies - counts.delivered);
            assert_eq!(counts.reordered, overtaken.count() as u64);
            assert!((0.12..0.28).contains(&counts.loss()) && counts.duplicated > 0 && counts.reordered > 0);
            assert_eq!(lab.wire()?.counts("b", "a")?.taken, 0);
            anyhow::Ok(BTreeSet::from_iter(arrived))
        };
        let first = run(Family::V4, 1)?;
        assert_eq!(first, run(Family::V6, 1)?);
        assert_ne!(first, run(Family::V4, 2)?);
    }
    Ok(())
}

#[test]
fn a_round_trip_takes_both_delays_and_jitter_keeps_the_order() -> Result<()> {
    let lab = lab(Wiring::CALICO)?;
    let (wire, _server) = (lab.wire()?, lab.serve("web", Serve::Udp, PORT)?);
    wire.set(Conditions::default().delay(ms(30)));
    wire.set_from_to("b", "a", Conditions::default().delay(ms(10)))?;
    wire.reset_counts();
    let started = Instant::now();
    assert_eq!(Client::udp(web(&lab, Family::V4)?).run(lab.at("client")?)?.seen, Seen::Answered);
    let (round_trip, there, back) = (started.elapsed(), wire.counts("a", "b")?, wire.counts("b", "a")?);
    assert!(there.mean_delay() >= ms(30) && back.mean_delay() >= ms(10), "{there:?} {back:?}");
    assert!(round_trip >= there.delay + back.delay);
    drop(_server);

    let (arrived, counts) = send(&lab, Family::V4, Conditions::default().jitter(ms(20)), 100, 100)?;
    assert_eq!(arrived, Vec::from_iter(0..100));
    assert!(counts.max_delay > ms(10));
    Ok(())
}

#[test]
fn a_rate_limit_delays_a_burst_and_loses_what_its_queue_has_no_room_for() -> Result<()> {
    let lab = lab(Wiring::CALICO)?;
    // A packet takes 50 ms, and the queue has room for ten.
    let (arrived, counts) = send(&lab, Family::V4, Conditions::default().rate(160_000, 10_000), 200, 922)?;
    assert_eq!(arrived[..11], Vec::from_iter(0..11));
    assert_eq!(counts.lost, 200 - arrived.len() as u64);
    assert!(counts.lost > 100 && counts.max_delay >= ms(450), "{counts:?}");
    Ok(())
}

#[test]
fn filters_see_numbers_ports_and_fragments_inside_the_tunnel() -> Result<()> {
    let lab = lab(Wiring::CALICO)?;
    for family in FAMILIES {
        let client = lab.cluster.ip("client", family)?;
        let third = Conditions::default().drop_if(move |it| {
            it.number == 3 && it.outer.has_port(4789) && it.inner.has_port(PORT) && it.inner.source == client
        });
        assert_eq!(send(&lab, family, third, 4, 100)?.0, [0, 1, 3]);
        let later = || Conditions::default().drop_if(|it| it.inner.later_fragment);
        assert_eq!(send(&lab, family, later(), 1, 100)?.0, [0]);
        let (arrived, counts) = send(&lab, family, later(), 1, 4000)?;
        assert_eq!((arrived.len(), counts.delivered, counts.lost), (0, 1, 2));
    }
    Ok(())
}

#[test]
fn a_stream_is_segmented_and_arrives_whole() -> Result<()> {
    for wiring in WIRINGS {
        let lab = lab(wiring)?;
        let (wire, _server) = (lab.wire()?, lab.serve("web", Serve::Tcp, PORT)?);
        wire.set(Conditions::default().delay(ms(1)).drop_if(|it| it.length > 1500));
        for family in FAMILIES {
            wire.reset_counts();
            let attempt =
                Client::tcp(web(&lab, family)?).talk(lab.at("client")?, |it| Ok(it.echo(1 << 20)?))?;
            let counts = wire.counts("a", "b")?;
            assert_eq!((attempt.seen, counts.lost), (Seen::Answered, 0));
            assert!(counts.taken > (1 << 20) / 1500, "{counts:?}");
        }
    }
    Ok(())
}

#[test]
fn the_fabric_is_still_one_router() -> Result<()> {
    let lab = lab(Wiring::CALICO)?;
    let _server = lab.serve("b", Serve::Udp, PORT)?;
    for family in FAMILIES {
        for (ttl, seen) in [(1, Seen::Unreachable), (2, Seen::Answered)] {
            let client = Client::udp((lab.cluster.ip("b", family)?, PORT)).ttl(ttl);
            assert_eq!(client.run(lab.at("a")?)?.seen, seen);
        }
    }
    Ok(())
}

#[test]
fn the_middlebox_resets_the_ends_that_it_is_told_to() -> Result<()> {
    for wiring in WIRINGS {
        let lab = lab(wiring)?;
        for family in FAMILIES {
            let listener = lab.at("web")?.enter(|| Ok(TcpListener::bind(web(&lab, family)?)?))?;
            for toward in [Toward::Client, Toward::Server, Toward::Both] {
                lab.wire()?.set_middlebox(Some(Middlebox::ResetsFirstData(toward)));
                let expected = if toward == Toward::Server { Seen::Silence } else { Seen::Reset };
                let client = Client::tcp(web(&lab, family)?).awaiting(expected);
                assert_eq!(client.talk(lab.at("client")?, |it| Ok(it.echo(10)?))?.seen, expected);

                let (mut server, _) = listener.accept()?;
                server.set_read_timeout(Some(ms(200)))?;
                let error = server.read(&mut [0; 10]).expect_err("the request got through").kind();
                assert_eq!(error == ErrorKind::ConnectionReset, toward != Toward::Client, "{toward:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn the_middlebox_forgets_only_an_idle_connection() -> Result<()> {
    let lab = lab(Wiring::CALICO)?;
    let _server = lab.serve("web", Serve::Tcp, PORT)?;
    let after_pause = |middlebox, expected| {
        lab.wire()?.set_middlebox(Some(middlebox));
        let attempt =
            Client::tcp(web(&lab, Family::V4)?).awaiting(expected).talk(lab.at("client")?, |it| {
                it.echo(10).expect("the first request is answered");
                std::thread::sleep(ms(900));
                Ok(it.echo(10)?)
            })?;
        assert_eq!(attempt.seen, expected, "{middlebox:?}");
        anyhow::Ok(())
    };
    after_pause(Middlebox::ForgetsIdle(long_timeout()), Seen::Answered)?;
    after_pause(Middlebox::ForgetsIdle(ms(600)), Seen::Silence)?;
    after_pause(Middlebox::ResetsIdle(ms(600), Toward::Client), Seen::Reset)
}
