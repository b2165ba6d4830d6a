//! Which of the programs that a fix may name are installed on the node. None of them is run.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{env, fs};

use nix::fcntl::OFlag;
use nix::sys::stat::fstat;

use super::roots::{HOST, folder, open_in};
use podpath_recording::Program;

const PROGRAMS: &[&str] = &[
    "bpftool",
    "bridge",
    "conntrack",
    "ethtool",
    "firewall-cmd",
    "ip",
    "ip6tables",
    "ip6tables-legacy",
    "ip6tables-nft",
    "ipset",
    "iptables",
    "iptables-legacy",
    "iptables-nft",
    "ipvsadm",
    "k3s",
    "modprobe",
    "nft",
    "rke2",
    "ss",
    "sysctl",
    "systemctl",
    "tc",
    "tracepath",
    "ufw",
    "wg",
];

/// Where root's shell looks.
const SHELL_PATH: [&str; 6] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// Where Kubernetes distributions keep their own copies.
const BUNDLED: [&str; 3] =
    ["/var/lib/rancher/k3s/data/current/bin", "/var/lib/rancher/k3s/data/current/bin/aux", "/opt/rke2/bin"];

/// `None` where podpath sees only the files of a container of its own.
pub fn read() -> Option<BTreeMap<String, Option<Program>>> {
    let mut searched = Vec::from(SHELL_PATH.map(PathBuf::from));
    let root = match folder(HOST) {
        Some(host) => host,
        None if env::var_os("KUBERNETES_SERVICE_HOST").is_some() || !Path::new("/bin/sh").exists() => {
            return None;
        }
        None => {
            let path = env::var_os("PATH").unwrap_or_default();
            searched.splice(..0, env::split_paths(&path).filter(|folder| folder.is_absolute()));
            folder("/")?
        }
    };
    let find = |name: &str| {
        let in_shell = searched.iter().find_map(|folder| program(&root, &folder.join(name)));
        in_shell.or_else(|| {
            BUNDLED.iter().find_map(|folder| {
                let path = format!("{folder}/{name}");
                program(&root, Path::new(&path)).map(|found| Program { path: Some(path), ..found })
            })
        })
    };
    Some(PROGRAMS.iter().map(|&name| (name.to_owned(), find(name))).collect())
}

fn program(root: &OwnedFd, path: &Path) -> Option<Program> {
    let file = open_in(root, path, OFlag::O_PATH).ok()?;
    let mode = fstat(&file).ok()?.st_mode;
    let resolved = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
    let target = resolved.file_name().filter(|&name| Some(name) != path.file_name());
    (mode & libc::S_IFMT == libc::S_IFREG && mode & 0o111 != 0)
        .then(|| Program { path: None, target: target.map(|name| name.to_string_lossy().into_owned()) })
}
