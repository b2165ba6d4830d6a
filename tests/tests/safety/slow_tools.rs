//! The rule tools take their time, as on a large node. The probes do not wait, and the verdicts are still right.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use podpath_lab::{Podpath, Seen, Trace};
use podpath_tests::pair::{CLOSED, OPEN, Pair, plain, records, verdict};
use podpath_tests::surroundings::Surroundings;

use crate::trace_b;
use crate::untouched::eventually;

const RULE: &str = "FORWARD -p tcp -m tcp --dport 8080 -j REJECT --reject-with icmp-port-unreachable";

/// Each of these tools runs its shell commands before it does its work.
fn with_tools(tools: &[(&str, &str)]) -> Result<Podpath> {
    let wrap = |node: Surroundings, (tool, first): &(&str, &str)| {
        let script =
            format!("#!/bin/sh\nif [ $1 != --version ]; then {first}; fi\nexec /run/real/{tool} \"$@\"");
        node.after(&format!(
            "ln -s $(command -v {tool}) /run/real; echo '{script}' > /run/bin/{tool}; chmod +x /run/bin/{tool}"
        ))
    };
    let node = tools.iter().fold(Surroundings::host().after("mkdir /run/real /run/bin"), wrap);
    Ok(node.podpath().env("PATH", format!("/run/bin:{}", std::env::var("PATH")?)))
}

fn in_run(trace: &Trace, file: &str) -> String {
    format!("/proc/{}/root/run/{file}", trace.id())
}

#[test]
fn the_probes_start_before_the_rules_are_read_and_a_verdict_waits_for_them() -> Result<()> {
    let pair = Pair::up()?;
    let (b, file) = (pair.lab.at("b")?, pair.file("b.podpath"));
    b.run(&format!("iptables-nft -I {RULE}"))?;
    let podpath = with_tools(&[("iptables-nft-save", "until [ -e /run/go ]; do sleep 0.1; done")])?;
    let trace = trace_b(&podpath.without_waiting_for_rules(), &pair, &["-w", &file, "--stop-on-fault"])?;
    let sport = pair.call(OPEN, Seen::Refused)?;
    let is_late = |record: &serde_json::Value| {
        record["record"] == "tick" && record["time"].as_u64() > Some(4_000_000_000)
    };
    eventually("the trace goes on long after the drop", || {
        records(&file).is_ok_and(|all| all.iter().any(is_late))
    });

    fs::write(in_run(&trace, "go"), "")?;
    let run = trace.wait()?;
    assert!(!run.stderr.contains("can't be read"), "{}", run.stderr);
    assert_eq!(verdict(&run.json()?, sport)?["rule"]["text"], format!("-A {RULE}"));
    let report = plain().run(None, &["report", &file, "-o", "json"])?.json()?;
    assert_eq!(verdict(&report, sport)?["rule"]["text"], format!("-A {RULE}"));
    assert!(!verdict(&report, sport)?.to_string().contains("rules changed"), "{report:#}");
    Ok(())
}

#[test]
fn a_trace_that_ends_before_the_rules_are_read_says_so() -> Result<()> {
    let pair = Pair::up()?;
    pair.lab.at("b")?.run(&format!("iptables-nft -I {RULE}"))?;
    let podpath = with_tools(&[("iptables-nft-save", "exec sleep 1000")])?.without_waiting_for_rules();
    let trace = trace_b(&podpath, &pair, &[])?;
    let sport = pair.call(OPEN, Seen::Refused)?;
    let run = trace.stop()?;
    assert!(run.stderr.contains("Trace for longer"), "{}", run.stderr);
    let verdict = verdict(&run.json()?, sport)?.clone();
    assert!(
        verdict["rule"].is_null() && verdict["fix"].to_string().contains("Trace for longer"),
        "{verdict:#}"
    );
    Ok(())
}

/// The tools that fetch the nat table never end, as when each of kube-proxy's commits makes them start again.
#[test]
fn a_rule_is_named_while_the_nat_table_keeps_changing() -> Result<()> {
    let pair = Pair::up()?;
    let b = pair.lab.at("b")?;
    b.run(&format!("iptables-nft -I {RULE}\niptables-nft -t nat -N BUSY\niptables-nft -t nat -A BUSY"))?;
    let hangs =
        [("iptables-nft-save", "exec sleep 1000"), ("iptables-nft", "[ $2 != nat ] || exec sleep 1000")];
    let (podpath, file, is_done) = (with_tools(&hangs)?, pair.file("b.podpath"), AtomicBool::new(false));
    let (sport, run) = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && b.run("iptables-nft -t nat -R BUSY 1").is_ok() {
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        let traced = trace_b(&podpath, &pair, &["-w", &file])
            .and_then(|trace| Ok((pair.call(OPEN, Seen::Refused)?, trace.stop()?)));
        is_done.store(true, Ordering::Relaxed);
        traced
    })?;
    assert!(run.stderr.contains("table nat") && run.stderr.contains("kept changing"), "{}", run.stderr);
    assert_eq!(verdict(&run.json()?, sport)?["rule"]["text"], format!("-A {RULE}"));
    Ok(())
}

/// A reading that began before the drop has its rule. The one after has only another, which drops such packets too.
#[test]
fn a_rule_is_named_that_only_a_slow_reading_caught() -> Result<()> {
    let pair = Pair::up()?;
    let (b, file) = (pair.lab.at("b")?, pair.file("b.podpath"));
    let rule = |name| format!("FORWARD -p tcp --dport {OPEN} -m comment --comment {name} -j REJECT");
    b.run("iptables-legacy -N UNUSED")?;
    let wait =
        "if [ -e /run/slow ]; then touch /run/waits; until rm /run/go 2> /dev/null; do sleep 0.05; done; fi";
    let trace = trace_b(&with_tools(&[("iptables-legacy-save", wait)])?, &pair, &["-w", &file])?;
    fs::write(in_run(&trace, "slow"), "")?;
    b.run(&format!("iptables-legacy -A FORWARD -p tcp --dport {CLOSED} -j REJECT"))?;
    pair.call(CLOSED, Seen::Refused)?;
    eventually("a reading has begun", || fs::exists(in_run(&trace, "waits")).is_ok_and(|it| it));

    b.run(&format!("iptables-legacy -A {}", rule("first-intruder")))?;
    let first = pair.call(OPEN, Seen::Refused)?;
    fs::write(in_run(&trace, "go"), "")?;
    let has_it = |all: Vec<serde_json::Value>| all.iter().any(|it| it.to_string().contains("first-intruder"));
    eventually("it has the first rule", || records(&file).is_ok_and(has_it));
    b.run(&format!("iptables-legacy -R {}", rule("second-intruder").replace("FORWARD", "FORWARD 2")))?;
    let second = pair.call(OPEN, Seen::Refused)?;
    fs::remove_file(in_run(&trace, "slow"))?;
    fs::write(in_run(&trace, "go"), "")?;
    trace.stop()?;

    let report = plain().run(None, &["report", &file, "-o", "json"])?.json()?;
    for (sport, name) in [(first, "first-intruder"), (second, "second-intruder")] {
        let verdict = verdict(&report, sport)?;
        assert!(verdict["rule"]["text"].to_string().contains(name), "{name}: {verdict:#}");
    }
    Ok(())
}
