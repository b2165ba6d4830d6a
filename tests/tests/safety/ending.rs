//! A trace ends when it is told to, whatever it is waiting for.

use std::fs;
use std::io::{PipeReader, Write};
use std::process::{Child, Stdio};

use anyhow::Result;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use podpath_lab::{Podpath, Seen};
use podpath_tests::pair::{OPEN, Pair, plain, records, verdict};
use podpath_tests::surroundings::Surroundings;

use crate::trace_b;
use crate::untouched::eventually;

const TOOL: &str = "/run/bin/iptables-nft-save";
const RULE: &str = "-A FORWARD -p tcp -m tcp --dport 8080 -j REJECT --reject-with icmp-port-unreachable";

fn has_probes(process: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{process}/fdinfo")).into_iter().flatten().flatten();
    descriptors.filter_map(|it| fs::read_to_string(it.path()).ok()).any(|info| info.contains("link_type"))
}

/// Its standard output is a full pipe, which the returned end never reads.
fn stalled_trace(pair: &Pair, args: &[&str]) -> Result<(Child, PipeReader)> {
    let (reader, mut writer) = std::io::pipe()?;
    let size = fcntl(&writer, FcntlArg::F_GETPIPE_SZ)?;
    writer.write_all(&vec![0; size.try_into()?])?;
    let mut command = plain().command(Some(pair.lab.at("b")?));
    let trace = command.arg("trace").args(args).stdout(writer).stderr(Stdio::piped()).spawn()?;
    eventually("the probes are attached", || has_probes(trace.id()));
    Ok((trace, reader))
}

fn assert_detaches_and_gives_up(mut trace: Child, why: &str) -> Result<()> {
    eventually("the probes are detached", || !has_probes(trace.id()));
    assert!(trace.try_wait()?.is_none(), "the probes went only with the process");
    eventually("podpath exits", || trace.try_wait().is_ok_and(|ended| ended.is_some()));
    let run = trace.wait_with_output()?;
    let said = String::from_utf8(run.stderr)?;
    assert_eq!(run.status.code(), Some(2), "{said}");
    assert!(said.contains(&format!("ended by {why} while its output was not being read")), "{said}");
    Ok(())
}

#[test]
fn a_signal_ends_a_trace_whose_verdicts_are_not_read() -> Result<()> {
    let pair = Pair::up()?;
    let file = pair.file("b.podpath");
    pair.lab.at("b")?.run(&format!("iptables-nft {}", RULE.replace("-A", "-I")))?;
    let (trace, _reader) = stalled_trace(&pair, &["-w", &file])?;
    eventually("the recording is begun", || records(&file).is_ok());
    let wchan = format!("/proc/{}/wchan", trace.id());
    eventually("podpath waits for the reader", || {
        pair.call(OPEN, Seen::Refused).is_ok()
            && fs::read_to_string(&wchan).is_ok_and(|function| function.contains("pipe_write"))
    });
    kill(Pid::from_raw(trace.id().try_into()?), Signal::SIGTERM)?;
    assert_detaches_and_gives_up(trace, "SIGTERM")?;
    assert!(plain().run(None, &["report", &file])?.stderr.contains("cut short"));
    Ok(())
}

#[test]
fn its_duration_ends_a_trace_whose_recording_is_not_read() -> Result<()> {
    let pair = Pair::up()?;
    let (trace, _reader) = stalled_trace(&pair, &["-w", "-", "--duration", "2s"])?;
    assert_detaches_and_gives_up(trace, "--duration")
}

/// A node whose `iptables-nft-save` hangs the first time after `/run/hang` appears, and renames that to `/run/hung`.
fn with_hanging_tool(pair: &Pair, setup: &str) -> Result<Podpath> {
    pair.lab.at("b")?.run(&format!("iptables-nft {}", RULE.replace("-A", "-I")))?;
    let script = r#"#!/bin/sh
        if [ $1 != --version ] && mv /run/hang /run/hung 2> /dev/null; then exec sleep 1000; fi
        exec /run/real/iptables-nft-save "$@""#;
    let node = Surroundings::host()
        .after("mkdir /run/real /run/bin; ln -s $(command -v iptables-nft-save) /run/real")
        .after(&format!("echo '{script}' > {TOOL}; chmod +x {TOOL}; {setup}"));
    Ok(node.podpath().env("PATH", format!("/run/bin:{}", std::env::var("PATH")?)))
}

#[test]
fn a_signal_ends_a_start_that_waits_for_a_rule_tool() -> Result<()> {
    let pair = Pair::up()?;
    let (podpath, file) = (with_hanging_tool(&pair, "touch /run/hang")?, pair.file("b.podpath"));
    let trace = podpath.start_trace(pair.lab.at("b")?, &["-w", &file])?;
    eventually("the tool hangs", || fs::metadata(format!("/proc/{}/root/run/hung", trace.id())).is_ok());
    let run = trace.stop()?;
    assert!(run.stderr.contains("The trace ended before this node's rules were read"), "{}", run.stderr);
    assert!(records(&file)?.last().is_some_and(|last| last["why"] == "SIGINT"));
    Ok(())
}

#[test]
fn a_tool_that_hangs_at_the_end_does_not_cost_the_earlier_rules() -> Result<()> {
    let pair = Pair::up()?;
    let trace = trace_b(&with_hanging_tool(&pair, "true")?, &pair, &[])?;
    fs::write(format!("/proc/{}/root/run/hang", trace.id()), "")?;
    let sport = pair.call(OPEN, Seen::Refused)?;
    let run = trace.stop()?;
    assert!(run.stderr.contains("too slow for a last snapshot"), "{}", run.stderr);
    assert_eq!(verdict(&run.json()?, sport)?["rule"]["text"], RULE);
    Ok(())
}

/// With a deadline for each run, the next one would print the rules.
#[test]
fn a_tool_that_hangs_is_named_and_has_one_deadline_for_all_tables() -> Result<()> {
    let pair = Pair::up()?;
    let podpath = with_hanging_tool(&pair, "touch /run/hang")?;
    let run = podpath.run(Some(pair.lab.at("b")?), &["trace", "--duration", "100ms"])?;
    assert!(run.stderr.contains(&format!("waiting for {TOOL}")), "{}", run.stderr);
    assert!(run.stderr.contains("did not finish within 20 s"), "{}", run.stderr);
    Ok(())
}
