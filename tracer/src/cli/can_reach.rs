//! `podpath can-reach`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ArgGroup;
use podpath_analysis::policy::reach::{self, Client, Reach, Reply, Target};
use podpath_recording::Proto;

use super::Exit;
use crate::inputs::{ChangeFiles, read_objects};
use crate::render::reach::Answers;
use crate::{cluster, render};

/// Say whether the policies allow a connection, or what a change to them would do; nothing is sent
#[derive(clap::Args)]
#[command(group = ArgGroup::new("question").args(["from", "apply", "delete"]).required(true).multiple(true))]
pub struct Args {
    /// pod/NS/NAME, deploy/NS/NAME, sts/NS/NAME, ds/NS/NAME, ns/NAME, node/NAME, apiserver or an address
    #[arg(long, value_name = "CLIENT", requires = "to", num_args = 1..)]
    from: Vec<Client>,

    /// As for --from, or svc/NS/NAME [default port: all that the target declares]
    #[arg(long, value_name = "TARGET[:PORT]", requires = "from", num_args = 1..)]
    to: Vec<Target>,

    /// Only the ports of this protocol [default: those declared, or else tcp]
    #[arg(long, value_enum, ignore_case = true, requires = "to")]
    proto: Option<Protocol>,

    /// What `kubectl get -A -o yaml` or `-o json` printed [default: ask the API server]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    objects: Vec<PathBuf>,

    #[command(flatten)]
    change: ChangeFiles,

    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    /// Show every rule that was tried, and every group of changes
    #[arg(short, long)]
    verbose: bool,

    /// Which sources the policies of `-o fix` allow
    #[arg(long, value_enum, value_name = "SCOPE", default_value_t)]
    fix_scope: render::FixScope,

    /// The kubeconfig [default: $KUBECONFIG, ~/.kube/config, or RKE2's own]
    #[arg(long, value_name = "FILE", conflicts_with = "objects")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context
    #[arg(long, value_name = "NAME", conflicts_with = "objects")]
    context: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl From<Protocol> for Proto {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::TCP,
            Protocol::Udp => Self::UDP,
            Protocol::Sctp => Self::SCTP,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// Answers for a person
    #[default]
    Text,
    /// One object with every answer
    Json,
    /// Policies that allow the denied connections, for `kubectl apply -f -`
    Fix,
}

pub fn run(args: Args) -> Result<Exit> {
    ensure!(
        args.output != Format::Fix || !args.from.is_empty(),
        "-o fix needs --from and --to, or it would undo all that the change denies"
    );
    let (objects, mut notes) = if args.objects.is_empty() {
        cluster::read_objects(args.kubeconfig.as_ref(), args.context.as_deref())?
    } else {
        let objects = read_objects(&args.objects)?;
        let notes = reach::saving_notes(&objects);
        (objects, notes)
    };
    let changed = args.change.applied_to(&objects, &mut notes)?;
    let now = changed.as_ref().unwrap_or(&objects);
    notes.extend(reach::policy_notes(now));

    let (replies, summary) = if args.from.is_empty() {
        let impact = reach::impact(&objects, now);
        if impact.summary.workloads == 0 {
            notes.push(
                "The objects hold no pod with an address, so the effect on pods is unknown.".to_owned(),
            );
        }
        (impact.changes, Some(impact.summary))
    } else {
        (reach::ask(&objects, changed.as_ref(), &args.from, &args.to, args.proto.map(Into::into))?, None)
    };
    let exit = match summary {
        Some(summary) if summary.newly_denied > 0 => Exit::Fault,
        Some(summary) if summary.unknown > 0 || summary.workloads == 0 => Exit::Inconclusive,
        Some(_) => Exit::NoFault,
        None => exit_of(&replies),
    };

    let answers = Answers { replies: &replies, summary, notes: &notes, objects: now, verbose: args.verbose };
    let mut out = render::stdout();
    match args.output {
        Format::Text => answers.text(&mut out)?,
        Format::Json => answers.json(&mut out)?,
        Format::Fix => {
            let manifests = answers.fix(args.fix_scope)?;
            out.write_all(manifests.as_bytes()).and_then(|()| out.flush())?;
            return Ok(if manifests.is_empty() { exit } else { Exit::NoFault });
        }
    }
    Ok(exit)
}

fn exit_of(replies: &[Reply]) -> Exit {
    match replies.iter().map(|reply| reply.result).min() {
        Some(Reach::Denied) => Exit::Fault,
        Some(Reach::Allowed) => Exit::NoFault,
        Some(Reach::Unknown) | None => Exit::Inconclusive,
    }
}
