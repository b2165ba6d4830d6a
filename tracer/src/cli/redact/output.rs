//! The result's folder. Its files are written to a temporary folder first, so it gets all of them or none.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

use super::sources::{ObjectFile, Run};
use crate::cluster::folder::{Folder, LOG, OBJECTS, file_stem, object_list};
use podpath_analysis::kubernetes::SavedObject;
use podpath_recording::{Reader, Record, Writer};
use podpath_redact::Redactor;

pub struct Output {
    folder: PathBuf,
    staging: TempDir,
}

impl Output {
    pub fn stage(folder: &Path) -> Result<Self> {
        let cannot_create = || format!("cannot create the folder {}", folder.display());
        match folder.read_dir() {
            Ok(mut entries) => {
                ensure!(entries.next().is_none(), "{} is not empty; give -w a new folder", folder.display());
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(cannot_create),
        }
        // On the folder's own file system, so that moving the files there takes no room.
        let nearest = folder.ancestors().find(|it| it.is_dir()).unwrap_or(Path::new("."));
        let staging = TempDir::with_prefix_in(".podpath-", nearest).with_context(cannot_create)?;
        Ok(Self { folder: folder.to_owned(), staging })
    }

    pub fn staged(&self) -> &Path {
        self.staging.path()
    }

    /// Returns each source with the name of the file that it went into.
    pub fn write<'a>(
        &self,
        run: &'a Run,
        subfolder: &str,
        redactor: &mut Redactor,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<(&'a Path, String)>> {
        let folder = Folder::new(Some(&self.staged().join(subfolder)))?;
        let cannot_write = || format!("cannot write to {}", self.folder.display());
        let mut written = Vec::new();
        for (path, _) in &run.recordings {
            let name = recording(path, &folder.path, redactor, warnings);
            written
                .push((path.as_path(), name.with_context(|| format!("cannot redact {}", path.display()))?));
        }
        let manifests = (1..)
            .zip(run.manifests.chunks(1))
            .map(|(number, file)| (format!("manifests-{number}.json"), file));
        for (name, files) in [(OBJECTS.to_owned(), run.objects.as_slice())].into_iter().chain(manifests) {
            if !files.is_empty() {
                folder.write(&name, objects(files, redactor).as_bytes()).with_context(cannot_write)?;
                written.extend(files.iter().map(|file| (file.path.as_path(), name.clone())));
            }
        }
        if let Some((path, log)) = &run.log {
            folder.save_log(&redactor.log(log)).with_context(cannot_write)?;
            written.push((path, LOG.to_owned()));
        }
        Ok(written)
    }

    pub fn publish(self) -> Result<()> {
        if !self.folder.exists() {
            Folder::new(Some(&self.folder))?;
        }
        let mut entries = self.staged().read_dir()?;
        let moved = entries.try_for_each(|entry| {
            entry.and_then(|it| fs::rename(it.path(), self.folder.join(it.file_name())))
        });
        moved.with_context(|| format!("cannot write to {}", self.folder.display()))
    }
}

/// Returns the file's name, which is its node's new one.
fn recording(
    path: &Path,
    folder: &Path,
    redactor: &mut Redactor,
    warnings: &mut Vec<String>,
) -> Result<String> {
    let mut reader = Reader::open(path)?;
    let header = redactor.header(reader.header());
    let mut writer = Writer::new(NamedTempFile::new_in(folder)?, &header)?;
    let mut has_end = false;
    for record in &mut reader {
        let record = record?;
        has_end |= matches!(record, Record::End(_));
        writer.write(&redactor.record(&record))?;
    }
    if let Some(skipped) = reader.skipped() {
        warnings.push(format!("{} {skipped}", path.display()));
    }
    if !has_end {
        warnings.push(format!("{} was cut short; the result has its complete records", path.display()));
    }
    let stem = file_stem(&header.node);
    let numbered = (2..).map(|number| format!("{stem}-{number}.podpath"));
    let mut names = [format!("{stem}.podpath")].into_iter().chain(numbered);
    let name = names.find(|name| !folder.join(name).exists()).unwrap_or_default();
    writer.finish()?.persist(folder.join(&name))?;
    Ok(name)
}

fn objects(files: &[ObjectFile], redactor: &mut Redactor) -> String {
    let manifests = files.iter().flat_map(|file| &file.objects).filter_map(SavedObject::manifest);
    object_list(&manifests.map(|manifest| redactor.object(&manifest).to_string()).collect::<Vec<_>>())
}
