//! Keeps the rules from the live diagnosis where parsing them could reach the process's memory limit.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use nix::sys::resource::{Resource, getrlimit};

use super::own_status;
use crate::render;
use podpath_recording::{Firewall, Record, Snapshot};

/// A parsed ruleset takes 7 to 13 times its text, and later ones share most of that.
const BYTES_PER_RULE_BYTE: u64 = 16;

#[derive(Default)]
pub struct RuleBudget {
    has_given_up: bool,
}

impl RuleBudget {
    /// The record without its rules, if it is a snapshot whose rules there is no room for.
    pub fn without_rules(&mut self, record: &Record) -> Option<Record> {
        let Record::Snapshot(snapshot) = record else { return None };
        let firewall = snapshot.firewall.as_ref().filter(|it| !it.dumps.is_empty())?;
        let needed = BYTES_PER_RULE_BYTE * firewall.bytes() as u64;
        if !self.has_given_up {
            let room = room().filter(|&room| room < needed)?;
            self.has_given_up = true;
            render::warn(format_args!(
                "Only {} are left under podpath's memory limit, too little to parse this node's rules. So the live \
                 verdicts name no rule. A recording (-w) has them all, for `podpath report` on another machine.",
                ByteSize(room)
            ));
        }
        let firewall = Some(Firewall::unread(Firewall::NO_MEMORY));
        Some(Record::Snapshot(Arc::new(Snapshot { firewall, ..Snapshot::clone(snapshot) })))
    }
}

/// How much more this process may take. Other processes in its cgroup are not counted.
fn room() -> Option<u64> {
    let left = |limit: u64, field| {
        let used: u64 = own_status(field)?.strip_suffix(" kB")?.parse().ok()?;
        Some(limit.saturating_sub(used << 10))
    };
    let of_data = getrlimit(Resource::RLIMIT_DATA).ok().and_then(|(limit, _)| left(limit, "VmData:"));
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let of_cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &memberships);
    of_data.into_iter().chain(of_cgroup.and_then(|limit| left(limit, "VmRSS:"))).min()
}

/// The lowest limit of the cgroup and those above it, in either version of cgroups.
fn cgroup_limit(mount: &Path, memberships: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (hierarchy, file, path) = match line.split_once(':')?.1.split_once(":/")? {
            ("", path) => ("", "memory.max", path),
            ("memory", path) => ("memory", "memory.limit_in_bytes", path),
            _ => return None,
        };
        let read = |cgroup| fs::read_to_string(mount.join(hierarchy).join(cgroup).join(file)).ok();
        Path::new(path).ancestors().filter_map(|cgroup| read(cgroup)?.trim().parse().ok()).min()
    };
    memberships.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() -> anyhow::Result<()> {
        let mount = podpath_lab::Scratch::new()?;
        for (file, limit) in [
            ("pods/memory.max", "1000"),
            ("pods/one/memory.max", "max"),
            ("memory/memory.limit_in_bytes", "500"),
        ] {
            let file = mount.path().join(file);
            fs::create_dir_all(file.parent().unwrap())?;
            fs::write(file, format!("{limit}\n"))?;
        }
        assert_eq!(cgroup_limit(mount.path(), "0::/pods/one\n"), Some(1000));
        assert_eq!(cgroup_limit(mount.path(), "0::/system\n"), None);
        // A container sees its own cgroup at the top, while its path is the host's.
        assert_eq!(cgroup_limit(mount.path(), "5:cpu:/pods/one\n4:memory:/pods/one\n"), Some(500));
        Ok(())
    }
}
