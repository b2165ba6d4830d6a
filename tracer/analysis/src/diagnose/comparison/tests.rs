use std::net::SocketAddr;

use jiff::Timestamp;

use super::*;
use crate::diagnose::{Evidence, HopEvent, HopReport, HopTunnel, Party};
use podpath_recording::{Proto, Tuple};

/// The same numbers in each run.
fn random(seed: u64, salt: &str) -> u64 {
    FixedState::default().hash_one((seed, salt))
}

fn party(end: SocketAddr, node: &str) -> Party {
    Party {
        address: end.ip(),
        port: Some(end.port()),
        node: Some(node.into()),
        pod: None,
        host_network: false,
    }
}

/// The `n`th flow of one of two clients to a Service with three backends, through SNAT and a tunnel.
fn flow(seed: u64, n: u64) -> FlowReport {
    let draw = |salt, bound| random(seed << 32 | n, salt) % bound;
    let port = |salt| 32_768 + draw(salt, 28_000) as u16;
    let client = SocketAddr::from(([10, 0, 0, 1 + draw("client", 2) as u8], port("sport")));
    let masqueraded = SocketAddr::from(([192, 0, 2, 1 + draw("snat", 2) as u8], port("snat port")));
    let service = SocketAddr::from(([10, 43, 0, 1], 80));
    let backend = SocketAddr::from(([10, 0, 1, 1 + draw("backend", 3) as u8], 8080));
    let tuple = |from: SocketAddr, to: SocketAddr| Tuple {
        proto: Proto::TCP,
        src: from.ip(),
        sport: from.port(),
        dst: to.ip(),
        dport: to.port(),
    };
    let (src, dst) = ([192, 0, 2, 9].into(), [192, 0, 2, 10 + draw("tunnel", 2) as u8].into());
    let hop = HopReport {
        node: "a".into(),
        pod: None,
        device: Some(format!("eth{}", draw("device", 2))),
        event: HopEvent::Out,
        direction: Direction::Request,
        hook: None,
        packet: "SYN".into(),
        src: masqueraded.to_string(),
        dst: backend.to_string(),
        tunnel: Some(HopTunnel { kind: "vxlan", src, dst, port: Some(4789), vni: None }),
        count: 1,
        after_ms: None,
    };
    let time = Timestamp::from_second(n as i64).unwrap();
    FlowReport {
        proto: "tcp".into(),
        src: client.ip(),
        sport: Some(client.port()),
        dst: service.ip(),
        dport: Some(service.port()),
        first_seen: time,
        last_seen: time,
        client: party(client, "a"),
        server: party(backend, "b"),
        service: None,
        verdict: Verdict::new(Outcome::Delivered, Evidence::Observed, String::new()),
        timing: Default::default(),
        hops: vec![hop],
        tuples: vec![tuple(client, service), tuple(client, backend), tuple(masqueraded, backend)],
        headers: HeaderFields(vec![
            (Field::TunnelSourcePort, port("tunnel port").into()),
            (Field::LargestRequest, 100 + draw("size", 1400) as u32),
        ]),
        is_final: true,
    }
}

fn find(flows: impl Iterator<Item = FlowReport>, fails: impl Fn(&FlowReport) -> bool) -> Option<Comparison> {
    let mut finder = FlowComparer::new(500);
    for mut flow in flows {
        if fails(&flow) {
            flow.verdict.outcome = Outcome::Lost;
        }
        finder.add(&flow);
    }
    finder.comparisons().pop()
}

fn flows(seed: u64, count: u64) -> impl Iterator<Item = FlowReport> {
    (0..count).map(move |n| flow(seed, n))
}

fn header(flow: &FlowReport, field: Field) -> u32 {
    flow.headers.0.iter().find(|(own, _)| *own == field).unwrap().1
}

fn is(address: IpAddr, text: &str) -> bool {
    address.to_string() == text
}

#[test]
fn it_names_the_field_that_the_fault_depends_on() {
    type Fault = fn(&FlowReport) -> bool;
    let faults: [(Fault, Field, &str); 12] = [
        (|it| is(it.src, "10.0.0.2"), Field::SourceAddress, "10.0.0.2"),
        (|it| is(it.server.address, "10.0.1.3"), Field::Backend, "10.0.1.3:8080"),
        (|it| !is(it.server.address, "10.0.1.3"), Field::Backend, "10.0.1.1:8080 or 10.0.1.2:8080"),
        (|it| is(it.tuples[2].src, "192.0.2.2"), Field::SourceAddressAfterNat, "192.0.2.2"),
        (|it| it.tuples[0].sport % 2 == 1, Field::SourcePort, "odd"),
        (|it| it.tuples[2].sport > 50_000, Field::SourcePortAfterNat, "from 5"),
        (|it| (40_000..47_000).contains(&it.tuples[2].sport), Field::SourcePortAfterNat, "from 4"),
        (|it| header(it, Field::TunnelSourcePort) % 4 == 3, Field::TunnelSourcePort, "3 modulo 4"),
        (|it| header(it, Field::LargestRequest) > 1_000, Field::LargestRequest, "bytes or more"),
        (
            |it| is(it.hops[0].tunnel.as_ref().unwrap().dst, "192.0.2.11"),
            Field::TunnelDestination,
            "192.0.2.11",
        ),
        (|it| it.hops[0].device.as_deref() == Some("eth1"), Field::Device, "eth1 on a"),
        (|it| (20..30).contains(&it.first_seen.as_second()), Field::StartTime, "00:00:20.0 and 00:00:29.0"),
    ];
    for (fails, field, words) in faults {
        for seed in 0..5 {
            let comparison = find(flows(seed, 80), fails).unwrap();
            let best = comparison.differences.first().map(|best| (best.field, best.delivered));
            assert_eq!(best, Some((field, 0)), "seed {seed}: {comparison:?}");
            assert!(comparison.summary.contains(words), "{words} in {}", comparison.summary);
        }
    }
}

#[test]
fn it_looks_at_other_targets_where_all_flows_to_one_failed() {
    let with = |change: fn(&mut FlowReport)| {
        let changed = flows(0, 40).enumerate().map(|(n, mut flow)| {
            (flow.tuples, flow.server.address) = (Vec::new(), flow.dst);
            if n % 2 == 1 {
                change(&mut flow);
            }
            flow
        });
        let comparison = find(changed, |flow| flow.first_seen.as_second() % 2 == 1).unwrap();
        (comparison.scope, comparison.differences[0].field)
    };
    assert_eq!(with(|flow| flow.proto = "udp".into()), (Scope::Nodes, Field::Protocol));
    assert_eq!(with(|flow| flow.dport = Some(443)), (Scope::Nodes, Field::DestinationPort));
    let to_ipv6 = |flow: &mut FlowReport| {
        (flow.src, flow.dst) = ("fd00::1".parse().unwrap(), "fd00::2".parse().unwrap());
        flow.server.address = flow.dst;
    };
    assert_eq!(with(to_ipv6), (Scope::Nodes, Field::Family));
    let to_another_node = |flow: &mut FlowReport| {
        (flow.client.node, flow.server.node, flow.dport) =
            (None, Some("c".into()), Some(1 + flow.sport.unwrap()));
    };
    assert_eq!(with(to_another_node), (Scope::All, Field::ServerNode));
}

#[test]
fn a_backend_that_fails_only_at_times_is_named_with_the_overlap() {
    let fails = |it: &FlowReport| {
        is(it.server.address, "10.0.1.3") && !random(it.tuples[0].sport.into(), "").is_multiple_of(3)
    };
    let comparison = find(flows(0, 120), fails).unwrap();
    let best = &comparison.differences[0];
    assert!(best.field == Field::Backend && best.delivered > 0, "{comparison:?}");
    assert!(comparison.summary.contains(&format!("Only {} of", best.delivered)), "{}", comparison.summary);
}

#[test]
fn random_failures_rarely_show_a_difference_at_any_sample_size() {
    for (count, one_in) in [(2, 2), (4, 2), (8, 2), (12, 2), (12, 4), (30, 10), (60, 2), (100, 30)] {
        let shows_one = |&seed: &u64| {
            let fails = |it: &FlowReport| {
                random(seed << 32 | it.first_seen.as_second() as u64, "fails").is_multiple_of(one_in)
            };
            find(flows(seed, count), fails).is_some_and(|comparison| !comparison.differences.is_empty())
        };
        let false_alarms = (0..200).filter(shows_one).count();
        assert!(false_alarms <= 6, "{false_alarms} of 200, with one in {one_in} of {count} flows failing");
    }
}

#[test]
fn too_few_flows_give_no_comparison_and_enough_random_ones_say_so() {
    assert_eq!(find(flows(0, 4), |it| it.first_seen.as_second() > 1), None);
    assert_eq!(find(flows(0, 300), |it| it.first_seen.as_second() == 299), None);
    assert_eq!(find(flows(0, 50), |_| true), None);
    let comparison = find(flows(0, 100), |it| it.first_seen.as_second() % 5 == 0).unwrap();
    assert_eq!((comparison.failed, comparison.delivered, comparison.differences), (20, 80, Vec::new()));
}

#[test]
fn a_flow_that_died_early_does_not_differ_by_what_it_never_reached() {
    let fails = |it: &FlowReport| it.first_seen.as_second() % 3 == 0;
    let cut_short = flows(0, 90).map(|mut flow| {
        if fails(&flow) {
            flow.tuples.truncate(2);
            (flow.hops, flow.headers) = (Vec::new(), HeaderFields(vec![(Field::LargestRequest, 60)]));
        }
        flow
    });
    assert_eq!(find(cut_short, fails).unwrap().differences, []);
}

#[test]
fn many_flows_are_sampled_and_the_comparison_says_so() {
    let comparison = find(flows(0, 3_000), |it| is(it.server.address, "10.0.1.3")).unwrap();
    assert_eq!((comparison.failed, comparison.delivered, comparison.sampled), (MAX_FAILED_FLOWS, 500, true));
    assert_eq!(comparison.differences[0].field, Field::Backend);
}
