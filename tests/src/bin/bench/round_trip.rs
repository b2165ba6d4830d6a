//! What tracing adds to a small packet's way to a pod on another node and back.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::Instant;

use anyhow::{Result, ensure};
use aya::sys::{Stats, enable_stats};
use podpath_common::BURST;
use podpath_lab::{Lab, Podpath};
use podpath_tests::load::PingPong;
use podpath_tests::pair::{Pair, plain};
use podpath_tests::usage::Usage;

use crate::table::{Sample, Table};
use crate::tracers::{self, Floor, NODES, Probes, TRACED, UNRELATED, on_one_core, take_turns};

/// A turn's figure is its median batch, so that an interruption spoils a batch and not the turn.
const BATCHES: usize = 9;
const TRIPS_IN_BATCH: u32 = 5;
/// Enough to use up a traced flow's budget at every device.
const WARM_UP_TRIPS: u32 = BURST + 8;
/// Where the kernel puts a program and its maps changes what it costs, so all are loaded anew after so many rounds.
const ROUNDS_IN_LOAD: u32 = 10;
/// For [`Candidate::CLOSE`].
const TURNS_IN_ROUND: u32 = 4;
const STARTS: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Candidate {
    /// Attached, but detached again before the turn. It shows the method's own bias.
    Control,
    Floor,
    Tcpdump,
    HelperReads,
    DirectLoads,
    /// This and the rest are timed with the traced flow.
    TwoFloors,
    Capture,
    Traced,
    TracedByHelperReads,
    TracedByOne,
}

impl Candidate {
    /// These differ by little, so they take more turns, with no slow start of tcpdump between them.
    const CLOSE: [Self; 4] = [Self::Control, Self::Floor, Self::HelperReads, Self::DirectLoads];
    const OTHERS: [Self; 6] = [
        Self::Tcpdump,
        Self::TwoFloors,
        Self::Capture,
        Self::Traced,
        Self::TracedByHelperReads,
        Self::TracedByOne,
    ];
}

/// What a candidate added in each of its turns, in percent.
type Added = BTreeMap<Candidate, Sample>;

/// Each kind of probes, once for each node.
struct Loaded {
    floors: [Floor; 2],
    helper: [Probes; 2],
    direct: [Probes; 2],
    /// One set that records both nodes. Each hop then runs one probe, as it does where nodes share no kernel.
    shared: Probes,
}

impl Loaded {
    fn new(lab: &Lab) -> Result<Self> {
        let both = |podpath: Podpath| {
            anyhow::Ok([Probes::of(podpath.clone(), lab, NODES[0])?, Probes::of(podpath, lab, NODES[1])?])
        };
        let helper = both(plain().env("PODPATH_HELPER_READS", "1"))?;
        ensure!(!helper[0].has_direct_loads, "this podpath ignores PODPATH_HELPER_READS");
        let shared = Probes::of(plain(), lab, NODES[0])?;
        for place in ["client", NODES[1], "web"] {
            shared.record_too(lab.at(place)?)?;
        }
        Ok(Self { floors: [Floor::load()?, Floor::load()?], helper, direct: both(plain())?, shared })
    }

    fn turn(&mut self, candidate: Candidate, lab: &Lab, [unrelated, traced]: &[PingPong; 2]) -> Result<f64> {
        let Self { floors, helper, direct, shared } = self;
        let tcpdumps = || Ok((tracers::tcpdump(lab, NODES[0])?, tracers::tcpdump(lab, NODES[1])?));
        match candidate {
            Candidate::Control => added(unrelated, || floors[0].attach().map(drop)),
            Candidate::Floor => added(unrelated, || floors[0].attach()),
            Candidate::Tcpdump => added(unrelated, tcpdumps),
            Candidate::HelperReads => added(unrelated, || helper[0].attach()),
            Candidate::DirectLoads => added(unrelated, || direct[0].attach()),
            Candidate::TwoFloors => added(traced, || Ok((floors[0].attach()?, floors[1].attach()?))),
            Candidate::Capture => added(traced, tcpdumps),
            Candidate::Traced => added(traced, || Ok((direct[0].attach()?, direct[1].attach()?))),
            Candidate::TracedByHelperReads => {
                added(traced, || Ok((helper[0].attach()?, helper[1].attach()?)))
            }
            Candidate::TracedByOne => added(traced, || shared.attach()),
        }
    }
}

/// Traffic that the tracers' filter does not match, and traffic that it does.
pub fn flows(lab: &Lab) -> Result<[PingPong; 2]> {
    let to = |port| PingPong::new(lab.at("client")?, lab.at("web")?, (lab.ip("web")?, port).into());
    Ok([to(UNRELATED)?, to(TRACED)?])
}

/// One round trip's time, in microseconds.
pub fn time(flow: &PingPong) -> Result<f64> {
    let batch = |trips| {
        let began = Instant::now();
        (0..trips).try_for_each(|_| flow.round_trip())?;
        Ok(began.elapsed().as_secs_f64() * 1e6 / f64::from(trips))
    };
    on_one_core(|| {
        batch(WARM_UP_TRIPS)?;
        Ok(Sample((0..BATCHES).map(|_| batch(TRIPS_IN_BATCH)).collect::<Result<_>>()?).median())
    })
}

/// What a tracer adds, in percent of the time just before it starts and just after it is dropped. The machine's
/// speed drifts by more than a tracer costs, but seldom within a turn.
fn added<T>(flow: &PingPong, start: impl FnOnce() -> Result<T>) -> Result<f64> {
    let before = time(flow)?;
    let own = start().and_then(|_tracer| time(flow))?;
    Ok((2.0 * own / (before + time(flow)?) - 1.0) * 100.0)
}

pub fn measure(rounds: u32, table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let flows @ [unrelated, _] = &flows(lab)?;
    let (mut bare, mut all) = (Sample::default(), Added::new());
    let mut has_direct_loads = true;
    for done in (0..rounds).step_by(ROUNDS_IN_LOAD as usize) {
        let mut loaded = Loaded::new(lab)?;
        has_direct_loads &= loaded.direct[0].has_direct_loads;
        let rounds = ROUNDS_IN_LOAD.min(rounds - done);
        let mut turn = |candidate| loaded.turn(candidate, lab, flows);
        let close = take_turns(rounds * TURNS_IN_ROUND, Candidate::CLOSE, &mut turn)?;
        let others = take_turns(rounds, Candidate::OTHERS, &mut turn)?;
        for (candidate, turns) in zip(Candidate::CLOSE, close).chain(zip(Candidate::OTHERS, others)) {
            all.entry(candidate).or_default().0.extend(turns.0);
        }
        for _ in 0..rounds {
            bare.0.push(time(unrelated)?);
        }
    }
    table.note("UDP round trip across nodes, with no tracer", bare.show(1, " µs"));
    show(&all, has_direct_loads, table);
    start_to_ready(lab, table)?;
    statistics(lab, flows, table)
}

fn show(added: &Added, has_direct_loads: bool, table: &mut Table) {
    let of = |candidate| &added[&candidate];
    let percent = |candidate| of(candidate).show_with_error(1, "%");
    let ratio = |own, other| of(own).against(of(other), |own, other| own / other);
    let beside = |own, other, name| {
        format!("{}; {} times {name}", percent(own), ratio(own, other).show_with_error(2, ""))
    };

    table.note("… a probe that is detached again adds", percent(Candidate::Control));
    table.note("… where it is unrelated, an empty probe adds", percent(Candidate::Floor));
    table.note("… tcpdump on both nodes adds", percent(Candidate::Tcpdump));
    let helper = ("… podpath adds, with helper reads", Candidate::HelperReads, 1.5);
    let direct = has_direct_loads.then_some(("… with direct loads", Candidate::DirectLoads, 1.25));
    for (what, own, most) in [helper].into_iter().chain(direct) {
        table.goal(
            what,
            beside(own, Candidate::Floor, "the empty probe"),
            &format!("at most {most} times, and less than tcpdump"),
            ratio(own, Candidate::Floor).median() <= most
                && of(own).median() < of(Candidate::Tcpdump).median(),
        );
    }

    let beside_capture = |own| beside(own, Candidate::Capture, "tcpdump");
    table.note("… where it is traced, tcpdump on both nodes adds", percent(Candidate::Capture));
    table.note("… two empty probes add", beside_capture(Candidate::TwoFloors));
    table.goal(
        "… podpath on both nodes adds",
        beside_capture(Candidate::Traced),
        "at most 0.75 times",
        ratio(Candidate::Traced, Candidate::Capture).median() <= 0.75,
    );
    table.note("… the same with helper reads", beside_capture(Candidate::TracedByHelperReads));
    table.note("… one set of probes that records both nodes adds", beside_capture(Candidate::TracedByOne));
}

fn start_to_ready(lab: &Lab, table: &mut Table) -> Result<()> {
    let start = |_| {
        let began = Instant::now();
        tracers::podpath(lab, NODES[0]).map(|_trace| began.elapsed().as_secs_f64())
    };
    let ready = Sample((0..STARTS).map(start).collect::<Result<_>>()?);
    table.goal("Start to ready", ready.show(2, " s"), "under 1 s", ready.median() < 1.0);
    Ok(())
}

fn statistics(lab: &Lab, [unrelated, traced]: &[PingPong; 2], table: &mut Table) -> Result<()> {
    let _statistics = enable_stats(Stats::RunTime)?;
    let empty =
        Floor::load()?.attach().and_then(|_links| probe_time(Usage(std::process::id()), unrelated))?;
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
