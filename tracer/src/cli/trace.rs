//! `podpath trace`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::Exit;
use crate::render::{self, Format};
use crate::selectors::Selectors;

/// Watch this node's packets, and say what happens to each connection
#[derive(clap::Args)]
pub struct Args {
    /// End after this long, as in 30s or 10m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,

    /// End at the first flow that fails
    #[arg(long)]
    stop_on_fault: bool,

    /// Also record each netfilter hook and its verdict, if the kernel supports that
    #[arg(long)]
    hooks: bool,

    /// This node's name in the report [default: the kubelet's name for it, or the hostname]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node_name: Option<String>,

    /// What `kubectl get -A -o yaml` or `-o json` printed, for names, policies and `-o fix`
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,

    /// How to print the verdicts
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    /// Write a recording for `podpath report`; with `-`, to standard output in place of the verdicts
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,

    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,

    /// Keep only the flows that failed here, or left and got no answer
    #[arg(long)]
    failures_only: bool,

    /// End when the recording has this size
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size)]
    max_size: u64,

    /// At --max-size, discard the recording's oldest part and continue
    #[arg(long, requires = "write")]
    ring: bool,

    /// End when standard input closes, so that a trace never outlives the remote command that started it
    #[arg(long, hide = true)]
    until_stdin_closes: bool,

    /// How long the start waits for the node's rules. They are read beside the probes after that
    #[arg(long, hide = true, env = "PODPATH_WAIT_FOR_RULES", value_parser = duration)]
    wait_for_rules: Option<Duration>,

    /// Run this once the probes are attached, and end when it exits
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,

    #[command(flatten)]
    render: render::Options,

    #[command(flatten)]
    selectors: Selectors,
}

/// A small node's rules are read within this, and a trace is ready within a second.
const WAIT_FOR_RULES: Duration = Duration::from_millis(500);

fn duration(text: &str) -> Result<Duration, String> {
    let duration = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    duration
        .ok()
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "give a time such as 30s, 10m or 2h".into())
}

fn size(text: &str) -> Result<u64, String> {
    text.parse().map(|size: bytesize::ByteSize| size.0).map_err(|_| "give a size such as 200M or 1G".into())
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: Args) -> anyhow::Result<Exit> {
    anyhow::bail!(
        "trace needs Linux, because it watches the kernel of the machine that it runs on\n\
         From here, `podpath check TARGET --passive` traces a cluster's nodes.\n\
         Or run `podpath trace -w FILE` on each node, and `podpath report` on the files here."
    )
}

#[cfg(target_os = "linux")]
pub fn run(mut args: Args) -> anyhow::Result<Exit> {
    use crate::render::Written;
    use crate::trace::{self, Destination, TraceOptions, Until};

    args.render.objects = crate::inputs::read_objects(&args.objects)?.into();
    let destination = match args.write {
        Some(path) => Some(Destination::new(path, args.force, args.max_size, args.ring)),
        None if args.output == Format::Pcapng => Some(Destination::temporary(args.max_size)?),
        None => None,
    };
    let format = Some(args.output).filter(|_| !destination.as_ref().is_some_and(Destination::is_stdout));
    let conclusion = trace::run(TraceOptions {
        selectors: args.selectors,
        object_files: args.objects,
        node_name: args.node_name,
        hooks: args.hooks,
        wait_for_rules: args.wait_for_rules.unwrap_or(WAIT_FOR_RULES),
        until: Until {
            duration: args.duration,
            stdin_closes: args.until_stdin_closes,
            command: args.command,
            stdout_is_taken: format != Some(Format::Text),
        },
        destination,
        failures_only: args.failures_only,
        stop_on_fault: args.stop_on_fault,
        format,
        render: args.render,
    })?;
    Ok(match conclusion.written {
        None | Some(Written { fix: true, .. }) => Exit::NoFault,
        Some(Written { limit_exceeded: true, .. }) => Exit::Fault,
        Some(_) => Exit::of(conclusion.worst),
    })
}
