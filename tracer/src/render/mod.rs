//! Lays a diagnosis out for a terminal, a script, a browser, Wireshark, a CI server or kubectl.
//! Nothing here concludes anything, and text from a node or a cluster stays text in every format.

pub mod check;
mod common_ground;
mod digest;
mod doctor;
pub mod explain;
mod fix;
mod html;
mod json;
mod junit;
mod page;
mod pcapng;
pub mod records;
mod stream;
mod terminal;
mod text;
pub mod verify;
mod words;

use std::io::Write;
use std::path::PathBuf;

pub use doctor::checkup;
pub use json::json;
pub use page::{Page, Tone};
pub use stream::{Stream, Written};
pub use terminal::{Terminal, clean, error, stdout, warn};

use crate::diagnose::{Outcome, Report};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Verdicts for a person, with like flows shown once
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
    /// NetworkPolicies that admit the failed flows, for `kubectl apply -f -`
    Fix,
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
    /// Show every kind of flow, every hop and every rule step
    #[arg(short, long)]
    pub verbose: bool,

    /// Whom the NetworkPolicies of `-o fix` admit
    #[arg(long, value_enum, value_name = "SCOPE", default_value_t)]
    pub fix_scope: FixScope,

    /// The files that `-o pcapng` takes its packets from. They are read last, and must be whole by then.
    #[arg(skip)]
    pub recordings: Vec<PathBuf>,

    /// The command that prints this report's `-o fix`, where there is one.
    #[arg(skip)]
    pub fix_command: Option<String>,

    /// What a page is headed by, and marked as, where that is not the count of failed flows.
    #[arg(skip)]
    pub title: Option<(Outcome, String)>,

    #[arg(skip = Terminal::detect())]
    pub terminal: Terminal,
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
