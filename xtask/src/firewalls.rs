//! The real firewalld and ufw for the tests. They are only unpacked, so nothing starts on this machine.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::debian::Release;
use crate::install;
use crate::process::which;

/// With firewalld 0.9, 1.3 and 2.3.
const RELEASES: [&str; 3] = ["bullseye", "bookworm", "trixie"];
/// Neither kmod nor procps, so that they can load no module and set no sysctl.
const PACKAGES: [&str; 7] = ["firewalld", "ufw", "iptables", "ipset", "dbus", "dash", "coreutils"];

/// A folder with one root for each release. None on a machine without apt, where those tests are skipped.
pub fn unpack() -> Result<Option<PathBuf>> {
    if which("apt-get").is_none() {
        return Ok(None);
    }
    let folder = install::cached("firewalls", &format!("{RELEASES:?} {PACKAGES:?}"), |folder| {
        for release in RELEASES {
            let root = folder.join(release);
            fs::create_dir(&root)?;
            Release::open(release, Architecture::HOST)?.unpack_with_dependencies(&PACKAGES, &root)?;
            // The package's own script would have made these links.
            for program in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    symlink("xtables-nft-multi", root.join(format!("usr/sbin/{program}{suffix}")))?;
                }
            }
        }
        Ok(())
    })?;
    Ok(Some(folder))
}
