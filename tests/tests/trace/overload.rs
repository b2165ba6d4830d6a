//! More events than podpath can take: a reader that is stopped, a flood of drops, and a port scan.
//! The benchmark has a scan of every port, which takes too long without optimisation.

use std::net::IpAddr;

use anyhow::Result;
use nix::sys::signal::Signal;
use podpath_lab::Seen;
use podpath_tests::load::spray;
use podpath_tests::pair::{OPEN, Pair, list, records, verdict};
use podpath_tests::usage::Usage;

use crate::*;

/// Makes three events of each datagram on node `b`: it is sent, received and dropped. They go to multicast groups,
/// which are in no flow, so that judging them takes no time.
fn noise(pair: &Pair, groups: u16, each: u16) -> Result<()> {
    let node = pair.lab.at("b")?;
    node.run("ip route add 239.0.0.0/8 dev lo && iptables-nft -t raw -I PREROUTING -i lo -j DROP")?;
    let group = |number: u16| IpAddr::from([239, 1, (number >> 8) as u8, number as u8]);
    node.enter(|| {
        spray((0..groups).flat_map(|number| (0..each).map(move |port| (group(number), 10_000 + port))))
    })
}

fn stop(trace: &mut Trace) -> Result<()> {
    trace.signal(Signal::SIGSTOP)?;
    let status = format!("/proc/{}/status", trace.id());
    wait_for("podpath to stop", || Ok(std::fs::read_to_string(&status)?.contains("(stopped)")))
}

#[test]
fn an_overflowing_ring_is_counted_exactly() -> Result<()> {
    const SENT: u16 = 20_000;
    let pair = Pair::up()?;
    let mut trace = trace_b(&pair, &["--to", "239.0.0.0/8"])?;
    stop(&mut trace)?;
    noise(&pair, 1, SENT)?;
    trace.signal(Signal::SIGCONT)?;
    let run = trace.stop()?;

    let records = records(file(&pair))?;
    let kept = records.iter().filter(|record| record["record"] == "event").count() as u64;
    let losses = || records.iter().filter(|record| record["record"] == "loss");
    let count = |record: &Value| record["events"].as_u64();
    // The kernel's count of skipped probes is the whole machine's.
    let crowded_out: u64 = losses().filter(|loss| loss["why"] != "recursion").filter_map(count).sum();
    assert!(crowded_out > 0);
    assert_eq!(kept + crowded_out, 3 * u64::from(SENT));
    let lost: u64 = losses().filter_map(count).sum();
    assert!(run.stderr.contains(&format!("{lost} events were lost")), "{}", run.stderr);
    Ok(())
}

#[test]
fn no_flow_is_called_lost_for_events_that_were() -> Result<()> {
    let pair = Pair::up()?;
    let web = pair.lab.ip("web")?;
    firewall(&pair, "-I")?;
    let mut recording =
        pair.lab.record(&plain(), &["a", "b"], &["--to", &web.to_string(), "--to", "239.0.0.0/8"])?;
    stop(&mut recording.traces[1])?;
    // Ever new pairs of addresses take the room that the ring keeps back from a single flood.
    noise(&pair, 500, 60)?;
    let (delivered, dropped) = (pair.call(OPEN, Seen::Answered)?, pair.call(BLOCKED, Seen::Timeout)?);
    recording.traces[1].signal(Signal::SIGCONT)?;

    let report = report(&recording.stop()?)?;
    assert!(list(&report["nodes"]).iter().any(|node| node["lost_events"].as_u64() > Some(0)));
    assert_eq!(verdict(&report, delivered)?["outcome"], "delivered");
    assert_eq!(verdict(&report, dropped)?["outcome"], "unknown");
    assert!(!outcomes(&report).contains(&"lost"));
    Ok(())
}

/// Node `a` floods `web` with datagrams that `b` drops, and meanwhile `client` meets a fault of its own.
/// Gives the recording's size.
fn amid(ports: impl Iterator<Item = u16> + Clone + Sync) -> Result<u64> {
    let pair = Pair::up()?;
    let web = pair.lab.ip("web")?;
    pair.lab.at("b")?.run("iptables-nft -t raw -I PREROUTING -i vxlan.calico -p udp -j DROP")?;
    let trace = trace_b(&pair, &[])?;
    let at_rest = Usage(trace.id()).resident_mib()?;
    let flood = || pair.lab.at("a")?.enter(|| spray(ports.clone().map(|port| (web, port))));
    flood()?;
    firewall(&pair, "-I")?;
    let port = std::thread::scope(|scope| {
        scope.spawn(|| flood().expect("a flood"));
        pair.call(BLOCKED, Seen::Timeout)
    })?;
    wait_for("the other fault's verdict", || Ok(trace.stdout()?.contains(&format!(":{BLOCKED}"))))?;
    let grown = Usage(trace.id()).resident_mib()? - at_rest;
    assert!(grown < 48.0, "podpath grew by {grown} MiB");
    let run = trace.stop()?;
    assert!(run.stdout.contains(RULE) && run.stdout.lines().count() < 300, "{}", run.stdout);
    assert_names_the_rule(verdict(&report(&[file(&pair)])?, port)?);
    Ok(file(&pair).metadata()?.len())
}

#[test]
fn a_flood_of_drops_takes_little_room_and_hides_no_other_fault() -> Result<()> {
    let size = amid(std::iter::repeat_n(9000, 20_000))?;
    assert!(size < 300_000, "{size} bytes");
    Ok(())
}

#[test]
fn a_port_scan_takes_bounded_room_and_hides_no_other_fault() -> Result<()> {
    let size = amid(10_000..10_500)?;
    assert!(size < 1_000_000, "{size} bytes");
    Ok(())
}
