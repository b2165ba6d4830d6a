//! Where a recording goes. podpath runs as root, so it writes through no link and into no file that is there.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

const MODE: u32 = 0o600;

#[derive(Clone, Debug)]
pub struct Destination {
    /// `-` is standard output.
    pub path: PathBuf,
    pub force: bool,
    pub max_size: u64,
    pub ring: bool,
    /// The file that `path` leads to, where it has no name of its own.
    nameless: Option<Arc<File>>,
}

enum Kind {
    Stdout,
    /// A pipe or a character device.
    Stream,
    New,
    Replaced,
}

impl Destination {
    pub fn new(path: PathBuf, force: bool, max_size: u64, ring: bool) -> Self {
        Self { path, force, max_size, ring, nameless: None }
    }

    /// A file that goes with the process.
    pub fn temporary(max_size: u64) -> Result<Self> {
        let file =
            tempfile::tempfile().context("cannot make a temporary file; add -w FILE, or set TMPDIR")?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
        Ok(Self { nameless: Some(Arc::new(file)), ..Self::new(path, false, max_size, false) })
    }

    /// Where the recording can be read afterwards.
    pub fn permanent_path(&self) -> Option<&Path> {
        (self.nameless.is_none() && !self.is_stdout() && self.path.is_file()).then_some(&self.path)
    }

    pub fn is_stdout(&self) -> bool {
        self.path == Path::new("-")
    }

    /// Refuses what can be refused without touching anything.
    pub fn check(&self, is_read_back: bool) -> Result<()> {
        if self.nameless.is_some() {
            return Ok(());
        }
        let is_file = matches!(self.kind()?, Kind::New | Kind::Replaced);
        ensure!(
            is_file || !self.ring,
            "--ring rewrites its file, so it cannot write to a stream; give -w a file"
        );
        ensure!(
            is_file || !is_read_back,
            "-o pcapng reads the recording back, which is not possible with a stream; give -w a file"
        );
        Ok(())
    }

    fn kind(&self) -> Result<Kind> {
        let name = self.path.display();
        if self.is_stdout() {
            ensure!(
                !io::stdout().is_terminal(),
                "a recording is not for a terminal; redirect it, or give -w a file"
            );
            return Ok(Kind::Stdout);
        }
        let Ok(entry) = self.path.symlink_metadata() else { return Ok(Kind::New) };
        let target = self.path.metadata().map(|target| target.file_type());
        if target.as_ref().is_ok_and(|target| target.is_fifo() || target.is_char_device()) {
            Ok(Kind::Stream)
        } else if target.is_ok_and(|target| target.is_dir()) {
            bail!("{name} is a folder; give -w a file, such as {}", self.path.join("node.podpath").display())
        } else if entry.is_symlink() {
            bail!("{name} is a symbolic link, which podpath does not write through; give -w the file itself")
        } else if !entry.is_file() {
            bail!("{name} is not a regular file; give -w another name")
        } else if self.force {
            Ok(Kind::Replaced)
        } else {
            bail!("{name} exists; give -w another name, or add --force to replace it")
        }
    }

    pub(super) fn open(&self) -> Result<File> {
        if let Some(file) = &self.nameless {
            return file.try_clone().context("cannot use the temporary file");
        }
        let create = || {
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .mode(MODE)
                .open(&self.path)
                .inspect(restrict)
        };
        match self.kind()? {
            Kind::Stdout => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            Kind::Stream => File::options().write(true).open(&self.path),
            Kind::New => create(),
            // Whoever had the old file open, or another link to it, does not get the new one.
            Kind::Replaced => fs::remove_file(&self.path).and_then(|()| create()),
        }
        .with_context(|| {
            format!("cannot create {}; give -w a file in a folder that can be written", self.name())
        })
    }

    pub(super) fn name(&self) -> String {
        if self.is_stdout() { "standard output".into() } else { self.path.display().to_string() }
    }
}

/// Sets the mode whatever the umask is. Some file systems keep no modes.
pub(super) fn restrict(file: &File) {
    let _ = file.set_permissions(Permissions::from_mode(MODE));
}
