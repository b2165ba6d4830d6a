//! The node's processes. Nothing here reads an environment.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::Mode;

use super::{capabilities, namespaces};
use podpath_recording::NetnsId;

/// All process ids, the highest and so mostly the newest first.
pub fn ids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids: Vec<u32> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    ids.into_iter().rev()
}

pub fn all() -> impl Iterator<Item = Process> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    ids().filter_map(move |pid| {
        Some(Process { folder: open(format!("/proc/{pid}").as_str(), flags, Mode::empty()).ok()? })
    })
}

/// Held by its folder in /proc, so that a reused id can't turn it into another process between two questions.
pub struct Process {
    folder: OwnedFd,
}

/// Who a process acts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub user: u32,
    pub group: u32,
}

/// The processes that may already change this network namespace at will. One in another user namespace may show
/// every capability, but has none of them here.
pub fn administrators(netns: NetnsId) -> impl Iterator<Item = (Process, Owner)> {
    let own_users = fs::read_link("/proc/self/ns/user").ok().map(|link| link.to_string_lossy().into_owned());
    all().filter(move |process| process.netns() == Some(netns)).filter_map(move |process| {
        // Capabilities first: a process can leave for a user namespace of its own, but never come back.
        let status = process.read("status")?;
        let field = |name: &str, column| {
            status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().nth(column)
        };
        let owner = Owner { user: field("Uid:", 0)?.parse().ok()?, group: field("Gid:", 0)?.parse().ok()? };
        // A set-user-id program has its capabilities, but the user who started it chose its arguments.
        let not_setuid = field("Uid:", 0) == field("Uid:", 1);
        (capabilities::NET_ADMIN.is_in(&status) && not_setuid && process.link("ns/user") == own_users)
            .then_some((process, owner))
    })
}

impl Process {
    /// Whether the kernel's name for it, or its first argument, is `name`.
    pub fn is(&self, name: &str) -> bool {
        self.name() == name || self.arguments().first().is_some_and(|first| Path::new(first).ends_with(name))
    }

    pub fn name(&self) -> String {
        self.read("comm").unwrap_or_default().trim_end().to_owned()
    }

    pub fn arguments(&self) -> Vec<String> {
        self.read("cmdline").unwrap_or_default().split_terminator('\0').map(str::to_owned).collect()
    }

    /// Its root folder, with its own mounts below.
    pub fn root(&self) -> Option<OwnedFd> {
        openat(&self.folder, "root", OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())
            .ok()
    }

    pub fn netns(&self) -> Option<NetnsId> {
        namespaces::parse_id(&self.link("ns/net")?)
    }

    pub fn link(&self, name: &str) -> Option<String> {
        readlinkat(&self.folder, name).ok()?.into_string().ok()
    }

    pub fn read(&self, name: &str) -> Option<String> {
        let file = openat(&self.folder, name, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()).ok()?;
        let mut bytes = Vec::new();
        File::from(file).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
