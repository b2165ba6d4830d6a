//! podpath's benchmark, which `cargo xtask bench` builds and runs. It prints the table of docs/performance.md.

mod big_node;
mod big_rules;
mod bulk;
mod bundle;
mod capture;
mod check;
mod connections;
mod denied;
mod memory;
mod policy;
mod printed_pod;
mod pwru;
mod report;
mod round_trip;
mod rules;
mod scan;
mod size;
mod table;
mod tracers;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use crate::table::Table;

#[derive(Parser)]
#[command(name = "cargo xtask bench", bin_name = "cargo xtask bench")]
#[command(about = "Measures podpath against its goals, and exits 1 if it misses one")]
struct Args {
    /// What to measure [default: all but check and pwru]
    parts: Vec<Part>,
    /// How often each candidate takes its turn in `round-trip` and `bulk`
    #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(2..))]
    rounds: u32,
    /// How long to trace [default: 1 in `memory`, and 10 in `big-node`]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    minutes: Option<u32>,
    /// Keep the recordings that `report` reads, and the objects of `policy`, in this folder
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Small packets across nodes, beside an empty probe and tcpdump; and start to ready
    RoundTrip,
    /// iperf3 across nodes, unrelated and traced
    Bulk,
    /// 5,000 short connections a second, of which a rule drops a few
    Connections,
    /// Scans of every port, amid which another flow fails
    Scan,
    /// A long trace of a node with 250 pods
    Memory,
    /// A long trace of a node with 10,000 Services, in each backend
    BigNode,
    /// `podpath report` on a client that six nodes deny, and that 100 do
    Denied,
    /// `podpath report` on a million events, and on 100 nodes' files
    Report,
    /// `podpath doctor` on a support bundle of 500 MB
    Bundle,
    /// `podpath report` on a capture of 1 GB
    Capture,
    /// `podpath explain` on 100,000 rules
    Rules,
    /// `podpath can-reach` on 30,000 pods with 5,000 policies
    Policy,
    /// The size of the binary
    Size,
    /// `podpath check` on the test cluster, and with 30,000 pods in its API server. Run it by itself
    Check,
    /// Small packets and start to ready beside pwru, on kernel 6.12 under emulation. Run it by itself
    Pwru,
}

fn run(mut args: Args) -> Result<bool> {
    if args.parts.is_empty() {
        args.parts
            .extend(Part::value_variants().iter().filter(|part| !matches!(part, Part::Check | Part::Pwru)));
    }
    // That part reads a large report, and a child's peak memory starts at its parent's.
    args.parts.sort_by_key(|&part| part == Part::Connections);
    let mut table = Table::begin();
    for part in &args.parts {
        match part {
            Part::RoundTrip => round_trip::measure(args.rounds, &mut table),
            Part::Bulk => bulk::measure(args.rounds, &mut table),
            Part::Connections => connections::measure(&mut table),
            Part::Scan => scan::measure(&mut table),
            Part::Memory => memory::measure(args.minutes.unwrap_or(1), &mut table),
            Part::BigNode => big_node::measure(args.minutes.unwrap_or(10), args.keep.as_deref(), &mut table),
            Part::Denied => denied::measure(args.keep.as_deref(), &mut table),
            Part::Report => report::measure(args.keep.as_deref(), &mut table),
            Part::Bundle => bundle::measure(&mut table),
            Part::Capture => capture::measure(args.keep.as_deref(), &mut table),
            Part::Rules => rules::measure(&mut table),
            Part::Policy => policy::measure(args.keep.as_deref(), &mut table),
            Part::Size => size::measure(&mut table),
            Part::Check => check::measure(&mut table),
            Part::Pwru => pwru::measure(&mut table),
        }?;
    }
    Ok(table.all_met())
}

fn main() -> ExitCode {
    match run(Args::parse()) {
        Ok(all_met) => ExitCode::from(u8::from(!all_met)),
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::from(2)
        }
    }
}
