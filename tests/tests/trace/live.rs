//! Verdicts while the trace runs, the exit code at its end, and which packets it keeps.

use std::collections::BTreeMap;

use anyhow::Result;
use podpath_lab::{Client, Connection, Protocol, Seen, Service, Wiring};
use podpath_tests::load::PingPong;
use podpath_tests::pair::{CLOSED, OPEN, Pair, list, plain, records, verdict};
use serde_json::Value;

use crate::*;

#[test]
fn a_verdict_is_printed_before_the_trace_ends() -> Result<()> {
    let pair = Pair::up()?;
    firewall(&pair, "-I")?;
    let trace = trace_b(&pair, &[])?;
    pair.call(OPEN, Seen::Answered)?;
    wait_for("a delivered flow", || Ok(trace.stdout()?.contains("delivered")))?;
    pair.call(BLOCKED, Seen::Timeout)?;
    wait_for("a dropped flow", || Ok(trace.stdout()?.contains("dropped on b")))?;
    let run = trace.stop()?;
    assert_exit(&run, 1);
    assert!(run.stdout.contains(RULE), "{}", run.stdout);
    Ok(())
}

#[test]
fn the_exit_code_is_0_for_delivered_flows_and_3_for_none() -> Result<()> {
    let pair = Pair::up()?;
    let (port, other) = (OPEN.to_string(), CLOSED.to_string());
    let traces =
        [trace_b(&pair, &["--port", &port])?, plain().trace(pair.lab.at("b")?, &["--port", &other])?];
    pair.call(OPEN, Seen::Answered)?;
    for (trace, code) in traces.into_iter().zip([0, 3]) {
        assert_exit(&trace.stop()?, code);
    }
    Ok(())
}

#[test]
fn a_trace_says_what_a_report_on_its_recording_says() -> Result<()> {
    let pair = Pair::up()?;
    firewall(&pair, "-I")?;
    let trace = trace_b(&pair, &["-o", "json"])?;
    let calls = [(OPEN, Seen::Answered), (CLOSED, Seen::Refused), (BLOCKED, Seen::Timeout)];
    let ports = calls.into_iter().map(|(port, seen)| pair.call(port, seen)).collect::<Result<Vec<_>>>()?;
    let (live, later) = (trace.stop()?.json()?, report(&[file(&pair)])?);
    assert_eq!(outcomes(&later), ["delivered", "refused", "dropped"]);
    assert_eq!(list(&live["flows"]).len(), 3);
    let gist = |verdict: &Value| ["outcome", "cause", "node", "summary"].map(|field| verdict[field].clone());
    for port in ports {
        assert_eq!(gist(verdict(&live, port)?), gist(verdict(&later, port)?));
    }
    Ok(())
}

#[test]
fn a_bulk_flow_is_thinned_and_what_was_skipped_is_counted() -> Result<()> {
    const TRIPS: u64 = 2000;
    let pair = Pair::up()?;
    let flow =
        PingPong::new(pair.lab.at("client")?, pair.lab.at("web")?, (pair.lab.ip("web")?, OPEN).into())?;
    let (trace, began) = (trace_b(&pair, &[])?, Instant::now());
    (1..TRIPS).try_for_each(|_| flow.round_trip())?;
    // The last packet has a token, and so carries the last count.
    std::thread::sleep(Duration::from_millis(200));
    flow.round_trip()?;
    let allowed = 32 + began.elapsed().as_millis() as u64 / 100;
    trace.stop()?;

    let mut points: BTreeMap<String, (u64, u64)> = BTreeMap::new();
    for event in records(file(&pair))?.iter().filter(|record| record["record"] == "event") {
        let point =
            format!("{} {} {} {}", event["kind"], event["netns"], event["device"], event["packet"]["tuple"]);
        let (recorded, skipped) = points.entry(point).or_default();
        (*recorded, *skipped) = (*recorded + 1, *skipped + event["skipped"].as_u64().unwrap_or(0));
    }
    assert_eq!(points.len(), 8, "{points:#?}");
    assert!(
        points.values().all(|&(recorded, skipped)| recorded <= allowed && recorded + skipped == TRIPS),
        "{points:#?}"
    );
    Ok(())
}

#[test]
fn a_connection_older_than_the_trace_is_matched_by_its_address_before_nat() -> Result<()> {
    let pair = Pair::of(Pair::cluster(Wiring::CALICO).service(Service::new("web", Protocol::Tcp, 80, OPEN)))?;
    let (node, service) = (pair.lab.at("a")?, pair.lab.ip("svc/web")?);
    let connect = |to| Connection::new(Client::tcp(to).connect(node)?, patience());
    let (direct, translated) = (connect((pair.lab.ip("web")?, OPEN))?, connect((service, 80))?);
    let trace = plain().trace(node, &["--to", &service.to_string(), "-o", "json"])?;
    (0..5).try_for_each(|_| direct.echo(100).and_then(|()| translated.echo(100)))?;
    let report = trace.stop()?.json()?;
    assert_eq!(outcomes(&report), ["delivered"], "{report:#}");
    assert_eq!(report["flows"][0]["dst"], service.to_string());
    Ok(())
}
