//! Where a check's recordings, objects and log are kept. The answer is made from these files alone, so that
//! `podpath report` gives the same one later.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use podpath_analysis::diagnose::check::Log;

const LOG: &str = "check.json";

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
        let plain = node.replace(|c: char| !c.is_ascii_alphanumeric() && !"-._@".contains(c), "_");
        self.write(&format!("{plain:.200}.podpath"), bytes)
    }

    /// Each is JSON, and gets a line.
    pub(super) fn save_objects(&self, objects: &[String]) -> Result<()> {
        let list = format!(
            "{{\"apiVersion\": \"v1\", \"kind\": \"List\", \"items\": [\n{}\n]}}\n",
            objects.join(",\n")
        );
        self.write("objects.json", list.as_bytes())
    }

    pub(super) fn save_log(&self, log: &Log) -> Result<()> {
        self.write(LOG, &serde_json::to_vec_pretty(log)?)
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let mut options = File::options();
        #[cfg(unix)]
        options.mode(0o600);
        let file = options.write(true).create_new(true).open(&path);
        file.and_then(|mut file| file.write_all(bytes))
            .with_context(|| format!("cannot write {}", path.display()))
    }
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
