//! `podpath report`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::Exit;
use crate::diagnose::{self, Report};
use crate::path::Recorded;
use crate::policy::Objects;
use crate::render::{self, Format};

/// Join the nodes' recordings, and say what became of each flow
#[derive(clap::Args)]
pub struct Args {
    /// Recordings, or a folder of them, as `check -w` writes it
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// What `kubectl get -A -o yaml` or `-o json` printed, for names and policies
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,

    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    #[command(flatten)]
    render: render::Options,
}

pub fn run(mut args: Args) -> anyhow::Result<Exit> {
    let inputs = Inputs::find(&args.files, &args.objects)?;
    args.render.fix_command = Some(fix_command(&args, !inputs.objects.is_empty()));
    if let [folder] = args.files.as_slice()
        && let Some(log) = crate::cluster::folder::log(folder)?
    {
        return super::check::answer(log, inputs, args.output, args.render);
    }
    if inputs.recordings.is_empty() {
        bail!("no file named *.podpath is in that folder; `podpath trace -w FILE` writes one");
    }
    let (report, _) = inputs.analyse()?;
    report.warnings.iter().for_each(render::warn);
    args.render.recordings = inputs.recordings;
    let written = render::report(args.output, &report, &args.render, render::stdout())?;
    Ok(if written.fix {
        Exit::NoFault
    } else {
        Exit::of(report.flows.iter().map(|flow| flow.verdict.outcome))
    })
}

/// The files that a report is made from.
pub(super) struct Inputs {
    pub recordings: Vec<PathBuf>,
    pub objects: Vec<PathBuf>,
}

impl Inputs {
    /// A folder stands for the recordings and the objects in it.
    pub fn find(paths: &[PathBuf], objects: &[PathBuf]) -> anyhow::Result<Self> {
        let mut inputs = Self { recordings: Vec::new(), objects: Vec::new() };
        for path in paths {
            if !path.is_dir() {
                inputs.recordings.push(path.clone());
                continue;
            }
            let entries =
                path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut files: Vec<PathBuf> =
                entries.with_context(|| format!("cannot list {}", path.display()))?;
            files.sort();
            let ends = |file: &Path, endings: &[&str]| {
                file.extension().is_some_and(|own| endings.iter().any(|ending| own == *ending))
            };
            let holds_objects = |file: &Path| {
                file.file_stem().is_some_and(|stem| stem == "objects") && ends(file, &["json", "yaml"])
            };
            inputs.objects.extend(files.iter().filter(|file| holds_objects(file)).cloned());
            inputs.recordings.extend(files.into_iter().filter(|file| ends(file, &["podpath"])));
        }
        inputs.objects.extend_from_slice(objects);
        Ok(inputs)
    }

    pub fn analyse(&self) -> anyhow::Result<(Report, Objects)> {
        let recordings = Recorded::read_all(&self.recordings)?;
        let objects = Objects::load(&self.objects)?;
        Ok((diagnose::analyse(recordings, &objects), objects))
    }
}

fn fix_command(args: &Args, has_objects: bool) -> String {
    let files = args.files.iter().map(|file| file.to_string_lossy());
    let objects = args.objects.iter().flat_map(|file| ["--objects".into(), file.to_string_lossy()]);
    let to_save = ["--objects".into(), "cluster.yaml".into()].into_iter().filter(|_| !has_objects);
    let words = ["podpath".into(), "report".into()].into_iter().chain(files).chain(objects).chain(to_save);
    format!("{} -o fix | kubectl apply -f -", diagnose::command(words))
}
