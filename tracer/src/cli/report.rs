//! `podpath report`.

use std::path::PathBuf;

use anyhow::{bail, ensure};

use super::{Exit, arguments};
use crate::inputs::{ChangeFiles, Inputs, Run, SavedRun, Unpacked};
use crate::render::reach::Answers;
use crate::render::{self, ApplyFix, Format};
use podpath_analysis::Command;
use podpath_analysis::policy::reach::{self, Reach};

/// Join the nodes' recordings, and say what happened to each flow
#[derive(clap::Args)]
pub struct Args {
    /// Recordings, pcap files named after their nodes, or a folder or an archive of them, as `check -w` writes it
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// What `kubectl get -A -o yaml` or `-o json` printed, for names and policies
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,

    #[command(flatten)]
    change: ChangeFiles,

    /// Show what changed since the recordings or the check in this folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["apply", "delete"])]
    baseline: Option<PathBuf>,

    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    #[command(flatten)]
    render: render::Options,
}

pub fn run(mut args: Args) -> anyhow::Result<Exit> {
    let unpacked = Unpacked::of(&args.files)?;
    let inputs = Inputs::find(&unpacked.paths, &args.objects)?;
    args.render.fix_command = Some(fix_command(&args, !inputs.objects.is_empty()));
    if !args.change.is_empty() {
        return with_change(&args, &inputs);
    }
    let baseline = SavedRun::read(args.baseline.as_deref(), args.render.limits.limits())?;
    if let [folder] = unpacked.paths.as_slice()
        && let Some(log) = crate::cluster::folder::log(folder)?
    {
        return super::check::print_result(log, inputs, baseline.as_ref(), args.output, args.render);
    }
    if inputs.recordings.is_empty() {
        bail!("no file named *.podpath or *.pcap is in that folder; `podpath trace -w FILE` writes one");
    }
    let mut run = inputs.analyse()?;
    run.compare(baseline.as_ref());
    let Run { report, objects, .. } = run;
    args.render.objects = objects.into();
    report.warnings.iter().for_each(render::warn);
    args.render.recordings = inputs.recordings;
    let written = render::report(args.output, &report, &args.render, render::stdout())?;
    Ok(if written.fix {
        Exit::NoFault
    } else if written.limit_exceeded {
        Exit::Fault
    } else {
        Exit::of(report.flows.iter().map(|flow| flow.verdict.outcome))
    })
}

/// The report, and what the change would do to its flows.
fn with_change(args: &Args, inputs: &Inputs) -> anyhow::Result<Exit> {
    ensure!(
        matches!(args.output, Format::Text | Format::Json),
        "--apply and --delete need -o text or -o json"
    );
    ensure!(
        !inputs.objects.is_empty(),
        "--apply and --delete need the cluster's objects; add --objects FILE"
    );
    ensure!(!inputs.recordings.is_empty(), "no file named *.podpath or *.pcap is in that folder");
    let Run { mut report, objects, .. } = inputs.analyse()?;
    let changed = args.change.applied_to(&objects, &mut report.warnings)?.unwrap_or_default();
    report.warnings.extend(reach::policy_notes(&changed));
    report.warnings.iter().for_each(render::warn);
    let replies = reach::replay_flows(&report.flows, &objects, &changed);
    report.answers = Some(replies.clone());
    let written = render::report(args.output, &report, &args.render, render::stdout())?;
    if args.output == Format::Text {
        let verbose = args.render.verbose;
        Answers { replies: &replies, summary: None, notes: &[], objects: &changed, verbose }
            .text_for_flows(render::stdout())?;
    }
    let denies = replies.iter().any(|it| it.result == Reach::Denied && it.before != Some(Reach::Denied));
    Ok(match Exit::of(report.flows.iter().map(|flow| flow.verdict.outcome)) {
        _ if denies || written.limit_exceeded => Exit::Fault,
        Exit::NoFault if replies.iter().any(|it| it.result == Reach::Unknown) => Exit::Inconclusive,
        recorded => recorded,
    })
}

fn fix_command(args: &Args, has_objects: bool) -> ApplyFix {
    let saved = [PathBuf::from(Command::OBJECTS_FILE)];
    let objects = if has_objects { args.objects.as_slice() } else { &saved };
    let mut arguments = vec!["report".into()];
    arguments.extend(args.files.iter().map(|file| file.to_string_lossy()));
    arguments.extend(objects.iter().flat_map(|file| ["--objects".into(), file.to_string_lossy()]));
    arguments.extend(arguments::fix_scope(args.render.fix_scope).map(Into::into));
    ApplyFix { command: Command::apply_fix(arguments, &[]), reads_saved_objects: objects.contains(&saved[0]) }
}
