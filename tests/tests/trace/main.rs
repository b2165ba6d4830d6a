//! `podpath trace` with real probes: its live verdicts, long traces, overload, odd packets and odd kernels.

mod guest;
mod helper_reads;
mod kernels;
mod live;
mod logging;
mod odd_packets;
mod overload;
mod overnight;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podpath_lab::{Finished, Trace, patience};
use podpath_tests::pair::{Pair, list, plain};
use serde_json::Value;

/// A firewall rule for node `b` drops connections to this port.
const BLOCKED: u16 = 8082;
const RULE: &str = "FORWARD -p tcp -m tcp --dport 8082 -j DROP";

/// `change` is `-I` or `-D`.
fn firewall(pair: &Pair, change: &str) -> Result<()> {
    pair.lab.at("b")?.run(&format!("iptables-nft {change} {RULE}")).map(drop)
}

/// Traces the server's node, and writes to `file(pair)`.
fn trace_b(pair: &Pair, args: &[&str]) -> Result<Trace> {
    let file = pair.file("b.podpath");
    plain().trace(pair.lab.at("b")?, &[&["--node-name", "b", "--force", "-w", &file], args].concat())
}

fn file(pair: &Pair) -> PathBuf {
    pair.file("b.podpath").into()
}

fn report(files: &[PathBuf]) -> Result<Value> {
    plain().report(files, None, &["-o", "json"])?.with_verdicts()?.json()
}

fn outcomes(report: &Value) -> Vec<&str> {
    list(&report["flows"]).iter().filter_map(|flow| flow["verdict"]["outcome"].as_str()).collect()
}

#[track_caller]
fn assert_names_the_rule(verdict: &Value) {
    assert_eq!(verdict["outcome"], "dropped", "{verdict:#}");
    assert_eq!(verdict["rule"]["text"], format!("-A {RULE}"), "{verdict:#}");
}

#[track_caller]
fn assert_exit(run: &Finished, code: i32) {
    assert_eq!(run.status.code(), Some(code), "{}{}", run.stdout, run.stderr);
}

fn wait_for(what: &str, mut happened: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !happened()? {
        ensure!(began.elapsed() < patience() * 3, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}
