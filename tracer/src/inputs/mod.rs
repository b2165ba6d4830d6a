//! Reads the files that the analysis works on: recordings, support bundles and saved Kubernetes objects.

mod archives;
mod nodes;
mod recordings;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use podpath_analysis::diagnose::check::{self, Check, Log, RunSummary};
use podpath_analysis::diagnose::{self, Limits, Report};
use podpath_analysis::doctor::Facts;
use podpath_analysis::kubernetes::{Change, Objects};
use podpath_netfilter::read_saved;

pub use archives::Unpacked;
pub use nodes::{node_named, read_nodes};
pub use recordings::{Records, Source, is_recording, read_recordings};

/// The files that a report is made from.
pub struct Inputs {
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
            inputs.objects.extend(files.iter().filter(|file| holds_objects(file)).cloned());
            inputs.recordings.extend(files.into_iter().filter(|file| is_recording(file)));
        }
        inputs.objects.extend_from_slice(objects);
        Ok(inputs)
    }

    pub fn analyse(&self) -> anyhow::Result<Run> {
        let (recordings, warnings): (Vec<_>, Vec<_>) = read_recordings(&self.recordings)?.into_iter().unzip();
        let objects = read_objects(&self.objects)?;
        let (mut report, nodes) = diagnose::analyse(recordings, &objects);
        report.warnings.extend(warnings.into_iter().flatten());
        Ok(Run { report, objects, nodes, check: None })
    }
}

fn holds_objects(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name == "objects.json" || name == "objects.yaml")
}

/// What the files of one run come to.
pub struct Run {
    pub report: Report,
    pub objects: Objects,
    nodes: Vec<Facts>,
    pub check: Option<Check>,
}

impl Run {
    /// Keeps only the flows that count for this check.
    pub fn graded(mut self, log: Log, limits: Limits) -> Self {
        let report = &mut self.report;
        report.flows = report.flows.iter().map(|flow| limits.apply(flow).into_owned()).collect();
        self.check = Some(check::grade(log, report, &self.objects, &self.nodes, limits));
        self
    }

    pub fn compare(&mut self, baseline: Option<&SavedRun>) {
        self.report.baseline = baseline.map(|saved| self.summary().since(&saved.summary, saved.name.clone()));
    }

    fn summary(&self) -> RunSummary {
        RunSummary::new(self.check.as_ref(), &self.report, &self.objects, &self.nodes)
    }
}

/// The run of `--baseline`.
pub struct SavedRun {
    name: String,
    summary: RunSummary,
}

impl SavedRun {
    pub fn read(folder: Option<&Path>, limits: Limits) -> anyhow::Result<Option<Self>> {
        let Some(folder) = folder else { return Ok(None) };
        let read = || {
            let unpacked = Unpacked::of(&[folder.to_owned()])?;
            let (inputs, log) =
                (Inputs::find(&unpacked.paths, &[])?, crate::cluster::folder::log(&unpacked.paths[0])?);
            ensure!(
                log.is_some() || !inputs.recordings.is_empty(),
                "it holds no recording; `check -w FOLDER` saves a run"
            );
            let run = inputs.analyse()?;
            Ok(if let Some(log) = log { run.graded(log, limits) } else { run })
        };
        let run = read().with_context(|| format!("cannot use the baseline {}", folder.display()))?;
        Ok(Some(Self { name: folder.display().to_string(), summary: run.summary() }))
    }
}

pub fn read_objects(paths: &[PathBuf]) -> anyhow::Result<Objects> {
    Objects::parse(paths.iter().map(|path| Ok((path.display().to_string(), read_saved(path)?))))
}

/// A change to the objects, as manifests.
#[derive(clap::Args)]
#[group(skip)]
pub struct ChangeFiles {
    /// Answer as if `kubectl apply -f FILE` had been run, and compare
    #[arg(long, value_name = "FILE")]
    apply: Vec<PathBuf>,

    /// Answer as if `kubectl delete -f FILE` had been run, and compare
    #[arg(long, value_name = "FILE")]
    delete: Vec<PathBuf>,
}

impl ChangeFiles {
    pub fn is_empty(&self) -> bool {
        self.apply.is_empty() && self.delete.is_empty()
    }

    /// The objects after the change, if there is one. `notes` gets what in it has no effect.
    pub fn applied_to(&self, objects: &Objects, notes: &mut Vec<String>) -> anyhow::Result<Option<Objects>> {
        let mut read = |paths: &[PathBuf]| {
            let mut all = Vec::new();
            for path in paths {
                let name = path.display();
                let found =
                    Change::objects_in(&read_saved(path)?).with_context(|| format!("cannot read {name}"))?;
                notes.extend(
                    found.is_empty().then(|| format!("{name} holds no object that bears on policy.")),
                );
                all.extend(found);
            }
            anyhow::Ok(all)
        };
        let change = Change { apply: read(&self.apply)?, delete: read(&self.delete)? };
        notes
            .extend(objects.lacking(&change.delete).map(|object| format!("There is no {object} to delete.")));
        Ok((!self.is_empty()).then(|| objects.changed(&change)))
    }
}
