//! Several nodes' recordings of one time.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use podpath_lab::{Client, FABRIC, Pod, Seen, Wiring};
use podpath_tests::pair::{CLOSED, OPEN, Pair, list, plain, verdict};
use serde_json::{Value, json};

use crate::{Parts, report};

/// Three nodes, with a flow that is delivered, one that is refused, one that is dropped and one that is lost.
fn recorded() -> Result<(Pair, [PathBuf; 3])> {
    let pair = Pair::of(Pair::cluster(Wiring::CALICO).node("c").pod(Pod::new("far", "c")))?;
    let lab = &pair.lab;
    lab.at("b")?.run("iptables-legacy -A FORWARD -p udp --dport 9 -j DROP")?;
    let recording = lab.record(&plain(), &["a", "b", "c"], &[] as &[&str])?;
    pair.call(OPEN, Seen::Answered)?;
    pair.call(CLOSED, Seen::Refused)?;
    Client::one_way((lab.ip("web")?, 9)).run(lab.at("far")?)?;
    lab.at(FABRIC)?.run(&format!("iptables-nft -A FORWARD -d {} -j DROP", lab.ip("c")?))?;
    assert_eq!(
        Client::tcp((lab.ip("far")?, OPEN)).awaiting(Seen::Timeout).run(lab.at("client")?)?.seen,
        Seen::Timeout
    );
    let files = recording.stop()?.try_into().ok().context("three files")?;
    Ok((pair, files))
}

/// Each flow's outcome and hops, by its ports.
fn findings(report: &Value) -> Vec<(String, String, String)> {
    let place =
        |hop: &Value| format!("{} {} {} {}", hop["node"], hop["device"], hop["event"], hop["direction"]);
    let mut flows: Vec<_> = (list(&report["flows"]).iter())
        .map(|flow| {
            let verdict = &flow["verdict"];
            let verdict =
                format!("{} {} {}", verdict["outcome"], verdict["cause"], verdict["node"]).replace('"', "");
            (
                verdict,
                format!("{} {}", flow["sport"], flow["dport"]),
                list(&flow["hops"]).iter().map(place).collect(),
            )
        })
        .collect();
    flows.sort();
    flows
}

fn with_clock_moved(file: &Path, minutes: i64) -> Result<PathBuf> {
    let moved = Parts::of(file)?.edit_header(|header| {
        let started: Timestamp = header["started"].as_str().context("no start")?.parse()?;
        header["started"] = (started + SignedDuration::from_mins(minutes)).to_string().into();
        Ok(())
    })?;
    moved.write(file.with_extension(format!("{minutes}.podpath")))
}

#[test]
fn order_copies_and_clocks_change_no_verdict() -> Result<()> {
    let (pair, [a, b, c]) = recorded()?;
    let plainly = report(&[&a, &b, &c])?;
    let expected = findings(&plainly.json()?);
    let verdicts: Vec<&str> = expected.iter().map(|(verdict, ..)| verdict.as_str()).collect();
    assert_eq!(
        verdicts,
        ["delivered null b", "dropped firewall b", "lost underlay a", "refused no_listener b"]
    );

    let copy = PathBuf::from(pair.file("copy of b.podpath"));
    fs::copy(&b, &copy)?;
    for files in [&[&c, &b, &a][..], &[&b, &a, &c], &[&c, &a, &b], &[&a, &a, &b, &c], &[&copy, &c, &a, &b]] {
        assert_eq!(report(files)?.stdout, plainly.stdout, "{files:?}");
    }

    for (of_b, of_c) in [(7, -11), (-4, 25)] {
        let skewed = report(&[&with_clock_moved(&c, of_c)?, &a, &with_clock_moved(&b, of_b)?])?;
        assert_eq!(findings(&skewed.json()?), expected, "clocks {of_b} and {of_c} minutes ahead");
        assert!(!skewed.stderr.contains("overlap"), "{}", skewed.stderr);
    }
    Ok(())
}

#[test]
fn a_skipped_drop_probe_hides_no_arrival() -> Result<()> {
    const LOSS: u8 = 5;
    let (_pair, [a, b, c]) = recorded()?;
    let losing = |file: &Path, events: u64, only_drops: bool| {
        let mut parts = Parts::of(file)?;
        let loss = json!({"from": 0, "to": 1_u64 << 40, "events": events, "why": "recursion", "only_drops": only_drops});
        parts.frames.insert(1, (LOSS, serde_json::to_vec(&loss)?));
        parts.write(file.with_extension(format!("{events}-{only_drops}.podpath")))
    };
    let is_lost = |a: &PathBuf, c: &PathBuf| -> Result<bool> {
        let findings = findings(&report(&[a, &b, c])?.json()?);
        Ok(findings.iter().any(|(verdict, ..)| verdict == "lost underlay a"))
    };
    assert!(is_lost(&a, &losing(&c, 50, true)?)?);
    assert!(!is_lost(&a, &losing(&c, 1, false)?)?);
    // The SYN was sent twice at least, so one unseen drop cannot account for it.
    assert!(is_lost(&losing(&a, 1, true)?, &c)?);
    assert!(!is_lost(&losing(&a, 50, true)?, &c)?);
    Ok(())
}

#[test]
fn recordings_of_different_times_get_a_warning_and_blame_no_network() -> Result<()> {
    let pair = Pair::up()?;
    let on_a = pair.lab.record(&plain(), &["a"], &[] as &[&str])?;
    pair.lab.at("b")?.run("iptables-legacy -A FORWARD -j DROP")?;
    let sport = pair.call(OPEN, Seen::Timeout)?;
    let a = on_a.stop()?.remove(0);
    let b = pair.lab.record(&plain(), &["b"], &[] as &[&str])?.stop()?.remove(0);

    assert!(report(&[&a, &b])?.stderr.contains("do not overlap"));
    let next_day = report(&[&a, &with_clock_moved(&b, 24 * 60)?])?;
    assert!(
        next_day.stderr.contains("warning") && next_day.stderr.contains("do not overlap"),
        "{next_day:?}"
    );
    assert_eq!(verdict(&next_day.json()?, sport)?["outcome"], "unknown");
    assert_eq!(next_day.status.code(), Some(3));
    Ok(())
}

/// The probes' clock is never shifted, and podpath's is.
#[test]
fn a_trace_in_a_time_namespace_keeps_true_times() -> Result<()> {
    if !Path::new("/proc/self/ns/time").exists() {
        podpath_tests::skip("time namespaces");
        return Ok(());
    }
    let pair = Pair::up()?;
    let file = PathBuf::from(pair.file("b.podpath"));
    let shifted =
        plain().through("unshare", &["--time", "--monotonic", "900", "--boottime", "900", "--kill-child"]);
    let call = format!(
        "nsenter --net={} bash -c ': <>/dev/tcp/{}/{CLOSED}'",
        pair.lab.at("client")?.path().display(),
        pair.lab.ip("web")?
    );
    let before = Timestamp::now();
    shifted
        .run(Some(pair.lab.at("b")?), &["trace", "-w", &file.to_string_lossy(), "--", "sh", "-c", &call])?
        .with_verdicts()?;
    let report = report(&[&file])?.json()?;
    assert_eq!(report["flows"][0]["verdict"]["cause"], "no_listener", "{report:#}");
    let seen: Timestamp = report["flows"][0]["first_seen"].as_str().context("no time")?.parse()?;
    assert!(before < seen && seen < Timestamp::now(), "{seen}");
    Ok(())
}
