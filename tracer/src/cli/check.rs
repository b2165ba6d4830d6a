//! `podpath check`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Exit;
use super::report::Inputs;
use crate::cluster::folder::Folder;
use crate::cluster::{self, Access, Request};
use crate::diagnose::check::{self, Expect, Grade, Log};
use crate::diagnose::command;
use crate::render::{self, Format};

/// Test a target from the nodes that call it, and say which client fails and why
#[derive(clap::Args)]
pub struct Args {
    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    /// Keep the recordings and the cluster's objects, for `podpath report FOLDER`
    #[arg(short, long, value_name = "FOLDER")]
    write: Option<PathBuf>,

    /// Print the manifests, or the ssh commands, and start nothing
    #[arg(long, conflicts_with_all = ["output", "write"])]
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
    refuse_to_open(args.request.expect, args.output)?;
    let folder = Folder::new(args.write.as_deref())?;
    let log = cluster::check(&args.request, &args.access, &folder)?;
    args.render.fix_command = Some(fix_command(&args));
    answer(log, Inputs::find(std::slice::from_ref(&folder.path), &[])?, args.output, args.render)
}

/// Prints a check's result from the files that it wrote.
pub(super) fn answer(log: Log, inputs: Inputs, format: Format, mut options: render::Options) -> Result<Exit> {
    refuse_to_open(log.expect, format)?;
    let (mut report, _) = inputs.analyse()?;
    report.warnings.iter().for_each(render::warn);
    let check = check::grade(log, &mut report);
    options.recordings = inputs.recordings;
    let written = render::check::write(format, &check, report, options, render::stdout())?;
    Ok(match check.result {
        _ if written.fix => Exit::NoFault,
        Grade::Passed => Exit::NoFault,
        Grade::Failed => Exit::Fault,
        Grade::Inconclusive => Exit::Inconclusive,
    })
}

fn refuse_to_open(expect: Expect, format: Format) -> Result<()> {
    let opens = expect == Expect::Denied && format == Format::Fix;
    ensure!(!opens, "-o fix would admit the very connections that --expect denied wants blocked");
    Ok(())
}

/// The fix must go to the cluster that was checked, whatever kubectl's current one is.
fn fix_command(args: &Args) -> String {
    let mut make = vec!["podpath".to_owned()];
    match &args.write {
        Some(folder) => make.extend(["report".to_owned(), folder.display().to_string()]),
        None => make.extend(without_format(std::env::args_os().skip(1).map(|it| it.display().to_string()))),
    }
    let kubeconfig = args.access.kubeconfig.iter().map(|file| format!("--kubeconfig={}", file.display()));
    let context = args.access.context.iter().map(|context| format!("--context={context}"));
    let kubectl = ["kubectl".to_owned()].into_iter().chain(kubeconfig).chain(context);
    format!("{} -o fix | {} apply -f -", command(make), command(kubectl))
}

fn without_format(mut words: impl Iterator<Item = String>) -> Vec<String> {
    let mut kept = Vec::new();
    while let Some(word) = words.next() {
        if word == "-o" || word == "--output" {
            words.next();
        } else if !word.starts_with("-o") && !word.starts_with("--output=") {
            kept.push(word);
        }
    }
    kept
}
