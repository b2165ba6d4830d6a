//! Root folders other than podpath's own: the host's at /host, and those of the node's containers.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat, openat2};
use nix::sys::stat::{FileStat, Mode, fstat, stat};

use super::process::{self, Owner};
use podpath_recording::NetnsId;

/// Where a pod finds the host's root.
pub const HOST: &str = "/host";

/// The programs that write a cluster's rules.
const WRITERS: [&str; 3] = ["kube-proxy", "calico-node", "flanneld"];

/// A file's device and inode.
pub type FileId = (u64, u64);

pub fn file_id(file: &FileStat) -> FileId {
    (file.st_dev, file.st_ino)
}

pub struct Root {
    pub folder: OwnedFd,
    /// Its programs never run with more privileges than this user has.
    pub owner: Owner,
    pub label: String,
    /// It is the host's or a known writer's, and not just a last resort.
    pub preferred: bool,
}

impl Root {
    /// /host, and the root of each process that already administers the network namespace.
    pub fn all(netns: NetnsId) -> Vec<Self> {
        let owner = Owner { user: 0, group: 0 };
        let host = folder(HOST).map(|folder| Self { folder, owner, label: HOST.into(), preferred: true });
        let own_mounts =
            fs::read_link("/proc/thread-self/ns/mnt").ok().map(|link| link.to_string_lossy().into_owned());
        let own_view = (own_mounts, stat("/").ok().map(|root| file_id(&root)));
        let mut borrowed = BTreeMap::new();
        for (process, owner) in process::administrators(netns) {
            let Some(folder) = process.root() else { continue };
            let view = (process.link("ns/mnt"), fstat(&folder).ok().map(|root| file_id(&root)));
            if view == own_view {
                continue;
            }
            let preferred = WRITERS.iter().any(|name| process.is(name));
            if preferred || !borrowed.contains_key(&view) {
                let label = format!("the root of {}", process.name());
                borrowed.insert(view, Self { folder, owner, label, preferred });
            }
        }
        host.into_iter().chain(borrowed.into_values()).collect()
    }

    /// A program that someone else could have replaced is not the owner's, and is skipped.
    pub fn program(&self, path: &Path) -> Option<FileStat> {
        let file = fstat(open_in(&self.folder, path, OFlag::O_PATH).ok()?).ok()?;
        ([0, self.owner.user].contains(&file.st_uid) && file.st_mode & libc::S_IWOTH == 0).then_some(file)
    }
}

pub fn folder(path: &str) -> Option<OwnedFd> {
    open(path, OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).ok()
}

/// Follows links as they would be followed inside `root`.
pub fn open_in(root: &OwnedFd, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
    let flags = flags | OFlag::O_CLOEXEC;
    match openat2(root, path, OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT)) {
        // Before 5.6, under a seccomp filter from those days, or when a mount changed meanwhile.
        Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => {
            openat(root, path.strip_prefix("/").unwrap_or(path), flags, Mode::empty())
        }
        result => result,
    }
}
