//! pcap and pcapng files as recordings. tcpdump and dumpcap make them in the lab, the sockets and the wire know what
//! happened, and Wireshark's programs convert and count them.

mod bad_input;
mod crafted;
mod formats;
mod offload;
mod outputs;
mod session;
mod tcpdump;
mod verdicts;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use podpath_tests::pair::{list, plain};
use serde_json::Value;

fn report(files: &[PathBuf]) -> Result<Value> {
    plain().report(files, None, &["-o", "json"])?.with_verdicts()?.json()
}

/// The one flow from this client port.
#[track_caller]
fn flow(report: &Value, sport: u16) -> &Value {
    let flows: Vec<_> = list(&report["flows"]).iter().filter(|flow| flow["sport"] == sport).collect();
    assert_eq!(flows.len(), 1, "flows from port {sport} in {report:#}");
    flows[0]
}

/// As in `lost - a`: the outcome, the cause and the node.
fn brief(flow: &Value) -> String {
    ["outcome", "cause", "node"].map(|field| flow["verdict"][field].as_str().unwrap_or("-")).join(" ")
}

/// Runs a program in a folder, and returns what it printed.
fn run(folder: &Path, line: &str) -> Result<String> {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap_or_default()).args(words).current_dir(folder).output()?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
