//! `PODPATH_HELPER_READS`, which makes the probes read packets as they must on kernels before 6.17.

use podpath_lab::Podpath;
use podpath_tests::load::{PingPong, ShortCalls, spray};
use podpath_tests::pair::records;

use crate::*;

const TRACED: u16 = 7777;
const UNRELATED: u16 = 7778;
/// Node `b` translates this port to the traced one.
const TRANSLATED: u16 = 7779;
/// Node `b` drops datagrams to this port, which is traced too.
const DROPPED: u16 = 7780;

pub fn by_helper_reads() -> Podpath {
    plain().env("PODPATH_HELPER_READS", "1")
}

/// Each event without its time, in an order that does not depend on it.
fn events(file: &str) -> Result<Vec<Value>> {
    let mut events = records(file)?;
    events.retain(|record| record["record"] == "event");
    events.iter_mut().for_each(|event| event["time"] = Value::Null);
    events.sort_by_cached_key(Value::to_string);
    Ok(events)
}

fn send_traffic(Pair { lab, .. }: &Pair) -> Result<()> {
    let (client, web, address) = (lab.at("client")?, lab.at("web")?, lab.ip("web")?);
    for port in [TRACED, UNRELATED] {
        let calls = ShortCalls::new(web, (address, port).into())?;
        client.enter(|| calls.call(0))?;
    }
    let _receiver = web.enter(|| Ok(std::net::UdpSocket::bind((address, TRACED))?))?;
    client.enter(|| spray([TRACED, TRANSLATED, DROPPED].map(|port| (address, port))))?;
    PingPong::new(client, web, (address, UNRELATED).into())?.round_trip()
}

#[test]
fn a_trace_by_helper_reads_records_the_same_events_as_one_beside_it() -> Result<()> {
    let pair = Pair::up()?;
    let node = pair.lab.at("b")?;
    node.run(&format!("iptables-nft -I FORWARD -p udp --dport {DROPPED} -j DROP"))?;
    let translate = format!("-p udp --dport {TRANSLATED} -j DNAT --to-destination :{TRACED}");
    node.run(&format!("iptables-nft -t nat -I PREROUTING {translate}"))?;
    let start = |podpath: Podpath, file: &str| {
        let args = ["--port", &TRACED.to_string(), "--port", &DROPPED.to_string(), "-w", file];
        podpath.env("PODPATH_LOG", "info").trace(node, &args)
    };
    let (usual_file, forced_file) = (pair.file("usual.podpath"), pair.file("forced.podpath"));
    let (usual, forced) = (start(plain(), &usual_file)?, start(by_helper_reads(), &forced_file)?);
    send_traffic(&pair)?;
    usual.stop()?.with_verdicts()?;
    let said = forced.stop()?.with_verdicts()?.stderr;
    assert!(said.contains("the probes read packets by helper calls"), "{said}");

    let recorded = events(&forced_file)?;
    assert_eq!(recorded, events(&usual_file)?);
    for kind in ["receive", "transmit"] {
        assert!(recorded.iter().any(|event| event["kind"] == kind), "no {kind} in {recorded:#?}");
    }
    assert!(recorded.iter().any(|event| event["kind"]["drop"].is_number()), "no drop in {recorded:#?}");
    let has_port = |port| recorded.iter().any(|event| event["packet"]["tuple"]["dport"] == port);
    assert!(has_port(TRACED) && has_port(DROPPED) && !has_port(UNRELATED), "{recorded:#?}");
    let is_translated = |event: &Value| event["conntrack"]["original"]["dport"] == TRANSLATED;
    assert!(recorded.iter().any(is_translated), "{recorded:#?}");
    Ok(())
}
