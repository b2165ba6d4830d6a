//! A folder for recordings and objects that not even `kill -9` leaves behind.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

const FSOPEN_CLOEXEC: libc::c_uint = 1;
const FSCONFIG_CMD_CREATE: libc::c_uint = 6;
const FSMOUNT_CLOEXEC: libc::c_uint = 1;

/// A tmpfs that is mounted nowhere and reached through `/proc`, or else an ordinary temporary folder.
pub struct Scratch {
    path: PathBuf,
    _mount: Option<OwnedFd>,
    _folder: Option<TempDir>,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        if let Ok(mount) = detached_tmpfs() {
            return Ok(Self { path: path_of(&mount), _mount: Some(mount), _folder: None });
        }
        let folder = TempDir::with_prefix("podpath-lab-").context("cannot make a temporary folder")?;
        Ok(Self { path: folder.path().into(), _mount: None, _folder: Some(folder) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Copies the files to a folder that lasts.
    pub fn keep(&self, folder: &Path) -> Result<()> {
        let copy = || -> io::Result<()> {
            std::fs::create_dir_all(folder)?;
            for entry in std::fs::read_dir(&self.path)? {
                let entry = entry?;
                std::fs::copy(entry.path(), folder.join(entry.file_name()))?;
            }
            Ok(())
        };
        copy().with_context(|| format!("cannot keep the recordings in {}", folder.display()))
    }
}

/// A path by which other processes can open one of this process's descriptors.
pub(crate) fn path_of(fd: &impl AsRawFd) -> PathBuf {
    // `/proc` may count processes in another PID namespace than ours.
    let process = std::fs::read_link("/proc/self").unwrap_or_else(|_| std::process::id().to_string().into());
    Path::new("/proc").join(process).join("fd").join(fd.as_raw_fd().to_string())
}

fn detached_tmpfs() -> io::Result<OwnedFd> {
    let checked =
        |result: libc::c_long| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) };
    let none = std::ptr::null::<libc::c_char>();
    // SAFETY: the name is a C string, this command reads neither pointer, and both descriptors are new and ours.
    unsafe {
        let context = checked(libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), FSOPEN_CLOEXEC))?;
        let context = OwnedFd::from_raw_fd(context);
        checked(libc::syscall(libc::SYS_fsconfig, context.as_raw_fd(), FSCONFIG_CMD_CREATE, none, none, 0))?;
        let mount = checked(libc::syscall(libc::SYS_fsmount, context.as_raw_fd(), FSMOUNT_CLOEXEC, 0))?;
        Ok(OwnedFd::from_raw_fd(mount))
    }
}
