//! What tracing costs a bulk transfer across nodes, and how much of it ends up in the recording.

use std::fs::File;
use std::io::{Read, Seek};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use podpath_lab::Lab;
use podpath_tests::pair::{Pair, list, plain};

use crate::table::{Sample, Table};
use crate::tracers::{self, Floor, NODES, Peer, TRACED, UNRELATED, last_core, take_turns};

/// A turn's figure is its median batch, so that an interruption spoils a batch and not the turn.
const BATCHES: usize = 15;
const BATCH_TIME: Duration = Duration::from_millis(10);
const WARM_UP: Duration = Duration::from_millis(30);
const LONG_RUN_SECONDS: u32 = 10;

#[derive(Clone, Copy)]
enum Candidate {
    Nothing,
    Floor,
    /// On so many of the nodes.
    Podpath(usize),
}

pub fn measure(rounds: u32, table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let mut floor = Floor::load()?;
    let mut compare = |port, candidates: [Candidate; 2]| -> Result<(Sample, [Sample; 2])> {
        let mut transfer = Transfer::start(lab, port)?;
        let [bare, others @ ..] = take_turns(
            rounds,
            [Candidate::Nothing, candidates[0], candidates[1]],
            |candidate| match candidate {
                Candidate::Nothing => transfer.rate(),
                Candidate::Floor => floor.attach().and_then(|_links| transfer.rate()),
                Candidate::Podpath(nodes) => {
                    let traces = NODES[..nodes].iter().map(|node| tracers::podpath(lab, node));
                    traces.collect::<Result<Vec<_>>>().and_then(|_traces| transfer.rate())
                }
            },
        )?;
        let slower = others.map(|sample| sample.against(&bare, |own, bare| (1.0 - own / bare) * 100.0));
        Ok((bare, slower))
    };
    let (bare, [by_floor, unrelated]) = compare(UNRELATED, [Candidate::Floor, Candidate::Podpath(1)])?;
    let (_, [traced, twice]) = compare(TRACED, [Candidate::Podpath(1), Candidate::Podpath(2)])?;
    table.note("iperf3 across nodes, both ends on one core, with no tracer", bare.show(1, " Gbit/s"));
    table.note("… is slower, with an empty probe, by", by_floor.show(1, "%"));
    table.goal(
        "… with podpath, where it is unrelated, by",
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
    let mut transfer = Transfer::start(lab, TRACED)?;
    sleep(Duration::from_secs(LONG_RUN_SECONDS.into()));
    transfer.rate()?;
    drop(transfer);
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

/// One iperf3 flow that runs through all turns. A new connection for each would differ from the next by more than
/// a tracer costs.
struct Transfer {
    /// The counters of the server's devices.
    devices: File,
    _ends: [Peer; 2],
}

impl Transfer {
    fn start(lab: &Lab, port: u16) -> Result<Self> {
        let iperf3 = |place: &str, role: &[&str], ready| {
            let mut command = lab.at(place)?.command("iperf3");
            command.args(role).args(["--port", &port.to_string(), "--affinity", &last_core()?.to_string()]);
            command.args(["--forceflush", "--logfile", "/dev/stderr"]);
            Peer::start(command, ready, &lab.scratch().path().join(format!("iperf3-{place}.log")))
        };
        let server = iperf3("web", &["--server", "--one-off"], "listening")?;
        let client =
            iperf3("client", &["--client", &lab.ip("web")?.to_string(), "--time", "0"], "connected")?;
        let devices = lab.at("web")?.enter(|| Ok(File::open("/proc/thread-self/net/dev")?))?;
        Ok(Self { devices, _ends: [client, server] })
    }

    /// In Gbit/s.
    fn rate(&mut self) -> Result<f64> {
        sleep(WARM_UP);
        let batch = |_| {
            let (before, began) = (self.received()?, Instant::now());
            sleep(BATCH_TIME);
            Ok((self.received()? - before) as f64 * 8.0 / began.elapsed().as_nanos() as f64)
        };
        let rate = Sample((0..BATCHES).map(batch).collect::<Result<_>>()?).median();
        ensure!(rate > 0.0, "iperf3 has stopped sending");
        Ok(rate)
    }

    fn received(&mut self) -> Result<u64> {
        let mut table = String::new();
        self.devices.rewind()?;
        self.devices.read_to_string(&mut table)?;
        let counts = table.lines().filter_map(|line| line.split_once(':')?.1.split_whitespace().next());
        counts.map(|bytes| bytes.parse::<u64>().context("a device's count of bytes is no number")).sum()
    }
}
