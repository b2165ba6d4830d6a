//! What tracing costs a bulk transfer across nodes, and how much of it ends up in the recording.

use std::process::Command;

use anyhow::{Context, Result};
use podpath_lab::Lab;
use podpath_tests::pair::{Pair, list, plain};
use serde_json::Value;

use crate::table::Table;
use crate::tracers::{self, NODES, Peer, TRACED, UNRELATED, on_one_core, take_turns};

const TURN: [&str; 2] = ["--bytes", "300M"];
const LONG_RUN_SECONDS: u32 = 10;

#[derive(Clone, Copy)]
enum Candidate {
    Nothing,
    Unrelated,
    /// By so many of the nodes.
    Traced(usize),
}

pub fn measure(rounds: u32, table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let candidates = [Candidate::Nothing, Candidate::Unrelated, Candidate::Traced(1), Candidate::Traced(2)];
    let [bare, others @ ..] = take_turns(rounds, candidates, |candidate| {
        let (nodes, port) = match candidate {
            Candidate::Nothing => (0, UNRELATED),
            Candidate::Unrelated => (1, UNRELATED),
            Candidate::Traced(nodes) => (nodes, TRACED),
        };
        let traces = NODES[..nodes].iter().map(|node| tracers::podpath(lab, node));
        traces.collect::<Result<Vec<_>>>().and_then(|_traces| transfer(lab, port, TURN))
    })?;
    let [unrelated, traced, twice] =
        others.map(|sample| sample.against(&bare, |own, bare| (1.0 - own / bare) * 100.0));
    table.note("iperf3 across nodes, both ends on one core, with no tracer", bare.show(1, " Gbit/s"));
    table.goal(
        "… is slower, where it is unrelated, by",
        unrelated.show(1, "%"),
        "at most 3%",
        unrelated.median() <= 3.0,
    );
    table.goal(
        "… where one podpath traces it, by",
        traced.show(1, "%"),
        "at most 10%",
        traced.median() <= 10.0,
    );
    table.note("… where two do, by", twice.show(1, "%"));

    let traces = [tracers::podpath(lab, NODES[0])?, tracers::podpath(lab, NODES[1])?];
    transfer(lab, TRACED, ["--time", &LONG_RUN_SECONDS.to_string()])?;
    traces.into_iter().try_for_each(|trace| trace.stop()?.with_verdicts().map(drop))?;
    let files = NODES.map(|node| lab.scratch().path().join(format!("{node}.podpath")));
    let report = plain().report(&files, None, &["-o", "json"])?.json()?;
    let lost: u64 = list(&report["nodes"]).iter().filter_map(|node| node["lost_events"].as_u64()).sum();
    let largest = files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).max().unwrap_or(0);
    let megabytes = largest as f64 / 1e6 * 60.0 / f64::from(LONG_RUN_SECONDS);
    table.goal(
        "… its recording",
        format_args!("{megabytes:.2} MB a minute, {lost} events lost"),
        "under 1 MB, none lost",
        megabytes < 1.0 && lost == 0,
    );
    Ok(())
}

/// Its rate, in Gbit/s.
fn transfer(lab: &Lab, port: u16, length: [&str; 2]) -> Result<f64> {
    let iperf3 = |place| -> Result<Command> {
        let mut command = lab.at(place)?.command("iperf3");
        command.args(["--port", &port.to_string()]);
        Ok(command)
    };
    on_one_core(|| {
        let mut server = iperf3("web")?;
        server.args(["--server", "--one-off", "--forceflush", "--logfile", "/dev/stderr"]);
        let _server = Peer::start(server, "listening", &lab.scratch().path().join("iperf3.log"))?;
        let run = iperf3("client")?
            .args(["--json", "--client", &lab.ip("web")?.to_string()])
            .args(length)
            .output()?;
        let result: Value = serde_json::from_slice(&run.stdout)?;
        let rate = result["end"]["sum_received"]["bits_per_second"].as_f64();
        Ok(rate.with_context(|| format!("iperf3 failed: {}", result["error"]))? / 1e9)
    })
}
