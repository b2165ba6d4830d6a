//! Finds iptables, ipset and nft: on this host, under /host, or in the container of whatever wrote the rules.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, fmt};

use nix::sys::stat::stat;

use super::deadline::{Commits, Cutoff, Deadline};
use super::roots::{FileId, Root, file_id};
use super::sandbox;
use podpath_recording::NetnsId;

const SEARCH_PATH: [&str; 8] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
    "/var/lib/rancher/k3s/data/current/bin",
    "/var/lib/rancher/k3s/data/current/bin/aux",
];

pub struct Toolbox {
    netns: NetnsId,
    pub cutoff: Cutoff,
    versions: Mutex<BTreeMap<FileId, Vec<u32>>>,
}

impl Toolbox {
    pub fn new(netns: NetnsId) -> Self {
        Self { netns, cutoff: Cutoff::default(), versions: Mutex::default() }
    }

    /// Looks anew each time: containers restart, and holding a dead one's root would keep it mounted.
    /// All tools of one search have one deadline.
    pub fn search(&self) -> Search<'_> {
        Search {
            toolbox: self,
            roots: Root::all(self.netns).into_iter().map(Arc::new).collect(),
            deadline: Deadline::start(self.cutoff.clone()),
        }
    }

    fn version(&self, tool: &Tool) -> Vec<u32> {
        let versions = || self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        let known = versions().get(&tool.file).cloned();
        known.unwrap_or_else(|| {
            let version = parse_version(&tool.read(&["--version"]).unwrap_or_default());
            versions().insert(tool.file, version.clone());
            version
        })
    }
}

/// From `iptables-save v1.8.9 (nf_tables)` or `ipset v7.17, protocol version: 7`.
fn parse_version(banner: &str) -> Vec<u32> {
    let word = banner.split([' ', ',', '\n']).find_map(|word| word.strip_prefix('v')).unwrap_or_default();
    word.split('.').map_while(|number| number.parse().ok()).collect()
}

pub struct Search<'a> {
    toolbox: &'a Toolbox,
    roots: Vec<Arc<Root>>,
    deadline: Deadline,
}

impl Search<'_> {
    /// Every copy of a program, the best first. That is the newest: it reads what older ones wrote, while an older
    /// iptables-nft may leave out a match that it doesn't know, and say nothing.
    pub fn find(&self, name: &str) -> Vec<Tool> {
        let roots = std::iter::once(None).chain(self.roots.iter().map(Some));
        let (mut best, others): (Vec<Tool>, Vec<Tool>) = roots
            .filter_map(|root| Tool::find(name, root, &self.deadline))
            .partition(|tool| tool.root.as_ref().is_none_or(|root| root.preferred));
        if best.iter().any(|tool| best.first().is_some_and(|first| first.file != tool.file)) {
            best.sort_by_cached_key(|tool| Reverse(self.toolbox.version(tool)));
        }
        best.extend(others);
        best
    }
}

/// One copy of a program.
#[derive(Clone)]
pub struct Tool {
    root: Option<Arc<Root>>,
    path: PathBuf,
    /// iptables is one program, which acts by the name that it is called by.
    called: String,
    file: FileId,
    deadline: Deadline,
}

impl Tool {
    fn find(name: &str, root: Option<&Arc<Root>>, deadline: &Deadline) -> Option<Self> {
        let path = env::var_os("PATH").filter(|_| root.is_none()).unwrap_or_default();
        let folders: Vec<PathBuf> = env::split_paths(&path)
            .filter(|folder| folder.is_absolute())
            .chain(SEARCH_PATH.map(PathBuf::from))
            .collect();
        // Never plain `iptables-save`: that may be either backend, or a wrapper that picks one and rewrites links.
        let mut spellings = vec![(name, name.to_owned())];
        if name.contains("tables-nft") {
            spellings.push(("xtables-nft-multi", name.to_owned()));
        } else if name.contains("tables-legacy") {
            spellings.extend(
                ["xtables-legacy-multi", "xtables-multi"].map(|file| (file, name.replace("-legacy", ""))),
            );
        }
        spellings.into_iter().find_map(|(file_name, called)| {
            folders.iter().find_map(|folder| {
                let path = folder.join(file_name);
                let file = root.map_or_else(|| stat(&path).ok(), |root| root.program(&path))?;
                let runnable = file.st_mode & libc::S_IFMT == libc::S_IFREG && file.st_mode & 0o111 != 0;
                runnable.then(|| Self {
                    root: root.cloned(),
                    path,
                    called: called.clone(),
                    file: file_id(&file),
                    deadline: deadline.clone(),
                })
            })
        })
    }

    /// Runs in the network namespace of the thread that spawns it. A tool from another root sees only that root's
    /// files, and can do nothing but administer that network namespace.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.arg0(&self.called);
        if self.root.is_some() {
            command.env_clear().env("PATH", SEARCH_PATH.join(":"));
            sandbox::confine(&mut command, self.root.clone());
        }
        command
    }

    /// What it prints, or a sentence on why it failed.
    pub(super) fn read(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = self.command();
        if self.root.is_none() {
            sandbox::confine(&mut command, None);
        }
        let commits = self.called.contains("nft").then(Commits::from_now).flatten();
        let keep_waiting = |has_printed: bool| {
            self.deadline.keep_waiting(self)?;
            commits.as_ref().filter(|_| !has_printed).map_or(Ok(()), Commits::keep_waiting)
        };
        sandbox::output(command.args(arguments).env("LC_ALL", "C"), keep_waiting)
            .map_err(|error| format!("{self} failed: {error}"))
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.with_file_name(&self.called).display())?;
        self.root.as_ref().map_or(Ok(()), |root| write!(f, " in {}", root.label))
    }
}

#[cfg(test)]
mod tests {
    use super::parse_version;

    #[test]
    fn versions_compare_as_numbers() {
        assert!(
            parse_version("iptables-save v1.8.10 (nf_tables)\n") > parse_version("iptables-save v1.8.9\n")
        );
        assert_eq!(parse_version("ipset v7.17, protocol version: 7"), [7, 17]);
        assert!(parse_version("").is_empty());
    }
}
