//! The one place where the lab finds the programs that it runs.

use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

/// Something that this machine lacks. A scenario that meets this error is skipped, not failed.
#[derive(Debug)]
pub struct Missing(pub String);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "needs {}", self.0)
    }
}

impl std::error::Error for Missing {}

type Find = dyn Fn(&str) -> Option<Command> + Send + Sync;

/// Turns a program's name into a command. The default looks in `PATH` and the `sbin` folders.
#[derive(Clone)]
pub struct Tools(Arc<Find>);

impl Tools {
    pub fn new(find: impl Fn(&str) -> Option<Command> + Send + Sync + 'static) -> Self {
        Self(Arc::new(find))
    }

    pub fn command(&self, program: &str) -> Result<Command, Missing> {
        let mut command = (self.0)(program).ok_or_else(|| Missing(format!("the program {program}")))?;
        // Legacy iptables has one lock file for the machine, and a node's kube-proxy must not wait for the lab.
        command.env("XTABLES_LOCKFILE", "/proc/self/ns/net");
        Ok(command)
    }
}

impl Default for Tools {
    fn default() -> Self {
        Self::new(|program| {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
            folders.map(|folder| folder.join(program)).find(|file| file.is_file()).map(Command::new)
        })
    }
}
