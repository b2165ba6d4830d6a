//! podpath beside pwru, which needs kprobes. `cargo xtask bench pwru` runs this in a guest that has them.

use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use podpath_tests::pair::Pair;

use crate::round_trip::{flows, time};
use crate::table::{Sample, Table};
use crate::tracers::{self, NODES, Peer, take_turns};

/// pwru takes long to start and to end, and only large ratios mean anything under emulation.
const ROUNDS: u32 = 5;

#[derive(Clone, Copy)]
enum Candidate {
    Podpath,
    Pwru,
}

/// What a tracer adds to a round trip, in microseconds.
#[derive(Default)]
struct Added {
    unrelated: Sample,
    traced: Sample,
}

pub fn measure(table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let [unrelated, traced] = &flows(lab)?;
    let (mut bare, mut by_podpath, mut by_pwru) = (Sample::default(), Added::default(), Added::default());
    let [podpath_ready, pwru_ready] =
        take_turns(ROUNDS, [Candidate::Podpath, Candidate::Pwru], |candidate| {
            let before = time(unrelated)?;
            bare.0.push(before);
            let began = Instant::now();
            let ready;
            match candidate {
                Candidate::Podpath => {
                    let _first = tracers::podpath(lab, NODES[0])?;
                    ready = began.elapsed();
                    by_podpath.unrelated.0.push(time(unrelated)? - before);
                    let _second = tracers::podpath(lab, NODES[1])?;
                    by_podpath.traced.0.push(time(traced)? - before);
                }
                Candidate::Pwru => {
                    let mut command = Command::new("pwru");
                    command.args(["--output-tuple", &tracers::pcap_filter(lab)?]);
                    let _pwru =
                        Peer::start(command, "Listening for events", &lab.scratch().path().join("pwru.log"))?;
                    ready = began.elapsed();
                    by_pwru.unrelated.0.push(time(unrelated)? - before);
                    by_pwru.traced.0.push(time(traced)? - before);
                }
            }
            Ok(ready.as_secs_f64())
        })?;
    table.note("UDP round trip across nodes, with no tracer", bare.show(0, " µs"));
    for (what, own, peer) in [
        ("unrelated", by_podpath.unrelated, by_pwru.unrelated),
        ("traced", by_podpath.traced, by_pwru.traced),
    ] {
        table.note(&format!("… pwru adds, where it is {what}"), peer.show(0, " µs"));
        let is_met = own.median() * 20.0 <= peer.median();
        table.goal("… podpath adds", own.show(0, " µs"), "at most a twentieth of that", is_met);
    }
    table.note("Start to ready: pwru", pwru_ready.show(1, " s"));
    let is_met = podpath_ready.median() * 5.0 <= pwru_ready.median();
    table.goal("… podpath", podpath_ready.show(1, " s"), "at least 5 times sooner", is_met);
    Ok(())
}
