//! Finds the agents that a release carries: beside podpath, or in `lib/podpath` beside its `bin`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use crate::os;

/// Where podpath's own file is.
pub struct Installation {
    program: PathBuf,
}

impl Installation {
    pub fn of_this_process() -> Result<Self> {
        env::current_exe().and_then(Self::of).context("cannot find podpath's own file")
    }

    /// krew and Homebrew put a link in the PATH, and only Linux names the file behind it.
    pub fn of(program: PathBuf) -> io::Result<Self> {
        Ok(Self { program: if program.is_symlink() { fs::canonicalize(program)? } else { program } })
    }

    /// Where a user should put the agent. `architecture` is as Kubernetes names it.
    pub fn place_for(&self, architecture: &str) -> PathBuf {
        self.program.with_file_name(file_name(architecture))
    }

    pub fn agent(&self, architecture: &str) -> Result<Option<PathBuf>> {
        let prefix = self.program.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
        let in_lib = prefix.map(|prefix| prefix.join("lib").join("podpath").join(file_name(architecture)));
        let mut places = [self.place_for(architecture)].into_iter().chain(in_lib);
        let Some((entry, path)) = places.find_map(|path| Some((path.symlink_metadata().ok()?, path))) else {
            return Ok(None);
        };
        // In a folder such as /tmp, anybody could have put it there.
        ensure!(
            !os::is_strangers(&entry, self.program.metadata().ok().as_ref()),
            "{} belongs to another user, and would run as root on the nodes; move podpath to a folder of your own, \
             or name an agent that you trust with --agent-binary",
            path.display()
        );
        Ok(Some(path))
    }
}

fn file_name(architecture: &str) -> String {
    format!("podpath-agent-linux-{architecture}")
}
