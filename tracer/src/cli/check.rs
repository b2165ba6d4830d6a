//! `podpath check`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Exit, arguments};
use crate::cluster::folder::Folder;
use crate::cluster::{self, Access, Request};
use crate::inputs::{Inputs, SavedRun};
use crate::render::{self, ApplyFix, Format};
use podpath_analysis::Command;
use podpath_analysis::diagnose::check::{Expect, Grade, Log};

/// Test a target from the nodes that call it, and say which client fails and why
#[derive(clap::Args)]
pub struct Args {
    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    /// Keep the recordings and the objects that bear on the check, for `podpath report FOLDER`
    #[arg(short, long, value_name = "FOLDER")]
    write: Option<PathBuf>,

    /// Show what changed since the run that `check -w` saved there
    #[arg(long, value_name = "FOLDER")]
    baseline: Option<PathBuf>,

    /// Print no progress, and no text if the check passes
    #[arg(short, long)]
    quiet: bool,

    /// Print the manifests, or the ssh commands, and start nothing
    #[arg(long, conflicts_with_all = ["output", "write", "baseline"])]
    dry_run: bool,

    #[command(flatten)]
    request: Request,

    #[command(flatten)]
    render: render::Options,

    #[command(flatten)]
    access: Access,
}

pub fn run(mut args: Args) -> Result<Exit> {
    if args.dry_run {
        let mut out = render::stdout();
        out.write_all(cluster::dry_run(&args.request, &args.access)?.as_bytes())
            .and_then(|()| out.flush())?;
        return Ok(Exit::NoFault);
    }
    check_format(args.request.expect, args.output)?;
    if args.quiet {
        render::be_quiet();
    }
    let baseline = SavedRun::read(args.baseline.as_deref(), args.render.limits.limits())?;
    let folder = Folder::new(args.write.as_deref())?;
    let log = cluster::check(&args.request, &args.access, &folder)?;
    if args.write.is_some()
        && let Err(error) = folder.prune_objects(&log)
    {
        render::warn(format_args!("{} has all of the cluster's objects: {error:#}", folder.path.display()));
    }
    args.render.fix_command = Some(fix_command(&args));
    print_result(
        log,
        Inputs::find(std::slice::from_ref(&folder.path), &[])?,
        baseline.as_ref(),
        args.output,
        args.render,
    )
}

/// Prints a check's result from the files that it wrote.
pub(super) fn print_result(
    log: Log,
    inputs: Inputs,
    baseline: Option<&SavedRun>,
    format: Format,
    mut options: render::Options,
) -> Result<Exit> {
    check_format(log.expect, format)?;
    let mut run = inputs.analyse()?.graded(log, options.limits.limits());
    run.compare(baseline);
    let (mut report, check) = (run.report, run.check.context("the check has no result")?);
    options.objects = run.objects.into();
    if render::is_quiet() && format == Format::Text && check.result == Grade::Passed {
        return Ok(Exit::NoFault);
    }
    report.warnings.iter().for_each(render::warn);
    if check.expect == Expect::Denied {
        // The denial is wanted, so no format may offer to undo it.
        for flow in &mut report.flows {
            (flow.verdict.fix, flow.verdict.policy_fix) = (None, None);
        }
    }
    options.recordings = inputs.recordings;
    let written = render::check::write(format, &check, report, options, render::stdout())?;
    Ok(match check.result {
        _ if written.fix => Exit::NoFault,
        Grade::Passed => Exit::NoFault,
        Grade::Failed => Exit::Fault,
        Grade::Inconclusive => Exit::Inconclusive,
    })
}

fn check_format(expect: Expect, format: Format) -> Result<()> {
    let is_contradictory = expect == Expect::Denied && format == Format::Fix;
    ensure!(
        !is_contradictory,
        "-o fix would allow the connections that --expect denied expects to be blocked"
    );
    Ok(())
}

/// The fix must go to the cluster that was checked, whatever kubectl's current one is.
fn fix_command(args: &Args) -> ApplyFix {
    let arguments = match &args.write {
        Some(folder) => {
            let report = ["report".to_owned(), folder.display().to_string()];
            report.into_iter().chain(arguments::fix_scope(args.render.fix_scope)).collect()
        }
        None => arguments::without_format(),
    };
    let kubeconfig = args.access.kubeconfig.iter().map(|file| format!("--kubeconfig={}", file.display()));
    let context = args.access.context.iter().map(|context| format!("--context={context}"));
    let kubectl_options: Vec<_> = kubeconfig.chain(context).collect();
    ApplyFix { command: Command::apply_fix(arguments, &kubectl_options), reads_saved_objects: false }
}
