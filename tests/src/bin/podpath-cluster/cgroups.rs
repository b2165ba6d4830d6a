//! A cgroup for each node, which it sees as the root. Its kubelet then has no other cgroup to change.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

const ROOT: &str = "/sys/fs/cgroup";
/// A runaway node must not exhaust the machine. The server needs most of this for the benchmark's 30,000 Pods.
const LIMITS: [(&str, &str); 3] =
    [("memory.max", "3G"), ("memory.limit_in_bytes", "3G"), ("pids.max", "1000")];

/// One folder in each hierarchy. They are removed on drop, with all that a kubelet made in them.
pub struct Cgroup {
    pub folders: Vec<PathBuf>,
    /// The hierarchies' controllers, as `mount -o` takes them. None under cgroup v2.
    pub controllers: Vec<String>,
}

impl Cgroup {
    pub fn new(node: &str) -> Result<Self> {
        let name = format!("podpath-{}-{node}", std::process::id());
        let mut cgroup = Self { folders: Vec::new(), controllers: Vec::new() };
        if Path::new(ROOT).join("cgroup.controllers").exists() {
            // Our own cgroup has processes, and so can't hand controllers down.
            cgroup.add(Path::new(ROOT).join(name))?;
            return Ok(cgroup);
        }
        for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
            let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            let hierarchy = Path::new(ROOT).join(controllers.trim_start_matches("name="));
            if controllers.is_empty() || !hierarchy.exists() {
                continue;
            }
            // Below our own, so that its limits hold for the cluster too.
            let parent = hierarchy.join(own.trim_start_matches('/'));
            cgroup.add(parent.join(&name))?;
            cgroup.controllers.push(controllers.to_owned());
            for setting in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(value) = fs::read(parent.join(setting)) {
                    fs::write(parent.join(&name).join(setting), value)?;
                }
            }
        }
        Ok(cgroup)
    }

    fn add(&mut self, folder: PathBuf) -> Result<()> {
        fs::create_dir(&folder).with_context(|| format!("cannot make the cgroup {}", folder.display()))?;
        self.folders.push(folder.clone());
        for (limit, value) in LIMITS.into_iter().filter(|(limit, _)| folder.join(limit).exists()) {
            fs::write(folder.join(limit), value).with_context(|| format!("cannot set {limit}"))?;
        }
        Ok(())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // A killed node's processes take a moment to leave.
        for _ in 0..200 {
            self.folders.retain(|folder| remove(folder).is_err());
            if self.folders.is_empty() {
                return;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        eprintln!("podpath-cluster: could not remove {:?}", self.folders);
    }
}

fn remove(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path())?;
    }
    fs::remove_dir(folder)
}
