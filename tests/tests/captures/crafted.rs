//! Captures of what the lab does not make: a switch without routers, a mirror port, IPIP, and very many flows.

use std::fs;
use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use podpath_tests::pair::list;
use podpath_tests::pcap::{ACK, Connection, ETHERNET, Frame, RST, SYN, pcap};
use serde_json::Value;

use crate::{brief, flow, report};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("a vector takes all")
}

/// Of a little-endian pcap file with microseconds.
pub fn frames_of(file: &[u8]) -> Vec<Frame> {
    let (mut rest, mut frames) = (&file[24..], Vec::new());
    while let Some((header, after)) = rest.split_first_chunk::<16>() {
        let [seconds, micros, length, _] =
            [0, 1, 2, 3].map(|field| u32::from_le_bytes(header.as_chunks().0[field]));
        let Some((frame, after)) = after.split_at_checked(length as usize) else { break };
        frames.push((u64::from(seconds) * 1_000_000 + u64::from(micros), frame.to_vec()));
        rest = after;
    }
    frames
}

fn report_on(captures: &[(&str, Vec<Frame>)]) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    for (name, frames) in captures {
        fs::write(folder.path().join(format!("{name}.pcap")), pcap(ETHERNET, false, frames.iter().cloned()))?;
    }
    report(&[folder.path().into()])
}

fn shifted(frames: &[Frame], micros: impl Fn(&[u8]) -> u64) -> Vec<Frame> {
    let mut frames: Vec<Frame> =
        frames.iter().map(|(time, frame)| (time + micros(frame), frame.clone())).collect();
    frames.sort_by_key(|&(time, _)| time);
    frames
}

/// By its source port.
fn is_request(frame: &[u8]) -> bool {
    frame[34..36] != [0, 80]
}

fn unanswered_syns(connection: &mut Connection) -> Vec<Frame> {
    let first = connection.send(true, SYN, 0);
    vec![first.clone(), (first.0 + 1_000_000, first.1)]
}

#[test]
fn on_one_switch_an_answered_flow_shows_the_order_and_else_the_clocks_are_named() -> Result<()> {
    let (healthy, syns) = (Connection::new(1, 80).whole(100), unanswered_syns(&mut Connection::new(2, 81)));
    let sport = Connection::new(2, 81).sport;
    // The server's clock is behind, and its name comes first.
    let both = |frames: &[Frame]| {
        [
            ("z-client", shifted(frames, |it| if is_request(it) { 5000 } else { 5020 })),
            ("server", shifted(frames, |_| 10)),
        ]
    };
    let with_healthy = report_on(&both(&[healthy, syns.clone()].concat()))?;
    let failed = flow(&with_healthy, sport);
    assert_eq!((&*brief(failed), &failed["verdict"]["evidence"]), ("unknown - server", &"observed".into()));

    let alone = report_on(&both(&syns))?;
    let verdict = &flow(&alone, sport)["verdict"];
    assert!(
        verdict["evidence"] == "inferred" && verdict["why"].to_string().contains("clocks"),
        "{verdict:#}"
    );
    Ok(())
}

#[test]
fn a_packet_before_and_after_a_router_is_no_retransmission() -> Result<()> {
    let mut connection = Connection::new(1, 80);
    let routed = |(time, mut frame): Frame| {
        let before = frame.clone();
        frame[22] -= 1;
        [(time, before), (time + 5, frame)]
    };
    let report = report_on(&[("mirror", connection.whole(100).into_iter().flat_map(routed).collect())])?;
    let flow = flow(&report, connection.sport);
    assert_eq!(
        (&flow["verdict"]["outcome"], &flow["timing"]["retransmissions"]),
        (&"delivered".into(), &0.into())
    );
    Ok(())
}

#[test]
fn a_segment_that_one_capture_missed_is_not_lost() -> Result<()> {
    let all = Connection::new(1, 80).whole(10_000);
    let mut lacking = shifted(&all, |frame| if is_request(frame) { 0 } else { 20 });
    lacking.remove(6);
    let report = report_on(&[("client", lacking), ("server", all)])?;
    assert_eq!(report["flows"][0]["verdict"]["degraded"], Value::Null, "{report:#}");
    let paths = list(&report["paths"]);
    assert!(paths.len() == 2 && paths.iter().all(|path| path["sent"] == path["arrived"]), "{report:#}");
    Ok(())
}

#[test]
fn ipip_and_flannels_vxlan_are_looked_into() -> Result<()> {
    let mut connection = Connection::new(1, 80);
    let frames = [connection.send(true, SYN, 0), connection.send(false, RST | ACK, 0)];
    for (kind, protocol) in [("ipip", 4), ("vxlan", 17)] {
        let wrap = |(time, frame): &Frame| {
            let vxlan = [&[200, 0, 0x21, 0x18, 0, 0, 0, 0, 8, 0, 0, 0, 0, 0, 1, 0], &frame[..14]].concat();
            let inner = [if kind == "vxlan" { &vxlan[..] } else { &[] }, &frame[14..]].concat();
            let outer = [
                0x45,
                0,
                0,
                20 + inner.len() as u8,
                0,
                0,
                0,
                0,
                64,
                protocol,
                0,
                0,
                192,
                0,
                2,
                1,
                192,
                0,
                2,
                2,
            ];
            (*time, [&frame[..14], &outer, &inner].concat())
        };
        let report = report_on(&[("node", frames.iter().map(wrap).collect())])?;
        let flow = flow(&report, connection.sport);
        assert_eq!(
            (&flow["verdict"]["outcome"], &flow["hops"][0]["tunnel"]["kind"]),
            (&"refused".into(), &kind.into())
        );
    }
    Ok(())
}

#[test]
fn a_flood_of_flows_hides_no_other() -> Result<()> {
    let refused = |number, port| {
        let mut connection = Connection::new(number, port);
        [connection.send(true, SYN, 0), connection.send(false, RST | ACK, 0)]
    };
    let mut frames: Vec<Frame> = (0..51_000).flat_map(|number| refused(number, 80)).collect();
    let mut odd = Connection::new(45_000, 81);
    frames.extend(unanswered_syns(&mut odd));
    frames.sort_by_key(|&(time, _)| time);
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("busy.pcap"), pcap(ETHERNET, false, frames))?;
    let run = podpath_tests::pair::plain().report(&[folder.path().into()], None, &[])?;
    assert!(run.stdout.contains(":81") && run.stdout.contains(" refused, 1 unknown."), "{run:?}");
    let counts = regex::Regex::new(r"kept ([\d,]+) flows.*left out ([\d,]+)")?;
    let warning = run.stderr.split_whitespace().collect::<Vec<_>>().join(" ").replace(',', "");
    let (_, counts) = counts.captures(&warning).expect("a warning").extract::<2>();
    assert_eq!(counts[0].parse::<u32>()? + counts[1].parse::<u32>()?, 51_001);
    Ok(())
}

#[test]
fn a_capture_that_ends_while_an_end_waits_is_no_delivery() -> Result<()> {
    let mut waiting = Connection::new(1, 80);
    let mut frames = waiting.open();
    frames.push(waiting.send(false, ACK, 0));
    assert_eq!(brief(flow(&report_on(&[("node", frames)])?, waiting.sport)), "unknown - node");

    // The full segment of an answer never gets here, and its short last one does.
    let mut holed = Connection::new(2, 80);
    let mut frames = holed.open();
    frames.push(holed.send(false, ACK, 0));
    let (time, asks_again) = holed.send(true, ACK, 0);
    frames.extend([holed.answer(2000).remove(1), (time + 1000, asks_again)]);
    frames.extend(Connection::new(40_000, 443).whole(100));
    assert_eq!(brief(flow(&report_on(&[("node", frames)])?, holed.sport)), "unknown - node");
    Ok(())
}
