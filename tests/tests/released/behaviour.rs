//! What a program does with the released items: write and read recordings, and replay rules.

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result};
use podpath::netfilter::{Decision, Query, Ruleset, SavedFile, Way, parse_routes};
use podpath::recording::*;
use podpath_tests::pair::{list, records};
use serde_json::{Value, json};

use crate::{fixture, run};

fn tuple(dst: &str) -> Result<Tuple> {
    Ok(Tuple { proto: Proto::TCP, src: "192.0.2.9".parse()?, sport: 40000, dst: dst.parse()?, dport: 80 })
}

fn header() -> Result<Header> {
    let net = "192.0.2.0/24".parse()?;
    Ok(Header {
        id: "0123456789abcdef".into(),
        podpath: "0.1.0".into(),
        node: "node-a".into(),
        kernel: "6.1.0".into(),
        started: "2026-01-02T03:04:05Z".parse()?,
        ready: Time(1),
        filter: Filter {
            to: vec![Target { net: Some(net), port: Some(80), proto: Some(Proto::TCP) }],
            from: vec![net],
            ports: vec![80],
            protos: vec![Proto::TCP],
            vxlan_ports: vec![4789],
        },
        budget: Budget { burst: 32, refill_ms: 100 },
        features: Features { receives: true, drops: true, hooks: true, ..Features::default() },
        failures_only: true,
        limits: vec!["a limit".into()],
    })
}

/// A SYN in every kind of event, hook, verdict and conntrack state.
fn events() -> Result<Vec<Event>> {
    let original = tuple("192.0.2.1")?;
    let hooks = [Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Output, Hook::Postrouting];
    let verdicts = [HookVerdict::Accept, HookVerdict::Drop, HookVerdict::Stolen];
    let mut kinds = vec![EventKind::Receive, EventKind::Transmit, EventKind::Drop(SiteId(1))];
    kinds.extend(hooks.map(EventKind::HookEntry));
    kinds.extend(verdicts.map(|verdict| EventKind::HookVerdict(Hook::Input, verdict)));
    let states = [None, Some(CtState::New), Some(CtState::Established), Some(CtState::Related)];
    let entry = |state| Conntrack { state, is_reply: true, status: 8, original, reply: original.reversed() };
    let syn =
        hex::decode("450000280001400040060000c0000209c00002019c40005000000001000000005002ffff00000000")?;
    let event = |(kind, state): (EventKind, Option<CtState>)| Event {
        time: Time(2),
        kind,
        netns: NetnsId(3),
        device: Some(IfIndex(4)),
        input_device: Some(IfIndex(5)),
        route_device: Some(IfIndex(6)),
        mark: Mark(7),
        length: 40,
        gso_size: 9,
        conntrack: state.map(entry),
        untracked: state.is_none(),
        skipped: 10,
        headers: syn.clone().into(),
    };
    Ok(kinds.into_iter().zip(states.into_iter().cycle()).map(event).collect())
}

/// A snapshot with every field and every enum value, as `inspect` prints it.
fn snapshot() -> Value {
    let tunnel = json!({
        "vni": 1, "port": 4789, "local": "192.0.2.1", "remote": "192.0.2.2", "underlay": 2,
        "peers": [{"endpoint": "192.0.2.2:51820", "allowed": ["10.42.1.0/24"]}],
    });
    let link = json!({
        "index": 4, "name": "tunnel", "kind": "vxlan", "loopback": true, "up": true, "carrier": true,
        "mtu": 1450, "mac": "02:00:00:00:00:01", "master": 3, "lower": 2, "to_pod": true, "tunnel": tunnel,
        "driver": "vxlan", "offloads": ["tx-checksumming"], "programs": ["xdp filter"],
    });
    let kinds = "unicast local broadcast anycast multicast blackhole unreachable prohibit throw other";
    let route = |kind| {
        json!({
            "table": 254, "destination": "10.42.1.0/24", "kind": kind, "source": "192.0.2.1", "metric": 1,
            "next_hops": [{"device": 4, "gateway": "10.42.1.1"}], "protocol": 80, "mtu": 1400,
        })
    };
    let actions = json!([{"table": 100}, {"goto": 200}, "blackhole", "unreachable", "prohibit", "other"]);
    let rule = |action| {
        json!({
            "ipv6": true, "priority": 10, "invert": true, "from": "2001:db8::/64", "to": "2001:db8:1::/64",
            "input": "eth0", "output": "eth1", "mark": [1, 3], "suppress_prefix_length": 0, "partial": true,
            "action": action,
        })
    };
    let sources = "iptables-legacy ip6tables-legacy iptables-nft ip6tables-nft nftables ipset";
    let dump = |source| json!({"source": source, "text": format!("# {source}")});
    json!({
        "record": "snapshot", "time": 11, "finished": 12, "netns": 3, "host_device": 13, "links": [link],
        "addresses": [{"device": 4, "net": "10.42.0.1/24"}],
        "routes": kinds.split(' ').map(route).collect::<Vec<_>>(),
        "routing_rules": list(&actions).iter().map(rule).collect::<Vec<_>>(),
        "sysctls": {"net.ipv4.ip_forward": "1"},
        "neighbours": [{"device": 4, "address": "10.42.1.1", "mac": "02:00:00:00:00:02", "state": "permanent"}],
        "fdb": [{"device": 4, "mac": "02:00:00:00:00:02", "remote": "192.0.2.2", "port": 8472, "vni": 2}],
        "counters": {"TcpExtListenOverflows": 1},
        "listeners": [{"proto": 6, "address": "::", "port": 80, "queued": 1, "backlog": 128, "ipv6_only": true}],
        "virtual_servers": [{"proto": 6, "address": "10.43.0.1:80", "backends": ["10.42.1.2:8080"]}],
        "firewall": {"dumps": sources.split(' ').map(dump).collect::<Vec<_>>(), "unread": [["ipset", "why"]]},
        "gaps": ["a gap"],
    })
}

fn every_record() -> Result<Vec<Record>> {
    use LossKind::*;
    let site = DropSite { id: SiteId(1), function: Some("ip_rcv".into()), reason: Some("IP_CSUM".into()) };
    let loss = |why| Record::Loss(Loss { from: Time(14), to: Time(15), events: 16, why, only_drops: true });
    let mut records = vec![Record::DropSite(site)];
    records.extend(events()?.into_iter().map(Record::Event));
    records.push(Record::Snapshot(Arc::new(serde_json::from_value(snapshot())?)));
    records.extend([RingFull, Recursion, Unreadable, Flood, Overwritten].map(loss));
    records
        .extend([Record::Tick { time: Time(17) }, Record::End(End { time: Time(18), why: "Ctrl-C".into() })]);
    Ok(records)
}

fn assert_holds_every_record(reader: Reader<impl Read>) -> Result<()> {
    assert_eq!(*reader.header(), header()?);
    assert_eq!(reader.collect::<Result<Vec<_>, _>>()?, every_record()?);
    Ok(())
}

/// Whether `current` has all that `released` has.
fn includes(current: &Value, released: &Value) -> bool {
    match (current, released) {
        (Value::Object(current), Value::Object(released)) => {
            released.iter().all(|(field, inner)| current.get(field).is_some_and(|it| includes(it, inner)))
        }
        (Value::Array(current), Value::Array(released)) => {
            current.len() == released.len() && current.iter().zip(released).all(|(a, b)| includes(a, b))
        }
        _ => current == released,
    }
}

#[test]
fn what_is_written_is_read_back() -> Result<()> {
    let mut writer = Writer::new(Vec::new(), &header()?)?;
    for record in every_record()? {
        writer.write(&record)?;
    }
    let bytes = writer.finish()?;
    assert_holds_every_record(Reader::new(bytes.as_slice())?)
}

/// The released `Writer` wrote this file from [`every_record`].
#[test]
fn what_the_release_wrote_is_read_back() -> Result<()> {
    let file = fixture("every-record.podpath");
    assert_holds_every_record(Reader::open(&file)?)?;
    let printed = records(&file)?;
    assert!(printed.iter().any(|record| includes(record, &snapshot())), "{printed:#?}");
    Ok(())
}

#[test]
fn a_released_check_folder_opens_whole() -> Result<()> {
    let log: Value = serde_json::from_slice(&std::fs::read(fixture("check/check.json"))?)?;
    let output = run("report check -o json")?;
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    let report: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(report["check"]["target"], log["target"]);
    assert_eq!(list(&report["nodes"]).len(), 3);
    let trials = list(&report["check"]["trials"]);
    assert_eq!(trials.len(), list(&log["attempts"]).len());
    assert!(trials.iter().all(|trial| trial["flow"].is_u64()), "{trials:#?}");
    assert!(list(&report["flows"]).iter().any(|flow| flow["service"] == "shop/web"));
    Ok(())
}

#[test]
fn replay_takes_the_way_from_the_hosts_routes() -> Result<()> {
    let ruleset = Ruleset::from_saved(&[SavedFile::read(&fixture("node.rules"))?], false)?;
    let host = parse_routes(
        "default via 192.0.2.254 dev eth0\n\
         10.42.0.0/24 dev cni0 scope link src 10.42.0.1\n\
         192.0.2.0/24 dev eth0 scope link src 192.0.2.1\n",
    )?;
    for (dst, result, chain) in [
        ("10.42.0.7", Decision::Drop, "FORWARD"),
        ("198.51.100.7", Decision::Accept, "FORWARD"),
        ("192.0.2.1", Decision::Accept, "INPUT"),
    ] {
        let query =
            Query { input: Some("eth0"), host: Some(&host), ..Query::new(tuple(dst)?, Way::Received) };
        let replay = ruleset.replay(&query);
        let rule = replay.certain().and_then(|ending| ending.rule.as_ref());
        let rule = rule.with_context(|| format!("no rule decides for {dst}: {replay:#?}"))?;
        assert_eq!((replay.result, rule.chain.as_str()), (result, chain), "{dst}");
    }
    Ok(())
}
