//! Things that go wrong around a running trace.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use podpath_lab::Seen;
use podpath_tests::pair::{CLOSED, OPEN, Pair, list, plain, records, verdict};
use podpath_tests::surroundings::Surroundings;

use crate::trace_b;
use crate::untouched::eventually;

#[test]
fn the_disk_fills() -> Result<()> {
    let pair = Pair::up()?;
    let small_disk =
        Surroundings::host().after("mkdir /run/disk; mount -n -t tmpfs -o size=64k disk /run/disk");
    let trace = trace_b(&small_disk.podpath(), &pair, &["-w", "/run/disk/b.podpath"])?;
    let mut file = File::open(format!("/proc/{}/root/run/disk/b.podpath", trace.id()))?;
    let first = pair.call(CLOSED, Seen::Refused)?;
    eventually("the disk is full", || {
        (0..50).all(|_| pair.call(OPEN, Seen::Answered).is_ok())
            && file.metadata().is_ok_and(|file| file.len() == 64 << 10)
    });
    let run = trace.wait()?;
    assert_eq!(run.status.code(), Some(2), "{}", run.stderr);
    assert!(run.stderr.contains("No space left") && run.stderr.contains("b.podpath"), "{}", run.stderr);
    // What was seen is not lost with the file.
    assert_eq!(list(&run.json()?["flows"]).iter().filter(|flow| flow["dport"] == CLOSED).count(), 1);

    let copy = pair.file("copy.podpath");
    std::io::copy(&mut file, &mut File::create(&copy)?)?;
    let report = plain().run(None, &["report", &copy, "-o", "json"])?;
    assert!(report.stderr.contains("cut short"), "{}", report.stderr);
    let report = report.json()?;
    let failed: Vec<_> =
        list(&report["flows"]).iter().filter(|flow| flow["verdict"]["cause"].is_string()).collect();
    assert!(matches!(failed[..], [flow] if flow["sport"] == first), "{failed:#?}");
    Ok(())
}

#[test]
fn standard_output_and_standard_error_close() -> Result<()> {
    let pair = Pair::up()?;
    let file = pair.file("b.podpath");
    let mut command = plain().command(Some(pair.lab.at("b")?));
    let mut trace =
        command.args(["trace", "-w", &file]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    drop(trace.stdout.take());
    let mut said = BufReader::new(trace.stderr.take().context("no standard error")?).lines();
    assert!(said.any(|line| line.is_ok_and(|line| line.starts_with("podpath: tracing"))));
    drop(said);
    let sport = pair.call(CLOSED, Seen::Refused)?;
    kill(Pid::from_raw(trace.id().try_into()?), Signal::SIGTERM)?;
    assert_eq!(trace.wait()?.code(), Some(1));

    let report = plain().run(None, &["report", &file, "-o", "json"])?;
    assert!(!report.stderr.contains("cut short"), "{report:?}");
    assert_eq!(verdict(&report.json()?, sport)?["outcome"], "refused");

    for (args, code) in [(["report", &file], 1), (["inspect", &file], 0)] {
        let (reader, closed) = std::io::pipe()?;
        drop(reader);
        let run = plain().command(None).args(args).stdout(closed).output()?;
        assert_eq!(run.status.code(), Some(code), "{run:?}");
        let run = plain().command(None).args(args).stdout(File::create("/dev/full")?).output()?;
        assert!(
            run.status.code() == Some(2) && String::from_utf8_lossy(&run.stderr).contains("No space"),
            "{run:?}"
        );
    }
    Ok(())
}

#[test]
fn the_reader_of_a_streamed_recording_goes_away() -> Result<()> {
    let pair = Pair::up()?;
    let mut command = plain().command(Some(pair.lab.at("b")?));
    let mut trace =
        command.args(["trace", "-w", "-"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    trace.stdout.take().context("no standard output")?.read_exact(&mut [0; 4])?;
    eventually("the trace ends by itself", || trace.try_wait().is_ok_and(|ended| ended.is_some()));
    assert_eq!(trace.wait()?.code(), Some(2));
    Ok(())
}

#[test]
fn the_rules_change_midway() -> Result<()> {
    let pair = Pair::up()?;
    let (b, file) = (pair.lab.at("b")?, pair.file("b.podpath"));
    let rule = |name| format!("FORWARD -p tcp --dport {OPEN} -m comment --comment {name} -j DROP");
    let trace = trace_b(&plain(), &pair, &["-w", &file])?;
    let before = pair.call(OPEN, Seen::Answered)?;
    let mut dropped = Vec::new();
    for name in ["first-intruder", "second-intruder"] {
        b.run(&format!("iptables-legacy -A {}", rule(name)))?;
        dropped.push((name, pair.call(OPEN, Seen::Timeout)?));
        let is_seen =
            || records(&file).is_ok_and(|all| all.iter().any(|record| record.to_string().contains(name)));
        eventually("a snapshot holds the rule", is_seen);
        b.run(&format!("iptables-legacy -D {}", rule(name)))?;
    }
    let after = pair.call(OPEN, Seen::Answered)?;
    let live = trace.stop()?.json()?;

    for report in [live, plain().run(None, &["report", &file, "-o", "json"])?.json()?] {
        for sport in [before, after] {
            assert_eq!(verdict(&report, sport)?["outcome"], "delivered");
        }
        for (name, sport) in &dropped {
            let verdict = verdict(&report, *sport)?;
            // Where the rule also counted other packets, the deleted one cannot be ruled out, and comes second.
            let likeliest = verdict.get("rule").unwrap_or(&verdict["candidates"][0]);
            assert!(likeliest["text"].to_string().contains(name), "{name}: {verdict:#}");
        }
    }
    Ok(())
}

#[test]
fn the_rules_are_too_many_for_the_memory_limit() -> Result<()> {
    let pair = Pair::up()?;
    let (b, file) = (pair.lab.at("b")?, pair.file("b.podpath"));
    let service =
        |port| format!("-A SERVICES -p tcp --dport {port} -m comment --comment service-{port} -j ACCEPT\n");
    let services: String = (1..=60_000).chain(1..=60_000).map(service).collect();
    let intruder = format!("-A FORWARD -p tcp --dport {OPEN} -m comment --comment intruder -j REJECT");
    b.feed(
        "iptables-legacy-restore",
        &["--noflush"],
        &format!("*filter\n:SERVICES -\n{services}{intruder}\nCOMMIT\n"),
    )?;
    let capped = plain().through("prlimit", &[format!("--data={}", 128 << 20)]);
    let trace = trace_b(&capped, &pair, &["-w", &file])?;
    let sport = pair.call(OPEN, Seen::Refused)?;
    let run = trace.stop()?.with_verdicts()?;
    assert!(run.stderr.contains("memory limit"), "{}", run.stderr);
    let live = verdict(&run.json()?, sport)?.clone();
    assert!(live["rule"].is_null() && live.to_string().contains("memory limit"), "{live:#}");

    let report = plain().run(None, &["report", &file, "-o", "json"])?.json()?;
    assert!(verdict(&report, sport)?["rule"]["text"].to_string().contains("intruder"), "{report:#}");
    Ok(())
}

#[test]
fn two_traces_run_at_once() -> Result<()> {
    let pair = Pair::up()?;
    let files = [pair.file("wide.podpath"), pair.file("narrow.podpath")];
    let wide = trace_b(&plain(), &pair, &["-w", &files[0]])?;
    let narrow = trace_b(&plain(), &pair, &["-w", &files[1], "--port", &CLOSED.to_string()])?;
    let (open, closed) = (pair.call(OPEN, Seen::Answered)?, pair.call(CLOSED, Seen::Refused)?);
    let narrow = narrow.stop()?.json()?;
    let later = pair.call(CLOSED, Seen::Refused)?;
    let wide = wide.stop()?.json()?;

    assert_eq!(list(&narrow["flows"]).len(), 1, "{narrow:#}");
    assert_eq!(verdict(&narrow, closed)?["cause"], "no_listener");
    let both = plain().run(None, &["report", &files[0], &files[1], "-o", "json"])?.json()?;
    for report in [wide, both] {
        assert_eq!(list(&report["flows"]).len(), 3, "{report:#}");
        assert_eq!(verdict(&report, open)?["outcome"], "delivered");
        assert_eq!(verdict(&report, closed)?["cause"], "no_listener");
        assert_eq!(verdict(&report, later)?["cause"], "no_listener");
    }
    Ok(())
}
