//! What tracing adds to a small packet's way to a pod on another node and back.

use std::time::{Duration, Instant};

use anyhow::Result;
use aya::sys::{Stats, enable_stats};
use podpath_lab::Lab;
use podpath_tests::load::PingPong;
use podpath_tests::pair::Pair;
use podpath_tests::usage::Usage;

use crate::table::{Sample, Table};
use crate::tracers::{self, Floor, NODES, TRACED, UNRELATED, on_one_core, take_turns};

/// A turn's figure is its median batch, so that an interruption spoils a batch and not the turn.
const BATCHES: usize = 25;
const BATCH_TIME: Duration = Duration::from_millis(2);
const WARM_UP: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
enum Candidate {
    Nothing,
    Floor,
    Tcpdump,
    Unrelated,
    Traced,
}

/// Traffic that the tracers' filter does not match, and traffic that it does.
pub fn flows(lab: &Lab) -> Result<[PingPong; 2]> {
    let to = |port| PingPong::new(lab.at("client")?, lab.at("web")?, (lab.ip("web")?, port).into());
    Ok([to(UNRELATED)?, to(TRACED)?])
}

/// One round trip's time, in microseconds.
pub fn time(flow: &PingPong) -> Result<f64> {
    let batch = |length| {
        let (began, mut trips) = (Instant::now(), 0);
        while trips < 5 || began.elapsed() < length {
            flow.round_trip()?;
            trips += 1;
        }
        Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(trips))
    };
    on_one_core(|| {
        batch(WARM_UP)?;
        Ok(Sample((0..BATCHES).map(|_| batch(BATCH_TIME)).collect::<Result<_>>()?).median())
    })
}

pub fn measure(rounds: u32, table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let [unrelated, traced] = &flows(lab)?;
    let mut floor = Floor::load()?;
    let mut ready = Sample::default();
    let candidates =
        [Candidate::Nothing, Candidate::Floor, Candidate::Tcpdump, Candidate::Unrelated, Candidate::Traced];
    let [bare, others @ ..] = take_turns(rounds, candidates, |candidate| match candidate {
        Candidate::Nothing => time(unrelated),
        Candidate::Floor => floor.attach().and_then(|_links| time(unrelated)),
        Candidate::Tcpdump => {
            let _both = (tracers::tcpdump(lab, NODES[0])?, tracers::tcpdump(lab, NODES[1])?);
            time(unrelated)
        }
        Candidate::Unrelated => {
            let began = Instant::now();
            let _trace = tracers::podpath(lab, NODES[0])?;
            ready.0.push(began.elapsed().as_secs_f64());
            time(unrelated)
        }
        Candidate::Traced => {
            let _both = (tracers::podpath(lab, NODES[0])?, tracers::podpath(lab, NODES[1])?);
            time(traced)
        }
    })?;
    let [by_floor, by_tcpdump, by_podpath, by_tracing] =
        others.map(|sample| sample.against(&bare, |own, bare| (own / bare - 1.0) * 100.0));
    table.note("UDP round trip across nodes, with no tracer", bare.show(1, " µs"));
    table.note("… an empty probe adds", by_floor.show(1, "%"));
    table.note("… tcpdump on both nodes adds, where it is unrelated", by_tcpdump.show(1, "%"));
    table.goal(
        "… podpath adds, where it is unrelated",
        by_podpath.show(1, "%"),
        "at most twice the empty probe, and less than tcpdump",
        by_podpath.median() <= 2.0 * by_floor.median() && by_podpath.median() < by_tcpdump.median(),
    );
    table.note("… podpath on both nodes adds, where it is traced", by_tracing.show(1, "%"));
    table.goal("Start to ready", ready.show(2, " s"), "under 1 s", ready.median() < 1.0);

    let _statistics = enable_stats(Stats::RunTime)?;
    let empty = floor.attach().and_then(|_links| probe_time(Usage(std::process::id()), unrelated))?;
    let trace = tracers::podpath(lab, NODES[0])?;
    table.note("A probe's run, by the kernel's statistics: empty", empty.show(0, " ns"));
    table.note("… podpath, unrelated", probe_time(Usage(trace.id()), unrelated)?.show(0, " ns"));
    table.note(
        "… podpath, traced on one of the two nodes",
        probe_time(Usage(trace.id()), traced)?.show(0, " ns"),
    );
    Ok(())
}

/// The mean time of one run of a process's probes, in nanoseconds, for each of many batches.
fn probe_time(process: Usage, flow: &PingPong) -> Result<Sample> {
    let batch = |_| {
        let (time, runs) = process.probe_time()?;
        (0..200).try_for_each(|_| flow.round_trip())?;
        let (later_time, later_runs) = process.probe_time()?;
        Ok((later_time - time).as_nanos() as f64 / (later_runs - runs) as f64)
    };
    on_one_core(|| (0..100).map(batch).collect::<Result<_>>().map(Sample))
}
