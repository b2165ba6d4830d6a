//! A live trace and a later report tell the same story, also of thousands of connections and of lost events.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use podpath_lab::wire::Conditions;
use podpath_lab::{Lab, Recording, Trace, Wiring, in_parallel, patience};
use podpath_tests::load::{ShortCalls, paced};
use podpath_tests::pair::{Pair, list, plain};
use serde_json::Value;

use crate::files::{FileServer, ask, read};
use crate::{add_wire, describe, has_wire, is_called_failed, keep, outcome, report};

const FIRST_PORT: u16 = 20_000;

fn record(lab: &Lab) -> Result<Recording> {
    lab.record(&plain(), &["a", "b"], &["-o", "json"])
}

/// What each node printed live, and then the report on both, each with its name.
fn all_accounts(recording: Recording) -> Result<[(&'static str, Value); 3]> {
    let (files, live) = recording.finish()?;
    keep(&thread::current().name().unwrap_or_default().replace("::", "-"), &files)?;
    Ok([("a, live", live[0].json()?), ("b, live", live[1].json()?), ("the report", report(&files)?)])
}

fn lost_events(account: &Value) -> u64 {
    list(&account["nodes"]).iter().filter_map(|node| node["lost_events"].as_u64()).sum()
}

/// Each connection has a port of its own, and each is answered or the test ends.
fn call(lab: &Lab, server: &ShortCalls, numbers: Range<u16>, rate: u32) -> Result<()> {
    let each = |index| server.call(FIRST_PORT + numbers.start + index as u16);
    lab.at("client")?.enter(|| paced(numbers.len() as u32, rate, each).map(drop))
}

/// No connection is there twice, turned around, on a wrong node or called failed.
fn assert_healthy_and_in_place(name: &str, account: &Value) {
    let flows = list(&account["flows"]);
    let is_on = |end: &Value, node: &str| end["node"].is_null() || end["node"] == node;
    let in_place =
        |flow: &Value| flow["dport"] == 8080 && is_on(&flow["client"], "a") && is_on(&flow["server"], "b");
    let wrong: Vec<_> = flows.iter().filter(|flow| !in_place(flow) || is_called_failed(flow)).collect();
    assert!(
        wrong.is_empty(),
        "{name}: {} of {} flows are wrong, such as {:#}",
        wrong.len(),
        flows.len(),
        wrong[0]
    );
    let ports: BTreeSet<_> = flows.iter().map(|flow| flow["sport"].as_u64()).collect();
    assert_eq!(flows.len(), ports.len(), "{name} has more flows than connections");
}

/// Waits until all of its threads have been found asleep several times in a row.
fn wait_until_idle(trace: &Trace) -> Result<()> {
    let (began, mut idle) = (Instant::now(), 0);
    while idle < 5 {
        ensure!(began.elapsed() < patience(), "podpath does not catch up");
        thread::sleep(Duration::from_millis(20));
        idle += 1;
        for task in fs::read_dir(format!("/proc/{}/task", trace.id()))? {
            if fs::read_to_string(task?.path().join("status"))
                .is_ok_and(|status| status.contains("(running)"))
            {
                idle = 0;
            }
        }
    }
    Ok(())
}

fn short_calls() -> Result<(Lab, ShortCalls)> {
    let lab = Lab::up(Pair::cluster(Wiring::CALICO))?;
    let server = ShortCalls::new(lab.at("web")?, SocketAddr::new(lab.ip("web")?, 8080))?;
    Ok((lab, server))
}

#[test]
fn thousands_of_short_connections_are_as_many_flows() -> Result<()> {
    const CALLS: u16 = 3000;
    // The ring holds a batch, so that a busy machine does not make it overflow.
    const BATCH: u16 = 250;
    let (lab, server) = short_calls()?;
    let recording = record(&lab)?;
    for first in (0..CALLS).step_by(BATCH.into()) {
        call(&lab, &server, first..first + BATCH, 1000)?;
        recording.traces.iter().try_for_each(wait_until_idle)?;
    }
    for (name, account) in all_accounts(recording)? {
        assert_healthy_and_in_place(name, &account);
        let delivered = list(&account["flows"]).iter().filter(|flow| outcome(flow) == "delivered").count();
        // The kernel may still skip a probe. Each lost event excuses one connection at most.
        let lost = lost_events(&account);
        assert!(
            delivered as u64 + lost >= CALLS.into(),
            "{name}: {delivered} delivered, and {lost} events lost"
        );
    }
    Ok(())
}

#[test]
fn after_a_ring_overflow_each_end_stays_on_its_node() -> Result<()> {
    const BURST: u16 = 2000;
    let (lab, server) = short_calls()?;
    let mut recording = record(&lab)?;
    // First one ring overflows, and then the other: each node has connections that the other lacks in whole or part.
    for (trace, first) in recording.traces.iter_mut().zip([0, BURST]) {
        trace.signal(Signal::SIGSTOP)?;
        call(&lab, &server, first..first + BURST - 200, 2000)?;
        trace.signal(Signal::SIGCONT)?;
        call(&lab, &server, first + BURST - 200..first + BURST, 2000)?;
    }
    for (name, account) in all_accounts(recording)? {
        assert!(lost_events(&account) > 0, "{name}: the ring did not overflow");
        assert_healthy_and_in_place(name, &account);
    }
    Ok(())
}

#[test]
fn cancelled_downloads_are_delivered_live_and_later() -> Result<()> {
    const DOWNLOADS: u32 = 30;
    if !has_wire() {
        return Ok(());
    }
    let lab = Lab::up(Pair::cluster(Wiring::CALICO))?;
    add_wire(&lab)?.set(Conditions::default().delay(Duration::from_millis(10)));
    let server = FileServer::start(&lab)?;
    let recording = record(&lab)?;
    lab.at("client")?.enter(|| {
        in_parallel::<_, _, ()>(0..DOWNLOADS, |number| {
            thread::sleep(Duration::from_millis(30) * number);
            Ok(read(&ask(server.address, 50_000_000, 0, patience())?, 1 + 5000 * u64::from(number))?)
        })
    })?;
    // A live trace gives its verdicts after a while, and those have to stand too.
    thread::sleep(Duration::from_millis(2500));
    for (name, account) in all_accounts(recording)? {
        let flows = list(&account["flows"]);
        assert_eq!(flows.len(), DOWNLOADS as usize, "{name}");
        let wrong: Vec<_> = flows.iter().filter(|flow| outcome(flow) != "delivered").map(describe).collect();
        assert!(wrong.is_empty(), "{name}: {wrong:#?}");
    }
    Ok(())
}
