//! Takes the recordings, captures, objects and log of a run out of an archive. They go to a temporary folder, by their file
//! names alone.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use podpath_bundle::{Visitor, is_archive, walk};
use podpath_pcap::has_capture_name;
use tempfile::TempDir;

use super::holds_objects;
use crate::cluster::folder::{LOG, file_stem};
use crate::render;

/// The paths that were given, with a folder in the place of each archive.
pub struct Unpacked {
    pub paths: Vec<PathBuf>,
    _folders: Vec<RunFiles>,
}

impl Unpacked {
    pub fn of(given: &[PathBuf]) -> Result<Self> {
        let (mut paths, mut folders) = (Vec::new(), Vec::new());
        for path in given {
            if !is_archive(path) {
                paths.push(path.clone());
                continue;
            }
            let mut files = RunFiles::default();
            walk(path, &mut files)?.iter().for_each(render::warn);
            ensure!(
                files.folder.is_some(),
                "{} holds no recording. If it is a support bundle, give it to `podpath doctor`",
                path.display()
            );
            paths.extend(files.path());
            folders.push(files);
        }
        Ok(Self { paths, _folders: folders })
    }
}

/// One archive's. They are removed on drop.
#[derive(Default)]
pub(super) struct RunFiles {
    folder: Option<TempDir>,
}

impl RunFiles {
    /// None if the archive has no such file.
    pub fn path(&self) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.path().to_owned())
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Visitor for RunFiles {
    fn wants(&self, path: &str) -> bool {
        let name = file_name(path);
        !name.starts_with('.')
            && (name.ends_with(".podpath")
                || has_capture_name(Path::new(name))
                || holds_objects(Path::new(name))
                || name == LOG)
    }

    fn visit(&mut self, path: &str, _: u64, _: u64, content: &mut dyn Read) -> Result<()> {
        let folder = match &self.folder {
            Some(folder) => folder,
            None => self
                .folder
                .insert(TempDir::with_prefix("podpath-").context("cannot create a temporary folder")?),
        };
        let name = file_stem(file_name(path));
        let written =
            File::create_new(folder.path().join(&name)).and_then(|mut file| io::copy(content, &mut file));
        match written {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("it has two files named {name}; unpack it, and give the folder of one run")
            }
            written => written
                .map(drop)
                .with_context(|| format!("cannot unpack {name} to {}", folder.path().display())),
        }
    }
}
