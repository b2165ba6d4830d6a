//! Formats a diagnosis for a terminal, a script, a browser, Wireshark, a CI server or kubectl.
//! Nothing here concludes anything, and text from a node or a cluster stays text in every format.

mod baseline;
pub mod check;
mod doctor;
pub mod explain;
mod fix;
mod groups;
mod heading;
mod html;
mod json;
mod junit;
mod limits;
mod overview;
mod pcapng;
mod phrases;
mod printer;
pub mod prometheus;
pub mod reach;
pub mod records;
mod status;
mod stream;
mod terminal;
mod text;
mod timeline;
mod times;
#[cfg(target_os = "linux")]
pub mod verify;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

pub use doctor::checkup;
pub use json::json;
pub use printer::{Printer, Tone};
pub use stream::{Stream, Written};
pub use terminal::{Terminal, be_quiet, clean, error, has_printed, is_quiet, progress, stdout, warn};

use podpath_analysis::Command;
use podpath_analysis::diagnose::Report;
use podpath_analysis::kubernetes::Objects;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Verdicts for a person, with similar flows shown once
    #[default]
    Text,
    /// One object with every flow
    Json,
    /// One self-contained page, for a ticket
    Html,
    /// All nodes' headers, with hops and verdicts as packet comments
    Pcapng,
    /// One test case for each client and target
    Junit,
    /// NetworkPolicies that allow the failed flows, for `kubectl apply -f -`
    Fix,
    /// Metrics in Prometheus' text format
    Prometheus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum FixScope {
    /// The failed port, for the failed clients only
    #[default]
    Source,
    /// The failed port, from anywhere
    Port,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "render")]
pub struct Options {
    /// Show every group of flows, every hop and every rule step
    #[arg(short, long)]
    pub verbose: bool,

    /// Which sources the NetworkPolicies of `-o fix` allow
    #[arg(long, value_enum, value_name = "SCOPE", default_value_t)]
    pub fix_scope: FixScope,

    #[command(flatten)]
    pub limits: limits::LimitOptions,

    /// The files that `-o pcapng` takes its packets from. They are read last, and must be complete by then.
    #[arg(skip)]
    pub recordings: Vec<PathBuf>,

    /// What `-o fix` evaluates its policies on.
    #[arg(skip)]
    pub objects: Arc<Objects>,

    /// The command that prints this report's `-o fix`, where there is one.
    #[arg(skip)]
    pub fix_command: Option<ApplyFix>,

    /// Replaces the heading that the flows would give.
    #[arg(skip)]
    pub heading: Option<heading::Heading>,

    #[arg(skip = Terminal::detect())]
    pub terminal: Terminal,
}

/// The command that applies a report's NetworkPolicies.
#[derive(Clone, Debug)]
pub struct ApplyFix {
    pub command: Command,
    /// It reads the file that [`Command::save_objects`] writes.
    pub reads_saved_objects: bool,
}

/// Writes a whole report.
pub fn report(
    format: Format,
    report: &Report,
    options: &Options,
    out: impl Write,
) -> anyhow::Result<Written> {
    Stream::for_whole_report(format, options.clone(), out)?.end(report)
}
