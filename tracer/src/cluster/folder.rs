//! Where a check's recordings, objects and log are kept. The answer is made from these files alone, so that
//! `podpath report` gives the same one later.

mod relevant;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

use podpath_analysis::diagnose::check::Log;
use podpath_analysis::kubernetes::SavedObject;
use podpath_netfilter::read_saved;

use crate::inputs::Inputs;

pub const LOG: &str = "check.json";
pub const OBJECTS: &str = "objects.json";

pub struct Folder {
    pub path: PathBuf,
    _temporary: Option<TempDir>,
}

impl Folder {
    /// Without a path, a temporary folder that is removed on drop.
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            let temporary = TempDir::with_prefix("podpath-")
                .context("cannot create a temporary folder; give one with -w")?;
            return Ok(Self { path: temporary.path().to_owned(), _temporary: Some(temporary) });
        };
        let mut builder = DirBuilder::new();
        #[cfg(unix)]
        builder.mode(0o700);
        let made = builder.recursive(true).create(path).and_then(|()| path.read_dir());
        let mut entries = made.with_context(|| format!("cannot create the folder {}", path.display()))?;
        ensure!(entries.next().is_none(), "{} is not empty; give -w a new folder", path.display());
        Ok(Self { path: path.to_owned(), _temporary: None })
    }

    pub(super) fn save_recording(&self, node: &str, bytes: &[u8]) -> Result<()> {
        self.write(&format!("{}.podpath", file_stem(node)), bytes)
    }

    pub(super) fn save_objects(&self, objects: &[String]) -> Result<()> {
        self.write(OBJECTS, object_list(objects).as_bytes())
    }

    /// Leaves only the objects that bear on the check. On an error, all of them are still there.
    pub fn prune_objects(&self, log: &Log) -> Result<()> {
        let path = self.path.join(OBJECTS);
        if !path.exists() {
            return Ok(());
        }
        let saved = SavedObject::all_in(&read_saved(&path)?)?;
        let recordings = Inputs::find(std::slice::from_ref(&self.path), &[])?.recordings;
        let kept = relevant::objects(&saved, &recordings, log)?;
        let mut file = NamedTempFile::new_in(&self.path)?;
        file.write_all(object_list(&kept).as_bytes())?;
        file.persist(&path)?;
        Ok(())
    }

    pub fn save_log(&self, log: &Log) -> Result<()> {
        self.write(LOG, &serde_json::to_vec_pretty(log)?)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let mut options = File::options();
        #[cfg(unix)]
        options.mode(0o600);
        let file = options.write(true).create_new(true).open(&path);
        file.and_then(|mut file| file.write_all(bytes))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A name from a cluster or an archive, as one that is safe in a folder.
pub fn file_stem(name: &str) -> String {
    let plain = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._@".contains(c), "_");
    format!("{plain:.200}")
}

/// Each is JSON, and gets a line.
pub fn object_list(objects: &[String]) -> String {
    format!("{{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [\n{}\n]}}\n", objects.join(",\n"))
}

/// None unless `check -w` wrote this folder.
pub fn log(folder: &Path) -> Result<Option<Log>> {
    let path = folder.join(LOG);
    let log = match fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        read => read.map_err(anyhow::Error::from).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
    };
    log.map(Some).with_context(|| {
        format!("cannot read {}; name the recordings in that folder instead", path.display())
    })
}
