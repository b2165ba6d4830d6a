//! Finds out what each input is. A file that is none of podpath's kinds is named in a warning, and left out.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::cluster::folder::LOG;
use crate::inputs::Inputs;
use podpath_analysis::diagnose::check::Log;
use podpath_analysis::kubernetes::SavedObject;
use podpath_analysis::prose::list;
use podpath_netfilter::read_saved;
use podpath_recording::{ReadError, Reader};
use podpath_redact::Survey;

/// The files that one report is made from.
#[derive(Default)]
pub struct Run {
    /// Each with its node.
    pub recordings: Vec<(PathBuf, String)>,
    pub objects: Vec<ObjectFile>,
    /// A folder's other files of objects, such as a fix. `report` does not read them with the folder.
    pub manifests: Vec<ObjectFile>,
    pub log: Option<(PathBuf, Log)>,
}

pub struct ObjectFile {
    pub path: PathBuf,
    pub objects: Vec<SavedObject>,
}

enum Source {
    Recording { node: String },
    Objects(Vec<SavedObject>),
    Log(Box<Log>),
}

/// One run, unless the folders hold several checks or several recordings of a node.
pub fn find(paths: &[PathBuf], key: &Path, warnings: &mut Vec<String>) -> Result<Vec<Run>> {
    let (mut runs, mut loose) = (Vec::new(), Run::default());
    for path in paths {
        if path.is_dir() {
            runs.push(Run::of_folder(path, key, warnings)?);
        } else {
            loose.add(path, true, key, warnings)?;
        }
    }
    let mut seen = HashSet::new();
    let has_repeats = runs.iter().any(|run| {
        let nodes: HashSet<_> = run.recordings.iter().map(|(_, node)| Some(node.clone())).collect();
        nodes.into_iter().chain(run.log.iter().map(|_| None)).any(|it| !seen.insert(it))
    });
    runs.push(loose);
    runs.retain(|run| !run.is_empty());
    ensure!(
        !runs.is_empty(),
        "there is nothing to redact: give recordings, saved objects or a folder of `check -w`"
    );
    if has_repeats {
        return Ok(runs);
    }
    let mut all = Run::default();
    for Run { recordings, objects, manifests, log } in runs {
        all.recordings.extend(recordings);
        all.objects.extend(objects);
        all.manifests.extend(manifests);
        log.into_iter().try_for_each(|(path, log)| all.set_log(path, log))?;
    }
    Ok(vec![all])
}

impl Run {
    fn of_folder(folder: &Path, key: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let files: BTreeSet<PathBuf> =
            entries.with_context(|| format!("cannot list {}", folder.display()))?;
        let (mut run, read_by_report) = (Self::default(), Inputs::find(&[folder.to_owned()], &[])?.objects);
        for file in files {
            run.add(&file, read_by_report.contains(&file), key, warnings)?;
        }
        if !read_by_report.is_empty() {
            (run.objects, run.manifests) =
                run.objects.into_iter().partition(|it| read_by_report.contains(&it.path));
        }
        Ok(run)
    }

    /// `is_named` says that the user or `report` asks for this very file.
    fn add(&mut self, path: &Path, is_named: bool, key: &Path, warnings: &mut Vec<String>) -> Result<()> {
        let is_key = path.canonicalize().is_ok_and(|real| real == key);
        let source = if is_key { Err(anyhow!("it is the key")) } else { identify(path, is_named)? };
        match source {
            Ok(Source::Recording { node }) => self.recordings.push((path.to_owned(), node)),
            Ok(Source::Log(log)) => self.set_log(path.to_owned(), *log)?,
            Ok(Source::Objects(objects)) => {
                warnings.extend(unused_kinds(path, &objects));
                if objects.is_empty() || objects.iter().any(|it| matches!(it, SavedObject::Used(_))) {
                    self.objects.push(ObjectFile { path: path.to_owned(), objects });
                }
            }
            Err(why) => warnings.push(format!("{} is left out: {why:#}", path.display())),
        }
        Ok(())
    }

    fn set_log(&mut self, path: PathBuf, log: Log) -> Result<()> {
        if let Some((other, _)) = &self.log {
            bail!("{} and {} are of two checks; give their folders instead", other.display(), path.display());
        }
        self.log = Some((path, log));
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.recordings.is_empty()
            && self.objects.is_empty()
            && self.manifests.is_empty()
            && self.log.is_none()
    }

    pub fn inputs(&self) -> Inputs {
        Inputs {
            recordings: self.recordings.iter().map(|(path, _)| path.clone()).collect(),
            objects: self.objects.iter().map(|file| file.path.clone()).collect(),
        }
    }

    pub fn survey(&self, survey: &mut Survey) -> Result<()> {
        let objects = self.objects.iter().chain(&self.manifests).flat_map(|file| &file.objects);
        objects.filter_map(SavedObject::manifest).for_each(|manifest| survey.object(&manifest));
        for (path, _) in &self.recordings {
            let mut read = || {
                let mut reader = Reader::open(path)?;
                survey.header(reader.header());
                reader.try_for_each(|record| record.map(|record| survey.record(&record)))
            };
            read().with_context(|| format!("cannot read {}", path.display()))?;
        }
        self.log.iter().for_each(|(_, log)| survey.log(log));
        Ok(())
    }
}

/// The outer error is for a file that should be one of podpath's and can't be read. The inner says why it is none.
fn identify(path: &Path, is_named: bool) -> Result<Result<Source>> {
    const UNKNOWN: &str =
        "podpath can redact only its own recordings, saved Kubernetes objects and check.json";
    let cannot_read = || format!("cannot read {}", path.display());
    let has_extension =
        |known: &[&str]| path.extension().is_some_and(|own| known.iter().any(|it| own == *it));
    let (is_recording, is_objects) = (has_extension(&["podpath"]), has_extension(&["json", "yaml", "yml"]));
    if path.is_dir() {
        return Ok(Err(anyhow!("it is a folder; name it too if it has recordings")));
    }
    // Each file is read more than once.
    if !path.is_file() {
        let why =
            fs::metadata(path).map_or_else(anyhow::Error::from, |_| anyhow!("it is not a regular file"));
        return if is_named { Err(why.context(cannot_read())) } else { Ok(Err(why)) };
    }
    if path.file_name().is_some_and(|name| name == LOG) {
        let log = serde_json::from_str(&read_saved(path)?).with_context(cannot_read)?;
        return Ok(Ok(Source::Log(log)));
    }
    match Reader::open(path) {
        Ok(reader) => return Ok(Ok(Source::Recording { node: reader.header().node.clone() })),
        Err(ReadError::NotARecording | ReadError::Empty) if !is_recording => {}
        Err(error) if is_recording || is_named => return Err(error).with_context(cannot_read),
        Err(error) => return Ok(Err(error.into())),
    }
    if !is_objects && !is_named {
        return Ok(Err(anyhow!(UNKNOWN)));
    }
    match read_saved(path).and_then(|text| SavedObject::all_in(&text)) {
        Ok(objects) => Ok(Ok(Source::Objects(objects))),
        Err(error) if is_objects && is_named => Err(error.context(cannot_read())),
        Err(error) => Ok(Err(if is_objects {
            error.context("it is not readable as Kubernetes objects")
        } else {
            anyhow!(UNKNOWN)
        })),
    }
}

fn unused_kinds(path: &Path, objects: &[SavedObject]) -> Option<String> {
    let kinds = objects.iter().filter_map(|object| match object {
        SavedObject::Unused(kind) => Some(kind),
        SavedObject::Used(_) => None,
    });
    let kinds = Vec::from_iter(kinds.collect::<BTreeSet<_>>());
    (!kinds.is_empty()).then(|| {
        format!(
            "of {}, the kinds that podpath does not use are left out: {}",
            path.display(),
            list(&kinds, 6)
        )
    })
}
